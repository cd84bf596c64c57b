"""Opens sources with no tokenizer, and writes the same documents in every format."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import zstandard

from activation_server.config import Source
from activation_server.sources.documents import START
from activation_server.sources.find import open_source


def source_of(path, state_dir, **keys):
    return open_source(Source(path=str(path), **keys), state_dir)


def values(documents, key=7):
    return [document.value for document, _ in documents.shuffled(key, START) if document.value is not None]


def write_documents(path, texts):
    """In the format that the name says. In a text file, a blank line follows each."""
    name, records = path.name, [{"id": number, "text": text} for number, text in enumerate(texts)]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)
    elif name.endswith(".feather"):
        pyarrow.feather.write_feather(pa.table({"text": pa.array(texts).dictionary_encode()}), path)
    else:
        text = io.StringIO()
        if ".csv" in name:
            csv.writer(text).writerows([("id", "text"), *enumerate(texts)])
        elif ".jsonl" in name:
            text.writelines(json.dumps(record) + "\n" for record in records)
        else:
            text.write(json.dumps(records, indent=1) if ".json" in name else "\n\n".join(texts))
        compress = {".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)
        path.write_bytes(compress(text.getvalue().encode()))
    return str(path)
