"""What the status says of the stream and of how far each trainer has come, for each kind of server."""

import json
import re
import threading

import pytest

from tests.recording.support import run_record
from tests.rpc.calls import status, trainer
from tests.servers import eventually
from tests.streams import batches

PREFETCHED = 8


def departed(address):
    return {line.name: line for line in status(address).departed}


def test_a_live_server_its_relay_and_a_replay_show_the_stream_its_size_and_what_trainers_do(
    serve, launch, connect, background, settings, pair, token_file, tmp_path
):
    live = serve(epochs=2, evaluation=True)
    relay = launch("relay", live.address, "--port", 0)
    replay = launch("serve", "--replay", run_record(settings, tmp_path / "out"), "--port", 0, "--epochs", 2)
    for address in (relay.address, live.address, replay.address):
        name = f"at {address}"
        batches(connect(address, name=name), 72)
        eventually(lambda: trainer(address, name).rows == (72 + PREFETCHED) * 8)  # noqa: B023
        found, line = status(address), trainer(address, name)

        assert (list(found.models), list(found.hooks)) == (pair, ["blocks.2.hook_resid_pre"])
        assert [(source.name, source.share) for source in found.sources] == [(str(token_file), 1)]
        assert (found.epochs, found.epoch_rows, found.epoch_is_exact) == (2, 64 * 8, True)
        assert line.share_done == 640 / 1024
        assert line.seconds_left == pytest.approx((1024 - 640) / line.rows_per_second)

    client, seen = connect(relay.address, name="probe"), threading.Event()

    def evaluate_until_seen():
        while not seen.is_set():
            client.evaluate(lambda acts: acts, 48, split="train", batch_size=16)

    evaluating = background(evaluate_until_seen)
    for address in (live.address, relay.address):
        [found] = eventually(lambda: [each for each in status(address).evaluations if each.done >= 16])  # noqa: B023
        assert (found.name, found.sequences) == ("probe", 48)
    seen.set()
    evaluating.result()
    eventually(lambda: not status(live.address).evaluations and not status(relay.address).evaluations)


def test_with_outlier_ratio_the_epochs_size_is_an_estimate_until_its_end_has_been_served(serve, connect):
    address = serve(outlier_ratio=1.1, epochs="forever").ready().address
    before = status(address)
    seen = [(int(batch.sequence), int(batch.position)) for batch in batches(connect(address, batch_size=1), 520)]
    after = status(address)

    assert (before.epoch_rows, before.epoch_is_exact) == (64 * 8, False)
    assert (after.epoch_rows, after.epoch_is_exact) == (len(set(seen)), True) and after.epoch_rows < 64 * 8
    assert after.outliers and sum(each.rows for each in after.outliers) <= after.dropped["outlier rows"]


def test_the_shares_of_sources_and_roles_count_each_row_once_and_the_estimate_gives_way_to_the_true_size(
    numbered, connect, launch, background
):
    address = numbered(n_rows=2100, estimated_rows=3000, min_trainers=2, max_passes=1).ready().address
    before = launch("status", address)
    assert before.wait() == 0 and re.search(r"epoch +about 3,000 rows, served once", before.stdout)
    for reading in [background(batches, connect(address, batch_size=100)) for _ in range(2)]:
        reading.result()
    found, after = status(address), launch("status", address)

    # Row r is of source r % 3, and has role r % 7.
    assert [(each.name, each.rows) for each in found.sources] == [(f"source {number}", 700) for number in range(3)]
    assert [each.share for each in found.roles] == pytest.approx([1 / 7] * 7)
    assert after.wait() == 0 and re.search(r"epoch +2,100 rows, served once", after.stdout)
    assert re.search(r"data +source 0 33%, source 1 33%, source 2 33%\nroles +text 14%, template 14%", after.stdout)


def test_the_share_done_goes_by_max_rows_over_all_ranks_and_across_a_loaded_state(endless, connect):
    first = connect(endless.address, batch_size=100)
    batches(first, 3)
    rank = connect(endless.address, name="rank", batch_size=10, rank=1, world_size=2, max_rows=1019)
    rank.load_state_dict(first.state_dict())
    batches(rank, 2)
    line = eventually(lambda: (line := trainer(endless.address, "rank")).rows == 300 + (2 + PREFETCHED) * 20 and line)

    assert (line.max_rows, line.share_done) == (1000, 0.5)
    assert line.seconds_left == pytest.approx(500 / (2 * line.rows_per_second))


def test_with_no_end_in_sight_no_share_or_time_is_made_up(endless, connect, launch):
    connect(endless.address, name="open-ended").next()
    command = launch("status", endless.address, "--json")
    assert command.wait() == 0
    report = json.loads(command.stdout)
    [line] = [line for line in report["trainers"] if line["name"] == "open-ended"]

    assert (report["epoch_rows"], line["share_done"], line["seconds_left"]) == (None, None, None)


def test_trainers_that_finish_or_leave_are_listed_until_they_come_back(numbered, connect):
    address = numbered(n_rows=1000).address
    batches(connect(address, name="to the end", batch_size=300))
    batches(connect(address, name="to max_rows", max_rows=45))
    with connect(address, name="pre-empted") as client:
        client.next()
    gone = eventually(lambda: len(gone := departed(address)) == 3 and gone)

    assert {name: line.finished for name, line in gone.items()} == {
        "pre-empted": False,
        "to max_rows": True,
        "to the end": True,
    }
    assert gone["to max_rows"].rows == 40 and gone["to the end"].seconds_gone > gone["pre-empted"].seconds_gone
    connect(address, name="pre-empted").next()
    assert set(departed(address)) == {"to max_rows", "to the end"}
