"""Real inpainting and translation results, with controls."""

import csv

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

import cwtorch as cw

AUDITOR = cw.Auditor(cw.atlas.shifts(2), cw.grid(4, 4), threshold=0.01)


def pairs(folder):
    with (folder / "pairs.csv").open() as manifest:
        for row in csv.DictReader(manifest):
            modes = {"source": "RGB", "edited": "RGB", "mask": "L"}
            yield [
                pil_to_tensor(Image.open(folder / row[name]).convert(mode))[None]
                for name, mode in modes.items()
                if name in row
            ]


@pytest.fixture(scope="module")
def inpaintings(data):
    """Source, edit and the pixels that may change. The two sets mark those with opposite colours."""
    objects = [(source, edited, mask > 0) for source, edited, mask in pairs(data / "edits/migan_object")]
    return objects + [(source, edited, mask < 255) for source, edited, mask in pairs(data / "edits/migan_freeform")]


def test_every_inpainting_has_grade_0_outside_its_mask_and_is_rejected_without_it(inpaintings):
    assert len(inpaintings) == 22
    for source, edited, free in inpaintings:
        verdict = AUDITOR(source, edited, free=free)
        assert (verdict.grade.item(), verdict.witness.item(), verdict.accepted.item()) == (0, 0, True)
        assert not AUDITOR(source, edited).accepted


def test_a_crop_shift_is_accepted_and_halves_shifted_apart_are_a_patchwork(inpaintings):
    for photograph, _, _ in inpaintings:
        source, right, up = photograph[..., 2:-2, 2:-2], photograph[..., 2:-2, :-4], photograph[..., 4:, 2:-2]
        verdict = AUDITOR(source, right)
        assert (verdict.grade.item(), AUDITOR.atlas.names[verdict.witness]) == (0, "right 2")
        half = source.shape[3] // 2
        verdict = AUDITOR(source, torch.cat([right[..., :half], up[..., half:]], 3))
        assert (verdict.local.item(), verdict.accepted.item(), verdict.patchwork.item()) == (0, False, True)


def test_damage_outside_the_mask_is_rejected_and_named(inpaintings):
    for source, edited, free in inpaintings:
        regions = AUDITOR.roles.masks(*source.shape[2:])[0] & ~free[0]
        role = regions.sum((1, 2)).argmax()
        verdict = AUDITOR(source, torch.where(regions[role], edited ^ 32, edited), free=free)
        assert (verdict.accepted.item(), verdict.certificate[0, role].item(), verdict.repair.item()) == (False, True, 1)


def test_translations_that_change_every_pixel_are_rejected(data):
    verdicts = [AUDITOR(*pair) for pair in pairs(data / "edits/cyclegan")]
    assert [(verdict.valid.item(), verdict.accepted.item()) for verdict in verdicts] == [(True, False)] * 8
