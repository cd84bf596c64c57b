"""How to reach a server, and what its refusals mean."""

import copy
import logging
import os
import time
from collections.abc import Iterator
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
from activation_client.v1 import activations_pb2 as pb

log = logging.getLogger("activation_client")

POLL_SECONDS = 0.1


class WaitTimer:
    """Says what is being waited for, and raises once `timeout` has passed without progress."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._checked_at = time.monotonic()
        self._stalled = 0.0
        self._reminder = Reminder()
        self.waited = 0.0

    @property
    def seconds_left(self) -> float:
        return self._timeout - self._stalled

    def check(self, reason: str, progressed: bool, longest_step: float = 1.0) -> None:
        now = time.monotonic()
        # A longer gap means that this process was itself suspended, which is no fault of the server's.
        elapsed = min(now - self._checked_at, longest_step)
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
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.ABORTED: ServerError,
    grpc.StatusCode.UNIMPLEMENTED: ServerError,
}

# gRPC gives a failed handshake the same status as a server that is down, so only its words tell them apart.
_WRONG_HOST = "The server's certificate is not for this host name. Use a name that it lists"
_TLS_FAULTS = {
    "CERTIFICATE_VERIFY_FAILED": "The server's certificate is not trusted or has expired. Give its PEM file as tls",
    "Hostname Verification Check failed": _WRONG_HOST,
    "is not in peer certificate": _WRONG_HOST,  # In older releases of gRPC.
    "Failed to create security handshaker": "The tls certificate cannot be loaded. Give a whole PEM file",
    "WRONG_VERSION_NUMBER": "The server does not use TLS. Leave out tls, or start it with --tls-cert",
}


def read_token(token: str | None = None) -> str | None:
    """The given token or else $ACTIVATION_TOKEN. An empty one is none."""
    token = (os.environ.get("ACTIVATION_TOKEN", "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise RequestError("The token (ACTIVATION_TOKEN) must be printable ASCII, because it travels in a header.")
    return token or None


class Endpoint:
    def __init__(self, address: str, token: str | None, tls: bool | str | os.PathLike[str]) -> None:
        if not isinstance(address, str) or not address or address.startswith(("http://", "https://", "grpc://")):
            raise RequestError(f"The address must be a string, HOST:PORT, not {address!r}.")
        self.address = str(address)
        token = read_token(token)
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.uses_tls = bool(tls)
        self._authority = None if isinstance(tls, bool) or tls is None else _read_certificate(Path(tls))
        self._options: list[tuple[str, Any]] = _OPTIONS
        self._tls_faults = _TLS_FAULTS if tls else {}

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].rpartition("/")[2].strip("[]")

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
        with self.open_channel() as channel:
            is_upload = isinstance(request, pb.EvaluateRequest)
            call: Any = (channel.stream_unary if is_upload else channel.unary_unary)(f"/{wire.SERVICE}/{method}")
            reply = call(_in_parts(request) if is_upload else request.SerializeToString(), timeout, self.metadata)
        return response_type.FromString(reply)

    def call(self, method: str, request: Message, response_type: type[Response], timeout: float) -> Response:
        """Tries until the server answers, and for as long as it answers that it is still getting ready."""
        timer = WaitTimer(self.address, timeout)
        while True:
            try:
                response = self.call_once(method, request, response_type, min(timer.seconds_left, 86_400))
            except grpc.RpcError as error:
                timer.check(self.explain(error), progressed=False, longest_step=timeout)
            else:
                waiting = getattr(response, "waiting", None)
                if waiting is None or not waiting.reason:
                    return response
                timer.check(waiting.reason, waiting.healthy)
            time.sleep(RETRY_SECONDS)

    def explain(self, error: Any) -> str:
        """Why a call is worth making again. Raises the typed error if it is not."""
        if refusal := _REFUSALS.get(error.code()):
            raise refusal(f"{self.address}: {error.details()}") from None
        for words, fault in self._tls_faults.items():
            if words in (error.details() or ""):
                raise RequestError(f"{self.address}: {fault}. ({error.details()})") from None
        hint = "" if self.uses_tls else "; if it uses TLS, pass tls"
        return f"the server cannot be reached ({error.details()}){hint}"


def _in_parts(request: Any) -> Iterator[bytes]:
    fields = {field.name: value for field, value in request.ListFields() if field.name != "upload"}
    yield pb.EvaluateRequest(**fields).SerializeToString()
    for chunk in request.upload:
        yield pb.EvaluateRequest(upload=[chunk]).SerializeToString()


def _read_certificate(path: Path) -> bytes:
    try:
        certificate = path.read_bytes()
    except OSError as error:
        raise RequestError(f"The tls certificate cannot be read: {error}") from error
    if b"-----BEGIN CERTIFICATE-----" not in certificate:
        raise RequestError(f"The tls file {str(path)!r} holds no PEM certificate.")
    return certificate
