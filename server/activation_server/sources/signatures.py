"""Refuses a file whose first bytes show that it is not what its name says."""

import re

from activation_server.errors import InputError
from activation_server.sources.formats import is_code
from activation_server.storage.local_file import LocalFile

_HEAD_BYTES = 1024
_DOWNLOAD = "Download it again from the file's direct address, logged in if it is gated."
_STAND_INS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s+(ext-.*\s+)*oid ": (
        "a Git LFS pointer, and not the data. Fetch the data with `git lfs pull`."
    ),
    rb"/annex/objects/\S+\s*\Z": "a git-annex pointer, and not the data. Fetch the data with `git annex get`.",
    rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>": f"an object store's error message, and not the data. {_DOWNLOAD}",
    rb"((40\d:? )?(Entry |Repository |Revision )?Not Found|Invalid (username or password|credentials.*)\."
    rb"|Access to (dataset|model) \S+ is restricted.*)\s*\Z": f"a server's refusal, and not the data. {_DOWNLOAD}",
}
_WEB_PAGE = rb"(<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(!doctype html|html[\s>])"
_NOT_TEXT = {
    b"\x1f\x8b": "compressed with gzip. Add .gz to its name.",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Add .zst to its name.",
    b"\xfd7zXZ\0": "compressed with xz. Add .xz to its name.",
    b"PK\x03\x04": "a zip archive, or a workbook. Unpack it, or export it as CSV.",
    b"PAR1\x15": 'a Parquet file. Set format = "parquet".',
    b"ARROW1\0": 'an Arrow file. Set format = "arrow".',
    b"\x93NUMPY": "a NumPy array. End its name in .npy, and leave format out.",
}


def check_signature(file: LocalFile, kind: str, is_compressed: bool = False) -> None:
    """`kind` is the format that the file is about to be read in."""
    head = file.read(0, _HEAD_BYTES)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, cause in _STAND_INS.items():
        if re.match(pattern, text, re.IGNORECASE):
            raise InputError(f"{file.label} is {cause}")
    if re.match(_WEB_PAGE, text, re.IGNORECASE) and not (kind == "text" and is_code(file.path)):
        anyway = " To serve the page itself, end its name in .html." if kind == "text" else ""
        raise InputError(f"{file.label} is an HTML page, such as a failed download leaves. {_DOWNLOAD}{anyway}")
    if kind in ("text", "json", "csv") and not is_compressed:
        for start, cause in _NOT_TEXT.items():
            if head.startswith(start):
                raise InputError(f"{file.label} is {cause}")
