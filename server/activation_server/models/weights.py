"""Loads a checkpoint's weights and adapters, and refuses any that would be left at random values."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import snapshot_download

from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.weight_files import unmapped_adapters, unmapped_models

_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_EMBEDDING = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings)\.((base_layer\.|modules_to_save\.)?weight|lora_embedding_A)$"
)


def empty_model(checkpoint: Checkpoint, architecture: Any, dtype: torch.dtype) -> Any:
    """The model's shapes, on the meta device."""
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                architecture, dtype=dtype, attn_implementation="eager", trust_remote_code=checkpoint.trust_remote_code
            )
    except ValueError as error:
        raise InputError(
            f"model {checkpoint.label!r} (of type {architecture.model_type!r}) is not a causal language model."
        ) from error


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def load_model(checkpoint: Checkpoint, architecture: Any, dtype: torch.dtype, attention: str) -> Any:
    """The parts that `architecture` describes, in host memory and free of their files."""
    from transformers import AutoModelForCausalLM

    try:
        with _quiet_transformers(), unmapped_models():
            model, report = AutoModelForCausalLM.from_pretrained(
                checkpoint.base.name,
                config=architecture,
                dtype=dtype,
                attn_implementation=attention,
                output_loading_info=True,
                **checkpoint.load_options,
            )
    except Exception as error:  # Each weight format's reader has errors of its own.
        raise InputError(f"the weights of model {checkpoint.label!r} cannot be loaded: {one_line(error)}") from error
    head = {f"{name}.weight" for name, module in model.named_children() if module is model.get_output_embeddings()}
    if missing := sorted(set(report["missing_keys"]) - head):
        raise InputError(f"model {checkpoint.label!r} lacks {len(missing)} weights, such as {missing[0]}.")
    return model.eval().requires_grad_(False)


def leaves_base_intact(checkpoint: Checkpoint) -> bool:
    """Whether its base can serve other checkpoints too. Saved embeddings, biases or PiSSA change it for good."""
    if not checkpoint.adapter:
        return True
    from peft import load_peft_weights

    is_plain = is_plain_lora(checkpoint)
    with _adapter(checkpoint) as folder:
        return all(".lora_" in name for name in load_peft_weights(folder, device="cpu")) and is_plain


def is_plain_lora(checkpoint: Checkpoint) -> bool:
    """Whether its adapter is a LoRA that is set up without rewriting the base's weights, as PiSSA does."""
    settings = _adapter_settings(checkpoint)
    return settings.peft_type == "LORA" and settings.init_lora_weights in _PLAIN_INITS


def adapter_embeddings(checkpoint: Checkpoint) -> int | None:
    """How many tokens its adapter has embeddings for, if it saved any. A fine-tune that adds tokens resizes them."""
    from peft import load_peft_weights

    with _adapter(checkpoint) as folder:
        for name, weight in load_peft_weights(folder, device="cpu").items():
            if _EMBEDDING.search(name):
                return weight.shape[name.endswith("lora_embedding_A")]
    return None


def add_adapter(model: Any, checkpoint: Checkpoint, name: str) -> Any:
    """Returns the `PeftModel` around `model`, which is changed in place and may already be one."""
    from peft import PeftModel

    settings, embeddings = _adapter_settings(checkpoint), adapter_embeddings(checkpoint)
    with _adapter(checkpoint) as folder, warnings.catch_warnings(), _quiet_transformers():
        warnings.simplefilter("ignore")  # Missing weights are checked below.
        if isinstance(model, PeftModel):
            model.add_adapter(name, settings)
        else:
            if embeddings not in (None, model.get_input_embeddings().weight.shape[0]):
                model.resize_token_embeddings(embeddings, mean_resizing=False)
            model = PeftModel(model, settings, adapter_name=name)
        if missing := model.load_adapter(folder, name, torch_device="cpu").missing_keys:
            raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval()


def merge_adapter(model: Any, checkpoint: Checkpoint) -> Any:
    adapted = add_adapter(model, checkpoint, "default")
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer := getattr(end, "base_layer", None):  # The two may be tied, and merging into one would change both.
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    return adapted.merge_and_unload()


def _adapter_settings(checkpoint: Checkpoint) -> Any:
    from peft import PeftConfig

    with _adapter(checkpoint) as folder:
        settings = PeftConfig.from_pretrained(folder)
        if settings.is_prompt_learning:
            raise ValueError("it adds virtual tokens, so its rows would not line up with the other sites'")
        if getattr(settings, "layer_replication", None):
            raise ValueError("it repeats blocks, so their numbers would not be the base model's")
        if getattr(settings, "alora_invocation_tokens", None):
            raise ValueError("it is switched on by tokens in the input, which only PEFT's own forward pass does")
    settings.inference_mode = True
    return settings


@contextlib.contextmanager
def _adapter(checkpoint: Checkpoint) -> Iterator[str]:
    """Its folder, downloaded if need be. Whatever goes wrong meanwhile is put down to the adapter."""
    adapter = checkpoint.adapter
    assert adapter is not None
    try:
        root = adapter.name
        if adapter.commit:  # PEFT's own download loses its way in a subfolder when the hub is offline.
            files = str(PurePosixPath(adapter.subfolder, "adapter_*"))
            root = snapshot_download(adapter.name, revision=adapter.commit, allow_patterns=files)
        with unmapped_adapters():
            yield str(Path(root, adapter.subfolder))
    except Exception as error:
        raise InputError(f"the adapter of {checkpoint.label!r} cannot be used: {one_line(error)[:500]}") from error


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its load report would list every weight of the blocks that are cut off."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
