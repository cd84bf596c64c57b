"""Turns a conversation into text, as `apply_chat_template` does, and says whose each character is."""

import functools
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from activation_server.errors import InputError, one_line
from activation_server.sources.conversations import Conversation
from activation_server.sources.messages import Message, fault_in, parsed
from activation_server.storage.digests import digest_json
from activation_server.tokens.roles import RoleFinder

# Some templates write the time, which would change the stream overnight. This macro shadows their clock with Llama 3's
# own default date. (transformers does not let a function through as a template variable.)
_DATE = {"Y": "2024", "y": "24", "B": "July", "b": "Jul", "m": "07", "-m": "7", "d": "26", "-d": "26", "A": "Friday"}
_DATE |= {"a": "Fri", "H": "00", "M": "00", "S": "00"}
_FILL_DATE = "".join(f" | replace('%{code}', '{value}')" for code, value in _DATE.items())
_STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILL_DATE + " }}{% endmacro %}\n"
_PROBE_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"key": "4217"}}}


class Rendering(NamedTuple):
    """A conversation as its template writes it."""

    text: str
    roles: np.ndarray
    """uint8, one for each character."""
    is_whole: bool
    """False if the template left out some of a message, a tool call, the tools or the documents."""
    has_lost_calls: bool
    contents: list[tuple[str, int]]
    """These two are as in `CharacterRoles`."""


class ChatTemplate:
    """A Jinja chat template, with the tokenizer that renders it."""

    def __init__(self, tokenizer: Any, jinja: str | dict[str, str]) -> None:
        """`tokenizer` gives the special tokens' names."""
        self.tokenizer, self.jinja = tokenizer, jinja
        self.digest = digest_json([jinja, tokenizer.special_tokens_map])
        self._named = jinja if isinstance(jinja, dict) else {"default": jinja}
        self._finder = RoleFinder("".join(self._named.values()))
        self._words = set(re.findall(r"\w+", " ".join(self._named.values())))

    def knows(self, variable: str) -> bool:
        """False if the template never names the variable, so that its value can change nothing."""
        return variable in self._words

    def render(self, conversation: Conversation) -> str:
        if fault := fault_in(conversation.messages):
            raise InputError(f"the conversation cannot be read: {fault}")
        return self._apply(conversation, self._fitted(conversation.messages))

    def label(self, conversation: Conversation, text: str) -> Rendering:
        """`text` is `render(conversation)`."""
        render = functools.partial(self._apply, conversation)
        found = self._finder.label(self._fitted(conversation.messages), text, render)
        has_tools = all(_tool_name(tool) in text for tool in conversation.tools or [])
        has_documents = "documents" not in (conversation.template_args or {}) or self.knows("documents")
        return Rendering(text, *found._replace(is_whole=found.is_whole and has_tools and has_documents))

    def respells(self, messages: list[Message]) -> bool:
        """Whether some tool call's arguments are stored in a form that this template does not write."""
        return self._fitted(messages) != messages

    def _apply(self, conversation: Conversation, messages: list[Message]) -> str:
        """Renders `messages` with the conversation's tools and variables."""
        given = (conversation.template_args or {}).items()
        variables = {name: value for name, value in given if self.knows(name)}
        tools = variables["tools"] = conversation.tools or variables.get("tools")
        try:
            jinja = _STOPPED_CLOCK + self._named["tool_use" if tools and "tool_use" in self._named else "default"]
            return self.tokenizer.apply_chat_template(messages, chat_template=jinja, tokenize=False, **variables)
        except Exception as error:  # A template can raise anything.
            raise InputError(
                f"the chat template rejects the conversation: {one_line(error)!r}. "
                "Set chat_template to a Jinja file that takes it."
            ) from error

    def _fitted(self, messages: list[Message]) -> list[Message]:
        """Arguments are stored as an object or as a string of JSON, and some templates write only one of the two."""
        return [
            message | {"tool_calls": [_spelled(call, self._only_form) for call in message["tool_calls"]]}
            if isinstance(message.get("tool_calls"), list) and self._only_form
            else message
            for message in messages
        ]

    @functools.cached_property
    def _only_form(self) -> type | None:
        forms = []
        for form in (dict, str):
            call: Message = {"role": "assistant", "content": "", "tool_calls": [_spelled(_PROBE_CALL, form)]}
            with suppress(InputError):
                if "4217" in self._apply(Conversation([]), [{"role": "user", "content": "a"}, call]):
                    forms.append(form)
        return forms[0] if len(forms) == 1 else None


def _spelled(call: Any, form: type) -> Any:
    """The call with its arguments as a `dict`, or as a `str` of JSON."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or isinstance(arguments := function.get("arguments", form()), form):
        return call
    arguments = json.dumps(arguments, ensure_ascii=False, default=str) if form is str else parsed(arguments or "{}")
    return call | {"function": function | {"arguments": arguments}}


def _tool_name(tool: Any) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""
