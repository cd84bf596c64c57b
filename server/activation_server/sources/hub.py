"""Hub data sets and `save_to_disk` folders. Only this module imports `datasets`, and only when it is needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import OfflineModeIsEnabled, RemoteEntryNotFoundError

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources import sae_lens
from activation_server.sources.documents import Document, Documents
from activation_server.sources.files import StreamedFiles
from activation_server.sources.formats import FORMATS, DataFile, suffix_of
from activation_server.sources.tables import IndexedDocuments
from activation_server.storage import hub_client, outages
from activation_server.storage.hub_client import HUB
from activation_server.storage.local_file import LocalFile

logger = logging.getLogger(__name__)

# Settings in a data set's card that change what its files mean, and that only `datasets` itself applies.
_CARD_SETTINGS = (
    *("field", "filters", "columns", "encoding", "keep_linebreaks"),
    *("header", "names", "column_names", "skiprows", "quoting", "quotechar", "escapechar", "comment"),
)


@dataclass(frozen=True)
class Listing:
    """One split of a hub data set at one commit. It is stored as a note, so a new field needs a default."""

    identity: str
    commit: str
    files: list[str]
    """hf:// addresses, or with `streaming = false` the paths of the downloaded copy."""
    separator: str | None = None
    """This and `sample_by` are the card's."""
    sample_by: str | None = None
    tokenizer: str | None = None
    """The one that SAELens's metadata names."""


class HubFiles(StreamedFiles):
    def __init__(self, source: Source, listing: Listing) -> None:
        card = {"separator": source.separator or listing.separator, "sample_by": source.sample_by or listing.sample_by}
        source = source.model_copy(update=card)
        warned: set[str] = set()
        files = [DataFile(url, FORMATS[suffix_of(url)], source, None, warned) for url in listing.files]
        super().__init__(files, listing.identity)
        self.listing, self.tokenizer = listing, listing.tokenizer


class HubTable(IndexedDocuments):
    def __init__(self, features: Any, source: Source, listing: Listing) -> None:
        from activation_server.sources.arrow_table import SavedTable  # It imports pyarrow.

        files = [LocalFile(Path(path), "downloaded file") for path in listing.files]
        self._table = SavedTable(features, files, source, listing.identity)
        self.identity, self.size, self.listing = listing.identity, self._table.size, listing
        self.tokenizer = listing.tokenizer

    def row(self, index: int) -> Document:
        return self._table.row(index)

    def length_range(self) -> tuple[int, int] | None:
        return self._table.length_range()


def is_saved_dataset(path: Path) -> bool:
    single = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return single or (path / "dataset_dict.json").is_file()


def load_saved(source: Source, path: Path, split: str | None) -> tuple[Any, list[Path]]:
    """One split of a `save_to_disk` folder, and its files."""
    datasets = _import_datasets(source)
    with _explained(f"{source.label} cannot be read as a save_to_disk folder"):
        dataset = datasets.load_from_disk(str(path.absolute()), keep_in_memory=False)
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_choose_split(source, split, list(dataset))]
    elif split not in (None, "train"):
        raise InputError(f"{source.label} was saved without splits, so it has no split {split!r}.")
    return dataset, [Path(file["filename"]) for file in dataset.cache_files]


def open_hub(source: Source, split: str | None) -> Documents:
    """`datasets` finds the files of the subset and split at one commit. Streaming them is left to our own readers,
    whose order no library version can change, and which can start at any file."""
    builder = _find_builder(source)
    if builder.repo_id is None:
        raise InputError(f"{source.label} is neither a local path nor a data set on the Hugging Face Hub.")
    identity = f"{source.path}@{builder.hash}/{builder.config.name}"  # A hub builder's hash is the commit.
    if not builder.config.data_files:
        _check_cached_copy(source, builder.hash, identity)
    tokenizer = _named_tokenizer(source, builder) if builder.config.data_files else None
    if not source.streaming:
        with _explained(f"{source.label} cannot be downloaded"):
            outages.retry(HUB, builder.download_and_prepare)
            splits = builder.as_dataset()
        split = _choose_split(source, split, list(splits))
        paths = [file["filename"] for file in splits[split].cache_files]
        listing = Listing(f"{identity}/{split}", builder.hash, paths, tokenizer=tokenizer)
        return HubTable(splits[split].features, source, listing)

    split = _choose_split(source, split, list(builder.config.data_files))
    urls = sorted(builder.config.data_files[split])
    card = _card_settings(builder.config)
    obstacles = [f"card's setting {name!r}" for name in _CARD_SETTINGS if name in card]
    obstacles += [f"file {url!r}" for url in urls if FORMATS.get(suffix_of(url)) in (None, "tensor")]
    if obstacles:
        raise InputError(f"{source.label} cannot be streamed, because of its {obstacles[0]}. Set streaming = false.")
    separator = card.get("delimiter") or card.get("sep")
    listing = Listing(f"{identity}/{split}", builder.hash, urls, separator, card.get("sample_by"), tokenizer)
    return HubFiles(source, listing)


def open_listed(source: Source, listing: Listing) -> Documents:
    """Asks the hub nothing."""
    hub_client.install()
    if source.streaming:
        return HubFiles(source, listing)
    datasets = _import_datasets(source)
    with _explained(f"the downloaded copy of {source.label} cannot be read"):
        features = datasets.Dataset.from_file(listing.files[0]).features
    return HubTable(features, source, listing)


def is_reachable(source: Source) -> bool:
    """A refusal is an answer too."""
    hub_client.install()
    try:
        with hub_client.without_waiting():
            HfApi().dataset_info(source.path, revision=source.revision)
    except Exception as error:
        return not isinstance(error, outages.GaveUp | OfflineModeIsEnabled)
    return True


def _find_builder(source: Source) -> Any:
    find = partial(_import_datasets(source).load_dataset_builder, source.path, source.subset, revision=source.revision)
    hub_client.install()
    if not source.streaming and not is_reachable(source):
        with suppress(Exception), hub_client.without_waiting():  # If nothing is downloaded, wait for the hub below.
            if not (builder := find()).config.data_files:
                return builder
    with _explained(
        f"{source.label} is not a local path, and cannot be opened on the Hugging Face Hub "
        "(a gated or private data set needs HF_TOKEN)"
    ):
        return find()  # Its requests wait. Its errors hide their causes, so none of them can be told to pass.


def _named_tokenizer(source: Source, builder: Any) -> str | None:
    download = partial(hf_hub_download, builder.repo_id, sae_lens.FILE_NAME, repo_type="dataset", revision=builder.hash)
    with _explained(f"the metadata of {source.label} cannot be read"), suppress(RemoteEntryNotFoundError):
        return sae_lens.tokenizer_in(Path(outages.retry(HUB, download)).read_bytes())
    return None


def _check_cached_copy(source: Source, commit: str, identity: str) -> None:
    """When the hub fails, `datasets` falls back on the copy that it downloaded last, whatever was asked for."""
    if source.streaming:
        raise InputError(f"{source.label} cannot be reached. To read the downloaded copy, set streaming = false.")
    if source.revision not in (None, commit):
        raise InputError(
            f"{source.label} cannot be reached, and the copy that was downloaded last is of commit {commit}, which is "
            f"not known to be revision {source.revision!r}. Start again when the hub is back, or to read that copy, "
            f'set revision = "{commit}".'
        )
    logger.warning("%s cannot be reached, so the copy that was downloaded last is read: %s.", source.label, identity)


def _card_settings(config: Any) -> dict[str, Any]:
    defaults = type(config)()
    names = (*_CARD_SETTINGS, "delimiter", "sep", "sample_by")
    return {name: getattr(config, name) for name in names if getattr(config, name, 0) != getattr(defaults, name, 0)}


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
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The errors of datasets, pyarrow and the hub share no base class.
        raise InputError(f"{problem}: {one_line(error)}") from error
