"""Runs the code that the docs show. Another environment imports this too, so it needs only the standard library."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_under(page, heading):
    section = (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (code,) = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    return code


def run_code(page, heading, **names):
    """The names that the section's code defines."""
    exec(compile(code_under(page, heading), f"docs/{page}: {heading}", "exec"), names)
    return names
