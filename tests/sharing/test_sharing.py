"""Several trainers on one server, and the options that shape what each gets."""

import json
import signal
import time

import pytest
import torch

from activation_client import BufferClient, EndOfStream, RequestError
from tests.numbered import numbers, values
from tests.proxy import Proxy
from tests.rpc.calls import status, trainer
from tests.servers import eventually
from tests.sharing.trainers import print_rows, printed_rows, train_as_rank
from tests.streams import batches


def test_64_trainers_with_different_batch_sizes_see_the_whole_stream_for_one_harvest(numbered, connect, background):
    address = numbered(n_rows=1000, step_rows=100, min_trainers=64, max_passes=1).address
    sizes = range(100, 164)
    reading = [background(batches, connect(address, batch_size=size)) for size in sizes]

    assert [numbers(future.result()) for future in reading] == [list(range(1000 // size * size)) for size in sizes]
    assert status(address).harvested_rows == 1000


@pytest.mark.parametrize("shared_memory", [True, False])
def test_sites_are_picked_and_ordered(numbered, connect, shared_memory):
    address = numbered(n_sites=3, factor=4.0).address
    options = {"shared_memory": shared_memory, "batch_size": 30}
    picked, single = connect(address, sites=[2, 0], **options), connect(address, sites=1, normalize=False, **options)

    assert torch.equal(picked.next(), values(range(30), [2, 0]).float())
    assert [site.model for site in picked.info.sites] == ["model 2", "model 0"]
    assert torch.equal(single.next(), values(range(30), [1])[:, 0].float() / 4)


def test_only_the_requested_sites_and_rows_cross_the_wire(numbered, connect):
    with Proxy(numbered(n_sites=4, d_model=2048).ready().port) as proxy:
        options = {"batch_size": 16, "sites": [3], "rank": 1, "world_size": 2, "max_rows": 5 * 32}
        found = list(connect(proxy.address, shared_memory=False, **options))

    own = [row for row in range(160) if row % 32 >= 16]
    assert torch.equal(torch.cat(found), values(own, [3], 2048).float())
    assert 80 * 4096 < proxy.bytes_down < 1.05 * 80 * 4096


def test_max_rows_counts_whole_batches_across_a_loaded_state(endless, connect):
    first, second = (connect(endless.address, max_rows=45) for _ in range(2))
    found = batches(first, 2)
    second.load_state_dict(first.state_dict())

    assert numbers(found + batches(second)) == list(range(40))
    assert batches(connect(endless.address, max_rows=7)) == []


def test_the_last_partial_batch_is_left_out_and_counted(numbered, connect):
    address = numbered(n_rows=45).address
    client = connect(address)

    assert numbers(batches(client)) == list(range(40))
    with pytest.raises(EndOfStream, match="last 5 rows"):
        client.next()
    assert eventually(lambda: status(address).dropped["rows in last partial batches"]) == 5
    with pytest.raises(RequestError, match="45 rows, which is less than one batch of 46"):
        connect(address, batch_size=46).next()


def test_a_late_trainer_gets_the_first_row_and_a_live_one_counts_what_it_missed(numbered, connect, caplog):
    address = numbered(window_rows=400).address
    batches(connect(address, batch_size=100), 10)
    # It has prefetched 8 batches, and the pass is half a window ahead of that.
    eventually(lambda: status(address).passes[0].end_row == 1800 + 200)

    live, resumed, late = connect(address, start="live", name="live"), connect(address, start="live"), connect(address)
    assert numbers(batches(live, 2)) == list(range(1600, 1616))
    resumed.load_state_dict(json.loads(json.dumps(live.state_dict())))

    assert "missed the stream's first 1,600 rows" in caplog.text and trainer(address, "live").skipped_rows == 1600
    assert numbers(batches(resumed, 1)) == list(range(1616, 1624)) and live.skipped_rows == resumed.skipped_rows == 1600
    assert numbers(batches(late, 2)) == list(range(16)) and late.skipped_rows == 0


def test_a_trainer_that_skips_holds_nobody_back_and_counts_every_row_it_missed(numbered, connect):
    address = numbered().address
    skipper, rows = connect(address, on_gap="skip"), []
    rows += numbers(batches(skipper, 1))
    assert numbers(batches(connect(address, batch_size=100), 30)) == list(range(3000))
    rows += numbers(batches(skipper, 20))

    assert rows == sorted(set(rows)) and rows[-1] > 3000 - 2 * 400
    assert skipper.skipped_rows == rows[-1] + 1 - len(rows)


def test_a_slow_trainer_loses_nothing_and_the_one_it_holds_does_not_time_out(numbered, connect, background):
    address = numbered(n_rows=1000, min_trainers=2, max_passes=1).ready().address
    slow, fast = connect(address, name="slow"), connect(address, name="fast", timeout=2)
    reading = background(batches, fast)
    found = batches(slow, 1)
    eventually(lambda: trainer(address, "fast").bottleneck == "other trainers")
    time.sleep(2.5)

    assert not reading.done()
    assert numbers(found + batches(slow)) == numbers(reading.result()) == list(range(1000))
    assert status(address).harvested_rows == 1000


def test_a_stopped_trainer_is_left_behind_and_continues_exactly(numbered, connect, spawn):
    server = numbered(stall_timeout=0.5, min_trainers=2, max_passes=1)
    stopped = spawn(print_rows, (server.address, {"name": "stopped"}))
    other = connect(server.address, batch_size=100)
    found = batches(other, 1)
    eventually(lambda: printed_rows(stopped))
    stopped.signal(signal.SIGSTOP)
    stopped_at = len(printed_rows(stopped))
    found += batches(other, stopped_at // 100 + 30)

    assert numbers(found) == list(range(100 * len(found)))
    assert trainer(server.address, "stopped").detached and "'stopped' has stopped reading" in server.stderr
    other.close()
    stopped.signal(signal.SIGCONT)
    eventually(lambda: len(printed_rows(stopped)) > stopped_at + 800)
    rows = printed_rows(stopped)
    assert rows == list(range(len(rows)))


def test_two_ranks_get_three_disjoint_batches_each_of_seven_however_late_one_comes(numbered, connect):
    address = numbered(n_rows=7 * 8, window_rows=10, step_rows=5, stall_timeout=0.2).address
    batches(connect(address, batch_size=1), 20)
    early, late = (numbers(batches(connect(address, rank=rank, world_size=2))) for rank in (0, 1))

    assert early == [*range(0, 8), *range(16, 24), *range(32, 40)]
    assert late == [*range(8, 16), *range(24, 32), *range(40, 48)]


def test_a_job_of_two_ranks_reads_the_stream_in_order_and_its_state_loads_under_three(
    endless, connect, spawn, tmp_path
):
    for process in [spawn(train_as_rank, (endless.address, tmp_path, rank, 2)) for rank in (0, 1)]:
        assert process.wait() == 0, process.stderr
    states = [json.loads((tmp_path / f"state-{rank}.json").read_text()) for rank in (0, 1)]
    ranks = [connect(endless.address, rank=rank, world_size=3, batch_size=5) for rank in range(3)]
    for client in ranks:
        client.load_state_dict(states[0])

    assert torch.equal(torch.load(tmp_path / "rows-1.pt"), values(range(112)).float()) and states[0] == states[1]
    assert numbers([client.next_batch() for _ in range(2) for client in ranks]) == list(range(112, 142))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 8.0}, "batch_size"),
        ({"batch_size": torch.tensor(8.5)}, "batch_size"),
        ({"max_rows": torch.tensor([1, 2])}, "max_rows"),
        ({"sites": []}, "sites is empty"),
        ({"sites": [-1]}, "sites"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"world_size": 2, "on_gap": "skip"}, "aligned"),
        ({"world_size": 2, "start": "live"}, "aligned"),
        ({"start": "end"}, "start must be"),
        ({"timeout": 0}, "timeout"),
        ({"dtype": torch.int8}, "dtype"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"token": "two\nlines"}, "printable ASCII"),
        ({"tls": __file__}, "no PEM certificate"),
        ({"sites": 2}, "sites are 0 to 1"),
        ({"split": "validation"}, "no validation split"),
    ],
)
def test_a_wrong_option_is_named(endless, options, message):
    with pytest.raises(RequestError, match=message):
        BufferClient(endless.address, **options).next()
