"""Failures that are the input's fault and not the program's."""


class InputError(Exception):
    """A fault in the config, models or data. The command prints its message as one line, with no traceback."""


class UpstreamError(InputError):
    """The server that a relay reads has failed, or refuses it. That ends one pass and not the relay."""


def one_line(error: BaseException) -> str:
    """A library's message, made fit to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


def printable(text: str) -> str:
    """With control characters escaped, so that a path or a name can neither forge a line nor drive a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def explain(error: BaseException) -> str:
    """What someone in another process is told."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {one_line(error)}"
