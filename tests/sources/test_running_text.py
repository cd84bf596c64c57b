"""Books, source code and Markdown are running text unless `sample_by` says otherwise."""

import random
import textwrap

import pytest

from activation_server.errors import InputError
from tests.sources.helpers import source_of, values

_draw = random.Random(0)
PARAGRAPHS = [" ".join(f"w{_draw.randrange(10**6)}é" for _ in range(_draw.randrange(10, 150))) for _ in range(200)]
BOOK = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in PARAGRAPHS)


@pytest.fixture
def pieces(tmp_path):
    def pieces(content, name="a.txt", **keys):
        """In the file's order."""
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        documents = source_of(tmp_path / name, tmp_path / "state", **keys)
        return [document.value for document, _ in documents.unshuffled() if document.value]

    return pieces


@pytest.mark.parametrize("between", ["\n\n", "\n"], ids=["at a blank line", "or else at a line's end"])
def test_a_book_is_cut_into_pieces_of_about_4_kb(pieces, between):
    text = BOOK.replace("\n\n", between)
    found = pieces(text + "\n")

    assert between.join(found) == text
    assert all(3000 < len(piece) < 5200 for piece in found[:-1])


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_line_ends_and_a_byte_order_mark_do_not_move_the_cuts(pieces, line_end):
    assert pieces(("\n\n" + BOOK).replace("\n", line_end).encode("utf-8-sig")) == pieces("\n\n" + BOOK)


def test_a_long_line_stays_whole_unless_it_goes_on_and_on(pieces):
    lines = [" ".join(PARAGRAPHS[:20]), " ".join(PARAGRAPHS[20:40])]
    endless = " ".join(PARAGRAPHS * 2)

    assert pieces("\n".join(lines)) == lines
    assert "".join(found := pieces(endless)) == endless
    assert len(found) > 40 and all(piece.startswith(" w") for piece in found[1:])


def test_a_folder_of_code_and_markdown_needs_no_key_and_each_short_file_is_one_document(tmp_path):
    texts = {"README.md": "# A\n\nb", "train.py": "def f():\n\n    pass", "test.py": "  x = 1", "src/Makefile": "all:"}
    for name, text in (texts | {"logo.png": "\0", "__pycache__/a.pyc": "\0", ".git/HEAD": "ref"}).items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text + "\n")

    for keys in ({}, {"format": "text"}):
        assert sorted(values(source_of(tmp_path / "code", tmp_path / "state", **keys))) == sorted(texts.values())
    assert values(source_of(tmp_path / "code" / "README.md", tmp_path / "state")) == [texts["README.md"]]


@pytest.mark.parametrize("keys", [{"truncate": True}, {"concatenate": False}])
def test_keys_that_need_documents_need_sample_by(pieces, keys):
    with pytest.raises(InputError, match=rf'{next(iter(keys))}.*Set sample_by to "line"'):
        pieces("a\nb", **keys)
    assert pieces("a\nb", sample_by="line", **keys) == ["a", "b"]
