"""Failures that are the input's fault and not the program's."""

import importlib.util


class InputError(Exception):
    """A fault in the config, models or data. The command prints its message as one line, with no traceback."""


class UpstreamError(InputError):
    """The server that a relay reads has failed, or refuses it. That ends one pass and not the relay."""


def missing_extra() -> str | None:
    """What to say where only the client is installed."""
    # A trainer's environment may have some of the extra's packages for its own reasons, so one name is not enough.
    if all(map(importlib.util.find_spec, ("pydantic", "grpc_health", "transformers"))):
        return None
    return "The server needs the [server] extra. In the repository, run: pip install '.[server]'"


def one_line(error: BaseException) -> str:
    """A library's message, made fit to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


def printable(text: str) -> str:
    """With control characters escaped, so that a path or a name can neither forge a line nor drive a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def explain(error: BaseException) -> str:
    """What someone in another process is told."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {one_line(error)}"
