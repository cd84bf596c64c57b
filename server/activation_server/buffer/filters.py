"""Removes marked rows as they leave the buffer, and counts them."""

import logging
from collections.abc import Callable

import numpy as np

from activation_server.harvest.calibration import non_finite_error
from activation_server.harvest.scaling import FIT, NON_FINITE, OUTLIER

log = logging.getLogger(__name__)

_VERDICT_ROWS = 4096


class Filter:
    """Stops the server when most rows are not finite, because what is left is then no fair sample of the data."""

    def __init__(self, site_name: Callable[[int], str]) -> None:
        self.dropped = {"non-finite rows": 0, "outlier rows": 0}
        self._site_name = site_name
        self._next_warning = 1
        self._recent = np.zeros(0, np.int32)

    def fit(self, marks: np.ndarray) -> np.ndarray:
        self.dropped["non-finite rows"] += int(np.count_nonzero(marks >= NON_FINITE))
        self.dropped["outlier rows"] += int(np.count_nonzero(marks == OUTLIER))
        if (count := self.dropped["non-finite rows"]) >= self._next_warning:
            self._next_warning = 10 * count
            site = self._site_name(int(marks.max()) - NON_FINITE)
            log.warning("%s rows have been dropped as NaN or infinite, the latest at %s.", f"{count:,}", site)
        self._recent = np.concatenate([self._recent, marks])[-_VERDICT_ROWS:]
        sites = self._recent[self._recent >= NON_FINITE] - NON_FINITE
        if len(sites) > _VERDICT_ROWS // 2:
            raise non_finite_error(self._site_name(int(np.bincount(sites).argmax())))
        return marks == FIT
