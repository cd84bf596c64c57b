"""Keeps the calibration in `state_dir`, so that a restart applies the same factors."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from activation_server.errors import InputError
from activation_server.harvest.calibration import Calibration
from activation_server.storage.atomic_write import write_atomically
from activation_server.storage.digests import digest_json
from activation_server.storage.private_folder import private_folder

log = logging.getLogger(__name__)

FORMAT = 2


def prepare_folder(path: Path) -> None:
    """Finds an unusable `state_dir` before the estimate is paid for."""
    try:
        private_folder(path.parents[1], path.parent.name)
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
    try:
        write_atomically(path, json.dumps({"format": FORMAT, "checksum": digest_json(fields), **fields}).encode())
    except OSError as error:
        raise InputError(f"The norm estimate cannot be saved in state_dir: {error}") from error
    return calibration


def _load(path: Path) -> Calibration:
    try:
        saved = json.loads(path.read_bytes())
        if (found := saved.pop("format")) != FORMAT:
            raise InputError(f"{path} has format {found}, and this version reads {FORMAT}. Upgrade, or delete it.")
        if saved.pop("checksum") != digest_json(saved):
            raise ValueError("its checksum does not match")
        return Calibration(**saved)
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Delete it, and the norms are estimated again.") from error
