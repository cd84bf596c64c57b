import math

import numpy as np
import pytest
import torch

from activation_client.core.layout import RowLayout
from activation_server.errors import InputError
from activation_server.harvest.calibration import Calibration, estimate
from activation_server.harvest.saved_calibration import load_or_estimate
from tests import tiny
from tests.streams import read_rows, stream_of


def site_name(site):
    return f"site {site}"


def with_norms(*norms_by_site):
    """[rows, sites, 4]"""
    return torch.tensor(norms_by_site).T[:, :, None] * torch.tensor([0.5, -0.5, 0.5, 0.5])


def factors_of(rows, outlier_ratio=None):
    return estimate(lambda purpose: rows.flatten(1).split(3), RowLayout((4, 4)), outlier_ratio, site_name).factors(
        "mean_norm", site_name
    )


def test_a_factor_is_the_root_of_the_width_over_the_mean_norm():
    assert factors_of(with_norms([1, 3, 3, 3], [10] * 4)) == pytest.approx([0.8, 0.2])


def test_the_spread_of_the_norms_is_found_from_the_saved_statistics():
    norms = [1.0] * 99 + [50.0], [2.0, 3.0] * 50
    found = estimate(lambda purpose: [with_norms(*norms).flatten(1)], RowLayout((4, 4)), None, site_name)

    assert [found.norm_spread(site) for site in (0, 1)] == pytest.approx([np.std(n) / np.mean(n) for n in norms], 1e-4)


def test_massive_rows_get_a_warning_whose_remedy_works(settings, tmp_path, token_file, caplog):
    model = tiny.random_model()
    model.get_input_embeddings().weight.data[np.load(token_file)[3, 4]] *= 300
    changes = {"models": [tiny.save_model(tmp_path / "massive", model)], "hook_point": "blocks.0.hook_resid_pre"}

    stream_of(settings)
    stream_of(settings, **changes, outlier_ratio=10)
    assert "massive rows" not in caplog.text
    for starts in (1, 2):  # The second reads the saved estimate.
        stream_of(settings, **changes)
        assert caplog.text.count("To leave them out, set outlier_ratio = 10") == starts


def test_a_row_that_is_an_outlier_at_one_site_enters_no_factor():
    rows = with_norms([1] * 99 + [5], [1] * 99 + [200])

    assert factors_of(rows, outlier_ratio=10) == pytest.approx([2, 2])
    assert factors_of(rows) == pytest.approx([2 / 1.04, 2 / 2.99])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_at_one_site_enters_no_factor(bad):
    assert factors_of(with_norms([7, 1, 1], [bad, 4, 4])) == pytest.approx([2, 0.5])


def test_a_site_of_zeros_cannot_be_normalized():
    with pytest.raises(InputError, match="site 1 is zero in every row"):
        factors_of(with_norms([1.0, 1.0], [0.0, 0.0]))


def test_the_spread_is_exact_beside_a_huge_mean():
    rows = 10_000 + torch.randn(3000, 2, 4, generator=torch.Generator().manual_seed(0))

    found = estimate(lambda purpose: rows.flatten(1).split(1000), RowLayout((4, 4)), None, site_name)

    np.testing.assert_allclose(found.mean, rows.double().mean(0), rtol=1e-7)
    np.testing.assert_allclose(found.std, rows.double().std(0, correction=0), rtol=1e-4)


def test_the_statistics_describe_the_rows_that_are_served(settings):
    stream = stream_of(settings)
    acts = read_rows(stream)[2].float()

    assert acts.norm(dim=-1).mean(0).tolist() == pytest.approx([math.sqrt(tiny.D_MODEL)] * 2, rel=1e-3)
    np.testing.assert_allclose(stream.description.mean, acts.mean(0).flatten(), atol=2e-3)
    np.testing.assert_allclose(stream.description.std, acts.std(0, correction=0).flatten(), atol=2e-3)


def test_position_zero_enters_no_factor(settings, tmp_path):
    def factors(bos_scale):
        model = tiny.random_model()
        model.model.embed_tokens.weight.data[tiny.BOS] *= bos_scale
        models = [tiny.save_model(tmp_path / str(bos_scale), model)]
        return stream_of(settings, models=models, hook_point="blocks.0.hook_resid_pre").description.factors

    assert factors(1000) == factors(1)


def test_the_factors_do_not_depend_on_model_batch_size(settings, tmp_path):
    one, eight = (
        stream_of(settings, batch_size=5, norm_batches=7, model_batch_size=size, state_dir=tmp_path / str(size))
        for size in (1, 8)
    )

    assert one.description.factors == pytest.approx(eight.description.factors, rel=1e-6)


def test_given_factors_are_applied_as_they_are(settings):
    raw, scaled = (read_rows(stream_of(settings, normalize=how))[2] for how in ("none", [2.0, 0.25]))

    assert torch.equal(scaled, raw * torch.tensor([[2.0], [0.25]], dtype=torch.bfloat16))


def test_a_restart_reads_the_saved_estimate(settings, tmp_path):
    stream_of(settings)
    (saved,) = (tmp_path / "state" / "factors").iterdir()
    zeros = [[0.0] * tiny.D_MODEL] * 2
    saved.unlink()
    load_or_estimate(saved, lambda: Calibration([2, 4], None, zeros, zeros, []))

    assert stream_of(settings).description.factors == pytest.approx([32**0.5 / 2, 32**0.5 / 4])
    assert stream_of(settings, seed=1).description.factors[0] != pytest.approx(32**0.5 / 2)

    saved.write_text('{"format": 2, "mean_no')
    with pytest.raises(InputError, match=r"is damaged.*Delete it"):
        stream_of(settings)


def test_no_flipped_bit_in_the_factors_file_changes_a_factor_unnoticed(tmp_path):
    path = tmp_path / "factors.json"
    true = Calibration([5.625, 0.1], [56.25, 1e-07], [[0.5], [-1.0]], [[2.0], [3.0]], [[0, 1]])
    load_or_estimate(path, lambda: true)
    content = path.read_bytes()
    assert load_or_estimate(path, pytest.fail) == true

    for bit in range(8 * len(content)):
        path.write_bytes((int.from_bytes(content) ^ 1 << bit).to_bytes(len(content)))
        try:
            assert load_or_estimate(path, pytest.fail) == true  # 1e-07 is also 1E-07.
        except InputError as error:
            assert str(path) in str(error)
