"""Whatever a job raises, its waiter hears of it and the thread goes on."""

import asyncio
import concurrent.futures

import pytest

from activation_client import ServerError
from activation_server.tokens.mixing import Mixer
from activation_server.worker import Worker
from tests.numbered import Numbered, serve_numbered
from tests.servers import write_config
from tests.streams import batches


class Panic(BaseException):
    """As pyo3's PanicException, it is not an Exception."""


def throw(error):
    raise error


@pytest.mark.parametrize(
    "kind",
    [Panic, KeyboardInterrupt, SystemExit, StopIteration, asyncio.CancelledError, concurrent.futures.CancelledError],
)
def test_what_is_no_ordinary_error_comes_back_as_one(kind):
    worker, error = Worker("test"), kind()
    with pytest.raises(RuntimeError, match=kind.__name__) as raised:
        worker.submit(throw, error).result(60)

    assert raised.value.__cause__ is error and worker.submit(abs, -1).result(60) == 1


class Panicking(Numbered):
    def trace(self, sequence):
        raise Panic("in a lookup")

    def read(self, start):
        for step in super().read(start):
            if self._is_shut("panicking"):
                yield step
            else:
                raise Panic("in the harvest")


def test_a_panic_in_a_lookup_fails_that_call_and_one_in_the_harvest_ends_the_server(spawn, connect, tmp_path):
    server = spawn(serve_numbered, Panicking(gate=tmp_path / "gate", gate_at="panicking"))
    client = connect(server.address)
    for _ in range(2):
        with pytest.raises(ServerError, match="in a lookup"):
            client.sequence(0)
    client.next()
    (tmp_path / "gate").touch()

    with pytest.raises(ServerError, match=r"has stopped: .*in the harvest"):
        batches(client, 1000)
    assert server.wait() == 1


def serve_with_a_tokenizer_that_panics(config):
    from activation_server.__main__ import main

    Mixer.next = lambda self: throw(Panic("in the tokenizer"))
    main(["serve", str(config), "--port", "0"])


def test_a_panic_while_reading_the_data_ends_the_server(spawn, settings, tmp_path):
    (tmp_path / "text.txt").write_text("some text\n" * 100)
    config = write_config(tmp_path / "config.toml", settings | {"data": [tmp_path / "text.txt"]})
    server = spawn(serve_with_a_tokenizer_that_panics, config)

    assert server.wait() == 70 and "reading the data failed: Panic('in the tokenizer')" in server.stderr
