"""Opens the data: one epoch of training sequences, the validation split, and what decides them both.

sources -> documents in a seeded order -> one shard's -> sequencer -> mixing -> token log -> Corpus.train
"""

import logging
import math
from dataclasses import dataclass
from typing import Any

from activation_server.config import Config, Source
from activation_server.errors import InputError
from activation_server.sources.documents import Documents, Turn
from activation_server.sources.find import open_source
from activation_server.sources.hub import HubFiles
from activation_server.sources.tables import IndexedDocuments
from activation_server.sources.tensors import Tensors
from activation_server.storage.digests import digest_json
from activation_server.storage.notes import Note
from activation_server.storage.private_folder import close_old_folders
from activation_server.tokens.aligned_sequencer import AlignedSequencer, token_ids_refused
from activation_server.tokens.mixing import Mixer, SourceReader, order_key, shares
from activation_server.tokens.read_ahead import LoggedSequences
from activation_server.tokens.sequencer import Sequencer
from activation_server.tokens.sequences import Sequences
from activation_server.tokens.survey import Survey, check_ids, check_keys, needs_packing, survey
from activation_server.tokens.tally import epoch_progress, unread_shares
from activation_server.tokens.token_log import TokenLog
from activation_server.tokens.token_rows import TokenRows, segments_per_row
from activation_server.tokens.validation import HeldOut, hold_out, hold_out_once, interleave
from activation_server.tokens.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

TOKEN_ORDER_VERSION = 1
"""Raise it with any change to which sequences a config gives, their order, or their masks."""
CACHE_VERSION = 3
"""Part of the names of token logs and factors. Raise it with any change to how some record is read."""

BY_BYTES = "by bytes"
"""What `weight` resolves to where several sources have none."""

_READING_KEYS = {"repeat", "column", "separator", "sample_by", "truncate", "concatenate", "dtype", "template_args"}
_STATE_FOLDERS = ["tokens", "factors", "blocks", "sources", "surveys", "hub", "ray-home"]


@dataclass(frozen=True)
class Corpus:
    """All of a config's data, as sequences of token ids."""

    train: TokenRows | LoggedSequences
    """One epoch of one shard. With no other shards, a row's sequence id is an index into it."""
    validation: Sequences
    fingerprint: dict[str, Any]
    cache_name: str
    """Names whatever `state_dir` keeps about these sequences. It tells more of them apart than the fingerprint."""
    packing: bool
    """What the config's `packing` resolves to."""
    sources: list[Source]
    shuffles: list[str]
    """How far each source is mixed, in words."""

    def epoch_rows(self) -> tuple[int, bool] | None:
        """This shard's kept tokens in an epoch, and whether that is exact. None if a source's size is unknown.

        It never blocks, and any thread may call it.
        """
        is_exact, tallies = self.train.is_counted, self.train.tallies()
        if not is_exact and not any(source.weight for source in self.sources):  # Each is read to its end.
            parts = [tally.kept / tally.progress for tally in tallies if tally.progress]
            return (round(sum(parts)), False) if len(parts) == len(tallies) else None
        progress = 1 if is_exact else epoch_progress(self.sources, tallies)
        return (round(sum(tally.kept for tally in tallies) / progress), is_exact) if progress else None

    def counts(self) -> dict[str, int]:
        """Skipped documents and unserved tokens in the training data read so far, by cause."""
        return self.train.counts()

    def close(self) -> None:
        self.train.close()


def open_corpus(config: Config, vocabulary: Vocabulary, shard: int = 0) -> Corpus:
    _check(config, vocabulary)
    close_old_folders(config.state_dir, _STATE_FOLDERS)
    turn = Turn(shard, config.shards)
    training = [_open(config, vocabulary, source) for source in config.data]
    own_splits = {
        index: _open(config, vocabulary, source, validation=True)
        for index, source in enumerate(config.data)
        if source.validation_split and config.validation_rows
    }
    make_sequencer = AlignedSequencer if vocabulary.others else Sequencer
    sequencers = [make_sequencer(config, vocabulary, source, index) for index, source in enumerate(config.data)]
    surveys = [survey(config, vocabulary, *pair) for pair in zip(sequencers, training, strict=True)]
    for source, found in zip(config.data, surveys, strict=True):
        if vocabulary.others and "tokens" in found.kinds:
            raise token_ids_refused(source.label)
        check_keys(source, found, vocabulary)
    for index, documents in (*enumerate(training), *own_splits.items()):
        if not config.data[index].tokenizer and not documents.tokenizer:  # A named one was compared whole.
            is_training = documents is training[index]
            found = surveys[index] if is_training else survey(config, vocabulary, sequencers[index], documents)
            check_ids(config.data[index], found, config.models[config.tokenizer_model or 0].name)
    packing = any(map(needs_packing, config.data, surveys)) if config.packing is None else config.packing
    fingerprint = _fingerprint(config, vocabulary, training, own_splits, surveys)
    stamps = [documents.identity.stamps for documents in (*training, *own_splits.values())]
    cache_name = digest_json([CACHE_VERSION, fingerprint, vocabulary.chat_digest, stamps])

    mix = shares(config.weights or list(map(_size, config.data, training)))
    held = [
        _hold_out(config, cache_name, index, own_splits.get(index, training[index]), sequencers[index], quota)
        for index, share in enumerate(mix)
        if (quota := math.ceil(share * config.validation_rows))
    ]

    train: TokenRows | LoggedSequences
    [first, *others] = training
    is_alone = not others and not packing  # Packing needs all lengths, which a token log has at hand.
    if is_alone and isinstance(first, IndexedDocuments) and (segments := segments_per_row(first, sequencers[0])):
        rows_held = held[0].documents if held and not own_splits else 0
        train = TokenRows(first, sequencers[0], order_key(config.seed, 0, 0), segments, rows_held, turn)
    else:
        digests = {digest for part in held for digest in part.digests}
        readers = [
            SourceReader(documents, turn, sequencer, config.seed, digests)
            for documents, sequencer in zip(training, sequencers, strict=True)
        ]
        name = cache_name + (f"-{shard}" if config.shards > 1 else "")
        paths = [source.path for source in config.data]
        log = TokenLog(config.state_dir / "tokens" / name, paths, len(vocabulary.by_model))
        logger.info("Token log: %r, with %d sequences so far.", str(log.folder), log.length)
        train = LoggedSequences(Mixer(readers, config.weights), log, config.seq_len)
        try:
            train.count(len(readers))  # The mix opens with one sequence of each source.
        except BaseException:
            train.close()
            raise
    if others and config.weights:
        _log_unread(config.data, unread_shares(config.data, train.tallies()))
    shuffles = [documents.shuffle for documents in training]
    return Corpus(train, interleave(held, mix), fingerprint, cache_name, packing, config.data, shuffles)


def _size(source: Source, documents: Documents) -> int:
    """The bytes that decide the source's share, where no source has a weight."""
    if (size := documents.total_bytes()) is None:
        raise InputError(
            f"the size of {source.label} is not known until it has been streamed, so it cannot decide its share. Give "
            "the [[data]] tables a weight each: weight = 1 in all of them means equal shares of the tokens."
        )
    return max(1, size)


def _log_unread(sources: list[Source], unread: list[float | None]) -> None:
    for source, share in zip(sources, unread, strict=True):
        if share is None and not source.repeat:
            logger.info("The epoch ends when a source runs out, so %s may not be read to its end.", source.label)
        elif share and share >= 0.005:
            logger.info("At these weights, about %.0f%% of %s will not be read.", 100 * share, source.label)


def _open(config: Config, vocabulary: Vocabulary, source: Source, validation: bool = False) -> Documents:
    documents = open_source(source, config.state_dir, validation)
    if isinstance(documents, Tensors):
        documents.divide_flat(config.seq_len, vocabulary.bos)
    named = documents.tokenizer
    if named and not source.tokenizer and named != config.models[0].name:
        labelled = source.model_copy(update={"tokenizer": named})
        try:
            vocabulary.check_source(labelled, config.trust_remote_code)
        except InputError as error:
            raise InputError(
                f"the sae_lens.json of {source.label} names the tokenizer {named!r}, and {error} If that tokenizer has "
                "another name here, or the file is wrong, set tokenizer to the one that made the ids."
            ) from error
    return documents


def _hold_out(
    config: Config, cache_name: str, index: int, documents: Documents, sequencer: Sequencer, quota: int
) -> HeldOut:
    key = order_key(config.seed, index, 0)
    if not isinstance(documents, HubFiles):
        return hold_out(documents, sequencer, key, quota)
    return hold_out_once(documents, sequencer, key, quota, Note(config.state_dir, "validation", [cache_name, index]))


def _check(config: Config, vocabulary: Vocabulary) -> None:
    if all(source.repeat for source in config.data):
        raise InputError(
            "every [[data]] table has repeat = true, so an epoch would never end. "
            'Take it off one of them, and set epochs = "forever" for an endless stream.'
        )
    if unknown := [token for token in config.drop_token_ids if token >= vocabulary.size]:
        raise InputError(f"drop_token_ids lists {unknown[0]}, but the models' ids are 0 to {vocabulary.size - 1}.")
    for source in config.data:
        vocabulary.check_source(source, config.trust_remote_code)


def _fingerprint(
    config: Config,
    vocabulary: Vocabulary,
    training: list[Documents],
    own_splits: dict[int, Documents],
    surveys: list[Survey],
) -> dict[str, Any]:
    fields = {
        "token_order_version": TOKEN_ORDER_VERSION,
        **vocabulary.fingerprint(),
        **config.model_dump(include={"seq_len", "seed", "skip_positions", "validation_rows"}),
        **config.model_dump(include={"shards", "tokenizer_model"}, exclude_defaults=True),
        "drop_token_ids": sorted(set(config.drop_token_ids)),
    }
    for index, source in enumerate(config.data):
        # Defaults are left out, so that a key added in a later release does not void saved positions.
        documents = training[index]
        own: dict[str, Any] = {"content": documents.identity.content}
        own["weight"] = config.weights[index] if config.weights else BY_BYTES
        own |= source.model_dump(include=_READING_KEYS, exclude_defaults=True) | dict(documents.resolved)
        if not config.weights:  # The sizes decide the mix, and `streaming` changes how they are measured.
            own["bytes"] = documents.total_bytes()
        if source.quoting is False:
            own["quoting"] = False
        if documents.identity.digest:
            own["digest"] = documents.identity.digest
        if source.roles:
            own["roles"] = sorted(set(source.roles))
        if surveys[index].reading:
            own |= {"reading": surveys[index].reading, "tokenizers": vocabulary.chat_digest}
        if index in own_splits:
            content, digest, _ = own_splits[index].identity
            own |= {"validation_content": content, **own_splits[index].resolved}
            own |= {"validation_digest": digest} if digest else {}
        fields |= {f"data[{index}].{name}": value for name, value in own.items()}
    return fields
