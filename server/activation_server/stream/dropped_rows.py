"""Counts the rows that are dropped for their values, and says which they were."""

import collections
import logging
from collections.abc import Callable

import numpy as np

from activation_server.harvest.calibration import non_finite_error
from activation_server.harvest.scaling import FIT, NON_FINITE, OUTLIER

log = logging.getLogger(__name__)

_VERDICT_ROWS = 4096
_NAMED_OUTLIERS = 3

Page = tuple[int, int]
"""An epoch, and a page of it."""


class DroppedRows:
    """The counts of a stream's non-finite rows and outliers. One thread adds to them, and any may read them.

    It stops the server when most rows are not finite, because what is left is then no fair sample of the data.
    """

    def __init__(self, site_name: Callable[[int], str], token_text: Callable[[int], str]) -> None:
        self.counts = {"non-finite rows": 0, "outlier rows": 0}
        self.commonest_outliers: list[tuple[str, int, int]] = []
        """A token's text, the first site at which it was an outlier, and how many rows that was."""
        self._site_name, self._token_text = site_name, token_text
        self._outliers: collections.Counter[tuple[int, int]] = collections.Counter()
        self._next_log = {"non-finite rows": 1, "outlier rows": 10}
        self._recent = np.zeros(0, np.int32)
        self._counted: list[tuple[Page, Page]] = []  # The first and last page of each stretch that passes have read.

    def add_pages(self, origin: Page, epoch: int, labels: np.ndarray, marks: np.ndarray) -> None:
        """Takes the next whole pages of a pass that began at `origin`. Those that another pass has had are left out."""
        if not len(labels):
            return
        unfit = labels["page"][marks != FIT]
        known = [page for page in set(unfit.tolist()) if any(a <= (epoch, page) <= b for a, b in self._counted)]
        self.add(labels, marks, ~np.isin(labels["page"], known) if known else True)
        stretches, self._counted = sorted([*self._counted, (origin, (epoch, int(labels["page"][-1])))]), []
        for first, last in stretches:
            if self._counted and first <= self._counted[-1][1]:
                first, earlier_last = self._counted.pop()
                last = max(last, earlier_last)
            self._counted.append((first, last))

    def add(self, labels: np.ndarray, marks: np.ndarray, is_new: np.ndarray | bool = True) -> None:
        self._recent = np.concatenate([self._recent, marks])[-_VERDICT_ROWS:]
        if (marks == FIT).all():
            return
        if len(non_finite := marks[(marks >= NON_FINITE) & is_new]):
            self._add_non_finite(non_finite - NON_FINITE)
        if (is_outlier := (marks >= OUTLIER) & (marks < NON_FINITE) & is_new).any():
            self._add_outliers(labels["token_id"][is_outlier], marks[is_outlier] - OUTLIER)
        sites = self._recent[self._recent >= NON_FINITE] - NON_FINITE
        if len(sites) > _VERDICT_ROWS // 2:
            raise non_finite_error(self._site_name(int(np.bincount(sites).argmax())))

    def _add_non_finite(self, sites: np.ndarray) -> None:
        if total := self._count("non-finite rows", len(sites)):
            site = self._site_name(int(sites[-1]))
            log.warning("%s rows have been dropped as NaN or infinite, the latest at %s.", f"{total:,}", site)

    def _add_outliers(self, token_ids: np.ndarray, sites: np.ndarray) -> None:
        self._outliers.update(zip(token_ids.tolist(), sites.tolist(), strict=True))
        commonest = self._outliers.most_common(_NAMED_OUTLIERS)
        self.commonest_outliers = [(self._token_text(token), site, rows) for (token, site), rows in commonest]
        if total := self._count("outlier rows", len(sites)):
            named = (f"{rows:,} of {text!r} at {self._site_name(site)}" for text, site, rows in self.commonest_outliers)
            log.info("outlier_ratio has dropped %s rows. The commonest: %s.", f"{total:,}", "; ".join(named))

    def _count(self, cause: str, rows: int) -> int | None:
        """Returns the total whenever it has grown tenfold, and so is worth a line in the log."""
        self.counts[cause] += rows
        if (total := self.counts[cause]) < self._next_log[cause]:
            return None
        self._next_log[cause] = 10 * total
        return total
