import numpy as np
import torch

from activation_server.config.loading import validate
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.plan import plan_harvest
from activation_server.models.checkpoints import resolve_checkpoints
from tests import tiny


class StackingHarvester(Harvester):
    def run(self, sequences):
        """[sequences, length, sites, d_model]"""
        return self.plan.layout.stack(super().run(sequences))

    def sites(self, sequences):
        """[sequences, length, width] for each site."""
        return self.plan.layout.split(super().run(sequences))

    def packed_sites(self, groups):
        return self.plan.layout.split(super().run_packed(groups))

    def run_packed(self, groups):
        return self.plan.layout.stack(super().run_packed(groups))


def harvester_for(models, hook_point, **changes):
    settings = {"data": ["unread"], "seq_len": 160, "dtype": "float32", "device": "cpu"}
    config = validate(settings | {"models": models, "hook_point": hook_point} | changes)
    return StackingHarvester(config, plan_harvest(config, resolve_checkpoints(config)))


def random_ids(*lengths):
    return [np.random.default_rng(length).integers(0, tiny.VOCAB_SIZE, length) for length in lengths]


def loaded(harvester):
    """The harvester's one loaded model."""
    (model,) = set(harvester._models.values())
    return model


def assert_close(actual, expected, name=""):
    atol = 1e-4 * float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=atol, msg=lambda text: f"{name} {text}")


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected.float()).norm() / expected.float().norm())


def assert_each_as_alone(harvester, alone, groups):
    """The first site's values are `alone(ids)`, whether the sequences are packed in their groups or padded."""
    expected = [[alone(ids) for ids in group] for group in groups]
    for row, group in zip(harvester.packed_sites(groups)[0], expected, strict=True):
        assert_close(row[: sum(map(len, group))], torch.cat(group), "packed")
    for row, values in zip(harvester.sites(sum(groups, []))[0], sum(expected, []), strict=True):  # noqa: RUF017
        assert_close(row[: len(values)], values, "padded")


def next_token_losses(harvester, site, ids, change=None):
    states = harvester.final_states(site, ids[None], [len(ids)], change)[0]
    return torch.nn.functional.cross_entropy(
        harvester.logits(site, states)[:-1], torch.as_tensor(ids[1:]), reduction="none"
    )
