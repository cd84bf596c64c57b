import shutil

import pytest

from tests.recording.support import ROW_BYTES, run_record


@pytest.fixture(scope="session")
def made(pair, token_file, tmp_path_factory):
    """Settings, and a recording of them: 464 rows in 10 files, and 44 validation rows. Do not change it."""
    folder = tmp_path_factory.mktemp("made")
    settings = {
        "models": pair,
        "hook_point": "blocks.2.hook_resid_pre",
        "data": [str(token_file)],
        "seq_len": 9,
        "batch_size": 8,
        "buffer_mult": 8,
        "model_batch_size": 4,
        "validation_rows": 44,
        "dtype": "float32",
        "device": "cpu",
        "state_dir": str(folder / "state"),
    }
    return settings, run_record(settings, folder / "recording", "--max-file-bytes", 50 * ROW_BYTES)


@pytest.fixture
def settings(made):
    return made[0]


@pytest.fixture
def recording(made, tmp_path):
    return shutil.copytree(made[1], tmp_path / "recording")
