"""Runs the GPU's tests and benchmarks, each part in a process of its own. Leave the GPU otherwise idle."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS = {
    "tests": "tests/test_cuda.py and tests/test_devices.py",
    "gemma": "a Gemma-2-2B pair, against a user's own loop, the eager models and the matrix products alone",
    "gemma-kernels": "where the GPU's time goes for that pair",
    "gpt2": "GPT-2 small at one site",
    "gpt2-kernels": "where the GPU's time goes for it",
    "gpt2-twelve": "GPT-2 small at twelve sites",
    "transcoder": "an MLP's input and output in Llama-3.2-1B",
    "packed": "packed conversations through the Gemma pair",
    "trainers": "one and eight trainers on the Gemma pair, each a process",
    "crosscoder": "a crosscoder's step on the server's GPU, against the same step with a user's own loop",
}


def run_part(part: str, size: str, server_flags: list[str], limit: float) -> str | None:
    """Returns what went wrong, if anything did."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-u", "-m", "benchmarks.gpu.parts", part, size, folder, *server_flags]
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, start_new_session=True)
        try:
            return f"exit status {process.returncode}" if process.wait(limit) else None
        except subprocess.TimeoutExpired:
            return f"stopped after {limit:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its server, which would keep the GPU's memory.
            process.wait()


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description=__doc__, epilog="Flags after -- go to the server."
    )
    listing = "; ".join(f"{name}: {summary}" for name, summary in PARTS.items())
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all. {listing}")
    parser.add_argument("--tiny", action="store_true", help="small models on the CPU, to show only that it works")
    parser.add_argument("--limit", type=float, default=300, metavar="SECONDS", help="for each part; by default 300")
    own = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:own])
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that the part is ended too.
    print("Each figure is a median, with the least and the greatest of the rounds.")
    failed = []
    for part in arguments.parts or PARTS:
        print(f"\n## {part}: {PARTS[part]}", flush=True)
        began = time.monotonic()
        if failure := run_part(part, "tiny" if arguments.tiny else "full", words[own + 1 :], arguments.limit):
            failed.append(part)
        print(f"{part} FAILED: {failure}" if failure else f"{part} took {time.monotonic() - began:.0f} s", flush=True)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
