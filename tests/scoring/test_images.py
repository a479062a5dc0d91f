"""Files as people save them give the pixels that they show."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

import cwtorch as cw
from cwtorch.io import images
from cwtorch.io.depth import looks_narrower


def test_all_public_files_equal_pillows_reading(data):
    paths = sorted(path for path in (data / "imagefiles").glob("*/*") if path.suffix in (".png", ".jpg"))
    assert len(paths) == 166
    for path in paths:
        ours = images.image(images.read_file(path))
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
        assert (ours.dtype == torch.uint16) == path.stem.endswith("16"), path.name
        key = picture.info.pop("transparency", None) if picture.mode != "P" else None
        if picture.mode == "I;16":
            np.testing.assert_array_equal(
                ours[0].numpy(), np.where(np.asarray(picture) == key, 32768, picture), path.name
            )
            continue
        rgba = np.asarray(picture.convert("RGBA")) / 255
        if key is not None:  # in these files the transparent colour is white, which Pillow does not always scale
            rgba[..., 3] = rgba.min(2) < 1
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
    assert images.image(images.read_file(path))[:, 0, 0].tolist() == pytest.approx([200, 30, 90], abs=2)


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


def scan(peak, seed=0):
    """A smooth object with grain on an empty background."""
    radius = np.hypot(*np.ogrid[-1:1:96j, -1:1:96j])
    grain = np.random.default_rng(seed).uniform(0.9, 1, radius.shape)
    return (peak * np.clip(1 - radius, 0, 1) * grain).astype(np.uint16)


def marked(values, area, level):
    values = values.copy()
    values[area] = level
    return values


def lettered(values):
    label = Image.new("L", values.shape[::-1])
    ImageDraw.Draw(label).multiline_text((2, 2), "LEFT PA\n12:30", 255, font_size=20)
    opacity = np.asarray(label) / 255
    return (values * (1 - opacity) + 65535 * opacity).astype(np.uint16)


NARROW = {
    "a marker": marked(scan(4095), (0, 0), 20000),
    "hot pixels": marked(scan(4095), np.s_[::12, ::12], np.arange(64).reshape(8, 8) * 700 + 17000),
    "a banner": marked(scan(4095), np.s_[:16], 65535),
    "smooth letters": lettered(scan(4095)),
    "14 bits and a marker": marked(scan(16383), np.s_[:9, :9], 65535),
}
FULL = {
    "a photograph": scan(65535),
    "a dark photograph": scan(24000),
    "a lamp at night": (np.minimum(600 / (np.hypot(*np.ogrid[-1:1:96j, -1:1:96j]) ** 2 + 1e-3), 65535)).astype("u2"),
    "a drawing": lettered(np.zeros((96, 96))),
    "an object in the dark": marked(scan(900), np.s_[30:60, 30:60], scan(30000)[30:60, 30:60] + 20000),
    "widened from 8 bits": scan(30) * np.uint16(257),
    "flat": np.full((8, 8), 40000, np.uint16),
}


@pytest.mark.parametrize("name", NARROW | FULL)
def test_bright_marks_do_not_make_a_scan_16_bit(name):
    assert looks_narrower((NARROW | FULL)[name]) == (name in NARROW)


def test_marked_scans_in_files_and_datasets(save, auditor, tmp_path):
    source, black = NARROW["smooth letters"], np.zeros((96, 96), np.uint16)
    items = [(source, lettered(scan(4095)[::-1] // 2)), (black, black), (black + 9, black + 9)]
    for index, (before, after) in enumerate(items):
        save(f"a/{index}.tif", before), save(f"b/{index}.pgm", after)
    for name, pairs in {"files": cw.scoring.Pairs(tmp_path / "a", tmp_path / "b"), "items": items}.items():
        cw.scoring.score(pairs, auditor, tmp_path / name)
        rows = cw.scoring.read_results(tmp_path / name)
        assert rows.accepted.tolist() == [False, True, True] and "bright marks" in rows.error[0]
        assert rows.reason[0] == "range too wide"
    cw.scoring.score(cw.scoring.Pairs(tmp_path / "a", tmp_path / "b", value_range=(0, 4095)), auditor, tmp_path / "12")
    before, after = (image.clip(0, 4095) / 4095 for image in items[0])
    grade = ((after - before) ** 2).reshape(2, 48, 2, 48).mean((1, 3)).max() ** 0.5
    assert cw.scoring.read_results(tmp_path / "12").grade[0] == pytest.approx(grade, rel=1e-4)


@pytest.mark.parametrize("suffix", ["ppm", "pnm", "jp2", "j2k", "tif", "bmp", "tga", "pcx", "sgi", "qoi"])
def test_formats_that_pillow_reads(save, noise, tmp_path, suffix):
    pixels = noise()
    save(f"a/x.{suffix}", pixels), save("b/x.png", pixels)
    pairs = cw.scoring.Pairs(tmp_path / "a", tmp_path / "b")
    np.testing.assert_array_equal(pairs[0]["source"].permute(1, 2, 0), pixels)
    assert pairs.skipped == ()


def test_pillows_modes(save, noise):
    grey, turned = noise(12, 16), Image.Exif()
    turned[0x0112] = 6
    deep = grey.astype(np.uint16) * 300
    forms = [
        ("x.pgm", grey, {}, grey),
        ("x.pbm", grey > 99, {}, (grey > 99) * np.uint8(255)),
        ("x.bmp", Image.fromarray(grey).convert("P"), {}, grey),
        ("x.tif", np.rot90(grey), {"exif": turned}, grey),
        ("x.tif", Image.fromarray(grey).convert("CMYK"), {"compression": "tiff_lzw"}, grey),
        ("x.tif", np.dstack([grey, 0 * grey]), {}, 0 * grey + 128),
        ("x.tif", deep.astype(">u2"), {}, deep),
        ("x.jp2", deep, {}, deep),
        ("x.pgm", deep, {}, deep),
        ("x.tif", grey.astype(np.int32) - 1000, {}, grey.astype(np.int32) - 1000),
        ("x.tif", grey / np.float32(255), {}, grey / np.float32(255)),
    ]
    for name, pixels, options, expected in forms:
        for channel in images.image(images.read_file(save(name, pixels, **options))):
            np.testing.assert_array_equal(channel.numpy(), expected, strict=True)


def test_signed_and_float_scans_take_their_range(save, audit, tmp_path):
    for name, dtype in {"signed": np.int32, "float": np.float32}.items():
        save(f"a/{name}.tif", np.full((8, 8), -1000, dtype)), save(f"b/{name}.tif", np.full((8, 8), -200, dtype))
    assert audit(tmp_path / "a", tmp_path / "b", "--value-range", -1000, 3000).grade.tolist() == pytest.approx(
        [0.2] * 2
    )


def test_narrow_data_in_16_bit_colour_is_not_read_as_black():
    def ppm(values):
        return bytearray(b"P6 96 96 65535 " + np.dstack([values] * 3).astype(">u2").tobytes())

    assert np.abs(images.image(ppm(scan(65535))).numpy() - scan(65535) / 257).max() <= 0.5
    with pytest.raises(cw.InputError, match="top 8 bits"):
        images.image(ppm(scan(4095)))


def test_pillow_stands_in_where_torchcodec_is_missing(save, noise, monkeypatch):
    files = [images.read_file(save(name, noise())) for name in ("x.png", "x.jpg")]
    expected = [images.image(data) for data in files]
    monkeypatch.setattr(images, "get_image_metadata", None)
    torch.testing.assert_close([images.image(data) for data in files], expected, atol=1, rtol=0)


def test_odd_arrays_give_the_right_row_or_their_cause(auditor, noise, tmp_path):
    source = noise(12, 16, 3) / 255
    edited = source.copy()
    edited[:6, :8] += 0.1

    def read_only(array):
        array.setflags(write=False)
        return array

    forms = {
        "channels last": lambda x: x,
        "channels last, tensor": torch.from_numpy,
        "grey": lambda x: x[..., 0],
        "big-endian": lambda x: x.transpose(2, 0, 1).astype(">f4"),
        "big-endian integers": lambda x: (x * 65535).round().astype(">u2"),
        "long double": lambda x: x.astype(np.longdouble),
        "read-only": lambda x: read_only(x.transpose(2, 0, 1)),
        "negative strides": lambda x: x.transpose(2, 0, 1)[::-1],
    }
    items = [{"id": name, "source": form(source), "edited": form(edited)} for name, form in forms.items()]
    pair = {"source": source, "edited": edited}
    items.append({**pair, "id": "mask with a channel", "free": np.zeros((12, 16, 1), ">i4")})
    bad = [
        {"source": source.astype(object), "edited": edited},
        {"source": source.astype(complex), "edited": edited},
        {"source": source[:0], "edited": edited[:0]},
        {"source": np.array(0.5), "edited": np.array(0.5)},
        {**pair, "labels": np.full((12, 16), np.nan)},
        {**pair, "labels": np.zeros((0, 16), int)},
        {**pair, "labels": np.ones((12, 16), np.uint64) << 63},
        {**pair, "roles": "grid"},
    ]
    cw.scoring.score(bad + items, auditor, tmp_path)
    rows = cw.scoring.read_results(tmp_path)
    assert rows.error[: len(bad)].notna().all() and "dtype object" in rows.error[0]
    assert rows.grade[len(bad) :].tolist() == pytest.approx([0.1] * len(items), abs=1e-4), rows.error.tolist()


def test_label_maps_keep_their_numbers(save):
    numbers = np.arange(12, dtype=np.uint8).reshape(3, 4) % 3
    palette = Image.fromarray(numbers).convert("P")
    palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    for pixels in (numbers, numbers.astype(np.uint16), palette, np.dstack([numbers] * 3)):
        np.testing.assert_array_equal(images.labels(images.read_file(save("l.png", pixels))), numbers)
    for name in ("l.tif", "l.pgm", "l.bmp"):
        np.testing.assert_array_equal(images.labels(images.read_file(save(name, numbers))), numbers)
    for path, cause in ((save("l.png", palette.convert("RGB")), "in colour"), (save("l.jpg", numbers), "lossy")):
        with pytest.raises(cw.InputError, match=cause):
            images.labels(images.read_file(path))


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
    (edits / "0007.png").write_text("<html>Not found</html>")
    rows = audit(sources, edits)
    causes = ["limit is 134,217,728 pixels", "0002.png", "empty", "no edited", "no source", "2 frames", "no format"]
    assert all(cause in error for cause, error in zip(causes, rows.error[1:8], strict=True)), rows.error.tolist()
    assert rows.accepted.tolist() == [False] * 8 + [True] and not rows.valid[1:8].any()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_does_not_hang_the_run(folders, audit):
    sources, edits = folders(2)
    (edits / "0000.png").unlink()
    os.mkfifo(edits / "0000.png")
    assert "not a regular file" in audit(sources, edits).error["0000"]
