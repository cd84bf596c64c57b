"""Tables that were joined from several, in which each row has its data in a column of its own."""

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from activation_server.sources.conversations import read_conversation
from activation_server.sources.documents import START
from tests.sources.helpers import source_of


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
