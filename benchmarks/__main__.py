"""Runs the benchmarks that need no GPU. Leave the machine otherwise idle."""

import argparse
import subprocess
import sys

PARTS = {
    "harvest": "rows a second from the demo pair",
    "float32": "the same in float32, on a CPU whose best is bfloat16",
    "packing": "short sequences, packed, against full ones",
    "ceiling": "the host's own work beside a GPU, at real sizes, against release 0.2.0",
    "sites": "hooks inside blocks, and Phi, against plain forward hooks",
    "architectures": "OLMo 3 and gpt-oss at their real widths, against plain transformers",
    "adapters": "a base with its LoRA, against two plain models",
    "wire": "ready batches to trainers on this host",
    "sweeps": "the schedule against plain policies, in a simulation",
    "paces": "fast trainers beside a slow one",
    "memory": "the shuffle buffer's peak",
    "memory_plan": "servers' peak memory beside their plans, under a limit",
    "tokenizing": "tokens a second from text",
    "aligning": "GPT-2 and Pythia-70M, whose tokenizers differ, in one row",
    "mixing": "mixing a whole local source, at 400 MB and 4 GB",
    "shards": "two shards on Ray, with no network but loopback",
    "relay": "eight trainers behind a relay, over a link that carries 1.5 streams",
    "latency": "the wire with 10 ms of round trip; needs root, so it runs only if named",
}


def main() -> None:
    listing = "; ".join(f"{name}: {summary}" for name, summary in PARTS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=listing)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    print("Each figure is a median, with the least and the greatest of the rounds.")
    for part in arguments.parts or [part for part in PARTS if part != "latency"]:
        print(f"\n## {part}: {PARTS[part]}", flush=True)
        # A process for each, so that none inherits another's memory or threads.
        program = f"from benchmarks.{part} import run; print(*run({arguments.rounds}), sep='\\n')"
        subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    main()
