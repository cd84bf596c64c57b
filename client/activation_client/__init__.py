"""Reads batches of activations from an activation server."""

from activation_client.client import Batch, BufferClient, TracedSequence
from activation_client.errors import (
    ActivationError,
    AuthenticationError,
    EndOfStream,
    RequestError,
    ServerError,
    StateMismatchError,
    StreamTimeoutError,
)
from activation_client.info import Info, Site

__all__ = [
    "ActivationError",
    "AuthenticationError",
    "Batch",
    "BufferClient",
    "EndOfStream",
    "Info",
    "RequestError",
    "ServerError",
    "Site",
    "StateMismatchError",
    "StreamTimeoutError",
    "TracedSequence",
]
