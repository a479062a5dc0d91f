"""`free="find"` returns the area that the test changed, and audits the rest."""

import copy

import pytest
import torch
from scipy import ndimage

import cwtorch as cw
from cwtorch.training import AuditMetric
from tests.editors.pictures import blurred, box, drifts, warped

SHAPE = box(20, 90, 16, 44) | box(62, 90, 16, 84)


def replaced(images, mask):
    return torch.where(mask, (images.flip(2) + 0.5) % 1, images)


def overlap(found, truth):
    return (found & truth).sum((1, 2)) / (found | truth).sum((1, 2))


def test_one_area_is_found_and_the_audit_is_that_with_it_as_the_mask(latent, fresh, device):
    source, moves = fresh[0].to(device), drifts(6, 3, 128, 128)
    edited = warped(replaced(fresh[1], SHAPE), moves).to(device)
    verdict = latent(source, edited, free="find")
    assert verdict.accepted.all()
    assert overlap(verdict.free.cpu(), warped(SHAPE.float().expand(6, 1, -1, -1), moves)[:, 0] > 0.5).min() > 0.8
    assert [ndimage.label(area)[1] for area in verdict.free.cpu()] == [1] * 6
    assert torch.equal(latent(source, edited, free=verdict.free).grade, verdict.grade)
    why = latent.explain(source[0], edited[0], free="find")
    assert not (why.scene.keep & verdict.free[0].cpu()).any()


def test_a_second_change_counts(latent, fresh):
    verdict = latent(fresh[0], replaced(fresh[1], SHAPE | box(10, 22, 106, 118)), free="find")
    assert verdict.blocked[:, 3].all()
    assert not verdict.free[:, :30, 98:].any()


def test_a_change_of_detail_alone_is_found(latent):
    source = 0.5 + 0.1 * torch.randn(2, 1, 128, 128).clamp(-3, 3).expand(-1, 3, -1, -1)
    verdict = latent(source, torch.where(SHAPE, blurred(source, 9), source), free="find")
    assert verdict.accepted.all()
    assert overlap(verdict.free, SHAPE).min() > 0.75


def test_too_large_a_change_is_reported_as_that(latent, fresh):
    (source, edited), strict = fresh, copy.copy(latent)
    strict.max_free = 0.1
    verdict = strict(source, replaced(edited, SHAPE), free="find")
    assert verdict.reasons == ["area too large"] * 6
    assert not verdict.free.any()
    for everything in (edited.roll(1, 0), 1 - edited, (edited + 0.2 * torch.randn_like(edited)).clamp(0, 1)):
        verdict = latent(source, everything, free="find")
        assert verdict.reasons == ["changed everywhere"] * 6
        assert not verdict.certificate.any()
    assert "most or all of the picture" in latent.explain(source[0], 1 - edited[0], free="find").text


def test_nan_is_never_taken_for_the_intended_edit(latent, fresh):
    verdict = latent(fresh[0], fresh[1].masked_fill(SHAPE, torch.nan), free="find")
    assert verdict.reasons == ["not finite"] * 6


def test_a_faint_inpainting_is_found_under_a_finite_atlas_and_a_pixel_loss(pairs):
    source = pairs[0][:3, :, :127, :125]
    auditor = cw.Auditor(cw.atlas.shifts([(0, 0), (1, 0), (0, 2)]), cw.grid(4, 4), threshold=0.002)
    verdict = auditor(source, source.roll(2, 3) + 0.03 * SHAPE[:127, :125], free="find")
    assert verdict.accepted.all()
    assert verdict.witness.tolist() == [2] * 3
    assert overlap(verdict.free, SHAPE[:127, :125]).min() > 0.95


def test_other_words_and_convex_atlases_are_refused(latent, fresh):
    with pytest.raises(cw.InputError, match="or 'find'"):
        latent(*fresh, free="auto")
    with pytest.raises(cw.InputError, match="convex atlas"):
        cw.Auditor(cw.atlas.gain_bias(), cw.grid(2), threshold=1)(*fresh, free="find")


def test_a_list_of_images_of_several_shapes_gives_each_its_area(latent, fresh):
    source, edited = fresh[0], replaced(fresh[1], SHAPE)
    verdict = latent([source[0], source[1, :1, :120]], [edited[0], edited[1, :1, :120]], free="find")
    assert [area.shape for area in verdict.free] == [(128, 128), (120, 128)]
    assert (verdict.warp.shape, [len(curves) for curves in verdict.tone]) == ((2, 2, 3), [3, 1])
    assert torch.equal(verdict.free[0], latent(source[:1], edited[:1], free="find").free[0])


def test_an_edit_that_leaves_nothing_to_audit_still_counts_in_the_rate(latent, fresh):
    (source, edited), lenient, metric = fresh, copy.copy(latent), AuditMetric(latent)
    lenient.max_free = 1
    everything = lenient(source, (edited + 0.5) % 1, free="find")
    lenient.min_audited = 0.99
    moved = lenient(source, edited.roll(5, 3))
    assert (everything.reasons, moved.reasons) == (["area too large"] * 6, ["fit failed"] * 6)
    metric.update(everything)
    metric.update(source, edited)
    assert int(metric.compute()["count"]) == 12
