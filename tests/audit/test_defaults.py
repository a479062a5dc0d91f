"""Each default closes a way to a wrong verdict. Each test shows that way, and that it is closed."""

import math

import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

import cwtorch as cw


def auditor(atlas=None, threshold=0.02, roles=None, **options):
    return cw.Auditor(atlas or cw.atlas.identity(), roles or cw.grid(2, 2), threshold=threshold, **options)


def test_uint8_and_both_float_ranges_give_one_verdict(device):
    source, edited = torch.randint(0, 256, (2, 3, 3, 20, 24), dtype=torch.uint8, device=device)
    atlas = cw.atlas.rotations([-10, 10], border="fill")
    expected = auditor(atlas)(source / 255, edited / 255).grade
    signed = auditor(atlas, value_range=(-1, 1))
    for grade in (
        auditor(atlas)(source, edited).grade,
        signed(source / 127.5 - 1, edited / 127.5 - 1).grade,
        signed(source, edited / 127.5 - 1).grade,
    ):
        torch.testing.assert_close(grade, expected)


def test_transforms_get_floats_in_the_range_and_cannot_spoil_the_source():
    source = torch.randint(0, 128, (2, 3, 8, 8), dtype=torch.uint8)
    atlas = cw.atlas.from_transforms({"overblown": lambda x: x.mul_(9), "double": lambda x: 2 * x})
    for given in (source, source / 255):
        verdict = auditor(atlas)(given, 2 * source)
        assert verdict.witness.tolist() == [1, 1]
        assert verdict.grade.max() < 1e-6


def test_wide_integers_need_their_range():
    source = torch.full((1, 3, 8, 8), 1000, dtype=torch.uint16)
    edited = torch.full_like(source, 1819)
    with pytest.raises(cw.InputError, match=r"source was a uint16.*\(0, 4095\)"):
        auditor()(source, edited)
    assert auditor(value_range=(0, 4095))(source, edited).grade.item() == pytest.approx(0.2)


@pytest.mark.parametrize("atlas", [cw.atlas.identity(), cw.atlas.from_transforms({"squash": torch.sigmoid})], ids=repr)
@pytest.mark.parametrize("wrong", ["source", "edited"])
@pytest.mark.parametrize("value", [-0.6, 255.0])
def test_a_value_far_out_of_range_is_refused_or_invalid(atlas, wrong, value, device):
    images = dict(zip(("source", "edited"), torch.rand(2, 3, 3, 8, 11, device=device), strict=True))
    images[wrong][1, 2, 7, 10] = value
    with pytest.raises(cw.InputError, match=rf"{wrong} has values from .*{value:g}.* in pair 1, outside value_range"):
        auditor(atlas)(**images)
    verdict = auditor(atlas, math.inf)(**images, sync=False)
    assert verdict.valid.tolist() == verdict.accepted.tolist() == [True, False, True]


def test_a_little_overshoot_is_no_error_and_costs_share_the_check():
    edited, witnesses = torch.tensor([-0.4, 1.4]).expand(1, 3, 2, 2), torch.zeros(1, 1, 3, 2, 2)
    assert cw.regional_costs(edited, witnesses, cw.grid(1, 2)).flatten().tolist() == pytest.approx([0.4, 1.4])
    with pytest.raises(cw.InputError, match="witnesses has values from -1 to -1"):
        cw.regional_costs(edited, witnesses - 1, cw.grid(1, 2))
    assert cw.regional_costs(edited, witnesses - 1, cw.grid(1, 2), sync=False).isnan().all()


def test_borders_that_a_warp_cannot_know_are_not_audited(device):
    scene = 0.5 + torch.rand(1, 3, 34, 44, device=device) / 2
    source, edited = scene[..., 2:32, 2:42], scene[..., :30, 3:43]
    verdict = auditor(cw.atlas.shifts(2))(source, edited)
    assert (verdict.grade.item(), cw.atlas.shifts(2).names[verdict.witness]) == (0, "down 2, left 1")
    assert verdict.audited.item() == pytest.approx(28 * 39 / (30 * 40))
    assert not auditor(cw.atlas.shifts(2, border="fill"))(source, edited).accepted


@pytest.mark.parametrize("size", [(28, 28), (21, 34)])
def test_rotations_with_fill_equal_torchvision_and_without_it_skip_exactly_the_filled_pixels(size, device):
    source, angles = torch.rand(2, 3, *size, device=device), [-20, 0, 33.3]
    turned = torch.stack([functional.rotate(source, angle, InterpolationMode.BILINEAR) for angle in angles], 1)
    filled = cw.atlas.rotations(angles, border="fill")
    torch.testing.assert_close(filled.render(source), turned, atol=1e-5, rtol=0)
    edited = torch.rand_like(source)
    torch.testing.assert_close(auditor(filled).costs(source, edited), cw.regional_costs(edited, turned, cw.grid(2, 2)))

    unknown = filled.render(torch.ones_like(source))[:, :, 0] < 1 - 1e-5
    costs = auditor(cw.atlas.rotations(angles)).costs(source, edited)
    for q in range(len(angles)):
        alone = cw.regional_costs(edited, turned[:, q, None], cw.grid(2, 2), free=unknown[:, q])
        torch.testing.assert_close(costs[:, q, None], alone)


def test_affine_warps_equal_torchvision():
    source = torch.rand(1, 1, 20, 27)
    atlas = cw.atlas.affine(
        [{"angle": 12, "scale": 1.2, "translate": (3, -1)}, [[1, 0, 0.5], [0, 1, 0]]], border="fill"
    )
    expected = [
        functional.affine(source, angle, move, scale, [0, 0], InterpolationMode.BILINEAR)
        for angle, move, scale in [(-12, [3, -1], 1.2), (0, [0.5, 0], 1)]
    ]
    torch.testing.assert_close(atlas.render(source), torch.stack(expected, 1), atol=1e-5, rtol=0)
    square = source[..., :20]
    quarter = auditor(cw.atlas.rotations([90]))(square, square.rot90(1, (2, 3)))
    assert (quarter.grade.item(), quarter.audited.item()) == (0, 1)


@pytest.mark.parametrize("margin", [0, 1, 4, 30])
def test_free_pixels_grow_by_the_margin_and_hold_anything(margin, device):
    source, free = torch.rand(1, 3, 20, 24, device=device), torch.zeros(1, 1, 20, 24, dtype=torch.uint8, device=device)
    free[..., 2, 9] = free[..., 17, 22] = 255
    grown = torch.nn.functional.max_pool2d(free.float(), 2 * margin + 1, 1, margin) > 0
    edited = torch.where(grown, torch.tensor([torch.nan, 1e6, 0], device=device)[:, None, None], source)
    verdict = auditor(free_margin=margin)(source, edited, free=free)
    assert verdict.audited.item() == pytest.approx(1 - grown.float().mean().item())
    assert verdict.accepted.item() == verdict.valid.item() == (margin < 30)
    if 0 < margin < 30:
        assert not auditor(free_margin=margin - 1)(source, edited, free=free, sync=False).accepted


def test_a_sliver_is_diluted():
    source, free = torch.zeros(1, 3, 40, 40), torch.zeros(1, 40, 40, dtype=torch.bool)
    free[0, :20, :20], free[0, 0, 0] = True, False
    edited = source.clone()
    edited[..., 0, 0] = 0.1
    assert auditor()(source, edited, free=free).grade.item() == pytest.approx(0.1 / math.sqrt(100))
    assert auditor(min_support=0)(source, edited, free=free).grade.item() == pytest.approx(0.1)


def test_exceptions_cannot_excuse_the_only_audited_roles():
    source, free = torch.zeros(2, 3, 8, 8), torch.ones(2, 8, 8, dtype=torch.bool)
    free[0, :4, :4] = free[1, :4] = False
    verdict = auditor(exceptions=1)(source, source + 1, free=free)
    assert (verdict.valid.tolist(), verdict.accepted.tolist()) == ([False, True], [False, False])
    tiny = torch.zeros(1, 3, 2, 2)
    assert not auditor(roles=cw.grid(4, 4), exceptions=4)(tiny, tiny + 1).valid


def test_audited_is_the_share_in_some_role():
    source, masks = torch.zeros(1, 3, 4, 10), torch.zeros(2, 4, 10)
    masks[0, :, :4], masks[1, :, 2:6] = 0.5, 2
    labels = torch.tensor([0, 0, 0, 1, 1, 1, -1, -1, -1, -1]).expand(4, 10)
    for roles in (cw.Roles.from_masks(masks), cw.Roles.from_labels(labels)):
        assert auditor(roles=roles)(source, source).audited.item() == pytest.approx(0.6)
        assert auditor(roles=roles)(source, source, free=(labels == 0)[None]).audited.item() == pytest.approx(0.3)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("loss", ["rmse", "max"])
def test_a_diverged_edit_is_invalid_whatever_the_exceptions_and_spares_the_rest(bad, loss, device):
    source = torch.rand(3, 3, 8, 8, device=device)
    edited = source.clone()
    edited[1, 1, 7, 0], edited[2] = bad, source[2] / 2
    verdict = auditor(exceptions=2, loss=loss)(source, edited.requires_grad_())
    assert (verdict.valid.tolist(), verdict.accepted.tolist()) == ([True, False, True], [True, False, False])
    assert verdict.certificate[1].tolist() == [False, False, True, False]
    assert not verdict.patchwork.any()
    verdict.grade.sum().backward()
    assert edited.grad.isfinite().all()
    assert edited.grad.flatten(1).any(1).tolist() == [False, False, True]


def test_a_broken_witness_explains_nothing_but_leaves_the_others():
    edited = torch.rand(1, 3, 8, 8)
    witnesses = torch.stack([edited, edited + 0.25], 1)
    witnesses[0, 0, 0, 0, 7] = torch.nan
    verdict = auditor(cw.atlas.stored(), exceptions=1)(witnesses, edited)
    assert (verdict.witness.item(), verdict.valid.item(), verdict.accepted.item()) == (1, True, False)
    assert verdict.certificate[0, 1]


def test_a_parents_half_and_checkpoint_keep_the_threshold():
    parent = torch.nn.ModuleDict({"auditor": auditor(cw.atlas.rotations([3.3]), 0.123456789)})
    source, edited = torch.rand(2, 1, 3, 20, 24)
    before = parent["auditor"](source, edited).grade
    parent.half().train()
    assert parent["auditor"].threshold == 0.123456789
    assert torch.equal(parent["auditor"](source, edited).grade, before)
    fresh = torch.nn.ModuleDict({"auditor": auditor(threshold=None)})
    fresh.load_state_dict(parent.state_dict())
    assert fresh["auditor"].threshold == 0.123456789


def offset_pairs(offsets):
    offsets = torch.as_tensor(offsets, dtype=torch.float32)
    source = torch.zeros(len(offsets), 3, 4, 4)
    return source, source + offsets[:, None, None, None]


@pytest.mark.parametrize(
    ("count", "coverage", "rank"), [(39, 0.975, 39), (100, 0.9, 91), (99, 0.07, 7), (200, 0.975, 196)]
)
def test_calibration_takes_the_conformal_rank(count, coverage, rank):
    pairs = offset_pairs((torch.randperm(count) + 1) / 256)
    calibrated = auditor(threshold=None).calibrate(*pairs, coverage=coverage)
    assert calibrated.threshold == pytest.approx(rank / 256)
    assert calibrated(*pairs).accepted.sum() == rank


def test_calibration_by_unit_takes_each_units_worst_across_batches():
    batches = [
        dict(zip(("source", name), offset_pairs(offsets), strict=True), unit=units)
        for name, offsets, units in [
            ("coherent", [0.1, 0.1, 0.1, 0.2], np.array(list("aaab"))),
            ("edited", [0.5, 0.1, 0.1, 0.3], list("accd")),
        ]
    ]
    assert auditor().calibrate(iter(batches), coverage=0.6).threshold == pytest.approx(0.3)
    with pytest.raises(cw.InputError, match=r"4 units.*at least 9"):
        auditor().calibrate(batches, coverage=0.9)


def test_calibration_by_action_gives_each_its_own_positive_unit():
    atlas = cw.atlas.from_transforms(
        {"keep": lambda x: x, "a": lambda x: x + 0.5, "b": lambda x: x + 0.75}, ["keep", "lift", "lift"]
    )
    calibrated = auditor(atlas).calibrate(
        *offset_pairs([0, 0, 0.52, 0.79]), coverage=0.5, action=["keep", "keep", 1, 1]
    )
    assert calibrated.threshold == 1
    assert calibrated.action_thresholds == pytest.approx({"keep": 1e-6, "lift": 0.04}, rel=1e-4)
    verdict = calibrated(*offset_pairs([0.77, 0.0, 0.79]), action="lift")
    assert verdict.requested.tolist() == pytest.approx([0.5, 12.5, 1], rel=1e-4)
    assert (verdict.accepted.tolist(), verdict.witness.tolist(), verdict.requested_witness.tolist()) == (
        [True, False, True],
        [2, 0, 2],
        [2, 1, 2],
    )
    with pytest.raises(cw.InputError, match="action 'lift' has 0 coherent pairs"):
        calibrated.calibrate(*offset_pairs([0, 0]), coverage=0.5, action="keep")
    assert calibrated.calibrate(*offset_pairs([0.125]), coverage=0.5).action_thresholds is None
    assert calibrated.threshold == pytest.approx(0.125)


def test_calibration_refuses_invalid_or_too_few_pairs_and_no_threshold_gives_no_verdict():
    blank = auditor(threshold=None)
    with pytest.raises(cw.InputError, match=r"38 coherent pairs.*at least 39"):
        blank.calibrate(*offset_pairs([0.1] * 38))
    with pytest.raises(cw.InputError, match=r"1 invalid pairs, first at \[50\]"):
        blank.calibrate(*offset_pairs([0.1] * 50 + [math.nan]))
    with pytest.raises(cw.InputError, match="no threshold"):
        blank(*offset_pairs([0.1]))
