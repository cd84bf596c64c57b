"""Says what is wrong with JSON that is valid, but is not a record on each line or one array of records."""

import json
from typing import IO, Any

_READ_CHARACTERS = 16 << 20


def layout_advice(value: dict[str, Any], column: str | None = None) -> str | None:
    """The rest of a sentence about an object that holds a whole data set. None if it may be one record."""
    cells = list(value.values()) if column is None else [value[column]]
    if cells and all(isinstance(cell, dict) and cell and all(map(str.isdigit, cell)) for cell in cells):
        return 'holds whole columns, as pandas writes them. Save it with to_json(orient="records", lines=True).'
    if column is not None:
        return None
    for name, cell in value.items():
        if isinstance(cell, list) and cell and all(isinstance(item, dict) and "role" not in item for item in cell):
            return (
                f"is one object that wraps its records in the field {name!r}. "
                f"Save that list alone, such as with: jq -c '.[{json.dumps(name)}][]' old.json > new.jsonl"
            )
    if cells and all(isinstance(cell, dict) for cell in cells):
        return "is one object with a record under each key. Save them alone: jq -c '.[]' old.json > new.jsonl"
    return None


def multiline_advice(line: str, rest: IO[str]) -> str | None:
    """The same for a line that is not valid JSON by itself. None unless it begins an object of several lines."""
    if not line.lstrip().startswith("{"):
        return None
    try:
        value, _ = json.JSONDecoder().raw_decode(line.lstrip() + rest.read(_READ_CHARACTERS))
    except json.JSONDecodeError:
        if not rest.read(1) or not line.rstrip().endswith(("{", "[")):
            return None
        return (
            "begins one large object, which probably wraps the records in a field. Save that list alone: for a field "
            "'data', jq -c '.data[]' old.json > new.jsonl"
        )
    return layout_advice(value) or (
        "begins an object that is spread over several lines. Put each object on one line: jq -c . old.json > new.jsonl"
    )
