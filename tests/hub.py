"""A stand-in for the Hugging Face Hub, on loopback, with faults that any thread can switch on."""

import contextlib
import hashlib
import io
import json
import re
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from activation_server.sources import files
from activation_server.tokens import mixing, read_ahead

DROP, CUT = "drop", "cut"
"""Faults besides a status: close the connection with no answer, or halfway through the body."""

_API = re.compile(r"/api/(datasets|models)/([\w.-]+/[\w.-]+)(?:/(tree|revision|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(datasets)/)?([\w.-]+/[\w.-]+)/(resolve)/([^/]+)/(.*)")


@dataclass
class _Fault:
    kind: int | str
    times: int | None
    after: int
    matching: str
    headers: dict | None


class Hub:
    """Serves from the moment that it is made. Use it in a `with`, or call `close`."""

    def __init__(self):
        self.requests = []
        """Each as "GET /path"."""
        self.failed = 0
        """How many requests have met a fault."""
        self.sent_bytes = 0
        self.gated = set()
        self._revisions, self._files, self._fault, self._lock = {}, {}, None, threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self._server.handle_error = lambda request, address: None  # Clients are killed.
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, name, files, kind="datasets", ref="main", commit=None):
        """Points `ref` at a new commit, and returns that. `files` is a folder, or bytes by path."""
        if not isinstance(files, dict):
            files = {str(path.relative_to(files)): path.read_bytes() for path in Path(files).rglob("*.*")}
        commit = commit or hashlib.sha1(repr((name, sorted(files.items()))).encode()).hexdigest()
        self._files[kind, name, commit] = files
        self._revisions.setdefault((kind, name), {}).update({ref: commit, commit: commit})
        return commit

    def fail(self, kind=503, times=None, after=0, matching="", headers=None):
        """Replaces any earlier fault. `kind` is a status, DROP or CUT.

        Of the requests in whose "GET /path" the pattern `matching` is found, `after` pass, and then `times` fail.
        """
        self._fault = _Fault(kind, times, after, matching, headers)

    def recover(self):
        self._fault = None

    def environment(self, cache):
        """For a new interpreter, which then knows no other hub. A forked one needs `run_with_hub`."""
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_DATASETS_CACHE": str(cache / "datasets"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "*",
        }

    @contextlib.contextmanager
    def in_this_process(self, cache):
        with pytest.MonkeyPatch.context() as patch:
            point_here(patch, self.endpoint, cache)
            yield self
        forget_connections()

    def close(self):
        """Connections are refused from here on."""
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            fault = self._fault
            if fault is None or fault.times == 0 or not re.search(fault.matching, request):
                return None
            fault.after -= 1
            if fault.after >= 0:
                return None
            fault.times = fault.times and fault.times - 1
            self.failed += 1
            return fault


def point_here(patch, endpoint, cache):
    """The libraries read their environment when they are imported. Any other host is then a failed assertion."""
    import datasets

    resolve = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    patch.setattr(socket, "getaddrinfo", only_loopback)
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
    patch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    patch.setattr("transformers.utils.hub._hf_api", None)  # It keeps the endpoint that it was made with.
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


def forget_connections():
    """Along with the listings that they have cached, as a restart would."""
    huggingface_hub.close_session()
    huggingface_hub.HfFileSystem.clear_instance_cache()


def run_with_hub(arguments):
    """A `Process`'s target. Its arguments are the hub's endpoint, a cache folder, and then the command line's."""
    from activation_server.__main__ import main

    endpoint, cache, *argv = arguments
    point_here(pytest.MonkeyPatch(), endpoint, Path(cache))
    main([str(argument) for argument in argv])


def read_little_ahead(patch):
    """So that the hub is still needed after the start."""
    patch.setattr(files, "BUFFER_DOCUMENTS", 10)
    patch.setattr(mixing, "BUNDLE_DOCUMENTS", 5)
    patch.setattr(read_ahead, "AHEAD_SEQUENCES", 8)
    patch.setattr(read_ahead, "_STEPS_AHEAD", 8)


def run_reading_little_ahead(arguments):
    read_little_ahead(pytest.MonkeyPatch())
    run_with_hub(arguments)


def parquet(texts, row_group_size=4):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "url": texts}), file, row_group_size=row_group_size)
    return file.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        asked = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        fault = hub._fault_for(f"{self.command} {unquote(url.path)}")
        self.is_cut = fault is not None and fault.kind == CUT
        if fault and fault.kind == DROP:
            return None
        if fault and not self.is_cut:
            return self.reply(fault.kind, headers=fault.headers)
        if not (route := _API.fullmatch(unquote(url.path)) or _FILE.fullmatch(unquote(url.path))):
            return self.reply(404)
        kind, name, action, revision, path = route.groups()
        repository = (kind or "models", name)
        if name in hub.gated:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if repository not in hub._revisions:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := hub._revisions[repository].get(revision or "main")):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub._files[*repository, commit]
        if action == "resolve":
            return self.send_file(files[path], commit) if path in files else self.send_missing(commit)
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self.reply(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": commit} for file in files]
        folders = {file.rpartition("/")[0] for file in files} - {""}
        entries += [{"type": "directory", "path": folder, "size": 0, "oid": commit} for folder in folders]
        if action == "paths-info":
            entries = [entry for entry in entries if re.search(rf'[="]{re.escape(entry["path"])}(["&]|$)', asked)]
        elif path and path not in folders:
            return self.send_missing(commit)
        elif "recursive=true" in url.query.lower():
            entries = [entry for entry in entries if not path or entry["path"].startswith(path + "/")]
        else:
            entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == path]
        return self.reply(200, json.dumps(entries).encode())

    do_HEAD = do_POST = do_GET

    def send_missing(self, commit):
        self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    def send_file(self, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers)
        return self.reply(200, content, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.hub.sent_bytes += len(body)
            self.wfile.write(body[: len(body) // 2] if self.is_cut else body)

    def log_message(self, *_):
        pass
