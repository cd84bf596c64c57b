"""Labels, sites by name and sites of unequal width, on every way to a trainer."""

import json
import pickle

import pytest
import torch

from activation_client import Recording, RequestError, fold_factors
from tests.cluster.test_reading import Service
from tests.numbered import Numbered, serve_numbered, values
from tests.recording.support import record_stream
from tests.servers import Process
from tests.streams import batches

WIDTHS = (4, 2, 4)
UNEQUAL = {"n_sites": 3, "widths": WIDTHS, "factor": 2.0}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    server = Process(tmp_path_factory.mktemp("unequal") / "server", Numbered(**UNEQUAL), target=serve_numbered)
    yield server.ready().address
    server.kill()


def check(batch, sites=(0, 1, 2), shards=1, scale=1):
    for site, acts in zip(sites, batch.site_acts, strict=True):
        assert torch.equal(acts.float() * scale, values(batch.sequence, [site])[:, 0, : WIDTHS[site]].float())
    own = batch.sequence // shards
    assert torch.equal(batch.source_index, own % 3) and torch.equal(batch.role, own % 7)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_each_site_arrives_at_its_own_width(address, connect, shared_memory):
    options = {"shared_memory": shared_memory, "batch_size": 30}
    check(connect(address, **options).next_batch())
    check(connect(address, sites=[1, 2], normalize=False, **options).next_batch(), (1, 2), scale=2)


def test_what_needs_one_width_says_what_to_use_and_loses_no_row(address, connect):
    client = connect(address)
    for needs_one_width in (client.next, lambda: client.info.d_model, lambda: client.next_batch().acts):
        with pytest.raises(RequestError, match=r"differ in width \(4, 2, 4\).*site_acts.*sites="):
            needs_one_width()
    batch, info = pickle.loads(pickle.dumps((client.next_batch(), client.info)))

    assert batch.sequence[0] == 8 and "acts" in repr(batch) and info == client.info
    assert info.widths == tuple(map(len, info.mean)) == WIDTHS and json.loads(info.to_json())["widths"] == [4, 2, 4]
    assert connect(address, sites=[2, 0]).next().shape == (8, 2, 4) and connect(address, sites=1).info.d_model == 2


def test_sites_are_picked_by_name(address, connect):
    check(connect(address, sites=["model 2:hook", 1]).next_batch(), (2, 1))
    assert connect(address, sites="model 1:hook").next().shape == (8, 2)
    for name, words in (("hook", "fits .*model 0:hook"), ("model 1:hoook", r"nearest sites are \['model 1:hook'")):
        with pytest.raises(RequestError, match=words):
            connect(address, sites=name).next()


def test_through_shards(spawn, connect, tmp_path):
    for batch in batches(connect(Service(spawn, tmp_path / "addresses", (40, 40), UNEQUAL).address, sites=[1, 0])):
        check(batch, (1, 0), shards=2)


def test_through_a_recording_and_its_replay(launch, connect, tmp_path):
    folder = record_stream(Numbered(n_rows=50, **UNEQUAL), tmp_path / "out", 300)
    recording = Recording(folder)
    replayed = batches(connect(launch("serve", "--replay", folder, "--port", 0, "--epochs", 2).address))

    assert recording.widths == WIDTHS and len(replayed) == 12
    for batch in (*recording.files(), *replayed):
        check(batch)


@pytest.mark.parametrize("form", ["side by side", "lists", "numbered keys"])
def test_factors_fold_into_weights_for_unequal_widths(form):
    torch.manual_seed(0)
    factors, raw = [2.0, 0.5, 3.0], [torch.randn(5, width) for width in WIDTHS]
    shapes = {"W_enc": lambda width: (width, 7), "W_dec": lambda width: (7, width), "b_dec": lambda width: (width,)}
    weights = {key: [torch.randn(shape(width)) for width in WIDTHS] for key, shape in shapes.items()}

    def flat(weights):
        return {key: torch.cat(parts, dim=int(key == "W_dec")) for key, parts in weights.items()}

    def run(weights, acts):
        return (torch.cat(acts, 1) @ weights["W_enc"] @ weights["W_dec"] + weights["b_dec"]).split(WIDTHS, 1)

    if form == "side by side":
        folded = fold_factors(flat(weights), factors, widths=WIDTHS)
    elif form == "lists":
        folded = flat(fold_factors(weights, factors))
    else:
        saved = fold_factors({f"{key}.{n}": parts[n] for key, parts in weights.items() for n in range(3)}, factors)
        folded = flat({key: [saved[f"{key}.{n}"] for n in range(3)] for key in weights})

    scaled = run(flat(weights), [acts * factor for acts, factor in zip(raw, factors, strict=True)])
    for found, expected, factor in zip(run(folded, raw), scaled, factors, strict=True):
        torch.testing.assert_close(found * factor, expected, rtol=1e-4, atol=1e-4)
