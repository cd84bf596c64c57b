import numpy as np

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

    def run_packed(self, groups):
        return self.plan.layout.stack(super().run_packed(groups))


def harvester_for(models, hook_point, **changes):
    settings = {"data": ["unread"], "seq_len": 160, "dtype": "float32", "device": "cpu"}
    config = validate(settings | {"models": models, "hook_point": hook_point} | changes)
    return StackingHarvester(config, plan_harvest(config, resolve_checkpoints(config)))


def random_ids(*lengths):
    return [np.random.default_rng(length).integers(0, tiny.VOCAB_SIZE, length) for length in lengths]
