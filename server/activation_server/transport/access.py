"""Where the server listens, and whom it answers."""

import hmac
import ipaddress
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from activation_server.errors import InputError
from activation_server.transport.refusal import refusing

log = logging.getLogger(__name__)

_HEALTH = "/grpc.health.v1.Health/"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int = 50051
    metrics_port: int | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token: str | None = field(default=None, repr=False)
    is_private: bool = False
    """Only this server's own recorder calls, with a token that nobody else has."""
    data_port: int | None = None
    """For the direct carrier. 0 picks a free one."""

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    @property
    def is_loopback(self) -> bool:
        return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in socket.getaddrinfo(self.host, None))


def bind(server: grpc.aio.Server, access: Access) -> int:
    """Returns the port, which the system picks if 0 is asked for."""
    address, credentials = access.address(access.port), _credentials(access)
    try:
        # gRPC reports no cause, and is content with one of a name's addresses even if another server has the rest.
        found = socket.getaddrinfo(access.host, access.port, type=socket.SOCK_STREAM)
        socket.create_server((access.host, access.port), family=found[0][0]).close()
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot listen on {address}: {error}. Choose another --host or --port.") from error
    if not access.token and not access.is_loopback:
        danger = f"NO TOKEN: anyone who can reach {access.address(port)} can read the stream and its data, and slow it."
        for line in ("!" * 80, danger, "Set ACTIVATION_TOKEN here and for the trainers.", "!" * 80):
            log.warning(line)
    return port


def _credentials(access: Access) -> grpc.ServerCredentials | None:
    if not access.tls_cert and not access.tls_key:
        return None
    if not access.tls_cert or not access.tls_key:
        raise InputError("--tls-cert and --tls-key go together.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(access.tls_cert, access.tls_key, password="")
    except OSError as error:
        raise InputError(
            f"{access.tls_cert} and {access.tls_key} are not a PEM certificate and its unencrypted key: {error}"
        ) from error
    return grpc.ssl_server_credentials([(access.tls_key.read_bytes(), access.tls_cert.read_bytes())])


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if handler_call_details.method.startswith(_HEALTH) or hmac.compare_digest(given.encode(), self._expected):
            return await continuation(handler_call_details)
        fault = "The token is wrong." if given else "The server needs a token."
        return refusing(grpc.StatusCode.UNAUTHENTICATED, fault)
