"""The class that trainers use."""

import contextlib
import copy
import inspect
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch

from activation_client import wrappers
from activation_client.batch import Batch
from activation_client.core import wire
from activation_client.core.host_memory import HostMemory
from activation_client.core.layout import ELEMENT, RowLayout, batch_labels
from activation_client.core.state import State
from activation_client.errors import ActivationError, EndOfStream, RequestError, StateMismatchError, StreamTimeoutError
from activation_client.info import Info, Site, check_expected, describe, pick_sites, site_numbers
from activation_client.options import expected_names, site_list, subscription, whole_number
from activation_client.queries.asking import Queries
from activation_client.queries.evaluation import Evaluation
from activation_client.queries.prompts import Prompt, listed_prompts, prompt_messages
from activation_client.queries.whole_sequences import SequenceBatch, listed_ids, select, sequences_at_once
from activation_client.stream import forks
from activation_client.stream.endpoint import Endpoint, WaitTimer, log
from activation_client.stream.prefetch import Prefetcher
from activation_client.stream.to_device import Arrival, memory_for, resolve_device, to_device
from activation_client.v1 import activations_pb2 as pb
from activation_client.view import View


class BufferClient:
    """One trainer's place in a server's stream. It connects on first use, and reconnects by itself.

    Use it from one thread at a time.

    Args:
        address: `HOST:PORT`.
        dtype: Of the activations. `torch.bfloat16` returns what was sent.
        device: By default, the accelerator that is current at the first batch, or else the CPU.
        batch_size: For this rank. By default, the server's.
        max_rows: End before the rows returned, to all ranks and before a loaded state too, would pass this.
        name: The label in `activation-server status`.
        sites: A list picks and orders sites, by number or as "model:hook". One alone gives `[batch, d_model]`.
        expect: A "model:hook", model or hook for each of this client's sites. Any other stream is refused.
        normalize: False undoes the server's factors, to within bfloat16 rounding.
        rank, world_size: Take slice `rank` of each global batch of `world_size * batch_size` rows. Under
            `torch.distributed` they must be given: `world_size=1` gives each process the whole stream.
        start: "beginning" is the first row. "live" joins running trainers, and counts what it missed in `skipped_rows`.
        on_gap: "wait" never skips. "skip" never holds others back, and counts in `skipped_rows`.
        split: "train" or "validation".
        timeout: Seconds with no batch and no reported progress or hold, before `StreamTimeoutError`.
        token: By default, `$ACTIVATION_TOKEN`.
        tls: True to trust the public authorities, or the path of a PEM certificate to trust.
        shared_memory: False sends the payload over the network even on the server's own host.
        direct: False refuses the plain socket that a server with `--data-port` offers. So does `tls`.
    """

    def __init__(
        self,
        address: str,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        batch_size: int | None = None,
        max_rows: int | None = None,
        name: str | None = None,
        sites: int | str | Sequence[int | str] | None = None,
        expect: str | Sequence[str | Site] | None = None,
        normalize: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        start: Literal["beginning", "live"] = "beginning",
        on_gap: Literal["wait", "skip"] = "wait",
        split: Literal["train", "validation"] = "train",
        timeout: float = 300.0,
        token: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        shared_memory: bool = True,
        direct: bool = True,
    ) -> None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise RequestError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise RequestError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._address = address  # One from `activation_server.start` keeps its server alive as long as this client.
        self._endpoint = Endpoint(address, token, tls)
        self._connection: dict[str, Any] = {
            "token": token,
            "tls": tls,
            "shared_memory": shared_memory,
            "direct": direct,
        }
        self._view = View(site_list(sites), sites is not None and np.ndim(sites) == 0, normalize, dtype, device)
        self._queries = Queries(self._endpoint, self._view, timeout)
        self._expect = expected_names(expect)
        self._subscribe = subscription(
            name=name,
            split=split,
            batch_size=batch_size,
            rank=0 if rank is None else rank,
            world_size=1 if world_size is None else world_size,
            start=start,
            on_gap=on_gap,
            wants_ring=shared_memory and wire.HAS_RINGS,
            wants_direct=direct and wire.HAS_DIRECT and not tls,
        )
        if rank is None and self._subscribe.world_size > 1:
            raise RequestError(f"world_size is {world_size}, so give rank too, or every process gets the same rows.")
        self._has_ranks = (rank, world_size) != (None, None)
        self._max_rows = None if max_rows is None else whole_number("max_rows", max_rows, 0, 2**63)
        self._timeout = timeout
        self._state = State(split)
        self._info: Info | None = None
        self._may_change_stream = False
        self._prefetcher: Prefetcher | None = None
        self._stop_prefetcher: Callable[[], object] | None = None
        self._closed = False
        self._wrappers = wrappers.Wrappers()
        self._made_in_worker = torch.utils.data.get_worker_info() is not None

    def next(self) -> torch.Tensor:
        """A fresh `[batch, sites, d_model]` tensor. Raises `EndOfStream` after the last."""
        arrival, waited = self._wait()
        values, layout = self._activations(arrival)
        acts = values if self._view.is_one_site else layout.stack(values)
        self._advance(arrival, waited, self._state_after(arrival))
        return acts

    def next_batch(self) -> Batch:
        """Like `next`, with each row's token and origin."""
        arrival, waited = self._wait()
        labels = to_device(batch_labels(arrival.labels), resolve_device(self._view.device))
        state = self._state_after(arrival)
        batch = Batch(self._view.arrange(*self._activations(arrival)), *labels, state=state.to_dict())
        self._advance(arrival, waited, state)
        return batch

    @property
    def info(self) -> Info:
        if self._info is None:
            self._change_stream()
            info = self._queries.info()
            sites = site_numbers(self._view.sites, info.sites)
            described = describe(info, sites, self._subscribe.batch_size, self._view.normalize)
            if self._expect is not None:
                check_expected(self._expect, described.sites, self._endpoint.address)
            self._view.sites, self._info = list(sites), described
            self._subscribe.batch_size = self._info.batch_size
            if self._state.identity is None:
                self._restart_at(replace(self._state, identity=info.identity))
        return self._info

    @property
    def normalize(self) -> bool:
        """The option of that name. A change holds from the next batch on."""
        return self._view.normalize

    @normalize.setter
    def normalize(self, value: bool) -> None:
        self._view.normalize, self._info = bool(value), None

    @property
    def normalisation_factor(self) -> torch.Tensor:
        """float32 `[sites]`, on the CPU: what the server multiplies each site's activations by."""
        return torch.tensor(self.info.factors, dtype=torch.float32, device="cpu")

    @property
    def skipped_rows(self) -> int:
        """The rows that this trainer has missed, because of `start="live"` or `on_gap="skip"`."""
        return self._state.skipped_rows

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch returned. Small and JSON-safe, and the same on every rank."""
        return self._wrappers.marked(self._state.to_dict())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continues there, with any batch size and world size. The server checks the state at the next use.

        `strict=False` keeps the place and the row count even if the server has another stream, so rows may be repeated
        or missed. It is refused if the place would mean something else, or if the sites or the factors differ.
        """
        loaded = State.from_dict(state)
        if loaded.split != self._state.split:
            raise StateMismatchError(f"The state is of split {loaded.split!r}, not {self._state.split!r}.")
        wrappers.check_unmarked(state)
        self._wrappers.note_load()
        self._info, self._may_change_stream = None, not strict
        self._restart_at(loaded)

    def sequence(self, id: Any, *, model: int = 0) -> Any:
        """The `TracedSequence` behind a value of `Batch.sequence`, or a list of them for many ids.

        A tensor with one element counts as one id. `model` indexes the config's models, for those that have different
        tokenizers.
        """
        if isinstance(id, list | tuple | range) or (np.ndim(id) and len(id) != 1):
            ids = listed_ids(id)
            found = {each: self.sequence(each, model=model) for each in set(ids)}
            return [found[each] for each in ids]
        self._change_stream()
        if model != 0:
            model = whole_number("model", model, 0, len(self.info.config["models"]) - 1)
        return self._queries.trace(whole_number("id", id, 0, 2**63 - 1), model)

    def activations(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        normalize: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> Any:
        """The `PromptActivations` of a text, a conversation or a list of token ids. A list of those gives a list.

        A conversation is a list of messages, or a dict with `messages`. It is read as a record of a file is.

        Args:
            normalize: By default, the client's.
            tools: For the conversations that bring none of their own.
            template_args: Variables for the chat template, beside those that the server's sources set.
            add_generation_prompt: End each conversation with the opening of an assistant's turn.
        """
        prompts = prompt_messages(prompt, tools, template_args, add_generation_prompt)
        self._resolve_sites()
        results = self._queries.activations(prompts, self.normalize if normalize is None else normalize)
        return results if listed_prompts(prompt) else results[0]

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
        return self._queries.sequences(self.info, own)

    def evaluate(
        self,
        reconstruct: Callable[[Any], Any],
        sequences: int | Sequence[int] | torch.Tensor | None = None,
        *,
        prompts: Prompt | Sequence[Prompt] | None = None,
        split: Literal["train", "validation"] = "validation",
        ablation: Literal["zero", "mean"] = "zero",
        splice: int | str | Sequence[int | str] | None = None,
        batch_size: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> Evaluation:
        """The models' losses with a reconstruction spliced in at one site at a time. Ranks do not divide this.

        Args:
            reconstruct: Takes what `next()` gives, or `site_acts` for unequal widths, and returns the same shape.
            sequences: How many from the split's start, or their ids. By default, 64.
            prompts: These instead, as `activations` takes them. The result then has `predictions` too.
            ablation: What `ablated_loss` puts in place of the site: zeros, or `info.mean`.
            splice: Which of this client's sites to splice, by number or name. By default, all.
            batch_size: Sequences in each call of `reconstruct`.
            tools, template_args, add_generation_prompt: As in `activations`.
        """
        if ablation not in ("zero", "mean"):
            raise RequestError(f"ablation must be 'zero' or 'mean', not {ablation!r}.")
        if prompts is not None and sequences is not None:
            raise RequestError("Give sequences or prompts, and not both.")
        if prompts is None and (tools or template_args or add_generation_prompt):
            raise RequestError("tools, template_args and add_generation_prompt are for prompts, and none was given.")
        info = self.info
        spliced = pick_sites(len(info.sites), site_numbers(site_list(splice), info.sites), "splice")
        request = pb.EvaluateRequest(name=self._subscribe.name, ablates_with_mean=ablation == "mean")
        rest = reconstruct, spliced, request, self._note_reading
        if prompts is not None:
            messages = prompt_messages(prompts, tools, template_args, add_generation_prompt)
            return self._queries.evaluate_prompts(info, messages, sequences_at_once(info, batch_size), *rest)
        sequences = 64 if sequences is None else sequences
        count, ids = (sequences, None) if np.ndim(sequences) == 0 else (None, sequences)
        return self._queries.evaluate(info, select(info, split, count, 0, ids, batch_size), *rest)

    def close(self) -> None:
        """Leaves the stream, so that no trainer waits for this one, and ends every call. `state_dict` still works."""
        self._closed, self._view.memory = True, HostMemory()
        self._queries.cancel()
        self._restart_at(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[torch.Tensor]:
        """The training stream goes on from where it is. The validation split starts again."""
        if self._state.split == "train":
            return self
        self._restart_at(State("validation", identity=self._state.identity))
        return self._remaining_batches()

    def __next__(self) -> torch.Tensor:
        try:
            return self.next()
        except EndOfStream:
            raise StopIteration from None

    def __len__(self) -> int:
        """The number of validation batches."""
        if self._state.split == "train":
            raise TypeError("The training stream has no len(). Only split='validation' has.")
        rows = self.info.validation_rows
        rows = rows if self._max_rows is None else min(rows, self._max_rows)
        return rows // (self.info.batch_size * self._subscribe.world_size)

    def __bool__(self) -> bool:
        return True

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_OPTIONS and type(self) is BufferClient:  # A subclass may have its own use for the name.
            log.warning("Setting %s on a BufferClient changes nothing. Pass it to the constructor.", name)
        super().__setattr__(name, value)

    def _sibling(self) -> "BufferClient":
        """Another client of the same stream, sites and scale, at the first row and on the CPU. It holds nobody back."""
        sites, address = self._view.sites or None, self._endpoint.address
        options: dict[str, Any] = {"device": "cpu", "world_size": 1, "on_gap": "skip", "timeout": self._timeout}
        sibling = BufferClient(address, sites=sites, normalize=self.normalize, **options, **self._connection)
        sibling._restart_at(State("train", identity=self._state.identity))
        return sibling

    def _remaining_batches(self) -> Iterator[torch.Tensor]:
        with contextlib.suppress(EndOfStream):
            while True:
                yield self.next()

    def _wait(self) -> tuple[Arrival, float]:
        forks.refuse_if_inherited()
        began = time.monotonic()
        prefetcher = self._prefetcher or self._start_prefetcher()
        timer, progress = WaitTimer(self._endpoint.address, self._timeout), prefetcher.progress
        try:
            advances = progress.advances
            while (arrival := prefetcher.peek()) is None:
                timer.check(progress.reason, progressed=progress.advances != advances)
                advances = progress.advances
            self._wrappers.check(self._subscribe.world_size, self._state.split)
            return arrival, time.monotonic() - began
        except EndOfStream:
            self._wrappers.read_ahead_by = None  # What the framework holds is now the batch in training.
            raise
        except StreamTimeoutError:
            raise
        except ActivationError:
            self._restart_at(self._state)  # So that the next call tries again, perhaps with a mended server.
            raise

    def _start_prefetcher(self) -> Prefetcher:
        if self._closed:
            raise ActivationError("The client is closed.")
        wrappers.check_worker(self._made_in_worker, self._subscribe.rank, self._subscribe.world_size)
        if self._state.split == "train":
            wrappers.check_rank(self._subscribe.rank, self._subscribe.world_size, self._has_ranks)
        self._resolve_sites()
        sites = self._view.site_numbers
        self._restart_at(self._state)
        subscribe = copy.deepcopy(self._subscribe)
        subscribe.MergeFrom(pb.Subscribe(start=self._state.position, expected=self._state.identity, sites=sites))
        self._view.device = resolve_device(self._view.device)
        subscribe.MergeFrom(pb.Subscribe(earlier_rows=self._state.rows, max_rows=self._max_rows))
        forks.before_channel()
        prefetcher = Prefetcher(self._endpoint, subscribe, memory_for(self._view.device), self._state.shard_rows)
        # In this order, wherever Ctrl-C lands, a thread that runs can be stopped and `_prefetcher` is one that runs.
        self._stop_prefetcher = weakref.finalize(self, prefetcher.stop)  # Also runs at exit.
        prefetcher.start()
        self._prefetcher = prefetcher
        return prefetcher

    def _restart_at(self, state: State) -> None:
        self._prefetcher, self._state, self._queries.expected = None, state, state.identity
        if self._stop_prefetcher:
            self._stop_prefetcher()

    def _change_stream(self) -> None:
        """After `strict=False`, gives the state the server's fingerprint. Its factors stay, so they cannot drift."""
        if self._may_change_stream and (earlier := self._state.identity) is not None:
            identity, changes = self._queries.continue_from(earlier)
            if changes:
                log.warning(
                    "The state is of another stream, and strict=False keeps its place, so rows may be repeated or "
                    "missed: %s.",
                    "; ".join(changes),
                )
            identity = pb.Identity(fingerprint=identity.fingerprint, factors=earlier.factors)
            self._restart_at(replace(self._state, identity=identity))
        self._may_change_stream = False

    def _resolve_sites(self) -> None:
        """Names take a call to the server, and so do `expect` and `strict=False`."""
        self._change_stream()
        if self._expect is not None or any(isinstance(site, str) for site in self._view.sites):
            _ = self.info

    def _note_reading(self) -> None:
        if self._prefetcher:
            self._prefetcher.note_reading()

    def _activations(self, arrival: Arrival) -> tuple[torch.Tensor, RowLayout]:
        sites = pick_sites(len(arrival.info.sites), self._view.site_numbers)
        layout, factors = RowLayout.of(arrival.info).select(sites), arrival.info.identity.factors
        values = arrival.payload().view(ELEMENT).view(-1, layout.width)
        return self._view.convert(values, layout, [factors[site] for site in sites]), layout

    def _state_after(self, arrival: Arrival) -> State:
        header, state = arrival.header, self._state
        missed_at_the_start = header.start.row if state.position is None else 0
        return State(
            state.split,
            position=header.end,
            identity=arrival.info.identity if state.identity is None else state.identity,
            rows=state.rows + header.rows * self._subscribe.world_size,
            skipped_rows=state.skipped_rows + missed_at_the_start + header.skipped_rows,
            shard_rows=arrival.shard_rows,
        )

    def _advance(self, arrival: Arrival, waited: float, advanced: State) -> None:
        """Comes last, so that a batch that could not be converted (out of memory, Ctrl-C) is offered again."""
        if self._state.position is None and arrival.header.start.row:
            log.warning(
                "Joined running trainers, and so missed the stream's first %s rows. For all of them, leave out "
                "start='live'.",
                f"{arrival.header.start.row:,}",
            )
        self._subscribe.batch_size = arrival.header.rows
        # If Ctrl-C lands in between, there is no prefetcher, and the next call starts one from whichever state is set.
        prefetcher, self._prefetcher = self._prefetcher, None
        assert prefetcher is not None
        prefetcher.pop(waited)
        self._queries.expected, self._state, self._prefetcher = advanced.identity, advanced, prefetcher


_FIXED_OPTIONS = set(inspect.signature(BufferClient).parameters) - {"normalize"}
