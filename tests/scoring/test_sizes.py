"""An edit of another size is audited against the part of the source that its editor saw."""

from importlib import resources

import numpy as np
import pytest
from PIL import Image, ImageOps

import cwtorch as cw
from cwtorch.demo import PHOTOGRAPHS
from cwtorch.io import images, sizes

with Image.open(resources.files("cwtorch.demo") / f"{PHOTOGRAPHS[0]}.jpg") as file:
    PHOTOGRAPH = file.convert("RGB").resize((211, 141))

# Each takes a picture and Pillow's resampling method.
EDITORS = [
    ("stretch", lambda picture, method: picture.resize((208, 136), method)),
    ("stretch", lambda picture, method: picture.resize((192, 128), method)),
    ("stretch", lambda picture, method: picture.resize((256, 192), method)),
    ("top-left crop", lambda picture, _: picture.crop((0, 0, 208, 136))),
    ("top-left crop", lambda picture, _: picture.crop((0, 0, 192, 128))),
    ("centre crop", lambda picture, _: picture.crop((1, 2, 209, 138))),
    ("centre crop", lambda picture, _: picture.crop((2, 2, 210, 138))),
    ("centre crop", lambda picture, _: picture.crop((10, 7, 202, 135))),
    ("scaled centre crop", lambda picture, method: ImageOps.fit(picture, (128, 96), method)),
    ("scaled centre crop", lambda picture, method: picture.resize((143, 96), method).crop((8, 0, 136, 96))),
    ("scaled top-left crop", lambda picture, method: picture.resize((128, 86), method).crop((0, 0, 128, 80))),
]


@pytest.fixture
def scored(save, auditor, tmp_path):
    def run(judge=auditor, resize=True, **pictures):
        for name, picture in pictures.items():
            save(f"{name}/x.png", picture)
        options = {name: tmp_path / name for name in ("masks", "labels") if name in pictures}
        marks = "white" if "masks" in pictures else None
        pairs = cw.scoring.Pairs(tmp_path / "source", tmp_path / "edited", mask_marks=marks, resize=resize, **options)
        cw.scoring.score(pairs, judge, tmp_path / "out", restart=True)
        return cw.scoring.read_results(tmp_path / "out").iloc[0], pairs

    return run


@pytest.mark.parametrize(("name", "editor"), EDITORS)
def test_masks_and_labels_follow_the_editors_geometry(scored, name, editor):
    area = np.zeros((141, 211), bool)
    area[30:90, 120:190] = True
    labels = Image.fromarray((np.indices(area.shape)[1] // 60).astype(np.uint8))
    edited = np.array(editor(PHOTOGRAPH, Image.BICUBIC))
    painted = np.array(editor(Image.fromarray(area), Image.NEAREST))
    edited[painted] = 255, 0, 255
    row, pairs = scored(source=PHOTOGRAPH, edited=edited, masks=area, labels=labels)
    assert row["resize"] == name and row.grade < 1 / 255
    free = pairs[0]["free"].numpy()
    assert free[painted].all() and free.sum() < 1.1 * painted.sum()
    assert (pairs[0]["labels"].numpy() == np.array(editor(labels, Image.NEAREST))).mean() > 0.99


def test_a_crop_is_found_under_another_exposure_and_counts_as_unaudited(scored):
    edited = (np.array(PHOTOGRAPH)[6:134, 9:201] * 0.6 + 20).round().astype(np.uint8)
    row, _ = scored(source=PHOTOGRAPH, edited=edited)
    assert row["resize"] == "centre crop" and row.audited == pytest.approx(128 * 192 / (141 * 211))


def test_a_crop_is_found_through_an_autoencoder(data):
    """Its output is blurred, like a stretched source, and these geometries are under two pixels apart."""
    for path in sorted((data / "codec/sources").iterdir())[:40]:
        source, edited = (images.image(images.read_file(each)) for each in (path, data / "codec/decoded" / path.name))
        geometry = sizes.best_geometry([source[:, :235, :251]], edited[:, 1:233, 1:249], None)
        assert (geometry.name, geometry.corner) == ("centre crop", (1, 1)), path.name


def test_a_16_bit_source_and_a_mask_of_the_edits_size(scored):
    source = np.array(PHOTOGRAPH.convert("L")).astype(np.uint16) * 257
    edited, area = source[:136, :208].copy(), np.zeros((136, 208), bool)
    edited[100:, 150:], area[100:, 150:] = 0, True
    row, _ = scored(source=source, edited=edited, masks=area)
    assert row["resize"] == "top-left crop" and row.grade == 0


@pytest.mark.parametrize("box", [(41, 6, 169, 134), (35, 0, 176, 141), (0, 0, 208, 64), (0, 0, 200, 136)])
def test_a_crop_cannot_drop_more_than_a_rounding(scored, box):
    row, _ = scored(source=PHOTOGRAPH, edited=PHOTOGRAPH.crop(box))
    assert not row.accepted


def test_sizes_must_agree_unless_a_resize_is_asked_for(scored):
    row, _ = scored(resize=False, source=PHOTOGRAPH, edited=PHOTOGRAPH.resize((208, 136)))
    assert "211×141 and edited is 208×136. Pass resize=True" in row.error
    row, _ = scored(source=PHOTOGRAPH, edited=PHOTOGRAPH)
    assert row.accepted and row.isna()["resize"]


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (32, 21), (211, 8)])
def test_a_thumbnail_is_refused(scored, size):
    row, _ = scored(source=PHOTOGRAPH, edited=PHOTOGRAPH.resize(size))
    assert not row.accepted and "thumbnail" in row.error


def test_real_downscales_are_no_thumbnails():
    real = [(3000, 4000, 384, 512), (6000, 8000, 256, 256), (1024, 1024, 64, 64), (218, 178, 64, 64), (64, 64, 32, 32)]
    for height, width, *edited in real:
        sizes.check_not_thumbnail((height, width), edited)
    for height, width, *edited in [(3000, 4000, 96, 128), (256, 256, 32, 32), (16, 16, 8, 8)]:
        with pytest.raises(cw.InputError, match="thumbnail"):
            sizes.check_not_thumbnail((height, width), edited)


def test_a_real_editor_that_stretches(data):
    pairs = cw.scoring.Pairs(data / "edits/brushnet/pairs.csv", mask_marks="black", resize=True)
    assert [pair["resize"] for pair in pairs] == ["stretch", "stretch", "", "stretch", "stretch", ""]
