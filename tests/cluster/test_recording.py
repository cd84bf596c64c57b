"""The recorder reads real shards as a trainer does. Only Ray's part is left out."""

import functools
import os

import pytest

from activation_client import Recording, RequestError
from activation_server import startup
from activation_server.cluster.recorded import RecordedShards
from activation_server.config.loading import validate
from activation_server.recording.destination import Destination
from activation_server.recording.recorder import record
from activation_server.rpc.server import serve
from activation_server.rpc.service import StreamService
from activation_server.transport.access import Access
from tests.cluster.numbered import ListedSupervisor
from tests.cluster.support import expected_rows, merged, ragged, shares_of
from tests.recording.support import ROW_BYTES, read_plainly
from tests.rpc.calls import status
from tests.servers import eventually
from tests.streams import batches, rows_of


def serve_shard(arguments):
    """The factors are in `state_dir` already, so the shards agree."""
    settings, shard = arguments
    opened = functools.partial(startup.open_shard, validate(settings), shard=shard, is_recorded=True)
    serve(StreamService(lambda report: opened(report, agree=lambda estimate: estimate())[0]), Access(port=0))
    os._exit(0)


def recorder_of(settings, folder):
    destination, shards = (
        Destination(folder / "out"),
        RecordedShards(ListedSupervisor(folder / "addresses"), Access(port=0)),
    )
    return startup.open_recorder(
        validate(settings), print, destination, destination.claim(), 50 * ROW_BYTES, lambda *_: shards
    )


def serve_recorded(arguments):
    serve(StreamService(lambda report: recorder_of(*arguments).served()), Access(port=0))
    os._exit(0)


class Shards:
    def __init__(self, spawn, settings, folder):
        self._spawn, self._settings, self._path = spawn, settings, folder / "addresses"
        self.expected = expected_rows(settings)
        self.processes = [spawn(serve_shard, (settings, shard)) for shard in range(2)]
        self._publish()

    def restart(self, shard):
        self.processes[shard].kill()
        self.processes[shard] = self._spawn(serve_shard, (self._settings, shard))
        self._publish()

    def _publish(self):
        self._path.with_suffix(".new").write_text(" ".join(f":{process.ready().port}" for process in self.processes))
        self._path.with_suffix(".new").replace(self._path)


@pytest.fixture
def settings(settings, tmp_path):
    """Outliers leave gaps in the pages, and neither split is whole batches."""
    changes = {"shards": 2, "epochs": 2, "validation_rows": 43, "outlier_ratio": 1.3, "window_bytes": 16 * ROW_BYTES}
    return settings | ragged(tmp_path) | changes | {"batch_size": 7}


@pytest.fixture
def shards(spawn, settings, tmp_path):
    return Shards(spawn, settings, tmp_path)


def test_a_recording_that_is_continued_holds_every_row_and_label_of_both_splits(shards, settings, tmp_path):
    for max_rows in (103, None):
        recorder = recorder_of(settings, tmp_path)
        record(recorder.stream, recorder.writer, max_rows)
        recorder.destination.close()
    own = shares_of(settings)
    held_out = [label for rows in own[0].validation() for label in rows.labels]

    assert len(shards.expected) % 7 and len(held_out) % 7
    assert rows_of(Recording(tmp_path / "out").files()) == shards.expected
    for split, labels in (("train", merged(own)[0]), ("validation", held_out)):
        for name in ("page", "offset", "sequence", "position", "token_id"):
            assert read_plainly(tmp_path / "out", split)[name].tolist() == [label[name] for label in labels]
    assert recorder.stream.dropped()["outlier rows"]


def test_trainers_that_need_only_the_disk_go_on_while_a_shard_is_down(
    shards, spawn, settings, connect, background, tmp_path
):
    address = spawn(serve_recorded, (settings, tmp_path)).address
    leader = connect(address)
    found = batches(leader, 30)
    shards.processes[1].kill()
    rest = background(batches, leader)
    eventually(lambda: any(line.waiting for line in status(address).trainers))

    assert rows_of(batches(connect(address), 30)) == shards.expected[:210] and not rest.done()
    shards.restart(1)
    assert rows_of(found + rest.result(90)) == shards.expected[: len(shards.expected) // 7 * 7]
    assert len(leader.activations("abc").acts) == 4 and leader.sequence(1).token_ids
    with pytest.raises(RequestError, match="There is no sequence 10001"):
        leader.sequence(10_001)
