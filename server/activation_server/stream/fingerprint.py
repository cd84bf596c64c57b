"""The named fields that decide a stream's rows and values, and how two sets of them are compared."""

import json
import re
from collections.abc import Mapping
from typing import Any

from activation_server.config import Config
from activation_server.models.checkpoints import Checkpoint
from activation_server.randomness import ORDER_VERSION
from activation_server.storage import revisions
from activation_server.tokens.corpus import Corpus


def fingerprint_of(config: Config, checkpoints: list[Checkpoint], corpus: Corpus) -> dict[str, Any]:
    """`normalize` is not here: the factors themselves are compared, however they were arrived at."""
    return {
        **corpus.fingerprint,
        **{f"models[{index}]": checkpoint.identity for index, checkpoint in enumerate(checkpoints)},
        "hook_point": config.hook_point,
        "batch_size * buffer_mult": config.capacity,
        "dtype": config.dtype,
        "center": config.center,
        "outlier_ratio": config.outlier_ratio,
        # The medians that define an outlier come from this many rows.
        "batch_size * norm_batches": config.outlier_ratio and config.batch_size * config.norm_batches,
        **config.model_dump(include={"packing"}, exclude_defaults=True),
        "order version": ORDER_VERSION,
    }


def as_json(fingerprint: Mapping[str, Any]) -> dict[str, str]:
    """The form in which fields are sent and compared."""
    return {name: json.dumps(value, sort_keys=True) for name, value in fingerprint.items()}


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Sentences on what differs between two results of `as_json`, and how to go back. Empty if nothing does."""
    changes = [
        f"{name} was {old.get(name, 'unset'):.200} and is now {new.get(name, 'unset'):.200}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
    return f"{'; '.join(changes)}.{revisions.advice(old, new)}{_reading_advice(old, new)}" if changes else ""


def _reading_advice(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """A source has a `read_as` field only while it is read otherwise than release 0.1 read it."""
    sentences = []
    for name in sorted(old.keys() ^ new.keys()):
        if field := re.fullmatch(r"data\[(\d+)\]\.read_as", name):
            table = f"[[data]] table number {int(field[1]) + 1}"
            if f"data[{field[1]}].content" in old.keys() & new.keys():
                release = "0.1" if name in new else "0.2"
                sentences.append(
                    f" Release 0.2 corrects how {table} is read. To go on with the reading of release {release}, "
                    f'set read_as = "{release}" in that table, and start again.'
                )
    return "".join(sentences)
