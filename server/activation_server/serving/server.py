"""The server's life: bind, load, serve, stop."""

import asyncio
import contextlib
import ctypes
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from activation_client import wire
from activation_client.v1 import activations_pb2 as pb
from activation_server.buffer.rows import Stream
from activation_server.errors import InputError, one_line
from activation_server.prompts.answering import Prompter
from activation_server.serving.access import Access, TokenCheck, bind
from activation_server.serving.lookups import Lookups
from activation_server.serving.metrics import serve_metrics
from activation_server.serving.pump import Pump, harvest_validation
from activation_server.serving.requests import MAX_REQUEST_BYTES
from activation_server.serving.schedule import Policy
from activation_server.serving.service import Service
from activation_server.serving.worker import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    stream: Stream
    policy: Policy
    prompter: Prompter | None = None


Opener = Callable[[Callable[[str], None]], Served]
"""Does the slow part of starting, and tells its argument what it is doing."""

_OPTIONS = [
    *wire.KEEPALIVE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),  # Or a trainer that pings a quiet stream is dropped.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.so_reuseport", 0),  # Or a second server would take some of the first one's trainers.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
]
_LINGER_SECONDS = 1.0  # For trainers that are between two calls when the server fails.
_WIND_DOWN_SECONDS = 2.0


def serve(open_stream: Opener, access: Access) -> None:
    """Returns on SIGINT or SIGTERM. If loading or harvesting fails, tells the trainers and then raises."""
    _keep_freed_memory()
    # Not `asyncio.run`, which would cancel gRPC's own unfinished tasks, and each of those prints a traceback.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(_serve(open_stream, access))


async def _serve(open_stream: Opener, access: Access) -> None:
    service, checks = Service(), health.aio.HealthServicer()
    server = grpc.aio.server(options=_OPTIONS, interceptors=[TokenCheck(access.token)] if access.token else [])
    server.add_generic_rpc_handlers([service.handler()])
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    for name in ("", wire.SERVICE):
        await checks.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
    address = access.address(bind(server, access))
    if access.metrics_port is not None:
        _start_metrics(service, access, access.metrics_port)
    await server.start()

    async def load_and_harvest() -> None:
        worker = Worker("harvest")
        served = await worker.run(open_stream, lambda activity: setattr(service, "activity", activity))
        service.activity = "harvesting the validation split"
        pump = Pump(served.stream, await worker.run(harvest_validation, served.stream), served.policy, worker)
        service.open(pump, Lookups(served.stream, served.prompter, worker))
        for name in ("", wire.SERVICE):
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        print(f"listening on {address}", flush=True)
        await asyncio.sleep(0.05)  # The trainers that were waiting join first, so that no pass is begun in vain.
        await pump.run()

    work = asyncio.create_task(load_and_harvest())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    log.info("Bound to %s. Trainers may connect now, and will wait.", address)
    try:
        await work
    except asyncio.CancelledError:
        log.info("Stopping")
    except Exception as error:
        service.fail(str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {one_line(error)}")
        if service.has_had_callers:
            await asyncio.sleep(_LINGER_SECONDS)
        raise
    finally:
        await checks.enter_graceful_shutdown()
        # A write to a dead link holds `stop` until a ping times out. The process is ending, and closes it anyway.
        stopping = asyncio.create_task(server.stop(grace=None))
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()} | {stopping}, timeout=_WIND_DOWN_SECONDS)


def _start_metrics(service: Service, access: Access, port: int) -> None:
    loop = asyncio.get_running_loop()

    async def status() -> pb.GetStatusResponse:
        return service.status()

    port = serve_metrics(access.host, port, lambda: asyncio.run_coroutine_threadsafe(status(), loop).result(10))
    log.info("Metrics are at http://%s/metrics", access.address(port))


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than sending them."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(AttributeError):  # Other C libraries have no mallopt.
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)
