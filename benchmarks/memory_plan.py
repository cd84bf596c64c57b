"""Servers' peak resident memory beside their own plans, each under a job's limit and as busy as that allows."""

import contextlib
import json
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import torch
import transformers

from activation_client import BufferClient
from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub
from benchmarks.measure import Samples, verdict
from benchmarks.processes import Server, running
from benchmarks.ready_server import write_recording

MIB = 1 << 20
TRAINERS, SEQ_LEN, D_MODEL = 8, 128, 2048
UPLOAD_BYTES = 250 * MIB


def write_config(folder: Path) -> Path:
    """A pair of models that are wide and have next to nothing inside: batches of 8 MiB, and buffers of 128."""
    inside = {"intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8, "num_hidden_layers": 1}
    architecture = transformers.LlamaConfig(hidden_size=D_MODEL, vocab_size=256, bos_token_id=1, **inside)
    transformers.LlamaForCausalLM(architecture).save_pretrained(folder / "model")
    tokens = np.random.default_rng(0).integers(3, 256, (4096, SEQ_LEN), np.uint8)
    tokens[:, 0] = 1
    np.save(folder / "tokens.npy", tokens)
    keys = {
        "models": [str(folder / "model")] * 2,
        "hook_point": "blocks.0.hook_resid_pre",
        "data": [str(folder / "tokens.npy")],
        **{"seq_len": SEQ_LEN, "batch_size": 1024, "buffer_mult": 16, "norm_batches": 2, "stall_timeout": 1},
        **{"dtype": "float32", "device": "cpu", "state_dir": str(folder / "state")},
    }
    (path := folder / "config.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    )
    return path


def train(address: str, n_batches: int, apart: int) -> None:
    """Eight trainers, in two groups that are `apart` batches from each other."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(TRAINERS) as pool:
        options = {"device": "cpu", "dtype": torch.bfloat16, "start": "beginning"}
        clients = [stack.enter_context(BufferClient(address, **options)) for _ in range(TRAINERS)]  # type: ignore[arg-type]
        for group, count in ((clients[::2], apart), (clients, n_batches)):
            list(pool.map(lambda client, count=count: [len(client.next()) for _ in range(count)], group))  # type: ignore[misc]


def train_and_evaluate(address: str) -> None:
    """Two evaluations at once, of which the limit has room for one."""
    count = UPLOAD_BYTES // (4 * 2 * D_MODEL * SEQ_LEN)

    def evaluate(_: int) -> None:
        with BufferClient(address, device="cpu") as client:
            client.evaluate(lambda acts: acts, count, split="train", batch_size=count)

    train(address, 12, 22)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(evaluate, range(2)))


@contextlib.contextmanager
def limited(mebibytes: int, *arguments: object) -> Iterator[Server]:
    limit = ("env", f"SLURM_MEM_PER_NODE={mebibytes}")
    with running("activation_server", *arguments, "--port", 0, prefix=limit) as server:
        yield server


def measure(name: str, mebibytes: int, server: Server, load: Callable[[str], None]) -> str:
    """The plan grows with each ring, query and further pass that is granted, so its greatest size counts."""
    plans, done = [], threading.Event()

    def watch() -> None:
        with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
            while not done.wait(0.05):
                plans.append(ActivationServiceStub(channel).GetStatus(pb.GetStatusRequest()).memory_bytes["host plan"])

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            load(server.address)
        finally:
            done.set()
        watching.result()
    [peak] = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())
    peak, plan = int(peak) / 1024, max(plans) / MIB
    assert plan <= mebibytes, f"{name}: the plan grew to {plan:,.0f} MiB, past its limit"
    label, ratio = f"{name}: {peak:,.0f} of {plan:,.0f} MiB, limit {mebibytes:,}", Samples([peak / plan])
    return verdict(label, ratio, at_least=0.7) if ratio.median < 0.7 else verdict(label, ratio, at_most=1)


def run(rounds: int) -> list[str]:
    """One round, whatever `rounds` is. Each line is the peak over the plan, which must be 0.7 to 1."""
    lines = []
    with tempfile.TemporaryDirectory() as name:
        config, recording = write_config(Path(name)), Path(name, "recording")
        with limited(1700, "serve", config) as server:
            lines.append(measure("live", 1700, server, lambda address: train(address, 12, 22)))
            with limited(1000, "relay", server.address, "--window-bytes", "64MiB") as relay:
                lines.append(measure("a relay", 1000, relay, lambda address: train(address, 12, 22)))
        with limited(2400, "serve", config, "--evaluation", "--max-passes", 2) as server:
            lines.append(measure("live, uploads of 250 MiB", 2400, server, train_and_evaluate))
        write_recording(recording)
        with limited(2600, "serve", "--replay", recording) as server:
            lines.append(measure("a replay", 2600, server, lambda address: train(address, 12, 18)))
    return lines
