"""What a GPU relies on, checked without one: nothing compiles twice, and no forward pass waits for a value."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from activation_server.models import huggingface, token_batch
from tests import tiny
from tests.models.current import CURRENT, current_model
from tests.models.harvesting import assert_close, harvester_for, random_ids

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

HOOK = "blocks.3.hook_resid_post"
WIDE = {"intermediate_size": 2048}  # Layers this large may get a `forward` of the server's own.
SMALL = {"seq_len": 40, "model_batch_size": 2}


class Waits(TorchDispatchMode):
    """Collects the operations that bring a value to the host. transformers skips its checks for fake tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
            self.seen.append(func)
        return func(*args, **kwargs or {})


@pytest.fixture
def graphs(monkeypatch, caplog):
    counter = CompileCounter()
    torch.compiler.reset()
    monkeypatch.setattr(
        huggingface, "_compile", lambda forward: torch.compile(forward, backend=counter, dynamic=False, fullgraph=True)
    )
    yield counter
    assert not [record.message for record in caplog.get_records("call") if "runs eagerly" in record.message]


def assert_compiled_like_eager(models, hooks, runs):
    compiled, eager = (harvester_for(models, hooks, compile=choice, **SMALL) for choice in (True, None))
    for method, rows in runs:
        for found, expected, row in zip(
            *(getattr(each, method)(rows) for each in (compiled, eager)), rows, strict=True
        ):
            length = len(row) if method == "run" else sum(map(len, row))
            assert_close(found[:length], expected[:length])


PLAIN = [("run", random_ids(40, 7)), ("run", random_ids(12))]
PACKED = [("run_packed", [random_ids(5, 15), random_ids(40)]), ("run_packed", [random_ids(9, 8, 13)])]


def test_a_gemma_pair_compiles_one_graph_for_each_window_and_one_more_when_packed(graphs, tmp_path):
    models = [tiny.save_model(tmp_path / str(seed), tiny.random_model("gemma2", seed, **WIDE)) for seed in (0, 1)]

    assert_compiled_like_eager(models, HOOK, PLAIN)
    assert graphs.frame_count == 2
    assert_compiled_like_eager(models, HOOK, PACKED + PLAIN)
    assert graphs.frame_count == 3


def test_blocks_with_the_same_hooks_inside_share_a_graph(graphs, pair):
    assert_compiled_like_eager(pair[:1], [f"blocks.{block}.hook_mlp_out" for block in (1, 2, 3)], PACKED)

    assert graphs.frame_count == 2  # Block 0 has no hook.


def test_a_base_and_its_lora_compile_once_each(graphs, pair, tmp_path):
    tiny.save_adapter(tmp_path, tiny.random_model(), target_modules="all-linear")

    assert_compiled_like_eager([pair[0], {"name": pair[0], "adapter": str(tmp_path)}], HOOK, PLAIN)

    assert graphs.frame_count == 2


@pytest.mark.parametrize(
    ("name", "changes", "runs", "count"),
    [
        ("gpt-oss", {}, PACKED, 1),
        ("Gemma 4", {}, PLAIN, 4),  # Two windows, in blocks that store their keys and blocks that share them.
        ("Llama 4", {"attention_chunk_size": 16}, PLAIN + PACKED, 2),
        ("Qwen3.5", {}, PLAIN + PACKED, 1),
    ],
)
def test_sinks_shared_keys_and_a_models_own_attention_compile_too(name, changes, runs, count, graphs, tmp_path):
    assert_compiled_like_eager([tiny.save_model(tmp_path, current_model(name, **changes))], HOOK, runs)

    assert graphs.frame_count == count


def test_compile_true_compiles_for_real_on_a_cpu(tmp_path, caplog):
    torch.compiler.reset()
    folder = tiny.save_model(tmp_path, tiny.random_model("gemma2"))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert_compiled_like_eager([folder], "blocks.0.hook_resid_post", PACKED)

    assert "runs eagerly" not in caplog.text and torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


def test_a_model_that_cannot_be_compiled_runs_eagerly_and_says_so(pair, monkeypatch, caplog):
    def no_compiler(*args, **kwargs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(huggingface, "_compile", lambda forward: no_compiler)

    assert_compiled_like_eager(pair[:1], HOOK, PLAIN)

    assert caplog.text.count("runs eagerly, which is slower. Compiling needs a C and C++ compiler") == 1


@pytest.mark.parametrize("lengths", [(9, 8, 13), (32, 8)], ids=["for most tokens", "for a fifth of them"])
def test_compiled_blocks_with_a_wrong_mask_give_way_to_eager_ones(lengths, pair, monkeypatch, caplog):
    torch.compiler.reset()
    monkeypatch.setattr(huggingface, "_compile", lambda forward: torch.compile(forward, backend="eager", dynamic=False))
    monkeypatch.setattr(token_batch, "_first_keys", lambda positions, window: (0 * positions).astype("int32"))

    assert_compiled_like_eager(pair[:1], HOOK, [("run_packed", [random_ids(*lengths), random_ids(5)])])

    assert "runs eagerly, which is slower. The cause: its compiled blocks give values that are" in caplog.text


def waits_of(harvester):
    with Waits() as waits:
        harvester.run(random_ids(40, 7))
        harvester.run_packed([random_ids(5, 15)])
    return waits.seen


@pytest.mark.parametrize("name", ["gemma2", "phi", "gpt2", "gpt_neox", "mixtral", "falcon", "bloom", *CURRENT])
def test_no_forward_pass_waits_for_the_gpu(name, tmp_path):
    changes = {"attention_chunk_size": 16} if name == "Llama 4" else {}
    model = current_model(name, **changes) if name in CURRENT else tiny.random_model(name)

    assert waits_of(harvester_for([tiny.save_model(tmp_path, model)], HOOK)) == []


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_neither_does_one_through_transformerlens(architecture, tmp_path):
    harvester = harvester_for([tiny.save_model(tmp_path, tiny.random_model(architecture))], [HOOK, "hook_embed"])

    assert not harvester.plan.placements[0].cut and waits_of(harvester) == []


def test_the_check_sees_the_waits_of_plain_transformers():
    with Waits() as waits:
        tiny.random_model("phi")(torch.tensor([[3, 4]]), use_cache=False)

    assert waits.seen
