"""Keeps calibrations in `state_dir`, so that a restarted server applies exactly the same factors."""

import json
import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from activation_server.digests import digest_json
from activation_server.errors import InputError
from activation_server.harvest.calibration import Calibration

log = logging.getLogger(__name__)

FORMAT = 2
"""Format 1 is the same without the checksum."""


def prepare_folder(path: Path) -> None:
    """Finds an unusable `state_dir` before the estimate is paid for."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() and not os.access(path.parent, os.W_OK):
            raise PermissionError(f"{path.parent} is read-only")
    except OSError as error:
        raise InputError(f"state_dir cannot be written: {error}") from error


def load_or_estimate(path: Path, estimate: Callable[[], Calibration]) -> Calibration:
    if path.exists():
        log.info("Using the norm estimate saved in %s", path)
        return _load(path)
    calibration = estimate()
    fields = asdict(calibration)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w") as file:
            json.dump({"format": FORMAT, "checksum": digest_json(fields), **fields}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(f"The norm estimate cannot be saved in state_dir: {error}") from error
    return calibration


def _load(path: Path) -> Calibration:
    try:
        saved = json.loads(path.read_bytes())
        if (found := saved.pop("format")) not in (1, FORMAT):
            raise InputError(f"{path} has format {found}, and this version reads 1 to {FORMAT}. Upgrade, or delete it.")
        if found > 1 and saved.pop("checksum") != digest_json(saved):
            raise ValueError("its checksum does not match")
        return Calibration(**saved)
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Delete it, and the norms are estimated again.") from error
