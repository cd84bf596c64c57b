"""The named fields that decide a stream's rows and values, and how two sets of them are compared."""

import json
from collections.abc import Mapping
from typing import Any

from activation_server.config import Config
from activation_server.models.checkpoints import Checkpoint
from activation_server.randomness import ORDER_VERSION
from activation_server.storage import revisions
from activation_server.tokens.corpus import Corpus


def fingerprint_of(config: Config, checkpoints: list[Checkpoint], corpus: Corpus) -> dict[str, Any]:
    """`normalize` is not here: the factors themselves are compared, however they were arrived at."""
    hooks = [[hook.name for hook in checkpoint.hooks] for checkpoint in checkpoints]
    return {
        **corpus.fingerprint,
        **{f"models[{index}]": checkpoint.identity for index, checkpoint in enumerate(checkpoints)},
        "hook_point": hooks[0] if all(each == hooks[0] for each in hooks) else hooks,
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
    return f"{'; '.join(changes)}.{revisions.advice(old, new)}" if changes else ""
