"""On a CPU without 16-bit instructions, no product may reach PyTorch's slow kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.models.harvesting import assert_close, harvester_for, random_ids
from tests.streams import hidden_states

CPUS = {
    "AVX-512 with bfloat16": {"avx512_f": True, "avx512_bf16": True},
    "AVX-512": {"avx512_f": True, "avx512_bf16": False},
    "AVX2": {"avx512_f": False, "avx512_bf16": False},
    "ARM": {"neon": True},
}


class ProductDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.names = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            self.seen.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("architecture", "hook"),
    [*((name, "blocks.2.hook_resid_pre") for name in tiny.COMMON), ("llama", "blocks.1.hook_mlp_out")],
)
def test_products_are_widened_and_give_the_16_bit_values(architecture, hook, tmp_path, monkeypatch):
    harvester = harvester_for([tiny.save_model(tmp_path, tiny.random_model(architecture))], hook, dtype="bfloat16")
    acts, dtypes = {}, {}

    for capability, flags in CPUS.items():
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda flags=flags: flags)
        with ProductDtypes() as products:
            acts[capability] = harvester.run(random_ids(150))
        dtypes[capability] = products.seen

    assert torch.bfloat16 in dtypes.pop("AVX-512 with bfloat16")
    assert dtypes == {name: {torch.float32} for name in ("AVX-512", "AVX2", "ARM")}
    assert torch.equal(acts["AVX2"], acts["AVX2"].bfloat16().float())
    native = acts["AVX-512 with bfloat16"]
    assert (acts["AVX2"] - native).norm() < 2**-6 * native.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", ["AMD EPYC", "Intel Xeon"])
def test_on_amd_large_float32_layers_use_onednn_and_keep_their_values(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "cpu_name": name})
    model, ids = tiny.random_model(intermediate_size=2048, mlp_bias=True), random_ids(20)
    base = tiny.save_model(tmp_path / "base", model)
    merged = tiny.save_adapter(tmp_path / "lora", model, target_modules=["up_proj"])
    harvester = harvester_for([base, {"name": base, "adapter": str(tmp_path / "lora")}], "blocks.2.hook_resid_pre")

    with ProductDtypes() as products:
        acts = harvester.run(ids)[0]

    assert ("_linear_pointwise" in products.names) == name.startswith("AMD")
    assert_close(acts, torch.stack([hidden_states(each, ids, 2)[0] for each in (base, merged)], 1))
