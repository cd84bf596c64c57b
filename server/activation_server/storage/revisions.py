"""Gives the config line that pins a hub repository to a commit."""

import logging
import re
from collections.abc import Iterator, Mapping

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_AT_COMMIT = re.compile(rf"([\w./-]+)@({_COMMIT.pattern})")
_FIELD = re.compile(r"(models|data)\[(\d+)\](?:\.content)?")


def is_commit(revision: str | None) -> bool:
    return bool(revision and _COMMIT.fullmatch(revision))


def suggest_pin(label: str, key: str, revision: str | None, commit: str) -> None:
    if revision != commit:
        logger.info(
            'A new commit to %s would change the stream. To pin it, put this in its table: %s = "%s"',
            *(label, key, commit),
        )


def advice(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """Sentences, each after a space, that bring back the commits of fingerprint `old`. Empty if none has moved."""
    return "".join(
        f' To go back to the old commit of {name!r}, set {key} = "{commit}" in [[{field[1]}]] table number '
        f"{int(field[2]) + 1}, and start again."
        for field in filter(None, map(_FIELD.fullmatch, sorted(old.keys() & new.keys())))
        for key, name, commit in _moved(str(old[field[0]]), str(new[field[0]]))
    )


def _moved(old: str, new: str) -> Iterator[tuple[str, str, str]]:
    """An identity is `name@commit...`, perhaps in JSON's quotes. A model's adapter follows a plus sign."""
    parts = (identity.strip('"').split("+") for identity in (old, new))
    for key, before, after in zip(("revision", "adapter_revision"), *parts, strict=False):
        was, now = _AT_COMMIT.match(before), _AT_COMMIT.match(after)
        if was and now and was[1] == now[1] and was[2] != now[2]:
            yield key, was[1], was[2]
