"""The path that users run. These need a GPU, and neither `datasets` nor TransformerLens."""

import logging

import numpy as np
import pytest
import torch

from activation_client import BufferClient
from activation_server.errors import InputError
from activation_server.stream.rows import BEGINNING, Position
from tests import tiny
from tests.models.harvesting import harvester_for, random_ids
from tests.streams import batches, hidden_states, read_rows, rows_of, stream_of

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.timeout(400)]

HOOK = "blocks.3.hook_resid_pre"


@pytest.fixture(autouse=True)
def no_fallback_to_eager(caplog):
    torch.compiler.reset()
    yield
    assert not [
        record.message
        for record in caplog.get_records("call")
        if record.levelno >= logging.WARNING and record.name.startswith("activation_server")
    ]


@pytest.fixture
def on_gpu(settings):
    return settings | {"device": "cuda", "dtype": "bfloat16", "compile": False, "epochs": 2}


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("architecture", tiny.COMMON)
def test_compiled_blocks_give_the_whole_eager_models_values(architecture, tmp_path):
    model, sequences = tiny.random_model(architecture), random_ids(160, 33)
    hooks = [HOOK] + ([] if architecture == "gpt_neox" else ["blocks.1.hook_resid_mid"])

    acts = harvester_for([tiny.save_model(tmp_path, model)], hooks, device="cuda").run(sequences)

    for row, expected in zip(acts, hidden_states(model, sequences, 3), strict=True):
        assert relative_error(row[: len(expected), 0], expected) < 1e-3


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("architecture", [*tiny.COMMON, "phi", "gpt_oss", "falcon"])
def test_packed_sequences_have_their_own_values_and_compile_once(architecture, compile, tmp_path):
    model = tiny.random_model(architecture)
    harvester = harvester_for([tiny.save_model(tmp_path, model)], HOOK, device="cuda", compile=compile)
    harvester.run_packed([random_ids(5, 6)])
    groups = [random_ids(20, 1, 135), random_ids(160), random_ids(7, 30)]

    with torch.compiler.set_stance("fail_on_recompile"):
        acts = harvester.run_packed(groups)

    for row, group in zip(acts, groups, strict=True):
        expected = torch.cat(hidden_states(model, group, 3))
        assert relative_error(row[: len(expected), 0], expected) < 1e-3


def test_a_sequence_that_is_not_finite_spoils_no_other_in_its_group(tmp_path):
    model, group = tiny.random_model(), [np.array([5, 6, 7]), np.array([8, 9, 10]), np.array([11, 12])]
    model.model.embed_tokens.weight.data[9] = torch.nan

    acts = harvester_for([tiny.save_model(tmp_path, model)], HOOK, device="cuda").run_packed([group])

    assert acts[0, :8, 0].isfinite().all(-1).tolist() == [True] * 4 + [False] * 2 + [True] * 2


def test_small_tiles_give_the_same_values_for_wide_heads(tmp_path, monkeypatch):
    models, ids = [tiny.save_model(tmp_path, tiny.random_model("gemma2", head_dim=256))], random_ids(160)
    usual = harvester_for(models, HOOK, device="cuda", dtype="float16").run(ids)
    monkeypatch.setattr("activation_server.models.attention._has_little_shared_memory", lambda device: True)

    assert relative_error(harvester_for(models, HOOK, device="cuda", dtype="float16").run(ids), usual.cpu()) < 0.02


def test_compiled_blocks_switch_between_base_and_adapters(pair, tmp_path):
    merged = [tiny.save_adapter(tmp_path / str(n), tiny.random_model(), n, target_modules=["v_proj"]) for n in (1, 2)]
    models = [pair[0], *({"name": pair[0], "adapter": str(tmp_path / str(n))} for n in (1, 2))]
    harvester, ids = harvester_for(models, HOOK, device="cuda"), random_ids(40)

    for _ in range(2):
        acts = harvester.run(ids)[0, :40]
        for site, model in enumerate([pair[0], *merged]):
            assert relative_error(acts[:, site], hidden_states(model, ids, 3)[0]) < 1e-3


def test_without_a_compiler_gemma_falls_back_to_eager_and_says_so(serve, tmp_path):
    models = [tiny.save_model(tmp_path / "gemma", tiny.random_model("gemma2"))]
    caches = {name: str(tmp_path / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    broken = serve(models=models, device="cuda", environment={"CC": "/bin/false", **caches})

    found, expected = (torch.cat(list(BufferClient(s.address, device="cpu"))) for s in (broken, serve(models=models)))

    assert "runs eagerly" in broken.stderr and relative_error(found, expected) < 2**-8


def test_two_servers_that_compile_afresh_give_the_same_bits(serve, tmp_path):
    models = [tiny.save_model(tmp_path / "gemma", tiny.random_model("gemma2", hidden_size=2304))]

    def server(name):
        caches = {cache: str(tmp_path / name / cache) for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        return serve(models=models, device="cuda", dtype="bfloat16", state_dir=tmp_path / name, environment=caches)

    servers = [server("first"), server("second")]
    first, second = (rows_of(batches(BufferClient(each.address))) for each in servers)

    assert len(first) == 512 and first == second
    assert not any("runs eagerly" in each.stderr for each in servers)


def test_the_gpu_gives_the_cpus_rows_in_the_cpus_order(settings, on_gpu, pair):
    labels, _, acts = read_rows(stream_of(settings, epochs=2))
    split = [{"name": pair[0], "device": "cpu"}, pair[1]]

    for changes in ({}, {"buffer_device": "cpu"}, {"models": split}, {"models": split, "buffer_device": "cuda"}):
        gpu_labels, _, gpu_acts = read_rows(stream_of(on_gpu, dtype="float32", **changes))
        assert gpu_labels.tolist() == labels.tolist() and relative_error(gpu_acts, acts) < 1e-3


@pytest.mark.parametrize("buffer_device", ["cuda", "cpu"])
def test_a_seek_continues_bit_for_bit(on_gpu, buffer_device):
    stream = stream_of(on_gpu, buffer_device=buffer_device, model_batch_size=5)
    labels, epochs, acts = read_rows(stream)

    for row in range(1, len(labels), 97):
        start = Position(int(epochs[row - 1]), int(labels["page"][row - 1]), int(labels["offset"][row - 1]) + 1, row)
        assert torch.equal(read_rows(stream, start)[2], acts[row:])


@pytest.mark.parametrize("buffer_device", ["cuda", "cpu"])
def test_the_harvest_loop_never_waits_for_the_gpus_queue(on_gpu, buffer_device, tmp_path):
    models = [tiny.save_model(tmp_path / "gemma", tiny.random_model("gemma2"))]
    stream = stream_of(on_gpu, models=models, compile=True, buffer_device=buffer_device, outlier_ratio=50, center=True)

    torch.cuda.set_sync_debug_mode("error")
    try:
        n_rows = sum(len(step.rows.labels) for step in stream.read(BEGINNING) if step.rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert n_rows == 1024


def test_a_buffer_that_cannot_fit_beside_the_models_is_refused(on_gpu):
    too_many = torch.cuda.mem_get_info()[1] // (8 * 2 * tiny.D_MODEL * 2)

    with pytest.raises(InputError, match=r"on cuda:0 \(weights .* buffer_device = 'cpu'"):
        stream_of(on_gpu, buffer_mult=too_many, window_bytes=1)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_batches_land_on_the_current_gpu_intact_while_it_is_busy(serve, shared_memory):
    address = serve(device="cuda", compile=False, epochs=64, model_batch_size=64, validation_rows=64).address
    options = {"batch_size": 1024, "shared_memory": shared_memory, "normalize": False}
    expected = batches(BufferClient(address, device="cpu", **options))
    work, found = torch.randn(4096, 4096, device="cuda"), []

    with BufferClient(address, **options) as client:
        for _ in expected:
            work @ work
            found.append(client.next_batch())

    assert {tensor.device for tensor in vars(found[0]).values() if torch.is_tensor(tensor)} == {torch.device("cuda", 0)}
    assert len(expected) == 28 and rows_of(found) == rows_of(expected)
    assert np.isfinite(next(iter(BufferClient(address, split="validation"))).cpu().numpy()).all()
