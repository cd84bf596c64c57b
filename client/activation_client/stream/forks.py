"""Keeps a fork of the trainer (DataLoader workers, wandb) from harming the stream or hanging in gRPC.

gRPC's own fork handlers stall the parent's streams, so they are turned off. Without them, gRPC hangs in a child
that was forked after the first channel, so such a child must never enter it, not even through a destructor.
"""

import ctypes
import os
import weakref
from typing import TypeVar

from activation_client.errors import ActivationError

T = TypeVar("T")

_first_user: int | None = None
_grpc_objects: weakref.WeakSet[object] = weakref.WeakSet()


def inherited() -> bool:
    """Whether this process is a fork of one that had opened a channel."""
    return _first_user not in (None, os.getpid())


def refuse_if_inherited() -> None:
    if inherited():
        raise ActivationError(
            "This process was forked after its parent had used gRPC, which cannot work across a fork. Read in the "
            "parent (num_workers=0 for a DataLoader), or start the process with the 'spawn' method."
        )


def before_channel() -> None:
    global _first_user
    refuse_if_inherited()
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    _first_user = os.getpid()


def leak_in_children(grpc_object: T) -> T:
    _grpc_objects.add(grpc_object)
    return grpc_object


def _leak() -> None:
    for grpc_object in list(_grpc_objects):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(grpc_object))  # A plain reference would be dropped at exit.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak)
