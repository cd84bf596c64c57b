"""The port that trainers connect to for the direct carrier. It serves nothing to a connection without a secret."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from activation_server.errors import InputError
from activation_server.transport.access import Access

SECRET_BYTES = 32
SECRET_SECONDS = 5.0
MAX_UNPROVEN = 128

_RETRY_SECONDS = 0.1


class DataPort:
    """The direct carrier's listening port. It gives each connection to whoever expects its secret.

    Until then a connection is unproven, and costs one open file and no thread. When there are too many, the oldest is
    closed. A trainer sends its secret at once, so silent connections cannot keep it out.
    """

    def __init__(self, access: Access, port: int) -> None:
        try:
            family, *_, address = socket.getaddrinfo(access.host, None, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(
                (address[0], port, *address[2:]), family=family, backlog=1024, dualstack_ipv6=access.host == "::"
            )
        except (OSError, OverflowError) as error:
            message = f"Cannot listen on {access.address(port)}: {error}. Choose another --data-port."
            raise InputError(message) from error
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._expected: dict[bytes, Callable[[socket.socket], None]] = {}
        self._unproven: dict[socket.socket, asyncio.Task[None]] = {}
        self._accepting = asyncio.create_task(self._accept())
        self._accepting.add_done_callback(lambda task: self._listener.close())

    def expect(self, secret: bytes, take: Callable[[socket.socket], None]) -> None:
        """`take` is called at most once, and then owns the socket."""
        self._expected[secret] = take

    def forget(self, secret: bytes) -> None:
        self._expected.pop(secret, None)

    def close(self) -> None:
        for task in (self._accepting, *self._unproven.values()):
            task.cancel()

    async def _accept(self) -> None:
        while True:
            try:
                link, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # Too many open files, or the peer has already gone.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if len(self._unproven) >= MAX_UNPROVEN:
                self._unproven.pop(next(iter(self._unproven))).cancel()
            self._unproven[link] = asyncio.create_task(self._admit(link))
            await asyncio.sleep(0)  # `sock_accept` does not yield while connections are queued.

    async def _admit(self, link: socket.socket) -> None:
        take = None
        try:
            take = self._expected.pop(await _read_secret(link), None)
        finally:
            self._unproven.pop(link, None)
            (take or socket.socket.close)(link)


async def _read_secret(link: socket.socket) -> bytes:
    """As much of it as comes in time."""
    secret, loop = b"", asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        async with asyncio.timeout(SECRET_SECONDS):
            while len(secret) < SECRET_BYTES and (more := await loop.sock_recv(link, SECRET_BYTES - len(secret))):
                secret += more
    return secret
