"""A hub that fails or moves never changes the sequences. They are compared with those of an undisturbed run."""

import gzip
import json
import logging

import pytest

from activation_server.errors import InputError
from activation_server.storage import hub_files, outages
from activation_server.tokens import read_ahead
from tests.hub import CUT, DROP, Hub, forget_connections, parquet
from tests.servers import eventually
from tests.tokens.helpers import numbered, plain, served, tokens_of

TEXTS = numbered(400)
PARTS = [TEXTS[first : first + 50] for first in range(0, 400, 50)]
FILES = {f"train-{number}.parquet": parquet(part, 25) for number, part in enumerate(PARTS)}
DOWNLOAD = "GET .*/resolve/.*train-"


@pytest.fixture
def hub(tmp_path, small_steps, monkeypatch):
    monkeypatch.setattr(read_ahead, "_STEPS_AHEAD", 32)
    with Hub() as hub, hub.in_this_process(tmp_path / "cache"):
        yield hub


@pytest.fixture
def start(corpus_of):
    """Opens lab/web as a new process would."""

    def start(source=(), **keys):
        forget_connections()
        return corpus_of({"path": "lab/web", **dict(source)}, **keys)

    return start


def read_and_close(corpus):
    sequences = plain(corpus.train)
    corpus.close()
    return sequences


@pytest.mark.parametrize(
    ("fault", "matching"),
    [
        *((fault, DOWNLOAD) for fault in (408, 429, 502, DROP, CUT)),
        *((502, request) for request in ("/tree/", "README", "/api/datasets/lab/web$")),
    ],
)
def test_one_failed_request_changes_nothing(hub, start, tmp_path, fault, matching):
    hub.commit("lab/web", FILES | {"README.md": b"A card."})
    hub.fail(fault, times=1, after=2 if matching == DOWNLOAD else 0, matching=matching)
    disturbed = plain(start().train)

    assert hub.failed == 1
    assert disturbed == plain(start(state_dir=tmp_path / "calm").train)


def test_a_whole_file_download_that_keeps_breaking_off_is_begun_again(hub, start):
    hub.commit("lab/web", {"train-0.txt": b"first file", "train-1.txt": b"second file"})
    hub.fail(CUT, times=3, matching=DOWNLOAD)

    assert served(start({"sample_by": "document"}).train) == tokens_of(["first file", "second file"])
    assert hub.failed == 3


def test_a_compressed_file_is_read_whole_through_broken_downloads(hub, start):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    hub.commit("lab/web", {"train-0.jsonl.gz": gzip.compress(lines.encode())})
    hub.fail(CUT, times=2, matching=DOWNLOAD)

    assert served(start().train) == tokens_of(TEXTS)
    assert hub.failed == 2


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("fault", [503, DROP])
def test_a_first_start_waits_for_the_hub_and_says_why(hub, start, background, streaming, fault):
    hub.commit("lab/web", FILES)
    hub.fail(fault)
    opening = background(start, {"streaming": streaming})
    reason = eventually(lambda: outages.current() or (opening.done() and opening.result()))
    hub.recover()

    assert "the Hugging Face Hub has been unreachable" in reason
    assert served(opening.result().train) == tokens_of(TEXTS)
    assert outages.current() is None


@pytest.mark.parametrize("status", [401, 403, 404])
def test_an_answer_that_cannot_pass_stops_the_reading_with_no_wait(hub, start, caplog, status):
    hub.commit("lab/web", FILES)
    corpus = start()
    hub.fail(status, matching=DOWNLOAD)

    with pytest.raises(InputError, match=rf"(?s)train-\d.parquet.*{status}"):
        plain(corpus.train)
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("status", [401, 403, 404])
def test_an_answer_that_cannot_pass_stops_the_start_with_no_wait(hub, start, caplog, status, streaming):
    hub.fail(status)

    with pytest.raises(InputError, match="cannot be opened on the Hugging Face Hub"):
        start({"streaming": streaming})
    assert "Trying again" not in caplog.text


def test_a_bad_file_is_not_waited_for(hub, start, caplog):
    hub.commit("lab/web", {"train-0.parquet": b"not parquet"})

    with pytest.raises(InputError, match=r"(?i)parquet"):
        start()
    assert "Trying again" not in caplog.text


def test_the_wait_ends_at_its_limit(hub, start, monkeypatch):
    monkeypatch.setattr(outages, "LIMIT_SECONDS", 0.5)
    hub.commit("lab/web", FILES)
    corpus = start()
    hub.fail(503)

    with pytest.raises(InputError, match=r"unreachable for .*HTTP 503.*start again"):
        plain(corpus.train)


def test_offline_mode_does_not_wait(hub, start, monkeypatch):
    pinned = {"revision": hub.commit("lab/web", FILES)}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    with pytest.raises(InputError, match=r"(?i)offline|outgoing traffic"):
        start(pinned)
    assert hub.requests == []


def test_closing_ends_a_wait(hub, start):
    hub.commit("lab/web", FILES)
    corpus = start()
    hub.fail(429, headers={"Retry-After": 3000})
    arrival = corpus.train.pending(10**9)
    eventually(outages.current)
    corpus.close()

    assert arrival.done()
    eventually(lambda: outages.current() is None)


def test_a_pinned_stream_is_served_from_its_log_while_the_hub_is_down_and_then_goes_on(hub, start, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    commit = hub.commit("lab/web", FILES)
    calm = start(state_dir=tmp_path / "calm", validation_rows=40)
    expected = read_and_close(calm)
    first = start(validation_rows=40)
    first.train.count(100)
    first.close()
    assert f'revision = "{commit}"' in caplog.text

    hub.commit("lab/web", {"train-0.parquet": parquet(["newer"])})
    hub.fail(503)
    caplog.clear()
    again = start({"revision": commit}, validation_rows=40)
    assert [again.train.get(index).ids.tolist() for index in range(100)] == [ids for ids, _ in expected[:100]]
    assert (again.fingerprint, plain(again.validation)) == (calm.fingerprint, plain(calm.validation))
    assert "revision =" not in caplog.text

    arrival = again.train.pending(10**9)
    eventually(outages.current)
    assert not arrival.done()
    hub.recover()
    arrival.result(90)
    assert plain(again.train) == expected


def test_an_unpinned_source_follows_the_hub_and_stays_at_its_last_commit_while_that_is_down(hub, start, caplog):
    hub.commit("lab/web", {"train-0.parquet": parquet(["older"])})
    read_and_close(start())
    commit = hub.commit("lab/web", {"train-0.parquet": parquet(["newer"])})
    read_and_close(start())
    hub.fail(503)

    assert served(start().train) == tokens_of(["newer"])
    assert f"stays at its last commit, {commit}" in caplog.text


def test_a_damaged_note_is_made_again(hub, start, tmp_path):
    hub.commit("lab/web", FILES)
    expected = plain(start(validation_rows=40).validation)
    [note] = (tmp_path / "state").glob("*/validation-*")
    note.write_bytes(note.read_bytes().replace(b"1", b"2"))

    assert plain(start(validation_rows=40).validation) == expected


@pytest.mark.parametrize("fault", [503, DROP])
@pytest.mark.parametrize("by_tag", [False, True])
def test_a_download_of_another_commit_is_not_read_while_the_hub_is_down(hub, start, background, fault, by_tag):
    old = hub.commit("lab/web", {"train-0.parquet": parquet(["older"])}, ref="v1")
    hub.commit("lab/web", {"train-0.parquet": parquet(["newer"])})
    read_and_close(start({"streaming": False}))
    hub.fail(fault)
    opening = background(start, {"streaming": False, "revision": "v1" if by_tag else old})
    eventually(lambda: hub.failed or opening.done())
    hub.recover()

    assert served(opening.result().train) == tokens_of(["older"]) and hub.failed


def test_the_download_of_the_pinned_commit_is_read_while_the_hub_is_down(hub, start, tmp_path):
    old = hub.commit("lab/web", {"train-0.parquet": parquet(["older"])})
    read_and_close(start({"streaming": False}))
    new = hub.commit("lab/web", {"train-0.parquet": parquet(["newer"])})
    online = start({"streaming": False})
    read_and_close(online)
    hub.fail(503)
    without_notes = start({"streaming": False, "revision": new}, state_dir=tmp_path / "empty")

    assert served(start({"streaming": False, "revision": old}).train) == tokens_of(["older"])
    assert (served(without_notes.train), without_notes.fingerprint) == (tokens_of(["newer"]), online.fingerprint)


def test_a_name_that_was_never_fetched_is_not_waited_for_long_and_the_error_has_both_causes(hub, start, monkeypatch):
    monkeypatch.setattr(hub_files, "NEW_NAME_SECONDS", 0.5)
    hub.fail(DROP)

    with pytest.raises(InputError, match=r"not a local path \(there is no '/.*lab/web'\).*Hub has been unreachable"):
        start()


@pytest.mark.parametrize("matching", ["/api/", DOWNLOAD])
def test_a_rate_limit_is_obeyed_and_named(hub, start, monkeypatch, matching):
    monkeypatch.setattr(hub_files, "NEW_NAME_SECONDS", 0.5)
    hub.commit("lab/web", FILES)
    hub.fail(429, matching=matching, headers={"RateLimit": '"api";r=0;t=90'})
    pauses = []

    class Stop:
        def wait(self, seconds):
            pauses.append((seconds, outages.current()))
            hub.recover()

    with outages.until(Stop()):
        corpus = start()

    [(seconds, reason)] = pauses
    assert seconds == 90 and "rate-limiting" in reason and "unreachable" not in reason
    assert served(corpus.train) == tokens_of(TEXTS)
