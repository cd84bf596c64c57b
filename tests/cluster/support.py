"""What a sharded service should give, worked out with no Ray, front or client."""

import contextlib
import functools

import numpy as np

from activation_client.core.layout import LABELS
from activation_server.config.loading import validate
from activation_server.stream.live_setup import set_up_live
from activation_server.stream.one_shard import OneShard
from activation_server.stream.rows import BEGINNING
from tests.streams import acts_of
from tests.tokens.helpers import write_texts


def ragged(folder, documents=40):
    """Settings for one file of text, whose documents differ so much in length that shards end unevenly."""
    texts = [f"doc {number} " + "abcdefg"[number % 7] * (number**3 % 31) for number in range(documents)]
    return {"data": [write_texts(folder / "corpus.jsonl", texts)]}


def shares_of(settings):
    config, calibrations = validate(settings), []

    def agree(own):
        calibrations.append(calibrations[0] if calibrations else own())
        return calibrations[0]

    opened = functools.partial(set_up_live, config, agree=agree)
    return [OneShard(opened(shard=shard), shard, config.shards) for shard in range(config.shards)]


def merged(shares, start=BEGINNING):
    """The labels, epochs and activations of all the shares' rows, sorted by position."""
    parts = []
    for share in shares:
        with contextlib.closing(share.read(start)) as steps:
            parts += [step.rows for step in steps if step.rows]
    labels = np.concatenate([np.zeros(0, LABELS), *(rows.labels for rows in parts)])
    epochs = np.array([rows.epoch for rows in parts for _ in rows.labels], int)
    order = np.lexsort((labels["offset"], labels["page"], epochs))
    return labels[order], epochs[order], acts_of(shares[0], parts)[order]


def expected_rows(settings):
    """As `rows_of` gives them."""
    labels, _, acts = merged(shares_of(settings))
    return [
        (int(label["sequence"]), int(label["position"]), row.tobytes())
        for label, row in zip(labels, acts.float().numpy(), strict=True)
    ]
