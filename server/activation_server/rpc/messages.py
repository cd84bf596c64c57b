"""The stream's own types as messages, and back."""

import importlib.metadata
import itertools
import json

import numpy as np

from activation_client.core.layout import ROLES, RowLayout
from activation_client.v1 import activations_pb2 as pb
from activation_server.stream.fingerprint import as_json
from activation_server.stream.interface import Description
from activation_server.stream.rows import Position, Rows


def position_message(position: Position) -> pb.Position:
    return pb.Position(epoch=position.epoch, page=position.page, offset=position.offset, row=position.row)


def unbroken_runs(rows: Rows, skipped_rows: int = 0) -> list[pb.Offer.Run]:
    breaks = np.flatnonzero((np.diff(rows.labels["page"]) != 0) | (np.diff(rows.labels["offset"]) != 1)) + 1
    return [
        pb.Offer.Run(
            start=position_message(rows[first:].start), rows=stop - first, skipped_rows=0 if first else skipped_rows
        )
        for first, stop in itertools.pairwise([0, *breaks.tolist(), len(rows)])
    ]


def identity_of(description: Description) -> pb.Identity:
    return pb.Identity(fingerprint=as_json(description.fingerprint), factors=description.factors)


def info_of(description: Description, validation_rows: int) -> pb.Info:
    """Without the mean and std."""
    return pb.Info(
        sites=[
            pb.Site(model=model, hook=hook, width=width)
            for (model, hook), width in zip(description.sites, description.layout.widths, strict=True)
        ],
        roles=ROLES,
        d_model=description.layout.d_model,
        batch_size=description.batch_size,
        identity=identity_of(description),
        config=json.dumps(description.config),
        validation_rows=validation_rows,
        server_version=importlib.metadata.version("activation-server"),
    )


def description_of(info: pb.Info) -> Description:
    return Description(
        sites=[(site.model, site.hook) for site in info.sites],
        layout=RowLayout.of(info),
        batch_size=info.batch_size,
        factors=list(info.identity.factors),
        mean=np.frombuffer(info.mean, "<f4"),
        std=np.frombuffer(info.std, "<f4"),
        fingerprint={name: json.loads(value) for name, value in info.identity.fingerprint.items()},
        config=json.loads(info.config),
    )
