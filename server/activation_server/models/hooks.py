"""What a hook's name says about where it is."""

import re
from dataclasses import dataclass

_IN_BLOCK = re.compile(r"blocks\.(0|[1-9][0-9]*)\.(.+)")
_NUMBER_IN_PATH = re.compile(r"\.([0-9]+)(?:[.:]|$)")


@dataclass(frozen=True)
class Hook:
    """One name in `hook_point`, with the block that it is in."""

    name: str
    block: int | None
    """None outside the blocks, as for `hook_embed`."""
    point: str
    """What follows `blocks.N.`, or else the whole name."""

    @classmethod
    def parse(cls, name: str) -> "Hook":
        if match := _IN_BLOCK.fullmatch(name):
            return cls(name, int(match[1]), match[2])
        match = _NUMBER_IN_PATH.search(name)
        return cls(name, int(match[1]) if match else None, name)

    @property
    def is_path(self) -> bool:
        """Whether it is a module path, and not one of TransformerLens's names."""
        return "hook_" not in self.name


def expand(names: list[str], n_blocks: int) -> list[str]:
    """Each name with a `*` becomes one for each block, in place."""
    return [name.replace("*", str(block)) for name in names for block in range(n_blocks if "*" in name else 1)]
