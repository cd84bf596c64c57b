"""Finds each model and adapter, and pins it to its content, without loading any weights."""

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from activation_server.config import Config, Model
from activation_server.errors import InputError, one_line
from activation_server.models.hooks import Hook, expand
from activation_server.storage import hub_files, outages, revisions
from activation_server.storage.digests import digest_whole_files

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In the order of preference. Each may instead be an index of shards, with `.index.json` after its name."""
_CONTENT_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "modeling*.py")


@dataclass(frozen=True)
class Snapshot:
    """A hub repository at one commit, or a local folder."""

    name: str
    commit: str | None
    subfolder: str
    content: str | list[Path]
    """A name that pins it, or the files that are it."""

    @functools.cached_property
    def identity(self) -> str:
        """Local files are read whole, because a fine-tune may differ from its base in one token's embedding."""
        return self.content if isinstance(self.content, str) else "files:" + digest_whole_files(self.content)

    def folder(self, *patterns: str) -> Path:
        """Its subfolder on this machine. From the hub, only the files that match are fetched."""
        if not self.commit:
            return Path(self.name, self.subfolder)
        files = [str(PurePosixPath(self.subfolder, pattern)) for pattern in patterns]
        return hub_files.download(self.name, self.commit, files) / self.subfolder

    def settings_folder(self) -> Path:
        """A model's folder, with its config, tokenizer and code."""
        return hub_files.download_settings(self.name, self.commit) if self.commit else Path(self.name)

    def weights_folder(self) -> Path:
        """The same folder, with the weights too, in the first format that it has."""
        folder = self.settings_folder()
        for name in WEIGHT_FILES if self.commit else ():
            index = folder / f"{name}.index.json"
            shards = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else []
            if (self.folder(name, *set(shards)) / name).is_file() or shards:
                break
        return folder


@dataclass(frozen=True)
class Checkpoint:
    """One entry of `models`, resolved."""

    entry: Model
    base: Snapshot
    adapter: Snapshot | None
    architecture: Any
    """The model's `transformers` config."""
    trust_remote_code: bool
    hooks: list[Hook] = field(default_factory=list)
    """Its own or the top-level ones, with each `*` expanded."""

    @property
    def n_blocks(self) -> int:
        """As its config says, or 0. A decoder that was made for an encoder counts its blocks apart."""
        text = self.architecture.get_text_config()
        return getattr(text, "decoder_layers", None) or getattr(text, "num_hidden_layers", 0)

    @property
    def rope_switch(self) -> int | None:
        """With LongRoPE, the length past which every token of a sequence gets another position encoding."""
        rope = getattr(self.architecture.get_text_config(), "rope_parameters", None) or {}
        for each in (rope, *rope.values()):  # It may be given for each type of block.
            if isinstance(each, dict) and each.get("rope_type") == "longrope":
                return each["original_max_position_embeddings"]
        return None

    @property
    def label(self) -> str:
        return self.entry.label

    @property
    def identity(self) -> str:
        own_code = " with its own code" if self.runs_own_code else ""
        return self.base.identity + own_code + (f"+{self.adapter.identity}" if self.adapter else "")

    @property
    def runs_own_code(self) -> bool:
        return self.trust_remote_code and bool(getattr(self.architecture, "auto_map", None))

    @property
    def load_options(self) -> dict[str, Any]:
        """Keyword arguments for `load_tokenizer`."""
        return {"revision": self.base.commit, "trust_remote_code": self.trust_remote_code, "config": self.architecture}


def resolve_checkpoints(config: Config) -> list[Checkpoint]:
    checkpoints = [_resolve(entry, config.trust_remote_code) for entry in config.models]
    return [_with_hooks(each, each.entry.hook_point or config.hook_point) for each in checkpoints]


def _with_hooks(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    if not checkpoint.n_blocks and any("*" in name for name in names):
        raise InputError(f"The config of {checkpoint.label} does not count its blocks. List the hooks without `*`.")
    names = expand(names, checkpoint.n_blocks)
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"hook_point names {twice[0]!r} twice for {checkpoint.label}, once `*` is expanded.")
    return replace(checkpoint, hooks=[Hook.parse(name) for name in names])


def _resolve(entry: Model, trust_remote_code: bool) -> Checkpoint:
    from transformers import AutoConfig

    base = _snapshot("model", entry.name, entry.revision, "", "config.json")
    adapter = None
    if entry.adapter:
        subfolder = entry.adapter_subfolder or ""
        adapter = _snapshot("adapter", entry.adapter, entry.adapter_revision, subfolder, "adapter_config.json")
    try:
        architecture = AutoConfig.from_pretrained(base.settings_folder(), trust_remote_code=trust_remote_code)
    except Exception as error:  # A field of the wrong type raises an error of the hub library's own.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model {entry.name!r} runs code of its own. Set trust_remote_code = true if you trust it."
            ) from error
        raise InputError(f"the config of model {entry.name!r} cannot be read: {one_line(error)}") from error
    architecture.name_or_path = base.name  # transformers chooses some tokenizers by the hub's name.
    return Checkpoint(entry, base, adapter, architecture, trust_remote_code)


def _snapshot(kind: str, name: str, revision: str | None, subfolder: str, settings_file: str) -> Snapshot:
    if Path(name).expanduser().is_dir():
        if revision:
            raise InputError(f"{kind} {name!r} is a local folder, so it has no revision {revision!r}.")
        return _local_snapshot(kind, Path(name).expanduser(), subfolder, settings_file)
    full_name = "" if "/" in name else " A name on the hub needs its full owner/name, as in 'EleutherAI/pythia-70m'."
    try:
        commit = hub_files.resolve(name, revision)
        snapshot = Snapshot(name, commit, subfolder, f"{name}@{commit}" + (f"/{subfolder}" if subfolder else ""))
        folder = snapshot.folder(settings_file)
    except GatedRepoError as error:
        raise InputError(
            f"{kind} {name!r} is gated. Accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise InputError(f"{kind} {name!r} has no revision {revision!r}.") from error
    except RepositoryNotFoundError as error:
        raise InputError(
            f"{kind} {name!r} is neither a folder nor on the Hugging Face Hub."
            + (full_name or " If it is private, set HF_TOKEN.")
        ) from error
    except outages.GaveUp as error:
        raise InputError(f"{kind} {name!r} is not a folder, and is not in the cache, and {error}{full_name}") from error
    except Exception as error:  # The hub's errors share no base class.
        raise InputError(
            f"{kind} {name!r} is not a folder, and its {settings_file} could not be fetched from the Hugging Face "
            f"Hub{'' if full_name else ' (a gated model needs HF_TOKEN)'}: {one_line(error.__cause__ or error)}"
            + full_name
        ) from error
    if not (folder / settings_file).is_file():
        raise InputError(f"{kind} {name!r} has no {PurePosixPath(subfolder, settings_file)} on the Hugging Face Hub.")
    key = "adapter_revision" if kind == "adapter" else "revision"
    revisions.suggest_pin(f"{kind} {name!r}", key, revision, commit)
    return snapshot


def _local_snapshot(kind: str, root: Path, subfolder: str, settings_file: str) -> Snapshot:
    folder = root / subfolder
    if not (folder / settings_file).is_file():
        raise InputError(f"{kind} folder {str(folder)!r} has no {settings_file}.")
    if kind == "model" and (folder / "adapter_config.json").exists():
        raise InputError(
            f"model folder {str(folder)!r} also holds an adapter, which would be applied under the plain model's name. "
            "Move the adapter to a folder of its own, and name that as the model's adapter."
        )
    files = sorted(path for pattern in _CONTENT_PATTERNS for path in folder.glob(pattern))
    return Snapshot(str(root), None, subfolder, [folder / settings_file, *files])
