"""The token log is only a cache: whatever happens to it, the sequences are those of one undisturbed run."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from activation_server.errors import InputError
from activation_server.sources.formats import DataFile
from activation_server.tokens.vocabulary import Vocabulary
from tests.tiny import BOS
from tests.tokens.helpers import everything, numbered, plain, write_npy, write_texts

pytestmark = pytest.mark.usefixtures("small_steps")


@pytest.fixture
def data(tmp_path):
    for shard in range(3):
        write_texts(tmp_path / f"{shard}.jsonl", [*numbered(25, f"{shard}doc"), ""])
    pyarrow.parquet.write_table(pyarrow.table({"text": numbered(30, "p")}), tmp_path / "a.parquet", row_group_size=7)
    return [
        {"path": str(tmp_path / "*.jsonl"), "weight": 2},
        {"path": str(tmp_path / "a.parquet"), "repeat": True},
        {"path": write_npy(tmp_path / "a.npy", [[BOS] + [10 + row] * 20 for row in range(9)]), "repeat": True},
    ]


@pytest.fixture
def expected(tmp_path, corpus_of, data):
    corpus = corpus_of(*data, state_dir=tmp_path / "undisturbed")
    return plain(corpus.train), corpus.counts()


def log_file(tmp_path, name):
    [path] = (tmp_path / "state" / "tokens").glob(f"*/{name}.v1")
    return path


def assert_reads(corpus, expected):
    assert (plain(corpus.train), corpus.counts()) == expected
    corpus.close()


def test_restarting_from_an_earlier_commit_changes_nothing(tmp_path, corpus_of, data, expected, monkeypatch):
    commits = []
    replace = os.replace
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda draft, final: (commits.append(draft.read_bytes()), replace(draft, final)))
        assert_reads(corpus_of(*data), expected)
    commits = [commit for commit in commits if b'"sequences"' in commit]  # The others are notes.
    assert len(commits) > 50
    for commit in commits[::5]:
        log_file(tmp_path, "commit").write_bytes(commit)
        assert_reads(corpus_of(*data), expected)


def test_a_restart_reads_no_data_that_is_logged(corpus_of, data, expected, monkeypatch):
    assert_reads(corpus_of(*data), expected)
    monkeypatch.delattr(DataFile, "read")
    assert_reads(corpus_of(*data), expected)


def test_going_past_the_logs_end_does_not_tokenize_from_the_start(tmp_path, corpus_of, monkeypatch):
    path = write_texts(tmp_path / "a.jsonl", numbered(400))
    first = corpus_of(path)
    first.train.get(350)  # Of about 480.
    first.close()
    texts, encode = [], Vocabulary.encode_batch
    monkeypatch.setattr(Vocabulary, "encode_batch", lambda self, batch: texts.extend(batch) or encode(self, batch))
    everything(corpus_of(path).train)
    assert 0 < len(texts) < 130


def test_the_log_stays_a_bounded_distance_ahead(tmp_path, corpus_of):
    corpus = corpus_of(write_texts(tmp_path / "a.jsonl", numbered(2000)))
    corpus.train.get(99)
    with corpus.train._changed:
        assert corpus.train._changed.wait_for(lambda: corpus.train._length >= 100 + 32, 20)
    corpus.close()
    assert log_file(tmp_path, "index").stat().st_size == 132 * 20


@pytest.mark.parametrize("name", ["ids", "index", "commit"])
def test_a_file_that_is_cut_short_or_deleted_is_rebuilt(tmp_path, corpus_of, data, expected, name):
    assert_reads(corpus_of(*data), expected)
    size = log_file(tmp_path, name).stat().st_size
    for length in (0, 7, size // 2, size - 1):
        os.truncate(log_file(tmp_path, name), length)
        assert_reads(corpus_of(*data), expected)
    log_file(tmp_path, name).unlink()
    assert_reads(corpus_of(*data), expected)


def test_a_torn_tail_is_never_served(tmp_path, corpus_of, data, expected):
    corpus_of(*data).close()
    for name in ("ids", "index"):
        with log_file(tmp_path, name).open("ab") as file:
            file.write(b"\x01" * 20_001)
    assert_reads(corpus_of(*data), expected)


@pytest.mark.parametrize("free_bytes", [0, 101, 130, 3001, 9999])
def test_a_full_disk_is_reported_and_leaves_a_usable_log(corpus_of, data, expected, monkeypatch, free_bytes):
    pwrite = os.pwrite

    def filling(descriptor, content, offset):
        nonlocal free_bytes
        if not free_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = pwrite(descriptor, content[:free_bytes], offset)
        free_bytes -= written
        return written

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"No space left.*state_dir"):
        patch.setattr(os, "pwrite", filling)
        everything(corpus_of(*data).train)
    assert_reads(corpus_of(*data), expected)


def test_damage_in_the_middle_is_reported_and_then_repaired(tmp_path, corpus_of, data, expected):
    assert_reads(corpus_of(*data), expected)
    with log_file(tmp_path, "ids").open("r+b") as file:
        file.seek(2000)
        file.write(b"\x07\x01")
    with pytest.raises(InputError, match="is damaged at sequence"):
        everything(corpus_of(*data).train)
    assert_reads(corpus_of(*data), expected)


def test_two_servers_share_a_log(corpus_of, data, expected):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: assert_reads(corpus_of(*data), expected), range(2)))
    assert_reads(corpus_of(*data), expected)


def test_clearing_the_log_harms_neither_a_running_server_nor_the_next(tmp_path, corpus_of, data, expected):
    running = corpus_of(*data)
    with running.train._changed:  # Once it is far enough ahead, it writes nothing while the folder is removed.
        assert running.train._changed.wait_for(lambda: running.train._length >= 3 + 32, 20)
    shutil.rmtree(tmp_path / "state")
    corpus_of(*data).close()
    assert_reads(running, expected)
    assert_reads(corpus_of(*data), expected)


def test_a_fault_in_the_middle_of_the_data_is_never_an_early_end(tmp_path, corpus_of):
    path = write_texts(tmp_path / "a.jsonl", numbered(200))
    with open(path, "a") as file:
        file.write('{"text": broken}\n{"text": "more"}\n')
    for _ in range(2):
        train = corpus_of({"path": path, "streaming": True}).train
        for read in (train.count, train.get):
            with pytest.raises(InputError, match="line 201, is not valid JSON"):
                read(10_000)
        assert train.count(150) == 150
        assert len(train.get(149).ids) == 16


def test_a_file_that_shrinks_while_it_is_read_is_never_an_early_end(tmp_path, corpus_of):
    path = tmp_path / "a.txt"
    path.write_text("\n".join(numbered(2000)))
    train = corpus_of({"path": str(path), "sample_by": "line", "streaming": True}).train
    os.truncate(path, 100)
    with pytest.raises(InputError, match="has changed since the server started"):
        train.count(10**9)


def test_reading_past_the_end_is_an_index_error(tmp_path, corpus_of):
    train = corpus_of(write_texts(tmp_path / "a.jsonl", ["a"])).train
    for index in (-1, 1):
        with pytest.raises(IndexError):
            train.get(index)
