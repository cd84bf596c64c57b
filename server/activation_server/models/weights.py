"""Loads a checkpoint's weights and adapters, and refuses any that would be left at random values."""

import contextlib
import copy
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.weight_files import replaced, unmapped_adapters, unmapped_models
from activation_server.models.weightless import strip

_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_EMBEDDING = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings)\.((base_layer\.|modules_to_save\.)?weight|lora_embedding_A)$"
)
# Constants that older releases of transformers saved beside the weights.
_OLD_BUFFER = re.compile(r"(masked_bias|inv_freq|(attn|attention)\.bias|causal_mask|embed_positions|_cached)$")


def empty_model(checkpoint: Checkpoint, architecture: Any, dtype: torch.dtype) -> Any:
    """The model's shapes, on the meta device."""
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                architecture, dtype=dtype, attn_implementation="eager", trust_remote_code=checkpoint.trust_remote_code
            )
    except ValueError as error:
        raise InputError(
            f"model {checkpoint.label!r} (of type {architecture.model_type!r}) is not a causal language model."
        ) from error
    model.config._experts_implementation = "eager"  # Grouped products need real strides.
    return model


def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    places: Mapping[str, torch.device],
    blocks: Collection[str],
    unused: Collection[str],
    unread: Collection[str] = (),
) -> Any:
    """The model with eager attention, free of its files. Each weight goes straight to its device.

    Args:
        places: The device of each module, by path. That of "" takes the rest.
        blocks: The paths of the blocks that will run, in which every stored weight must find a use.
        unused: Those of modules that will not run. Their weights may be missing, and stay on the host.
        unread: Those of the unused that get no weights at all.
    """
    from transformers import AutoModelForCausalLM

    try:
        with _quiet_transformers(), unmapped_models(), _placed(places, unused, unread):
            model, report = AutoModelForCausalLM.from_pretrained(
                checkpoint.base.weights_folder(),
                config=copy.deepcopy(checkpoint.architecture),
                dtype=dtype,
                attn_implementation="eager",
                device_map={"": places[""]},
                output_loading_info=True,
                trust_remote_code=checkpoint.trust_remote_code,
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each weight format's reader has errors of its own.
        raise InputError(f"the weights of model {checkpoint.label!r} cannot be loaded: {one_line(error)}") from error
    if missing := sorted(name for name in report["missing_keys"] if not _is_under(name, unused)):
        raise InputError(f"model {checkpoint.label!r} lacks {len(missing)} weights, such as {missing[0]}.")
    running = [*blocks, *(path for path, each in model.named_modules() if each is model.get_input_embeddings())]
    running += [path.removeprefix(f"{model.base_model_prefix}.") for path in running]
    if extra := sorted(n for n in report["unexpected_keys"] if _is_under(n, running) and not _OLD_BUFFER.search(n)):
        raise InputError(
            f"model {checkpoint.label!r} has {len(extra)} weights that nothing reads, such as {extra[0]}, so its "
            "values would be wrong. Use a checkpoint that is not quantized, and whose config.json fits its weights."
        )
    return model.eval().requires_grad_(False)


def _is_under(name: str, paths: Collection[str]) -> bool:
    return any(name.startswith(f"{path}.") for path in paths)


@contextlib.contextmanager
def _placed(places: Mapping[str, torch.device], unused: Collection[str], unread: Collection[str]) -> Iterator[None]:
    """Steps in when transformers has built the model, and has not yet read a weight."""
    from transformers import modeling_utils

    def _get_device_map(original: Any, model: Any, *args: Any, **kwargs: Any) -> dict[str, torch.device]:
        original(model, *args, **kwargs)  # It lets a quantizer refuse the device.
        ties = getattr(model, "all_tied_weights_keys", None) or {}
        tied = {*ties, *ties.values()}  # A file may hold such a weight under either name.
        for path in unread:
            strip(model, path, keep=tied)
        on_host = [path for path in unused if not any(_is_under(name, [path]) for name in tied)]
        return dict.fromkeys(on_host, torch.device("cpu")) | dict(places)

    def accelerate_dispatch(original: Any, *args: Any, **kwargs: Any) -> None:
        """It would bring the host's weights to a GPU to run them, and its hooks cannot be compiled."""

    with replaced(modeling_utils, _get_device_map), replaced(modeling_utils, accelerate_dispatch):
        yield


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
        # PEFT's own download loses its way in a subfolder when the hub is offline.
        folder = adapter.folder("adapter_*")
        with unmapped_adapters():
            yield str(folder)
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
