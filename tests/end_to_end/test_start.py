"""`activation_server.start`. Each server is a new interpreter, so there are few. `make recipes` adds a notebook."""

import pickle
import socket
from pathlib import Path

import psutil
import pytest

import activation_server
from activation_client import RequestError
from tests.servers import write_config


def servers():
    return [child for child in psutil.Process().children() if "child_process" in " ".join(child.cmdline())]


def test_keys_override_the_file_progress_is_shown_and_the_block_ends_it(settings, connect, tmp_path, capsys):
    config = write_config(tmp_path / "config.toml", settings)

    with activation_server.start(config, batch_size=4, data=(Path(settings["data"][0]),)) as server:
        assert connect(server.address).next().shape[:2] == (4, 2)
        assert type(pickle.loads(pickle.dumps(server.address))) is str
        assert len(servers()) == 1

    assert "Estimating norms" in capsys.readouterr().err
    assert servers() == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(server.address.split(":"))


def test_a_fault_that_only_the_server_can_find_is_raised_in_the_caller(settings):
    with pytest.raises(RequestError, match=r"blocks\.99"):
        activation_server.start(**settings | {"hook_point": "blocks.99.hook_resid_pre"})

    assert servers() == []


@pytest.mark.parametrize(
    ("arguments", "keys", "message"),
    [
        (["missing.toml"], {}, "'missing.toml' cannot be read"),
        ([], {"seq_length": 5}, r"did you mean seq_len\?"),
        ([], {"models": ["gpt2"], "hook_point": "blocks.0.hook_resid_pre"}, "data is missing"),
        ([{"seq_len": 5}], {}, r"start\(\*\*keys\)"),
    ],
)
def test_a_bad_config_is_refused_before_any_process_starts(arguments, keys, message):
    with pytest.raises(RequestError, match=message):
        activation_server.start(*arguments, **keys)
