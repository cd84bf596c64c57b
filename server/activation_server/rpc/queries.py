"""Answers beside the stream: about sequences, prompts and evaluations."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import numpy as np

from activation_client.core.layout import UNKNOWN_ROLE
from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import InputError
from activation_server.queries.prompt_reader import EncodedPrompt, Given, Record
from activation_server.queries.prompter import Prompter
from activation_server.queries.sequence_runner import RunOnModels
from activation_server.rpc.methods import Responses
from activation_server.rpc.requests import MAX_NAME_CHARACTERS, MAX_QUERY_BYTES, Query
from activation_server.sharing.trainer import HEARTBEAT_SECONDS
from activation_server.stream.interface import Description, Stream
from activation_server.stream.memory_plan import out_of_memory_explained
from activation_server.tokens.sequences import TokenSequence
from activation_server.transport.refusal import Refusal
from activation_server.worker import Worker

log = logging.getLogger(__name__)

MAX_SEQUENCES = 1024
MAX_PROMPTS = 256
_TEMPLATE_TOKENS = 128
PROMPT_ANSWER_BYTES = 64 << 20
"""An answer is larger only if it is for one prompt."""


@dataclass(eq=False)
class Job:
    """A query that is being answered."""

    query: Query
    scored: int = 0
    """Of an evaluation: how many of this call's sequences are done."""
    is_cancelled: bool = False

    @property
    def name(self) -> str:
        """Of an evaluation: its trainer's."""
        return self.query.request.name[:MAX_NAME_CHARACTERS]

    @property
    def done(self) -> int:
        """Of an evaluation, which may take many calls: the sequences that are done, out of `sequences`."""
        return self.query.request.sequences_before + self.scored

    @property
    def sequences(self) -> int:
        request = self.query.request
        return max(request.sequences_in_all, request.sequences_before + len(request.sequences) + len(request.prompts))


class Answerer:
    """Answers queries from the stream and the models in this process.

    Each kind of query has a thread, because any may be slow and must delay neither batches nor the other kinds. A
    thread has one forward pass at a time with the models, so the harvest keeps its share however many queries wait.
    Evaluations take turns on their thread, a few sequences at a time.
    """

    def __init__(self, stream: Stream, prompter: Prompter | None, models: Worker) -> None:
        self._stream, self._prompter, self._models = stream, prompter, models
        self._description = stream.description
        self._answers: dict[str, Callable[[Any, RunOnModels], Any]] = {
            "GetSequence": self._sequence,
            "GetActivations": self._activations,
            "GetSequences": self._sequences,
        }
        self._threads = {method: Worker(method) for method in (*self._answers, "Evaluate")}
        self._jobs: list[Job] = []
        self._passes_done = 0

    @property
    def evaluations(self) -> list[Job]:
        """Those that are running, the oldest first."""
        return [job for job in self._jobs if job.query.method == "Evaluate"]

    async def answer(self, query: Query) -> Responses:
        job, passes_seen = Job(query), self._passes_done
        self._jobs.append(job)
        work = asyncio.create_task(self._work(job))
        try:
            while not (await asyncio.wait([work], timeout=HEARTBEAT_SECONDS))[0]:
                waiting = pb.Waiting(reason=self._reason(job), healthy=self._passes_done > passes_seen)
                passes_seen = self._passes_done
                yield query.response(waiting=waiting)
        finally:
            self._jobs.remove(job)
            job.is_cancelled = work.cancel()
            if job.is_cancelled and query.method == "Evaluate":
                log.info("Trainer %r has gone, so its evaluation ends at %d of %d.", job.name, job.done, job.sequences)
        yield work.result()

    def _reason(self, job: Job) -> str:
        alike = [each for each in self._jobs if each.query.method == job.query.method]
        if job.query.method != "Evaluate":
            return "the models are running it" if alike[0] is job else f"calls like it ahead: {alike.index(job)}"
        others = ", ".join(repr(each.name) for each in alike if each is not job)
        turns = f", in turns with the evaluations of {others:.300}" if others else ""
        return f"{job.done} of {job.sequences} sequences are evaluated{turns}"

    async def _work(self, job: Job) -> Any:
        method, run = job.query.method, partial(self._run, job)
        try:
            if method == "Evaluate":
                return await self._evaluate(job, run)
            return await self._threads[method].run(self._answers[method], job.query.request, run)
        except InputError as error:
            if method == "GetSequence":  # There the fault is the server's data, and not the request.
                raise
            raise Refusal(str(error)) from error

    def _sequence(self, request: pb.GetSequenceRequest, run: RunOnModels) -> pb.GetSequenceResponse:
        try:
            return pb.GetSequenceResponse(**vars(self._stream.trace(request.sequence)))
        except IndexError as error:
            raise Refusal(f"There is no sequence {request.sequence}. ({error})") from error

    def _activations(self, request: pb.GetActivationsRequest, run: RunOnModels) -> pb.GetActivationsResponse:
        """Answers as many of the prompts as fit one answer."""
        prompter, layout, prompts = self._with_models(), self._description.layout, self._encoded(request.prompts)
        sizes = np.cumsum([4 * layout.width * len(prompt.token_ids) for prompt in prompts])
        _check_size(sizes[0], "Shorten the prompt")
        prompts = prompts[: max(1, int(np.count_nonzero(sizes <= PROMPT_ANSWER_BYTES)))]
        response = pb.GetActivationsResponse(factors=self._description.factors, widths=layout.widths)
        for prompt, values in zip(prompts, prompter.answer(prompts, run), strict=True):
            response.answers.add(
                token_ids=prompt.token_ids.tolist(),
                tokens=prompt.tokens,
                activations=values,
                roles=_role_bytes(prompt.sequence),
                served=prompt.sequence.keep.tobytes(),
                warnings=prompt.warnings,
            )
        return response

    def _encoded(self, prompts: Sequence[pb.Prompt]) -> list[EncodedPrompt]:
        if not 1 <= len(prompts) <= MAX_PROMPTS:
            raise Refusal(f"The call has {len(prompts)} prompts, and must have 1 to {MAX_PROMPTS}.")
        return [self._with_models().reader.encode(_given(each)) for each in prompts]

    def _sequences(self, request: pb.GetSequencesRequest, run: RunOnModels) -> pb.GetSequencesResponse:
        runner, sites, layout = self._with_models().sequences, self._checked_sites(request), self._description.layout
        most_rows = len(request.sequences) * self._description.config["seq_len"]
        _check_size(most_rows * layout.select(sites).row_bytes, "Lower batch_size, or ask for fewer sites")
        response = pb.GetSequencesResponse()
        for each in runner.harvest(list(request.sequences), run):
            response.sequences.add(
                id=each.id,
                source_index=each.sequence.source_index,
                token_ids=each.sequence.ids.astype("<i4").tobytes(),
                roles=_role_bytes(each.sequence),
                served=each.served.tobytes(),
                activations=layout.pick(each.values, sites).tobytes(),
            )
        return response

    async def _evaluate(self, job: Job, run: RunOnModels) -> pb.EvaluateResponse:
        response, answers = pb.EvaluateResponse(), self._scores(job.query, run)
        while (scores := await self._threads["Evaluate"].run(lambda: next(answers, None))) is not None:
            response.sequences.append(scores)
            job.scored += 1
        return response

    def _scores(self, query: Query, run: RunOnModels) -> Iterator[pb.Scores]:
        request, runner = query.request, self._with_models().sequences
        sites = self._checked_sites(request) or list(range(len(self._description.sites)))
        if request.prompts and request.sequences:
            raise Refusal("The call has both sequences and prompts.")
        prompts = [each.sequence for each in self._encoded(request.prompts)] if request.prompts else []
        found = runner.evaluate(prompts or request.sequences, sites, request.ablates_with_mean, query.upload, run)
        for number, scores in enumerate(found):
            message = pb.Scores(id=number if prompts else request.sequences[number], values=scores.losses.tobytes())
            for site, pair in zip(sites, scores.predictions, strict=False):
                for field, (ids, log_probs) in zip((message.clean, message.spliced), pair, strict=True):
                    tokens = [runner.token_text(site, id, prompts[number].is_conversation) for id in ids]
                    field.add(tokens=tokens, token_ids=ids, log_probs=log_probs)
            yield message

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

    def _run(self, job: Job, forward_pass: Callable[[], Any]) -> Any:
        def unless_cancelled() -> Any:
            if job.is_cancelled:
                raise Refusal("The caller has gone.", grpc.StatusCode.CANCELLED)
            return forward_pass()

        with out_of_memory_explained():
            result = self._models.submit(unless_cancelled).result()
        self._passes_done += 1
        return result


def most_answer_bytes(query: Query, description: Description) -> int:
    """An answer is held as a message, in protobuf's buffer, as bytes and by gRPC. One past its limit is refused."""
    request, seq_len, row_bytes = query.request, description.config.get("seq_len", 0), description.layout.row_bytes
    if query.method == "GetSequences":
        sites = [site for site in set(request.sites) if site < len(description.sites)]
        size = len(request.sequences) * seq_len * description.layout.select(sites).row_bytes
    elif query.method == "GetActivations":
        tokens = sum(min(seq_len, prompt.ByteSize() + _TEMPLATE_TOKENS) for prompt in request.prompts)
        size = min(2 * row_bytes * tokens, max(PROMPT_ANSWER_BYTES, 2 * row_bytes * seq_len))
    else:
        return 0
    return 4 * size if size <= MAX_QUERY_BYTES else 0


def _check_size(size: int, remedy: str) -> None:
    if size > MAX_QUERY_BYTES:
        raise Refusal(f"The answer could take {size:,} bytes, and the limit is {MAX_QUERY_BYTES:,}. {remedy}.")


def _given(prompt: pb.Prompt) -> Given:
    match prompt.WhichOneof("kind"):
        case "text":
            return prompt.text
        case "conversation":
            return Record(_object(prompt.conversation.record), _object(prompt.conversation.template_args))
        case "tokens":
            return np.array(prompt.tokens.ids, np.int64)
    raise Refusal("A prompt has no text, conversation or tokens.")


def _object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text or "{}"), dict):
            json.dumps(found, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair.
            return found
    raise Refusal("A conversation's record and template_args must be JSON objects, in valid Unicode.")


def _role_bytes(sequence: TokenSequence) -> bytes:
    return bytes([UNKNOWN_ROLE]) * len(sequence.ids) if sequence.roles is None else sequence.roles.tobytes()
