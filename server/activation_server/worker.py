"""A thread for slow jobs, such as loading and running the models."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Runs jobs in order. Unlike an executor's, its thread is a daemon: a long job must not keep the server up."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(function, *arguments))

    def submit(self, function: Callable[..., T], *arguments: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(_as_failure(error))

        self._jobs.put(job)
        return future

    def close(self) -> None:
        """The thread ends after the jobs that it has been given."""
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # Or an idle thread would keep its last arguments and result alive.


def _as_failure(error: BaseException) -> Exception:
    """Wraps what asyncio would take for an order to stop, and what `except Exception` misses, such as a Rust panic."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | concurrent.futures.CancelledError):
        return error
    failure = RuntimeError(f"A job on the worker's thread raised {error!r}.")
    failure.__cause__ = error
    return failure
