"""Runs sequences whole: the data's own for their activations, and those or prompts with others spliced in."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from activation_client.core.layout import FIRST_VALIDATION_ID, shard_of, to_bits
from activation_server.errors import InputError
from activation_server.harvest.losses import SCORED_TOKENS_AT_ONCE, AblatedLosses, Scores, Splice, score
from activation_server.harvest.scaling import FIT
from activation_server.harvest.transfer import download
from activation_server.stream.live import LiveStream, NotReadYet
from activation_server.tokens.sequences import TokenSequence

RunOnModels = Callable[[Callable[[], Any]], Any]
"""Runs a job on the models' thread, so that the harvest waits only for that job."""


@dataclass(frozen=True)
class Harvested:
    """One of the data's sequences, with its activations."""

    id: int
    sequence: TokenSequence
    served: np.ndarray
    values: np.ndarray
    """BITS [positions, width], scaled."""


class SequenceRunner:
    """Runs whole sequences on a live stream's models, between its forward batches."""

    def __init__(self, live: LiveStream, shard: int) -> None:
        self._config, self._live, self._shard = live.config, live, shard
        self._layout = live.description.layout
        self._ablated = AblatedLosses()

    def harvest(self, ids: list[int], run: RunOnModels) -> Iterator[Harvested]:
        """Those that exist, a forward batch at a time."""
        found = []
        for id in ids:
            with contextlib.suppress(IndexError):
                found.append((id, self._find(id)))
        groups, size = self._groups(found), self._config.groups_at_once
        for batch in (groups[first : first + size] for first in range(0, len(groups), size)):
            values, marks = run(partial(self._launch, [[sequence for _, sequence in group] for group in batch]))()
            for row, group in enumerate(batch):
                bounds = itertools.accumulate((len(sequence.ids) for _, sequence in group), initial=0)
                for (id, sequence), (start, stop) in zip(group, itertools.pairwise(bounds), strict=True):
                    served = sequence.keep & (marks[row, start:stop] == FIT).numpy()
                    yield Harvested(id, sequence, served, to_bits(values[row, start:stop]))

    def evaluate(
        self,
        wanted: Sequence[int | TokenSequence],
        sites: list[int],
        with_mean: bool,
        upload: bytearray,
        run: RunOnModels,
    ) -> Iterator[Scores]:
        """The scores of each of the data's sequences, by id, or of each prompt. The proto describes `upload`."""
        self._check_sites(sites)
        layout, description = self._layout.select(sites), self._live.description
        means = self._layout.split(torch.from_numpy(description.mean) / self._layout.spread(description.factors))
        ablations = [means[site] * with_mean for site in sites]
        given, rest = [], np.frombuffer(upload, np.uint8)
        for number, each in enumerate(wanted):
            is_prompt = isinstance(each, TokenSequence)
            name = f"prompt {number}" if is_prompt else f"sequence {each}"
            try:
                sequence = each if isinstance(each, TokenSequence) else self._find(each)
            except IndexError as error:
                raise InputError(f"There is no {name}.") from error
            served, rest = rest[: len(sequence.ids)] != 0, rest[len(sequence.ids) :]
            size = 4 * layout.width * int(served.sum())
            if len(served) < len(sequence.ids) or len(rest) < size or (served & ~sequence.keep).any():
                raise InputError(f"The upload does not fit {name}.")
            values, rest = rest[:size].view("<f4").reshape(-1, layout.width), rest[size:]
            if not np.isfinite(values).all():
                raise InputError(f"The reconstruction of {name} has NaN or infinity.")
            given.append((sequence, served, values, is_prompt))
        if len(rest):
            raise InputError("The upload is longer than its sequences.")
        at_once = max(1, SCORED_TOKENS_AT_ONCE // self._config.seq_len)
        for first in range(0, len(given), at_once):
            part = [  # Copied only now, and only because the upload does not align them.
                Splice(sequence, served, layout.split(torch.from_numpy(values.copy())), is_prompt)
                for sequence, served, values, is_prompt in given[first : first + at_once]
            ]
            yield from score(self._live.harvester, part, sites, ablations, self._config.center, self._ablated, run)

    def token_text(self, site: int, token: int, is_conversation: bool) -> str:
        """The text of a token that the site's model predicts."""
        by_model = self._live.vocabulary.by_model
        return by_model[self._live.harvester.site_models[site] % len(by_model)].token_text(token, is_conversation)

    def _check_sites(self, sites: list[int]) -> None:
        if not self._config.evaluation:
            raise InputError(
                "This server has not loaded the models' later blocks. Start it with evaluation = true, or "
                "--evaluation. That changes neither the stream nor its fingerprint."
            )
        for site in sites:
            if not self._live.harvester.can_splice(site):
                raise InputError(
                    f"{self._live.harvester.plan.site_name(site)} runs through TransformerLens, and cannot be spliced. "
                    "Name its hook by a module path, or leave it out with splice=."
                )

    def _find(self, id: int) -> TokenSequence:
        shards = self._config.shards
        if shard_of(id, shards) != self._shard:
            raise InputError(f"Sequence {id} is shard {shard_of(id, shards)}'s. Ask for each shard's apart.")
        try:
            return self._live.sequence(id if id >= FIRST_VALIDATION_ID else id // shards)
        except NotReadYet as error:
            raise InputError(f"Sequence {id} is too far ahead: {error}.") from error

    def _groups(self, found: list[tuple[int, TokenSequence]]) -> list[list[tuple[int, TokenSequence]]]:
        """With `packing`, each goes in the first group that has room."""
        groups: list[list[tuple[int, TokenSequence]]] = []
        for each in found:
            room = self._config.seq_len - each[1].length
            fitting = (group for group in groups if sum(sequence.length for _, sequence in group) <= room)
            if self._config.packing and (group := next(fitting, None)):
                group.append(each)
            else:
                groups.append([each])
        return groups

    def _launch(self, groups: list[list[TokenSequence]]) -> Callable[[], list[torch.Tensor]]:
        harvester, scaler = self._live.harvester, self._live.scaler
        raw = harvester.run_groups(groups, bool(self._config.packing))
        rows = raw.flatten(0, 1)
        return download(scaler.scale(rows).view(raw.shape), scaler.marks(rows).view(raw.shape[:2]))
