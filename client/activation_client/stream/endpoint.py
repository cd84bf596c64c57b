"""How to reach a server, and what its refusals mean."""

import copy
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from activation_client.core import wire
from activation_client.core.reminder import Reminder
from activation_client.errors import (
    AuthenticationError,
    RequestError,
    ServerError,
    StateMismatchError,
    StreamTimeoutError,
)
from activation_client.stream import forks

log = logging.getLogger("activation_client")

POLL_SECONDS = 0.1


class WaitTimer:
    """The clock of one wait. It logs the reason now and then, and raises once `timeout` has passed without progress."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._checked_at = time.monotonic()
        self._stalled = 0.0
        self._reminder = Reminder()
        self.waited = 0.0

    def check(self, reason: str, progressed: bool) -> None:
        now = time.monotonic()
        # A longer gap means that this process was itself suspended, which is no fault of the server's.
        elapsed = min(now - self._checked_at, 1.0)
        self._checked_at = now
        self.waited += elapsed
        self._stalled = 0.0 if progressed else self._stalled + elapsed
        if self._stalled >= self._timeout:
            raise StreamTimeoutError(f"No progress from {self._address} for {self._timeout:g} s: {reason}")
        if self._reminder.is_due(self.waited):
            log.warning("Waiting for %s (%.0f s so far): %s", self._address, self.waited, reason)


Response = TypeVar("Response", bound=Message)

RETRY_SECONDS = 0.2

_OPTIONS = [
    *wire.KEEPALIVE_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # http_proxy would divert even loopback.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits an old one's growing backoff.
    ("grpc.min_reconnect_backoff_ms", 3000),  # Despite its name, the time limit of one attempt to connect.
    ("grpc.max_receive_message_length", 2**31 - 1),
]

_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: RequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: RequestError,
    grpc.StatusCode.FAILED_PRECONDITION: StateMismatchError,
    grpc.StatusCode.OUT_OF_RANGE: StateMismatchError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.ABORTED: ServerError,
    grpc.StatusCode.UNIMPLEMENTED: ServerError,
}

_OLDER_SERVER = (
    f"It does not speak protocol {wire.PROTOCOL}, so it is an older release, or not an activation server. "
    "Upgrade the server, or check the address."
)

# gRPC gives a failed handshake the same status as a server that is down, so only its words tell them apart.
_WRONG_HOST = "The server's certificate is not for this host name. Use a name that it lists"
_TLS_FAULTS = {
    "CERTIFICATE_VERIFY_FAILED": "The server's certificate is not trusted or has expired. Give its PEM file as {tls}",
    "Hostname Verification Check failed": _WRONG_HOST,
    "is not in peer certificate": _WRONG_HOST,  # In older releases of gRPC.
    "Failed to create security handshaker": "The {tls} certificate cannot be loaded. Give a whole PEM file",
    "WRONG_VERSION_NUMBER": "The server does not use TLS. Leave out {tls}, or start it with --tls-cert",
}


def read_token(token: str | None = None) -> str | None:
    """The given token or else $ACTIVATION_TOKEN. An empty one is none."""
    token = (os.environ.get("ACTIVATION_TOKEN", "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise RequestError("The token (ACTIVATION_TOKEN) must be printable ASCII, because it travels in a header.")
    return token or None


@dataclass(frozen=True)
class Wording:
    """The words in which errors name the server and the caller's own settings. The defaults are a trainer's."""

    server: str = "{address}"
    token: str = "ACTIVATION_TOKEN"
    tls: str = "tls"
    other_stream: str = ""
    """A further remedy for a server whose stream is not the expected one."""


class Endpoint:
    """A server's address, with the token and TLS settings that reach it. It holds no connection."""

    def __init__(
        self, address: str, token: str | None, tls: bool | str | os.PathLike[str], wording: Wording | None = None
    ) -> None:
        if not isinstance(address, str) or not address or address.startswith(("http://", "https://", "grpc://")):
            raise RequestError(f"The address must be a string, HOST:PORT, not {address!r}.")
        self.address = str(address)  # A plain copy, because an error's traceback may keep this object for long.
        self.has_answered = False
        self._wording = wording or Wording()
        token = read_token(token)
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.uses_tls = bool(tls)
        self._authority = None if isinstance(tls, bool) or tls is None else _read_certificate(Path(tls))
        self._options: list[tuple[str, Any]] = _OPTIONS
        self._tls_faults = _TLS_FAULTS if tls else {}

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].rpartition("/")[2].strip("[]")

    @property
    def label(self) -> str:
        """How messages name the server."""
        return self._wording.server.format(address=self.address)

    def of_shard(self, address: str) -> "Endpoint":
        """Shards hold the service's own certificate, so it is checked against the host that the trainer named."""
        shard, host = copy.copy(self), self.address.rpartition(":")[0]
        shard.address = host + address if address.startswith(":") else address
        shard._tls_faults = {}  # Something else may have taken the port of a shard that has moved.
        if self.uses_tls:
            shard._options = [*_OPTIONS, ("grpc.ssl_target_name_override", self.host)]
        return shard

    def open_channel(self) -> grpc.Channel:
        """Every attempt gets a new channel, so that no backoff builds up while a server is down."""
        forks.before_channel()
        if self.uses_tls:
            channel = grpc.secure_channel(self.address, grpc.ssl_channel_credentials(self._authority), self._options)
        else:
            channel = grpc.insecure_channel(self.address, self._options)
        return forks.leak_in_children(channel)

    def call_once(self, method: str, request: Message, response_type: type[Response], timeout: float) -> Response:
        """For a method that has one response. It raises `grpc.RpcError`."""
        with self.open_channel() as channel:
            call: Any = channel.unary_unary(f"/{wire.SERVICE}/{method}")
            reply = call(request.SerializeToString(), timeout, self.metadata)
        self.has_answered = True
        return response_type.FromString(reply)

    def explain(self, error: Any) -> str:
        """Why a call is worth making again. Raises the typed error if it is not."""
        code, details, wording = error.code(), error.details() or "", self._wording
        if refusal := _REFUSALS.get(code):
            message = {
                grpc.StatusCode.UNAUTHENTICATED: f"{details} Set {wording.token} to the server's.",
                grpc.StatusCode.FAILED_PRECONDITION: f"{details} {wording.other_stream}".strip(),
                grpc.StatusCode.UNIMPLEMENTED: _OLDER_SERVER,
            }.get(code, details)
            raise refusal(f"{self.label}: {message}") from None
        for words, fault in self._tls_faults.items():
            if words in details:
                raise RequestError(f"{self.label}: {fault.format(tls=wording.tls)}. ({details})") from None
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"the server has not answered in time ({details})"
        may_need_tls = not (self.uses_tls or self.has_answered or "Connection refused" in details)
        hint = f"; if it uses TLS, pass {wording.tls}" if may_need_tls else ""
        return f"the server cannot be reached ({details}){hint}"


def _read_certificate(path: Path) -> bytes:
    try:
        certificate = path.read_bytes()
    except OSError as error:
        raise RequestError(f"The tls certificate cannot be read: {error}") from error
    if b"-----BEGIN CERTIFICATE-----" not in certificate:
        raise RequestError(f"The tls file {str(path)!r} holds no PEM certificate.")
    return certificate
