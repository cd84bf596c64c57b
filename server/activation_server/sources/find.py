"""Finds what a `[[data]]` table's path names."""

import glob
import os
import re
from pathlib import Path

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources import demo, hub
from activation_server.sources.documents import Documents
from activation_server.sources.folders import folder_files, split_files
from activation_server.sources.formats import FORMATS, format_of, suffix_of
from activation_server.sources.local import open_local

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_COMMON_KEYS = {"path", "weight", "repeat", "tokenizer", "roles", "truncate", "concatenate", "template_args"}
_COMMON_KEYS |= {"streaming", "max_skipped"}
_SPLIT_KEYS = {"split", "validation_split"}
_FORMAT_KEYS = {
    "text": {"format", "sample_by"},
    "json": {"format", "column"},
    "csv": {"format", "column", "separator", "quoting"},
    "parquet": {"format", "column"},
    "arrow": {"format", "column"},
    "tensor": {"column", "dtype"},
}
_FORMAT_ADVICE = (
    f'Known endings are {" ".join(FORMATS)} and those of source code; for others, set format (such as format = "text"),'
    " or for bare token ids dtype. Unpack an archive first, and save a pickle or a workbook in one of these formats."
)


def open_source(source: Source, state_dir: Path, validation: bool = False) -> Documents:
    """The source's training split, or its `validation_split`."""
    split = source.validation_split if validation else source.split
    path = Path(os.path.expanduser(source.path))
    try:
        if source.path.startswith(demo.PREFIX):
            _allow_keys(source, "built in", set())
            return demo.PythonTexts(source.path)
        if hub.is_saved_dataset(path):
            _allow_keys(source, "a save_to_disk folder", {"column", *_SPLIT_KEYS})
            return open_local(source, hub.saved_files(source, path, split), "saved", split, state_dir)
        if path.is_dir():
            return _open_files(source, folder_files(source, path, split), _SPLIT_KEYS, split, state_dir)
        if path.exists():
            return _open_files(source, [path], set(), split, state_dir)
        if any(mark in source.path for mark in "*?["):
            return _open_files(source, _matching_files(source, path, split), _SPLIT_KEYS, split, state_dir)
    except OSError as error:
        raise InputError(f"{source.label} cannot be read: {one_line(error)}") from error
    if suffix_of(source.path) in FORMATS or not _HUB_NAME.fullmatch(source.path):
        raise InputError(f"{source.label} does not exist: there is no {str(path.absolute())!r}.")
    streamed_keys = set() if source.streaming is False else {"separator", "quoting"}
    _allow_keys(source, "no local path", {"column", "subset", "revision", "sample_by", *_SPLIT_KEYS, *streamed_keys})
    return hub.open_hub(source, split, state_dir)


def _matching_files(source: Source, pattern: Path, split: str | None) -> list[Path]:
    """All of them, unless a split is asked for."""
    matches = sorted(path for path in map(Path, glob.glob(str(pattern), recursive=True)) if not path.is_dir())
    if not matches or not (source.split or source.validation_split):
        return matches
    root = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)))
    return [root / name for name in split_files(source, [path.relative_to(root) for path in matches], split)]


def _open_files(source: Source, paths: list[Path], keys: set[str], split: str | None, state_dir: Path) -> Documents:
    if not paths:
        raise InputError(f"{source.label} has no data files (looked in {os.getcwd()!r}). {_FORMAT_ADVICE}")
    given = source.format or (source.dtype and "tensor")
    formats = {given or format_of(path) or "": path for path in paths}
    if path := formats.get(""):
        raise InputError(f"the name of data file {str(path)!r} does not tell its format. {_FORMAT_ADVICE}")
    if len(formats) > 1:
        raise InputError(
            f"{source.label} has files of several formats, such as {[path.name for path in formats.values()]}. "
            "Choose one with a glob, such as 'folder/**/*.jsonl', and set split if it has splits. Or give each its own "
            "[[data]] table." + (' To read them all as source code, set format = "text".' if "text" in formats else "")
        )
    for path in paths:
        if path.exists() and not path.is_file():
            raise InputError(f"data file {str(path)!r} is a pipe or device, and cannot be read twice. Save it first.")
    [kind] = formats
    _allow_keys(source, f"local {kind} data", keys | _FORMAT_KEYS[kind])
    return open_local(source, paths, kind, split, state_dir)


def _allow_keys(source: Source, kind: str, keys: set[str]) -> None:
    """A key that would be ignored is a mistake about what will be read."""
    given = source.model_dump(exclude_defaults=True).keys() - _COMMON_KEYS - ({"quoting"} if source.quoting else set())
    if unused := sorted(given - keys):
        raise InputError(f"{source.label} is {kind}, so {' and '.join(unused)} would have no effect. Leave it out.")
