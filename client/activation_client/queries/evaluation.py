"""What a dictionary costs its models: checks its reconstructions, and adds up the losses that the server finds."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from activation_client.errors import RequestError
from activation_client.info import Site
from activation_client.v1 import activations_pb2 as pb

_MEASURES = 4  # As in pb.Scores.
_NO_SOURCE = -1


class NextToken(NamedTuple):
    """A token that may follow a prompt."""

    token: str
    token_id: int
    log_prob: float


@dataclass(frozen=True)
class Prediction:
    """The ten likeliest tokens to follow one prompt, the likeliest first: a list of them for each spliced site."""

    clean: list[list[NextToken]]
    spliced: list[list[NextToken]]


@dataclass(frozen=True)
class Evaluation:
    """The models' losses with a reconstruction spliced in.

    Each is a mean in nats over the served positions that have a next token: float32 `[sites]`, on the CPU.
    Prompts may have no such position, and then each is NaN.
    """

    sites: tuple[Site, ...]
    """Those that were spliced, one at a time."""
    loss: torch.Tensor
    """The next-token cross-entropy of the site's model."""
    spliced_loss: torch.Tensor
    ablated_loss: torch.Tensor
    kl: torch.Tensor
    """KL(clean, spliced)"""
    positions: int
    sequence: torch.Tensor
    """The ids that were used, or the prompts' indices."""
    by_role: dict[str, "Evaluation"] = field(default_factory=dict)
    """By the role of the spliced position."""
    by_source: dict[int, "Evaluation"] = field(default_factory=dict)
    predictions: list[Prediction] = field(default_factory=list)
    """One for each prompt."""

    @property
    def recovered(self) -> torch.Tensor:
        """1 if splicing costs nothing, and 0 if it costs as much as the ablation."""
        return (self.ablated_loss - self.spliced_loss) / (self.ablated_loss - self.loss)


def checked_sites(given: Any, returned: Any, spliced: list[int], sites: tuple[Site, ...]) -> list[torch.Tensor]:
    """`[rows, width]` for each spliced site, out of what `reconstruct` returned for `given`."""

    def shape_of(acts: Any) -> object:
        if isinstance(acts, list | tuple):
            return [shape_of(site) for site in acts]
        return tuple(acts.shape) if isinstance(acts, torch.Tensor) else f"a {type(acts).__name__}"

    if shape_of(returned) != shape_of(given):
        raise RequestError(
            f"reconstruct was given {shape_of(given)} and returned {shape_of(returned)}. They must match."
        )
    parts = returned if isinstance(given, list) else [returned] if returned.ndim == 2 else returned.unbind(1)
    for site in spliced:
        if not parts[site].isfinite().all():
            raise RequestError(f"reconstruct returned NaN or infinity at site {site} ({sites[site].hook}).")
    return [parts[site].detach().to("cpu", torch.float32) for site in spliced]


class LossSums:
    """The running sums of an evaluation's losses, in float64, for each role of each source."""

    def __init__(self, sites: tuple[Site, ...], roles: tuple[str, ...]) -> None:
        self._sites, self._roles = sites, roles
        self._parts: list[tuple[int, int, str, int, np.ndarray]] = []  # Sequence, source, role, positions and sums.
        self._predictions: list[Prediction] = []

    def add(self, id: int, found: pb.Sequence | pb.GetActivationsResponse.Answer, scores: pb.Scores) -> None:
        values = np.frombuffer(scores.values, "<f4").reshape(len(self._sites), _MEASURES, -1)
        roles = np.frombuffer(found.roles, np.uint8)[np.frombuffer(found.served, bool)][: values.shape[-1]]
        source = found.source_index if isinstance(found, pb.Sequence) else _NO_SOURCE
        for role in np.unique(roles):
            sums = values[..., roles == role].sum(-1, dtype=np.float64)
            self._parts.append((id, source, self._roles[role], int((roles == role).sum()), sums))
        if scores.clean:
            self._predictions.append(Prediction(list(map(_listed, scores.clean)), list(map(_listed, scores.spliced))))

    def result(self) -> Evaluation:
        if not self._parts and not self._predictions:
            raise RequestError("There is nothing to evaluate: no served position of those sequences has a next token.")
        sources, roles = {part[1] for part in self._parts} - {_NO_SOURCE}, {part[2] for part in self._parts}
        return replace(
            self._mean(),
            by_role={role: self._mean(role=role) for role in self._roles if role in roles},
            by_source={source: self._mean(source=source) for source in sorted(sources)},
            predictions=self._predictions,
        )

    def _mean(self, source: int | None = None, role: str | None = None) -> Evaluation:
        parts = [part for part in self._parts if source in (None, part[1]) and role in (None, part[2])]
        positions = sum(part[3] for part in parts)
        sums = sum((part[4] for part in parts), np.zeros((len(self._sites), _MEASURES)))
        loss, spliced, ablated, kl = (torch.from_numpy(sums.T) / positions).float()
        ids = torch.from_numpy(np.array([*dict.fromkeys(part[0] for part in parts)], np.int64))
        return Evaluation(self._sites, loss, spliced, ablated, kl, positions, ids)


def _listed(found: pb.NextTokens) -> list[NextToken]:
    return list(map(NextToken, found.tokens, found.token_ids, found.log_probs))
