"""Conversations to test with, and transformers' own ids for them."""

import itertools

from activation_client.core.layout import ROLES
from tests.tiny import byte_tokenizer
from tests.tokens.release_cases import TURNS

TOKENIZER = byte_tokenizer()


def talk(*texts, system=None):
    turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def calling(*functions, content="", **keys):
    """An assistant's turn. Each function is a name and its arguments."""
    calls = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls, **keys}


def reference(messages, template=TURNS, **options):
    return TOKENIZER.apply_chat_template(messages, chat_template=template, **options)["input_ids"]


def by_role(sequence):
    runs = itertools.groupby(zip(sequence.roles, sequence.ids, strict=True), lambda pair: ROLES[pair[0]])
    return [(role, TOKENIZER.decode([token for _, token in run])) for role, run in runs if role != "template"]
