"""`activation-server verify`"""

import argparse

from tqdm import tqdm

from activation_client.recording_folder import Folder
from activation_client.recording_format import RecordingError


def run(arguments: argparse.Namespace) -> None:
    folder = Folder(arguments.recording)
    manifest, sizes = folder.manifest(), folder.sizes()
    shards = manifest.validation + manifest.train
    damaged = 0
    for shard in tqdm(shards, desc="Verifying", unit=" shards", disable=None if arguments.deep else True):
        try:
            folder.check_size(shard, sizes.get(shard.file))
            if arguments.deep:
                folder.load(shard, manifest)
        except RecordingError as error:
            tqdm.write(str(error))
            damaged += 1
    faults = [f"Damaged shards: {damaged:,} of {len(shards):,}."] if damaged else []
    if not manifest.complete:
        faults.append(str(folder.unfinished(manifest)))
    if faults:
        raise RecordingError(" ".join(faults))
    checked = "sizes, shapes and checksums" if arguments.deep else "sizes"
    held_out = sum(shard.rows for shard in manifest.validation)
    print(
        f"complete: {manifest.rows:,} rows and {held_out:,} validation rows in {len(shards):,} shards; {checked} match"
    )
