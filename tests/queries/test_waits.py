"""Queries that are abandoned, that wait for each other, or that are too large for one message."""

import subprocess
import sys
import threading
import time

import pytest
import torch

from activation_client import ActivationError, BufferClient, StreamTimeoutError
from activation_server.__main__ import main
from activation_server.queries import sequence_runner
from activation_server.rpc import queries
from tests.servers import Process, eventually, write_config


def serve_slowly(arguments):
    """A query's forward passes take a while. An evaluation prints a line for each, and its turn is one sequence."""
    run = queries.Answerer._run

    def slowly(self, job, forward_pass):
        time.sleep(0.02)
        result = run(self, job, forward_pass)
        if job.query.method == "Evaluate":
            print("pass", flush=True)
        return result

    queries.Answerer._run, queries.PROMPT_ANSWER_BYTES = slowly, 500 * 4 * 32
    sequence_runner._SCORED_TOKENS_AT_ONCE = 1
    queries.HEARTBEAT_SECONDS = 0.1  # So that even a short evaluation hears why it waits.
    main(arguments)


@pytest.fixture(scope="module")
def server(tmp_path_factory, pair):
    folder = tmp_path_factory.mktemp("waits")
    (folder / "text.jsonl").write_text("".join(f'{{"text": "document {number}"}}\n' for number in range(600)))
    settings = {
        "data": [{"path": folder / "text.jsonl", "concatenate": False}],
        **{"models": pair[:1], "hook_point": "blocks.0.hook_resid_post"},
        **{"seq_len": 256, "batch_size": 8, "buffer_mult": 8, "norm_batches": 1, "model_batch_size": 64},
        **{"packing": False, "evaluation": True, "dtype": "float32", "device": "cpu", "state_dir": folder / "state"},
    }
    arguments = ["serve", str(write_config(folder / "config.toml", settings)), "--port", "0"]
    server = Process(folder / "server", arguments, target=serve_slowly)
    yield server.ready()
    server.kill()


def evaluate_many(client):
    return client.evaluate(lambda acts: acts, 600, split="train", batch_size=600)


def evaluate_at(address):
    evaluate_many(BufferClient(address, name="victim", device="cpu"))


def question_threads():
    return [thread for thread in threading.enumerate() if thread.name == "activation-question"]


@pytest.mark.parametrize("through_relay", [False, True])
def test_a_killed_trainers_evaluation_is_cancelled(server, spawn, launch, connect, through_relay):
    address = launch("relay", server.address, "--port", 0).ready().address if through_relay else server.address
    passes, ended = server.stdout.count("pass"), server.stderr.count("'victim' has gone")
    victim = spawn(evaluate_at, address)
    eventually(lambda: server.stdout.count("pass") > passes + 10)
    victim.kill()
    eventually(lambda: server.stderr.count("'victim' has gone") > ended)
    passes = server.stdout.count("pass")
    connect(address).evaluate(lambda acts: acts, 3, split="train")

    assert server.stdout.count("pass") - passes <= 3 * 4 + 1 and "Traceback" not in server.stderr


def test_evaluations_take_turns_say_so_and_end_with_their_client(server, connect, background, monkeypatch, caplog):
    monkeypatch.setattr("activation_client.core.reminder.FIRST_SECONDS", 0.0)
    monkeypatch.setattr("activation_client.core.reminder.EVERY_SECONDS", 0.0)
    large = connect(server.address, name="large")
    running = background(evaluate_many, large)
    eventually(lambda: "of 600 sequences are evaluated" in caplog.text)

    assert connect(server.address, name="small").evaluate(torch.zeros_like, 12, split="train", batch_size=12).positions
    assert (
        not running.done() and "of 12 sequences are evaluated, in turns with the evaluations of 'large'" in caplog.text
    )
    large.close()
    with pytest.raises(ActivationError, match="closed"):
        running.result(90)
    eventually(lambda: "'large' has gone" in server.stderr and not question_threads())


def test_a_script_that_leaves_its_queries_exits_while_the_server_is_down(server):
    script = """
import sys
from activation_client import BufferClient
from tests.proxy import Proxy

with Proxy(int(sys.argv[1])) as link:
    client = BufferClient(link.address, timeout=3600)
    for block in client.sequences(batch_size=20):
        break
    kept = client.sequences(batch_size=20)
    next(kept)
    try:
        client.evaluate(lambda acts: 1 / 0, 100, split="train", batch_size=20)
    except ZeroDivisionError as error:
        failure = error
"""
    ended = subprocess.run([sys.executable, "-c", script, str(server.port)], capture_output=True, timeout=150)

    assert ended.returncode == 0 and b"Traceback" not in ended.stderr


def test_a_timeout_says_that_the_server_was_silent_and_does_not_blame_tls(numbered, connect, tmp_path):
    client = connect(numbered(gate=tmp_path / "never", gate_at="tracing").ready().address, timeout=0.5)

    with pytest.raises(StreamTimeoutError, match=r"the server has not answered$"):
        client.sequence(0)


def test_prompts_are_divided_by_the_bytes_of_requests_and_of_answers(server, connect, monkeypatch):
    monkeypatch.setattr("activation_client.queries.prompts.MAX_REQUEST_BYTES", 700)
    client, prompts = connect(server.address), [chr(ord("a") + number) * 200 for number in range(5)]
    found = client.activations(prompts)

    assert [each.tokens[-1] for each in found] == list("abcde")
    torch.testing.assert_close(found[3].acts, client.activations(prompts[3]).acts)
