"""One `[[data]]` table."""

from pydantic import model_validator

from activation_server.config.base import Name, Positive, Table


class Source(Table):
    path: Name
    """A file, folder, glob or hub data set."""
    weight: Positive = 1.0
    """This source's share of the kept tokens, relative to the others'."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value
