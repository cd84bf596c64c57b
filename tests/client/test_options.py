"""`expect`, `normalize` as an attribute, and `Batch.state`."""

import pickle

import pytest
import torch

from activation_client import RequestError, Site

HOOK = "blocks.2.hook_resid_pre"


def test_expect_refuses_other_models_hooks_counts_and_orders_at_every_kind_of_read(plain, serve, connect, pair):
    address, names = plain, [f"{model}:{HOOK}" for model in pair]

    for right in (names, pair, HOOK, [Site(model, HOOK) for model in pair]):
        assert connect(address, expect=right).next().shape[1] == 2
    assert connect(serve(hook_point=[HOOK, "blocks.1.hook_resid_pre"]).address, expect=pair).next().shape[1] == 4
    assert connect(address, sites=1, expect=names[1]).next().ndim == 2
    for wrong in (names[::-1], names[:1], pair[0], "blocks.1.hook_resid_pre", []):
        client = connect(address, expect=wrong)
        for read in (client.next, client.next, lambda: client.info, lambda: client.activations([5, 6])):  # noqa: B023
            with pytest.raises(RequestError, match=f"but {address} gives this client .*{pair[1]}:{HOOK}"):
                read()
        assert client.state_dict()["fingerprint"] is None
    with pytest.raises(RequestError, match="expect must be a list"):
        connect(address, expect={"models": pair})


def test_normalize_can_be_set_between_batches_and_other_options_say_that_they_cannot(serve, connect, caplog):
    address = serve(normalize=[8, 0.5]).address
    client, scaled = connect(address), connect(address)
    factors = torch.tensor([8, 0.5])[:, None]
    assert torch.equal(client.next(), scaled.next()) and client.info.normalized

    client.normalize = False
    assert torch.equal(client.next(), scaled.next() / factors)
    assert torch.equal(client.info.mean, scaled.info.mean / factors) and not client.info.normalized
    client.normalize = True
    assert torch.equal(client.next(), scaled.next())

    assert "changes nothing" not in caplog.text
    client.batch_size = 4
    assert "Setting batch_size on a BufferClient changes nothing" in caplog.text


def test_each_batch_carries_the_state_just_after_it(plain, connect):
    client, resumed = connect(plain), connect(plain)
    batches, states = zip(*[(client.next_batch(), client.state_dict()) for _ in range(4)], strict=True)

    resumed.load_state_dict(pickle.loads(pickle.dumps(batches[1])).state)

    assert tuple(batch.state for batch in batches) == states
    assert torch.equal(resumed.next(), batches[2].acts)
