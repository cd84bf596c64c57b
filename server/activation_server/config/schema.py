"""The config's tables and keys. A top-level key's docstring is also its flag's help text."""

from pathlib import Path
from typing import Annotated, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=1)]
Positive = Annotated[float, BeforeValidator(_refuse_bool), Field(gt=0, allow_inf_nan=False)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _refuse_repeats(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("names a hook twice")
    return names


Hooks = Annotated[list[Name], BeforeValidator(_as_list), AfterValidator(_refuse_repeats)]


class Table(BaseModel):
    """A table of a config. It cannot be changed, and refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


Role = Literal["text", "template", "system", "user", "assistant", "tool", "unknown"]
Format = Literal["text", "json", "csv", "parquet", "arrow"]


class Source(Table):
    """One `[[data]]` table."""

    path: Name
    """A file, folder, glob or hub data set."""
    weight: Positive | None = None
    """This source's share of the kept tokens. If no source has one, every document of each is served once."""
    repeat: bool = False
    """Start again, in a new order, instead of ending the epoch."""
    column: Name | None = None
    """The column of text, token ids or conversations, if it has none of the usual names."""
    tokenizer: Name | None = None
    """The tokenizer that made these token ids, which must be the models' own. By default, a sample is checked."""

    template_args: dict[str, JsonValue] | None = None
    """Variables for the chat template, such as enable_thinking. A record's own take precedence."""
    roles: Annotated[list[Role], Field(min_length=1)] | None = None
    """Serve only these roles' tokens. The models still see the whole conversation."""
    truncate: bool = False
    """Drop what does not fit seq_len, instead of continuing in further sequences."""
    concatenate: bool = True
    """If false, each text document starts a sequence of its own."""

    split: Name | None = None
    """The split to train on. By default, 'train'."""
    validation_split: Name | None = None
    """The split that supplies validation rows. By default, documents are held out of training."""
    subset: Name | None = None
    """A hub data set's configuration."""
    revision: Name | None = None
    """A hub branch, tag or commit."""
    streaming: bool | None = None
    """Read the files from front to back, instead of mixing all of them. By default, true only for a hub data set."""
    max_skipped: Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, le=1)] = 0.01
    """The stream stops when clearly more than this share of the documents cannot be read or rendered."""

    format: Format | None = None
    """How to read local files, if their names do not say."""
    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between CSV fields. By default a comma, or a tab in .tsv files."""
    quoting: bool | None = None
    """If false, a quotation mark in CSV is plain text. If true, even a quotation that looks like rows is trusted."""
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    """The type of the ids in a token file that has no header."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """What one document of a text file is: a line, a paragraph or the whole file. By default, running text."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _splits_differ(self) -> Self:
        if self.validation_split == (self.split or "train"):
            raise ValueError(
                f"validation_split = {self.validation_split!r} is also the training split. "
                "Leave it out to hold documents out of that split"
            )
        return self

    @property
    def label(self) -> str:
        """How messages name this source."""
        return f"data {self.path!r}"


MAX_BATCH_ROWS = 131_072  # Keeps a batch's header under gRPC's default limit of 4 MiB a message.
BatchRows = Annotated[Count, Field(le=MAX_BATCH_ROWS)]
MAX_SHARDS = 256  # A trainer holds a connection and two threads for each.


class Model(Table):
    """One `[[models]]` table."""

    name: Name
    """A hub name or a folder."""
    revision: Name | None = None
    """A hub branch, tag or commit."""
    adapter: Name | None = None
    """A PEFT adapter's hub name or folder."""
    adapter_revision: Name | None = None
    adapter_subfolder: Name | None = None
    hook_point: Hooks | None = None
    """This model's hooks, if not the top-level `hook_point`."""
    device: Name | Names | None = None
    """Where this model runs, if not on the top-level `device`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _adapter_is_named(self) -> Self:
        if not self.adapter and (self.adapter_revision or self.adapter_subfolder):
            raise ValueError("adapter_revision and adapter_subfolder need an adapter")
        return self

    @property
    def label(self) -> str:
        """`name@revision+adapter/subfolder@revision`, with the parts that are set."""
        parts = {
            "": self.name + (f"@{self.revision}" if self.revision else ""),
            "+": self.adapter,
            "/": self.adapter_subfolder,
            "@": self.adapter_revision,
        }
        return "".join(mark + part for mark, part in parts.items() if part)


class StreamConfig(Table):
    """The keys that say which rows there are, and how they are made."""

    models: Annotated[list[Model], Field(min_length=1)]
    """Hub names or folders."""
    hook_point: Hooks = Field(default_factory=list)
    """TransformerLens hook names or module paths, for each model that has none of its own. * is every block."""
    data: Annotated[list[Source], Field(min_length=1)]
    """Files, folders, globs or hub data sets."""

    seq_len: Count = 1024
    """Tokens in a sequence, BOS included."""
    batch_size: BatchRows = 4096
    """Rows in a batch, unless a trainer asks for another size."""
    buffer_mult: Count = 128
    """The shuffle buffer holds batch_size * buffer_mult rows."""
    model_batch_size: Count | Literal["auto"] = "auto"
    """Sequences in a forward pass, or 'auto' for enough to fill a GPU. It never changes the order."""
    packing: bool | None = None
    """Let short sequences share a row of the forward batch. By default, on for conversations and other short data."""
    seed: Whole = 49
    """Decides every shuffle."""
    epochs: Count | Literal["forever"] = 1
    """Times through the data, or 'forever'."""
    shards: Annotated[Count, Field(le=MAX_SHARDS)] = 1
    """Harvesters, each on its own share of the documents. More than one needs Ray. It changes the stream."""

    normalize: Literal["mean_norm", "none"] | list[Positive] = "mean_norm"
    """'mean_norm' (mean row norm sqrt(d_model) at each site), 'none', or one factor per site."""
    norm_batches: Count = 100
    """The factors and statistics are estimated on batch_size * norm_batches rows."""
    center: bool = False
    """Subtract each row's mean at each site."""
    skip_positions: Count = 1
    """How many positions at the start of each sequence are not served."""
    drop_token_ids: list[Whole] = Field(default_factory=list)
    """Token ids that are not served."""
    outlier_ratio: Annotated[Positive, Field(gt=1)] | None = None
    """Drop rows whose norm at any site passes this many times the site's median."""
    validation_rows: Whole = 0
    """Rows in the validation split."""
    chat_model: Whole | None = None
    """Which of the models, counting from 0, lends its chat template. By default, the last that has one."""
    chat_template: Path | None = None
    """A Jinja file to use instead of chat_model's template."""
    tokenizer_model: Whole | None = None
    """Which of the models lends its tokenizer. By default, the first for text and chat_model for conversations."""

    device: Name | Names | None = None
    """Where the models run. In a file, a list divides each model's blocks. By default, the GPU if there is one."""
    buffer_device: Name | None = None
    """Where the shuffle buffer lives; 'cpu' is host memory. By default, with the first model."""
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    """The precision of the forward pass. If unset, float32 is used where bfloat16 would be over 10% off."""
    compile: bool | None = None
    """Compile the models' blocks. By default, only on a GPU."""
    evaluation: bool = False
    """Load the later blocks and the head too, so that trainers can evaluate. It does not change the stream."""
    trust_remote_code: bool = False
    """Let models run code from their repositories."""
    state_dir: Path = Field(default_factory=lambda: platformdirs.user_cache_path("activation-server"))
    """Where factors and token logs are kept. By default, in the user's cache folder."""

    prompt_cache: Path | None = None
    """A folder in which to keep the activations of single prompts."""
    prompt_cache_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(10 << 30)
    """The prompt cache's size limit, as a number or like '4GiB'."""

    @field_validator("state_dir")
    @classmethod
    def _expand_home(cls, value: Path) -> Path:
        return value.expanduser()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.skip_positions >= self.seq_len:
            raise ValueError(f"skip_positions = {self.skip_positions} leaves nothing of seq_len = {self.seq_len}")
        if lacking := [model.label for model in self.models if not (model.hook_point or self.hook_point)]:
            raise ValueError(f"hook_point is missing: give it at the top level, or for model {lacking[0]!r}")
        if isinstance(self.normalize, list) and self.n_sites not in (None, len(self.normalize)):
            raise ValueError(f"normalize lists {len(self.normalize)} factors, but there are {self.n_sites} sites")
        if self.weights is None and (repeating := [source.label for source in self.data if source.repeat]):
            raise ValueError(
                f"{repeating[0]} has repeat = true, so it has no size that could decide its share. Give the [[data]] "
                "tables a weight each: weight = 1 in all of them means equal shares of the tokens"
            )
        for key in ("chat_model", "tokenizer_model"):
            if (getattr(self, key) or 0) >= len(self.models):
                raise ValueError(f"{key} = {getattr(self, key)}, but the models are 0 to {len(self.models) - 1}")
        return self

    @property
    def n_sites(self) -> int | None:
        """None if a `*` makes it depend on the models."""
        hooks = [hook for model in self.models for hook in model.hook_point or self.hook_point]
        return None if any("*" in hook for hook in hooks) else len(hooks)

    @property
    def weights(self) -> list[float] | None:
        """The sources' weights. None for several sources that have none, whose shares go by their bytes."""
        if len(self.data) > 1 and not any(source.weight for source in self.data):
            return None
        return [source.weight or 1.0 for source in self.data]

    def devices_of(self, model: Model) -> list[str]:
        """Empty if the choice is left to the server."""
        device = model.device or self.device or []
        return [device] if isinstance(device, str) else device

    @property
    def may_widen(self) -> bool:
        """Whether `dtype` is unset, and so may become float32."""
        return "dtype" not in self.model_fields_set

    @property
    def capacity(self) -> int:
        """The shuffle buffer's nominal size in rows."""
        return self.batch_size * self.buffer_mult

    @property
    def groups_at_once(self) -> int:
        """`model_batch_size`, once the models' sizes have turned 'auto' into a number."""
        assert self.model_batch_size != "auto"
        return self.model_batch_size

    @property
    def rows_per_sequence(self) -> int:
        """The most rows that one sequence can give."""
        return self.seq_len - self.skip_positions


class ServingConfig(Table):
    """The keys that say how a stream is shared among trainers, wherever its rows come from."""

    min_trainers: Count = 1
    """Hold the start of the stream until this many trainers are connected."""
    window_bytes: Annotated[ByteSize, Field(gt=0)] | None = None
    """Host memory for each pass's latest rows, as a number or like '4GiB'. By default, one buffer."""
    max_passes: Count | Literal["auto"] = "auto"
    """How many places in the stream can be served at once. 'auto' is two, and more in host memory as needed."""
    stall_timeout: Positive = 30.0
    """Seconds that a trainer waits for slower or paused ones, or for a pass, before it comes first."""

    @property
    def planned_passes(self) -> int:
        """The passes whose memory is set aside at the start."""
        return 2 if self.max_passes == "auto" else self.max_passes


class Config(ServingConfig, StreamConfig):
    """A live server's config, as in a user's file."""


class RelayConfig(ServingConfig):
    """A relay's config. Its upstream decides the rows."""

    batch_size: BatchRows | None = None
    """By default, the stream's own."""


class ReplayConfig(RelayConfig):
    """A replay's config. Its recording decides the rows."""

    epochs: Count | Literal["forever"] = 1
