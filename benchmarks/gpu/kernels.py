"""The time by kernel of the server's own harvest, run in this process with nobody to send it to."""

import argparse
import contextlib
import time
from collections.abc import Iterator

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from activation_server.commands.settings import add_config_arguments, config_from
from activation_server.logging_setup import log_to_stderr
from activation_server.stream.live_setup import set_up_live
from activation_server.stream.rows import BEGINNING

_PROFILED_STEPS = 10
_KERNELS_SHOWN = 25


def time_by_kernel(flags: list[str], seconds: float) -> Iterator[str]:
    """On a CPU, torch's operators stand in for kernels."""
    add_config_arguments(parser := argparse.ArgumentParser())
    log_to_stderr()
    stream = set_up_live(config_from(parser.parse_known_args(flags)[0]), buffers=1)
    on_gpu = stream.harvester.plan.device.type == "cuda"

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    with contextlib.closing(stream.read(BEGINNING)) as steps:
        served = 0
        while served < stream.config.capacity // 8:
            served += len(next(steps).rows or ())
        began, began_cpu, rows, count = now(), time.thread_time(), 0, 0
        while time.perf_counter() - began < 2 * seconds or not count:
            rows, count = rows + next(steps).harvested_rows, count + 1
        host_ms = 1e3 * (time.thread_time() - began_cpu) / count
        step_ms = 1e3 * (now() - began) / count
        yield f"the harvest alone: {1e3 * rows / count / step_ms:,.0f} rows/s"
        size = stream.config.model_batch_size
        yield f"a forward batch of {size}: {step_ms:.2f} ms, and {host_ms:.2f} ms of its thread's CPU"
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
            for _ in range(_PROFILED_STEPS):
                next(steps)
            now()

    kernels = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation
    ]
    if not kernels:
        raise RuntimeError("The profiler saw no kernels. It needs CUPTI, and permission to use it.")
    busy_ms = sum(ms for ms, _, name in kernels if not name.startswith("Memcpy")) / _PROFILED_STEPS
    yield f"kernels, without the copies beside them: {busy_ms:.2f} ms, or {busy_ms / step_ms:.0%} of that time"
    yield f"{'ms':>8} {'share':>6} {'calls':>6}  in a forward batch"
    for total_ms, calls, name in sorted(kernels, reverse=True)[:_KERNELS_SHOWN]:
        ms = total_ms / _PROFILED_STEPS
        yield f"{ms:8.3f} {ms / step_ms:6.1%} {calls / _PROFILED_STEPS:6.1f}  {name[:110]}"
