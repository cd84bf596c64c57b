"""Packed sequences against the whole Hugging Face model on each alone."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny
from tests.models.harvesting import assert_close, harvester_for, random_ids
from tests.streams import hidden_states

HOOK = "blocks.2.hook_resid_pre"


@pytest.mark.parametrize("architecture", [*tiny.COMMON, "phi"])
def test_each_packed_sequence_has_the_values_that_it_has_alone(architecture, tmp_path):
    model, groups = tiny.random_model(architecture), [random_ids(20, 1, 135), random_ids(7, 30)]

    acts = harvester_for([tiny.save_model(tmp_path, model)], HOOK).run_packed(groups)

    for row, group in zip(acts, groups, strict=True):
        expected = torch.cat(hidden_states(model, group, 2))
        assert_close(row[: len(expected), 0], expected)


def test_the_bridge_runs_a_groups_sequences_apart(pair):
    group = random_ids(20, 1, 35)
    bridged = harvester_for(pair[:1], ["blocks.2.ln1.hook_in", "hook_embed"])

    assert not bridged.plan.placements[0].cut
    assert_close(bridged.run_packed([group])[0, :, 0], torch.cat(hidden_states(pair[0], group, 2)))


def test_a_cpu_spends_nothing_on_pairs_across_sequences(pair):
    harvester, group = harvester_for(pair[:1], HOOK), random_ids(40, 50, 60)

    with FlopCounterMode(display=False) as packed:
        harvester.run_packed([group])
    with FlopCounterMode(display=False) as alone:
        for sequence in group:
            harvester.run([sequence])

    assert packed.get_total_flops() == alone.get_total_flops()
