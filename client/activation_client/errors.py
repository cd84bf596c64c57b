"""The client's errors. Those of recordings and prompt caches are in `core/`."""


class ActivationError(Exception):
    """The base of all the client's errors."""


class EndOfStream(ActivationError):
    """There is no further batch. Not a `StopIteration`, which would silently end whatever loop is outside."""


class RequestError(ActivationError, ValueError):
    """An option or argument is wrong, or past one of the server's limits."""


class StateMismatchError(ActivationError, ValueError):
    """A saved state is damaged, or the server's stream is not the one that this trainer has been reading."""


class AuthenticationError(ActivationError):
    """The server wants a token, and got none or another."""


class StreamTimeoutError(ActivationError, TimeoutError):
    """`timeout` passed with no batch and no progress. Nothing is lost, and the call may be made again."""


class ServerError(ActivationError):
    """The server failed, or broke the protocol."""
