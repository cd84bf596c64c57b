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
from activation_client.queries.prompts import PromptActivations, TracedSequence, next_request
from activation_client.queries.whole_sequences import Selection, SequenceBatch, by_shard, padded
from activation_client.stream.endpoint import Endpoint
from activation_client.stream.question import Question, close_all
from activation_client.stream.to_device import resolve_device, to_device
from activation_client.v1 import activations_pb2 as pb
from activation_client.view import View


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

    def trace(self, id: int) -> TracedSequence:
        found = self._ask("GetSequence", pb.GetSequenceRequest(sequence=id)).answer(self._timeout)
        return TracedSequence(list(found.token_ids), list(found.tokens), found.text, found.source)

    def activations(self, prompts: list[pb.Prompt], normalize: bool) -> list[PromptActivations]:
        results: list[PromptActivations] = []
        while len(results) < len(prompts):
            request = next_request(prompts, len(results), self.expected)
            found = self._ask("GetActivations", request).answer(self._timeout)
            results += [self._prompt_activations(answer, found, normalize) for answer in found.answers]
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
        reconstruct: Callable[[Any], Any],
        spliced: list[int],
        request: pb.EvaluateRequest,
        on_progress: Callable[[], object],
    ) -> Evaluation:
        """`spliced` indexes the view's sites. `request` has what all of the evaluation's calls share."""
        numbers = self._view.site_numbers or range(len(info.sites))
        request.sites[:], request.sequences_in_all = [numbers[site] for site in spliced], len(wanted.ids)
        self._ask("Evaluate", request).answer(self._timeout)  # So that a server that cannot do it says so first.
        sums = LossSums(tuple(info.sites[site] for site in spliced), info.roles)
        with contextlib.closing(self._batches(wanted)) as batches:
            for found in batches:
                uploads = self._reconstructed(info, reconstruct, found, spliced)
                for part in by_shard(uploads, wanted.shards):
                    request.sequences[:] = part
                    question = self._ask("Evaluate", request, b"".join(uploads.pop(id) for id in part))
                    for scores in question.answer(self._timeout).sequences:
                        sums.add(next(each for each in found if each.id == scores.id), scores)
                    request.sequences_before += len(part)
                    on_progress()
        return sums.result()

    def _ask(self, method: str, request: Any, upload: bytes = b"") -> Question:
        if self.expected is not None:
            request.expected.CopyFrom(self.expected)
        return Question(self._endpoint, method, request, upload, self._open)

    def _batches(self, wanted: Selection) -> Generator[list[pb.Sequence], None, None]:
        def ask(ids: list[int]) -> Question:
            return self._ask("GetSequences", pb.GetSequencesRequest(sequences=ids, sites=self._view.site_numbers))

        return wanted.batches(ask, self._timeout)

    def _prompt_activations(self, answer: Any, found: pb.GetActivationsResponse, normalize: bool) -> PromptActivations:
        view, whole = self._view, RowLayout(tuple(found.widths))
        sites = pick_sites(len(found.factors), view.site_numbers)
        values = np.frombuffer(answer.activations, "<f4").reshape(len(answer.token_ids), -1)
        layout, acts = whole.select(sites), torch.from_numpy(whole.pick(values, sites))
        if normalize:
            acts *= layout.spread([found.factors[site] for site in sites])
        acts = acts.to(resolve_device(view.device), view.dtype)
        return PromptActivations(view.arrange(acts, layout), list(answer.token_ids), list(answer.tokens))

    def _reconstructed(
        self, info: Info, reconstruct: Callable[[Any], Any], found: list[pb.Sequence], spliced: list[int]
    ) -> dict[int, bytes]:
        """Each sequence's part of an upload."""
        view, layout = self._view, RowLayout(info.widths)
        masks = [np.frombuffer(each.served, bool) for each in found]
        rows = [
            np.frombuffer(each.activations, BITS).reshape(len(mask), -1)[mask]
            for each, mask in zip(found, masks, strict=True)
        ]
        if not sum(map(len, rows)):
            return {}
        given = view.arrange(view.convert(from_bits(np.concatenate(rows)), layout, info.factors), layout)
        with torch.no_grad():
            values = torch.cat(checked_sites(given, reconstruct(given), spliced, info.sites), dim=1)
        if view.normalize:
            values /= layout.select(spliced).spread([info.factors[site] for site in spliced])
        parts = values.split([len(each) for each in rows])
        return {each.id: each.served + part.numpy().tobytes() for each, part in zip(found, parts, strict=True)}
