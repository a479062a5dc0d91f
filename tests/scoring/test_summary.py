"""What the summary, the command and the report say beside the rates."""

import json

import numpy as np
import pytest
from PIL import Image

import cwtorch as cw
from cwtorch.scoring import Pairs, score, summarize, write_report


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
