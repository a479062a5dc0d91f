"""Every way to name pairs gives the same rows, or a message with the cause."""

import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cwtorch as cw

IDS = [f"{index:04d}" for index in range(6)]
GRADES = {name: 0.2 * (index % 3 == 0) for index, name in enumerate(IDS)}


def lines(header, form):
    return "\n".join([header, *(form.format(name) for name in IDS), ""])


PLAIN = lines("id,source,edited", "{0},sources/{0}.png,edits/{0}.png")
MANIFESTS = {
    "plain.csv": PLAIN,
    "spreadsheet.csv": "\ufeff"
    + PLAIN.replace(",", ";").replace("\n", "\r\n;;\r\n").replace("id;source", "ID; Source"),
    "windows.csv": PLAIN.replace("/", "\\"),
    "tabs.tsv": "My pairs\n\n" + PLAIN.replace(",", "\t"),
    "lines.jsonl": lines("", '{{"id": "{0}", "source": "sources/{0}.png", "edited": "edits/{0}.png", "seed": 1}}'),
}


@pytest.mark.parametrize("name", [*MANIFESTS, "paths.parquet"])
def test_manifests(folders, audit, tmp_path, name):
    folders()
    (tmp_path / "plain.csv").write_text(PLAIN)
    if name in MANIFESTS:
        (tmp_path / name).write_bytes(MANIFESTS[name].encode())
    else:
        pd.read_csv(tmp_path / "plain.csv", dtype=str).to_parquet(tmp_path / name)
    assert audit(tmp_path / name).grade.to_dict() == pytest.approx(GRADES)


def test_mapped_columns_and_default_ids(folders, audit, tmp_path):
    folders()
    (tmp_path / "m.csv").write_text(lines("Before,After,action", "sources/{0}.png,edits/{0}.png,tidy"))
    rows = audit(
        tmp_path / "m.csv", "--column", "source=before", "--column", "edited=After", "--column", "group=action"
    )
    assert rows.grade.to_dict() == pytest.approx({f"edits/{name}.png": grade for name, grade in GRADES.items()})
    assert set(rows.group) == {"tidy"} and rows.action.isna().all()


def test_a_unit_typed_in_two_ways_is_one(folders, audit, tmp_path):
    folders(1)
    units = ["caf\u00e9 1", "cafe\u0301 1", "caf\u00e9\u00a0 1"]
    rows = [f"{k},sources/0000.png,edits/0000.png,{unit}" for k, unit in enumerate(units)]
    (tmp_path / "m.csv").write_text("\n".join(["id,source,edited,unit", *rows]), "utf-8")
    assert set(audit(tmp_path / "m.csv").unit) == {units[0]}


def test_a_manifest_from_macos_or_pandas(save, noise, audit, tmp_path):
    pixels = noise()
    save("caf\u00e9.png", pixels), save("the\u0301.png", pixels)
    cells = [("12", "rotate 0"), ("12.0", "Rotate_0"), ("\uff11\uff12", "0.0"), ("NaN", "1.0")]
    rows = [f"{k},cafe\u0301.png,th\u00e9.png,{unit},{action}" for k, (unit, action) in enumerate(cells)]
    (tmp_path / "m.csv").write_text("\n".join(["id,source,edited,unit,action", *rows]), "utf-8")
    found = audit(tmp_path / "m.csv", "--atlas", "rotations:0,180")
    assert found.accepted.tolist() == [True, True, True, False] and found.error.isna().all()
    assert found.unit.fillna("none").tolist() == ["12", "12", "12", "none"]


def test_folders_match_by_stem_at_any_depth(save, noise, audit, tmp_path):
    pixels = noise()
    for name in ("a/x/1.png", "b/x/1.PNG", "a/y/1.png", "b/y/1.png", "a/caf\u00e9.v2.png", "b/cafe\u0301.v2.png"):
        save(name, pixels)
    (tmp_path / "a/._1.png").write_text("a resource fork")
    (tmp_path / "b/x/run.json").write_text("{}")
    (tmp_path / "b/notes.txt").write_text("not an image")
    (tmp_path / "a/x/loop").symlink_to(tmp_path / "a")
    assert audit(tmp_path / "a", tmp_path / "b").accepted.to_dict() == {"caf\u00e9.v2": True, "x/1": True, "y/1": True}


def test_every_file_is_listed_or_named_as_skipped(save, noise, auditor, tmp_path):
    pixels = noise()
    for name in ("a/1.png", "a/1.ppm", "a/2.ppm", "a/.3.png", "b/1.png", "b/2.jp2", "b/.old/1.png"):
        save(name, pixels)
    for name in ("a/4.jxl", "b/4.jxl", "a/README", "b/5.npy", "b/5.eps", "a/.DS_Store", "a/._1.png", "b/Thumbs.db"):
        (tmp_path / name).write_text("other")
    skipped = ("a/.3.png", "a/1.ppm", "a/README", "b/.old", "b/5.eps", "b/5.npy")
    for _ in range(2):  # the second time, the edits lie among a run's files
        pairs = cw.scoring.Pairs(tmp_path / "a", tmp_path / "b")
        assert pairs.skipped == tuple(str(tmp_path / name) for name in skipped)
        cw.scoring.score(pairs, auditor, tmp_path / "b")
        save("b/pictures/0-1-0123456789abcdef.jpg", pixels)  # as a report draws them
        assert cw.scoring.read_results(tmp_path / "b").accepted.tolist() == [True, True, False]


def test_embedded_images_in_shards(folders, audit, save, tmp_path):
    sources, edits = folders(45)
    rows = []
    for index, path in enumerate(sorted(sources.iterdir())):
        height, width = cw.scoring.Pairs(sources, edits)[index]["source"].shape[1:]
        brush = np.full((height, width, 4), 255, np.uint8)
        brush[: height // 2, : width // 2, 3] = 0 if index % 2 else 255
        source = {"bytes": path.read_bytes(), "path": "x.png"} if index else {"bytes": None, "path": str(path)}
        mask = {"bytes": save("mask.png", brush).read_bytes(), "path": None}
        rows.append({"source_img": source, "target_img": (edits / path.name).read_bytes(), "mask_img": mask})
    (tmp_path / "set").mkdir()
    table = pa.Table.from_pylist(rows)
    pq.write_table(table[:40], tmp_path / "set/train-0.parquet", row_group_size=18)
    pq.write_table(table[40:], tmp_path / "set/train-1.parquet")
    columns = {"source": "source_img", "edited": "target_img", "mask": "mask_img"}
    mapped = [f"--column={field}={name}" for field, name in columns.items()]
    found = audit(tmp_path / "set", *mapped, "--mask-marks", "alpha", "--workers", 2)
    assert found.accepted.to_dict() == {str(index): index % 6 != 0 for index in range(45)}

    pairs, plain = (
        cw.scoring.Pairs(tmp_path / "set", columns=columns, mask_marks="alpha"),
        cw.scoring.Pairs(sources, edits),
    )
    for index in random.Random(0).sample(range(45), 45):
        assert pairs[index]["edited"].equal(plain[index]["edited"])


def test_pie_bench(save, audit, tmp_path):
    source = np.zeros((512, 512, 3), np.uint8)
    edited = source.copy()
    edited[2, 10:20] = edited[511, 500:] = 255
    runs = [2 * 512 + 10, 10, 511 * 512 + 500, 99]
    masks = {"000000000007": runs, "000000000008": " ".join(map(str, runs)), "000000000009": [runs[0] + 1, *runs[1:]]}
    mapping = {}
    for name, mask in masks.items():
        mapping[name] = {"image_path": f"0_random_140/{name}.jpg", "mask": mask, "editing_type_id": "0"}
        save(f"pie/annotation_images/0_random_140/{name}.jpg", source)
        save(f"mine/{'0_random_140/' * name.endswith('7')}{name}.png", edited)
    (tmp_path / "pie/mapping_file.json").write_text(json.dumps(mapping))
    rows = audit(tmp_path / "pie/mapping_file.json", tmp_path / "mine")
    assert (rows.grade == 0).to_dict() == {"000000000007": True, "000000000008": True, "000000000009": False}
    (tmp_path / "twice.json").write_text(json.dumps(mapping).replace("000000000008", "000000000007"))
    with pytest.raises(cw.InputError, match="duplicate id"):
        cw.scoring.Pairs(tmp_path / "twice.json", tmp_path / "mine")
    assert rows.audited.iloc[0] == (510**2 - 10) / 512**2 and set(rows.group) == {"0"}
    assert rows.changed.iloc[0] ** 2 == pytest.approx(22 / (4 * 511 + 10))  # the border is part of the mask


def test_stored_witnesses_actions_and_labels(save, cli, audit, tmp_path):
    dark, light, halves = np.full((8, 8), 51, np.uint8), np.full((8, 8), 204, np.uint8), np.zeros((8, 8), np.uint8)
    halves[:, 4:] = 7
    for name, pixels in {"dark": dark, "light": light, "mixed": np.where(halves, dark, light), "l": halves}.items():
        save(f"{name}.png", pixels)
    (tmp_path / "m.csv").write_text(
        "id,source,edited,Witness Light,witness_dark,action,labels\n"
        "right,dark.png,light.png,light.png,dark.png,Light,l.png\n"
        "lazy,dark.png,dark.png,light.png,dark.png,Light,l.png\n"
        "mixed,dark.png,mixed.png,light.png,dark.png,dark,l.png\n"
        "unasked,dark.png,dark.png,light.png,dark.png,,l.png\n"
    )
    cw.Auditor(cw.atlas.stored(["dark", "Light"]), cw.grid(2), threshold=0.02).save(tmp_path / "a.safetensors")
    for options in (["--atlas", "stored"], ["--auditor", tmp_path / "a.safetensors"]):
        rows = audit(tmp_path / "m.csv", *options)
        assert rows.accepted.tolist() == [True, False, False, False] and "no action" in rows.error["unasked"]
        assert rows.witness_name[:2].tolist() == ["Light", "dark"] and rows.changed["lazy"] == 0
        assert rows.requested[:3].tolist() == pytest.approx([0, 0.6, 0.6]) and rows.patchwork["mixed"]
        assert list(rows.blocked["lazy"]) == [0, 7] and list(rows.certificate["mixed"]) == [0]


@pytest.mark.parametrize(("folder", "marks", "count"), [("migan_object", "white", 9), ("migan_freeform", "black", 13)])
def test_real_inpainting_needs_its_polarity(data, audit, cli, tmp_path, folder, marks, count):
    manifest = data / "edits" / folder / "pairs.csv"
    rows = audit(manifest, "--mask-marks", marks, "--atlas", "shifts")
    assert len(rows) == count and (rows.grade == 0).all() and (rows.changed > 0.02).all()
    wrong = audit(manifest, "--mask-marks", "black" if marks == "white" else "white", "--atlas", "shifts")
    assert not wrong.accepted.any() and (rows.changed_outside == 0).all()
    assert wrong.changed_outside.tolist() == pytest.approx(rows.changed.tolist())


ROW = "sources/0000.png,edits/0000.png"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (f"id,source,edited\n7,{ROW}\n\n7,{ROW}\n", [], "duplicate id, in rows 2 ('7'), 4 ('7')"),
        (f"id,source,edited\n7,{ROW}\n,{ROW}\n", [], "no id in row 3"),
        (f"source,output\n{ROW}\n", [], "no column 'edited'. Its columns are 'source', 'output'. Map a column"),
        (f"source,edited,mask\n{ROW},m.png\n", [], "--mask-marks white, black or alpha"),
        (f"source,edited,masks\n{ROW},m.png\n", ["--mask-marks", "white"], "no masks"),
        (f"source,edited,action\n{ROW},zoom\n", ["--atlas", "shifts"], "action 'zoom' is unknown"),
        (f"source,edited\n{ROW}\n", ["--atlas", "stored"], "needs witness images"),
        (f"source,edited\n{ROW}\n", ["--atlas", "shifts:x"], "--atlas was 'shifts:x'"),
        (f"source,edited\n{ROW}\n", ["--column", "target=edited"], "columns maps 'target'"),
        (f"source,edited\n{ROW}\n", ["--fail-under", "95"], "from 0 to 1"),
        (f"source,edited\n{ROW}\n", ["--auditor", "a"], "already fixes --threshold"),
        (f"source,edited\n{ROW}\n", ["--csv", "m.csv"], "also an input"),
        (f"source,edited\n{ROW}\n", ["--csv", "nowhere/r.csv"], "folder nowhere does not exist"),
        (f"source,edited\n{ROW}\n", ["--device", "abacus"], "device 'abacus'"),
    ],
)
def test_refusals_come_before_any_writing(cli, tmp_path, monkeypatch, text, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.csv").write_text(text)
    code, _, error = cli("audit", "m.csv", "--out", "out", "--threshold", 0.02, *options)
    assert code == 2 and message in error
    assert [path.name for path in tmp_path.iterdir()] == ["m.csv"] and (tmp_path / "m.csv").read_text() == text


def test_folder_refusals(folders, save, noise, tmp_path):
    sources, edits = folders(1)
    save("other/9.png", noise())
    for arguments, message in [
        ((sources,), "is one folder"),
        ((sources, sources), "two different folders"),
        ((sources, tmp_path / "other"), "has the stem of"),
    ]:
        with pytest.raises(cw.InputError, match=message):
            cw.scoring.Pairs(*arguments)
    save("edits/0000.jpg", noise())
    with pytest.raises(cw.InputError, match="share the id '0000'"):
        cw.scoring.Pairs(sources, edits)


def test_convex_atlases_and_ssim_from_the_command(save, noise, audit, cli, tmp_path):
    source, other = noise(16, 16, 3) // 4 * 4, noise(16, 16, 3) // 4 * 4
    halves = np.where(np.arange(16)[:, None] < 8, source // 4 * 5, source // 4 * 3)
    edits = {
        "exposed": source // 4 * 5,
        "halves": halves,
        "moved": np.roll(source // 2, 1, 0),
        "lit": source // 2 + other // 2,
    }
    save("source.png", source), save("other.png", other)
    rows = [
        f"{name},source.png,{save(f'{name}.png', pixels).name},source.png,other.png" for name, pixels in edits.items()
    ]
    (manifest := tmp_path / "m.csv").write_text("\n".join(["id,source,edited,witness_1,witness_2", *rows]))

    found = audit(manifest, "--atlas", "gain-bias")
    assert found.index[found.accepted].tolist() == ["exposed"] and found.patchwork["halves"]
    assert found.parameters["exposed"] == pytest.approx([1.25] * 3 + [0] * 3, abs=1e-4)
    assert audit(manifest, "--atlas", "gain-bias+shifts:1").accepted.tolist() == [True, False, True, False]
    assert audit(manifest, "--atlas", "mixtures").parameters["lit"] == pytest.approx([0.5, 0.5], abs=1e-4)
    for options in (["--atlas", "gain-bias", "--ignore-saturated"], ["--loss", "dssim"]):
        saved = tmp_path / "a.safetensors"
        assert cli("calibrate", "--coherent", manifest, "--out", saved, "--coverage", 0.4, *options)[0] == 0
        assert audit(manifest, "--auditor", saved).accepted.sum() == 2
    assert cw.Auditor.load(saved).loss == "dssim"
