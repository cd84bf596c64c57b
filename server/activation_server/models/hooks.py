"""What a hook's name says about where it is."""

import re
from dataclasses import dataclass

_IN_BLOCK = re.compile(r"blocks\.(0|[1-9][0-9]*)\.(.+)")


@dataclass(frozen=True)
class Hook:
    name: str
    block: int | None
    """None outside the blocks, as for `hook_embed`."""
    point: str

    @classmethod
    def parse(cls, name: str) -> "Hook":
        match = _IN_BLOCK.fullmatch(name)
        return cls(name, int(match[1]), match[2]) if match else cls(name, None, name)
