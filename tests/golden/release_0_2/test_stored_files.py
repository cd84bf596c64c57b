"""Today's code gives the streams of release 0.2.0, and opens the files that it wrote.

Where a default has changed, the config in inputs/ gains the key that gives the old stream. outputs/ never changes.
"""

import json
import shutil

import pytest
import torch

from activation_client import Recording
from tests.golden.expected import ROWS_BEFORE_STATE, client_of
from tests.golden.release_0_2.expected import CONFIGS, INPUTS, LABELS, OUTPUTS, assert_rows, read_to_end, released_rows
from tests.servers import Process


@pytest.fixture(scope="module", params=CONFIGS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def copy(name, tmp_path_factory):
    """A copy of what the release stored."""
    return shutil.copytree(OUTPUTS / name, tmp_path_factory.mktemp(name) / "stored")


@pytest.fixture(scope="module")
def servers(name, copy):
    """`live` starts on the release's `state_dir`, and `replay` on its recording."""
    arguments = {
        "live": [f"{name}.toml", "--state-dir", copy / "state_dir"],
        "replay": ["--replay", copy / "recording"],
    }
    started = {
        kind: Process(copy / kind, ["serve", *rest, "--port", 0], cwd=INPUTS) for kind, rest in arguments.items()
    }
    yield started
    for server in started.values():
        server.kill()


@pytest.mark.parametrize("kind", ["live", "replay"])
def test_the_stream_is_the_released_one(servers, name, kind):
    with client_of(servers[kind].address) as client:
        assert_rows(read_to_end(client), name)


@pytest.mark.parametrize("kind", ["live", "replay"])
def test_a_released_state_resumes_at_its_row(servers, name, kind):
    with client_of(servers[kind].address) as client:
        client.load_state_dict(json.loads((OUTPUTS / name / "state.json").read_bytes()))

        assert_rows(read_to_end(client), name, first=ROWS_BEFORE_STATE)


def test_the_released_token_logs_and_factors_are_not_lost(servers, name, copy):
    servers["live"].ready()
    stored = OUTPUTS / name / "state_dir"
    files = [path.relative_to(stored) for path in stored.rglob("*") if path.is_file()]

    assert {file.parts[0] for file in files} >= {"factors"} | ({"tokens"} if name != "tokens" else set())
    assert [file for file in files if (copy / "state_dir" / file).read_bytes() != (stored / file).read_bytes()] == []


def test_a_released_recording_is_read_with_no_server(name):
    files = list(Recording(OUTPUTS / name / "recording").files())
    served = len(released_rows(name)["acts"])  # The last partial batch is recorded, and not served.
    found = {key: torch.cat([getattr(file, key) for file in files])[:served] for key in (*LABELS, "acts")}

    assert_rows({key: value.numpy() for key, value in (found | {"acts": found["acts"].float()}).items()}, name, 0, 0)


def test_a_released_recording_passes_verify(name, launch):
    verify = launch("verify", OUTPUTS / name / "recording", "--deep")

    assert verify.wait() == 0, verify.stderr
