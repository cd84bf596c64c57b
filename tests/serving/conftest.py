import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from activation_client import BufferClient
from tests.servers import Process
from tests.serving.numbered import Numbered, serve_numbered


@pytest.fixture
def spawn(tmp_path):
    """Runs `target(argument)` in a process of its own, and kills it after the test."""
    processes, counter = [], itertools.count()

    def spawn(target, argument, environment=None):
        processes.append(Process(tmp_path / f"spawned-{next(counter)}", argument, environment, target))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()


@pytest.fixture
def numbered(spawn):
    """Starts a server of `Numbered(**fields)`. It does not wait for it."""
    return lambda **fields: spawn(serve_numbered, Numbered(**fields))


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """One server of `Numbered()` for a whole module."""
    server = Process(tmp_path_factory.mktemp("endless") / "server", Numbered(max_passes=4), target=serve_numbered)
    yield server.ready()
    server.kill()


@pytest.fixture
def background():
    """`background(function, *arguments)` gives a future. Closing the test's clients ends what is left."""
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def connect():
    """Makes a client that is closed after the test."""
    clients = []

    def connect(address, **options):
        clients.append(BufferClient(address, **{"device": "cpu", "timeout": 90} | options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
