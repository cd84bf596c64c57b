"""What a client knows about its stream."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from activation_client.errors import RequestError
from activation_client.layout import RowLayout
from activation_client.v1 import activations_pb2 as pb


@dataclass(frozen=True)
class Site:
    """One model at one hook point."""

    model: str
    hook: str


@dataclass(frozen=True)
class Info:
    """The stream as one client reads it: everything per site follows that client's `sites`."""

    sites: tuple[Site, ...]
    d_model: int
    batch_size: int
    factors: tuple[float, ...]
    """What the server multiplies each site's activations by."""
    normalized: bool
    """False if this client undoes the factors."""
    validation_rows: int
    config: dict[str, Any]
    """The server's config, less `state_dir` and the prompt cache's keys."""
    fingerprint: dict[str, Any]
    """What decides the rows and values, with models and data pinned to their content."""
    server_version: str
    mean: torch.Tensor = field(repr=False, compare=False)
    """float32 [sites, d_model]: an estimate for the rows that this client returns."""
    std: torch.Tensor = field(repr=False, compare=False)

    def to_json(self) -> str:
        """All of it, for saving beside trained weights."""
        return json.dumps(asdict(self), default=torch.Tensor.tolist, ensure_ascii=False)


def pick_sites(n_sites: int, sites: list[int]) -> list[int]:
    if sites and max(sites) >= n_sites:
        raise RequestError(f"sites has {max(sites)}, but the server's sites are 0 to {n_sites - 1}.")
    return sites or list(range(n_sites))


def describe(info: pb.Info, sites: list[int], batch_size: int, normalized: bool) -> Info:
    sites = pick_sites(len(info.sites), sites)
    whole = RowLayout.of(info)
    layout = whole.select(sites)
    factors = tuple(info.identity.factors[site] for site in sites)

    def statistic(data: bytes) -> torch.Tensor:
        values = torch.from_numpy(whole.pick(np.frombuffer(data, "<f4"), sites))
        return layout.stack(values if normalized else values / layout.spread(factors))

    return Info(
        sites=tuple(Site(info.sites[site].model, info.sites[site].hook) for site in sites),
        d_model=layout.d_model,
        batch_size=batch_size or info.batch_size,
        factors=factors,
        normalized=normalized,
        validation_rows=info.validation_rows,
        config=json.loads(info.config),
        fingerprint={name: json.loads(value) for name, value in sorted(info.identity.fingerprint.items())},
        server_version=info.server_version,
        mean=statistic(info.mean),
        std=statistic(info.std),
    )
