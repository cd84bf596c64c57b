"""The models' next-token losses with other activations spliced in, one site at a time."""

import collections
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from activation_server.harvest.harvester import Harvester
from activation_server.tokens.sequences import TokenSequence

_LOGITS_AT_ONCE = 1 << 25
SCORED_TOKENS_AT_ONCE = 2048
KEPT_LOSSES_BYTES = 16 << 20
_ENTRY_BYTES = 256
_NEXT_TOKENS = 10


@dataclass(frozen=True)
class Splice:
    """The values to put into one sequence, in place of the model's own."""

    sequence: TokenSequence
    served: np.ndarray
    values: list[torch.Tensor]
    """float32 [served positions, width] for each spliced site: not scaled, and centred if the stream is."""
    wants_prediction: bool = False


class NextTokens(NamedTuple):
    """The likeliest tokens after a sequence's last position, the likeliest first."""

    ids: list[int]
    log_probs: list[float]


@dataclass(frozen=True)
class Scores:
    """What splicing does to one sequence."""

    losses: np.ndarray
    """float32 [sites, 4, scored positions]: the clean, spliced and ablated loss, and the KL."""
    predictions: list[tuple[NextTokens, NextTokens]]
    """For each site, clean and spliced. Empty without `wants_prediction`."""


class AblatedLosses:
    """The ablated losses of recent evaluations, which no reconstruction changes. The least recently used go first."""

    def __init__(self) -> None:
        self._losses: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    @staticmethod
    def key(site: int, ids: np.ndarray, served: np.ndarray, scored: np.ndarray, ablation: torch.Tensor) -> bytes:
        parts = np.array([site, *ids.shape]), ids, served, scored, ablation.numpy()
        return hashlib.blake2b(b"".join(part.tobytes() for part in parts)).digest()

    def get(self, key: bytes) -> np.ndarray | None:
        with self._lock:
            if key in self._losses:
                self._losses.move_to_end(key)
            return self._losses.get(key)

    def keep(self, key: bytes, losses: np.ndarray) -> None:
        with self._lock:
            if key not in self._losses:
                self._losses[key] = losses.copy()
                self._bytes += losses.nbytes + _ENTRY_BYTES
            while self._bytes > KEPT_LOSSES_BYTES:
                self._bytes -= self._losses.popitem(last=False)[1].nbytes + _ENTRY_BYTES


def logits_bytes(tokens: int, vocabulary: int) -> int:
    """The most that the reduction holds: four pieces in float32."""
    return 4 * 4 * min(_LOGITS_AT_ONCE, tokens * vocabulary)


def score(
    harvester: Harvester,
    splices: list[Splice],
    sites: list[int],
    ablations: list[torch.Tensor],
    is_centred: bool,
    kept: AblatedLosses,
    run: Callable[[Callable[[], Any]], Any],
) -> list[Scores]:
    """The scores of each sequence.

    A position is scored if it is served and every model has a next token. Each forward pass is a job of its own for
    `run`.
    """

    def final_states(site: int, inputs: _Inputs, values: torch.Tensor | None) -> torch.Tensor:
        change = None if values is None else partial(_put, values, torch.from_numpy(inputs.served), is_centred)
        return run(lambda: harvester.final_states(site, inputs.ids, inputs.lengths, change)[inputs.places])

    found, clean_by_model = [], {}
    predictions: list[list[tuple[NextTokens, NextTokens]]] = [[] for _ in splices]
    for number, (site, ablation) in enumerate(zip(sites, ablations, strict=True)):
        inputs = _Inputs(splices, harvester.site_models[site])
        if (model := harvester.plan.sites[site][0]) not in clean_by_model:
            clean_by_model = {model: final_states(site, inputs, None)}
        spliced = final_states(site, inputs, torch.cat([each.values[number] for each in splices]))
        known = kept.get(key := kept.key(site, inputs.ids, inputs.served, inputs.scored, ablation))
        states = clean_by_model[model], spliced, final_states(site, inputs, ablation) if known is None else None
        logits = partial(harvester.logits, site)
        found.append(run(partial(_reduce, logits, *states, inputs.targets)))
        if inputs.last:
            before, after = (run(partial(_likeliest, logits, each[len(inputs.targets) :])) for each in states[:2])
            for row, pair in zip(inputs.last, zip(before, after, strict=True), strict=True):
                predictions[row].append(pair)
        if known is None:
            kept.keep(key, found[-1][2])
        else:
            found[-1][2] = known
    losses = np.split(np.stack(found), inputs.scored.sum(axis=1).cumsum()[:-1], axis=2)
    return list(map(Scores, losses, predictions))


class _Inputs:
    """Some splices as one model reads them, with its own tokens and positions. The arrays are padded on the right."""

    def __init__(self, splices: list[Splice], model: int) -> None:
        by_splice = [each.sequence.tokenizations for each in splices]
        self.lengths = [len(each[model % len(each)].ids) for each in by_splice]
        self.ids = np.zeros((len(splices), max(self.lengths)), np.int64)
        self.served, self.scored = np.zeros((2, *self.ids.shape), bool)
        for row, (splice, tokenizations) in enumerate(zip(splices, by_splice, strict=True)):
            narrowed = [each.narrowed(splice.served[splice.sequence.keep]) for each in tokenizations]
            ids, served = narrowed[model % len(narrowed)]
            self.ids[row, : len(ids)], self.served[row, : len(ids)] = ids, served
            self.scored[row, served.nonzero()[0][: min(keep[:-1].sum() for _, keep in narrowed)]] = True
        self.targets = torch.from_numpy(np.roll(self.ids, -1, axis=1)[self.scored])
        self.last = {row: self.lengths[row] - 1 for row, each in enumerate(splices) if each.wants_prediction}
        places = np.array([*np.argwhere(self.scored), *self.last.items()], np.int64).reshape(-1, 2)
        self.places = torch.from_numpy(places).unbind(1)
        """The rows and positions that are scored, and then the `last`."""


def _likeliest(logits: Callable[[torch.Tensor], torch.Tensor], states: torch.Tensor) -> list[NextTokens]:
    log_probs = logits(states).log_softmax(-1, torch.float32)
    top = log_probs.topk(min(_NEXT_TOKENS, log_probs.shape[-1]))
    return list(map(NextTokens, top.indices.tolist(), top.values.tolist()))


def _put(values: torch.Tensor, served: torch.Tensor, is_centred: bool, clean: torch.Tensor) -> torch.Tensor:
    """`clean` is [sequences, length, width]. A centred row gets back the mean that it had."""
    values, served, changed = values.to(clean.device), served.to(clean.device), clean.clone()
    if is_centred:
        values = values + clean[served].float().mean(-1, keepdim=True)
    changed[served] = values.to(clean.dtype)
    return changed


def _reduce(
    logits: Callable[[torch.Tensor], torch.Tensor],
    clean: torch.Tensor,
    spliced: torch.Tensor,
    ablated: torch.Tensor | None,
    targets: torch.Tensor,
) -> np.ndarray:
    found = torch.zeros(4, len(targets), device=clean.device)
    if not len(targets):
        return found.cpu().numpy()
    size = max(1, _LOGITS_AT_ONCE // logits(clean[:1]).shape[-1])
    for part in (slice(first, min(first + size, len(targets))) for first in range(0, len(targets), size)):
        wanted = targets[part, None].to(clean.device)
        if ablated is not None:
            found[2, part] = -logits(ablated[part]).log_softmax(-1, torch.float32).gather(1, wanted)[:, 0]
        before, after = (logits(states[part]).log_softmax(-1, torch.float32) for states in (clean, spliced))
        found[0, part], found[1, part] = -before.gather(1, wanted)[:, 0], -after.gather(1, wanted)[:, 0]
        # Some models mask ids with -inf, whose difference is NaN and whose probability is 0.
        gaps = after.neg_().add_(before).masked_fill_(before.isinf(), 0)
        found[3, part] = gaps.mul_(before.exp_()).sum(-1)
    return found.cpu().numpy()
