"""The one rule for documents that are lost: a stream stops when they are clearly over a source's `max_skipped`."""

import math
from collections import Counter

from activation_server.config import Source
from activation_server.errors import InputError

CAUSES = (
    "documents_without_column",
    "documents_rejected_by_template",
    "documents_not_unicode",
    "documents_not_text",
    "documents_losing_tool_calls",  # The rest of these is served.
)

_DEVIATIONS = 4
_SPARE_CLUSTERS = 3


def check_skipped(source: Source, counts: Counter[str], documents: int, cluster: int, example: str) -> None:
    """Raises if chance cannot explain the excess.

    `documents` counts those that were read, and those that wait in the document buffer, which gives its skipped records
    first. They are a sample of the source, drawn in clusters. If just the allowed share were skipped, a sample would
    have `allowed` of them, give or take sqrt(allowed * cluster).
    """
    skipped = sum(counts[cause] for cause in CAUSES)
    allowed = source.max_skipped * (documents - counts["documents_empty"])
    chance = _DEVIATIONS * math.sqrt(allowed * cluster) + _SPARE_CLUSTERS * cluster if allowed else 0
    if skipped > allowed + chance:
        causes = ", ".join(f"{cause} = {counts[cause]:,}" for cause in CAUSES if counts[cause])
        raise InputError(
            f"{source.label} has too many documents that cannot be served whole ({causes}): clearly more than "
            f"max_skipped = {source.max_skipped:g} of them. {example} To go on all the same, raise max_skipped in that "
            "[[data]] table, up to 1.0."
        )
