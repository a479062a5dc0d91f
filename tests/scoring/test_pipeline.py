"""The route that a GPU takes gives the rows of the CPU's route. Without a GPU, it runs on the CPU."""

import io
import threading
from importlib import resources

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cwtorch as cw
from cwtorch.demo import PHOTOGRAPHS
from cwtorch.io import images, jpeg
from cwtorch.scoring import batches, pipeline


def photograph(index=0, size=(48, 40)):
    with Image.open(resources.files("cwtorch.demo") / f"{PHOTOGRAPHS[index % 4]}.jpg") as file:
        return file.convert("RGB").resize(size)


def encoded(picture, format="JPEG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(photograph(), exif=exif)


WHOLE = encoded(photograph())
SIZE_AT = WHOLE.index(b"\xff\xc0") + 5
FOR_THE_DEVICE = {
    "plain": WHOLE,
    "4:4:4": encoded(photograph(), subsampling=0),
    "grey": encoded(photograph().convert("L")),
    "restarts": encoded(photograph(), restart_marker_rows=1),
    "upright": oriented(1),
    "trailer": WHOLE + b"more",
}
FOR_THE_HOST = {
    **{f"orientation {each}": oriented(each) for each in (2, 3, 6)},
    "cmyk": encoded(photograph().convert("CMYK")),
    "rgb": encoded(photograph(), keep_rgb=True),
    "progressive": encoded(photograph(), progressive=True),
    "png": encoded(photograph(), "PNG"),
    "truncated": WHOLE[:-200],
    "no end": WHOLE[:-2],
    "half a header": WHOLE[:100],
    "stray marker": WHOLE[:-200] + b"\xff\x55" + WHOLE[-200:],
    "too large": WHOLE[:SIZE_AT] + b"\xf0\x00\xf0\x00" + WHOLE[SIZE_AT + 4 :],
    "empty": b"",
}
BAD_TABLE = WHOLE.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff")
"""Only a decoder finds out that it is damaged."""


def write(folder, files):
    """Each file as an edit of itself, of a plain JPEG, and as the source of another photograph."""
    lines = ["id,source,edited"]
    for index, (name, data) in enumerate({**files, "other": encoded(photograph(1))}.items()):
        (folder / f"{index}.jpg").write_bytes(data)
        lines += [f"{name},{index}.jpg,{index}.jpg", f"{name} edit,0.jpg,{index}.jpg"]
        lines += [f"{name} source,{index}.jpg,{len(files)}.jpg"]
    (folder / "pairs.csv").write_text("\n".join([*lines, "missing,0.jpg,none.jpg"]))
    return cw.scoring.Pairs(folder / "pairs.csv")


def test_which_files_the_device_takes():
    for name, data in FOR_THE_DEVICE.items():
        assert jpeg.plain_shape(bytearray(data)) == images.image(bytearray(data)).shape, name
    assert [name for name, data in FOR_THE_HOST.items() if jpeg.plain_shape(bytearray(data))] == []


@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_of_file_gets_the_same_row(both, auditor, tmp_path, device, workers):
    host, ours = both(write(tmp_path, FOR_THE_DEVICE | FOR_THE_HOST), auditor, workers=workers)
    assert host.error.notna().sum() > 18 and host.accepted.sum() > 13
    if device.type == "cpu":
        pd.testing.assert_frame_equal(ours, host)
    pd.testing.assert_frame_equal(ours[["id", "valid", "reason", "error"]], host[["id", "valid", "reason", "error"]])
    np.testing.assert_allclose(ours.grade, host.grade, atol=0.02)


def test_a_subclass_keeps_its_own_pixels(both, auditor, tmp_path):
    class Inverted(cw.scoring.Pairs):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return item | {"edited": 255 - item["edited"]}

    write(tmp_path, {"plain": WHOLE})
    host, ours = both(Inverted(tmp_path / "pairs.csv"), auditor, workers=0)
    assert not ours.accepted.any() and ours.valid.equals(host.valid)


def test_a_file_that_the_decoder_refuses_leaves_its_batch_alone(both, auditor, tmp_path, monkeypatch, device):
    if jpeg.decoder_for(device) is None:
        pytest.skip("this GPU does not decode JPEG")
    disliked, decode, sizes = encoded(photograph(2)), jpeg.Decoder.__call__, []

    def choosy(self, files, shape):
        sizes.append(len(files))
        if any(bytes(file.numpy()) in (disliked, BAD_TABLE) for file in files):
            raise RuntimeError("Failed to decode batch: 3")
        return decode(self, files, shape)

    monkeypatch.setattr(jpeg.Decoder, "__call__", choosy)
    host, ours = both(write(tmp_path, {"plain": WHOLE, "disliked": disliked, "bad": BAD_TABLE}), auditor, workers=0)
    assert max(sizes) == 22 and host.error.notna().sum() == 4
    pd.testing.assert_frame_equal(ours[["id", "accepted", "error"]], host[["id", "accepted", "error"]])


@pytest.mark.parametrize("atlas", [cw.atlas.shifts(1), cw.atlas.gain_bias()], ids=["shifts", "convex"])
def test_many_batches_with_masks_and_actions(both, save, tmp_path, monkeypatch, device, atlas):
    monkeypatch.setattr(batches, "DEVICE_BYTES", 3 * 2 * 3 * 48 * 40)
    lines = ["id,source,edited,mask,action"]
    for index in range(20):
        source, area = photograph(index), np.arange(48) < np.full((40, 1), index)
        save(f"s{index}.jpg", source), save(f"m{index}.png", area)
        save(f"e{index}.jpg", np.roll(source, index % 3, 1))
        lines.append(f"{index},s{index}.jpg,e{index}.jpg,m{index}.png,{index % len(atlas.actions)}")
    (tmp_path / "m.csv").write_text("\n".join(lines))
    threads, audit = [], pipeline.audit_rows
    monkeypatch.setattr(pipeline, "audit_rows", lambda *a, **k: threads.append(threading.get_ident()) or audit(*a, **k))
    auditor = cw.Auditor(atlas, cw.grid(2, 2), threshold=0.05)
    host, ours = both(cw.scoring.Pairs(tmp_path / "m.csv", mask_marks="white"), auditor, workers=0)
    numbers = ["grade", "local", "audited", "changed", "changed_outside"]
    np.testing.assert_allclose(ours[numbers], host[numbers], atol=1e-6 if device.type == "cpu" else 0.02)
    assert host.valid.all() and len(set(threads)) > 1
    assert len(threads) == 8 or jpeg.decoder_for(device) is None  # the first pair, then three at a time


@pytest.mark.parametrize("atlas", [cw.atlas.identity(), cw.atlas.gain_bias()], ids=["identity", "convex"])
def test_invalid_pairs_get_the_same_rows_without_waiting(both, atlas):
    source = torch.rand(8, 3, 16, 16)
    source[7] /= 255
    edited, free = source.clone(), torch.zeros(8, 16, 16, dtype=torch.bool)
    edited[2], edited[3, 0, 0, 0], edited[6], free[4], free[6] = 200, torch.nan, 200, True, True
    items = [{"source": a, "edited": b, "free": c} for a, b, c in zip(source, edited, free, strict=True)]
    host, ours = both(items, cw.Auditor(atlas, cw.grid(2, 2), threshold=0.02))
    assert host.reason[:6].fillna("").tolist() == ["", "", "out of range", "not finite", "nothing to audit", ""]
    assert host.reason[7] == "range too wide"
    assert "values from 200" in host.error[2] and "divided by 255 twice" in host.error[7]
    columns = ["accepted", "valid", "reason", "error", "witness", "audited", "blocked"]
    pd.testing.assert_frame_equal(ours[columns], host[columns])


def test_the_users_functions_stay_in_the_calling_thread(both):
    threads, images = set(), torch.rand(4, 3, 16, 16)
    atlas = cw.atlas.from_transforms({"same": lambda x: threads.add(threading.get_ident()) or x})
    _, ours = both(list(zip(images, images, strict=True)), cw.Auditor(atlas, cw.grid(2, 2), threshold=0.02))
    assert ours.accepted.all() and threads == {threading.get_ident()}


def test_one_transfer_keeps_every_column(device):
    fields = {
        "flags": torch.rand(3, 5) < 0.5,
        "grade": torch.rand(3),
        "shared": torch.rand(1, dtype=torch.float64).expand(3),
        "strided": torch.arange(8)[::8],
    }
    torch.testing.assert_close(batches.on_host({name: each.to(device) for name, each in fields.items()}), fields)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_nvjpeg_is_within_two_levels_of_the_host_on_average(mode, subsampling):
    if (decoder := jpeg.decoder_for(torch.device("cuda"))) is None:
        pytest.skip("this GPU does not decode JPEG")
    pictures = [photograph(index, (509, 383)).convert(mode) for index in range(4)]
    files = [bytearray(encoded(picture, quality=92, subsampling=subsampling)) for picture in pictures]
    host = torch.stack([images.image(data) for data in files])
    ours = decoder([torch.frombuffer(data, dtype=torch.uint8) for data in files], tuple(host.shape[1:]))
    assert ((ours.cpu().float() - host).abs().mean((1, 2, 3)) < 2).all()
