"""What a client gets for one sequence or one prompt, and how it asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from activation_client.batch import Activations
from activation_client.core.wire import MAX_REQUEST_BYTES
from activation_client.errors import RequestError
from activation_client.options import whole_number
from activation_client.v1 import activations_pb2 as pb

_MOST_PROMPTS = 32

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int] | np.ndarray | torch.Tensor


@dataclass(frozen=True)
class TracedSequence:
    """The sequence that a row came from. A row's `position` indexes `token_ids` and `tokens`."""

    token_ids: list[int]
    tokens: list[str]
    text: str
    source: str


@dataclass(frozen=True)
class PromptActivations(Activations):
    """One prompt's activations. `acts` is `[positions, sites, d_model]`, with position 0, which no stream serves."""

    token_ids: list[int]
    tokens: list[str]


def listed_prompts(given: Any) -> list[Any] | None:
    """None for one prompt. No item of a conversation or a list of ids is a text or a list, so this is never a guess."""
    items = list(given) if isinstance(given, np.ndarray | torch.Tensor) and given.ndim == 2 else given
    if not isinstance(items, list | tuple) or not items:
        return None
    are_prompts = [isinstance(item, str | list | tuple) or getattr(item, "ndim", 0) == 1 for item in items]
    return list(items) if all(are_prompts) else None


def prompt_message(prompt: Prompt) -> pb.Prompt:
    items: Any = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
    try:
        if isinstance(items, str):
            return pb.Prompt(text=items)
        if not isinstance(items, list | tuple):
            raise RequestError(f"A prompt is a text, a list of messages or a list of token ids, not {items!r:.80}.")
        if items and all(isinstance(item, Mapping) for item in items):
            if not all(isinstance(item.get(key), str) for item in items for key in ("role", "content")):
                raise RequestError("Each message of a conversation must have a text 'role' and 'content'.")
            messages = [pb.Prompt.Message(role=item["role"], content=item["content"]) for item in items]
            return pb.Prompt(conversation=pb.Prompt.Conversation(messages=messages))
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode: {error}.") from error
    ids = [whole_number("each token id of one prompt", item, 0) for item in items]
    return pb.Prompt(tokens=pb.Prompt.Tokens(ids=ids))


def next_request(prompts: list[pb.Prompt], first: int, expected: pb.Identity | None) -> pb.GetActivationsRequest:
    """As many of the prompts from `first` on as fit one message."""
    request = pb.GetActivationsRequest(expected=expected)
    for prompt in prompts[first : first + _MOST_PROMPTS]:
        request.prompts.append(prompt)
        if request.ByteSize() > MAX_REQUEST_BYTES:
            del request.prompts[-1]
            break
    if not request.prompts:
        raise RequestError(
            f"Prompt {first} takes {prompts[first].ByteSize():,} bytes, and the limit is {MAX_REQUEST_BYTES:,}. "
            "Shorten it, or give its token ids."
        )
    return request
