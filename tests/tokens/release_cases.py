"""Sources that release 0.1 read, rightly or wrongly. `release-0.1/` has their fingerprints, sequences and token logs.

That release made the folder, by running this file with its own packages on the path. Never make it again.
"""

import json
import sys
from pathlib import Path

from tests.tiny import BOS, EOS, byte_tokenizer
from tests.tokens.helpers import save_weightless

FOLDER = Path(__file__).parent / "release-0.1"
TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<eos>{% endfor %}"
)
TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho there, and welcome"}]
CALLS = [
    {"messages": [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": each}}]}]}
    for each in ({"a": 1}, {"b": "x"})
]
CASES = {  # The model, the records, and whether 0.1 misread them.
    "start-token": ("no-bos", [{"messages": TALK}], True),
    "system": ("bos", [{"system": "Arr", "messages": TALK}], True),
    "tools": ("bos", [{"tools": [{"name": "f"}], "messages": TALK}], True),
    "spelling": ("bos", [{"messages": [{"role": "human", "content": "Hi"}]}], True),
    "repr": ("bos", [{"text": repr(TALK)}], True),
    "nulls": ("bos", CALLS, True),
    "padding": ("bos", [{"input_ids": [BOS, 5, 6] + [EOS] * 9}], True),
    "adapter": ("adapter", [{"messages": TALK}], True),
    "text": ("no-bos", [{"text": "Plain words, beside a chat model"}], False),
    "text-by-adapter": ("adapter", [{"text": "Plain words, beside an adapter"}], False),
    "ids": ("no-bos", [{"input_ids": [BOS, 5, EOS]}], False),
    "conversation": ("bos", [{"system": "", "messages": TALK}], False),
}


def save_models(folder):
    models = {
        name: {"name": save_weightless(folder / name, byte_tokenizer(chat_template=template))}
        for name, template in (("bos", "<bos>" + TURNS), ("no-bos", TURNS))
    }
    (folder / "adapter").mkdir()
    (folder / "adapter" / "adapter_config.json").write_text("{}")
    (folder / "adapter" / "adapter_model.safetensors").write_bytes((8).to_bytes(8, "little") + b"{}      ")
    (folder / "adapter" / "chat_template.jinja").write_text("<bos>!" + TURNS)
    return models | {"adapter": models["bos"] | {"adapter": str(folder / "adapter")}}


def path_of(case):
    return FOLDER / f"{case}.{'parquet' if case == 'nulls' else 'jsonl'}"


def _make(scratch):
    import pyarrow.parquet

    from activation_server.config import Config
    from activation_server.tokens.corpus import open_corpus
    from activation_server.tokens.vocabulary import load_vocabulary
    from tests.tokens.helpers import plain, write_jsonl

    resolve = next(each for name, each in list(sys.modules.items()) if name.endswith(".checkpoints"))
    models, lines = save_models(scratch), []
    for case, (model, records, _) in CASES.items():
        if case == "nulls":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path_of(case))
        else:
            write_jsonl(path_of(case), records)
        keys = {"hook_point": "unused", "seq_len": 32, "state_dir": FOLDER / "state"}
        config = Config(models=[models[model]], data=[str(path_of(case))], **keys)
        corpus = open_corpus(config, load_vocabulary(config, resolve.resolve_checkpoints(config)))
        lines.append(json.dumps({"case": case, "fingerprint": corpus.fingerprint, "sequences": plain(corpus.train)}))
        corpus.close()
    (FOLDER / "expected.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    _make(Path(sys.argv[1]))
