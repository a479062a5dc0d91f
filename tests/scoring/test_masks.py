"""However a mask is saved, it marks the area that was painted."""

import numpy as np
import pytest
from PIL import Image

import cwtorch as cw
from cwtorch.io import images, masks

AREA = np.zeros((16, 24), bool)
AREA[3:11, 5:14] = True
HIDDEN = np.zeros_like(AREA)
HIDDEN[12:, 16:] = True
DITHER = np.indices(AREA.shape).sum(0) % 2


def read(path, marks):
    return masks.mask(images.read_file(path), marks).numpy()


def levels(inside, outside, dtype=np.uint8):
    return np.where(AREA, inside, outside).astype(dtype)


def layer(colour, alpha):
    return np.dstack([colour] * 3 + [alpha]).astype(np.uint8)


@pytest.mark.parametrize("suffix", ["png", "webp", "gif", "tif", "bmp", "pgm", "jp2", "tga"])
@pytest.mark.parametrize(("black", "white"), [(0, 255), (0, 1), (1, 255), (0, 254), (16, 235), (DITHER, 255 - DITHER)])
def test_black_and_white_are_the_masks_own(save, suffix, black, white):
    for marks, pixels in {"white": levels(white, black), "black": levels(black, white)}.items():
        np.testing.assert_array_equal(read(save(f"m.{suffix}", pixels, lossless=True), marks), AREA, marks)


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        *[(suffix, bool, 1) for suffix in ("png", "tif", "bmp", "pbm")],
        *[(suffix, np.uint16, white) for suffix in ("png", "tif", "pgm") for white in (1, 255, 65535)],
        ("tif", np.int32, 1),
        ("tif", np.float32, 1),
        *[(suffix, np.uint8, white) for suffix in ("jpg", "webp", "avif") for white in (100, 255)],
    ],
)
def test_other_depths_and_lossy_formats(save, suffix, dtype, white):
    for marks, pixels in {"white": levels(white, 0, dtype), "black": levels(0, white, dtype)}.items():
        np.testing.assert_array_equal(read(save(f"m.{suffix}", pixels), marks), AREA, marks)


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "tif"])
@pytest.mark.parametrize("palette", [[0, 0, 0, 1, 1, 1], [0, 0, 0, 128, 0, 0], [68, 1, 84, 253, 231, 37], [0] * 6])
def test_palettes(save, suffix, palette):
    picture = Image.fromarray(levels(1, 0))
    picture.putpalette(palette)
    np.testing.assert_array_equal(read(save(f"m.{suffix}", picture), "white"), AREA)


PAINTED = {
    "feathered": ("white", AREA * np.arange(24, dtype=np.uint8)),
    "red": ("white", np.dstack([AREA, AREA & False, AREA & False]) * np.uint8(255)),
    "white under clear pixels": ("white", layer((AREA | HIDDEN) * 255, ~HIDDEN * 255)),
    "black under clear pixels": ("black", layer(~(AREA | HIDDEN) * 255, ~HIDDEN * 255)),
    "white brush on clear white": ("white", layer(levels(255, 255), levels(255, 0))),
    "black brush on clear black": ("black", layer(levels(0, 0), levels(255, 0))),
    "thin black brush": ("black", layer(levels(1, 0), levels(60, 0))),
    "flags in all four channels": ("white", layer(AREA, AREA)),
    "erased": ("alpha", layer(levels(9, 0), levels(0, 255))),
    "erased from an opacity of 254": ("alpha", layer(levels(9, 0), levels(0, 255 - DITHER))),
    "barely erased": ("alpha", layer(levels(9, 0), levels(254, 255))),
}


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
@pytest.mark.parametrize("name", PAINTED)
def test_brushes_and_layers(save, name, suffix):
    marks, pixels = PAINTED[name]
    np.testing.assert_array_equal(read(save(f"m.{suffix}", pixels, lossless=True, exact=True), marks), AREA)


@pytest.mark.parametrize("mode", ["L", "RGB", "P"])
def test_a_transparent_key_colour_marks_nothing(save, mode):
    picture = Image.fromarray(levels(255, HIDDEN * 204)).convert(mode)
    np.testing.assert_array_equal(read(save("m.png", picture, transparency=picture.getpixel((20, 14))), "white"), AREA)


def test_the_tail_of_a_soft_mask_marks_nothing(save):
    marked = read(save("m.png", (65535 * np.exp(-np.arange(24.0) / 2) * np.ones((2, 1))).astype(np.uint16)), "white")
    assert marked[0].tolist() == [True] * 8 + [False] * 16  # exp(-3.5) is 3%, and exp(-4) under 2%


@pytest.mark.parametrize(
    ("level", "marks", "marked"),
    [(0, "white", 0), (1, "white", 0), (255, "white", 1), (0, "black", 1), (1, "black", 0), (255, "black", 0)],
)
def test_masks_of_one_colour(save, level, marks, marked):
    assert (read(save("m.png", levels(level, level)), marks) == marked).all()


def test_change_is_measured_inside_and_outside(save, auditor, tmp_path):
    save("a.png", levels(0, 0)), save("b.png", levels(51, 102)), save("m.png", AREA)
    (tmp_path / "m.csv").write_text("id,source,edited,mask\n1,a.png,b.png,m.png\n2,a.png,b.png,\n")
    cw.scoring.score(cw.scoring.Pairs(tmp_path / "m.csv", mask_marks="white"), auditor, tmp_path / "out")
    rows = cw.scoring.read_results(tmp_path / "out")
    assert (rows.changed[0], rows.changed_outside[0]) == pytest.approx((0.2, 0.4))
    assert rows.changed_outside.isna().tolist() == [False, True]


def test_a_soft_masks_tail_counts_as_outside(auditor, tmp_path):
    item = {"source": levels(0, 0)[None], "edited": levels(51, 102)[None], "free": levels(1, 1e-4, np.float32)}
    cw.scoring.score([item], auditor, tmp_path)
    row = cw.scoring.read_results(tmp_path).iloc[0]
    assert (row.changed, row.changed_outside) == pytest.approx((0.2, 0.4))
