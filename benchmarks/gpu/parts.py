"""What each part measures. `__main__.py` runs this once for each, and it prints every line as soon as it is known."""

import contextlib
import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers

from activation_client import BufferClient
from benchmarks.arithmetic import calls_per_second, matmul_flops_per_second
from benchmarks.gpu import workloads
from benchmarks.gpu.baselines import PLAIN_SDPA, MatrixProducts, OwnLoop, whole_models
from benchmarks.gpu.kernels import time_by_kernel
from benchmarks.gpu.trainers import Trainers, as_flags, serving
from benchmarks.gpu.workloads import FULL, TINY, Scale, Workload, build_models, write_inputs
from benchmarks.measure import Samples, line, take_turns, verdict
from examples.crosscoder import Crosscoder

SERVER = "activation-server, a trainer on the same device"
OWN_LOOP = "a user's own loop: cut, compiled, no padding"
PRODUCTS = "the same matrix products alone"
MATMUL_RATE = "the matmul rate over a row's arithmetic"


class Bench:
    """One workload's models on the device, and its inputs on disk."""

    def __init__(self, workload: Workload, scale: Scale, folder: Path, server_flags: list[str]) -> None:
        self.workload, self.scale = workload.tiny() if scale is TINY else workload, scale
        self.device = torch.device(scale.device)
        self.models = build_models(self.workload, scale.device)
        self.n_sites, self.d_model = len(self.models) * len(workload.sites), self.models[0].config.hidden_size
        self.keys, self.server_flags = write_inputs(self.workload, scale, self.models, folder), server_flags

    @contextlib.contextmanager
    def served(self) -> Iterator[tuple[Trainers, torch.Tensor]]:
        """Trainers on a server whose values have been checked, and token ids in the shape of its forward batch."""
        began = time.perf_counter()
        with serving(self.keys, 2 * self.n_sites * self.d_model, self.server_flags) as server:
            with BufferClient(server.address, device=self.device, normalize=False) as client:
                client.next()
                shape = client.info.config["model_batch_size"], client.info.config["seq_len"]
                print(f"first batch after {time.perf_counter() - began:.0f} s, with model_batch_size {shape[0]}")
                print(self._check_values(client))
                trainers = Trainers(server, client, self.scale.seconds)
            yield trainers, torch.randint(3, self.models[0].config.vocab_size, shape, device=self.device)

    def own_loop(self) -> OwnLoop:
        loop = OwnLoop(self.models, self.workload.sites, PLAIN_SDPA)
        return loop.compile() if self.device.type == "cuda" else loop

    def rate(self, work: Callable[[], object], ids: torch.Tensor) -> Callable[[], float]:
        """A contestant that does `work` for each forward batch. As in the server, a sequence's BOS is no row."""
        return lambda: ids[:, 1:].numel() * calls_per_second(work, self.device, self.scale.seconds)

    def _check_values(self, client: BufferClient) -> str:
        """Served rows must be about as near to the float32 model's as the eager model's are in bfloat16."""
        batch = client.next_batch()
        sequence = int(batch.sequence.cpu().mode().values)
        chosen = batch.sequence == sequence
        ids = torch.tensor([client.sequence(sequence).token_ids], device=self.device)
        exact, eager = (
            OwnLoop(self.models, self.workload.sites, "eager", dtype)(ids)[0, batch.position[chosen]].float()
            for dtype in (torch.float32, None)
        )
        served_error, eager_error = (
            float(((rows - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))).max())
            for rows in (batch.acts[chosen], eager)
        )
        report = f"error against float32, at the worst site: served {served_error:.4f}, eager {eager_error:.4f}"
        if not served_error < 2 * eager_error + 2**-8:
            raise AssertionError(report)
        return report


def rate_lines(rates: dict[str, Samples]) -> Iterator[str]:
    return (line(name, rate, ",.0f", "rows/s") for name, rate in rates.items())


def harvest(bench: Bench, is_headline: bool = False) -> Iterator[str]:
    scale, sites = bench.scale, bench.workload.sites
    with bench.served() as (trainers, ids):
        own_loop, products = bench.own_loop(), MatrixProducts(bench.models, sites, ids)

        def matmul_rate() -> float:
            flops = matmul_flops_per_second(scale.matmul_size, bench.device, torch.bfloat16, scale.seconds)
            return flops / products.row_flops

        contestants = {
            SERVER: lambda: trainers.here(device=bench.device),
            "activation-server, a trainer on the host": lambda: trainers.here(device="cpu"),
            OWN_LOOP: bench.rate(lambda: own_loop(ids), ids),
            PRODUCTS: bench.rate(products, ids),
            MATMUL_RATE: matmul_rate,
        }
        if is_headline:
            whole, eager = build_models(bench.workload, scale.device, whole=True), OwnLoop(bench.models, sites, "eager")
            contestants["whole models, eager"] = bench.rate(lambda: whole_models(whole, ids[:4]), ids[:4])
            contestants["cut models, eager"] = bench.rate(lambda: eager(ids), ids)
        rates = take_turns(contestants, scale.rounds)
        yield from rate_lines(rates)
        ours, teraflops = rates[SERVER], rates[MATMUL_RATE] / (1e12 / products.row_flops)
        yield line(f"matmul rate (a row needs {products.row_flops / 1e9:.2f} GFLOP)", teraflops, ".0f", "TFLOP/s")
        yield verdict("against a user's own loop", ours / rates[OWN_LOOP], at_least=0.9)
        yield line("share of the matrix products alone", ours / rates[PRODUCTS], ".2f")
        if is_headline:
            yield verdict("share of the matmul rate", ours / rates[MATMUL_RATE], at_least=0.7)
            yield verdict("against the whole models", ours / rates["whole models, eager"], at_least=4)
        else:
            yield line("share of the matmul rate", ours / rates[MATMUL_RATE], ".2f")


def headline(bench: Bench) -> Iterator[str]:
    return harvest(bench, is_headline=True)


def kernels(bench: Bench) -> Iterator[str]:
    return time_by_kernel([*as_flags(bench.keys), *bench.server_flags], bench.scale.seconds)


def trainer_processes(bench: Bench) -> Iterator[str]:
    many = bench.scale.trainers
    with bench.served() as (trainers, _), trainers.processes(many) as rate:
        contestants = {
            f"{many} trainers in all": lambda: rate(many, device="cpu"),
            "one trainer": lambda: rate(1, device="cpu"),
            "one trainer on the same device": lambda: rate(1, device=bench.scale.device),
            "one trainer without shared memory": lambda: rate(1, device="cpu", shared_memory=False),
        }
        rates = take_turns(contestants, bench.scale.rounds)
        yield from rate_lines(rates)
        together, alone, *_ = rates.values()
        yield verdict(f"{many} trainers against one", together / alone, at_least=6.5 / 8 * many)


def crosscoder(bench: Bench) -> Iterator[str]:
    """The step is the example's, with Adam, in mixed precision."""
    scale = bench.scale
    with bench.device:
        model = Crosscoder(bench.n_sites, bench.d_model, scale.latents)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5, fused=True)

    def step(acts: torch.Tensor) -> None:
        with torch.autocast(scale.device, torch.bfloat16):
            loss = model.loss(acts, l1=2.0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with bench.served() as (trainers, ids):
        own_loop = bench.own_loop()
        ready = own_loop(ids).flatten(0, 1)[: scale.batch_size]

        def harvest_and_step() -> None:
            for acts in own_loop(ids).flatten(0, 1).split(scale.batch_size):
                step(acts)

        def rate(work: Callable[[], object], rows: int) -> Callable[[], float]:
            return lambda: rows * calls_per_second(work, bench.device, scale.seconds)

        contestants = {
            "the step, on activation-server's rows": lambda: trainers.here(step, device=bench.device),
            "the step, on the rows of a user's own loop": rate(harvest_and_step, ids.numel()),
            "the step alone": rate(lambda: step(ready), len(ready)),
        }
        rates = take_turns(contestants, scale.rounds)
        yield from rate_lines(rates)
        ours, own, _ = rates.values()
        yield verdict("against a user's own loop", ours / own, at_least=0.9)


MEASUREMENTS: dict[str, tuple[Callable[[Bench], Iterator[str]], Workload]] = {
    "gemma": (headline, workloads.GEMMA),
    "gemma-kernels": (kernels, workloads.GEMMA),
    "gpt2": (harvest, workloads.GPT2),
    "gpt2-kernels": (kernels, workloads.GPT2),
    "gpt2-twelve": (harvest, workloads.GPT2_TWELVE),
    "transcoder": (harvest, workloads.TRANSCODER),
    "packed": (harvest, workloads.PACKED),
    "trainers": (trainer_processes, workloads.GEMMA),
    "crosscoder": (crosscoder, workloads.GEMMA),
}


def main(part: str, size: str, folder: str, *server_flags: str) -> int | str:
    scale = TINY if size == "tiny" else FULL
    if scale is FULL and not torch.cuda.is_available():
        return "There is no GPU. --tiny runs on the CPU."
    hardware = torch.cuda.get_device_name() if scale is FULL else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    if part == "tests":
        workers = ["-n", "8"] if scale is FULL and importlib.util.find_spec("xdist") else []
        return subprocess.call(
            [sys.executable, "-m", "pytest", "-q", *workers, "tests/test_cuda.py", "tests/test_devices.py"]
        )
    measure, workload = MEASUREMENTS[part]
    for result in measure(Bench(workload, scale, Path(folder), list(server_flags))):
        print(result)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
