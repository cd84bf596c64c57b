"""The server's end of the ways in which a payload travels: as gRPC chunks, through a ring, or on a socket."""

import asyncio
import contextlib
import ctypes
import hmac
import itertools
import mmap
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Protocol

import grpc
import numpy as np

from activation_client.core import wire
from activation_client.v1 import activations_pb2 as pb
from activation_server.stream.rows import Rows
from activation_server.transport.data_port import SECRET_BYTES, DataPort
from activation_server.transport.refusal import Refusal
from activation_server.worker import Worker

MAX_CREDIT = 64
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_bytes_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyBytes_AsString", ctypes.pythonapi))


def frame_chunk(parts: list[np.ndarray]) -> bytes:
    """One chunk message.

    gRPC takes only `bytes`, and `bytes.join` would hold the GIL for the whole copy. So the object is made empty and
    filled before anything else sees it, which the C API allows.
    """
    size = sum(part.nbytes for part in parts)
    frame = wire.chunk_frame(size)
    message = _new_bytes(None, len(frame) + size)
    inside = (ctypes.c_char * len(message)).from_address(_bytes_address(message))
    copy_parts([np.frombuffer(frame, np.uint8), *parts], np.frombuffer(memoryview(inside), np.uint8))
    return message


def copy_parts(parts: Iterable[np.ndarray], target: np.ndarray) -> None:
    """Into a flat uint8 array."""
    for part in (part.view(np.uint8) for part in parts):
        target[: part.size].reshape(part.shape)[...] = part
        target = target[part.size :]


def chunks(runs: Iterable[Rows]) -> Iterator[bytes]:
    """A batch's payload as messages. Each is made just before it is sent, so gRPC finds it in the CPU's cache."""
    parts: list[np.ndarray] = []
    room = wire.MAX_CHUNK_BYTES
    for rows in runs:
        data = rows.values.view(np.uint8).reshape(-1)
        while len(data) >= room:
            yield frame_chunk([*parts, data[:room]])
            data, parts, room = data[room:], [], wire.MAX_CHUNK_BYTES
        if len(data):
            parts.append(data)
            room -= len(data)
    if parts:
        yield frame_chunk(parts)


_HANDOVER_SECONDS = 5
_WORTH_A_THREAD_BYTES = 1 << 20
_NO_SLOTS = np.zeros((0, 0), np.uint8)

Write = Callable[[pb.BatchHeader, Iterable[bytes]], Awaitable[None]]
"""Writes a header and its chunks to the gRPC stream."""


class Carrier(Protocol):
    """The server's end of one way in which payloads travel. Headers and credit always travel on the gRPC call."""

    name: str
    most_credit: int
    n_bytes: int
    """The memory that it holds."""

    async def send(self, header: pb.BatchHeader, runs: Iterable[Rows], write: Write) -> None: ...

    def close(self) -> None: ...


class Chunks:
    """The carrier that always works: payloads go as messages on the gRPC call."""

    name, most_credit, n_bytes = "gRPC", MAX_CREDIT, 0

    async def send(self, header: pb.BatchHeader, runs: Iterable[Rows], write: Write) -> None:
        await write(header, chunks(runs))

    def close(self) -> None:
        pass


class Ring:
    """The carrier for a trainer on this host: slots of shared memory, which are used in turn.

    The memory has no name and the socket has no file, so the kernel frees both however the processes end.

    The memory is made only when the trainer comes for it with the secret. So a ring holds at most two open files while
    the event loop waits, and one in use. With a connection each, 256 trainers that start together fit a limit of 1,024.
    """

    name = "shared memory"

    def __init__(self, n_slots: int, slot_bytes: int) -> None:
        self.offer = pb.RingOffer(socket_id=secrets.token_bytes(16), secret=secrets.token_bytes(32))
        self.most_credit, self.n_bytes = n_slots, n_slots * slot_bytes
        self.handed_over = False
        self.failure: OSError | None = None
        self._slots = _NO_SLOTS
        self._turns = itertools.cycle(range(n_slots))
        with contextlib.ExitStack() as resources:
            listener = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.setblocking(False)
            listener.bind(wire.ring_address(self.offer.socket_id))
            listener.listen()
            resources.pop_all()
        self._handover = asyncio.create_task(self._hand_over(listener))
        self._handover.add_done_callback(lambda task: listener.close())

    async def send(self, header: pb.BatchHeader, runs: Iterable[Rows], write: Write) -> None:
        header.ring_slot = next(self._turns)
        parts, target = (rows.values for rows in runs), self._slots[header.ring_slot]
        if header.payload_bytes < _WORTH_A_THREAD_BYTES:
            copy_parts(parts, target)
        else:
            await asyncio.to_thread(copy_parts, parts, target)
        await write(header, ())

    def close(self) -> None:
        """Unmaps it now. A cancelled task and its traceback are a cycle, which may keep this object for hours."""
        self._handover.cancel()
        self._slots = _NO_SLOTS

    async def _hand_over(self, listener: socket.socket) -> None:
        try:
            while not self.handed_over:
                link, _ = await asyncio.get_running_loop().sock_accept(listener)
                with link:
                    if hmac.compare_digest(await _read_secret(link), self.offer.secret):
                        self._slots, self.handed_over = self._share_memory(link), True
        except OSError as error:
            self.failure = error.with_traceback(None)

    def _share_memory(self, link: socket.socket) -> np.ndarray:
        import fcntl

        descriptor = os.memfd_create("activation-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(descriptor, self.n_bytes)
            # If the trainer could shrink it, the server's next write would kill it with SIGBUS.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            memory = mmap.mmap(descriptor, 0)  # It keeps a descriptor of its own.
            socket.send_fds(link, [b"\0"], [descriptor])
        finally:
            os.close(descriptor)
        return np.frombuffer(memory, np.uint8).reshape(self.most_credit, -1)


async def _read_secret(link: socket.socket) -> bytes:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_HANDOVER_SECONDS):
            return await asyncio.get_running_loop().sock_recv(link, 64)
    return b""


class Direct:
    """A TCP socket, to which a thread writes straight from the window.

    Each has its own thread, so a trainer that does not read blocks only that one. The limit on trainers bounds them.
    """

    name, most_credit, n_bytes = "a direct socket", MAX_CREDIT, 0

    def __init__(self, data_port: DataPort) -> None:
        secret, reply = secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(16)
        self.offer = pb.DirectOffer(port=data_port.port, secret=secret, reply=reply)
        self.handed_over = False
        self._data_port = data_port
        data_port.expect(secret, self._take)

    async def send(self, header: pb.BatchHeader, runs: Iterable[Rows], write: Write) -> None:
        await write(header, ())
        if not await self._worker.run(self._send_all, (rows.values.data for rows in runs)):
            raise Refusal("The direct socket broke.", grpc.StatusCode.UNAVAILABLE)

    def close(self) -> None:
        self._data_port.forget(self.offer.secret)
        if self.handed_over:
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)  # Wakes the thread, which alone may close the descriptor.
            self._worker.submit(self._link.close)
            self._worker.close()

    def _take(self, link: socket.socket) -> None:
        link.setblocking(True)
        with contextlib.suppress(OSError):  # macOS refuses it if the peer has gone.
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._link, self._worker, self.handed_over = link, Worker("direct"), True
        self._worker.submit(self._send_all, [self.offer.reply])

    def _send_all(self, parts: Iterable[bytes | memoryview]) -> bool:
        """False if the socket broke. An error's traceback would keep the rows alive."""
        try:
            for part in parts:
                self._link.sendall(part)
        except OSError:
            return False
        return True
