"""The real `datasets` and `huggingface_hub` clients, against a small hub on loopback."""

import hashlib
import io
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from activation_server.errors import InputError
from tests.tokens.helpers import numbered, served, tokens_of

NEW, OLD = "a" * 40, "b" * 40
REVISIONS = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}
CARD = b"""---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: test, path: en/test-*}
- config_name: fr
  data_files: fr/*
---
"""


def parquet(texts):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "url": texts}), file, row_group_size=4)
    return file.getvalue()


TEXTS = numbered(20)
WEB = {
    "README.md": CARD,
    "en/train-0.parquet": parquet(TEXTS[:10]),
    "en/train-1.parquet": parquet(TEXTS[10:]),
    "en/test-0.parquet": parquet(["held out"]),
    "fr/0.parquet": parquet(["bonjour"]),
}
REPOSITORIES = {
    "lab/web": {NEW: WEB, OLD: {**WEB, "fr/0.parquet": parquet(["salut"])}},
    "lab/pile": {NEW: {"train/00.jsonl.zst": zstandard.compress(b'{"text": "packed", "meta": {}}\n')}},
    "lab/sheet": {
        NEW: {
            "README.md": b"---\nconfigs:\n- {config_name: default, data_files: a.csv, sep: ';'}\n---\n",
            "a.csv": b"id;text\n1;007\n",
        }
    },
    "lab/nested": {
        NEW: {
            "README.md": b"---\nconfigs:\n- {config_name: default, data_files: a.json, field: rows}\n---\n",
            "a.json": b'{"rows": [{"text": "inside"}]}',
        }
    },
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        route = r"(?:/api)?/datasets/(\w+/\w+)(?:/(resolve|tree|revision|paths-info)/([^/]+)/?(.*))?"
        name, action, revision, path = re.fullmatch(route, unquote(url.path)).groups()
        if name == "lab/gated":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in REPOSITORIES:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := REVISIONS.get(revision or "main")):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = REPOSITORIES[name][commit]
        missing = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if action == "resolve":
            return self.send_file(files[path], commit) if path in files else self.reply(404, headers=missing)
        if action in (None, "revision"):
            return self.reply(200, json.dumps({"id": name, "sha": commit}).encode())
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": commit} for file in files]
        folders = {file.rpartition("/")[0] for file in files} - {""}
        entries += [{"type": "directory", "path": folder, "size": 0, "oid": commit} for folder in folders]
        if action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            entries = [entry for entry in entries if re.search(rf'[="]{re.escape(entry["path"])}(["&]|$)', asked)]
        elif path and path not in folders:
            return self.reply(404, headers=missing)
        elif "recursive=true" in url.query.lower():
            entries = [entry for entry in entries if not path or entry["path"].startswith(path + "/")]
        else:
            entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == path]
        return self.reply(200, json.dumps(entries).encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, content[int(span[1]) : int(span[2]) + 1], headers)
        return self.reply(200, content, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    import datasets

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, cache = f"http://127.0.0.1:{server.server_port}", tmp_path_factory.mktemp("cache")
    resolve = socket.getaddrinfo

    def only_this_hub(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_this_hub)
        patch.setenv("no_proxy", "*")
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(huggingface_hub.constants, name, value)
        for name, value in {
            "HF_ENDPOINT": endpoint,
            "HF_DATASETS_CACHE": cache / "datasets",
            "DOWNLOADED_DATASETS_PATH": cache / "downloads",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,  # It would ask a second host.
        }.items():
            patch.setattr(datasets.config, name, value)
        forget_connections()
        yield
    forget_connections()
    server.shutdown()
    server.server_close()


def forget_connections():
    huggingface_hub.close_session()
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("streaming", [True, False])
def test_a_hub_set_gives_its_splits_at_a_named_commit(corpus_of, streaming):
    corpus = corpus_of({"path": "lab/web", "validation_split": "test", "streaming": streaming}, validation_rows=9)
    assert (served(corpus.train), served(corpus.validation)) == (tokens_of(TEXTS), tokens_of(["held out"]))
    assert corpus.fingerprint["data[0].content"] == f"lab/web@{NEW}/en/train"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ({"path": "lab/web", "subset": "fr"}, "bonjour"),
        ({"path": "lab/web", "subset": "fr", "revision": "v1"}, "salut"),
        ({"path": "lab/web", "split": "test"}, "held out"),
        ({"path": "lab/pile"}, "packed"),
        ({"path": "lab/sheet"}, "007"),
        ({"path": "lab/nested", "streaming": False}, "inside"),
    ],
)
def test_subset_split_revision_and_card_choose_the_text(corpus_of, source, text):
    assert served(corpus_of(source).train) == tokens_of([text])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"path": "lab/none"}, "doesn't exist"),
        ({"path": "lab/gated"}, "HF_TOKEN.*gated"),
        ({"path": "lab/web", "revision": "v9"}, "Revision 'v9'"),
        ({"path": "lab/web", "subset": "de"}, r"'de' not found.*\['en', 'fr'\]"),
        ({"path": "lab/web", "split": "dev"}, r"no split 'dev'.*\['train', 'test'\]"),
        ({"path": "lab/nested"}, r"'field'. Set streaming = false"),
    ],
)
def test_a_bad_hub_source_is_refused(corpus_of, source, cause):
    with pytest.raises(InputError, match=cause):
        corpus_of(source)
