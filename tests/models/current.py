"""Tiny random checkpoints of current models, with the classes and layouts of their real repositories."""

import copy

import torch
import transformers

from tests import tiny

_TEXT = {
    **{"vocab_size": tiny.VOCAB_SIZE, "pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS},
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "initializer_range": 0.2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2},
}
_HEADS = {**_TEXT, "head_dim": 16}
_WINDOWS = {**_HEADS, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_4 = {**_WINDOWS, "global_head_dim": 32, "final_logit_softcapping": 30.0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.0, 4.0, 20.0]}

# By the names in the manual's table: the model type, the text model's settings, and the vision model's, if any.
CURRENT = {
    "Gemma 3": ("gemma3", _WINDOWS, _VISION),
    "Gemma 4": (
        "gemma4",
        {**_GEMMA_4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 259},
        {**_VISION, "num_key_value_heads": 2, "head_dim": 8},
    ),
    "Gemma 4 with experts": (
        "gemma4",
        {**_GEMMA_4, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
        {**_VISION, "num_key_value_heads": 2, "head_dim": 8},
    ),
    "Qwen3.5": (
        "qwen3_5",
        {**_HEADS, "layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2}
        | {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        _QWEN_VISION,
    ),
    "Qwen2.5-VL": (
        "qwen2_5_vl",
        {**_TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        _QWEN_VISION,
    ),
    "Mistral 3": ("mistral3", {**_HEADS, "model_type": "mistral", "sliding_window": None}, _VISION),
    "Llama 4": (
        "llama4",
        {**_HEADS, **_EXPERTS, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0, 1, 0]},
        {**_VISION, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "gpt-oss": ("gpt_oss", {**_WINDOWS, **_EXPERTS}, None),
    "OLMo 3": ("olmo3", {**_WINDOWS, "head_dim": 8}, None),
    "SmolLM3": ("smollm3", {**_TEXT, "no_rope_layer_interval": 2}, None),
    "DeepSeek-V3": (
        "deepseek_v3",
        {**_TEXT, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
        | {"qk_nope_head_dim": 16, "v_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
        None,
    ),
    "Phi-4-mini": (
        "phi3",
        {**_TEXT, "partial_rotary_factor": 0.75, "rope_parameters": _LONGROPE, "tie_word_embeddings": True}
        | {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096},
        None,
    ),
    "Mamba": (
        "mamba",
        {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 4, "state_size": 4},
        None,
    ),
}


def current_model(name, **changes):
    """`changes` are to the text model's settings."""
    model_type, text, vision = CURRENT[name]
    settings = {"text_config": text | changes, "vision_config": vision} if vision else text | changes
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    auto_class = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if "norm" in key or "layer_scalar" in key:  # Or they would change nothing.
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def blocks_of(model):
    return next(each for path, each in model.get_decoder().named_modules() if path.endswith("layers"))


def block_output(model, ids, block):
    """[length, d_model], from the whole model in plain transformers."""
    seen = []
    with blocks_of(model)[block].register_forward_hook(lambda _, inputs, output: seen.append(output.clone())):
        model(input_ids=torch.as_tensor(ids)[None], use_cache=False)
    return seen[0][0]
