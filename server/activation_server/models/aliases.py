"""TransformerLens's hook names, as inputs and outputs of a Hugging Face block's modules."""

from dataclasses import replace
from typing import Any

import torch

from activation_server.models.structure import Branch, Call, Structure
from activation_server.models.taps import Target

BLOCK_ENDS = {"hook_resid_pre": True, "hook_in": True, "hook_resid_post": False, "hook_out": False}
"""The names that any block has, and whether each is its input."""

# The usual names of the norm before the MLP, most telling first.
_MLP_NORMS = ("pre_feedforward_layernorm", "pre_ff_layernorm", "pre_mlp_layernorm", "post_attention_layernorm")


def aliases_by_norm(block: str, module: Any) -> dict[str, Target]:
    """For a block that is more than a sum of an attention and an MLP, and still has the usual two norms."""
    children = dict(module.named_children())
    if "input_layernorm" not in children or not (norm := next((name for name in _MLP_NORMS if name in children), None)):
        return {}
    path = f"{block}.{norm}"
    return {"hook_mlp_in": Target(path, True), "hook_resid_mid": Target(path, True, is_residual=True)}


def block_aliases(block: str, structure: Structure | None) -> dict[str, Target]:
    """By what follows `blocks.N.`."""
    aliases = {name: Target(block, is_input) for name, is_input in BLOCK_ENDS.items()}
    if structure is None:
        return aliases
    attention, mlp = structure.attention, structure.mlp
    shares_norm = mlp.first is attention.first
    aliases |= _branch_aliases(attention, "attn", "ln1") | _branch_aliases(mlp, "mlp", None if shares_norm else "ln2")
    if mlp.first:
        aliases["hook_mlp_in"] = Target(
            mlp.first.path, True, only_for=mlp.body.path if shares_norm and mlp.body else None
        )
        if not structure.is_parallel:
            aliases["hook_resid_mid"] = Target(mlp.first.path, True, is_residual=True)
    if projection := _output_projection(attention):
        aliases["attn.hook_z"] = Target(projection.path, True)
    return aliases | _hidden_layer(mlp)


def block_sums(block: str, structure: Structure) -> list[tuple[Target, ...]]:
    """What `structure` claims: the first of each tuple is the sum of the others, or a multiple of that."""
    aliases = block_aliases(block, structure)
    terms = [aliases[name] for name in ("hook_resid_pre", "hook_attn_out", "hook_mlp_out")]
    end = Target(structure.next_step.path, True) if structure.next_step else aliases["hook_resid_post"]
    middle = aliases.get("hook_resid_mid")
    return [(end, *terms), *([(middle, *terms[:2])] if middle else [])]


def _branch_aliases(branch: Branch, name: str, norm_name: str | None) -> dict[str, Target]:
    beside = branch.beside.path if branch.beside else None
    aliases = {f"hook_{name}_out": Target(branch.last.path, False, scale=branch.scale, plus=beside)}
    if branch.body:
        aliases[f"{name}.hook_in"] = Target(branch.body.path, True)
        if branch.body is branch.last or branch.body.output.equals(branch.last.input):
            aliases[f"{name}.hook_out"] = Target(branch.body.path, False)
    elif branch.first and branch.first.is_norm:
        aliases[f"{name}.hook_in"] = Target(branch.first.path, False)
    for each, norm in ((norm_name, branch.first), (f"{norm_name}_post", branch.last)):
        if norm_name and norm and norm.is_norm:
            aliases |= {f"{each}.hook_in": Target(norm.path, True), f"{each}.hook_out": Target(norm.path, False)}
            if _epsilon(norm.module) is not None:
                aliases[f"{each}.hook_normalized"] = Target(norm.path, True, _normalized, is_before_gain=True)
    return aliases


def _output_projection(branch: Branch) -> Call | None:
    """The layer in the attention or the MLP that makes its output."""
    outputs = [branch.last.output, *([branch.body.output] if branch.body else [])]
    layers = (
        call for call in branch.inside if call.is_leaf and any(each.ndim == 2 for each in call.module.parameters())
    )
    return next((call for call in layers if any(map(call.output.equals, outputs))), None)


def _hidden_layer(mlp: Branch) -> dict[str, Target]:
    if not mlp.body:
        return {}
    if hasattr(mlp.body.module, "experts"):  # They have no one hidden layer, and TransformerLens gives these.
        return {"mlp.hook_pre": Target(mlp.body.path, True), "mlp.hook_post": Target(mlp.body.path, False)}
    if not (down := _output_projection(mlp)):
        return {}
    aliases = {"mlp.hook_post": Target(down.path, True)}
    ups = [call for call in mlp.inside if call.is_leaf and call.input.equals(mlp.body.input)]
    named = {call.path.rpartition(".")[2]: Target(call.path, False) for call in ups}
    if named.keys() == {"gate_proj", "up_proj"}:
        aliases |= {"mlp.hook_pre": named["gate_proj"], "mlp.hook_pre_linear": named["up_proj"]}
    elif both := named.get("gate_up_proj"):
        aliases["mlp.hook_pre"] = replace(both, convert=lambda _, values: values.chunk(2, -1)[0])
        aliases["mlp.hook_pre_linear"] = replace(both, convert=lambda _, values: values.chunk(2, -1)[1])
    elif len(ups) == 1 and ups[0].output.size == down.input.size:
        aliases["mlp.hook_pre"] = Target(ups[0].path, False)
    return aliases


def _epsilon(norm: Any) -> float | None:
    """None for a kind of norm whose arithmetic `_normalized` does not know."""
    if isinstance(norm, torch.nn.LayerNorm) or type(norm).__name__.endswith("RMSNorm"):
        return getattr(norm, "eps", getattr(norm, "variance_epsilon", None))
    return None


def _normalized(norm: Any, values: torch.Tensor) -> torch.Tensor:
    """What a norm makes of its input before its gain and bias."""
    norm, values = getattr(norm, "original_module", norm), values.float()  # An adapter may wrap it.
    if isinstance(norm, torch.nn.LayerNorm):
        values = values - values.mean(-1, keepdim=True)
    return values * (values.square().mean(-1, keepdim=True) + (_epsilon(norm) or 0.0)).rsqrt()
