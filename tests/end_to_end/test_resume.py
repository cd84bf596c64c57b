"""Restarts of servers that run real models. The reference is always one unbroken run."""

import json
import shutil

import numpy as np
import pytest
import torch

from activation_client import EndOfStream, StateMismatchError
from tests import tiny
from tests.rpc.calls import status
from tests.servers import eventually
from tests.streams import batches, rows_of


@pytest.mark.parametrize("keeps_state_dir", [True, False])
def test_a_trainer_reads_the_unbroken_stream_through_two_kills(serve, connect, settings, tmp_path, keeps_state_dir):
    (tmp_path / "text.jsonl").write_text("".join(f'{{"text": "number {n} squared is {n * n}"}}\n' for n in range(20)))
    changes = {"data": [str(tmp_path / "text.jsonl")], "epochs": 2}
    server = serve(**changes)
    port, unbroken, client = server.port, connect(server.address), connect(server.address)
    expected, found = batches(unbroken), []
    for _ in range(2):
        found += batches(client, 3)
        server.kill()
        if not keeps_state_dir:
            shutil.rmtree(settings["state_dir"])
        server = serve(port=port, **changes)
        eventually(lambda server=server: status(server.ready().address).trainers)
    found += batches(client)

    assert len(expected) > 60 and rows_of(found) == rows_of(expected)
    assert torch.equal(client.normalisation_factor, unbroken.normalisation_factor)


def test_a_state_saved_after_any_batch_continues_in_a_new_client(serve, connect):
    address = serve(epochs=2, batch_size=64, buffer_mult=1, max_passes=1, window_bytes=2048).address
    client, states, found = connect(address, batch_size=88), [], []
    for _ in range(1024 // 88):
        found.append(client.next_batch())
        states.append(json.dumps(client.state_dict()))
    client.close()

    for number, state in enumerate(states[:-1]):
        with connect(address, batch_size=88) as resumed:
            resumed.load_state_dict(json.loads(state))
            assert rows_of([resumed.next_batch()]) == rows_of([found[number + 1]])


def test_a_state_from_the_very_end_ends_and_more_epochs_continue_it(serve, connect):
    longer = serve(epochs=2, model_batch_size=1)
    client = connect(serve().address)
    first_epoch = rows_of(batches(client))
    ended, extended = connect(serve().address), connect(longer.address)
    ended.load_state_dict(client.state_dict())
    extended.load_state_dict(client.state_dict())

    with pytest.raises(EndOfStream):
        ended.next()
    assert sorted(row[:2] for row in rows_of(batches(extended))) == sorted(row[:2] for row in first_epoch)


def test_a_server_with_another_config_refuses_a_state_and_a_running_trainer(serve, connect):
    server = serve()
    port, running = server.port, connect(server.address)
    running.next()
    state = running.state_dict()
    server.kill()
    loaded = connect(serve(port=port, seed=50, hook_point="blocks.1.hook_resid_pre").address)
    loaded.load_state_dict(state)

    for client in (loaded, running):
        with pytest.raises(StateMismatchError, match=r"hook_point was .*blocks\.2.* now .*blocks\.1.*seed was 49.*50"):
            batches(client)
    with pytest.raises(StateMismatchError, match="seed"):
        _ = loaded.info
    assert loaded.state_dict() == state


def test_a_restart_far_into_the_stream_harvests_two_buffers_once_for_all(serve, connect, background, tmp_path):
    tokens = np.random.default_rng(0).integers(3, tiny.VOCAB_SIZE, (2000, 9))
    tokens[:, 0] = tiny.BOS
    np.save(tmp_path / "long.npy", tokens)
    buffer, step = 512, 8 * 8
    changes = {"data": [str(tmp_path / "long.npy")], "buffer_mult": 64, "model_batch_size": 8, "min_trainers": 3}
    server = serve(**changes)
    port, clients = server.port, [connect(server.address) for _ in range(3)]
    counts = [1000, 1010, 1020]
    for future in [background(batches, *pair) for pair in zip(clients, counts, strict=True)]:
        future.result()
    server.kill()
    reading = [background(batches, client, 1040 - count) for client, count in zip(clients, counts, strict=True)]
    address = serve(port=port, **changes).address
    last = [rows_of(future.result()[-20:]) for future in reading]
    after = status(address)

    assert last[0] == last[1] == last[2]
    (shared,) = [each for each in after.passes if each.trainers]
    new_rows = shared.end_row - 8 * min(counts)
    # A pass that was begun for a first trainer, before these came back, has filled one buffer and half a window.
    unused = sum(each.end_row + buffer + step for each in after.passes if not each.trainers)
    assert shared.trainers == 3 and after.harvested_rows - new_rows - unused <= 2 * buffer + 2 * step
