from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Split(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SPLIT_TRAIN: _ClassVar[Split]
    SPLIT_VALIDATION: _ClassVar[Split]
SPLIT_TRAIN: Split
SPLIT_VALIDATION: Split

class Position(_message.Message):
    __slots__ = ("epoch", "page", "offset", "row")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    page: int
    offset: int
    row: int
    def __init__(self, epoch: _Optional[int] = ..., page: _Optional[int] = ..., offset: _Optional[int] = ..., row: _Optional[int] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("fingerprint", "factors")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: _containers.ScalarMap[str, str]
    factors: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, fingerprint: _Optional[_Mapping[str, str]] = ..., factors: _Optional[_Iterable[float]] = ...) -> None: ...

class Site(_message.Message):
    __slots__ = ("model", "hook", "width")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    HOOK_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    model: str
    hook: str
    width: int
    def __init__(self, model: _Optional[str] = ..., hook: _Optional[str] = ..., width: _Optional[int] = ...) -> None: ...

class Info(_message.Message):
    __slots__ = ("sites", "d_model", "batch_size", "identity", "config", "validation_rows", "mean", "std", "server_version", "roles", "epochs")
    SITES_FIELD_NUMBER: _ClassVar[int]
    D_MODEL_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_ROWS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    ROLES_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    sites: _containers.RepeatedCompositeFieldContainer[Site]
    d_model: int
    batch_size: int
    identity: Identity
    config: str
    validation_rows: int
    mean: bytes
    std: bytes
    server_version: str
    roles: _containers.RepeatedScalarFieldContainer[str]
    epochs: int
    def __init__(self, sites: _Optional[_Iterable[_Union[Site, _Mapping]]] = ..., d_model: _Optional[int] = ..., batch_size: _Optional[int] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., config: _Optional[str] = ..., validation_rows: _Optional[int] = ..., mean: _Optional[bytes] = ..., std: _Optional[bytes] = ..., server_version: _Optional[str] = ..., roles: _Optional[_Iterable[str]] = ..., epochs: _Optional[int] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("reason", "healthy")
    REASON_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_FIELD_NUMBER: _ClassVar[int]
    reason: str
    healthy: bool
    def __init__(self, reason: _Optional[str] = ..., healthy: bool = ...) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ("expected", "start", "is_brief", "earlier")
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    IS_BRIEF_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    expected: Identity
    start: Position
    is_brief: bool
    earlier: Identity
    def __init__(self, expected: _Optional[_Union[Identity, _Mapping]] = ..., start: _Optional[_Union[Position, _Mapping]] = ..., is_brief: bool = ..., earlier: _Optional[_Union[Identity, _Mapping]] = ...) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ("info", "waiting", "changes")
    INFO_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    info: Info
    waiting: Waiting
    changes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, info: _Optional[_Union[Info, _Mapping]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., changes: _Optional[_Iterable[str]] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("subscribe", "credit", "ring_attached", "begin", "take", "end", "direct_attached")
    SUBSCRIBE_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    RING_ATTACHED_FIELD_NUMBER: _ClassVar[int]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DIRECT_ATTACHED_FIELD_NUMBER: _ClassVar[int]
    subscribe: Subscribe
    credit: Credit
    ring_attached: RingAttached
    begin: Begin
    take: Take
    end: End
    direct_attached: DirectAttached
    def __init__(self, subscribe: _Optional[_Union[Subscribe, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., ring_attached: _Optional[_Union[RingAttached, _Mapping]] = ..., begin: _Optional[_Union[Begin, _Mapping]] = ..., take: _Optional[_Union[Take, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., direct_attached: _Optional[_Union[DirectAttached, _Mapping]] = ...) -> None: ...

class Subscribe(_message.Message):
    __slots__ = ("name", "split", "batch_size", "sites", "rank", "world_size", "start", "expected", "may_skip", "wants_ring", "share", "client_id", "wants_direct", "wants_runs", "keeps_last_rows", "earlier_rows", "max_rows")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    MAY_SKIP_FIELD_NUMBER: _ClassVar[int]
    WANTS_RING_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    WANTS_DIRECT_FIELD_NUMBER: _ClassVar[int]
    WANTS_RUNS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_LAST_ROWS_FIELD_NUMBER: _ClassVar[int]
    EARLIER_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    name: str
    split: Split
    batch_size: int
    sites: _containers.RepeatedScalarFieldContainer[int]
    rank: int
    world_size: int
    start: Position
    expected: Identity
    may_skip: bool
    wants_ring: bool
    share: Share
    client_id: bytes
    wants_direct: bool
    wants_runs: bool
    keeps_last_rows: bool
    earlier_rows: int
    max_rows: int
    def __init__(self, name: _Optional[str] = ..., split: _Optional[_Union[Split, str]] = ..., batch_size: _Optional[int] = ..., sites: _Optional[_Iterable[int]] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., start: _Optional[_Union[Position, _Mapping]] = ..., expected: _Optional[_Union[Identity, _Mapping]] = ..., may_skip: bool = ..., wants_ring: bool = ..., share: _Optional[_Union[Share, _Mapping]] = ..., client_id: _Optional[bytes] = ..., wants_direct: bool = ..., wants_runs: bool = ..., keeps_last_rows: bool = ..., earlier_rows: _Optional[int] = ..., max_rows: _Optional[int] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("shard", "trainer_id")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    TRAINER_ID_FIELD_NUMBER: _ClassVar[int]
    shard: int
    trainer_id: int
    def __init__(self, shard: _Optional[int] = ..., trainer_id: _Optional[int] = ...) -> None: ...

class Begin(_message.Message):
    __slots__ = ("start",)
    START_FIELD_NUMBER: _ClassVar[int]
    start: Position
    def __init__(self, start: _Optional[_Union[Position, _Mapping]] = ...) -> None: ...

class Take(_message.Message):
    __slots__ = ("pass_over", "rows", "waited_seconds")
    PASS_OVER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    pass_over: int
    rows: int
    waited_seconds: float
    def __init__(self, pass_over: _Optional[int] = ..., rows: _Optional[int] = ..., waited_seconds: _Optional[float] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("batches", "waited_seconds")
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    batches: int
    waited_seconds: float
    def __init__(self, batches: _Optional[int] = ..., waited_seconds: _Optional[float] = ...) -> None: ...

class RingAttached(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DirectAttached(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("chunk", "header", "started", "waiting", "end", "shards", "offer")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    header: BatchHeader
    started: Started
    waiting: Waiting
    end: End
    shards: Shards
    offer: Offer
    def __init__(self, chunk: _Optional[bytes] = ..., header: _Optional[_Union[BatchHeader, _Mapping]] = ..., started: _Optional[_Union[Started, _Mapping]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., shards: _Optional[_Union[Shards, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ...) -> None: ...

class Shards(_message.Message):
    __slots__ = ("addresses",)
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("runs", "last")
    class Run(_message.Message):
        __slots__ = ("start", "rows", "skipped_rows")
        START_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
        start: Position
        rows: int
        skipped_rows: int
        def __init__(self, start: _Optional[_Union[Position, _Mapping]] = ..., rows: _Optional[int] = ..., skipped_rows: _Optional[int] = ...) -> None: ...
    RUNS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[Offer.Run]
    last: bool
    def __init__(self, runs: _Optional[_Iterable[_Union[Offer.Run, _Mapping]]] = ..., last: bool = ...) -> None: ...

class Started(_message.Message):
    __slots__ = ("info", "prefetch", "ring", "start", "direct")
    INFO_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    RING_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    info: Info
    prefetch: int
    ring: RingOffer
    start: Position
    direct: DirectOffer
    def __init__(self, info: _Optional[_Union[Info, _Mapping]] = ..., prefetch: _Optional[int] = ..., ring: _Optional[_Union[RingOffer, _Mapping]] = ..., start: _Optional[_Union[Position, _Mapping]] = ..., direct: _Optional[_Union[DirectOffer, _Mapping]] = ...) -> None: ...

class RingOffer(_message.Message):
    __slots__ = ("socket_id", "secret")
    SOCKET_ID_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    socket_id: bytes
    secret: bytes
    def __init__(self, socket_id: _Optional[bytes] = ..., secret: _Optional[bytes] = ...) -> None: ...

class DirectOffer(_message.Message):
    __slots__ = ("port", "secret", "reply")
    PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    port: int
    secret: bytes
    reply: bytes
    def __init__(self, port: _Optional[int] = ..., secret: _Optional[bytes] = ..., reply: _Optional[bytes] = ...) -> None: ...

class BatchHeader(_message.Message):
    __slots__ = ("start", "end", "rows", "payload_bytes", "token_ids", "sequences", "positions", "skipped_rows", "ring_slot", "source_indices", "roles", "runs")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    RING_SLOT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_INDICES_FIELD_NUMBER: _ClassVar[int]
    ROLES_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    start: Position
    end: Position
    rows: int
    payload_bytes: int
    token_ids: bytes
    sequences: bytes
    positions: bytes
    skipped_rows: int
    ring_slot: int
    source_indices: bytes
    roles: bytes
    runs: _containers.RepeatedCompositeFieldContainer[Offer.Run]
    def __init__(self, start: _Optional[_Union[Position, _Mapping]] = ..., end: _Optional[_Union[Position, _Mapping]] = ..., rows: _Optional[int] = ..., payload_bytes: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., sequences: _Optional[bytes] = ..., positions: _Optional[bytes] = ..., skipped_rows: _Optional[int] = ..., ring_slot: _Optional[int] = ..., source_indices: _Optional[bytes] = ..., roles: _Optional[bytes] = ..., runs: _Optional[_Iterable[_Union[Offer.Run, _Mapping]]] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("rows_left_out",)
    ROWS_LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    rows_left_out: int
    def __init__(self, rows_left_out: _Optional[int] = ...) -> None: ...

class GetSequenceRequest(_message.Message):
    __slots__ = ("expected", "sequence")
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    expected: Identity
    sequence: int
    def __init__(self, expected: _Optional[_Union[Identity, _Mapping]] = ..., sequence: _Optional[int] = ...) -> None: ...

class GetSequenceResponse(_message.Message):
    __slots__ = ("token_ids", "tokens", "text", "source", "waiting", "others")
    class Other(_message.Message):
        __slots__ = ("token_ids", "tokens", "text", "row_positions", "positions")
        TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        ROW_POSITIONS_FIELD_NUMBER: _ClassVar[int]
        POSITIONS_FIELD_NUMBER: _ClassVar[int]
        token_ids: _containers.RepeatedScalarFieldContainer[int]
        tokens: _containers.RepeatedScalarFieldContainer[str]
        text: str
        row_positions: _containers.RepeatedScalarFieldContainer[int]
        positions: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[str]] = ..., text: _Optional[str] = ..., row_positions: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[str]
    text: str
    source: str
    waiting: Waiting
    others: _containers.RepeatedCompositeFieldContainer[GetSequenceResponse.Other]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[str]] = ..., text: _Optional[str] = ..., source: _Optional[str] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., others: _Optional[_Iterable[_Union[GetSequenceResponse.Other, _Mapping]]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("text", "conversation", "tokens")
    class Conversation(_message.Message):
        __slots__ = ("record", "template_args")
        RECORD_FIELD_NUMBER: _ClassVar[int]
        TEMPLATE_ARGS_FIELD_NUMBER: _ClassVar[int]
        record: str
        template_args: str
        def __init__(self, record: _Optional[str] = ..., template_args: _Optional[str] = ...) -> None: ...
    class Tokens(_message.Message):
        __slots__ = ("ids",)
        IDS_FIELD_NUMBER: _ClassVar[int]
        ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    text: str
    conversation: Prompt.Conversation
    tokens: Prompt.Tokens
    def __init__(self, text: _Optional[str] = ..., conversation: _Optional[_Union[Prompt.Conversation, _Mapping]] = ..., tokens: _Optional[_Union[Prompt.Tokens, _Mapping]] = ...) -> None: ...

class GetActivationsRequest(_message.Message):
    __slots__ = ("expected", "prompts")
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    expected: Identity
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    def __init__(self, expected: _Optional[_Union[Identity, _Mapping]] = ..., prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ...) -> None: ...

class GetActivationsResponse(_message.Message):
    __slots__ = ("answers", "factors", "widths", "waiting")
    class Answer(_message.Message):
        __slots__ = ("token_ids", "tokens", "activations", "roles", "served", "warnings")
        TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
        ROLES_FIELD_NUMBER: _ClassVar[int]
        SERVED_FIELD_NUMBER: _ClassVar[int]
        WARNINGS_FIELD_NUMBER: _ClassVar[int]
        token_ids: _containers.RepeatedScalarFieldContainer[int]
        tokens: _containers.RepeatedScalarFieldContainer[str]
        activations: bytes
        roles: bytes
        served: bytes
        warnings: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[str]] = ..., activations: _Optional[bytes] = ..., roles: _Optional[bytes] = ..., served: _Optional[bytes] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[GetActivationsResponse.Answer]
    factors: _containers.RepeatedScalarFieldContainer[float]
    widths: _containers.RepeatedScalarFieldContainer[int]
    waiting: Waiting
    def __init__(self, answers: _Optional[_Iterable[_Union[GetActivationsResponse.Answer, _Mapping]]] = ..., factors: _Optional[_Iterable[float]] = ..., widths: _Optional[_Iterable[int]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ...) -> None: ...

class GetSequencesRequest(_message.Message):
    __slots__ = ("expected", "sequences", "sites")
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    expected: Identity
    sequences: _containers.RepeatedScalarFieldContainer[int]
    sites: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, expected: _Optional[_Union[Identity, _Mapping]] = ..., sequences: _Optional[_Iterable[int]] = ..., sites: _Optional[_Iterable[int]] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("id", "source_index", "token_ids", "roles", "served", "activations")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ROLES_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    id: int
    source_index: int
    token_ids: bytes
    roles: bytes
    served: bytes
    activations: bytes
    def __init__(self, id: _Optional[int] = ..., source_index: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., roles: _Optional[bytes] = ..., served: _Optional[bytes] = ..., activations: _Optional[bytes] = ...) -> None: ...

class GetSequencesResponse(_message.Message):
    __slots__ = ("sequences", "waiting")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    waiting: Waiting
    def __init__(self, sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("expected", "sequences", "sites", "ablates_with_mean", "upload", "name", "sequences_before", "sequences_in_all", "prompts")
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    ABLATES_WITH_MEAN_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_IN_ALL_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    expected: Identity
    sequences: _containers.RepeatedScalarFieldContainer[int]
    sites: _containers.RepeatedScalarFieldContainer[int]
    ablates_with_mean: bool
    upload: bytes
    name: str
    sequences_before: int
    sequences_in_all: int
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    def __init__(self, expected: _Optional[_Union[Identity, _Mapping]] = ..., sequences: _Optional[_Iterable[int]] = ..., sites: _Optional[_Iterable[int]] = ..., ablates_with_mean: bool = ..., upload: _Optional[bytes] = ..., name: _Optional[str] = ..., sequences_before: _Optional[int] = ..., sequences_in_all: _Optional[int] = ..., prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ...) -> None: ...

class NextTokens(_message.Message):
    __slots__ = ("tokens", "token_ids", "log_probs")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[str]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    log_probs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tokens: _Optional[_Iterable[str]] = ..., token_ids: _Optional[_Iterable[int]] = ..., log_probs: _Optional[_Iterable[float]] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("id", "values", "clean", "spliced")
    ID_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CLEAN_FIELD_NUMBER: _ClassVar[int]
    SPLICED_FIELD_NUMBER: _ClassVar[int]
    id: int
    values: bytes
    clean: _containers.RepeatedCompositeFieldContainer[NextTokens]
    spliced: _containers.RepeatedCompositeFieldContainer[NextTokens]
    def __init__(self, id: _Optional[int] = ..., values: _Optional[bytes] = ..., clean: _Optional[_Iterable[_Union[NextTokens, _Mapping]]] = ..., spliced: _Optional[_Iterable[_Union[NextTokens, _Mapping]]] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("sequences", "waiting")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[Scores]
    waiting: Waiting
    def __init__(self, sequences: _Optional[_Iterable[_Union[Scores, _Mapping]]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("state", "harvested_rows", "harvested_rows_per_second", "sent_rows", "sent_rows_per_second", "dropped", "memory_bytes", "passes", "trainers", "bottleneck", "shards", "models", "hooks", "sources", "roles", "epochs", "epoch_rows", "epoch_is_exact", "evaluations", "departed", "outliers")
    class Pass(_message.Message):
        __slots__ = ("first_row", "end_row", "window_bytes", "buffer_fill", "trainers", "shard")
        FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
        END_ROW_FIELD_NUMBER: _ClassVar[int]
        WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
        BUFFER_FILL_FIELD_NUMBER: _ClassVar[int]
        TRAINERS_FIELD_NUMBER: _ClassVar[int]
        SHARD_FIELD_NUMBER: _ClassVar[int]
        first_row: int
        end_row: int
        window_bytes: int
        buffer_fill: float
        trainers: int
        shard: int
        def __init__(self, first_row: _Optional[int] = ..., end_row: _Optional[int] = ..., window_bytes: _Optional[int] = ..., buffer_fill: _Optional[float] = ..., trainers: _Optional[int] = ..., shard: _Optional[int] = ...) -> None: ...
    class Shard(_message.Message):
        __slots__ = ("address", "state", "harvested_rows_per_second", "restarts")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        HARVESTED_ROWS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        RESTARTS_FIELD_NUMBER: _ClassVar[int]
        address: str
        state: str
        harvested_rows_per_second: float
        restarts: int
        def __init__(self, address: _Optional[str] = ..., state: _Optional[str] = ..., harvested_rows_per_second: _Optional[float] = ..., restarts: _Optional[int] = ...) -> None: ...
    class Part(_message.Message):
        __slots__ = ("name", "rows", "share")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        SHARE_FIELD_NUMBER: _ClassVar[int]
        name: str
        rows: int
        share: float
        def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., share: _Optional[float] = ...) -> None: ...
    class Outlier(_message.Message):
        __slots__ = ("token", "site", "rows")
        TOKEN_FIELD_NUMBER: _ClassVar[int]
        SITE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        token: str
        site: int
        rows: int
        def __init__(self, token: _Optional[str] = ..., site: _Optional[int] = ..., rows: _Optional[int] = ...) -> None: ...
    class Evaluation(_message.Message):
        __slots__ = ("name", "sequences", "done")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SEQUENCES_FIELD_NUMBER: _ClassVar[int]
        DONE_FIELD_NUMBER: _ClassVar[int]
        name: str
        sequences: int
        done: int
        def __init__(self, name: _Optional[str] = ..., sequences: _Optional[int] = ..., done: _Optional[int] = ...) -> None: ...
    class Trainer(_message.Message):
        __slots__ = ("name", "peer", "split", "position", "lag_rows", "rows_per_second", "skipped_rows", "bottleneck", "detached", "shared_memory", "id", "waiting", "world_size", "rows", "max_rows", "share_done", "seconds_left", "finished", "seconds_gone", "direct")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PEER_FIELD_NUMBER: _ClassVar[int]
        SPLIT_FIELD_NUMBER: _ClassVar[int]
        POSITION_FIELD_NUMBER: _ClassVar[int]
        LAG_ROWS_FIELD_NUMBER: _ClassVar[int]
        ROWS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
        BOTTLENECK_FIELD_NUMBER: _ClassVar[int]
        DETACHED_FIELD_NUMBER: _ClassVar[int]
        SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        WAITING_FIELD_NUMBER: _ClassVar[int]
        WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
        SHARE_DONE_FIELD_NUMBER: _ClassVar[int]
        SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
        FINISHED_FIELD_NUMBER: _ClassVar[int]
        SECONDS_GONE_FIELD_NUMBER: _ClassVar[int]
        DIRECT_FIELD_NUMBER: _ClassVar[int]
        name: str
        peer: str
        split: Split
        position: Position
        lag_rows: int
        rows_per_second: float
        skipped_rows: int
        bottleneck: str
        detached: bool
        shared_memory: bool
        id: int
        waiting: str
        world_size: int
        rows: int
        max_rows: int
        share_done: float
        seconds_left: float
        finished: bool
        seconds_gone: float
        direct: bool
        def __init__(self, name: _Optional[str] = ..., peer: _Optional[str] = ..., split: _Optional[_Union[Split, str]] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., lag_rows: _Optional[int] = ..., rows_per_second: _Optional[float] = ..., skipped_rows: _Optional[int] = ..., bottleneck: _Optional[str] = ..., detached: bool = ..., shared_memory: bool = ..., id: _Optional[int] = ..., waiting: _Optional[str] = ..., world_size: _Optional[int] = ..., rows: _Optional[int] = ..., max_rows: _Optional[int] = ..., share_done: _Optional[float] = ..., seconds_left: _Optional[float] = ..., finished: bool = ..., seconds_gone: _Optional[float] = ..., direct: bool = ...) -> None: ...
    class DroppedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MemoryBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    HARVESTED_ROWS_FIELD_NUMBER: _ClassVar[int]
    HARVESTED_ROWS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    SENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    SENT_ROWS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    BOTTLENECK_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ROLES_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_IS_EXACT_FIELD_NUMBER: _ClassVar[int]
    EVALUATIONS_FIELD_NUMBER: _ClassVar[int]
    DEPARTED_FIELD_NUMBER: _ClassVar[int]
    OUTLIERS_FIELD_NUMBER: _ClassVar[int]
    state: str
    harvested_rows: int
    harvested_rows_per_second: float
    sent_rows: int
    sent_rows_per_second: float
    dropped: _containers.ScalarMap[str, int]
    memory_bytes: _containers.ScalarMap[str, int]
    passes: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Pass]
    trainers: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Trainer]
    bottleneck: str
    shards: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Shard]
    models: _containers.RepeatedScalarFieldContainer[str]
    hooks: _containers.RepeatedScalarFieldContainer[str]
    sources: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Part]
    roles: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Part]
    epochs: int
    epoch_rows: int
    epoch_is_exact: bool
    evaluations: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Evaluation]
    departed: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Trainer]
    outliers: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Outlier]
    def __init__(self, state: _Optional[str] = ..., harvested_rows: _Optional[int] = ..., harvested_rows_per_second: _Optional[float] = ..., sent_rows: _Optional[int] = ..., sent_rows_per_second: _Optional[float] = ..., dropped: _Optional[_Mapping[str, int]] = ..., memory_bytes: _Optional[_Mapping[str, int]] = ..., passes: _Optional[_Iterable[_Union[GetStatusResponse.Pass, _Mapping]]] = ..., trainers: _Optional[_Iterable[_Union[GetStatusResponse.Trainer, _Mapping]]] = ..., bottleneck: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[GetStatusResponse.Shard, _Mapping]]] = ..., models: _Optional[_Iterable[str]] = ..., hooks: _Optional[_Iterable[str]] = ..., sources: _Optional[_Iterable[_Union[GetStatusResponse.Part, _Mapping]]] = ..., roles: _Optional[_Iterable[_Union[GetStatusResponse.Part, _Mapping]]] = ..., epochs: _Optional[int] = ..., epoch_rows: _Optional[int] = ..., epoch_is_exact: bool = ..., evaluations: _Optional[_Iterable[_Union[GetStatusResponse.Evaluation, _Mapping]]] = ..., departed: _Optional[_Iterable[_Union[GetStatusResponse.Trainer, _Mapping]]] = ..., outliers: _Optional[_Iterable[_Union[GetStatusResponse.Outlier, _Mapping]]] = ...) -> None: ...
