import numpy as np
import pytest
import torch

from activation_server.harvest import losses
from activation_server.tokens.sequences import TokenSequence
from tests import tiny
from tests.models.harvesting import harvester_for, random_ids


@pytest.fixture(scope="module")
def harvester(pair):
    return harvester_for(pair[:1], ["blocks.1.hook_resid_pre", "blocks.2.hook_resid_pre"], evaluation=True)


def scores(harvester, kept, value=1.0, length=9, first_served=1, site=0, ablation=0.0):
    """The scores of one sequence, and how many forward passes they took."""
    [ids], jobs = random_ids(length), []
    values = torch.linspace(-value, 1, tiny.D_MODEL).expand(length - first_served, -1)
    served = np.arange(length) >= first_served
    splice, ablations = losses.Splice(TokenSequence(ids, served, ""), served, [values]), [values[0] * 0 + ablation]
    [found] = losses.score(harvester, [splice], [site], ablations, False, kept, lambda job: jobs.append(job) or job())
    return found.losses.tolist(), len(jobs) - 1


def test_evaluating_again_skips_the_ablated_pass_and_gives_the_same_numbers(harvester):
    kept = losses.AblatedLosses()

    assert scores(harvester, kept)[1] == 3
    assert scores(harvester, kept, value=2.0) == (scores(harvester, losses.AblatedLosses(), value=2.0)[0], 2)
    for change in ({"length": 10}, {"first_served": 2}, {"site": 1}, {"ablation": 0.5}):
        assert scores(harvester, kept, **change) == scores(harvester, losses.AblatedLosses(), **change)


def test_the_losses_that_were_used_longest_ago_make_room(harvester, monkeypatch):
    monkeypatch.setattr(losses, "KEPT_LOSSES_BYTES", 700)  # Two of these.
    kept = losses.AblatedLosses()

    assert [scores(harvester, kept, length=length)[1] for length in (7, 8, 7, 9, 7, 8)] == [3, 3, 2, 3, 2, 3]
