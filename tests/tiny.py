"""Tiny random models and tokenizers, saved as `from_pretrained` expects."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PAD, EOS, BOS = 0, 1, 2
VOCAB_SIZE = 259
D_MODEL = 32
N_BLOCKS = 4

_ROTARY = {
    "hidden_size": D_MODEL,
    "intermediate_size": 64,
    "num_hidden_layers": N_BLOCKS,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GROUPED = {**_ROTARY, "num_key_value_heads": 2, "head_dim": 16}
ARCHITECTURES = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 8},
    "qwen2": {**_GROUPED, "head_dim": 8},
    "qwen3": _GROUPED,
    "gemma2": {**_GROUPED, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt_neox": _ROTARY,
    "gpt2": {"n_embd": D_MODEL, "n_layer": N_BLOCKS, "n_head": 4, "n_positions": 256},
    "gemma3_text": {**_GROUPED, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "olmo2": {**_GROUPED, "head_dim": 8},
    "phi3": {**_ROTARY, "num_key_value_heads": 2, "sliding_window": 8},
    "mixtral": {**_GROUPED, "sliding_window": 8, "num_local_experts": 4},
    "qwen3_moe": {
        **_GROUPED,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [2],
    },
    "phi": _ROTARY,
    "phimoe": {**_GROUPED, "head_dim": 8, "sliding_window": 32, "num_local_experts": 4},
    "granite": {**_GROUPED, "head_dim": 8, "residual_multiplier": 0.22},
    "granitemoeshared": {**_GROUPED, "head_dim": 8, "residual_multiplier": 0.22, "shared_intermediate_size": 16},
    "gpt_oss": {**_GROUPED, "sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "opt": {**_ROTARY, "ffn_dim": 64, "word_embed_proj_dim": 16},
    "falcon": {"hidden_size": D_MODEL, "num_hidden_layers": N_BLOCKS, "num_attention_heads": 4},
    "bloom": {"hidden_size": D_MODEL, "n_layer": N_BLOCKS, "n_head": 4},
    "mamba": {"hidden_size": D_MODEL, "num_hidden_layers": N_BLOCKS, "state_size": 4},
}
COMMON = list(ARCHITECTURES)[:12]
"""Those that have every one of the hook names, up to Qwen3-MoE."""


def byte_tokenizer(**special):
    """One token a byte, after ids 0 to 2, which are `<pad>`, `<eos>` and `<bos>`."""
    words = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", **special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def random_model(architecture="llama", seed=0, **overrides):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
        "bos_token_id": BOS,
        "initializer_range": 0.2,  # Ten times the usual, so that attention is far from uniform.
        **ARCHITECTURES[architecture],
        **overrides,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(folder, model=None, tokenizer=None):
    (model or random_model()).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def save_adapter(folder, model, seed=0, **settings):
    """Adds a LoRA with random weights to `model`, saves it, and returns the model with it merged in."""
    import peft

    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()
