"""Estimates each site's factor and statistics."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from activation_client.core.layout import RowLayout
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.scaling import FIT, NON_FINITE, Scaler, site_norms
from activation_server.harvest.transfer import upload
from activation_server.tokens.sequences import Sequences, TokenSequence

_COLUMNS_AT_ONCE = 256  # So that no temporary is as large as a forward batch.


@dataclass(frozen=True)
class Calibration:
    """Statistics of unscaled rows. Non-finite rows enter none, and outliers only the medians that define them."""

    mean_norms: list[float]
    norm_limits: list[float] | None
    mean: list[list[float]]
    """For each site, a number for each dimension."""
    std: list[list[float]]
    identical_sites: list[list[int]]
    """Pairs of sites that were equal in every row."""

    def factors(self, normalize: str | list[float], site_name: Callable[[int], str]) -> list[float]:
        if isinstance(normalize, list):
            factors = normalize
        elif normalize == "none":
            factors = [1.0] * len(self.mean_norms)
        elif 0 in self.mean_norms:
            raise InputError(f"{site_name(self.mean_norms.index(0))} is zero in every row, so it cannot be normalized.")
        else:
            factors = [math.sqrt(len(mean)) / norm for mean, norm in zip(self.mean, self.mean_norms, strict=True)]
        return np.array(factors, np.float32).tolist()  # As they are applied and sent.

    def norm_spread(self, site: int) -> float:
        """The standard deviation of the rows' norms, over their mean. It passes 1 only if a few rows dwarf the rest."""
        if not self.mean_norms[site]:
            return 0.0
        mean_square = np.square(self.mean[site]).sum() + np.square(self.std[site]).sum()
        return math.sqrt(max(0.0, mean_square / self.mean_norms[site] ** 2 - 1))


def kept_rows(harvester: Harvester, sequences: list[TokenSequence]) -> torch.Tensor:
    """float32 [rows, width]: one forward batch, without its masked positions."""
    acts = harvester.run_groups([[sequence] for sequence in sequences], is_packed=False)
    rows = [index * acts.shape[1] + np.flatnonzero(sequence.keep) for index, sequence in enumerate(sequences)]
    return acts.flatten(0, 1)[upload(np.concatenate(rows), acts.device)]


def forward_batches(sequences: Sequences, size: int) -> Iterator[list[TokenSequence]]:
    for start in itertools.count(0, size):
        stop = sequences.count(start + size)
        if stop <= start:
            return
        yield [sequences.get(index) for index in range(start, stop)]


def calibrate(config: Config, harvester: Harvester, sequences: Sequences, report: Callable[[str], None]) -> Calibration:
    """On the first `batch_size * norm_batches` kept tokens, whatever `model_batch_size` is."""
    n_rows = config.batch_size * config.norm_batches

    def sample(purpose: str) -> Iterator[torch.Tensor]:
        done = 0
        with tqdm(total=n_rows, desc=purpose.capitalize(), unit=" rows", unit_scale=True) as bar:
            for batch in forward_batches(sequences, config.groups_at_once):
                report(f"{purpose}, {done / n_rows:.0%}")
                rows = kept_rows(harvester, batch)[: n_rows - done]
                done += len(rows)
                bar.update(len(rows))
                yield rows
                del rows  # Here and below: no batch may outlive its turn, or it would be there beside the next.
                if done == n_rows:
                    return
            bar.total = done

    return estimate(sample, harvester.plan.layout, config.outlier_ratio, harvester.plan.site_name)


def estimate(
    sample: Callable[[str], Iterable[torch.Tensor]],
    layout: RowLayout,
    outlier_ratio: float | None,
    site_name: Callable[[int], str],
) -> Calibration:
    """`sample(purpose)` gives the same float32 [rows, width] each time. With outliers it is read twice."""
    limits = None
    if outlier_ratio:
        norms: list[torch.Tensor] = []
        batches = sample("estimating median norms")
        _visit(batches, layout, None, site_name, lambda rows, fit: norms.append(site_norms(layout, rows)[fit].cpu()))
        limits = (torch.cat(norms).median(dim=0).values * outlier_ratio).tolist()
    sums = _Sums(layout)
    _visit(sample("estimating norms"), layout, limits, site_name, sums.add)
    return sums.calibration(limits)


class _Sums:
    """Running sums over the fit rows. They are about the first, so a mean that dwarfs the spread costs no digits."""

    def __init__(self, layout: RowLayout) -> None:
        self._layout, self._count = layout, 0
        self._norms = torch.zeros(len(layout.widths), dtype=torch.float64)
        self._total, self._squares = torch.zeros(2, layout.width, dtype=torch.float64)
        self._identical = list(itertools.combinations(range(len(layout.widths)), 2))

    def add(self, rows: torch.Tensor, fit: torch.Tensor) -> None:
        if not self._count:
            self._origin = rows[fit[0]].clone()
            first = self._layout.split(self._origin.cpu())
            self._identical = [(a, b) for a, b in self._identical if torch.equal(first[a], first[b])]
        self._count += len(fit)
        self._norms += site_norms(self._layout, rows)[fit].sum(0).cpu()
        total, squares = [], []
        for part, origin in zip(rows.split(_COLUMNS_AT_ONCE, 1), self._origin.split(_COLUMNS_AT_ONCE), strict=True):
            centred = part.index_select(0, fit).sub_(origin)
            total.append(centred.sum(0))
            squares.append(centred.square_().sum(0))
        self._total += torch.cat(total).cpu()
        self._squares += torch.cat(squares).cpu()
        sites = self._layout.split(rows)
        self._identical = [(a, b) for a, b in self._identical if bool((sites[a] == sites[b]).all(1)[fit].all())]

    def calibration(self, limits: list[float] | None) -> Calibration:
        shift = self._total / self._count
        mean, std = self._origin.cpu() + shift, (self._squares / self._count - shift.square()).clamp(min=0).sqrt()
        return Calibration(
            mean_norms=(self._norms / self._count).tolist(),
            norm_limits=limits,
            mean=[site.tolist() for site in self._layout.split(mean)],
            std=[site.tolist() for site in self._layout.split(std)],
            identical_sites=[list(pair) for pair in self._identical],
        )


def _visit(
    batches: Iterable[torch.Tensor],
    layout: RowLayout,
    limits: list[float] | None,
    site_name: Callable[[int], str],
    visit: Callable[[torch.Tensor, torch.Tensor], None],
) -> None:
    """Calls `visit` with each batch that has fit rows, and their indices. Raises if there is no such batch."""
    any_fit, worst_mark = False, FIT
    for rows in batches:
        marks = Scaler(layout, [1.0] * len(layout.widths), limits, rows.device).marks(rows)
        if len(fit := (marks == FIT).nonzero()[:, 0]):
            any_fit = True
            visit(rows, fit)
        elif len(rows):
            worst_mark = int(marks.mode().values)
        del rows
    if not any_fit:
        if worst_mark >= NON_FINITE:
            raise non_finite_error(site_name(worst_mark - NON_FINITE))
        raise InputError("outlier_ratio drops every row. Raise it.")


def non_finite_error(site_name: str) -> InputError:
    return InputError(
        f"{site_name} gives NaN or infinity for most rows. Its weights are damaged, or it overflows in this dtype: "
        "try dtype = 'float32'."
    )
