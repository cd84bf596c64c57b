"""`activation-server verify`"""

import argparse

from tqdm import tqdm

from activation_client.core.recording_folder import Folder
from activation_client.core.recording_format import RecordingError


def run(arguments: argparse.Namespace) -> None:
    folder = Folder(arguments.recording)
    manifest, sizes = folder.manifest(), folder.sizes()
    files = manifest.validation + manifest.train
    damaged = 0
    for file in tqdm(files, desc="Verifying", unit=" files", disable=None if arguments.deep else True):
        try:
            folder.check_size(file, sizes.get(file.name))
            if arguments.deep:
                folder.load(file, manifest)
        except RecordingError as error:
            tqdm.write(str(error))
            damaged += 1
    faults = [f"Damaged files: {damaged:,} of {len(files):,}."] if damaged else []
    if not manifest.complete:
        faults.append(str(folder.unfinished(manifest)))
    if faults:
        raise RecordingError(" ".join(faults))
    checked = "sizes, shapes and checksums" if arguments.deep else "sizes"
    held_out = sum(file.rows for file in manifest.validation)
    print(f"complete: {manifest.rows:,} rows and {held_out:,} validation rows in {len(files):,} files; {checked} match")
    if not manifest.has_checksum:
        print("The manifest is older than release 0.3.0 and has no checksum, so its factors could not be checked.")
