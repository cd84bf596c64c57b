"""What a client gets for one sequence or one prompt, and how it asks."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from activation_client.batch import Activations
from activation_client.core.wire import MAX_REQUEST_BYTES
from activation_client.errors import RequestError
from activation_client.options import whole_number
from activation_client.v1 import activations_pb2 as pb

_CONVERSATION_KEYS = {"messages", "conversation", "conversations"}

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int] | np.ndarray | torch.Tensor
"""A text, a list of messages, a record that holds such a list, or token ids."""


@dataclass(frozen=True)
class TracedSequence:
    """The sequence that a row came from. A row's `position` indexes the first model's `token_ids` and `tokens`."""

    token_ids: list[int]
    tokens: list[str]
    text: str
    source: str

    def own_position(self, position: int) -> int:
        """The index into these tokens of the row that has this `position`."""
        return int(position)


@dataclass(frozen=True)
class OtherSequence(TracedSequence):
    """A sequence as a model reads it whose tokenizer is not the first model's."""

    _positions: dict[int, int] = field(repr=False)

    def own_position(self, position: int) -> int:
        if int(position) not in self._positions:
            raise RequestError(f"The sequence has no row at position {int(position)}.")
        return self._positions[int(position)]


@dataclass(frozen=True)
class PromptActivations(Activations):
    """One prompt's activations. `acts` is `[positions, sites, d_model]`, with position 0, which no stream serves."""

    token_ids: list[int]
    tokens: list[str]
    """Each token's piece of `text`. A character of several tokens is in the last of them, and the others are empty."""
    role: torch.Tensor
    """int64 [positions]: indices into `Info.roles`."""
    served: torch.Tensor
    """bool [positions]: those that `evaluate` splices, which are all but the first `skip_positions`."""

    @property
    def text(self) -> str:
        """What the models read, with BOS and all that the chat template adds."""
        return "".join(self.tokens)

    @property
    def offsets(self) -> list[tuple[int, int]]:
        """Each token's start and end in `text`."""
        return list(itertools.pairwise(itertools.accumulate(map(len, self.tokens), initial=0)))


def listed_prompts(given: Any) -> list[Any] | None:
    """None for one prompt. No message or id is a text, a list or a record, so this is never a guess."""
    items = list(given) if isinstance(given, np.ndarray | torch.Tensor) and given.ndim == 2 else given
    if not isinstance(items, list | tuple) or not items:
        return None
    are_prompts = [
        isinstance(item, str | list | tuple) or getattr(item, "ndim", 0) == 1 or _is_record(item) for item in items
    ]
    return list(items) if all(are_prompts) else None


def prompt_messages(given: Any, tools: Any, template_args: Any, add_generation_prompt: bool) -> list[pb.Prompt]:
    """The message for one prompt, or for each of a list. The other arguments hold for the conversations among them."""
    if not isinstance(template_args, Mapping | None):
        raise RequestError(f"template_args must be a dict of the chat template's variables, not {template_args!r:.80}.")
    variables = dict(template_args or {}) | ({"add_generation_prompt": True} if add_generation_prompt else {})
    try:
        prompts = [_message(each, tools, variables) for each in listed_prompts(given) or [given]]
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode: {error}.") from error
    if (tools or variables) and not any(each.HasField("conversation") for each in prompts):
        raise RequestError(
            "tools, template_args and add_generation_prompt are for conversations, and no prompt is one. "
            "Give a list of messages, or leave them out."
        )
    return prompts


def add_prompts(request: Any, prompts: list[pb.Prompt], first: int, most: int) -> None:
    """Adds to the request as many of the prompts from `first` on as fit one message."""
    for prompt in prompts[first : first + most]:
        request.prompts.append(prompt)
        if request.ByteSize() > MAX_REQUEST_BYTES:
            del request.prompts[-1]
            break
    if not request.prompts:
        raise RequestError(
            f"Prompt {first} takes {prompts[first].ByteSize():,} bytes, and the limit is {MAX_REQUEST_BYTES:,}. "
            "Shorten it, or give its token ids."
        )


def _is_record(item: object) -> bool:
    return isinstance(item, Mapping) and not _CONVERSATION_KEYS.isdisjoint(item)


def _message(prompt: Prompt, tools: Any, variables: dict[str, Any]) -> pb.Prompt:
    given: Any = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
    if isinstance(given, str):
        return pb.Prompt(text=given)
    if isinstance(given, list | tuple) and given and all(isinstance(item, Mapping) for item in given):
        given = {"messages": given}
    if _is_record(given):
        record = _json({**given, "tools": given.get("tools") or tools})
        return pb.Prompt(conversation=pb.Prompt.Conversation(record=record, template_args=_json(variables)))
    if not isinstance(given, list | tuple):
        raise RequestError(
            f"A prompt is a text, a list of messages, a dict with 'messages' or a list of token ids, not {given!r:.80}."
        )
    return pb.Prompt(tokens=pb.Prompt.Tokens(ids=[whole_number("each token id of one prompt", id, 0) for id in given]))


def _json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, np.ndarray | np.generic):  # As in a row that pandas has read.
            return item.tolist()
        raise RequestError(f"A conversation, its tools and template_args may hold only JSON values, not {item!r:.80}.")

    return json.dumps(value, ensure_ascii=False, default=plain)
