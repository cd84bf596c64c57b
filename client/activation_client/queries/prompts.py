"""What a client gets for one sequence or one prompt, and how it asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from activation_client.core.layout import SiteActs, equal_widths_only
from activation_client.errors import RequestError
from activation_client.options import whole_number
from activation_client.v1 import activations_pb2 as pb

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int] | np.ndarray | torch.Tensor


@dataclass(frozen=True)
class TracedSequence:
    token_ids: list[int]
    tokens: list[str]
    text: str
    source: str


@equal_widths_only("acts")
@dataclass(frozen=True, repr=False)
class PromptActivations(SiteActs):
    token_ids: list[int]
    tokens: list[str]
    acts: torch.Tensor
    """[positions, sites, d_model]. It includes position 0, which the stream never serves."""


def listed_prompts(given: Any) -> list[Any] | None:
    """None for one prompt. No item of a conversation or a list of ids is a text or a list, so this is never a guess."""
    items = list(given) if isinstance(given, np.ndarray | torch.Tensor) and given.ndim == 2 else given
    if not isinstance(items, list | tuple) or not items:
        return None
    are_prompts = [isinstance(item, str | list | tuple) or getattr(item, "ndim", 0) == 1 for item in items]
    return list(items) if all(are_prompts) else None


def prompt_request(prompt: Prompt) -> pb.GetActivationsRequest:
    kinds = pb.GetActivationsRequest
    items: Any = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
    try:
        if isinstance(items, str):
            return kinds(text=items, reads_widths=True)
        if not isinstance(items, list | tuple):
            raise RequestError(f"A prompt is a text, a list of messages or a list of token ids, not {items!r:.80}.")
        if items and all(isinstance(item, Mapping) for item in items):
            if not all(isinstance(item.get(key), str) for item in items for key in ("role", "content")):
                raise RequestError("Each message of a conversation must have a text 'role' and 'content'.")
            messages = [kinds.Message(role=item["role"], content=item["content"]) for item in items]
            return kinds(conversation=kinds.Conversation(messages=messages), reads_widths=True)
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode: {error}.") from error
    return kinds(
        tokens=kinds.Tokens(ids=[whole_number("each token id of one prompt", item, 0) for item in items]),
        reads_widths=True,
    )
