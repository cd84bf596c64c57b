"""A service's life on a port: bind, get ready, serve, stop.

It uses `grpc.aio`, because in the threaded server each open stream would take a thread of the pool.
"""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import functools
import logging
import resource
import signal
import threading
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from activation_client.core import wire
from activation_server.errors import explain
from activation_server.rpc.methods import Service
from activation_server.rpc.metrics import registry_of
from activation_server.rpc.service import StreamService
from activation_server.transport.access import Access, TokenCheck, bind
from activation_server.transport.data_port import DataPort
from activation_server.transport.metrics_port import open_metrics_port

log = logging.getLogger(__name__)

_OPTIONS = [
    *wire.KEEPALIVE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),  # Or a trainer that pings a quiet stream is dropped.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.so_reuseport", 0),  # Or a second server would take some of the first one's trainers.
    ("grpc.max_receive_message_length", wire.MAX_REQUEST_BYTES),
]
_HEALTH_NAMES = ("", "activation_client.v1.ActivationService")  # Probes hold these, whatever the protocol's number.
_LINGER_SECONDS = 1.0  # For trainers that are between two calls when the server fails.
_WIND_DOWN_SECONDS = 2.0


def serve(service: Service, access: Access, on_ready: Callable[[int], object] = lambda port: None) -> None:
    """Returns on SIGINT or SIGTERM. If loading or harvesting fails, tells the trainers and then raises.

    `on_ready` is given the port.
    """
    loop = _event_loop()
    asyncio.set_event_loop(loop)

    def bound(port: int, stop: Callable[[], object]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop)
        log.info("Bound to %s. Trainers may connect now, and will wait.", access.address(port))

    def ready(port: int) -> None:
        print(f"listening on {access.address(port)}\n", end="", flush=True)  # One write: a log may share the pipe.
        on_ready(port)

    loop.run_until_complete(listen(service, access, bound, ready))


def serve_beside(service: Service, access: Access) -> int:
    """Serves until the process ends, and returns the port at once. It must not be called on the event loop's thread."""
    loop = _event_loop()
    if not loop.is_running():
        threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    port: concurrent.futures.Future[int] = concurrent.futures.Future()
    listening = listen(service, access, lambda number, stop: port.set_result(number), lambda number: None)
    ended: concurrent.futures.Future[Any] = asyncio.run_coroutine_threadsafe(listening, loop)
    concurrent.futures.wait([port, ended], return_when=concurrent.futures.FIRST_COMPLETED)
    return (port if port.done() else ended).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The process's only one, because gRPC's loops would share one poller.

    It is not `asyncio.run`'s, which would cancel gRPC's own unfinished tasks, and each of those prints a traceback.
    """
    return asyncio.new_event_loop()


async def listen(
    service: Service, access: Access, bound: Callable[[int, Callable[[], object]], None], ready: Callable[[int], None]
) -> None:
    """Both callbacks are given the port, and `bound` also the means to stop."""
    _keep_freed_memory()
    _allow_more_open_files()
    earlier_tasks, checks = asyncio.all_tasks(), health.aio.HealthServicer()
    server = grpc.aio.server(options=_OPTIONS, interceptors=[TokenCheck(access)] if access.token else [])
    server.add_generic_rpc_handlers(service.handlers())
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    for name in _HEALTH_NAMES:
        await checks.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
    port = bind(server, access)
    if access.metrics_port is not None:
        _start_metrics(service, access, access.metrics_port)
    data_port = _open_data_port(service, access)
    await server.start()

    async def announce() -> None:
        for name in _HEALTH_NAMES:
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        ready(port)

    work = asyncio.create_task(service.run(announce))
    bound(port, work.cancel)
    try:
        await work
    except asyncio.CancelledError:
        log.info("Stopping")
    except Exception as error:
        service.fail(explain(error))
        if service.has_had_callers:
            await asyncio.sleep(_LINGER_SECONDS)
        raise
    finally:
        if data_port:
            data_port.close()
        await checks.enter_graceful_shutdown()
        # A write to a dead link holds `stop` until a ping times out. The process is ending, and closes it anyway.
        stopping = asyncio.create_task(server.stop(grace=None))
        await asyncio.wait(asyncio.all_tasks() - earlier_tasks | {stopping}, timeout=_WIND_DOWN_SECONDS)


def _open_data_port(service: Service, access: Access) -> DataPort | None:
    """A front sends no rows, and leaves the port to its shards."""
    if access.data_port is None or not isinstance(service, StreamService):
        return None
    if access.tls_cert:
        # Python's ssl takes the GIL for each 16 KiB that it reads, so beside a training loop gRPC is much faster.
        log.warning("--data-port is not opened, because the direct carrier is not encrypted. With TLS, gRPC is used.")
        return None
    service.data_port = DataPort(access, access.data_port)
    log.info("The data port is %s.", access.address(service.data_port.port))
    return service.data_port


def _start_metrics(service: Service, access: Access, port: int) -> None:
    loop = asyncio.get_running_loop()
    registry = registry_of(lambda: asyncio.run_coroutine_threadsafe(service.status(), loop).result(10))
    port = open_metrics_port(access, port, registry)
    log.info("Metrics are at %s://%s/metrics", "https" if access.tls_cert else "http", access.address(port))


def _allow_more_open_files() -> None:
    """The usual soft limit of 1,024 is there for programs that call select(), which this one does not."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than sending them."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(AttributeError):  # Other C libraries have no mallopt.
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)
