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


class Ring:
    """Its pages are not allocated until they are written, so an offer that is not taken up costs nothing."""

    def __init__(self, n_slots: int, slot_bytes: int) -> None:
        import fcntl

        self.offer = pb.RingOffer(socket_id=secrets.token_bytes(16), secret=secrets.token_bytes(32))
        self.handed_over = False
        with contextlib.ExitStack() as resources:
            descriptor = os.memfd_create("activation-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            resources.callback(os.close, descriptor)
            os.ftruncate(descriptor, n_slots * slot_bytes)
            # If the trainer could shrink it, the server's next write would kill it with SIGBUS.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            self.slots = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(n_slots, slot_bytes)
            listener = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.setblocking(False)
            listener.bind(wire.ring_address(self.offer.socket_id))
            listener.listen()
            self._handover = asyncio.create_task(self._hand_over(listener, descriptor))
            release = resources.pop_all().close
        self._handover.add_done_callback(lambda task: release())

    def close(self) -> None:
        """Unmaps it now. A cancelled task and its traceback are a cycle, which may keep this object for hours."""
        self._handover.cancel()
        del self.slots

    async def _hand_over(self, listener: socket.socket, descriptor: int) -> None:
        loop = asyncio.get_running_loop()
        while not self.handed_over:
            link, _ = await loop.sock_accept(listener)
            with link, contextlib.suppress(OSError):
                async with asyncio.timeout(_HANDOVER_SECONDS):
                    secret = await loop.sock_recv(link, 64)
                if hmac.compare_digest(secret, self.offer.secret):
                    socket.send_fds(link, [b"\0"], [descriptor])
                    self.handed_over = True
