"""Rewrites constraints.txt with what pip would choose today, installing nothing. Run it with `make constraints`."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

CONSTRAINTS = Path("constraints.txt")
HEADER = "# The versions that make and the Docker image install. `make constraints` refreshes all but torch.\n"
# torch chooses its own GPU libraries, and they differ by platform.
UNPINNED = re.compile(r"activation-server|triton|nvidia-.*|cuda-.*")


def main() -> None:
    torch = next(line for line in CONSTRAINTS.read_text().splitlines() if line.startswith("torch=="))
    groups = [f"--group={name}" for name in tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]]
    resolve = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet", "--report=-"]
    report = json.loads(subprocess.check_output([*resolve, "pip", torch, ".[ray]", *groups]))
    pins = {
        re.sub(r"[-_.]+", "-", item["metadata"]["name"]).lower(): item["metadata"]["version"].partition("+")[0]
        for item in report["install"]
    }
    lines = [f"{name}=={version}\n" for name, version in sorted(pins.items()) if not UNPINNED.fullmatch(name)]
    CONSTRAINTS.write_text(HEADER + "".join(lines))


if __name__ == "__main__":
    main()
