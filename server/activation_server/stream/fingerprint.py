"""The fingerprint: the named fields that decide a stream's rows and values, and how two of them are compared.

A field holds what its key resolves to, and may be left out while that is the key's first default. So a new default
gives a new fingerprint, and the old value, written out, gives the old one.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from activation_server.config import Config, Source
from activation_server.models.checkpoints import Checkpoint
from activation_server.randomness import ORDER_VERSION
from activation_server.sources.text_files import RUNNING_TEXT
from activation_server.storage import revisions
from activation_server.tokens.corpus import BY_BYTES, Corpus

# In these tables, `data.x` stands for the field `x` of every source.
_FIRST_DEFAULTS = {
    "packing": False,
    "shards": 1,
    "data.concatenate": True,
    "data.quoting": True,
    "data.repeat": False,
    "data.sample_by": "line",
    "data.streaming": True,
    "data.truncate": False,
}
"""What a field means by being absent."""
_LATER_FIELDS = {"data.bytes", "data.digest", "data.validation_digest"}
"""Fields whose absence says nothing about a stream. They are compared only if both fingerprints have them."""
_KEYS = {*Config.model_fields, *(f"data.{key}" for key in Source.model_fields)} - {"chat_template"}
"""Fields whose value can be written in the config as it is."""

_UNSET = {None, *map(json.dumps, (None, RUNNING_TEXT, BY_BYTES))}
"""Values that only an unset key resolves to."""
_PLACE_FIELDS = {"packing", "batch_size * buffer_mult", "seq_len", "shards", "order version"}
"""If one of these differs, a position in one stream says nothing of how far the other has come."""

_SHOWN_CHARACTERS = 200
_SOURCE_FIELD = re.compile(r"data\[(\d+)\]\.(.+)")


class Change(NamedTuple):
    """A field that differs between two fingerprints. The values are JSON, or None where the field is absent."""

    name: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        old, new = ((value or "unset")[:_SHOWN_CHARACTERS] for value in (self.old, self.new))
        return f"{self.name} was {old} and is now {new}"

    @property
    def way_back(self) -> str | None:
        """The edit of the config that gives the old value, if there is one."""
        if self.name == "batch_size * buffer_mult":
            return f"make that product {self.old}"
        if _general(self.name) not in _KEYS:
            return None
        field = _SOURCE_FIELD.fullmatch(self.name)
        key, table = (field[2], f" in {_table(field)}") if field else (self.name, "")
        if self.old is None or self.old in _UNSET:
            return f"leave out {key}{table}"
        is_plain = len(self.old) <= _SHOWN_CHARACTERS and not self.old.startswith("[[")
        return f"set {key} = {self.old}{table}" if is_plain else f"restore {key}{table}"

    @property
    def obstacle(self) -> str | None:
        """Why a trainer cannot keep its place across this change. None if it can."""
        if self.name in _PLACE_FIELDS:
            return "the saved place would mean something else"
        if self.name == "hook_point" or (self.name.startswith("models[") and None in (self.old, self.new)):
            return "the trainer's weights would not fit the sites"
        return None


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
        **({"packing": True} if corpus.packing else {}),
        "order version": ORDER_VERSION,
    }


def as_json(fingerprint: Mapping[str, Any]) -> dict[str, str]:
    """The form in which fields are sent and compared."""
    return {name: json.dumps(value, sort_keys=True) for name, value in fingerprint.items()}


def translate(stored: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """A fingerprint of any release in today's terms, for comparing with `other`. Both are results of `as_json`."""
    fields = {}
    for name, value in stored.items():
        source, _, key = name.rpartition(".")
        # Release 0.2 marked every source that it read otherwise than 0.1. Only conversations have a version.
        has_reading = bool({f"{source}.reading", f"{source}.read_as"} & other.keys())
        if key in ("read_as", "tokenizers") and f"{source}.read_as" in stored and not has_reading:
            continue
        if key == "read_as":
            fields[f"{source}.reading"] = "2"
        elif name in other or _general(name) not in _LATER_FIELDS:
            fields[name] = value.replace(' read as 0.2"', '"')
    for name in other.keys() - fields.keys():
        if _general(name) in _FIRST_DEFAULTS:
            fields[name] = json.dumps(_FIRST_DEFAULTS[_general(name)])
    return fields


def compare(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    """The fields that differ. Either fingerprint may be an earlier release's, since a replay serves a stored one."""
    old, new = translate(old, new), translate(new, old)
    changes = (Change(name, old.get(name), new.get(name)) for name in sorted(old.keys() | new.keys()))
    return [change for change in changes if change.old != change.new]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Sentences on what differs between two fingerprints, and how to go back. Empty if nothing differs."""
    changes = compare(old, new)
    if not changes:
        return ""
    # No key of a source brings it back if it was added or removed.
    in_both = [change for change in changes if _has_source(old, change.name) and _has_source(new, change.name)]
    text = f"{'; '.join(map(str, changes))}.{revisions.advice(old, new)}"
    if edits := [change.way_back for change in in_both if change.way_back]:
        text += f" To undo {'that' if len(edits) == len(changes) else 'what a key can'}, {' and '.join(edits)}."
    for change in in_both:
        if (field := _SOURCE_FIELD.fullmatch(change.name)) and field[2] == "reading":
            text += (
                f" Another release read the conversations of {_table(field)}, and may have made other rows of them. "
                "Each release has one reading, so no key brings that stream back."
            )
    return text


def _general(name: str) -> str:
    return _SOURCE_FIELD.sub(r"data.\2", name)


def _table(field: re.Match[str]) -> str:
    return f"[[data]] table number {int(field[1]) + 1}"


def _has_source(fingerprint: Mapping[str, str], name: str) -> bool:
    """Whether the fingerprint has the source that the field `name` belongs to. True for a top-level field."""
    field = _SOURCE_FIELD.fullmatch(name)
    return not field or f"data[{field[1]}].content" in fingerprint
