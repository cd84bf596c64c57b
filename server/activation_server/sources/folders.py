"""Chooses which of a plain folder's files are a source's data."""

import glob
import logging
import os
import re
from collections import Counter
from pathlib import Path

from activation_server.config import Source
from activation_server.errors import InputError
from activation_server.sources.formats import format_of, is_code, is_compressed, suffix_of

logger = logging.getLogger(__name__)

_TRAINING = ("train", "training")
_USUAL_HELD_OUT = ("test", "validation", "valid", "val", "dev")
_HELD_OUT = (*_USUAL_HELD_OUT, "testing", "eval", "evaluation", "heldout", "held_out", "held-out", "holdout")
_TOOL_FOLDERS = re.compile(
    r"\.(git|github|gitlab|circleci|hg|svn|dvc|cache|huggingface|ipynb_checkpoints|venv|tox|idea|vscode|\w+_cache)"
    r"|__pycache__|__macosx|_delta_log",
    re.IGNORECASE,
)
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|dataset[-_]metadata|datapackage|croissant|sae_lens|tokenizer|tokenizer_config"
    r"|special_tokens_map|added_tokens|vocab|package|package-lock|tsconfig)\.json"
    r"|(readme|licen[sc]e|copying|notice|authors|citation|changelog|checksums?|(md5|sha\d+)sums?)(\.(txt|md|rst|cff))?"
    r"|(merges|vocab|requirements(-\w+)?)\.txt|meta\.pkl|_success|_metadata|_common_metadata|py\.typed|thumbs\.db"
    r"|desktop\.ini|.*\.(crc|md5|sha\d+|idx|lock|dvc)",
    re.IGNORECASE,
)
_MAYBE_METADATA = re.compile(
    r"(state|config|index|info|stats|statistics|schema|(.*\.)?(meta|metadata|manifest))\.(json|ya?ml)"
)
_RECORDS = re.compile(rb'\A\W*\[\s*\{|\}\s*\n\{|"(text|content|messages)"\s*:\s*["\[]')
_NO_TEXT = {".png", ".jpg", ".jpeg", ".gif", ".svg", ".ico", ".webp", ".ttf", ".woff", ".woff2", ".mp3", ".mp4", ".wav"}
_NO_TEXT |= {".pyc", ".so", ".o", ".a", ".dll", ".dylib", ".exe", ".class"}
_OFTEN_WEIGHTS = {".pth", ".npz", ".safetensors", ".bin"}


def folder_files(source: Source, folder: Path, split: str | None) -> list[Path]:
    """The files of the folder that hold the split's data. A file that may be data is read, or the user is asked."""
    names = _walk(folder)
    visible = [name for name in names if not _is_hidden(name)]
    data, unclear = _data(source, folder, visible)
    if data and unclear:
        kind = format_of(data[0])
        raise InputError(
            f"{source.label} has {str(unclear[0])!r} beside {str(data[0])!r}, and its name does not tell whether it is "
            f"more of the data. {_choice(source, data)}"
            + ("" if kind == "tensor" else f' To read them all, set format = "{kind}".')
        )
    if data and (hidden := [name for name in names if _is_hidden(name) and _may_be_data(name, data[0])]):
        raise InputError(
            f"{source.label} has the hidden file {str(hidden[0])!r}, which may be data or may be left over. "
            f"{_choice(source, data)} To read the hidden file too, rename it or give it a [[data]] table."
        )
    if twins := {name.with_suffix("") for name in data if is_compressed(name.name)}.intersection(data):
        raise InputError(
            f"{source.label} has {str(min(twins))!r} both plain and compressed, so its documents would be served "
            f"twice. {_choice(source, data)}"
        )
    if data and (others := sorted(set(names) - set(data))):
        logger.info(
            "%s: %d files such as %r are not data, and are not read.", source.label, len(others), str(others[0])
        )
    return [folder / name for name in split_files(source, data or unclear, split)]


def split_files(source: Source, data: list[Path], split: str | None) -> list[Path]:
    """Those of the files whose relative paths say that they belong to the split."""
    chosen = _split(source, data, split)
    if data and not chosen:
        raise InputError(f"{source.label} has no files for split {split or 'train'!r}. Put that word in their names.")
    if split is None and len(chosen) < len(data):
        logger.info("%s is divided into splits: reading the %d files of 'train'.", source.label, len(chosen))
    return chosen


def _walk(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    names = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not _TOOL_FOLDERS.fullmatch(name)]
        relative = Path(parent).relative_to(folder)
        names += [relative / name for name in files]
    return sorted(names)


def _data(source: Source, folder: Path, names: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files that are data, and those that may be."""
    names = [name for name in names if suffix_of(name.name) not in _NO_TEXT]
    if source.format == "text":  # Among prose or code, a README is a document like any other.
        return [name for name in names if suffix_of(name.name) not in _OFTEN_WEIGHTS] or names, []
    others = [name for name in _without_metadata(names) if not _is_settings(folder / name)]
    if source.format:
        return others or names, []
    if source.dtype:
        ids = _ending_in(others, ".bin") or _ending_in(others, ".npy")
        return (ids, [name for name in others if not format_of(name)]) if ids else (others, [])
    if not others:  # A lone `index.json` or `vocab.txt` can only be meant as the data.
        return names if all(format_of(name) and not _is_markdown(name) for name in names) else [], []
    data = [name for name in others if format_of(name)]
    usual = [name for name in data if suffix_of(name.name) not in _OFTEN_WEIGHTS]
    if data and (any(map(is_code, data)) or all(map(_is_markdown, data))):  # Here a README is a document too.
        data = sorted({*data, *(name for name in names if format_of(name) == "text")})
    elif any(format_of(name) != "tensor" and not _is_markdown(name) for name in usual):
        data = usual
    if source.sample_by == "line" and (lists := _ending_in(_without_metadata(data), ".txt")):
        return lists, sorted(set(_without_metadata(data)) - set(lists))  # Lines of code or Markdown are rarely meant.
    return data, [name for name in others if not format_of(name)]


def _is_markdown(name: Path) -> bool:
    return suffix_of(name.name) == ".md"


def _is_hidden(name: Path) -> bool:
    return any(part.startswith(".") for part in name.parts)


def _may_be_data(hidden: Path, example: Path) -> bool:
    if hidden.name.startswith("._") or _METADATA.fullmatch(hidden.name):  # macOS writes the first beside every file.
        return False
    if _is_hidden(hidden.parent):
        return format_of(hidden) is not None
    kind, wanted = (format_of(name) or suffix_of(name.name) for name in (hidden, example))
    return bool(kind) and kind == wanted and not is_code(hidden)  # `.gitignore` is not like `Dockerfile`.


def _is_settings(path: Path) -> bool:
    """Whether a file with a name such as `stats.json` holds no records."""
    if not _MAYBE_METADATA.fullmatch(path.name.lower()):
        return False
    with path.open("rb") as file:
        return not _RECORDS.search(file.read(1 << 16))


def _choice(source: Source, data: list[Path]) -> str:
    """A sentence with the glob that chooses the commonest kind of file."""
    endings = Counter("".join(name.suffixes[-2:]) if is_compressed(name.name) else name.suffix for name in data)
    [(ending, _)] = endings.most_common(1)
    split = ' and split = "train"' if _seems_divided(data) else ""
    return f"To read only the visible {ending} files, set path = {_pattern(source, ending)!r}{split}."


def _split(source: Source, data: list[Path], split: str | None) -> list[Path]:
    if split is not None:
        chosen = _within(data, split)
        if split == "train" and not chosen:
            chosen = [name for name in data if _is_training(name) is not False]
        return _without_validation(source, chosen, split)
    rest = _without_validation(source, data, split)
    held_out = [name for name in _without_metadata(rest) if _is_training(name) is False]
    if not _seems_divided(data) and len(held_out) in (0, len(rest)):
        return rest
    unclear = [name for name in _without_metadata(rest) if _is_training(name) is None]
    if not unclear:
        return [name for name in rest if _is_training(name)]
    example = (held_out or _within(data, *_HELD_OUT))[0]
    training = _split(source, data, "train")
    ending = data[0].suffix if all(name.suffix == data[0].suffix for name in data) else ""
    raise InputError(
        f"{source.label} may be divided into splits, going by {str(example)!r}, but that does not tell where "
        f"{str(unclear[0])!r} belongs. To read only {len(training)} of its {len(data)} files, "
        f'{[str(name) for name in training[:3]]}{" and so on" if training[3:] else ""}, set split = "train". '
        f"To read them all, set path = {_pattern(source, ending)!r}."
    )


def _seems_divided(data: list[Path]) -> bool:
    places = [name.parent if is_code(name) else name for name in data]
    return bool(_within(places, "train") and _within(places, *_USUAL_HELD_OUT))


def _is_training(name: Path) -> bool | None:
    """By the outermost part of the path that says so. None if none does; `train.py` and `testing.md` say nothing."""
    for part in () if is_code(name) else (name.parent if _is_markdown(name) else name).parts:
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
    return [name for name in names if not _METADATA.fullmatch(name.name)]


def _ending_in(names: list[Path], suffix: str) -> list[Path]:
    return [name for name in names if suffix_of(name.name) == suffix]


def _pattern(source: Source, ending: str) -> str:
    return f"{glob.escape(source.path.rstrip('/'))}/**/*{ending}"
