"""Builds a checkpoint's model, with or without its weights, and refuses weights that would be left at random values."""

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.quantization import is_dequantized, with_dequantizing
from activation_server.models.weight_files import stored_weights
from activation_server.models.weightless import strip

# Constants that older releases of transformers saved beside the weights.
_OLD_BUFFER = re.compile(r"(masked_bias|inv_freq|(attn|attention)\.bias|causal_mask|embed_positions|_cached)$")
_replacing = threading.RLock()


@contextlib.contextmanager
def failure_explained(what: str) -> Iterator[None]:
    """Turns whatever a model's own code raises into one `InputError` that begins with `what`."""
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what}: {type(error).__name__}: {one_line(error)[:500]}") from error


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The model's shapes, on the meta device."""
    import transformers

    architecture = copy.deepcopy(checkpoint.architecture)
    if checkpoint.runs_own_code:
        architecture.name_or_path = checkpoint.base.settings_folder()  # Where its code is, at the pinned commit.
    if type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (
        checkpoint.runs_own_code and "AutoModelForCausalLM" in architecture.auto_map
    ):
        auto_class = transformers.AutoModelForCausalLM
    elif type(architecture) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not architecture.is_encoder_decoder:
        auto_class = transformers.AutoModelForMultimodalLM
    else:
        raise InputError(
            f"model {checkpoint.label!r} (of type {architecture.model_type!r}) is not a causal language model."
        )
    with torch.device("meta"), quiet_transformers():
        model = auto_class.from_config(
            architecture,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",  # Grouped products need real strides.
            trust_remote_code=checkpoint.trust_remote_code,
        )
    return model.eval()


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
    empty, architecture = empty_model(checkpoint, dtype), copy.deepcopy(checkpoint.architecture)
    if type(empty.config) is type(architecture.get_text_config()):  # Some multimodal models have a class for text.
        architecture = architecture.get_text_config()
    with (
        failure_explained(f"the weights of model {checkpoint.label!r} cannot be loaded"),
        quiet_transformers(),
        stored_weights(checkpoint) as weights,
        _placed(places, unused, unread),
    ):
        model, report = type(empty).from_pretrained(
            None,
            config=with_dequantizing(architecture, checkpoint),
            state_dict=weights,
            dtype=dtype,
            attn_implementation="eager",
            device_map={"": places[""]},
            ignore_mismatched_sizes=True,  # Its own error would only point to a report that is not shown.
            output_loading_info=True,
        )
    _check_report(checkpoint.label, model, report, blocks, unused)
    if is_dequantized(checkpoint):  # transformers leaves the weights that had no scales in the type of their file.
        for name, weight in model.named_parameters():
            weight.data = weight.data.to(dtype) if name.endswith(".weight") else weight.data
    for module in model.modules():  # That check for pad ids would make each forward pass wait for the GPU.
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *arguments: None
    return model.eval().requires_grad_(False)


def _check_report(label: str, model: Any, report: Any, blocks: Collection[str], unused: Collection[str]) -> None:
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise InputError(
            f"the weights of model {label!r} cannot be loaded: {len(mismatched)} do not fit its config.json, such as "
            f"{name}, which is {list(stored)} and should be {list(wanted)}."
        )
    if missing := sorted(name for name in report["missing_keys"] if not is_under(name, unused)):
        raise InputError(f"model {label!r} lacks {len(missing)} weights, such as {missing[0]}.")
    running = [*blocks, *(path for path, each in model.named_modules() if each is model.get_input_embeddings())]
    running += [path.removeprefix(f"{model.base_model_prefix}.") for path in running]
    if extra := sorted(n for n in report["unexpected_keys"] if is_under(n, running) and not _OLD_BUFFER.search(n)):
        raise InputError(
            f"model {label!r} has {len(extra)} weights that nothing reads, such as {extra[0]}, so its "
            "values would be wrong. Use a checkpoint whose config.json fits its weights."
        )


def is_under(name: str, paths: Collection[str]) -> bool:
    """Whether a weight or module is inside one of the modules at these paths."""
    return any(name.startswith(f"{path}.") for path in paths)


@contextlib.contextmanager
def _placed(places: Mapping[str, torch.device], unused: Collection[str], unread: Collection[str]) -> Iterator[None]:
    """Steps in when transformers has built the model, and has not yet read a weight.

    It has no public way to leave modules unread. These two patches are why pyproject.toml pins its minor version.
    """
    from transformers import modeling_utils

    def _get_device_map(original: Any, model: Any, *args: Any, **kwargs: Any) -> dict[str, torch.device]:
        ties = getattr(model, "all_tied_weights_keys", None) or {}
        tied = {*ties, *ties.values()}  # A file may hold such a weight under either name.
        for path in unread:
            strip(model, path, keep=tied)
        on_host = [path for path in unused if not any(is_under(name, [path]) for name in tied)]
        return dict.fromkeys(on_host, torch.device("cpu")) | dict(places)

    def accelerate_dispatch(original: Any, *args: Any, **kwargs: Any) -> None:
        """It would bring the host's weights to a GPU to run them, and its hooks cannot be compiled."""

    with _replacing, replaced(modeling_utils, _get_device_map), replaced(modeling_utils, accelerate_dispatch):
        yield


@contextlib.contextmanager
def replaced(owner: Any, wrapper: Any) -> Iterator[None]:
    """Puts `wrapper` around the owner's function of the same name, which becomes the wrapper's first argument."""
    original = getattr(owner, wrapper.__name__)
    setattr(owner, wrapper.__name__, functools.partial(wrapper, original))
    try:
        yield
    finally:
        setattr(owner, wrapper.__name__, original)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its load report would list every weight of the blocks that are cut off."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
