"""Reads streams in the test's own process, and works out what they should hold without the code under test."""

import contextlib
import itertools

import numpy as np
import torch
import transformers

from activation_client import EndOfStream
from activation_client.core.layout import from_bits
from activation_server.config.loading import validate
from activation_server.stream.live_setup import set_up_live
from activation_server.stream.rows import BEGINNING


def stream_of(settings, **changes):
    return set_up_live(validate(settings | changes))


def read_rows(stream, start=BEGINNING, at_least=None):
    """The labels, epochs and activations from `start` to the end, or to a little past `at_least` rows."""
    parts, count = [], 0
    with contextlib.closing(stream.read(start)) as steps:
        for rows in (step.rows for step in steps if step.rows):
            parts.append(rows)
            count += len(rows.labels)
            if at_least and count >= at_least:
                break
    epochs = np.concatenate([np.full(len(rows.labels), rows.epoch) for rows in parts])
    return np.concatenate([rows.labels for rows in parts]), epochs, acts_of(stream, parts)


def acts_of(stream, parts):
    """bfloat16 [rows, sites, d_model]"""
    layout = stream.description.layout
    values = np.concatenate([np.zeros((0, layout.width), np.int16), *(rows.values for rows in parts)])
    return layout.stack(from_bits(values))


def places(labels):
    return list(zip(labels["sequence"].tolist(), labels["position"].tolist(), strict=True))


def batches(client, count=None):
    """The client's next batches, or all that remain."""
    found = []
    with contextlib.suppress(*([] if count else [EndOfStream])):
        for _ in range(count) if count else itertools.count():
            found.append(client.next_batch())
    return found


def rows_of(found):
    """(sequence, position, activations' bytes) for each row of some batches, in order."""
    return [
        (sequence, position, acts.tobytes())
        for batch in found
        for sequence, position, acts in zip(
            batch.sequence.tolist(), batch.position.tolist(), batch.acts.float().cpu().numpy(), strict=True
        )
    ]


@torch.no_grad()
def hidden_states(model, sequences, block):
    """For each sequence, run alone through the whole Hugging Face model: the input of `block`, [length, d_model]."""
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    return [model(torch.tensor([list(ids)]), output_hidden_states=True).hidden_states[block][0] for ids in sequences]
