"""The trainer's own process: forks, exits, proxies and DataLoaders."""

import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from activation_client import ActivationError, BufferClient, RequestError
from tests.numbered import numbers
from tests.rpc.calls import status
from tests.servers import eventually
from tests.streams import batches

# A fresh interpreter, because gRPC reads its environment once, and the tests' own has fork support turned off.
FORKING_SCRIPT = """
import os, sys
from activation_client import ActivationError, BufferClient

def in_child():
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        os._exit(client.next_batch().sequence[0].item())
    except ActivationError as error:
        client.close()
        os._exit(7 if "forked" in str(error) else 8)

client = BufferClient(sys.argv[1], device="cpu", batch_size=600, shared_memory=False)
print(in_child())
for number in range(50):
    assert client.next_batch().sequence.tolist() == list(range(600 * number, 600 * (number + 1)))
    print(in_child())
if not os.fork():
    sys.exit(0)  # Through every destructor and exit handler.
print(os.wait()[1])
client.next()
"""


def test_a_script_with_a_proxy_set_forks_fifty_times_and_ends_without_closing(numbered):
    server = numbered(d_model=512, step_rows=200)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        dropped = ("grpc_enable_fork_support", "no_proxy", "no_grpc_proxy")
        environment = {name: value for name, value in os.environ.items() if name.lower() not in dropped}
        environment |= {"http_proxy": url, "https_proxy": url, "grpc_proxy": url}
        command = [sys.executable, "-u", "-c", FORKING_SCRIPT, server.address]
        output = subprocess.check_output(command, env=environment, text=True, timeout=150)

    assert output.split() == ["0", *["7"] * 50, "0"]
    assert server.stderr.count("has connected") == 2  # The first child, and the parent with no reconnection.


def test_a_script_imports_none_of_the_servers_dependencies_and_ends_unclosed_while_the_server_is_down(numbered):
    server = numbered()
    script = (
        "import os, sys, time; from activation_client import BufferClient; client = BufferClient(sys.argv[1]); "
        "client.next(); os.kill(int(sys.argv[2]), 9); time.sleep(0.5); print(*sys.modules)"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script, server.address, str(server.pid)], capture_output=True, text=True, timeout=150
    )

    imported = set(ended.stdout.split())
    assert ended.returncode == 0 and all(line.startswith("Waiting for") for line in ended.stderr.splitlines())
    assert "activation_client.client" in imported
    assert not imported & {
        "activation_server",
        "datasets",
        "pydantic",
        "safetensors",
        "transformers",
        "transformer_lens",
    }


def test_a_client_that_is_dropped_leaves_the_stream(numbered):
    server = numbered()
    BufferClient(server.address).next()

    eventually(lambda: "has left" in server.stderr)


def test_closing_from_another_thread_ends_a_wait(numbered, connect, background):
    address = numbered(min_trainers=2).address
    client = connect(address)
    waiting = background(client.next)
    eventually(lambda: status(address).trainers)
    client.close()

    with pytest.raises(ActivationError, match="closed"):
        waiting.result()


@pytest.mark.parametrize(
    "step", ["activation_client.client.BufferClient._activations", "activation_client.stream.prefetch.Prefetcher.pop"]
)
def test_a_batch_that_was_interrupted_is_offered_again(endless, connect, monkeypatch, step):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    client = connect(endless.address)
    found = batches(client, 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, interrupt)
        client.next()

    assert numbers(found + batches(client, 2)) == list(range(32))


@pytest.mark.parametrize("has_started", [False, True])
def test_ctrl_c_while_the_reader_starts_leaves_no_thread_behind(endless, connect, monkeypatch, has_started):
    start, readers = threading.Thread.start, []

    def interrupted_start(thread):
        if thread.name != "activation-client":
            return start(thread)
        readers.append(thread)
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    closed, resumed = (connect(endless.address) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted_start)
        for client in (closed, resumed):
            with pytest.raises(KeyboardInterrupt):
                client.next()
    closed.close()

    assert numbers(batches(resumed, 2)) == list(range(16))
    eventually(lambda: len(readers) == 2 and not any(reader.is_alive() for reader in readers), 30)


def test_copies_to_a_device_other_than_cuda_block(endless, connect):
    copies = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.to and torch.device("meta") in arguments[1:]:
                copies.append((options or {}).get("non_blocking", False))
            return function(*arguments, **options or {})

    with Watch():
        connect(endless.address, device="meta", normalize=False).next_batch()

    assert copies == [False] * 3  # The activations, the factors and the labels.


def test_dataloader_workers_that_would_repeat_rows_are_refused(endless, connect, monkeypatch):
    of_a_rank = connect(endless.address, rank=0, world_size=2)
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: SimpleNamespace(num_workers=2, id=1))

    for client in (of_a_rank, connect(endless.address), connect(endless.address, rank=0, world_size=2)):
        with pytest.raises(RequestError, match="workers would read the same rows"):
            client.next()
    assert numbers(batches(connect(endless.address, rank=1, world_size=2), 1)) == list(range(8, 16))


def test_ranks_that_would_repeat_rows_are_refused(endless, connect, monkeypatch):
    monkeypatch.setattr("activation_client.wrappers._process_group", lambda: (1, 2))

    for options in ({}, {"rank": 0, "world_size": 2}):
        with pytest.raises(RequestError, match=r"give it rank=1, world_size=2.*world_size=1"):
            connect(endless.address, **options).next()
    with pytest.raises(RequestError, match="give rank too"):
        connect(endless.address, world_size=2)
    assert numbers(batches(connect(endless.address, rank=1, world_size=2), 1)) == list(range(8, 16))
    assert numbers(batches(connect(endless.address, world_size=1), 1)) == list(range(8))
