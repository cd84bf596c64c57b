"""One `[[data]]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from activation_server.config.base import Name, Positive, Table

Format = Literal["text", "json", "csv", "parquet", "arrow"]


class Source(Table):
    path: Name
    """A file, folder, glob or hub data set."""
    weight: Positive = 1.0
    """This source's share of the kept tokens, relative to the others'."""
    repeat: bool = False
    """Start again, in a new order, instead of ending the epoch."""
    column: Name | None = None
    """The column of text, token ids or conversations, if it has none of the usual names."""
    tokenizer: Name | None = None
    """The tokenizer that made these token ids. The source is refused unless it is the models' own."""

    split: Name | None = None
    """The split to train on. By default, 'train'."""
    validation_split: Name | None = None
    """The split that supplies validation rows. By default, documents are held out of training."""
    subset: Name | None = None
    """A hub data set's configuration."""
    revision: Name | None = None
    """A hub branch, tag or commit."""
    streaming: bool = True
    """If false, download a hub data set and shuffle all of it."""

    format: Format | None = None
    """How to read local files, if their names do not say."""
    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between CSV fields. By default a comma, or a tab in .tsv files."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """What one document of a text file is: a line (the default), a paragraph, or the whole file."""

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
