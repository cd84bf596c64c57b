"""The records of real chat data sets, each against transformers' ids for the conversation that it means."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from activation_server.errors import InputError
from tests.tiny import byte_tokenizer
from tests.tokens.conversations import calling, reference, talk
from tests.tokens.helpers import everything, rows, save_weightless, write_jsonl

TEMPLATE = (
    "{% if enable_thinking is false %}[direct]{% endif %}{{ style }}"
    "{% for d in documents or [] %}[doc]{{ d.text }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
    "<eos>{% endfor %}"
)
F, G = {"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": "}"}}
CALL_F, CALL_BOTH = calling(F.values()), calling(F.values(), G.values())
RESULT = {"role": "tool", "content": "r"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_weightless(tmp_path_factory.mktemp("model"), byte_tokenizer(chat_template=TEMPLATE))


@pytest.fixture
def read(tmp_path, corpus_of, model):
    def read_records(*records, as_parquet=False, validation_rows=0, **keys):
        if as_parquet:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path := str(tmp_path / "a.parquet"))
        else:
            path = write_jsonl(tmp_path / "a.jsonl", records)
        return corpus_of({"path": path, **keys}, models=[model], seq_len=256, validation_rows=validation_rows)

    return read_records


def assert_reads(corpus, messages, reading=3, **variables):
    assert rows(corpus.train) == [reference(messages, TEMPLATE, **variables)]
    assert corpus.fingerprint["data[0].reading"] == reading


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (json.dumps([F, G]), CALL_BOTH),
        (json.dumps([F]), CALL_F),
        (repr([F, G]), CALL_BOTH),
        ([F, G], CALL_BOTH),
        (f"{json.dumps(F)}\n{json.dumps(G)}", CALL_BOTH),
        (f"<tool_call>\n{json.dumps(F)}\n</tool_call>\n<tool_call>{json.dumps(G)}</tool_call>", CALL_BOTH),
        (f"```json\n{json.dumps([F, G])}\n```", CALL_BOTH),
        (json.dumps(CALL_BOTH["tool_calls"]), CALL_BOTH),
        (json.dumps({"name": "f", "parameters": {"a": 1}}), CALL_F),
        ("<think>{so}</think>\n" + json.dumps(F), CALL_F | {"content": "<think>{so}</think>"}),
    ],
)
def test_a_sharegpt_function_call_becomes_tool_calls(read, value, expected):
    turns = [{"from": "human", "value": "q"}, {"from": "function_call", "value": value}]
    assert_reads(read({"conversations": turns}), [*talk("q"), expected])


@pytest.mark.parametrize(
    "parts",
    [
        [
            {"type": "reasoning", "value": "so"},
            {"type": "text", "value": "a"},
            {"type": "tool_call", "value": json.dumps(F)},
        ],
        [
            {"type": "thinking", "thinking": "so", "signature": "x"},
            {"type": "text", "text": "a"},
            {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
        ],
        [{"text": "so", "thought": True}, {"text": "a"}, {"functionCall": {"name": "f", "args": {"a": 1}}}],
        [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "so"}]},
            {"type": "output_text", "text": "a"},
            {"type": "function_call", "call_id": "1", **F},
        ],
        [{"type": "thinking", "thinking": [{"type": "text", "text": "so"}]}, "a", {"type": "function", "function": F}],
    ],
)
def test_typed_parts_are_read_as_reasoning_text_and_calls(read, parts):
    assert_reads(
        read({"messages": talk("q", parts)}), [*talk("q"), CALL_F | {"content": "a", "reasoning_content": "so"}]
    )


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (talk([{"type": "tool_result", "tool_use_id": "1", "content": "r"}]), [RESULT]),
        (talk([{"type": "tool_result", "content": [{"type": "text", "text": "r"}]}, "q"]), [RESULT, *talk("q")]),
        (talk([{"functionResponse": {"name": "f", "response": {"a": 1}}}]), [RESULT | {"content": '{"a": 1}'}]),
        ([RESULT | {"content": {"text": "r", "score": 1}}], [RESULT | {"content": '{"text": "r", "score": 1}'}]),
    ],
)
def test_a_tools_result_gets_a_turn_of_its_own_and_is_kept_whole(read, turn, expected):
    assert_reads(read({"messages": [CALL_F, *turn]}), [CALL_F, *expected])


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (talk([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "x"}}]), "type 'image_url'"),
        (talk([{"type": "image", "value": "cat.png"}]), "type 'image'"),
        (talk([{"inline_data": {"data": "x"}}]), "type 'inline_data'"),
        (talk([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]), "type 'image'"),
        ([{"from": "function_call", "value": "tides(port='Oban')"}], "no JSON object with a 'name'"),
        ([{"from": "function_call", "value": json.dumps(F) + ' {"name": "g'}], "no JSON object with a 'name'"),
    ],
)
def test_a_part_that_cannot_be_read_is_named_and_the_template_is_not_blamed(read, caplog, turn, cause):
    corpus = read({"messages": talk("q")}, {"messages": talk("q", "a") + turn})

    assert rows(corpus.train) == [reference(talk("q"), TEMPLATE)] and corpus.counts()["documents_not_text"] == 1
    assert "line 2" in caplog.text and "message 3" in caplog.text and cause in caplog.text
    assert "template" not in caplog.text


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(
    ("columns", "variables"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"chat_template_kwargs": '{"enable_thinking": false, "tokenize": true}'}, {"enable_thinking": False}),
        ({"documents": [{"title": "t", "text": "d"}]}, {"documents": [{"text": "d"}]}),
        ({"documents": ["d", "e"]}, {"documents": [{"text": "d"}, {"text": "e"}]}),
    ],
)
def test_a_records_variables_reach_the_template(read, columns, variables, as_parquet):
    assert_reads(read({"messages": talk("q"), **columns}, as_parquet=as_parquet), talk("q"), **variables)


def test_a_sources_template_args_reach_the_template_and_a_records_own_come_first(read):
    records = [{"messages": talk("q")}, {"messages": talk("q"), "chat_template_kwargs": {"style": "own"}}]
    given = {"enable_thinking": False, "style": "shared"}

    corpus = read(*records, template_args=given)

    assert rows(corpus.train) == sorted(reference(talk("q"), TEMPLATE, **given | own) for own in ({}, {"style": "own"}))
    assert corpus.fingerprint["data[0].template_args"] == given
    with pytest.raises(InputError, match="'enable_thinkng' in its template_args"):
        read(*records, template_args={"enable_thinkng": False})
    with pytest.raises(InputError, match="does not begin with conversations"):
        read({"text": "a"}, template_args=given)


def test_documents_that_the_template_does_not_write_are_counted(tmp_path, corpus_of, chat):
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", [{"messages": talk("q"), "documents": ["d"]}]), models=[chat])
    assert corpus.counts()["documents_shortened_by_template"] == 1


def test_a_template_that_writes_no_tool_calls_stops_a_source_of_them_unless_that_is_allowed(tmp_path, corpus_of, read):
    silent = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}"
    model = save_weightless(tmp_path / "silent", byte_tokenizer(chat_template=silent))
    chats = [[*talk(f"q{number}"), CALL_F, RESULT] for number in range(100)]
    path = write_jsonl(tmp_path / "calls.jsonl", [{"messages": each} for each in chats])
    settings = {"models": [model], "seq_len": 256, "validation_rows": 0}

    with pytest.raises(InputError, match=r"documents_losing_tool_calls.*calls.jsonl.*Set chat_template.*max_skipped"):
        rows(corpus_of(path, **settings).train)

    allowed = corpus_of({"path": path, "max_skipped": 1.0}, **settings)
    assert rows(allowed.train) == sorted(reference(each, silent) for each in chats)
    assert len(rows(read(*({"messages": each} for each in chats)).train)) == 100


GOOD, BAD = talk("q", "good"), talk("q", "bad")


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(
    ("record", "reading"),
    [
        ({"messages": GOOD[:1], "chosen": GOOD[1], "rejected": BAD[1]}, 3),
        ({"messages": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]}, 3),
        ({"messages": GOOD[:1], "chosen": "good", "rejected": "bad"}, 3),
        ({"messages": GOOD[:1], "chosen": GOOD, "rejected": BAD}, 3),
        ({"messages": BAD, "chosen": GOOD, "rejected": BAD}, 3),
        ({"prompt": "q", "messages": GOOD, "chosen": GOOD, "rejected": BAD}, 2),
        ({"messages": GOOD, "chosen": "A", "prompt": GOOD[:1]}, 2),
        ({"prompt": "q", "chosen": "good", "rejected": "bad"}, 2),
    ],
)
def test_the_chosen_reply_ends_the_conversation(read, record, reading, as_parquet):
    assert_reads(read(record, as_parquet=as_parquet), GOOD, reading)


def test_column_can_name_the_rejected_reply(read):
    assert_reads(read({"messages": GOOD[:1], "chosen": GOOD[1], "rejected": BAD[1]}, column="rejected"), BAD)


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(("name", "value"), [("other_model", BAD), ("rejected", BAD[1]), ("response", "bad")])
def test_turns_in_another_column_are_an_error_unless_column_is_set(read, name, value, as_parquet):
    record = {"messages": talk("q"), name: value, "reviews": [{"author": "Ann", "text": "fine"}]}
    with pytest.raises(InputError, match=rf"has turns in column '{name}'.*Set column"):
        read(record, as_parquet=as_parquet)
    assert_reads(read(record, as_parquet=as_parquet, column="messages"), talk("q"), reading=2)


@pytest.mark.parametrize(
    "variant",
    [
        lambda n: {"messages": [*talk("q"), {"role": "assistant", "content": "a", "reasoning_content": n}]},
        lambda n: {"messages": [*talk("q"), calling(("f", {"a": n}))]},
        lambda n: {"messages": talk("q"), "chat_template_kwargs": {"style": n}},
    ],
    ids=["reasoning", "calls", "variables"],
)
def test_only_exact_copies_of_a_validation_conversation_leave_training(read, variant):
    corpus = read(*map(variant, "abcdabcd"), validation_rows=1)

    [held] = rows(corpus.validation)
    assert len(everything(corpus.train)) == 6 and held not in rows(corpus.train)
    assert corpus.fingerprint["data[0].reading"] == 3


def test_the_reading_is_the_released_one_unless_rows_may_differ(read):
    record = {"conversations": [{"from": "function_call", "value": json.dumps(F)}], "chat_template_kwargs": {"no": 1}}
    assert_reads(read(record), [CALL_F], reading=2)
    assert_reads(read(record, roles=["assistant"]), [CALL_F], reading=3)
