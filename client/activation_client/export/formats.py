"""What SAELens and circuit-tracer read: their files, their settings, and their names for our sites.

The facts are from the sources of SAELens 6.57, circuit-tracer 0.5 and TransformerLens 2.18 to 4.5.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from activation_client.errors import RequestError
from activation_client.export.dictionary import Layer
from activation_client.export.files import read_json, read_tensors, write_json, write_tensors
from activation_client.info import Info, Site

Sites = Sequence[tuple[Site, Site]]
"""Each layer's input and output, which for an SAE are the same."""

_MLP_PATH = re.compile(r"[\w.]+\.(\d+)\.mlp(:input)?")


class Format(Protocol):
    """One library's way to store a dictionary. Making one refuses what that library cannot hold."""

    has_top_k: bool

    def __init__(self, layers: Sequence[Layer], sites: Sites, info: Info) -> None: ...

    def check_rows(self, inputs: Sequence[torch.Tensor]) -> None:
        """Refuses a site that only its values show the library to lack."""

    def write(self, folder: Path, layers: Sequence[Layer]) -> None: ...

    def read(self, folder: Path) -> list[Layer]:
        """What the library would make of the files."""


class SAELens:
    """A folder for `SAE.load_from_disk`. Transcoders of several blocks get one each, named by the input's hook."""

    _WEIGHTS, _CONFIG = "sae_weights.safetensors", "cfg.json"
    _UNPROCESSED = dict.fromkeys(("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"), False)

    def __init__(self, layers: Sequence[Layer], sites: Sites, info: Info) -> None:
        if any(layer.is_cross_layer for layer in layers):
            raise RequestError("SAELens has no cross-layer transcoders. Use format='circuit_tracer'.")
        self.has_top_k = self._is_sae = sites[0][0] == sites[0][1]
        self._metadata = [self._described(*pair, info) for pair in sites]
        self._folders = [each["hook_name"] if len(sites) > 1 else "" for each in self._metadata]
        if len(set(self._folders)) < len(sites):
            raise RequestError("Two layers read the same hook, so they would share a folder. Export them apart.")

    def check_rows(self, inputs: Sequence[torch.Tensor]) -> None:
        """Its TransformerLens is the server's own, so every name means the same there."""

    def write(self, folder: Path, layers: Sequence[Layer]) -> None:
        for name, layer, metadata in zip(self._folders, layers, self._metadata, strict=True):
            kind = "topk" if layer.k else "standard" if layer.threshold is None else "jumprelu"
            config = {
                "architecture": kind if self._is_sae else f"{kind}_transcoder".removeprefix("standard_"),
                "d_in": len(layer.W_enc),
                "d_sae": len(layer.b_enc),
                **({} if self._is_sae else {"d_out": len(layer.b_dec)}),
                **({"k": layer.k, "rescale_acts_by_decoder_norm": False} if layer.k else {}),
                "dtype": "float32",
                "apply_b_dec_to_input": layer.subtracts_b_dec,
                "normalize_activations": "none",
                "reshape_activations": "none",
                "metadata": metadata,
            }
            (folder / name).mkdir(exist_ok=True)
            write_json(folder / name / self._CONFIG, config)
            keys = ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")
            write_tensors(folder / name / self._WEIGHTS, {key: getattr(layer, key) for key in keys})

    def read(self, folder: Path) -> list[Layer]:
        layers = []
        for name in self._folders:
            config, tensors = read_json(folder / name / self._CONFIG), read_tensors(folder / name / self._WEIGHTS)
            layers.append(Layer(**tensors, k=config.get("k"), subtracts_b_dec=config["apply_b_dec_to_input"]))
        return layers

    def _described(self, input: Site, output: Site, info: Info) -> dict[str, Any]:
        name, revision = _name_and_revision(input.model, info)
        # It hooks the output of any module of a plain model, but splices transcoders only into TransformerLens's.
        is_module = input == output and "hook_" not in input.hook and not input.hook.endswith(":input")
        hooks = [input.hook] if is_module else [self._hook(site) for site in dict.fromkeys((input, output))]
        sources = [source["path"] for source in info.config["data"]]
        return {
            "sae_lens_version": "6.0.0",  # Without one, the config is read as that of an earlier layout.
            "sae_lens_training_version": None,
            "model_name": name,
            "model_class_name": "AutoModelForCausalLM" if is_module else "TransformerBridge",
            "model_from_pretrained_kwargs": ({} if is_module else self._UNPROCESSED)
            | ({"revision": revision} if revision else {}),
            **dict(zip(("hook_name", "hook_name_out"), hooks, strict=False)),
            "hook_head_index": None,
            "context_size": info.config["seq_len"],
            "seqpos_slice": [info.config["skip_positions"], None],
            "prepend_bos": info.fingerprint.get("bos") is not None,
            "dataset_path": sources[0] if len(sources) == 1 else None,
        }

    @staticmethod
    def _hook(site: Site) -> str:
        if "hook_" not in (hook := _lens_name(site.hook)):
            raise RequestError(
                f"SAELens has no hook for {site.hook!r}: of a module path it takes only the output, and only for an "
                "SAE. If a TransformerLens name has the same values, export from a server with that hook_point."
            )
        return hook.replace("hook_mlp_in", "ln2.hook_in")  # The former is silent until a setting turns it on.


class CircuitTracer:
    """A folder for `ReplacementModel.from_pretrained`, which loads the model's weights unprocessed."""

    has_top_k = False

    _CONFIG = "config.yaml"
    _THRESHOLD = "activation_function.threshold"
    _INPUTS = ("mlp.hook_in", "hook_resid_mid", "hook_resid_pre", "ln2.hook_normalized")
    _OUTPUTS = ("hook_mlp_out", "mlp.hook_out")

    def __init__(self, layers: Sequence[Layer], sites: Sites, info: Info) -> None:
        if sites[0][0] == sites[0][1]:
            raise RequestError("circuit-tracer takes only transcoders. Name their inputs and outputs.")
        if len({len(layer.b_enc) for layer in layers}) > 1:
            raise RequestError("circuit-tracer needs the same number of latents in every layer.")
        inputs, outputs = zip(*sites, strict=True)
        self._is_cross_layer, self._count = layers[-1].is_cross_layer, len(layers)
        self._config = {
            "model_name": inputs[0].model.removeprefix("openai-community/"),  # Its list of models has only "gpt2".
            "model_kind": "cross_layer_transcoder" if self._is_cross_layer else "transcoder_set",
            "feature_input_hook": self._hook("inputs", inputs, self._INPUTS),
            "feature_output_hook": self._hook("outputs", outputs, self._OUTPUTS),
        }
        if self._config["feature_output_hook"] == "hook_mlp_out" and re.search("(?i)olmo-?[23]", inputs[0].model):
            raise RequestError(
                "In circuit-tracer, OLMo's hook_mlp_out is before the norm that follows the MLP, and ours is after it. "
                "Train on blocks.*.mlp.hook_out."
            )

    def check_rows(self, inputs: Sequence[torch.Tensor]) -> None:
        has_no_mean = all(rows.mean(1).abs().mean() < 1e-3 * rows.std() for rows in inputs)
        if self._config["feature_input_hook"] == "ln2.hook_normalized" and has_no_mean:
            raise RequestError(
                "circuit-tracer has no sure name for a LayerNorm's ln2.hook_normalized: with TransformerLens 2 that "
                "hook is after the gain, and ours is before it, so the latents would be wrong. Train on "
                "blocks.*.mlp.hook_in. (An RMSNorm's is exported, unless center hides which kind it is.)"
            )

    def write(self, folder: Path, layers: Sequence[Layer]) -> None:
        write_json(folder / self._CONFIG, self._config)  # JSON is YAML too.
        for number, layer in enumerate(layers):
            encoder = {"W_enc": layer.W_enc.T, "b_enc": layer.b_enc, "b_dec": layer.b_dec}
            if not self._is_cross_layer:
                rest = {"W_dec": layer.W_dec, self._THRESHOLD: layer.threshold}
                write_tensors(folder / f"layer_{number}.safetensors", encoder | rest)
                continue
            numbered = {f"{key}_{number}": each for key, each in (encoder | {"threshold": layer.threshold}).items()}
            write_tensors(folder / f"W_enc_{number}.safetensors", numbered)
            # Its decoders are filed by the layer whose latents they take: [latents, layers written, width].
            decoder = torch.stack([later.W_dec.split(len(layer.b_enc))[number] for later in layers[number:]], 1)
            write_tensors(folder / f"W_dec_{number}.safetensors", {f"W_dec_{number}": decoder})

    def read(self, folder: Path) -> list[Layer]:
        layers, decoders = [], []
        for number in range(self._count):
            if read_json(folder / self._CONFIG)["model_kind"] == "transcoder_set":
                found = read_tensors(folder / f"layer_{number}.safetensors")
                decoder, threshold = found["W_dec"], found.get(self._THRESHOLD)
            else:
                paths = (folder / f"W_{part}_{number}.safetensors" for part in ("enc", "dec"))
                found = {key.rpartition("_")[0]: each for path in paths for key, each in read_tensors(path).items()}
                decoders.append(found["W_dec"])
                decoder = torch.cat([each[:, number - source] for source, each in enumerate(decoders)])
                threshold = found.get("threshold")
            layers.append(Layer(found["W_enc"].T, found["b_enc"], decoder, found["b_dec"], threshold))
        return layers

    @staticmethod
    def _hook(argument: str, sites: Sequence[Site], names: Sequence[str]) -> str:
        """Its one name for the sites, which must be the same place in blocks 0, 1 and so on."""
        found = [_lens_name(site.hook).replace("ln2.hook_out", "mlp.hook_in") for site in sites]
        hook = found[0].removeprefix("blocks.0.")
        if hook not in names or found != [f"blocks.{block}.{hook}" for block in range(len(sites))]:
            raise RequestError(
                f"{argument} are {[site.hook for site in sites]!r:.300}. circuit-tracer needs one of {list(names)} "
                "there, the same in every block of the model, in order from block 0."
            )
        return hook


FORMATS: dict[str, type[Format]] = {"sae_lens": SAELens, "circuit_tracer": CircuitTracer}


def _lens_name(hook: str) -> str:
    """TransformerLens's name for the module path of an MLP. Any other hook stays as it is."""
    found = _MLP_PATH.fullmatch(hook)
    return f"blocks.{found[1]}.mlp.hook_{'in' if found[2] else 'out'}" if found else hook


def _name_and_revision(model: str, info: Info) -> tuple[str, str | None]:
    """A model with an adapter keeps its whole label, which no library loads, so that none runs the base instead."""
    entries = [(each["name"], each.get("revision")) for each in info.config["models"] if isinstance(each, dict)]
    return next((entry for entry in entries if model == f"{entry[0]}@{entry[1]}"), (model, None))
