import os

# Before torch and gRPC are imported. Tiny models gain nothing from threads, and tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.pop("ACTIVATION_TOKEN", None)

import itertools
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import numpy as np
import pytest

from activation_client import BufferClient
from tests import tiny
from tests.numbered import Numbered, serve_numbered
from tests.servers import Process, write_config

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The folders of two tiny Llamas with different weights."""
    return [tiny.save_model(tmp_path_factory.mktemp("model"), tiny.random_model(seed=seed)) for seed in (0, 1)]


@pytest.fixture(scope="session")
def token_file(tmp_path_factory):
    """64 different sequences, each BOS and 8 tokens."""
    tokens = np.random.default_rng(0).integers(3, tiny.VOCAB_SIZE, (64, 9))
    tokens[:, 0] = tiny.BOS
    path = tmp_path_factory.mktemp("data") / "tokens.npy"
    np.save(path, tokens)
    return path


def small_settings(pair, token_file, folder):
    return {
        "models": pair,
        "hook_point": "blocks.2.hook_resid_pre",
        "data": [str(token_file)],
        "seq_len": 9,
        "batch_size": 8,
        "buffer_mult": 8,
        "model_batch_size": 4,
        "dtype": "float32",
        "device": "cpu",
        "state_dir": str(folder / "state"),
    }


@pytest.fixture
def settings(pair, token_file, tmp_path):
    """A config of 512 rows an epoch, with a buffer of 64 and batches of 8."""
    return small_settings(pair, token_file, tmp_path)


@pytest.fixture(scope="session")
def plain(pair, token_file, tmp_path_factory):
    """The address of one server of `settings`, for all the tests that only read from it and then close."""
    folder = tmp_path_factory.mktemp("plain")
    config = write_config(folder / "config.toml", small_settings(pair, token_file, folder))
    server = Process(folder / "server", ["serve", config, "--port", 0])
    yield server.ready().address
    server.kill()


@pytest.fixture
def launch(tmp_path):
    """Starts a `Process`, and kills it after the test."""
    processes, numbers = [], itertools.count()

    def launch(*arguments, **options):
        processes.append(Process(tmp_path / f"process-{next(numbers)}", arguments, **options))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()


@pytest.fixture
def serve(launch, settings, tmp_path):
    """Starts a server with `settings`, changed by the keywords. It does not wait for it."""
    numbers = itertools.count()

    def serve(*flags, port=0, environment=None, **changes):
        config = write_config(tmp_path / f"config-{next(numbers)}.toml", settings | changes)
        return launch("serve", config, "--port", port, *flags, environment=environment)

    return serve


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
