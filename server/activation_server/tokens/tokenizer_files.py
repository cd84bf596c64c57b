"""Loads the tokenizers and chat templates of models and adapters, and compares vocabularies."""

import copy
import json
import logging
import re
from pathlib import Path
from typing import Any

from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.storage import hub_files

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_ADAPTER_FILES = (*_TOKENIZER_FILES, "merges.txt", "*tokens*.json", "chat_template.jinja", "adapter_config.json")


def load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    """None for a model that comes without one."""
    folder = Path(name).expanduser()
    try:
        if not folder.is_dir():
            folder = hub_files.download_settings(name, hub_files.resolve(name, options.get("revision")))
        if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            return None
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(str(folder), **options)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"the tokenizer of {name!r} cannot be loaded: {one_line(error)}") from error
    if backend := getattr(tokenizer, "backend_tokenizer", None):  # tokenizer.json may carry its last use's settings.
        backend.no_truncation()
        backend.no_padding()
    # Given no vocabulary file, transformers builds a tokenizer of special tokens alone, and says nothing.
    return tokenizer if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1 else None


def adapted_tokenizer(checkpoint: Checkpoint, base: Any) -> Any:
    """The base model's tokenizer, but for what the adapter's folder has: a tokenizer, a chat template or both."""
    if (adapter := checkpoint.adapter) is None:
        return base
    try:
        folder = adapter.folder(*_ADAPTER_FILES)
        template = _template_in(folder)
    except Exception as error:  # The hub's errors share no base class.
        raise InputError(f"the tokenizer of {checkpoint.label!r} cannot be fetched: {one_line(error)}") from error
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))
    options = {"trust_remote_code": checkpoint.trust_remote_code, "config": checkpoint.architecture}
    tokenizer = load_tokenizer(str(folder), options) if has_vocabulary else None
    if tokenizer is None:
        if base is None or template is None:
            return base
        tokenizer = copy.copy(base)
    tokenizer.chat_template = template or tokenizer.chat_template or getattr(base, "chat_template", None)
    return tokenizer


def read_template(path: Path) -> str | dict[str, str]:
    """A file of Jinja, or a JSON file that has it under `chat_template`, as `tokenizer_config.json` does."""
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', text)
        template = _saved_template(json.loads(text)) if is_json else text
        for jinja in template.values() if isinstance(template, dict) else [template]:
            if not isinstance(jinja, str) or not re.search(r"\{[{%].*messages", jinja, re.DOTALL):
                raise ValueError("it holds no template that writes the messages")
            if re.search(r"""^["']?chat_template["']?\s*[:=]""", jinja, re.MULTILINE):
                raise ValueError("it has the template among other settings")
            render_jinja_template([], chat_template=jinja)
    except (OSError, ValueError, KeyError, TypeError, jinja2.TemplateSyntaxError) as error:
        raise InputError(
            f"chat_template {str(path)[:200]!r} cannot be read ({one_line(error)[:200]}). Name a UTF-8 file of Jinja, "
            "or a JSON file with the key 'chat_template'."
        ) from error
    return template


def special_ids(tokenizer: Any) -> set[int]:
    """Those of its special tokens, and of the added tokens that its chat template writes."""
    template = str(tokenizer.chat_template or "")
    added = tokenizer.added_tokens_decoder.items()
    return {
        *tokenizer.all_special_ids,
        *(index for index, token in added if token.special or token.content in template),
    }


def difference(first: Any, second: Any, names: str) -> str | None:
    """How two ordinary vocabularies differ. Special tokens that are added or renamed get only a warning."""
    one, other = ({index: token for token, index in side.get_vocab().items()} for side in (first, second))
    if one == other:
        return None
    differing = {index for index in one.keys() | other.keys() if one.get(index) != other.get(index)}
    ordinary = (one.keys() - first.added_tokens_decoder.keys()) | (other.keys() - second.added_tokens_decoder.keys())
    refused = (differing & ordinary) | (differing - special_ids(first) - special_ids(second))
    index = min(refused or differing)
    tokens = [repr(side[index]) if index in side else "unused" for side in (one, other)]
    example = f"id {index} is {tokens[0]} in one, {tokens[1]} in the other"
    if refused:
        return f"they have {len(one)} and {len(other)} tokens, and {example}"
    logger.warning(
        "%s differ in %d special tokens: %s. Every model reads the same ids, whatever it calls them.",
        *(names, len(differing), example),
    )
    return None


def _template_in(folder: Path) -> Any:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    if not (folder / "tokenizer_config.json").is_file():
        return None
    return _saved_template(json.loads((folder / "tokenizer_config.json").read_bytes()))


def _saved_template(settings: Any) -> Any:
    """One template, or several by name."""
    saved = settings.get("chat_template") if isinstance(settings, dict) else settings
    return {each["name"]: each["template"] for each in saved} if isinstance(saved, list) else saved
