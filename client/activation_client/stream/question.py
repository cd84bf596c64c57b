"""Calls beside the stream, made so that they can be timed, repeated and cancelled."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from activation_client.core import wire
from activation_client.errors import ActivationError
from activation_client.stream import forks
from activation_client.stream.endpoint import POLL_SECONDS, RETRY_SECONDS, Endpoint, WaitTimer
from activation_client.v1 import activations_pb2 as pb

_SILENT_SECONDS = 2.0
_NO_ANSWER = "the server has not answered"

Upload = bytes | bytearray


class Attempt:
    """One call. Its own thread gives `deliver` each response, and last `None` or the `grpc.RpcError` that ended it."""

    def __init__(
        self, endpoint: Endpoint, method: str, request: Message, upload: Upload, deliver: Callable[[Any], object]
    ) -> None:
        self.parts_sent = 0
        self._endpoint, self._channel = endpoint, endpoint.open_channel()
        call: Any = self._channel.stream_stream(f"/{wire.SERVICE}/{method}")
        self._call = forks.leak_in_children(call(self._parts(request, upload), metadata=endpoint.metadata))
        arguments = (getattr(pb, f"{method}Response"), deliver)
        self.thread = threading.Thread(target=self._read, args=arguments, name="activation-question", daemon=True)
        self.thread.start()

    def cancel(self) -> None:
        self._call.cancel()

    def _parts(self, request: Message, upload: Upload) -> Iterator[bytes]:
        yield request.SerializeToString()
        for first in range(0, len(upload), wire.UPLOAD_CHUNK_BYTES):
            self.parts_sent += 1
            yield pb.EvaluateRequest(upload=bytes(upload[first : first + wire.UPLOAD_CHUNK_BYTES])).SerializeToString()

    def _read(self, response_type: Any, deliver: Callable[[Any], object]) -> None:
        ending = None
        try:
            for message in self._call:
                self._endpoint.has_answered = True
                deliver(response_type.FromString(message))
        except grpc.RpcError as error:
            ending = error.with_traceback(None)
        finally:
            self._channel.close()
            deliver(ending)


class Question:
    """A call that is sent at once, and whose answer is collected later.

    It is made again only while `answer` waits for it, so a question that is abandoned leaves nothing running.
    """

    def __init__(
        self, endpoint: Endpoint, method: str, request: Message, upload: Upload, open_questions: set["Question"]
    ) -> None:
        """It is in `open_questions` until it is closed."""
        self._endpoint, self._asked, self._open_questions = endpoint, (method, request, upload), open_questions
        self._heard: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._attempt = Attempt(endpoint, *self._asked, self._heard.put)
        open_questions.add(self)

    def answer(self, timeout: float) -> Any:
        """Waits through the server's restarts, and for as long as the server reports progress."""
        forks.refuse_if_inherited()
        timer, reason, heard_at, parts_sent = WaitTimer(self._endpoint.address, timeout), _NO_ANSWER, 0.0, 0
        try:
            while self in self._open_questions:
                progressed, parts_sent = self._attempt.parts_sent > parts_sent, self._attempt.parts_sent
                try:
                    heard = self._heard.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    is_silent = timer.waited - heard_at > _SILENT_SECONDS
                    timer.check(_NO_ANSWER if is_silent else reason, progressed)
                    continue
                if isinstance(heard, grpc.RpcError):
                    reason = self._endpoint.explain(heard)
                elif heard is not None and not heard.HasField("waiting"):
                    return heard
                elif heard is not None:
                    reason, progressed = heard.waiting.reason, heard.waiting.healthy
                timer.check(reason, progressed and isinstance(heard, Message))
                heard_at = timer.waited
                if not isinstance(heard, Message) and self in self._open_questions:
                    time.sleep(RETRY_SECONDS)
                    self._attempt = Attempt(self._endpoint, *self._asked, self._heard.put)
            raise ActivationError("The client was closed.")
        finally:
            self._end()

    def close(self) -> None:
        """Cancels the call, at the server too. Any thread may call this."""
        if self in self._open_questions:
            self._end()

    def _end(self) -> None:
        self._open_questions.discard(self)
        if not forks.inherited():
            self._attempt.cancel()
            if threading.current_thread() is not self._attempt.thread:  # The garbage collector runs on any thread.
                self._attempt.thread.join(2)


def close_all(questions: set[Question]) -> None:
    for question in list(questions):
        question.close()
