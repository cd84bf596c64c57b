"""Starts a server, trains a sweep of three crosscoders on its one harvest, and stops everything."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conversations import write_conversations

HERE = Path(__file__).parent
CONFIG = HERE / "smollm2-chat.toml"
SERVER = [sys.executable, "-m", "activation_server"]
TRAINER = [sys.executable, str(HERE / "train_crosscoder.py")]
SWEEP = ["0.5", "1", "2"]


@contextlib.contextmanager
def running(command: list[str], environment: dict[str, str], **streams: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, env=environment | os.environ, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def wait_for(trainers: dict[Path, subprocess.Popen[str]], server: subprocess.Popen[str]) -> None:
    """Watches them all, because the others would wait for one that has died."""
    while any(trainer.poll() != 0 for trainer in trainers.values()):
        if server.poll() is not None:
            sys.exit(f"error: the server stopped with status {server.returncode}.")
        for log, trainer in trainers.items():
            if trainer.poll():
                tail = log.read_text(encoding="utf-8", errors="replace")[-2000:]
                sys.exit(f"{tail}error: trainer {log.stem} stopped with status {trainer.returncode}.")
        time.sleep(0.2)


def sweep(config: Path, out: Path, flags: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        serve = [*SERVER, "serve", str(config), "--port", "0", "--min-trainers", str(len(SWEEP))]
        # Four processes share the cores, so none may keep threads that spin while they wait.
        server = stack.enter_context(running(serve, {"OMP_WAIT_POLICY": "PASSIVE"}, stdout=subprocess.PIPE))
        assert server.stdout
        if not (line := server.stdout.readline()).startswith("listening on "):
            sys.exit("error: the server did not start.")
        address = line.split()[-1]

        trainers = {}
        for l1 in SWEEP:
            log = out / f"l1-{l1}.log"
            file = stack.enter_context(log.open("wb"))
            train = [*TRAINER, address, *flags, "--l1", l1, "--out", str(out / log.stem)]
            progress = None if l1 == SWEEP[1] else file  # They advance together, so one bar is enough.
            environment = {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
            trainers[log] = stack.enter_context(running(train, environment, stdout=file, stderr=progress))
        wait_for(trainers, server)
        status = json.loads(subprocess.check_output([*SERVER, "status", address, "--json"]))

    print((out / f"l1-{SWEEP[1]}.log").read_text(encoding="utf-8"))
    print(f"{'l1':>4} {'rows':>9} {'L0':>7} {'alive':>6}  explained variance")
    for l1 in SWEEP:
        found = json.loads((out / f"l1-{l1}" / "metrics.json").read_text())
        variance = ", ".join(f"{value:.3f}" for value in found["explained_variance"])
        print(f"{l1:>4} {found['steps'] * found['batch_size']:>9,} {found['l0']:>7.1f} {found['alive']:>6}  {variance}")
    print(f"\nThe server harvested {status['harvested_rows']:,} rows for all three. Weights and reports are in {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the trainers.", allow_abbrev=False)
    parser.add_argument("--config", type=Path, default=CONFIG, metavar="FILE", help="the server's")
    parser.add_argument("--out", type=Path, default=Path("build/demo"), metavar="DIR", help="(%(default)s)")
    args, flags = parser.parse_known_args()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # Unwinds, and so stops the children.
    args.out.mkdir(parents=True, exist_ok=True)
    if args.config == CONFIG:
        write_conversations()
    # A new folder, so that all three start from the beginning and not from old checkpoints.
    sweep(args.config, Path(tempfile.mkdtemp(prefix="sweep-", dir=args.out)), flags)


if __name__ == "__main__":
    main()
