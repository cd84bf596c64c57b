"""Hub data sets and `save_to_disk` folders. Only this module imports `datasets`, and only when it is needed."""

import dataclasses
import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub.errors import RevisionNotFoundError

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources import sae_lens
from activation_server.sources.documents import Documents, Identity
from activation_server.sources.files import StreamedFiles
from activation_server.sources.formats import DataFile, format_of
from activation_server.sources.local import open_local, resolve_text_keys
from activation_server.sources.signatures import check_signature
from activation_server.storage import hub_files, outages, revisions
from activation_server.storage.local_file import LocalFile

_CARD_FILES = ["README.md", ".huggingface.yaml", "dataset_infos.json", ".gitattributes", sae_lens.FILE_NAME]
# Settings in a data set's card that change what its files mean, and that only `datasets` itself applies.
_CARD_SETTINGS = (
    *("field", "filters", "columns", "encoding", "keep_linebreaks"),
    *("header", "names", "column_names", "skiprows", "quoting", "quotechar", "escapechar", "comment"),
)


@dataclasses.dataclass(frozen=True)
class _Split:
    """One split of a hub data set at one commit, as its card describes it."""

    commit: str
    name: str
    """The subset and the split."""
    sizes: dict[str, int]
    """Of its files, by path, in the order of `datasets`."""
    format: str
    """The name of the builder that `datasets` would use."""
    settings: dict[str, Any]
    """Those of the builder that the card changes."""
    tokenizer: str | None
    """The one that SAELens's metadata names."""


class HubFiles(StreamedFiles):
    """A hub data set, streamed by our own readers. They can start at any file, and no library changes their order."""


def is_saved_dataset(path: Path) -> bool:
    single = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return single or (path / "dataset_dict.json").is_file()


def saved_files(source: Source, path: Path, split: str | None) -> list[Path]:
    """The Arrow files of one split of a `save_to_disk` folder."""
    datasets = _import_datasets(source)
    try:
        dataset = datasets.load_from_disk(str(path.absolute()), keep_in_memory=False)
    except Exception as error:  # The errors of datasets and pyarrow share no base class.
        for file in sorted(path.glob("**/*.arrow")):
            check_signature(LocalFile(file, "data file"), "arrow")
        raise InputError(f"{source.label} cannot be read as a save_to_disk folder: {one_line(error)}") from error
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_choose_split(source, split, list(dataset))]
    elif split not in (None, "train"):
        raise InputError(f"{source.label} was saved without splits, so it has no split {split!r}.")
    if not dataset.cache_files:
        raise InputError(f"{source.label} has no rows.")
    return [Path(file["filename"]) for file in dataset.cache_files]


def open_hub(source: Source, split: str | None, state_dir: Path) -> Documents:
    _import_datasets(source)
    with _explained(
        f"{source.label} is not a local path (there is no {str(Path(source.path).absolute())!r}), and cannot be opened "
        "on the Hugging Face Hub",
        source,
    ):
        found = _find_split(source, split)
    if split == source.split:
        revisions.suggest_pin(source.label, "revision", source.revision, found.commit)
    # A card's `sample_by` is the data set's own, so it is not in the fingerprint.
    is_text = found.format == "text" and (source.sample_by or "sample_by" not in found.settings)
    resolved = resolve_text_keys(source) if is_text else {}
    if source.streaming is False:
        with _explained(f"{source.label} cannot be downloaded", source):
            documents = _download(source, found, state_dir)
        resolved["streaming"] = False
    else:
        documents = _stream(source, found)
    documents.identity = Identity(f"{source.path}@{found.commit}/{found.name}")
    documents.resolved, documents.tokenizer = resolved, found.tokenizer
    return documents


def _find_split(source: Source, split: str | None) -> _Split:
    """`datasets` chooses the files in a local outline of the repository: its card, and an empty file for each other."""
    commit = hub_files.resolve(source.path, source.revision, "dataset")
    archives = ["*.zip"] if source.streaming is False else []  # Their format is told by what they hold.
    snapshot = hub_files.download(source.path, commit, _CARD_FILES + archives, "dataset")
    sizes = hub_files.file_sizes(source.path, commit)
    with tempfile.TemporaryDirectory() as temporary:
        outline = Path(temporary, PurePosixPath(source.path).name).resolve()
        for name in sizes:
            (outline / name).parent.mkdir(parents=True, exist_ok=True)
            if (snapshot / name).exists():
                (outline / name).symlink_to(snapshot / name)
            else:
                (outline / name).touch()
        builder = _import_datasets(source).load_dataset_builder(str(outline), source.subset, cache_dir=temporary)
    config = builder.config
    split = _choose_split(source, split, list(config.data_files))
    paths = [Path(file).relative_to(outline).as_posix() for file in config.data_files[split]]
    names = {field.name for field in dataclasses.fields(config)}
    names -= {"name", "version", "data_dir", "data_files", "description"}
    defaults = type(config)()
    settings = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(defaults, name)}
    metadata = snapshot / sae_lens.FILE_NAME
    tokenizer = sae_lens.tokenizer_in(metadata.read_bytes()) if metadata.exists() else None
    settings |= {"features": builder.info.features}
    return _Split(
        commit, f"{config.name}/{split}", {path: sizes[path] for path in paths}, builder.name, settings, tokenizer
    )


def _stream(source: Source, split: _Split) -> Documents:
    formats = {path: format_of(PurePosixPath(path)) for path in sorted(split.sizes)}
    obstacles = [f"card's setting {name!r}" for name in _CARD_SETTINGS if name in split.settings]
    obstacles += [f"file {path!r}" for path, kind in formats.items() if kind in (None, "tensor")]
    if obstacles:
        raise InputError(f"{source.label} cannot be streamed, because of its {obstacles[0]}. Set streaming = false.")
    card = {"separator": split.settings.get("delimiter") or split.settings.get("sep")}
    card["sample_by"] = split.settings.get("sample_by")
    source = source.model_copy(update={key: getattr(source, key) or value for key, value in card.items()})
    files = []
    for path, kind in formats.items():
        open_raw = partial(hub_files.RemoteFile, source.path, split.commit, path, split.sizes[path])
        name = f"hf://datasets/{source.path}@{split.commit}/{path}"
        files.append(DataFile(name, str(kind), source, split.sizes[path], open_raw))
    return HubFiles(files)


def _download(source: Source, split: _Split, state_dir: Path) -> Documents:
    from activation_server.sources.saved_table import SavedTable

    snapshot = hub_files.download(source.path, split.commit, list(map(glob.escape, split.sizes)), "dataset")
    paths, settings = [snapshot / path for path in split.sizes], dict(split.settings)
    if split.format == "text" and source.sample_by:
        settings["sample_by"] = source.sample_by
    elif split.format == "text" and "sample_by" not in settings:  # `datasets` has no running text.
        return open_local(source, paths, "text", split.name, state_dir)
    patterns = [glob.escape(str(path)) for path in paths]
    dataset = _import_datasets(source).load_dataset(split.format, data_files=patterns, split="train", **settings)
    return SavedTable([LocalFile(Path(file["filename"]), "downloaded file") for file in dataset.cache_files], source)


def _choose_split(source: Source, split: str | None, splits: list[Any]) -> str:
    split = split or "train"
    names = [str(name) for name in splits]
    if split not in names:
        raise InputError(f"{source.label} has no split {split!r}. Its splits are {names}.")
    return split


def _import_datasets(source: Source) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{source.label} is not a plain local file, so it needs the datasets package: pip install datasets"
        ) from error
    return datasets


@contextmanager
def _explained(problem: str, source: Source) -> Iterator[None]:
    try:
        yield
    except RevisionNotFoundError as error:
        raise InputError(f"{source.label} has no revision {source.revision!r}.") from error
    except outages.GaveUp as error:
        raise outages.GaveUp(f"{problem}: {error}") from error
    except InputError:
        raise
    except Exception as error:  # The errors of datasets, pyarrow and the hub share no base class.
        raise InputError(f"{problem} (a gated or private data set needs HF_TOKEN): {one_line(error)}") from error
