"""The memory plan, the limits that it counts, and the passes that come on top of it."""

from types import SimpleNamespace

import pytest
import torch

from activation_server import host_memory
from activation_server.buffer.slots import BufferPool
from activation_server.config.loading import validate
from activation_server.errors import InputError
from activation_server.sharing.harvest_loop import pass_limit
from activation_server.startup import open_live, open_shard
from tests.streams import stream_of

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch):
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"": ("memory.max", 64 * MIB)}),
        ("0::/slurm/job/step", {"slurm/job": ("memory.max", 64 * MIB), "slurm/job/step": ("memory.max", "max")}),
        ("0::/\n4:memory:/slurm/job", {"memory/slurm/job": ("memory.limit_in_bytes", 64 * MIB)}),
        ("4:cpu,memory:/docker/abc", {"memory": ("memory.limit_in_bytes", 64 * MIB)}),
    ],
    ids=["v2 container", "v2 job", "v1 job", "v1 container"],
)
def test_a_cgroups_limit_counts(tmp_path, groups, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(groups + "\n")
    for folder, (name, limit) in files.items():
        (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True, exist_ok=True)
        (group / name).write_text(f"{limit}\n")
        (group / "memory.stat").write_text(f"anon {MIB}\nfile {9 * MIB}\ntotal_rss {MIB}\ntotal_cache {9 * MIB}\n")

    assert (host_memory.usable_bytes(tmp_path), host_memory.free_bytes(tmp_path)) == (64 * MIB, 63 * MIB)


def limit_to(monkeypatch, more_mebibytes):
    """A Slurm job with that much room beside what this process has."""
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(host_memory.own_bytes() // MIB + more_mebibytes))


@pytest.mark.parametrize("job", [{"MEM_PER_NODE": "60"}, {"MEM_PER_CPU": "20", "CPUS_ON_NODE": "3"}])
def test_a_slurm_job_that_is_too_small_for_the_process_itself_is_refused(settings, monkeypatch, job):
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    with pytest.raises(InputError, match=r"the process itself .* only 60(\.0)? MiB is free\. No smaller buffer"):
        stream_of(settings)


def test_windows_must_fit_beside_the_process_and_are_refused_before_the_weights_are_read(settings, monkeypatch):
    stream_of(settings)  # For its imports.
    limit_to(monkeypatch, 400)
    activities = []

    with pytest.raises(InputError, match="Lower window_bytes"):
        open_live(validate(settings | {"window_bytes": "200MiB"}), activities.append)
    served = open_live(validate(settings | {"window_bytes": "100MiB"}), lambda activity: None)

    assert activities == ["checking the models"]
    assert served.pass_limit.most == 2 and 0 < served.memory.spare < 200 * MIB


def test_shards_on_one_host_must_fit_together(settings, monkeypatch):
    def memory_of_a_shard(on_one_host):
        config = validate(settings | {"shards": 2, "window_bytes": "1GiB", "max_passes": 1})
        return open_shard(config, print, 0, lambda estimate: estimate(), False, on_one_host)[0].memory

    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 50, available=1 << 50))
    one = memory_of_a_shard(on_one_host=True).total({})

    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(3 * one // 2 // MIB))
    assert memory_of_a_shard(on_one_host=False).spare > 0
    with pytest.raises(InputError, match=r"each of the 2 shards' equal shares of the host .* Lower window_bytes"):
        memory_of_a_shard(on_one_host=True)

    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(3 * one // MIB))
    memory = memory_of_a_shard(on_one_host=True)
    assert 0 < 2 * (memory.total({}) + memory.spare) <= 3 * one


def test_what_outgrows_its_part_of_the_plan_shares_the_spare_memory():
    budget = host_memory.Budget({"weights": 100, "queries": 10}, spare=20)

    assert [budget.room(name, {}) for name in ("queries", "rings")] == [30, 20]
    assert [budget.room(name, {"queries": 4, "rings": 20}) for name in ("queries", "rings")] == [6, 0]
    assert [budget.room(name, {"queries": 15, "rings": 5}) for name in ("queries", "rings")] == [10, 10]
    assert [budget.total(in_use) for in_use in ({"queries": 4}, {"queries": 15, "rings": 5})] == [110, 120]


@pytest.mark.parametrize("key", ["model_batch_size", "buffer_mult", "validation_rows"])
def test_the_refusal_names_the_key_that_is_too_large(settings, key):
    with pytest.raises(InputError, match=f"Lower {key}"):
        stream_of(settings, **{key: 10**11})


def test_further_passes_take_half_of_the_memory_that_is_left_and_only_while_it_is_there(settings, monkeypatch):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 100)
    limit, given = (pass_limit(validate(settings | keys), 10, 16, spare_bytes=80) for keys in ({}, {"max_passes": 3}))
    assert (limit.now(2), given.now(2)) == (6, 3)

    monkeypatch.setattr(host_memory, "free_bytes", lambda: 5)
    assert (limit.now(0), limit.now(4), given.now(0)) == (2, 4, 3)


def test_buffers_past_the_planned_ones_are_on_the_host():
    pool = BufferPool(1, n_slots=4, width=2, device=torch.device("meta"))
    for _ in range(2):
        with pool.lend() as planned, pool.lend() as further:
            assert (planned.device.type, further.device.type) == ("meta", "cpu")
