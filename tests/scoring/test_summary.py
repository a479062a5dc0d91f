"""What the summary, the command and the report say beside the rates."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import cwtorch as cw
from cwtorch.scoring import Pairs, intervals, read_results, score, summarize, write_report


@pytest.fixture
def masked(tmp_path, save, noise):
    """Edits that repaint their left half and leave faint noise elsewhere, with white masks over that half."""

    def make(count):
        mask = np.zeros((32, 32), np.uint8)
        mask[:, :16] = 255
        for index in range(count):
            source = noise(32, 32, 3)
            save(f"sources/{index}.png", source)
            save(f"edits/{index}.png", np.where(mask[..., None], noise(32, 32, 3), source + noise(32, 32, 3) // 50))
            save(f"masks/{index}.png", mask)
        return tmp_path / "sources", tmp_path / "edits", "--masks", tmp_path / "masks", "--grid", 2

    return make


@pytest.mark.parametrize("marks", ["white", "black"])
def test_inverted_masks_are_called_out(masked, save, noise, cli, tmp_path, marks):
    arguments = (*masked(5), "--mask-marks", marks)
    leak = np.array(Image.open(tmp_path / "sources/0.png"))
    leak[:, 16:] = noise(32, 16, 3)
    save("edits/0.png", leak)  # one edit in the wrong place says nothing about the masks
    audit = cli("audit", *arguments, "--threshold", 0.02, "--out", tmp_path / "out", "--worst", 0)
    calibration = cli("calibrate", "--coherent", *arguments, "--coverage", 0.5, "--out", tmp_path / "auditor")
    for text in (audit[1], calibration[1], (tmp_path / "out/report.html").read_text("utf-8")):
        assert ("masks look inverted: in 4 of 5 pairs" in text) == ("inverted:" in text) == (marks == "black")
    assert audit[0] == calibration[0] == 0


def test_skipped_files_are_named_and_kept_current(folders, auditor, tmp_path):
    sources, edits = folders()
    (edits / "<b>notes.txt").write_text("mine")
    summary = score(Pairs(sources, edits), auditor, tmp_path / "out")
    assert summary.skipped == (str(edits / "<b>notes.txt"),) and "Skipped 1 file" in str(summary)
    assert json.loads((tmp_path / "out/run.json").read_text())["skipped"] == ["../edits/<b>notes.txt"]
    assert "../edits/&lt;b&gt;notes.txt" in write_report(tmp_path / "out", worst=0).read_text("utf-8")
    with pytest.warns(UserWarning, match="Skipped 1 file.*notes.txt"):
        cw.scoring.calibrate(Pairs(sources, edits), cw.Auditor(cw.atlas.identity(), cw.grid(2)), 0.5)

    edits = edits.rename(tmp_path / "moved")
    (edits / "<b>notes.txt").unlink()
    assert score(Pairs(sources, edits), auditor, tmp_path / "out").skipped == ()
    assert "<img" in write_report(tmp_path / "out", worst=1).read_text("utf-8")


def test_matched_sizes_are_counted(save, noise, auditor, tmp_path):
    source = noise(68, 68, 3)
    stretched = Image.fromarray(source).resize((64, 64), Image.BICUBIC)
    for index, edited in enumerate([source, source[2:66, 2:66], source[2:66, 2:66], stretched]):
        save(f"sources/{index}.png", source)
        save(f"edits/{index}.png", edited)
    score(Pairs(tmp_path / "sources", tmp_path / "edits", resize=True), auditor, tmp_path / "out")
    summary = summarize(tmp_path / "out")
    assert summary.resized == {"centre crop": 2, "stretch": 1} and "centre crop: 2, stretch: 1" in str(summary)
    assert "centre crop: 2; stretch: 1" in write_report(tmp_path / "out", worst=0).read_text("utf-8")


def of_kinds(kinds, **tags):
    """A pair for each letter: g is good, b bad, n has nothing to audit, and x holds NaN."""
    source, pairs = torch.rand(3, 16, 16), []
    for index, kind in enumerate(kinds):
        edited = {"b": 1 - source, "x": source * torch.nan}.get(kind, source + index / 1000)
        pair = {"source": source, "edited": edited, "free": torch.full((16, 16), kind == "n")}
        pairs.append(pair | {name: values[index] for name, values in tags.items()})
    return pairs


def test_only_pairs_with_nothing_to_audit_leave_the_rates(auditor, tmp_path):
    pairs = of_kinds("ggnbxnng", unit="aaabbccd", group="ppppqrrq")
    pairs.append({"group": "q"})
    summary = score(pairs, auditor, tmp_path, part_size=4)
    reasons = read_results(tmp_path).reason.dropna()
    assert reasons.to_dict() == {**dict.fromkeys([2, 5, 6], "nothing to audit"), 4: "not finite", 8: "unreadable"}
    assert summary.reasons == reasons.value_counts().to_dict()
    assert (summary.count, summary.rated, summary.units, summary.invalid, summary.errors) == (9, 6, 4, 4, 1)
    assert summary.acceptance == intervals.rate(3, [2, 2, 1, 1]) and summary.passes(0.5) and not summary.passes(0.51)
    p, q, r = (summary.by["group"][name] for name in "pqr")
    assert (p.acceptance, q.acceptance) == (intervals.rate(2, [2, 1]), intervals.rate(1, [1, 1, 1]))
    assert (r.count, r.rated, str(r.acceptance), r.passes(0)) == (2, 0, "n/a", False)
    assert "3 with nothing to audit; 6 remain" in str(summary) and "not finite: 1" in str(summary)
    page = write_report(tmp_path, worst=0).read_text("utf-8")
    assert "nothing to audit: 3" in page and cw.Reason.NOT_FINITE.advice in page


def test_a_gate_fails_when_no_pair_is_left(masked, save, cli, tmp_path):
    arguments = (*masked(2), "--mask-marks", "white")
    for index in range(2):
        save(f"masks/{index}.png", np.full((32, 32), 255, np.uint8))
    audit = ("audit", *arguments, "--threshold", 0.02, "--out", tmp_path / "out")
    code, text, error = cli(*audit, "--fail-under", 0)
    assert code == 1 and "2 with nothing to audit" in text and "every pair has nothing to audit" in error
    assert cli(*audit)[0] == 0
    code, _, error = cli("calibrate", "--coherent", *arguments, "--coverage", 0.5, "--out", tmp_path / "auditor")
    assert code == 2 and "nothing to audit" in error


def test_calibration_leaves_out_nothing_to_audit_and_refuses_the_rest(auditor):
    with pytest.warns(UserWarning, match="Left out 2 of 5 pairs, with nothing to audit: '0', '3'") as notes:
        cw.scoring.calibrate(of_kinds("nggng"), auditor, 0.5)
    assert auditor.threshold == pytest.approx(0.002, rel=1e-3) and notes[0].filename == __file__
    with pytest.raises(cw.InputError, match="pair '1' cannot be used: not finite"):
        cw.scoring.calibrate(of_kinds("gxgg"), auditor, 0.5)


def test_calibration_covers_its_share_of_units(auditor):
    """Over every choice of the new unit among exchangeable ones, which is the guarantee itself."""
    units = [index // 2 for index in range(18)] + [9]
    pairs = of_kinds("g" * 19, unit=units)
    passed = 0
    for new in range(10):
        cw.scoring.calibrate([pair for pair in pairs if pair["unit"] != new], auditor, 0.8)
        own = [pair for pair in pairs if pair["unit"] == new]
        passed += all(auditor(pair["source"][None], pair["edited"][None]).accepted for pair in own)
    assert passed == 8
