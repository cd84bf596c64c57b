"""Where the server's log goes."""

import logging

from activation_server.errors import printable

log = logging.getLogger("activation_server")


class _Escaping(logging.Formatter):
    """A message is one line. Only a traceback has more."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


def log_to_stderr(prefix: str = "") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Escaping(f"%(asctime)s %(levelname)s {prefix}%(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
