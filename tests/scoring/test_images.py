"""Files as people save them give the pixels that they show."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import cwtorch as cw
from cwtorch.scoring import decoding


def test_all_public_files_equal_pillows_reading(data):
    paths = sorted(path for path in (data / "imagefiles").glob("*/*") if path.suffix in (".png", ".jpg"))
    assert len(paths) == 166
    for path in paths:
        ours = decoding.image(decoding.read_file(path))
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
        assert (ours.dtype == torch.uint16) == path.stem.endswith("16"), path.name
        if picture.mode == "I;16":
            np.testing.assert_array_equal(ours[0].numpy(), np.asarray(picture), path.name)
            continue
        if picture.mode != "P":
            picture.info.pop("transparency", None)  # a key colour is shown as it is
        rgba = np.asarray(picture.convert("RGBA")) / 255
        shown = rgba[..., :3] * rgba[..., 3:] + 128 / 255 * (1 - rgba[..., 3:])
        shares = ours.double().expand(3, -1, -1).permute(1, 2, 0).numpy() / torch.iinfo(ours.dtype).max
        assert np.abs(shares - shown).max() < (2 if ours.dtype == torch.uint16 else 0.51) / 255, path.name


def test_public_files_go_through_the_command(data, audit, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).symlink_to(data / "imagefiles" / "pngsuite")
    names = [path.name for path in (tmp_path / "a").glob("*.png") if not path.name.startswith("s01")]
    (tmp_path / "m.csv").write_text("source,edited\n" + "".join(f"a/{name},b/{name}\n" for name in names))
    rows = audit(tmp_path / "m.csv")
    assert len(rows) == 159 and rows.accepted.all() and (rows.grade == 0).all()


def test_one_picture_in_any_form_is_unchanged(save, noise, audit, tmp_path):
    grey = noise(12, 16)
    turned = Image.Exif()
    turned[0x0112] = 6
    forms = {
        "rgb": (np.dstack([grey] * 3), {}),
        "opaque": (np.dstack([grey] * 3 + [np.full_like(grey, 255)]), {}),
        "palette": (Image.fromarray(grey).convert("P"), {}),
        "deep": (grey.astype(np.uint16) * 257, {}),
        "turned": (np.rot90(grey), {"exif": turned}),
    }
    for name, (pixels, options) in forms.items():
        save(f"a/{name}.png", grey)
        save(f"b/{name}.png", pixels, **options)
    save("a/webp.png", grey)
    save("b/webp.WEBP", grey, lossless=True)
    rows = audit(tmp_path / "a", tmp_path / "b")
    assert len(rows) == 6 and (rows.grade < 1e-6).all(), rows.error


def test_cmyk_is_not_taken_for_alpha(save):
    path = save("ink.jpg", Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK"), quality=100)
    assert decoding.image(decoding.read_file(path))[:, 0, 0].tolist() == pytest.approx([200, 30, 90], abs=2)


def test_transparency_hides_colours_but_not_erasure(save, noise, audit, tmp_path):
    icon = np.zeros((12, 16, 4), np.uint8)
    icon[:6, :, 3] = 255
    hidden, erased = icon.copy(), np.zeros_like(icon)
    hidden[6:, :, :3] = noise(6, 16, 3)
    for name, pixels in {"hidden": hidden, "erased": erased}.items():
        save(f"a/{name}.png", icon)
        save(f"b/{name}.png", pixels)
    assert audit(tmp_path / "a", tmp_path / "b").grade.to_dict() == pytest.approx({"erased": 128 / 255, "hidden": 0})


def test_twelve_bit_data_asks_for_its_range(save, audit, tmp_path):
    for name, level in {"scan": 3000, "full": 40000}.items():
        save(f"a/{name}.png", np.full((8, 8), level, np.uint16))
        save(f"b/{name}.png", np.full((8, 8), level + 819, np.uint16))
    rows = audit(tmp_path / "a", tmp_path / "b")
    assert "--value-range" in rows.error["scan"] and not rows.accepted["scan"]
    assert rows.grade["full"] == pytest.approx(819 / 65535, rel=1e-4)
    rows = audit(tmp_path / "a", tmp_path / "b", "--value-range", 0, 4095)
    assert rows.grade["scan"] == pytest.approx(0.2) and "outside value_range" in rows.error["full"]

    signed = cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.02, value_range=(-1, 1))
    cw.scoring.score(cw.scoring.Pairs(tmp_path / "a", tmp_path / "b", value_range=(0, 4095)), signed, tmp_path / "s")
    assert cw.scoring.read_results(tmp_path / "s").grade[1] == pytest.approx(0.2)


AREA = np.zeros((16, 24), bool)
AREA[3:11, 5:14] = True
MASKS = {
    "white": ("white", "png", AREA * np.uint8(255)),
    "flags": ("white", "png", AREA * np.uint8(1)),
    "one bit": ("white", "png", AREA),
    "feathered": ("white", "png", AREA * np.arange(24, dtype=np.uint8)),
    "red": ("white", "png", np.dstack([AREA, AREA & False, AREA & False]) * np.uint8(255)),
    "jpeg": ("white", "jpg", AREA * np.uint8(255)),
    "black": ("black", "png", ~AREA * np.uint8(255)),
    "black flags": ("black", "png", ~AREA * np.uint8(1)),
    "black deep": ("black", "png", ~AREA * np.uint16(65535)),
    "black jpeg": ("black", "jpg", ~AREA * np.uint8(255)),
    "alpha": ("alpha", "png", np.dstack([AREA * np.uint8(9)] * 3 + [255 - AREA * np.uint8(1)])),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(save, name):
    marks, suffix, pixels = MASKS[name]
    np.testing.assert_array_equal(decoding.mask(decoding.read_file(save(f"m.{suffix}", pixels)), marks), AREA)


def test_label_maps_keep_their_numbers(save):
    numbers = np.arange(12, dtype=np.uint8).reshape(3, 4) % 3
    palette = Image.fromarray(numbers).convert("P")
    palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    for pixels in (numbers, numbers.astype(np.uint16), palette, np.dstack([numbers] * 3)):
        np.testing.assert_array_equal(decoding.labels(decoding.read_file(save("l.png", pixels))), numbers)
    for path, cause in ((save("l.png", palette.convert("RGB")), "in colour"), (save("l.jpg", numbers), "not a PNG")):
        with pytest.raises(cw.InputError, match=cause):
            decoding.labels(decoding.read_file(path))


def test_sizes_must_agree_unless_a_resize_is_asked_for(save, noise, audit, tmp_path):
    source = Image.fromarray(noise(30, 40, 3))
    for name, edited in {"same": source, "small": source.resize((20, 16))}.items():
        save(f"a/{name}.png", source)
        save(f"b/{name}.png", edited)
        save(f"m/{name}.png", np.arange(40) < np.full((30, 1), 10))
    arguments = tmp_path / "a", tmp_path / "b", "--masks", tmp_path / "m", "--mask-marks", "white"
    assert "40×30 and edited is 20×16. Pass --resize" in audit(*arguments).error["small"]
    rows = audit(*arguments, "--resize")
    assert rows.grade["small"] < 1 / 255 and rows.audited["small"] == 0.75


def test_each_bad_file_is_a_row_with_its_cause(folders, save, noise, audit):
    sources, edits = folders(9)
    whole = (edits / "0001.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + whole[24:29]
    (edits / "0001.png").write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    (edits / "0002.png").write_bytes(whole[:-60])
    (edits / "0003.png").write_bytes(b"")
    (edits / "0004.png").unlink()
    (sources / "0005.png").unlink()
    save("edits/0006.png", noise(), format="GIF", save_all=True, append_images=[Image.fromarray(noise())])
    save("edits/0007.png", noise(), format="TIFF")
    rows = audit(sources, edits)
    causes = ["limit is 134,217,728 pixels", "0002.png", "empty", "no edited", "no source", "2 frames", "Supported"]
    assert all(cause in error for cause, error in zip(causes, rows.error[1:8], strict=True)), rows.error.tolist()
    assert rows.accepted.tolist() == [False] * 8 + [True] and not rows.valid[1:8].any()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_does_not_hang_the_run(folders, audit):
    sources, edits = folders(2)
    (edits / "0000.png").unlink()
    os.mkfifo(edits / "0000.png")
    assert "not a regular file" in audit(sources, edits).error["0000"]
