"""The adaptive loss: what it finds, what it ignores, and how it is calibrated and kept."""

import copy
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import cwtorch as cw
from cwtorch.audit import scales
from cwtorch.audit.losses.adaptive import KINDS
from tests.editors.pictures import blurred, box, compressed, drifts, warped

CELL = box(32, 64, 64, 96)
"""Role 6 of 4×4."""


def textured(count=2):
    return 0.5 + 2 * blurred(blurred(torch.rand(count, 3, 128, 128) - 0.5, 5), 3)


def identity(roles=None, **settings):
    return cw.Auditor(cw.atlas.identity(), roles or cw.grid(4, 4), "adaptive", threshold=1, **settings)


@pytest.mark.parametrize(
    ("kind", "fault", "field", "expected"),
    [
        ("position", lambda x: x.roll(2, 2), "shift", [0, 2]),
        ("position", lambda x: x.roll(-2, 3), "shift", [-2, 0]),
        ("colour", lambda x: x + torch.tensor([0.05, 0, -0.05])[:, None, None], "change", [0.05, 0, -0.05]),
        ("coarse structure", lambda x: x - 0.1, "change", [-0.1] * 3),
        ("lost detail", lambda x: 0.5 + 0.3 * (x - blurred(x, 21)) + (blurred(x, 21) - 0.5), "detail", 0.3),
    ],
)
def test_a_fault_is_reported_with_its_kind_and_signed_size(kind, fault, field, expected):
    source = textured()
    verdict = identity()(source, fault(source))
    found, size = getattr(verdict.errors, field)[:, 6], torch.tensor(expected).float()
    assert not verdict.accepted.any()
    assert (verdict.errors.excess[:, 6, KINDS.index(kind)] > 1).all()
    assert kind == "lost detail" or verdict.errors.kind[:, 6].tolist() == [KINDS.index(kind)] * 2
    assert (found - size).abs().max() < 0.15 * size.abs().max()
    torch.testing.assert_close(verdict.errors.excess.amax((1, 2)), verdict.grade)


def test_the_same_noise_passes_in_texture_and_is_invented_detail_in_a_smooth_area():
    source = torch.where(CELL, 0.5, torch.rand(2, 1, 128, 128))
    verdict = identity()(source, source + 0.03 * torch.randn_like(source))
    assert verdict.blocked.nonzero()[:, 1].tolist() == [6, 6]
    assert (verdict.errors.detail[:, 6] > 2).all()


def test_a_fault_blocks_its_own_role_which_an_exception_excuses(latent, fresh):
    source, edited = fresh
    edited = torch.where(box(42, 54, 74, 86), (edited + 0.5) % 1, edited)
    verdict, lenient = latent(source, edited), copy.copy(latent)
    assert verdict.blocked.nonzero()[:, 1].tolist() == [6] * 6
    lenient.exceptions = 1
    assert lenient(source, edited).accepted.all()
    excess = latent.explain(source[0], edited[0]).scene.excess
    assert excess[44:52, 76:84].min() > 1
    assert excess[~CELL].mean() < 0.7


def test_half_the_picture_moved_is_a_patchwork():
    source = blurred(textured(), 3)
    auditor = cw.Auditor(cw.atlas.aligned(), cw.grid(8, 8), "adaptive", threshold=1)
    weight = torch.sigmoid((torch.arange(128) - 63.5) / 2)
    verdict = auditor(source, torch.lerp(source, source.roll(2, 2), weight))
    assert verdict.patchwork.all()


@pytest.mark.parametrize("atlas", [cw.atlas.aligned(), cw.atlas.identity()], ids=["aligned", "identity"])
def test_free_pixels_and_those_in_no_role_have_no_effect(fresh, device, atlas):
    source, edited = (each[:2].to(device) for each in (fresh[0], warped(fresh[1], drifts(6, 2, 128, 128))))
    free, labels = box(21, 70, 33, 90).expand(2, -1, -1).to(device), cw.grid(4, 4).masks(128, 128)[0].byte().argmax(0)
    auditor = cw.Auditor(
        atlas, cw.Roles.from_labels(labels.masked_fill(box(99, 128, 0, 23), -1)), "adaptive", threshold=1
    )
    hidden = (free | box(99, 128, 0, 23).to(device))[:, None]
    plain = auditor.costs(source, edited, free=free)
    for value in (torch.nan, 1e9):
        spoiled = auditor.costs(source.masked_fill(hidden, value), edited.masked_fill(hidden, value), free=free)
        assert torch.equal(spoiled, plain)


def test_grids_labels_masks_and_weights_agree(fresh):
    source, edited, grid = fresh[0][:2], fresh[1][:2], cw.grid(3, 5)
    masks, free = grid.masks(128, 128)[0], box(10, 50, 20, 71).expand(2, -1, -1)
    expected = identity(grid).costs(source, edited, free=free)
    labels = cw.Roles.from_labels(masks.byte().argmax(0).expand(2, -1, -1))
    for roles in (labels, cw.Roles.from_masks(masks), cw.Roles.from_masks(0.3 * masks)):
        torch.testing.assert_close(identity(roles).costs(source, edited, free=free), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(cw.regional_costs(edited, source[:, None], grid, "adaptive", free), expected)


def test_a_finite_atlas_picks_its_witness(fresh):
    source, edited = fresh[0][:3], fresh[1][:3].roll(2, 3)
    shifts = cw.Auditor(cw.atlas.shifts([(0, 0), (0, 2), (2, 0)]), cw.grid(4, 4), "adaptive", threshold=1.5)
    assert shifts(source, edited).witness.tolist() == [1] * 3
    assert shifts(source, edited, action=1).accepted.all()
    assert not shifts(source, edited, action=2).accepted.any()
    stored = cw.Auditor(cw.atlas.stored(), cw.grid(4, 4), "adaptive", threshold=1.5)
    assert stored(torch.stack([source, source.flip(3), source.roll(2, 3)], 1), edited).witness.tolist() == [2] * 3


def test_a_pairs_result_depends_on_neither_its_batch_nor_its_storage(latent, fresh, device):
    packed = [(255 * each).round().byte().contiguous().to(device) for each in fresh]
    source, edited = (each / 255 for each in packed)
    whole = latent(source, edited, free="find")
    alone = cw.Verdict.cat([latent(source[at, None], edited[at, None], free="find") for at in range(6)])
    for name in ("grade", "parameters", "free", "local"):
        assert torch.equal(getattr(whole, name), getattr(alone, name))
    assert torch.equal(whole.errors.shift, alone.errors.shift)
    grade = latent(source, edited).grade
    for other in (latent(*packed), latent(source.double(), edited.double())):
        torch.testing.assert_close(other.grade.float(), grade, rtol=0.01, atol=0)
    assert len(latent(source[:0], edited[:0], free="find")) == 0


@pytest.mark.parametrize("low", [0, 1e7])
def test_float64_pairs_get_the_grades_of_float32_ones_in_a_range_that_float32_cannot_hold_too(latent, fresh, low):
    source, edited = (each[:2] for each in fresh[:2])
    auditor = copy.copy(latent)
    auditor.value_range = low, low + 1
    verdict = auditor(source.double() + low, edited.double() + low, free="find")
    assert verdict.grade.dtype == torch.float64
    torch.testing.assert_close(verdict.grade.float(), latent(source, edited, free="find").grade, rtol=0.01, atol=0)


def test_a_calibration_is_refused_for_images_that_it_does_not_serve(latent, fresh):
    for side in (64, 256):
        with pytest.raises(cw.InputError, match="calibrated on images from about 128×128"):
            latent(*(F.interpolate(each, side) for each in fresh))
    grey = [each.mean(1, keepdim=True) for each in fresh]
    assert latent(*grey).accepted.sum() >= 5
    from_grey = identity().calibrate(grey[0].repeat(2, 1, 1, 1), grey[1].repeat(2, 1, 1, 1), coverage=0.5)
    with pytest.raises(cw.InputError, match="calibrated on grey"):
        from_grey(*fresh)
    with pytest.raises(cw.InputError, match="too small for 64 roles"):
        identity(cw.grid(8, 8))(fresh[0][..., :32, :32], fresh[1][..., :32, :32])


def test_a_failed_calibration_changes_nothing(latent, pairs):
    auditor, (source, edited) = copy.copy(latent), pairs
    with pytest.raises(cw.InputError, match=r"has 28 coherent pairs.* 10 for its scales.* needs 19 more"):
        auditor.calibrate(source[:28], edited[:28], coverage=0.95)
    with pytest.raises(cw.InputError, match="flat"):
        auditor.calibrate(0 * source[:2], edited[:2])
    with pytest.raises(cw.InputError, match="no intended edit"):
        auditor.calibrate(source, edited, free="find")
    assert auditor.fingerprint() == latent.fingerprint()


def test_pairs_with_no_error_calibrate(pairs):
    source = pairs[0][:30]
    auditor = identity().calibrate(source, source, coverage=0.9)
    assert auditor(source, source).accepted.all()
    assert not auditor(source, compressed(source, 95)).accepted.any()


def test_coverage_holds_by_unit_with_scales_from_the_same_calibration():
    random, settings, covered = np.random.default_rng(0), identity(exceptions=1).settings, []

    def draw(units):
        """Two pairs for each unit, which share its level in each kind."""
        return (np.exp(random.normal(size=(units, 1, 1, 6))) * random.random((units, 2, 4, 6))).reshape(-1, 4, 6)

    for _ in range(300):
        samples = [scales.ScaleSample(each, (3, 64, 64)) for each in draw(29)]
        units = np.repeat(range(29), 2).tolist()
        loss, threshold, _ = scales.calibrated(
            settings, [], samples, units=units, owners=[], actions=(), coverage=Fraction(9, 10)
        )
        costs = (draw(100) * settings.loss.scales / loss.scales).max(2)
        covered.append((np.sort(costs)[:, -2].reshape(-1, 2).max(1) <= threshold).mean())
    assert np.mean(covered) == pytest.approx(0.9, abs=0.012)  # 19 units are left, and 18/20 is exact


def test_each_action_keeps_enough_pairs_for_its_threshold(pairs):
    auditor = cw.Auditor(cw.atlas.shifts([(0, 0), (0, 2)]), cw.grid(4, 4), "adaptive")
    action = (torch.arange(40) < 9).long()
    source, edited = (
        pairs[0][:40],
        torch.where(action[:, None, None, None] > 0, pairs[1][:40].roll(2, 3), pairs[1][:40]),
    )
    verdict = auditor.calibrate(source, edited, coverage=0.9, action=action)(source, edited, action=action)
    assert verdict.accepted[:9].all()
    torch.testing.assert_close(verdict.errors.excess.amax((1, 2)), verdict.requested)


def test_files_and_checkpoints_keep_the_calibration(latent, fresh, tmp_path):
    latent.save(tmp_path / "auditor.safetensors")
    loaded, restored = (
        cw.Auditor.load(tmp_path / "auditor.safetensors"),
        cw.Auditor(latent.atlas, latent.roles, "adaptive"),
    )
    assert restored.fingerprint() != latent.fingerprint()
    torch.nn.Sequential(restored).load_state_dict(torch.nn.Sequential(latent).state_dict())
    for other in (loaded, restored):
        assert other.fingerprint() == latent.fingerprint()
        assert torch.equal(other(*fresh).grade, latent(*fresh).grade)
    with pytest.raises(cw.InputError, match="another loss"):
        cw.Auditor(latent.atlas, latent.roles).load_state_dict(latent.state_dict())


def test_scoring_calibrates_and_grades_alike(latent, pairs, tmp_path):
    items = [{"id": f"{at:02}", "source": pairs[0][at], "edited": pairs[1][at]} for at in range(60)]
    auditor = cw.scoring.calibrate(
        items[::-1], cw.Auditor(latent.atlas, latent.roles, "adaptive"), 0.95, progress=False
    )
    assert auditor.loss.calibration() == pytest.approx(latent.loss.calibration())
    cw.scoring.score(items[:4], auditor, tmp_path / "run", progress=False)
    table = cw.scoring.read_results(tmp_path / "run")
    assert table["grade"].tolist() == pytest.approx(latent(pairs[0][:4], pairs[1][:4]).grade.tolist())
