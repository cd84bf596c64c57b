"""The server's end of a trainer's shared-memory ring.

The memory has no name and the socket has no file, so the kernel frees both however the processes end. Only the
trainer that was sent the secret can get the memory.
"""

import asyncio
import contextlib
import hmac
import mmap
import os
import secrets
import socket

import numpy as np

from activation_client import wire
from activation_client.v1 import activations_pb2 as pb

_HANDOVER_SECONDS = 5
_NO_SLOTS = np.zeros((0, 0), np.uint8)


class Ring:
    """The memory is made only when the trainer comes for it.

    So a ring holds at most two open files while the event loop waits, and one in use. With a connection each,
    256 trainers that start together fit the usual limit of 1,024.
    """

    def __init__(self, n_slots: int, slot_bytes: int) -> None:
        self.offer = pb.RingOffer(socket_id=secrets.token_bytes(16), secret=secrets.token_bytes(32))
        self.n_bytes = n_slots * slot_bytes
        self.handed_over = False
        self.slots = _NO_SLOTS
        """uint8 [slots, bytes of a batch], once it has been handed over."""
        self.failure: OSError | None = None
        self._n_slots = n_slots
        with contextlib.ExitStack() as resources:
            listener = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.setblocking(False)
            listener.bind(wire.ring_address(self.offer.socket_id))
            listener.listen()
            resources.pop_all()
        self._handover = asyncio.create_task(self._hand_over(listener))
        self._handover.add_done_callback(lambda task: listener.close())

    def close(self) -> None:
        """Unmaps it now. A cancelled task and its traceback are a cycle, which may keep this object for hours."""
        self._handover.cancel()
        self.slots = _NO_SLOTS

    async def _hand_over(self, listener: socket.socket) -> None:
        try:
            while not self.handed_over:
                link, _ = await asyncio.get_running_loop().sock_accept(listener)
                with link:
                    if hmac.compare_digest(await _read_secret(link), self.offer.secret):
                        self.slots, self.handed_over = self._share_memory(link), True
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
        return np.frombuffer(memory, np.uint8).reshape(self._n_slots, -1)


async def _read_secret(link: socket.socket) -> bytes:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_HANDOVER_SECONDS):
            return await asyncio.get_running_loop().sock_recv(link, 64)
    return b""
