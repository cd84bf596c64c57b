"""What a client can ask beside the stream: sequences, prompts and evaluations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from activation_client.core.host_memory import HostMemory
from activation_client.core.layout import BITS, RowLayout, from_bits
from activation_client.core.state import State
from activation_client.core.wire import UPLOAD_CHUNK_BYTES
from activation_client.errors import RequestError, ServerError
from activation_client.info import Info, pick_sites, site_numbers
from activation_client.options import site_list, whole_number
from activation_client.queries.evaluation import Evaluation, LossSums, checked_sites
from activation_client.queries.prompts import Prompt, PromptActivations, TracedSequence, listed_prompts, prompt_request
from activation_client.queries.whole_sequences import SequenceBatch, by_shard, listed_ids, padded, select
from activation_client.stream.endpoint import Endpoint
from activation_client.stream.prefetch import Prefetcher
from activation_client.stream.to_device import resolve_device, to_device
from activation_client.v1 import activations_pb2 as pb

_PROMPTS_AT_ONCE = 32


class Queries(ABC):
    """The part of `BufferClient` that follows its sites, scale, dtype and device, and leaves its place alone."""

    _endpoint: Endpoint
    _subscribe: pb.Subscribe
    _state: State
    _prefetcher: Prefetcher | None
    _sites: list[int | str]
    _expect: str | list[str] | None
    _one_site: bool
    _normalize: bool
    _dtype: torch.dtype
    _device: torch.device | str | int | None
    _timeout: float
    _results: HostMemory

    @property
    @abstractmethod
    def info(self) -> Info: ...

    def sequence(self, id: Any) -> Any:
        """The `TracedSequence` behind a value of `Batch.sequence`, or a list of them for many ids.

        A tensor with one element counts as one id.
        """
        if isinstance(id, list | tuple | range) or (np.ndim(id) and len(id) != 1):
            ids = listed_ids(id)
            found = {each: self.sequence(each) for each in set(ids)}
            return [found[each] for each in ids]
        request = pb.GetSequenceRequest(sequence=whole_number("id", id, 0, 2**63 - 1))
        trace = self._call("GetSequence", request, pb.GetSequenceResponse)
        return TracedSequence(list(trace.token_ids), list(trace.tokens), trace.text, trace.source)

    def activations(
        self, prompt: Prompt | Sequence[Prompt], *, normalize: bool | None = None, add_generation_prompt: bool = False
    ) -> Any:
        """The `PromptActivations` of a text, a conversation or a list of token ids. A list of those gives a list.

        `normalize` is by default the client's. `add_generation_prompt` ends each conversation with the opening of an
        assistant's turn.
        """
        many = listed_prompts(prompt)
        requests = [prompt_request(each) for each in many or [prompt]]
        for request in requests:
            request.add_generation_prompt = add_generation_prompt
        results = []
        for first in range(0, len(requests), _PROMPTS_AT_ONCE):
            part = pb.GetActivationsRequest(prompts=requests[first : first + _PROMPTS_AT_ONCE], reads_widths=True)
            found = self._call("GetActivations", part if many else requests[0], pb.GetActivationsResponse)
            if add_generation_prompt and not found.widths:
                raise ServerError(f"{self._endpoint.address} is too old for add_generation_prompt. Upgrade it.")
            for answer in found.answers or [found]:
                results.append(
                    self._prompt_activations(answer, found, self._normalize if normalize is None else normalize)
                )
        return results if many else results[0]

    def sequences(
        self,
        count: int | None = None,
        *,
        split: Literal["train", "validation"] | None = None,
        start: int = 0,
        ids: Sequence[int] | torch.Tensor | None = None,
        batch_size: int | None = None,
    ) -> Iterator[SequenceBatch]:
        """Whole sequences in order, in batches. It does not move this client's place in the stream.

        Args:
            count: In all, for all ranks together. By default, to the split's end. Ranks take the sequences in turn.
            split: By default, the client's.
            start: The first one's index in the split, or its id.
            ids: These, of either split, instead of `count` and `start`.
            batch_size: Sequences in a batch.
        """
        wanted = select(self.info, split or self._state.split, count, start, ids, batch_size)
        own = replace(wanted, ids=wanted.ids[self._subscribe.rank :: self._subscribe.world_size])
        return map(self._sequence_batch, own.batches(self._get_sequences))

    def evaluate(
        self,
        reconstruct: Callable[[Any], Any],
        sequences: int | Sequence[int] | torch.Tensor = 64,
        *,
        split: Literal["train", "validation"] = "validation",
        ablation: Literal["zero", "mean"] = "zero",
        splice: int | str | Sequence[int | str] | None = None,
        batch_size: int | None = None,
    ) -> Evaluation:
        """The models' losses with a reconstruction spliced in at one site at a time. Ranks do not divide this.

        Args:
            reconstruct: Takes what `next()` gives, or `site_acts` for unequal widths, and returns the same shape.
            sequences: How many from the split's start, or their ids.
            ablation: What `ablated_loss` puts in place of the site: zeros, or `info.mean`.
            splice: Which of this client's sites to splice, by number or name. By default, all.
            batch_size: Sequences in each call of `reconstruct`.
        """
        if ablation not in ("zero", "mean"):
            raise RequestError(f"ablation must be 'zero' or 'mean', not {ablation!r}.")
        info, (count, ids) = self.info, (sequences, None) if np.ndim(sequences) == 0 else (None, sequences)
        wanted = select(info, split, count, 0, ids, batch_size)
        spliced = pick_sites(len(info.sites), site_numbers(site_list(splice), info.sites), "splice")
        numbers = self._site_numbers() or range(len(info.sites))
        base = pb.EvaluateRequest(sites=[numbers[site] for site in spliced], ablates_with_mean=ablation == "mean")
        self._call("Evaluate", base, pb.EvaluateResponse)  # So that a server that cannot do it says so first.
        sums = LossSums(tuple(info.sites[site] for site in spliced), info.roles)
        for found in wanted.batches(self._get_sequences):
            uploads = self._reconstructed(reconstruct, found, spliced)
            for part in by_shard(uploads, wanted.shards):
                request = pb.EvaluateRequest(sequences=part, upload=_in_chunks(b"".join(uploads[id] for id in part)))
                request.MergeFrom(base)
                for scores in self._call("Evaluate", request, pb.EvaluateResponse).sequences:
                    sums.add(next(each for each in found if each.id == scores.id), scores)
                if self._prefetcher:
                    self._prefetcher.note_reading()
        return sums.result()

    def _call(self, method: str, request: Any, response_type: Any) -> Any:
        if self._state.identity is not None:
            request.expected.CopyFrom(self._state.identity)
        return self._endpoint.call(method, request, response_type, self._timeout)

    def _site_numbers(self) -> list[int]:
        """Names take a call to the server, and so does `expect`."""
        if self._expect is not None or any(isinstance(site, str) for site in self._sites):
            _ = self.info
        return [int(site) for site in self._sites]

    def _delivered(self, values: torch.Tensor, layout: RowLayout, factors: Sequence[float]) -> torch.Tensor:
        """Flat values at the stream's scale, as this client wants them."""
        values = values.to(resolve_device(self._device))
        if not self._normalize:
            values = self._results.convert(values, torch.float32).div_(to_device(layout.spread(factors), values.device))
        return self._results.convert(values, self._dtype)

    def _arranged(self, values: torch.Tensor, layout: RowLayout) -> Any:
        return values if self._one_site else layout.arrange(values)

    def _prompt_activations(self, answer: Any, found: pb.GetActivationsResponse, normalize: bool) -> PromptActivations:
        sites = pick_sites(len(found.factors), self._site_numbers())
        values = np.frombuffer(answer.activations, "<f4").reshape(len(answer.token_ids), -1)
        whole = RowLayout(tuple(found.widths) or (values.shape[1] // len(found.factors),) * len(found.factors))
        layout, acts = whole.select(sites), torch.from_numpy(whole.pick(values, sites))
        if normalize:
            acts *= layout.spread([found.factors[site] for site in sites])
        acts = acts.to(resolve_device(self._device), self._dtype)
        return PromptActivations(list(answer.token_ids), list(answer.tokens), self._arranged(acts, layout))

    def _get_sequences(self, ids: list[int]) -> Sequence[pb.Sequence]:
        request = pb.GetSequencesRequest(sequences=ids, sites=self._site_numbers())
        return self._call("GetSequences", request, pb.GetSequencesResponse).sequences

    def _sequence_batch(self, found: list[pb.Sequence]) -> SequenceBatch:
        layout = RowLayout(self.info.widths)
        bits, labels = padded(found, self.info.config["seq_len"], layout.width)
        values = self._delivered(from_bits(bits), layout, self.info.factors)
        return SequenceBatch(self._arranged(values, layout), *(to_device(each, values.device) for each in labels))

    def _reconstructed(
        self, reconstruct: Callable[[Any], Any], found: list[pb.Sequence], spliced: list[int]
    ) -> dict[int, bytes]:
        """Each sequence's part of an upload."""
        info, layout = self.info, RowLayout(self.info.widths)
        masks = [np.frombuffer(each.served, bool) for each in found]
        rows = [
            np.frombuffer(each.activations, BITS).reshape(len(mask), -1)[mask]
            for each, mask in zip(found, masks, strict=True)
        ]
        if not sum(map(len, rows)):
            return {}
        given = self._arranged(self._delivered(from_bits(np.concatenate(rows)), layout, info.factors), layout)
        with torch.no_grad():
            values = torch.cat(checked_sites(given, reconstruct(given), spliced, info.sites), dim=1)
        if self._normalize:
            values /= layout.select(spliced).spread([info.factors[site] for site in spliced])
        parts = values.split([len(each) for each in rows])
        return {each.id: each.served + part.numpy().tobytes() for each, part in zip(found, parts, strict=True)}


def _in_chunks(data: bytes) -> list[bytes]:
    return [data[first : first + UPLOAD_CHUNK_BYTES] for first in range(0, len(data), UPLOAD_CHUNK_BYTES)]
