import pytest

from tests.servers import Process
from tests.serving.numbered import Numbered, serve_numbered


@pytest.fixture
def numbered(spawn):
    """Starts a server of `Numbered(**fields)`. It does not wait for it."""
    return lambda **fields: spawn(serve_numbered, Numbered(**fields))


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """One server of `Numbered()` for a whole module."""
    server = Process(tmp_path_factory.mktemp("endless") / "server", Numbered(max_passes=4), target=serve_numbered)
    yield server.ready()
    server.kill()
