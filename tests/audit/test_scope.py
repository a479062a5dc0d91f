"""Which pixels each witness is judged on, and how few are too few."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from tests import oracles

MOVES = st.lists(st.tuples(st.integers(-9, 9), st.integers(-13, 13)), min_size=1, max_size=4, unique=True)


def shifted(images, down, right):
    """With NaN where the source says nothing."""
    padded = torch.nn.functional.pad(images, [16] * 4, value=math.nan)
    return padded[..., 16 - down : 16 - down + images.shape[2], 16 - right : 16 - right + images.shape[3]]


@given(moves=MOVES, loss=st.sampled_from(["rmse", "max"]), labelled=st.booleans(), masked=st.booleans())
def test_each_shift_is_judged_on_the_pixels_that_it_knows(moves, loss, labelled, masked, device):
    source, edited = torch.rand(2, 2, 1, 10, 14)
    free = (torch.rand(2, 10, 14) < 0.3) & masked
    labels = torch.randint(-1, 4, (10, 14))
    roles = cw.Roles.from_labels(labels, count=4) if labelled else cw.grid(2)
    weights = labels == torch.arange(4)[:, None, None] if labelled else oracles.grid_weights(2, 2, 10, 14)
    auditor = cw.Auditor(cw.atlas.shifts(moves), roles, loss, threshold=0.5)
    arguments = {"source": source.to(device), "edited": edited.to(device), "free": free.to(device) if masked else None}
    costs, verdict = auditor.costs(**arguments).cpu(), auditor(**arguments)

    grades, shares = [], []
    for q, move in enumerate(moves):
        witness = shifted(source, *move)
        unseen = witness[:, 0].isnan() | free | ((labels < 0) & labelled)
        expected = torch.tensor(oracles.regional_costs(edited, witness[:, None], weights, loss, unseen)[:, 0]).float()
        torch.testing.assert_close(costs[:, q], expected)
        shares.append((~unseen).float().mean((1, 2)))
        grades.append(torch.where((~unseen).sum((1, 2)) >= 10 * 14 // 32, expected.amax(1), math.inf))
    grade, witness = torch.stack(grades, 1).min(1)
    torch.testing.assert_close(verdict.grade.cpu(), grade)
    audited = torch.stack(shares, 1).gather(1, witness[:, None])[:, 0]
    torch.testing.assert_close(verdict.audited.cpu()[grade.isfinite()], audited[grade.isfinite()])


def squares(edited, witnesses):
    return (edited[:, None] - witnesses).square().mean(2)


KINDS = {
    "fused": lambda atlas: (atlas, "rmse"),
    "structural": lambda atlas: (atlas, "dssim"),
    "features": lambda atlas: (atlas, cw.FeatureDistance(torch.nn.Conv2d(3, 8, 3, padding=1))),
    "function": lambda atlas: (atlas, squares),
    "convex": lambda atlas: (cw.atlas.gain_bias(atlas), "rmse"),
}


def auditor_of(kind, atlas, **options):
    atlas, loss = KINDS[kind](atlas)
    return cw.Auditor(atlas, cw.grid(3), loss, threshold=0.01, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_quarter_turns_hide_nothing_from_the_unturned_witness(kind, device):
    source = torch.rand(1, 3, 18, 32, device=device).expand(3, -1, -1, -1)
    edited = source.clone()
    edited[1, :, :, :6] = 0
    edited[2] = torch.rand(3, 18, 32)
    edited[2, :, :, 7:25] = source[2, :, :, 7:25].rot90(1, (1, 2))
    auditor = auditor_of(kind, cw.atlas.rotations([0, 90, 180, 270]))
    verdict = auditor(source, edited)
    assert (verdict.accepted.tolist(), verdict.witness[::2].tolist()) == ([True, False, True], [0, 1])
    assert verdict.audited[::2].tolist() == [1, 18 / 32]
    assert auditor.explain(source[2], edited[2]).scene.keep.sum() == 18 * 18


@pytest.mark.parametrize("kind", KINDS)
def test_a_witness_that_knows_almost_nothing_explains_nothing(kind):
    source, edited = torch.rand(2, 1, 3, 24, 24)
    edited[..., -1, -1] = source[..., 0, 0]
    auditor = auditor_of(kind, cw.atlas.shifts([(23, 23), (0, 40), (0, 0)]))
    verdict, why = auditor(source, edited), auditor.explain(source[0], edited[0])
    assert verdict.valid and verdict.witness == 2 and verdict.local > 0.01 and verdict.repair == 9
    assert not (verdict.accepted or why.accepted) and why.certificate and len(why.repair) == 9
    assert not auditor(source, edited, action=0).accepted
    assert not cw.project(auditor, source, edited, [0], [0]).mask.any()
    for temperature in (0, 1e-4):
        loss = cw.training.WitnessLoss(auditor, temperature)(source, edited)
        assert loss.item() == pytest.approx(verdict.grade.item(), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_an_audit_needs_a_hundredth_of_the_picture(kind, device):
    source, free = torch.rand(4, 3, 100, 100, device=device), torch.ones(4, 100, 100, dtype=torch.bool, device=device)
    free[1, 0, 0] = free[2, 0, :99] = free[3, 45:55, 45:55] = False
    verdict = auditor_of(kind, cw.atlas.identity())(source, source, free=free)
    assert verdict.reasons == ["nothing to audit"] * 3 + [None] and verdict.accepted.tolist() == [False] * 3 + [True]
    assert verdict.audited.tolist() == pytest.approx([0, 1e-4, 99e-4, 0.01])
    assert auditor_of(kind, cw.atlas.identity(), min_audited=0)(source, source, free=free).valid[1:].all()
    assert "nothing to audit" in auditor_of(kind, cw.atlas.identity()).explain(source[1], source[1], free=free[1]).text


@pytest.mark.parametrize(("side", "valid"), [(1, False), (5, False), (6, True)])
def test_small_roles_are_the_users_choice_down_to_32_pixels(side, valid):
    source, labels = torch.rand(1, 3, 128, 128), torch.full((128, 128), -1)
    labels[:side, :side] = 0
    for roles in (cw.Roles.from_labels(labels), cw.Roles.from_masks(labels[None] == 0)):
        assert cw.Auditor(cw.atlas.identity(), roles, threshold=0.1)(source, source).valid == valid


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("profile", ["sigmoid", "gaussian", "floor"])
def test_a_soft_mask_frees_its_feathered_edge_but_not_its_tail(profile, dtype, device):
    radius = (torch.arange(96.0) - 48).hypot(torch.arange(96.0)[:, None] - 48).to(device)
    soft = {
        "sigmoid": torch.sigmoid((12 - radius) / 2),
        "gaussian": (-((radius / 10) ** 2)).exp(),
        "floor": (radius < 12) + 0.004,
    }[profile]
    source, other = torch.rand(2, 3, 96, 96, device=device)
    edited = torch.stack([source.lerp(other, soft), torch.where(radius < 30, other, source)])
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(4), threshold=0.01)
    verdict = auditor(source.expand_as(edited), edited, free=soft.to(dtype).expand(2, -1, -1))
    assert verdict.valid.all() and verdict.accepted.tolist() == [True, False]


def test_an_edit_can_hide_nothing_under_highlights(device):
    ramp = torch.linspace(0.05, 0.8, 64, device=device)
    source = (ramp * (0.9 + 0.1 * torch.rand(1, 3, 64, 64, device=device))).expand(5, -1, -1, -1)
    edited = (source * torch.tensor([1, 1, 1.9], device=device)[:, None, None]).clamp(max=1)
    edited[1, :, 10:30, 2:12] = 1  # white where the scene is dark
    edited[2, :2, :, 50:] = 0  # other channels changed, where the blue rightly clips
    edited[3, 2, 4:] = 1  # one channel saturated nearly everywhere
    edited[4, 2] = 1
    auditor = cw.Auditor(cw.atlas.gain_bias(ignore_saturated=True), cw.grid(4), threshold=0.02)
    verdict = auditor(source, edited)
    assert verdict.accepted.tolist() == [True] + [False] * 4 and verdict.audited[0] < 0.75
    assert verdict.reasons == [None] * 4 + ["saturated"]
    assert auditor(source[:1], edited[:1], free=torch.ones_like(source[:1, 0])).reasons == ["nothing to audit"]


@pytest.mark.parametrize("hole", [math.nan, math.inf])
def test_a_warp_takes_nothing_from_a_source_pixel_that_has_no_weight(hole, device):
    source = torch.rand(2, 3, 12, 40, device=device)
    edited, free = source.clone(), torch.zeros(2, 12, 40, dtype=torch.bool, device=device)
    source[:, :, 4:6, 4:6], source[:, :, -2, -2], free[:, 4:6, 4:6], free[:, -2, -2] = hole, hole, True, True
    verdict = cw.Auditor(cw.atlas.rotations([10, 0]), cw.grid(2), threshold=0)(source, edited, free=free)
    assert (verdict.accepted.tolist(), verdict.witness.tolist()) == ([True] * 2, [1] * 2)
