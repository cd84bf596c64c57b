"""Chooses which of a plain folder's files are a source's data."""

import glob
import logging
import re
from pathlib import Path

from activation_server.config import Source
from activation_server.errors import InputError
from activation_server.sources.formats import FORMATS, is_code, suffix_of

logger = logging.getLogger(__name__)

_TRAINING = ("train", "training")
_USUAL_HELD_OUT = ("test", "validation", "valid", "val", "dev")
_HELD_OUT = (*_USUAL_HELD_OUT, "testing", "eval", "evaluation", "heldout", "held_out", "held-out", "holdout")
_OFTEN_NOT_DATA = {".pth", ".npz", ".safetensors", ".bin", ".pq", ".feather", ".arrows", ".ipc"}
_METADATA = re.compile(
    r"(.*/)?("
    r"(dataset_infos?|dataset_dict|dataset[-_]metadata|datapackage|croissant|sae_lens|state|config|meta|metadata"
    r"|manifest|index|info|stats|statistics|schema|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab"
    r"|.*[._-](meta|metadata|manifest|stats))\.json"
    r"|(readme|licen[sc]e|copying|notice|citation|changelog|checksums?|(md5|sha\d+)sums?)(\.(txt|md|rst|cff))?"
    r"|(merges|vocab|requirements)\.txt|_success|_metadata|_common_metadata|(__macosx|_delta_log)/.*"
    r")",
    re.IGNORECASE,
)


def folder_files(source: Source, folder: Path, split: str | None) -> list[Path]:
    """The files of the folder that hold the split's data."""
    # Unlike Path.rglob, this follows linked folders and leaves out hidden files.
    names = sorted(Path(name) for name in glob.glob("**", root_dir=folder, recursive=True))
    names = [name for name in names if not (folder / name).is_dir()]
    data = _data(source, names)
    chosen = _split(source, data, split)
    if others := sorted(set(names) - set(data)):
        logger.warning(
            "%s: %d files such as %r are not data, and are not read.", source.label, len(others), str(others[0])
        )
    if data and not chosen:
        raise InputError(f"{source.label} has no files for split {split or 'train'!r}. Put that word in their names.")
    if split is None and len(chosen) < len(data):
        logger.info("%s is divided into splits: reading the %d files of 'train'.", source.label, len(chosen))
    return [folder / name for name in chosen]


def _data(source: Source, names: list[Path]) -> list[Path]:
    if source.format == "text":  # Among prose or code, a README is a document like any other.
        return names
    others = _without_metadata(names)
    if source.format:
        return others or names
    if source.dtype:
        return _ending_in(others, [".bin"]) or _ending_in(others, [".npy"]) or others
    # Weights and embeddings often lie beside the data, so their endings count only where there are no others.
    usual = [suffix for suffix in FORMATS if suffix not in _OFTEN_NOT_DATA]
    return _ending_in(others, usual) or _ending_in(others, list(FORMATS)) or _only_data(names)


def _only_data(names: list[Path]) -> list[Path]:
    """A lone `index.json` or `vocab.txt` can only be meant as the data."""
    return _ending_in(names, list(FORMATS)) if names == _ending_in(names, list(FORMATS)) else []


def _split(source: Source, data: list[Path], split: str | None) -> list[Path]:
    if split is not None:
        chosen = _within(data, split)
        if split == "train" and not chosen:
            chosen = [name for name in data if _is_training(name) is not False]
        return _without_validation(source, chosen, split)
    rest = _without_validation(source, data, split)
    held_out = [name for name in rest if _is_training(name) is False]
    if not _seems_divided(data) and len(held_out) in (0, len(rest)):
        return rest
    unclear = [name for name in _without_metadata(rest) if _is_training(name) is None]
    if not unclear:
        return [name for name in rest if _is_training(name)]
    example = (held_out or _within(data, *_HELD_OUT))[0]
    training = _split(source, data, "train")
    raise InputError(
        f"{source.label} may be divided into splits, going by {str(example)!r}, but that does not tell where "
        f"{str(unclear[0])!r} belongs. To read only {len(training)} of its {len(data)} files, "
        f'{[str(name) for name in training[:3]]}{" and so on" if training[3:] else ""}, set split = "train". '
        f"To read them all, set path = {_pattern(source, data)!r}."
    )


def _seems_divided(data: list[Path]) -> bool:
    return bool(_within(data, "train") and _within(data, *_USUAL_HELD_OUT))


def _is_training(name: Path) -> bool | None:
    """By the outermost part of the path that says so. None if none does; `train.py` says nothing."""
    for part in () if is_code(name) else name.parts:
        training, held_out = (bool(_within([Path(part)], *words)) for words in (_TRAINING, _HELD_OUT))
        if training != held_out:
            return training
    return None


def _within(names: list[Path], *splits: str) -> list[Path]:
    """Those that have a split's name as a word of their path."""
    word = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, splits))})(?![a-z])", re.IGNORECASE)
    return [name for name in names if word.search(str(name))]


def _without_validation(source: Source, names: list[Path], split: str | None) -> list[Path]:
    if source.validation_split is None or source.validation_split == split:
        return names
    return sorted(set(names) - set(_within(names, source.validation_split)))


def _without_metadata(names: list[Path]) -> list[Path]:
    return [name for name in names if not _METADATA.fullmatch(name.as_posix())]


def _ending_in(names: list[Path], suffixes: list[str]) -> list[Path]:
    return [name for name in names if suffix_of(name.name) in suffixes]


def _pattern(source: Source, data: list[Path]) -> str:
    suffixes = {name.suffix for name in data}
    return f"{glob.escape(source.path.rstrip('/'))}/**/*{suffixes.pop() if len(suffixes) == 1 else ''}"
