"""TransformerLens's hook names, as inputs and outputs of a Hugging Face block's modules."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from activation_server.models.taps import Target


@dataclass(frozen=True)
class _Layout:
    """A block's modules, by TransformerLens's words for them."""

    attn: str = "self_attn"
    attn_out: str = "o_proj"
    mlp_pre: str = "gate_proj"
    mlp_out: str = "down_proj"
    ln1: str | None = "input_layernorm"
    ln2: str | None = "post_attention_layernorm"
    ln1_post: str | None = None
    ln2_post: str | None = None


_LLAMA = _Layout()
_GEMMA = _Layout(
    ln1_post="post_attention_layernorm", ln2="pre_feedforward_layernorm", ln2_post="post_feedforward_layernorm"
)
# These also get our attention, packing and compiled blocks. Only those that the tests compare with the bridge belong.
LAYOUTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA,
    "phi3": _Layout(mlp_pre="gate_up_proj"),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": replace(_GEMMA, ln1=None, ln2=None),
    "gpt2": _Layout("attn", "c_proj", "c_fc", "c_proj", "ln_1", "ln_2"),
    "gpt_neox": _Layout("attention", "dense", "dense_h_to_4h", "dense_4h_to_h"),
}

# In any architecture, the norm before the attention, and the names for the one before the MLP, most telling first.
_PRE_NORMS = {
    "input_layernorm": (
        "pre_feedforward_layernorm",
        "pre_ff_layernorm",
        "pre_mlp_layernorm",
        "post_attention_layernorm",
    ),
    "ln_1": ("ln_2",),
    "norm_1": ("norm_2",),
    "attention_layernorm": ("feedforward_layernorm",),
    "operator_norm": ("ffn_norm",),
}


def block_aliases(block: Any, layout: _Layout | None, architecture: Any) -> dict[str, Target]:
    """By what follows `blocks.N.`, with paths from the block. Without a layout, only the residual stream's."""
    aliases = {name: Target("", True) for name in ("hook_resid_pre", "hook_in")}
    aliases |= {name: Target("", False) for name in ("hook_resid_post", "hook_out")}
    if branch := (layout.ln2 or "mlp") if layout else _mlp_branch(block, architecture):
        aliases["hook_mlp_in"] = Target(branch, True)
        if not any(getattr(architecture, key, False) for key in ("use_parallel_residual", "parallel_attn")):
            aliases["hook_resid_mid"] = Target(branch, True)
    if layout is None:
        return aliases
    aliases["hook_attn_out"] = Target(layout.ln1_post or layout.attn, False)
    aliases["hook_mlp_out"] = Target(layout.ln2_post or "mlp", False)
    aliases["attn.hook_z"] = Target(f"{layout.attn}.{layout.attn_out}", True)
    norms = {name: path for name in ("ln1", "ln2", "ln1_post", "ln2_post") if (path := getattr(layout, name))}
    for name, path in {"attn": layout.attn, "mlp": "mlp", **norms}.items():
        aliases |= {f"{name}.hook_in": Target(path, True), f"{name}.hook_out": Target(path, False)}
    aliases |= {f"{name}.hook_normalized": Target(path, True, _normalized) for name, path in norms.items()}
    return aliases | _hidden_layer(block.mlp, layout)


def _mlp_branch(block: Any, architecture: Any) -> str | None:
    """The module that reads the residual stream after the attention has added to it."""
    children = dict(block.named_children())
    if architecture.model_type == "openai-gpt":  # It has GPT-2's names, but normalizes after each sum.
        return None
    for first, seconds in _PRE_NORMS.items():
        if first in children:
            return next((name for name in seconds if name in children), None)
    return "mlp" if children.keys() >= {"mlp", "post_attention_layernorm", "post_feedforward_layernorm"} else None


def _hidden_layer(mlp: Any, layout: _Layout) -> dict[str, Target]:
    if not hasattr(mlp, layout.mlp_out):  # Experts have no one hidden layer, and TransformerLens gives these.
        return {"mlp.hook_pre": Target("mlp", True), "mlp.hook_post": Target("mlp", False)}
    pre = Target(f"mlp.{layout.mlp_pre}", False)
    aliases = {"mlp.hook_pre": pre, "mlp.hook_post": Target(f"mlp.{layout.mlp_out}", True)}
    if layout.mlp_pre == "gate_up_proj":
        aliases["mlp.hook_pre"] = replace(pre, convert=lambda _, both: both.chunk(2, -1)[0])
        aliases["mlp.hook_pre_linear"] = replace(pre, convert=lambda _, both: both.chunk(2, -1)[1])
    elif hasattr(mlp, "up_proj"):
        aliases["mlp.hook_pre_linear"] = Target("mlp.up_proj", False)
    return aliases


def _normalized(norm: Any, values: torch.Tensor) -> torch.Tensor:
    """What a norm makes of its input before its gain and bias."""
    norm, values = getattr(norm, "original_module", norm), values.float()  # An adapter may wrap it.
    if isinstance(norm, torch.nn.LayerNorm):
        values = values - values.mean(-1, keepdim=True)
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return values * (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()
