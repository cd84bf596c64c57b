"""Other users cannot read a corpus through `state_dir`, unless it is marked as their group's."""

import stat

from activation_server.storage.private_folder import GROUP_MARK
from tests.sources.helpers import write_documents
from tests.tokens.helpers import numbered


def modes(folders):
    return {folder.name: stat.S_IMODE(folder.stat().st_mode) for folder in folders if folder.is_dir()}


def test_a_server_closes_its_folders_old_ones_too_and_leaves_the_rest(serve, tmp_path):
    state = tmp_path / "state"
    for name in ("", "tokens", "hub", "not ours"):
        (state / name).mkdir(exist_ok=True)
        (state / name).chmod(0o755)

    serve(data=[write_documents(tmp_path / "a.jsonl", numbered(50))], norm_batches=1).ready()

    found = modes([state, *state.iterdir()])
    assert (found.pop("state"), found.pop("not ours")) == (0o755, 0o755)
    assert set(found.values()) == {0o700} and found.keys() >= {"tokens", "hub", "factors"}


def test_a_marked_state_dir_is_open_to_its_group_and_no_further(corpus_of, small_steps, tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / GROUP_MARK).touch()

    corpus_of(write_documents(tmp_path / "a.jsonl.gz", numbered(50)))

    found = modes((tmp_path / "state").rglob("*"))
    assert set(found.values()) == {0o2770} and found.keys() >= {"tokens", "blocks"}
