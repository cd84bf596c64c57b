"""Records whose data is in another column than their neighbours', or in several."""

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from activation_server.errors import InputError
from activation_server.sources.conversations import read_conversation
from activation_server.sources.documents import START
from activation_server.sources.records import read_by_shape
from tests.sources.helpers import source_of

ASKED = {"role": "user", "content": "Q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


def read_table(path, **columns):
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(pa.table(columns), path)
    else:
        pyarrow.parquet.write_table(pa.table(columns), path, write_statistics=False)
    return [document for document, _ in source_of(path, path.parent / "state").shuffled(7, START)]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_row_whose_data_is_in_a_renamed_column_is_a_fault_and_not_empty(tmp_path, name):
    found = read_table(tmp_path / name, text=["one of two", None], body=[None, "two of two"])

    assert [(document.value, "'body'" in (document.fault or "")) for document in found] == [
        (None, True),
        ("one of two", False),
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_each_row_is_read_by_its_own_shape(tmp_path, name):
    found = read_table(tmp_path / name, text=["prose", None], prompt=[None, "Q"], response=[None, "A"])

    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert [document.value for document in found] in (["prose", chat], [chat, "prose"])


def test_a_csv_row_with_only_a_title_is_empty(tmp_path):
    found = read_table(tmp_path / "a.csv", title=["the first title", "the second title"], text=["prose", None])

    assert [(document.value, document.fault) for document in found] == [(None, None), ("prose", None)]


def test_a_system_column_may_be_a_list_of_parts():
    turn = {"role": "user", "content": "Q"}

    found = read_conversation([turn], {"system": [{"type": "text", "text": "Be brief."}]})

    assert found.messages == [{"role": "system", "content": "Be brief."}, turn]


def test_token_ids_in_a_renamed_column_are_a_fault_and_a_row_of_nulls_is_empty(tmp_path):
    [renamed, _] = read_table(tmp_path / "a.parquet", input_ids=[[5, 6], None], ids=[None, [5, 6]])
    nulls = read_by_shape({"text": None, "messages": None}, None, "")

    assert "['ids'], but nothing in 'input_ids'" in renamed.fault
    assert (nulls.value, nulls.fault) == (None, None)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"instruction": "Q", "chosen_response": "good", "rejected_response": "bad"},
    ],
)
def test_a_preference_pair_beside_a_prompt_gives_the_chosen_reply(record):
    assert read_by_shape(record, None, "").value == [ASKED, GOOD]


@pytest.mark.parametrize(
    ("messages", "column", "cell"),
    [([ASKED], "chosen_response", "good"), ([GOOD], "prompt", "Q"), ([ASKED, GOOD], "history", [["a", "b"]])],
)
def test_turns_beside_a_conversation_are_not_left_out_unless_column_is_set(messages, column, cell):
    record = {"messages": messages, column: cell}

    with pytest.raises(InputError, match=f"turns in column '{column}'"):
        read_by_shape(record, None, "")
    assert read_by_shape(record, "messages", "").value == messages
