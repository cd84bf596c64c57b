"""Answers beside the stream: about sequences, prompts and evaluations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from activation_client.core.layout import UNKNOWN_ROLE
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError
from activation_server.queries.prompter import Given, Prompter
from activation_server.rpc.requests import MAX_LOOKUP_BYTES
from activation_server.stream.interface import Stream
from activation_server.stream.memory_plan import out_of_memory_explained
from activation_server.transport.refusal import Refusal
from activation_server.worker import Worker

MAX_SEQUENCES = 1024
MAX_PROMPTS = 256


class Lookups:
    """Each kind has a thread, because any may be slow and must delay neither batches nor the others.

    A thread has one job at a time with the models, so lookups and forward batches take turns however many wait.
    """

    def __init__(self, stream: Stream, prompter: Prompter | None, models: Worker) -> None:
        self._stream, self._prompter, self._models = stream, prompter, models
        self._description = stream.description
        self._answers: dict[str, Callable[[Any], Any]] = {
            "GetSequence": self._sequence,
            "GetActivations": self._activations,
            "GetSequences": self._sequences,
            "Evaluate": self._evaluate,
        }
        self._threads = {method: Worker(method) for method in self._answers}

    async def answer(self, method: str, request: Any) -> bytes:
        try:
            return await self._threads[method].run(lambda: self._answers[method](request).SerializeToString())
        except InputError as error:
            if method == "GetSequence":  # There the fault is the server's data, and not the request.
                raise
            raise Refusal(str(error)) from error

    def _sequence(self, request: pb.GetSequenceRequest) -> pb.GetSequenceResponse:
        try:
            return pb.GetSequenceResponse(**vars(self._stream.trace(request.sequence)))
        except IndexError as error:
            raise Refusal(f"There is no sequence {request.sequence}. ({error})") from error

    def _activations(self, request: pb.GetActivationsRequest) -> pb.GetActivationsResponse:
        if len(request.prompts) > MAX_PROMPTS:
            raise Refusal(f"The call has {len(request.prompts)} prompts, and the limit is {MAX_PROMPTS}.")
        prompter, layout = self._with_models(), self._description.layout
        prompts = [prompter.encode(_given(each), each.add_generation_prompt) for each in request.prompts or [request]]
        _check_size(4 * layout.width * sum(len(prompt.token_ids) for prompt in prompts), "Send fewer prompts at once")
        answers = [
            pb.GetActivationsResponse(token_ids=prompt.token_ids.tolist(), tokens=prompt.tokens, activations=values)
            for prompt, values in zip(prompts, prompter.answer(prompts, self._run), strict=True)
        ]
        response = pb.GetActivationsResponse(answers=answers) if request.prompts else answers[0]
        response.MergeFrom(pb.GetActivationsResponse(factors=self._description.factors, widths=layout.widths))
        return response

    def _sequences(self, request: pb.GetSequencesRequest) -> pb.GetSequencesResponse:
        runner, sites, layout = self._with_models().sequences, self._checked_sites(request), self._description.layout
        most_rows = len(request.sequences) * self._description.config["seq_len"]
        _check_size(most_rows * layout.select(sites).row_bytes, "Lower batch_size, or ask for fewer sites")
        response = pb.GetSequencesResponse()
        for each in runner.harvest(list(request.sequences), self._run):
            ids, roles = each.sequence.ids, each.sequence.roles
            response.sequences.add(
                id=each.id,
                source_index=each.sequence.source_index,
                token_ids=ids.astype("<i4").tobytes(),
                roles=bytes([UNKNOWN_ROLE]) * len(ids) if roles is None else roles.tobytes(),
                served=each.served.tobytes(),
                activations=layout.pick(each.values, sites).tobytes(),
            )
        return response

    def _evaluate(self, request: pb.EvaluateRequest) -> pb.EvaluateResponse:
        runner, ids = self._with_models().sequences, list(request.sequences)
        sites = self._checked_sites(request) or list(range(len(self._description.sites)))
        scores = runner.evaluate(ids, sites, request.ablates_with_mean, bytearray().join(request.upload), self._run)
        return pb.EvaluateResponse(
            sequences=[pb.Scores(id=id, values=values.tobytes()) for values, id in zip(scores, ids, strict=True)]
        )

    def _checked_sites(self, request: pb.GetSequencesRequest | pb.EvaluateRequest) -> list[int]:
        sites, count = list(request.sites), len(self._description.sites)
        if len(request.sequences) > MAX_SEQUENCES:
            raise Refusal(f"The call has {len(request.sequences)} sequences, and the limit is {MAX_SEQUENCES}.")
        if len(set(sites)) < len(sites) or max(sites, default=0) >= count:
            raise Refusal(f"The sites must differ, and be from 0 to {count - 1}.")
        return sites

    def _with_models(self) -> Prompter:
        if self._prompter is None:
            raise Refusal(
                "This server replays a recording, and has no models. Ask a live server with the recording's config, "
                "and with evaluation = true if it is to evaluate."
            )
        return self._prompter

    def _run(self, job: Callable[[], Any]) -> Any:
        with out_of_memory_explained():
            return self._models.submit(job).result()


def _check_size(size: int, remedy: str) -> None:
    if size > MAX_LOOKUP_BYTES:
        raise Refusal(f"The answer could take {size:,} bytes, and the limit is {MAX_LOOKUP_BYTES:,}. {remedy}.")


def _given(request: pb.GetActivationsRequest) -> Given:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "conversation":
            return [{"role": each.role, "content": each.content} for each in request.conversation.messages]
        case "tokens":
            return np.array(request.tokens.ids, np.int64)
    raise Refusal("The request has no prompt.")
