"""Reads batches of activations from an activation server, a recording or a prompt cache."""

from activation_client.batch import Batch
from activation_client.client import BufferClient
from activation_client.core.prompt_cache import (
    ActivationsMismatchError,
    ActivationsMissingError,
    GetActivationsError,
    load_activations,
)
from activation_client.core.recording_format import RecordingError
from activation_client.errors import (
    ActivationError,
    AuthenticationError,
    EndOfStream,
    RequestError,
    ServerError,
    StateMismatchError,
    StreamTimeoutError,
)
from activation_client.export.exporting import Export, export_dictionary
from activation_client.folding import fold_factors
from activation_client.info import Info, Site
from activation_client.queries.evaluation import Evaluation, NextToken, Prediction
from activation_client.queries.prompts import PromptActivations, TracedSequence
from activation_client.queries.whole_sequences import SequenceBatch
from activation_client.recording import Recording

__all__ = [
    "ActivationError",
    "ActivationsMismatchError",
    "ActivationsMissingError",
    "AuthenticationError",
    "Batch",
    "BufferClient",
    "EndOfStream",
    "Evaluation",
    "Export",
    "GetActivationsError",
    "Info",
    "NextToken",
    "Prediction",
    "PromptActivations",
    "Recording",
    "RecordingError",
    "RequestError",
    "SequenceBatch",
    "ServerError",
    "Site",
    "StateMismatchError",
    "StreamTimeoutError",
    "TracedSequence",
    "export_dictionary",
    "fold_factors",
    "load_activations",
]
