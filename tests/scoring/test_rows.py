"""What a row keeps of its input, and how it words an error."""

import zlib

import numpy as np
import pandas as pd
import pytest
import torch

import cwtorch as cw


def test_a_manifests_other_columns_are_kept(both, auditor, save, noise, tmp_path):
    source = save("a.jpg", noise())
    lines = ["1,a.jpg,a.jpg,007,A,x,y,3", "2,a.jpg,none.jpg,,B,=z,,4", "3,none.jpg,a.jpg,,,,,"]
    text = "\n".join(["id,source,edited,Seed,grade,note,note,mse", *lines])
    (manifest := tmp_path / "m.csv").write_text(text)
    for rows in both(manifest, auditor, ["mse"]):
        extras = rows[["Seed", "input_grade", "note", "note.1", "input_mse"]].fillna("")
        assert extras.to_numpy().tolist() == [["007", "A", "x", "y", "3"], ["", "B", "=z", "", "4"], [""] * 5]
        assert rows.source_checksum.fillna(-1).tolist() == [zlib.crc32(source.read_bytes())] * 2 + [-1]
    pairs = cw.scoring.Pairs(manifest)
    assert [pairs.source_checksum(index) for index in (1, 2)] == [zlib.crc32(source.read_bytes()), None]
    manifest.write_text(text.replace("007", "008"))
    with pytest.raises(cw.InputError, match="restart=True"):
        cw.scoring.score(manifest, auditor, tmp_path / "host", metrics=["mse"])


def test_columns_of_bytes_are_not_kept(auditor, save, noise, tmp_path):
    image = save("a.png", noise()).read_bytes()
    pd.DataFrame({"source": [image], "edited": [image], "depth": [image], "turn": [2]}).to_parquet(tmp_path / "m.pq")
    assert cw.scoring.score(tmp_path / "m.pq", auditor, tmp_path / "out").run.extra_columns == ["turn"]
    [row] = cw.scoring.read_results(tmp_path / "out").itertuples()
    assert (row.turn, row.source_checksum) == ("2", zlib.crc32(image))


def test_a_datasets_other_scalars_are_kept(auditor, noise, tmp_path):
    image = noise()
    pair = {"source": image, "edited": image, "latent": torch.zeros(4), 3: "not a name"}
    pairs = ["broken", pair | {"seed": torch.tensor(7), "cfg": np.float64(7.5), "prompt": None}, pair | {"prompt": "a"}]
    assert cw.scoring.score(pairs, auditor, tmp_path).run.extra_columns == ["seed", "cfg", "prompt"]
    rows = cw.scoring.read_results(tmp_path)[1:]
    assert rows[["seed", "cfg", "prompt"]].fillna("").to_numpy().tolist() == [["7", "7.5", ""], ["", "", "a"]]
    assert set(rows.source_checksum) == {zlib.crc32(image.transpose(2, 0, 1).tobytes())}
    pairs[2]["prompt"] = "b"
    with pytest.raises(cw.InputError, match="has changed"):
        cw.scoring.score(pairs, auditor, tmp_path)


@pytest.mark.parametrize(
    ("columns", "options", "in_python", "as_flags"),
    [
        ("source,output,x", {}, 'columns={"edited": "NAME"}', "--column edited=NAME"),
        ("source,edited,mask", {}, "mask_marks= white, black", "--mask-marks white, black"),
        ("source,edited,x", {"mask_marks": "white"}, "Pass masks=FOLDER", "Pass --masks FOLDER"),
        ("source,edited,x", {"mask_marks": "white"}, 'columns={"mask": "NAME"}', "--column mask=NAME"),
        ("source,edited,mask", {"mask_marks": "red"}, "mask_marks= was 'red'", "--mask-marks was 'red'"),
        ("source,edited,x", {"labels": "."}, "labels=FOLDER goes", "--labels FOLDER goes"),
        ("source,edited,action", {}, 'columns={"group": "action"}', "--column group=action"),
    ],
)
def test_errors_name_what_the_caller_can_pass(cli, tmp_path, columns, options, in_python, as_flags):
    (manifest := tmp_path / "m.csv").write_text(f"{columns}\na,b,c\n")
    auditor = cw.Auditor(cw.atlas.shifts(1), cw.grid(2), threshold=0.1)
    with pytest.raises(cw.InputError) as raised:
        cw.scoring.score(cw.scoring.Pairs(manifest, **options), auditor, tmp_path / "out")
    assert in_python in str(raised.value) and "--" not in str(raised.value)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert as_flags in cli("audit", manifest, *flags, "--atlas=shifts", "--threshold=0.1", "--out", tmp_path / "out")[2]


def test_so_do_the_errors_in_rows(auditor, audit, save, noise, tmp_path):
    scan = 16 * noise(12, 16).astype(np.uint16)
    save("a/size.png", noise()), save("b/size.png", noise(8, 8, 3)), save("a/scan.png", scan), save("b/scan.png", scan)
    cw.scoring.score(cw.scoring.Pairs(tmp_path / "a", tmp_path / "b"), auditor, tmp_path / "python")
    rows = cw.scoring.read_results(tmp_path / "python")
    assert "in value_range=(0, 4095)," in rows.error[0] and "Pass resize=True" in rows.error[1]
    assert rows.reason.tolist() == ["range too wide", "unreadable"]
    save("a/fine.png", noise()), save("b/fine.png", noise())
    errors = audit(tmp_path / "a", tmp_path / "b").error
    assert "in --value-range 0 4095," in errors["scan"] and "Pass --resize" in errors["size"]
