"""What a client can ask beside the stream: sequences, prompts and evaluations."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import torch

from activation_client.core.layout import BITS, RowLayout, from_bits
from activation_client.info import Info, pick_sites
from activation_client.queries.evaluation import Evaluation, LossSums, checked_sites
from activation_client.queries.prompts import OtherSequence, PromptActivations, TracedSequence, add_prompts
from activation_client.queries.whole_sequences import Selection, SequenceBatch, by_shard, padded
from activation_client.stream.endpoint import Endpoint, log
from activation_client.stream.question import Question, close_all
from activation_client.stream.to_device import resolve_device, to_device
from activation_client.v1 import activations_pb2 as pb
from activation_client.view import View

_PROMPTS_AT_ONCE = 32

Reconstruct = Callable[[Any], Any]
Answer = pb.GetActivationsResponse.Answer


class Queries:
    """Makes a client's calls beside the stream, and gives their results in that client's view.

    `BufferClient` checks the arguments, and documents them.
    """

    def __init__(self, endpoint: Endpoint, view: View, timeout: float) -> None:
        self.expected: pb.Identity | None = None
        """Once this is set, a server with another stream refuses every call."""
        self._endpoint, self._view, self._timeout = endpoint, view, timeout
        self._open: set[Question] = set()
        weakref.finalize(self, close_all, self._open)  # At exit too, while their threads can still end.

    def cancel(self) -> None:
        """Ends every call that is under way."""
        close_all(self._open)

    def info(self) -> pb.Info:
        return self._ask("GetInfo", pb.GetInfoRequest()).answer(self._timeout).info

    def continue_from(self, earlier: pb.Identity) -> tuple[pb.Identity, list[str]]:
        """The server's identity, and how it differs from `earlier`. It refuses if a place cannot be carried over."""
        request = pb.GetInfoRequest(earlier=earlier, is_brief=True)
        answer = Question(self._endpoint, "GetInfo", request, b"", self._open).answer(self._timeout)
        return answer.info.identity, list(answer.changes)

    def trace(self, id: int, model: int) -> TracedSequence:
        found = self._ask("GetSequence", pb.GetSequenceRequest(sequence=id)).answer(self._timeout)
        if model and found.others:
            own = found.others[model - 1]
            positions = dict(zip(own.row_positions, own.positions, strict=True))
            return OtherSequence(list(own.token_ids), list(own.tokens), own.text, found.source, positions)
        return TracedSequence(list(found.token_ids), list(found.tokens), found.text, found.source)

    def activations(self, prompts: list[pb.Prompt], normalize: bool) -> list[PromptActivations]:
        results = []
        for answer, values, layout in self._run_prompts(prompts, normalize):
            role = torch.from_numpy(np.frombuffer(answer.roles, np.uint8).astype(np.int64)).to(values.device)
            served = torch.from_numpy(_served(answer)).to(values.device)
            acts = self._view.arrange(values, layout)
            results.append(PromptActivations(acts, list(answer.token_ids), list(answer.tokens), role, served))
        return results

    def sequences(self, info: Info, wanted: Selection) -> Iterator[SequenceBatch]:
        view, layout = self._view, RowLayout(info.widths)
        for found in self._batches(wanted):
            bits, labels = padded(found, info.config["seq_len"], layout.width)
            values = view.convert(from_bits(bits), layout, info.factors)
            yield SequenceBatch(view.arrange(values, layout), *(to_device(each, values.device) for each in labels))

    def evaluate(
        self,
        info: Info,
        wanted: Selection,
        reconstruct: Reconstruct,
        spliced: list[int],
        request: pb.EvaluateRequest,
        on_progress: Callable[[], object],
    ) -> Evaluation:
        """`spliced` indexes the view's sites. `request` has what all of the evaluation's calls share."""
        sums, layout = self._begin_evaluation(info, spliced, request, len(wanted.ids)), RowLayout(info.widths)
        with contextlib.closing(self._batches(wanted)) as batches:
            for found in batches:
                rows = [
                    np.frombuffer(each.activations, BITS).reshape(-1, layout.width)[_served(each)] for each in found
                ]
                values = self._view.convert(from_bits(np.concatenate(rows)), layout, info.factors)
                by_id = {each.id: each for each in found}
                parts = self._uploads(info, reconstruct, values, found, spliced)
                uploads = {each.id: part for each, part in zip(found, parts, strict=True)}
                for ids in by_shard(uploads, wanted.shards):
                    request.sequences[:] = ids
                    question = self._ask("Evaluate", request, b"".join(uploads.pop(id) for id in ids))
                    for scores in question.answer(self._timeout).sequences:
                        sums.add(scores.id, by_id[scores.id], scores)
                    request.sequences_before += len(ids)
                    on_progress()
        return sums.result()

    def evaluate_prompts(
        self,
        info: Info,
        prompts: list[pb.Prompt],
        batch_size: int,
        reconstruct: Reconstruct,
        spliced: list[int],
        request: pb.EvaluateRequest,
        on_progress: Callable[[], object],
    ) -> Evaluation:
        """Like `evaluate`, for prompts."""
        sums = self._begin_evaluation(info, spliced, request, len(prompts))
        while (first := request.sequences_before) < len(prompts):
            add_prompts(request, prompts, first, min(batch_size, _PROMPTS_AT_ONCE))
            ran = list(self._run_prompts(list(request.prompts), self._view.normalize))
            found = [answer for answer, _, _ in ran]
            values = torch.cat([values[torch.from_numpy(_served(answer))] for answer, values, _ in ran])
            upload = b"".join(self._uploads(info, reconstruct, values, found, spliced))
            for scores in self._ask("Evaluate", request, upload).answer(self._timeout).sequences:
                sums.add(first + scores.id, found[scores.id], scores)
            request.sequences_before += len(found)
            request.ClearField("prompts")
            on_progress()
        return sums.result()

    def _begin_evaluation(self, info: Info, spliced: list[int], request: pb.EvaluateRequest, count: int) -> LossSums:
        numbers = self._view.site_numbers or range(len(info.sites))
        request.sites[:], request.sequences_in_all = [numbers[site] for site in spliced], count
        self._ask("Evaluate", request).answer(self._timeout)  # So that a server that cannot do it says so first.
        return LossSums(tuple(info.sites[site] for site in spliced), info.roles)

    def _ask(self, method: str, request: Any, upload: bytes = b"") -> Question:
        if self.expected is not None:
            request.expected.CopyFrom(self.expected)
        return Question(self._endpoint, method, request, upload, self._open)

    def _batches(self, wanted: Selection) -> Generator[list[pb.Sequence], None, None]:
        def ask(ids: list[int]) -> Question:
            return self._ask("GetSequences", pb.GetSequencesRequest(sequences=ids, sites=self._view.site_numbers))

        return wanted.batches(ask, self._timeout)

    def _run_prompts(
        self, prompts: list[pb.Prompt], normalize: bool
    ) -> Iterator[tuple[Answer, torch.Tensor, RowLayout]]:
        """Each prompt's answer, and its `[positions, width]` in the view's sites, dtype and device."""
        view, done, warned = self._view, 0, set[str]()
        while done < len(prompts):
            request = pb.GetActivationsRequest(expected=self.expected)
            add_prompts(request, prompts, done, _PROMPTS_AT_ONCE)
            found = self._ask("GetActivations", request).answer(self._timeout)
            whole, sites = RowLayout(tuple(found.widths)), pick_sites(len(found.factors), view.site_numbers)
            layout, done = whole.select(sites), done + len(found.answers)
            for answer in found.answers:
                for warning in sorted(set(answer.warnings) - warned):
                    log.warning("%s", warning)
                    warned.add(warning)
                raw = np.frombuffer(answer.activations, "<f4").reshape(-1, whole.width)
                values = torch.from_numpy(whole.pick(raw, sites))
                if normalize:
                    values *= layout.spread([found.factors[site] for site in sites])
                yield answer, values.to(resolve_device(view.device), view.dtype), layout

    def _uploads(
        self, info: Info, reconstruct: Reconstruct, rows: torch.Tensor, found: list[Any], spliced: list[int]
    ) -> list[bytes]:
        """Each sequence's or prompt's part of an upload. `rows` are their served rows, end to end."""
        if not len(rows):
            return [each.served for each in found]
        layout = RowLayout(info.widths)
        given = self._view.arrange(rows, layout)
        with torch.no_grad():
            values = torch.cat(checked_sites(given, reconstruct(given), spliced, info.sites), dim=1)
        if self._view.normalize:
            values /= layout.select(spliced).spread([info.factors[site] for site in spliced])
        parts = values.split([int(_served(each).sum()) for each in found])
        return [each.served + part.numpy().tobytes() for each, part in zip(found, parts, strict=True)]


def _served(found: pb.Sequence | Answer) -> np.ndarray:
    return np.frombuffer(found.served, bool).copy()
