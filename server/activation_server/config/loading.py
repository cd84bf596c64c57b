"""Makes a `Config` from a file and the flags that override it."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from activation_server.config.schema import Config, Model, Source, Table
from activation_server.errors import InputError, one_line

T = TypeVar("T", bound=Table)

_TABLES: dict[str, type[Table]] = {"data": Source, "models": Model}


def read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"The config {str(path)!r} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"The config {str(path)!r} is not TOML in UTF-8: {one_line(error)}.") from error


def validate(settings: dict[str, Any]) -> Config:
    return validate_as(Config, settings)


def validate_as(kind: type[T], settings: dict[str, Any]) -> T:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        faults: dict[str, list[str]] = {}
        for fault in error.errors():
            key, text = _describe(fault)
            faults.setdefault(key, []).append(text)
        # A key that takes several types fails once for each.
        described = [f"{key} {', or '.join(dict.fromkeys(texts))}".strip() for key, texts in faults.items()]
        raise InputError(f"In the config, {'; '.join(described)}.") from error


def _describe(fault: Any) -> tuple[str, str]:
    location = fault["loc"]
    table = _TABLES.get(location[0]) if len(location) > 1 else None
    path = location[:3] if table else location[:1]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    if fault["type"] == "extra_forbidden":
        if table and location[-1] in Config.model_fields:
            return repr(key), f"is not a key there: move {location[-1]} above the first [[{location[0]}]]"
        near = difflib.get_close_matches(location[-1], (table or Config).model_fields, n=1)
        return repr(key), "is not a key" + (f" (did you mean {near[0]}?)" if near else "")
    if table is Source and location[-1] == "dtype" and "float" in str(fault["input"]):
        return repr(key), "is the type of token ids there: move the models' dtype above the first [[data]]"
    if fault["type"] == "missing":
        return key, "is missing"
    text = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(fault["input"], dict):
        return key and f"{key}:", text
    return f"{key} = {fault['input']!r:.80}", text
