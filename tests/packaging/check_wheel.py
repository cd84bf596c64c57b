"""The wheel, without extras, on the oldest libraries that it declares.

This builds an environment and needs a package index, so `make check-wheel` runs it and `make test` does not.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests import tiny
from tests.packaging import bare_trainer

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def bare(dist):
    """The bin folder of a new environment that has only the wheel and what it requires."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [line.replace(">=", "==") for line in declared if not line.startswith("torch")]
    torch = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith("torch==")]
    assert all("==" in line for line in oldest), "each dependency needs a lower bound"
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its gigabytes.
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [f"{folder}/bin/pip", "install", "--no-compile", "--only-binary=:all:"]
        subprocess.run([*install, dist[1], *oldest, *torch], check=True)
        yield Path(folder, "bin")


def test_the_archives_hold_the_whole_source_and_no_junk(dist):
    with tarfile.open(dist[0]) as sdist, zipfile.ZipFile(dist[1]) as wheel:
        top = {name.split("/")[1] for name in sdist.getnames()}
        installed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    source = {
        path.relative_to(ROOT / side).as_posix()
        for side in ("client", "server")
        for path in (ROOT / side).rglob("*")
        if path.suffix in (".py", ".pyi", ".typed")
    }

    assert installed == source
    folders = {"client", "configs", "docs", "proto", "server"}
    assert top - {"LICENSE"} == {".gitignore", "CHANGELOG.md", "PKG-INFO", "README.md", "pyproject.toml", *folders}


@pytest.mark.parametrize("carrier", ["chunks", "shared"])
def test_it_reads_the_same_batch_as_a_current_client(bare, serve, tmp_path, carrier):
    address = serve(epochs="forever", model_batch_size=64, buffer_mult=64).ready().address
    command = [bare / "python", "-I", bare_trainer.__file__, address, carrier]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path))

    assert found["shape"] == [40_000, 2, tiny.D_MODEL]
    assert found.pop("shared_memory") == (carrier == "shared" and sys.platform == "linux")
    assert found.items() <= bare_trainer.read(address, shared_memory=False).items()


@pytest.mark.parametrize("arguments", [["serve"], ["--help"]], ids=" ".join)
def test_the_command_says_in_one_line_to_install_the_extra(bare, tmp_path, arguments):
    result = subprocess.run([bare / "activation-server", *arguments], cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1 and "[server]" in result.stderr, result.stderr
