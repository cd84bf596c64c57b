"""Quantized checkpoints: what they need, how they are loaded, and how much memory their weights take."""

from typing import Any

import torch

from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint

# Kept quantized, these need kernels from the hub and give other values on each kind of GPU.
_DEQUANTIZED = ("fp8", "mxfp4")
_WEIGHTS_FOR_A_SCALE = 64  # In bitsandbytes's 4 bits.


def with_dequantizing(architecture: Any, checkpoint: Checkpoint) -> Any:
    """Gives a copy of the checkpoint's config, or of its text part, the quantization to load with."""
    if settings := _settings(checkpoint):
        architecture.quantization_config = settings
    return architecture


def is_dequantized(checkpoint: Checkpoint) -> bool:
    return bool(_settings(checkpoint).get("dequantize"))


def stays_quantized(checkpoint: Checkpoint) -> bool:
    return bool(_settings(checkpoint)) and not is_dequantized(checkpoint)


def weight_sizes(checkpoint: Checkpoint, empty: Any, device: torch.device) -> dict[str, int]:
    """The bytes that each weight will take, by its name. A tied weight is here once.

    `empty` is the model on the meta device, and is spoiled. A package that the checkpoint needs is asked for here.
    """
    sizes = {name: weight.nbytes for name, weight in empty.named_parameters()}
    if not stays_quantized(checkpoint):
        return sizes
    quantizer = _quantizer(checkpoint, device)
    settings = quantizer.quantization_config
    if settings.quant_method == "bitsandbytes":  # Other methods are planned at their unquantized size.
        with torch.device("meta"):
            quantizer.preprocess_model(model=empty, device_map={"": device})
        for name, weight in empty.named_parameters():
            if quantizer.param_needs_quantization(empty, name):
                scales = weight.numel() // _WEIGHTS_FOR_A_SCALE * (1 if settings.bnb_4bit_use_double_quant else 4)
                sizes[name] = (
                    weight.numel() // 2 + scales if settings.load_in_4bit else weight.numel() + 4 * len(weight)
                )
    return sizes


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    configs = checkpoint.architecture, checkpoint.architecture.get_text_config()
    settings: dict[str, Any] = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), {})
    return settings | {"dequantize": True} if settings.get("quant_method") in _DEQUANTIZED else dict(settings)


def _quantizer(checkpoint: Checkpoint, device: torch.device) -> Any:
    from transformers.quantizers import AutoHfQuantizer
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    settings = _settings(checkpoint)
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method")
    if not is_bitsandbytes and str(method) not in AUTO_QUANTIZER_MAPPING:
        raise InputError(
            f"model {checkpoint.label!r} has quant_method {method!r}, which transformers "
            "does not know, so its values would be wrong. Use a checkpoint that is not quantized."
        )
    try:
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except (ImportError, RuntimeError, ValueError) as error:
        raise InputError(
            f"model {checkpoint.label!r} is quantized with {method}, and cannot be loaded here: {one_line(error)[:500]}"
        ) from error
    return quantizer
