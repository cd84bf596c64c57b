"""The models, sites and data that the parts run, at their real size or a tiny one."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


@dataclass(frozen=True)
class Scale:
    device: str
    seq_len: int
    batch_size: int
    token_rows: int
    """These last for all the rounds, because an epoch's end would distort one."""
    conversations: int
    matmul_size: int
    latents: int
    trainers: int
    seconds: float
    """For one contestant's turn."""
    rounds: int


FULL = Scale("cuda", 1024, 4096, 1 << 16, 1 << 15, matmul_size=8192, latents=16384, trainers=8, seconds=1.5, rounds=3)
TINY = Scale("cpu", 32, 8, 256, 512, matmul_size=64, latents=16, trainers=2, seconds=0.01, rounds=1)


@dataclass(frozen=True)
class Workload:
    model_type: str
    architecture: dict[str, Any]
    """What differs from that type's defaults."""
    n_models: int
    sites: list[tuple[int, str]]
    """A block, and a point in it."""
    is_packed: bool = False

    def tiny(self) -> "Workload":
        sizes = {"vocab_size": 256, "hidden_size": 32, "num_attention_heads": 4, "bos_token_id": 2, "eos_token_id": 1}
        if self.model_type != "gpt2":
            sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
        sites = self.sites if len(self.sites) > 2 else [(1, point) for _, point in self.sites]
        return replace(self, architecture=sizes | {"num_hidden_layers": sites[-1][0] + 2}, sites=sites)


_LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# The defaults of gemma2 are Gemma-2-2B's, and those of gpt2 are GPT-2 small's.
GEMMA = Workload("gemma2", {}, 2, [(14, "hook_resid_pre")])
PACKED = replace(GEMMA, is_packed=True)
GPT2 = Workload("gpt2", {}, 1, [(8, "hook_resid_pre")])
GPT2_TWELVE = replace(GPT2, sites=[(block, "hook_resid_pre") for block in range(12)])
TRANSCODER = Workload("llama", _LLAMA_1B, 1, [(8, "mlp.hook_in"), (8, "hook_mlp_out")])

_ROLES = ("user", "assistant")
_WORDS = ("<pad>", "<eos>", "<bos>", *_ROLES, *(f"w{number}" for number in range(250)))
_TEMPLATE = "{{ bos_token }} {% for m in messages %}{{ m['role'] }} {{ m['content'] }} {{ eos_token }} {% endfor %}"
_SIGMA = 0.8


def build_models(workload: Workload, device: str, whole: bool = False) -> list[Any]:
    """Unless they are `whole`, they end with the last site's block, so that they are quick to save and to load."""
    sizes = workload.architecture | ({} if whole else {"num_hidden_layers": workload.sites[-1][0] + 1})
    built = []
    for seed in range(workload.n_models):
        torch.manual_seed(seed)
        architecture = transformers.AutoConfig.for_model(workload.model_type, **sizes)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(
                architecture, dtype=torch.bfloat16, attn_implementation="eager"
            )
        built.append(model.eval().requires_grad_(False))
    return built


def write_inputs(workload: Workload, scale: Scale, built: list[Any], folder: Path) -> dict[str, Any]:
    """Saves the models and makes the data. Returns the keys of a config that serves them."""
    names = [str(folder / f"model-{number}") for number in range(len(built))]
    for name, model in zip(names, built, strict=True):
        model.save_pretrained(name)
        if workload.is_packed:
            _word_tokenizer().save_pretrained(name)
    data = _conversations(scale, folder) if workload.is_packed else _token_rows(scale, built[0].config, folder)
    return {
        "models": names,
        "hook_point": [f"blocks.{block}.{point}" for block, point in workload.sites],
        "data": [str(data)],
        "packing": workload.is_packed,
        "epochs": "forever",
        "seq_len": scale.seq_len,
        "batch_size": scale.batch_size,
        "model_batch_size": "auto",
        "norm_batches": 8,
        "device": scale.device,
        "state_dir": str(folder / "state"),
    }


def _token_rows(scale: Scale, architecture: Any, folder: Path) -> Path:
    shape = scale.token_rows, scale.seq_len
    tokens = np.random.default_rng(0).integers(3, architecture.vocab_size - 1, shape, np.int32)  # No special ids.
    tokens[:, 0] = architecture.bos_token_id
    np.save(path := folder / "tokens.npy", tokens)
    return path


def _conversations(scale: Scale, folder: Path) -> Path:
    """Their lengths are log-normal, with a mean of a quarter of `seq_len`."""
    rng, words = np.random.default_rng(0), np.array(_WORDS[5:], object)
    lengths = rng.lognormal(np.log(scale.seq_len / 4) - _SIGMA**2 / 2, _SIGMA, scale.conversations)
    with (path := folder / "conversations.jsonl").open("w") as file:
        for length in np.clip(lengths, 7, scale.seq_len).astype(int):
            turns = rng.choice(words, (2, (length - 5) // 2))  # The template adds five tokens.
            messages = [{"role": role, "content": " ".join(turn)} for role, turn in zip(_ROLES, turns, strict=True)]
            print(json.dumps({"messages": messages}), file=file)
    return path


def _word_tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(_WORDS)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)
