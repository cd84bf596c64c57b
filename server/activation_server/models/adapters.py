"""PEFT adapters: which can be served, how they are added to a base model, and how the model switches among them."""

import contextlib
import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.weightless import strip, unstrip
from activation_server.models.weights import is_under, quiet_transformers

_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_LINEAR_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt")
_EMBEDDING = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings)\.((base_layer\.|modules_to_save\.)?weight|lora_embedding_A)$"
)


class Adapters:
    """The adapters of the checkpoints that share one base model. One of them is active at a time, or none.

    PEFT walks every module to switch, and its layers take longer to launch than a GPU takes to run them. So a plain
    LoRA layer gets a short `forward` that reads the active name from here, and PEFT switches only the other kinds.
    """

    def __init__(self, model: Any, checkpoints: list[Checkpoint], unused: Collection[str], dtype: torch.dtype) -> None:
        """Adds them to `model`, and then drops the weights of the `unused` modules, which an adapter may target."""
        adapted = {checkpoint.identity: checkpoint for checkpoint in checkpoints if checkpoint.adapter}
        self._names = {identity: f"adapter{index}" for index, identity in enumerate(adapted)}
        self._active: str | None = ""
        self._other_layers: list[Any] = []
        if adapted:
            unstrip(model)
        wrapped = model
        for identity, checkpoint in adapted.items():
            wrapped = _add_adapter(wrapped, checkpoint, self._names[identity], unused)
        for path in unused:
            strip(model, path)
        if adapted:
            self._take_over(model, unused, dtype)

    def switch_to(self, checkpoint: Checkpoint) -> None:
        name = self._names.get(checkpoint.identity)
        if name == self._active:
            return
        self._active = name
        for layer, held in self._other_layers:
            layer.enable_adapters(name is not None)
            layer.set_adapter([name] if name in held else [], inference_mode=True)

    def _take_over(self, model: Any, unused: Collection[str], dtype: torch.dtype) -> None:
        from peft.tuners.lora import LoraLayer
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import AuxiliaryTrainingWrapper

        for path, layer in list(model.named_modules()):
            if not isinstance(layer, (BaseTunerLayer, AuxiliaryTrainingWrapper)) or is_under(f"{path}.", unused):
                continue
            is_linear = isinstance(layer, LoraLayer) and type(layer).__name__ in _LINEAR_LAYERS
            if is_linear and not layer.lora_variant and not any(layer.lora_bias.values()):
                self._shorten(layer, dtype)
            else:
                held = {part for name, _ in layer.named_parameters() for part in name.split(".")}
                self._other_layers.append((layer, held))

    def _shorten(self, layer: Any, dtype: torch.dtype) -> None:
        # The matrices are never added to the base's weights, so bfloat16 keeps 8 bits of an adapter however small it
        # is. float16 has too little range for that.
        held = dtype if dtype == torch.bfloat16 else torch.float32
        matrices = {
            name: (down.weight.detach().to(held), (layer.lora_B[name].weight.detach() * layer.scaling[name]).to(held))
            for name, down in layer.lora_A.items()
        }
        layer.lora_A.clear()
        layer.lora_B.clear()
        base = layer.base_layer.forward

        def forward(values: torch.Tensor) -> torch.Tensor:
            output = base(values)
            if self._active not in matrices:
                return output
            down, up = matrices[self._active]
            if values.dtype != held:
                return (output + F.linear(F.linear(values.to(held), down), up)).to(output.dtype)
            return output + F.linear(F.linear(values, down), up)

        layer.forward = forward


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


def merge_adapter(model: Any, checkpoint: Checkpoint) -> Any:
    adapted = _add_adapter(model, checkpoint, "default", ())
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer := getattr(end, "base_layer", None):  # The two may be tied, and merging into one would change both.
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    return adapted.merge_and_unload()


def _add_adapter(model: Any, checkpoint: Checkpoint, name: str, unused: Collection[str]) -> Any:
    """Returns the `PeftModel` around `model`, which is changed in place and may already be one."""
    from peft import PeftModel

    settings, embeddings = _adapter_settings(checkpoint), adapter_embeddings(checkpoint)
    with _adapter(checkpoint) as folder, warnings.catch_warnings(), quiet_transformers():
        warnings.simplefilter("ignore")  # Missing and unread weights are checked below.
        if isinstance(model, PeftModel):
            model.add_adapter(name, settings)
        else:
            if embeddings not in (None, model.get_input_embeddings().weight.shape[0]):
                model.resize_token_embeddings(embeddings, mean_resizing=False)
            model = PeftModel(model, settings, adapter_name=name)
        report = model.load_adapter(folder, name, torch_device="cpu")
        if missing := report.missing_keys:
            raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
        stored = (key.removeprefix("base_model.model.").replace(f".{name}", "") for key in report.unexpected_keys)
        if extra := sorted(key for key in stored if not is_under(key, unused)):
            raise ValueError(
                f"it has {len(extra)} weights that nothing reads, such as {', '.join(extra[:3])}, so its values would "
                "be wrong. Its target_modules must list every module that it has weights for, and the base model "
                "must have those modules."
            )
    return model.eval()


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
        yield str(adapter.folder("adapter_*"))
    except Exception as error:
        raise InputError(f"the adapter of {checkpoint.label!r} cannot be used: {one_line(error)[:500]}") from error
