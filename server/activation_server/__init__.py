"""The server behind the `activation-server` command. `start` is its only public name.

Data flows one way through its folders, which docs/internals.md lists. A stage imports only earlier stages.
"""

import os

from activation_server.child_process import start

__all__ = ["start"]

# The libraries read these on import. The second stops a request that `datasets` makes even for local files.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # The server forks only to run programs: Ray, or a compiler.
