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
    """Where a server listens, and what it asks of its callers."""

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
    allows_no_token: bool = False
    """With no token, it may listen beyond loopback all the same."""
    published_on: str | None = None
    """In a container: the host's address to which the port is passed on."""

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    @property
    def is_loopback(self) -> bool:
        return _is_loopback(self.host)

    def token_fault(self, header: str) -> str | None:
        """What is wrong with a caller's `authorization` header, if anything."""
        if not self.token or hmac.compare_digest(header.encode(), f"Bearer {self.token}".encode()):
            return None
        return "The token is wrong." if header else "The server needs a token."

    def tls_context(self) -> ssl.SSLContext | None:
        """None without TLS. Raises `InputError` for files that cannot be used."""
        if not self.tls_cert and not self.tls_key:
            return None
        if not self.tls_cert or not self.tls_key:
            raise InputError("--tls-cert and --tls-key go together.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise InputError(
                f"{self.tls_cert} and {self.tls_key} are not a PEM certificate and its unencrypted key: {error}"
            ) from error
        return context


def bind(server: grpc.aio.Server, access: Access) -> int:
    """Returns the port, which the system picks if 0 is asked for. No other port is opened before this one."""
    address, credentials = access.address(access.port), None
    if access.tls_context() and access.tls_cert and access.tls_key:
        credentials = grpc.ssl_server_credentials([(access.tls_key.read_bytes(), access.tls_cert.read_bytes())])
    try:
        _check_guarded(access)
        # gRPC reports no cause, and is content with one of a name's addresses even if another server has the rest.
        found = socket.getaddrinfo(access.host, access.port, type=socket.SOCK_STREAM)
        socket.create_server((access.host, access.port), family=found[0][0]).close()
        return server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot listen on {address}: {error}. Choose another --host or --port.") from error


def _check_guarded(access: Access) -> None:
    reached_at = access.published_on or access.host
    if access.token or access.is_loopback or _is_loopback(reached_at):
        return
    danger = f"With no token, anyone who can reach {reached_at} can read the stream and its data, and slow it."
    if not access.allows_no_token:
        raise InputError(
            f"{danger} Run `export ACTIVATION_TOKEN=$(openssl rand -hex 32)` here, and set the same value for the "
            "trainers. Or pass --no-token, on a network that you trust."
        )
    log.warning(danger)


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host.strip("[]"), None)
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses every call but health, unless it has the token."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        fault = self._access.token_fault(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        if fault and not handler_call_details.method.startswith(_HEALTH):
            return refusing(grpc.StatusCode.UNAUTHENTICATED, fault)
        return await continuation(handler_call_details)
