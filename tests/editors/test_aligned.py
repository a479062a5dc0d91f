"""The aligned atlas recovers warps and tones that the test applied, and says when it cannot."""

import pytest
import torch
from torch.nn import functional as F

import cwtorch as cw
from tests.editors.pictures import box, corners, drifts, warped

KNOTS = torch.tensor([0, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1])


def auditor(loss="rmse", **limits):
    return cw.Auditor(cw.atlas.aligned(**limits), cw.grid(4, 4), loss=loss, threshold=0.02)


@pytest.mark.parametrize("size", [(128, 128), (90, 150), (48, 48), (300, 280)])
def test_corners_that_drift_by_8_percent_are_recovered_with_a_third_changed(pairs, device, size):
    source = F.interpolate(pairs[0][:6], size, mode="bicubic", antialias=True).clamp(0, 1)
    truth = drifts(6, 0.08 * min(size), *size)
    edited = warped(source, truth) ** 0.85
    edited[..., : size[1] // 3] = source.roll(1, 0)[..., : size[1] // 3]
    verdict = auditor()(source.to(device), edited.to(device))
    assert verdict.valid.all()
    assert not verdict.accepted.any()
    assert corners(verdict.warp.cpu() - truth, *size).abs().max() < 1
    assert (verdict.tone[:, :, 2:4].cpu() - KNOTS[2:4] ** 0.85).abs().median() < 0.005


@pytest.mark.parametrize("loss", ["rmse", "mae", "dssim", lambda edit, seen: (edit[:, None] - seen).abs().amax(2)])
@pytest.mark.parametrize("value_range", [(0, 1), (-1, 1)])
def test_any_loss_accepts_a_drifted_copy(pairs, loss, value_range):
    source, (low, high) = pairs[0][:3], value_range
    edited = 0.9 * warped(source, drifts(3, 5, 128, 128)) + 0.04
    judge = cw.Auditor(cw.atlas.aligned(), cw.grid(4, 4), loss, threshold=0.005, value_range=value_range)
    verdict = judge(source * (high - low) + low, edited * (high - low) + low)
    assert verdict.accepted.all()
    assert ((verdict.audited > 0.9) & (verdict.audited < 1)).all()


def test_the_parameters_render_the_witness_that_was_graded(fresh):
    source, edited = fresh[0][:1], warped(fresh[1][:1], drifts(1, 3, 128, 128)) ** 1.1
    inner = cw.Roles.from_masks(box(8, 120, 8, 120)[None])
    verdict = cw.Auditor(cw.atlas.aligned(), inner, threshold=1)(source, edited)
    moved = warped(source, verdict.warp)[0]
    upper = torch.searchsorted(KNOTS, moved).clamp(1, 5)
    along = (moved - KNOTS[upper - 1]) / KNOTS.diff()[upper - 1]
    ends = [verdict.tone[0].gather(1, at.flatten(1)).view_as(moved) for at in (upper - 1, upper)]
    errors = (edited[0] - torch.lerp(*ends, along).clamp(0, 1))[:, 8:120, 8:120]
    assert float(verdict.grade) == pytest.approx(float(errors.square().mean().sqrt()), rel=0.03)


def test_a_fit_outside_its_limits_is_invalid(pairs):
    source = pairs[0][:3]
    moved, bright = source.roll(6, 3), (0.85 * source + 0.1)
    assert auditor()(source, moved).accepted.all()
    assert auditor()(source, bright).accepted.all()
    for verdict in (auditor(max_drift=0.03)(source, moved), auditor(max_tone=0.03)(source, bright)):
        assert verdict.reasons == ["beyond limits"] * 3
        assert not verdict.accepted.any()
        assert verdict.parameters.isnan().all()


def test_a_limit_of_zero_fits_nothing(pairs):
    source, edited = pairs[0][:3], pairs[1][:3].roll(1, 3) * 0.95
    verdict = auditor(max_drift=0, max_tone=0)(source, edited)
    torch.testing.assert_close(verdict.grade, cw.regional_costs(edited, source[:, None], cw.grid(4, 4)).amax((1, 2)))
    assert (verdict.warp == torch.eye(2, 3)).all()


@pytest.mark.parametrize("loss", ["rmse", "adaptive"])
def test_pairs_with_no_real_fit_have_their_reasons_and_leave_the_others_alone(pairs, device, loss):
    source, edited = pairs[0][:6].clone(), pairs[0][:6].clone()
    source[0] = edited[0] = 0.4
    edited[1] = torch.rand(3, 128, 128)
    edited[2, 1, 60, 60], source[3, 0, 60, 60] = torch.nan, torch.inf
    free = torch.zeros(6, 128, 128, dtype=torch.bool)
    free[4] = True
    verdict = auditor(loss)(source.to(device), edited.to(device), free=free.to(device))
    assert verdict.reasons == ["flat source", "fit failed", "not finite", "not finite", "nothing to audit", None]
    assert verdict.accepted.tolist() == [False] * 5 + [True]
    assert "flat" in auditor(loss).explain(source[0], edited[0]).text


def test_a_rejection_is_said_to_hold_for_the_fit_that_was_tried(pairs):
    why = auditor().explain(pairs[0][0], torch.where(box(40, 60, 40, 60), 0, pairs[0][0]))
    assert (why.accepted, why.decide(), why.repair) == (False, "undecided", [5])
    assert "tried" in why.text


def test_bad_settings_and_sizes_are_refused(pairs):
    for limits in ({"max_drift": 8}, {"max_drift": -0.1}, {"max_tone": float("nan")}, {"max_tone": "none"}):
        with pytest.raises(cw.InputError, match=next(iter(limits))):
            cw.atlas.aligned(**limits)
    with pytest.raises(cw.InputError, match="finite atlas"):
        cw.atlas.gain_bias(cw.atlas.aligned())
    with pytest.raises(cw.InputError, match="too small to align"):
        auditor()(pairs[0][:1, :, :12], pairs[0][:1, :, :12])
    with pytest.raises(cw.InputError, match="outside value_range"):
        auditor()(pairs[0][:1], 255 * pairs[0][:1])
