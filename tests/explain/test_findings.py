"""The words of an explanation, each held against a fault that was put in."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.v2.functional import affine, gaussian_blur, pil_to_tensor

import cwtorch as cw
from cwtorch import demo
from cwtorch.audit.explain import phrases
from cwtorch.audit.explain.text import margin_in
from tests.editors.pictures import box, compressed

Y, X = torch.meshgrid(torch.arange(128), torch.arange(128), indexing="ij")
SPOT = box(84, 116, 12, 44)


@pytest.fixture(scope="module")
def source():
    """The cat's face at 128², with room above and below its values."""
    return 0.15 + 0.8 * pil_to_tensor(demo.pair("chelsea")[0].crop((60, 0, 316, 256)).reduce(2)) / 255


@pytest.fixture(scope="module")
def coherent(source):
    return compressed(source[None], 95)[0]


def latent(roles=None, **settings):
    return cw.Auditor(cw.atlas.aligned(), roles or cw.grid(4, 4), "adaptive", threshold=1, **settings)


def plain(**settings):
    return cw.Auditor(cw.atlas.identity(), cw.grid(4, 4), threshold=0.02, **settings)


def tinted(image, area, change):
    return image + area * torch.tensor(change)[:, None, None]


def only(why):
    (finding,) = why.findings
    assert finding.roles == why.blockers[why.scene.witness]
    assert finding.text in why.text
    return finding


@pytest.mark.parametrize("auditor", [latent, plain])
@pytest.mark.parametrize(
    ("area", "shift", "words"),
    [
        (X >= 64, (0, 2), "The right half sits 2 px lower than the rest."),
        (Y < 64, (-2, 0), "The upper half sits 2 px further left than the rest."),
        ((X >= 64) & (Y >= 64), (0, -3), "The lower right sits 3 px higher than the rest."),
        (box(40, 88, 0, 40), (4, 2), "An area on the left sits 4 px further right and 2 px lower than the rest."),
    ],
)
def test_a_moved_part_gets_its_whole_step(source, coherent, auditor, area, shift, words):
    finding = only(auditor().explain(source, torch.where(area, coherent.roll(shift, (2, 1)), coherent)))
    assert (finding.kind, finding.text) == ("moved", words)
    assert finding.shift == pytest.approx(shift, abs=0.25)


def test_a_patchwork_of_shifts_is_told_in_pixels_and_proved(source):
    edited = torch.where(X >= 96, source.roll(2, 1), source.roll(1, 2))
    why = cw.Auditor(cw.atlas.shifts(2), cw.grid(4, 4), threshold=0.01).explain(source, edited)
    assert only(why).text == "The right quarter sits 1 px further left and 2 px lower than the rest."
    assert "patchwork" in why.text
    assert only(plain().explain(source, source.roll(3, 1))).text.startswith("The whole picture sits 3 px lower")


def test_sizes_are_in_the_pixels_of_a_large_picture(source):
    large = torch.nn.functional.interpolate(source[None], (500, 701), mode="bicubic")[0]
    edited = torch.cat([large[:, :250], large.roll(8, 2)[:, 250:]], 1)
    finding = only(plain().explain(large, edited))
    assert finding.text == "The lower half sits 8 px further right than the rest."
    assert finding.box == pytest.approx((0, 250, 701, 500), abs=20)


@pytest.mark.parametrize("auditor", [latent, plain])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((0.12, 0, 0), "redder"),
        ((0, 0.12, 0), "greener"),
        ((0, 0, 0.12), "bluer"),
        ((-0.12, 0, 0), "more cyan"),
        ((0, -0.12, 0), "more magenta"),
        ((0, 0, -0.12), "yellower"),
        ((0.12, 0.12, 0.12), "brighter"),
        ((-0.12, -0.12, -0.12), "darker"),
    ],
)
def test_a_change_of_colour_is_named_and_measured(source, coherent, auditor, change, words):
    finding = only(auditor().explain(source, tinted(coherent, SPOT, change)))
    assert finding.text.startswith(f"An area at the lower left is {words} by 1")
    assert finding.change == pytest.approx(change, abs=0.025)
    assert finding.box == pytest.approx((12, 84, 44, 116), abs=6)


@pytest.mark.parametrize("auditor", [latent, plain])
def test_the_sharp_edge_of_a_patch_of_light_is_no_move(source, auditor):
    for top, left in [(90, 10), (5, 50), (45, 83), (70, 61), (20, 22), (93, 95)]:
        why = auditor().explain(source, source + 0.1 * box(top, top + 30, left, left + 30))
        assert {finding.kind for finding in why.findings} == {"brighter"}


def test_a_seam_gets_its_whole_step(source, coherent):
    finding = only(latent().explain(source, tinted(coherent, X < 64, (0.06, 0.06, 0.06))))
    assert finding.text == "The left half is brighter than the rest by 6%."


@pytest.mark.parametrize("auditor", [latent, plain])
def test_changes_of_detail_and_content(source, coherent, auditor):
    area = box(0, 32, 48, 80)
    faults = {
        "has lost detail": gaussian_blur(coherent, 13, 3),
        "has detail or noise that the source lacks": coherent + 0.15 * torch.randn(128, 128).clamp(-1, 1),
        "has lost colour": coherent.mean(0),
        "shows something else": torch.tensor([0.1, 0.5, 0.9])[:, None, None] * (X // 8 % 2 + 1) / 2,
    }
    for words, fault in faults.items():
        assert (
            only(auditor().explain(source, torch.where(area, fault, coherent))).text == f"An area at the top {words}."
        )


def test_separate_faults_are_separate_findings_worst_first(source, coherent):
    edited = tinted(tinted(coherent, SPOT, (0, 0, 0.1)), box(0, 32, 96, 128), (-0.15, -0.15, -0.15))
    why = plain().explain(source, edited)
    assert [(each.kind, each.place) for each in why.findings] == [
        ("darker", "an area at the upper right"),
        ("colour", "an area at the lower left"),
    ]
    assert pickle.loads(pickle.dumps(why.findings)) == why.findings
    dots = tinted(source, (X % 64 < 16) & (Y % 64 < 16), (0.1, 0.1, 0.1))
    assert "1 other role also fails." in plain().explain(source, dots).text


@pytest.mark.parametrize(
    "build",
    [cw.Roles.from_labels, lambda labels, names: cw.Roles.from_masks(labels == torch.arange(3)[:, None, None], names)],
)
def test_roles_keep_their_own_names(source, build):
    auditor = cw.Auditor(cw.atlas.identity(), build(Y // 43, ["brow", "eyes", "chin"]), threshold=0.02)
    assert only(auditor.explain(source, tinted(source, Y >= 86, (0.1, 0, 0)))).text == '"chin" is redder by 10%.'
    edited = tinted(source, (Y < 80) & (X < 40), (0.1, 0, 0))
    assert only(auditor.explain(source, edited)).text.startswith('"brow" and "eyes" are redder')


def test_an_edit_of_everything_gets_no_certificate_in_words(source):
    for auditor in (plain(), cw.Auditor(cw.atlas.shifts(1), cw.grid(4, 4), threshold=0.02)):
        why = auditor.explain(source, source - 0.1)
        assert only(why).kind == "everywhere"
        assert "16 of 16 audited roles fail, and as a whole it is darker by 10%" in why.text
        assert "row " not in why.text
        assert why.figure().axes[3].get_title() == "Findings"
    why = latent().explain(source, 1 - source, free="find")
    assert why.text.startswith("No result: the edit changes most or all of the picture")
    assert not why.findings
    assert (len(why.figure().axes), why.figure().get_suptitle()) == (2, "No result: changed everywhere")


@pytest.mark.parametrize("sign", [1, -1])
def test_the_fit_is_told_with_the_right_signs(source, sign):
    """torchvision turns clockwise, and moves right and down."""
    moved = affine(source, 2 * sign, [3 * sign, -2 * sign], 1 + 0.03 * sign, [0.0, 0.0], interpolation=2, fill=0.5)
    text = latent().explain(source, tinted(moved, 1, [0.03 * sign, 0.03 * sign, 0.06 * sign])).text
    words = {
        1: "a move of 3 px right and 2 px up, a zoom in of 3.0%, a turn of 2.0° clockwise, tones 4% brighter",
        -1: "a move of 3 px left and 2 px down, a zoom out of 3.0%, a turn of 2.0° anticlockwise, tones 4% darker",
    }
    assert f"{words[sign]} and colours 3% {'bluer' if sign > 0 else 'yellower'}." in text


def test_the_found_area_is_told_and_drawn_beside_the_map(source, coherent):
    edited = tinted(coherent.masked_fill(box(10, 50, 70, 120), 0), SPOT, (0, 0, 0.12))
    why = latent().explain(source, edited, free="find")
    assert only(why).place == "an area at the lower left"
    assert f"An area at the upper right, {why.verdict.free.float().mean():.0%} of the picture, was taken" in why.text
    assert "holds for the one fit that was tried" in why.text
    panel = why.figure().axes[2]
    red, _, blue = torch.from_numpy(np.asarray(panel.images[0].get_array())).unbind(2)
    is_coloured = red > blue + 0.2
    assert is_coloured[SPOT].float().mean() > 0.8
    assert not is_coloured[:64].any()
    corners = np.concatenate(panel.collections[0].get_segments())
    assert [*corners.min(0), *corners.max(0)] == pytest.approx([70, 10, 120, 50], abs=5)
    assert torch.equal(blue > red + 0.1, why.verdict.free[0])


@pytest.mark.parametrize("auditor", [latent, plain])
def test_a_margin_is_suggested_only_for_a_rim_and_does_what_is_said(source, coherent, auditor):
    mask, spilt = box(40, 80, 40, 80), coherent.masked_fill(box(37, 83, 37, 83), 1)
    why = auditor().explain(source, spilt, free=mask)
    assert only(why).kind == "rim"
    assert (why.margin.size, why.margin.accepted, margin_in(why.text)) == (4, True, 4)
    assert auditor(free_margin=4).explain(source, spilt, free=mask).accepted
    assert auditor(free_margin=2).explain(source, spilt, free=mask).margin.size == 4
    both = auditor().explain(source, spilt.masked_fill(box(108, 120, 108, 120), 1), free=mask)
    assert (both.margin.size, both.margin.accepted, len(both.findings)) == (4, False, 2)
    nearby = auditor().explain(source, coherent.masked_fill(box(50, 60, 84, 88), 1), free=mask)
    assert not nearby.accepted
    assert nearby.margin is None
    assert margin_in(nearby.text) is None


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 70), st.integers(0, 2**16), st.booleans())
def test_any_pair_gets_words_and_no_role_is_in_two_findings(height, width, seed, has_mask):
    generator = torch.Generator().manual_seed(seed)
    source, noise = torch.rand(2, 3, height, width, generator=generator)
    edited = torch.where(noise[0] > 0.9, noise, source) if seed % 2 else torch.cat([source[:, :1], source[:, :-1]], 1)
    why = plain().explain(source, edited, free=noise[1] > 0.7 if has_mask else None)
    roles = [role for finding in why.findings for role in finding.roles]
    assert len(roles) == len(set(roles))
    assert set(roles) <= set(why.blockers[0])
    assert bool(roles) == (why.valid and not why.accepted)
    assert all(math.isfinite(finding.detail) and finding.text in why.text for finding in why.findings[:3])


def test_places():
    places = {
        "the left third": X < 43,
        "the lower edge": Y > 118,
        "a strip from top to bottom": (X - 64).abs() < 8,
        "a large area in the centre": box(32, 96, 32, 96),
        "a small area at the bottom": box(110, 118, 60, 68),
        "most of the picture": ~SPOT,
    }
    assert [phrases.place(area.numpy()) for area in places.values()] == list(places)
