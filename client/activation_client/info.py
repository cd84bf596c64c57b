"""What a client knows about its stream."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from activation_client.core.layout import RowLayout, unequal_widths
from activation_client.errors import RequestError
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
    widths: tuple[int, ...]
    """One for each site."""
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
    """float32 [sites, d_model], or a list for sites of unequal width: an estimate for the rows that it returns."""
    std: torch.Tensor = field(repr=False, compare=False)
    roles: tuple[str, ...]
    """What `Batch.role` indexes."""

    @property
    def d_model(self) -> int:
        """The width of every site. It raises `RequestError` if they differ."""
        if (width := RowLayout(self.widths).d_model) is None:
            raise unequal_widths(self.widths)
        return width

    def to_json(self) -> str:
        """All of it, for saving beside trained weights."""
        fields = vars(self) | {"sites": list(map(asdict, self.sites)), "d_model": RowLayout(self.widths).d_model}
        return json.dumps(fields, default=torch.Tensor.tolist, ensure_ascii=False)


def site_numbers(sites: list[int | str], known: Sequence[Site | pb.Site]) -> list[int]:
    """A site's name is `model:hook`, or the hook alone if that is unique."""
    names = [f"{site.model}:{site.hook}" for site in known]

    def number_of(name: str) -> int:
        found = [number for number, site in enumerate(known) if name in (names[number], site.hook)]
        if len(found) > 1:
            raise RequestError(
                f"sites has {name!r}, which fits {[names[n] for n in found]}. Give one of those, or its number."
            )
        if not found:
            raise RequestError(
                f"sites has {name!r}. The nearest sites are {difflib.get_close_matches(name, names, 4, 0)}."
            )
        return found[0]

    return [number_of(site) if isinstance(site, str) else site for site in sites]


def check_expected(expect: str | list[str], sites: Sequence[Site], address: str) -> None:
    """Each name is `model:hook`, a model or a hook. One that is not in a list must fit every site."""
    if expect == list(dict.fromkeys(site.model for site in sites)):  # As in the config's `models`.
        return
    names = [expect] * len(sites) if isinstance(expect, str) else expect
    found = [f"{site.model}:{site.hook}" for site in sites]
    if len(names) != len(sites) or any(
        name not in (whole, site.model, site.hook) for name, whole, site in zip(names, found, sites, strict=True)
    ):
        raise RequestError(
            f"expect is {expect!r}, but {address} gives this client {found}. If that is the stream that you want, "
            "copy that list into expect. Otherwise check the address."
        )


def pick_sites(n_sites: int, sites: list[int], argument: str = "sites") -> list[int]:
    if sites and max(sites) >= n_sites:
        raise RequestError(f"{argument} has {max(sites)}, but the sites are 0 to {n_sites - 1}.")
    return sites or list(range(n_sites))


def describe(info: pb.Info, sites: list[int], batch_size: int, normalized: bool) -> Info:
    sites = pick_sites(len(info.sites), sites)
    whole = RowLayout.of(info)
    layout = whole.select(sites)
    factors = tuple(info.identity.factors[site] for site in sites)

    def statistic(data: bytes) -> torch.Tensor:
        values = torch.from_numpy(whole.pick(np.frombuffer(data, "<f4"), sites))
        return layout.arrange(values if normalized else values / layout.spread(factors))

    return Info(
        sites=tuple(Site(info.sites[site].model, info.sites[site].hook) for site in sites),
        widths=layout.widths,
        batch_size=batch_size or info.batch_size,
        factors=factors,
        normalized=normalized,
        validation_rows=info.validation_rows,
        config=json.loads(info.config),
        fingerprint={name: json.loads(value) for name, value in sorted(info.identity.fingerprint.items())},
        server_version=info.server_version,
        mean=statistic(info.mean),
        std=statistic(info.std),
        roles=tuple(info.roles),
    )
