"""Turns a conversation into text, as `apply_chat_template` does, and says whose each character is."""

import functools
from typing import Any, NamedTuple

import numpy as np

from activation_server.errors import InputError, one_line
from activation_server.sources.conversations import Conversation, Message
from activation_server.storage.digests import digest_json
from activation_server.tokens.roles import Outline, RoleFinder

# Some templates write the time, which would change the stream overnight. This macro shadows their clock with Llama 3's
# own default date. (transformers does not let a function through as a template variable.)
_DATE = {"Y": "2024", "y": "24", "B": "July", "b": "Jul", "m": "07", "-m": "7", "d": "26", "-d": "26", "A": "Friday"}
_DATE |= {"a": "Fri", "H": "00", "M": "00", "S": "00"}
_FILL_DATE = "".join(f" | replace('%{code}', '{value}')" for code, value in _DATE.items())
_STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILL_DATE + " }}{% endmacro %}\n"


class Rendering(NamedTuple):
    """A conversation as its template writes it."""

    text: str
    roles: np.ndarray
    """uint8, one for each character."""
    is_whole: bool
    """False if the template left out some of a message, a tool call or the tools."""


class ChatTemplate:
    """A Jinja chat template, with the tokenizer that renders it."""

    def __init__(self, tokenizer: Any, jinja: str | dict[str, str]) -> None:
        """`tokenizer` gives the special tokens' names."""
        self.tokenizer = tokenizer
        self.digest = digest_json([jinja, tokenizer.special_tokens_map])
        self._named = jinja if isinstance(jinja, dict) else {"default": jinja}
        self._finder = RoleFinder("".join(self._named.values()))
        self._outline = functools.lru_cache(256)(lambda roles: Outline(roles, functools.partial(self._apply, None)))

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        # A template would write a missing or structured content as nothing, or as Python's repr.
        if not conversation.messages or not all(map(_is_message, conversation.messages)):
            raise InputError("a conversation must be a list of messages, each with a text 'role' and 'content'.")
        return self._apply(conversation.tools, conversation.messages, add_generation_prompt)

    def label(self, conversation: Conversation, text: str) -> Rendering:
        """`text` is `render(conversation)`."""
        messages, tools = conversation
        is_plain = not tools and all(message.keys() == {"role", "content"} for message in messages)
        found = is_plain and self._outline(tuple(message["role"] for message in messages)).label(messages, text)
        roles, is_whole = found or self._finder.label(messages, text, functools.partial(self._apply, tools))
        return Rendering(text, roles, is_whole and all(_tool_name(tool) in text for tool in tools or []))

    def _apply(self, tools: list[Any] | None, messages: list[Message], opens_reply: bool = False) -> str:
        try:
            jinja = _STOPPED_CLOCK + self._named["tool_use" if tools and "tool_use" in self._named else "default"]
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=jinja, tokenize=False, add_generation_prompt=opens_reply
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(
                f"the chat template rejects the conversation: {one_line(error)!r}. "
                "Set chat_template to a Jinja file that takes it."
            ) from error


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _tool_name(tool: Any) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""
