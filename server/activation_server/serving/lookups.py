"""Answers about one sequence or one prompt, beside the stream."""

import numpy as np

from activation_client.v1 import activations_pb2 as pb
from activation_server.buffer.rows import Stream
from activation_server.errors import InputError
from activation_server.prompts.answering import Conversation, Prompter
from activation_server.serving.requests import Refusal
from activation_server.serving.worker import Worker


class Lookups:
    """Each kind has a thread, because either may be slow and must delay neither batches nor the other."""

    def __init__(self, stream: Stream, prompter: Prompter | None, harvest: Worker) -> None:
        self._stream = stream
        self._prompter = prompter
        self._harvest = harvest
        self._traces, self._prompts = Worker("trace"), Worker("prompt")

    async def sequence(self, request: pb.GetSequenceRequest) -> pb.GetSequenceResponse:
        try:
            trace = await self._traces.run(self._stream.trace, request.sequence)
        except IndexError as error:
            raise Refusal(f"There is no sequence {request.sequence}. ({error})") from error
        return pb.GetSequenceResponse(**vars(trace))

    async def activations(self, request: pb.GetActivationsRequest) -> pb.GetActivationsResponse:
        # One at a time, so that prompts and forward batches take turns however many prompts are waiting.
        return await self._prompts.run(self._answer, request)

    def _answer(self, request: pb.GetActivationsRequest) -> pb.GetActivationsResponse:
        if self._prompter is None:
            raise Refusal("This server replays a recording, and has no models. Ask a live server.")
        try:
            prompt = self._prompter.encode(_given(request))
        except InputError as error:
            raise Refusal(str(error)) from error
        acts = self._prompter.answer(prompt, lambda job: self._harvest.submit(job).result())
        return pb.GetActivationsResponse(
            token_ids=prompt.token_ids.tolist(),
            tokens=prompt.tokens,
            activations=acts.numpy().tobytes(),
            factors=self._stream.description.factors,
        )


def _given(request: pb.GetActivationsRequest) -> str | Conversation | np.ndarray:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "conversation":
            return [{"role": each.role, "content": each.content} for each in request.conversation.messages]
        case "tokens":
            return np.array(request.tokens.ids, np.int64)
    raise Refusal("The request has no prompt.")
