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


@dataclass(frozen=True)
class Calibration:
    """Of unscaled rows. Non-finite rows enter nothing, and outliers only the medians that define them."""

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
    acts = harvester.run([sequence.ids for sequence in sequences])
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
                yield rows
                done += len(rows)
                bar.update(len(rows))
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
        fit = _fit_rows(sample("estimating median norms"), layout, None, site_name)
        norms = torch.cat([site_norms(layout, rows).cpu() for rows in fit])
        limits = (norms.median(dim=0).values * outlier_ratio).tolist()

    count = 0
    for rows in _fit_rows(sample("estimating norms"), layout, limits, site_name):
        if not count:
            norm_sum = torch.zeros(len(layout.widths), dtype=torch.float64)
            total, squares = torch.zeros(2, layout.width, dtype=torch.float64)
            origin = rows[0].clone()  # Sums about a typical row keep their precision when the mean dwarfs the spread.
            identical = list(itertools.combinations(range(len(layout.widths)), 2))
        count += len(rows)
        norm_sum += site_norms(layout, rows).sum(0).cpu()
        total += (rows - origin).sum(0).cpu()
        squares += (rows - origin).square().sum(0).cpu()
        sites = layout.split(rows)
        identical = [(a, b) for a, b in identical if torch.equal(sites[a], sites[b])]
    mean, std = origin.cpu() + total / count, (squares / count - (total / count).square()).clamp(min=0).sqrt()
    return Calibration(
        mean_norms=(norm_sum / count).tolist(),
        norm_limits=limits,
        mean=[site.tolist() for site in layout.split(mean)],
        std=[site.tolist() for site in layout.split(std)],
        identical_sites=[list(pair) for pair in identical],
    )


def _fit_rows(
    batches: Iterable[torch.Tensor], layout: RowLayout, limits: list[float] | None, site_name: Callable[[int], str]
) -> Iterator[torch.Tensor]:
    """Yields at least once, and never an empty tensor."""
    any_fit, worst_mark = False, FIT
    for rows in batches:
        marks = Scaler(layout, [1.0] * len(layout.widths), limits, rows.device).marks(rows)
        if len(fit := rows[marks == FIT]):
            any_fit = True
            yield fit
        elif len(rows):
            worst_mark = int(marks.mode().values)
    if not any_fit:
        if worst_mark >= NON_FINITE:
            raise non_finite_error(site_name(worst_mark - NON_FINITE))
        raise InputError("outlier_ratio drops every row. Raise it.")


def non_finite_error(site_name: str) -> InputError:
    return InputError(
        f"{site_name} gives NaN or infinity for most rows. Its weights are damaged, or it overflows in this dtype: "
        "try dtype = 'float32'."
    )
