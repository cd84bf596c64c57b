"""Finds where the tensors of a `torch.save` file lie, so that parts of it can be read without mapping it."""

import struct
import zipfile
from typing import Any

from activation_server.storage.local_file import LocalFile

_HEADER_BLOCK_BYTES = 8 << 10
_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip record's header ends with the lengths of its name and its padding.


class TorchFile:
    """Loaded as weights only, and without the tensors' elements."""

    def __init__(self, file: LocalFile) -> None:
        import torch

        with file.open(_HEADER_BLOCK_BYTES) as stream:
            records = zipfile.ZipFile(stream).infolist()
            stream.seek(0)
            self.content: Any = torch.load(stream, map_location="meta", weights_only=True)
            """What was saved, with its tensors on the meta device."""
        stored = [record for record in records if record.compress_type == zipfile.ZIP_STORED]
        self._sizes = {record_start(file, record): record.file_size for record in stored}

    def offset(self, tensor: Any) -> int | None:
        """Where its first element is. None if a zip tool has repacked the file, which torch's offsets overlook."""
        storage = tensor.untyped_storage()
        start = storage._checkpoint_offset
        if self._sizes.get(start) != storage.nbytes():
            return None
        return start + tensor.storage_offset() * tensor.element_size()


def record_start(file: LocalFile, record: zipfile.ZipInfo) -> int:
    """Where the content of a zip archive's record begins."""
    lengths = _LOCAL_HEADER.unpack(file.read(record.header_offset, _LOCAL_HEADER.size))
    return record.header_offset + _LOCAL_HEADER.size + sum(lengths)
