"""Photographs through a real autoencoder. The first 100 calibrate, and the other 30 are judged."""

import pytest
import torch
from torch.nn import functional as F

import cwtorch as cw
from experiments import editor_cases, preset
from tests.editors.pictures import blurred, box, drifts, read, warped


@pytest.fixture(scope="module")
def codec(data):
    source, decoded = (read(sorted((data / "codec" / name).glob("*.png"))) for name in ("sources", "decoded"))
    auditor = cw.Auditor(cw.atlas.aligned(), cw.grid(8, 8), "adaptive").calibrate(source[:100], decoded[:100], 0.95)
    return auditor, source[100:] / 255, decoded[100:] / 255


def test_good_edits_pass_and_faults_fail_under_drift(codec):
    auditor, source, decoded = codec

    def rejected(edited):
        return int((~auditor(source, warped(edited, drifts(30, 6, 256, 256)) ** 1.1).accepted).sum())

    assert rejected(decoded) <= 3
    assert rejected(torch.where(box(100, 140, 110, 150, 256), blurred(blurred(decoded, 9), 9), decoded)) >= 27
    assert rejected(torch.where(box(150, 256, 150, 256, 256), decoded.roll(2, 2), decoded)) >= 27
    assert rejected(decoded + 0.04 * box(30, 90, 30, 90, 256) * torch.tensor([1, 0, -1])[:, None, None]) >= 27


def test_the_preset_is_what_its_study_gives(data):
    """If the method has changed, run `python -m experiments.preset`."""
    stored, fresh = cw.Auditor.preset("latent"), preset.calibrated(*editor_cases.photographs())
    assert [*stored.loss.calibration(), stored.threshold] == pytest.approx(
        [*fresh.loss.calibration(), fresh.threshold], rel=0.02
    )


def test_thin_strips_that_did_not_move_are_not_warped(data):
    pairs = cw.scoring.Pairs(data / "edits/migan_freeform/pairs.csv", mask_marks="black")
    source, edited, free = (torch.stack([pair[name] for pair in pairs]) for name in ("source", "edited", "free"))
    verdict = cw.Auditor.preset("latent", free_margin=4)(source, edited, free=free)
    assert verdict.audited.min() < 0.05 and verdict.accepted.all()


def test_the_calibration_serves_larger_images(codec):
    auditor, source, decoded = codec[0], codec[1][:16], codec[2][:16]

    def tiled(images, count):
        return images.view(-1, count, count, 3, 256, 256).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)

    for count in (2, 4):  # the autoencoder's error at its own scale, and then enlarged with the picture
        large_source, large = tiled(source, count), tiled(decoded, count).clone()
        assert auditor(large_source, large).accepted.all()
        large[..., 200:248, 200:248] = 1 - large[..., 200:248, 200:248]
        assert not auditor(large_source, large).accepted.any()
    enlarged = [F.interpolate(each, 512, mode="bicubic").clamp(0, 1) for each in (source, decoded)]
    assert auditor(*enlarged).accepted.sum() >= 15
