import json
import re

import pytest
import torch
from torchvision.transforms.v2.functional import to_pil_image

import cwtorch as cw
from cwtorch.scoring import stream
from tests.editors import pictures

AREA = pictures.box(40, 120, 60, 160, side=256)


@pytest.fixture(scope="module")
def edits():
    """Three sources with an intended edit in `AREA`. The second also has a fault, and the third changes everywhere."""
    source = pictures.crops(3, 256)
    edited = pictures.compressed(source, 90)
    edited[:, :, AREA] = torch.tensor([0.0, 1, 1])[:, None]
    edited[1, 0, 200:230, 200:230] *= 0.6
    edited[2] = edited[2].flip(1, 2)
    return (255 * source).round().byte(), (255 * edited).round().byte()


@pytest.fixture
def folders(edits, tmp_path):
    for name, images in zip(("sources", "edits"), edits, strict=True):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            to_pil_image(image).save(tmp_path / name / f"{index}.png")
    return tmp_path / "sources", tmp_path / "edits"


def test_the_statement_lasts_as_long_as_the_calibration(tmp_path, pairs, latent):
    preset = cw.Auditor.preset("latent", value_range=(-1, 1), free_margin=4)
    assert "sd-vae-ft-mse" in preset.calibrated_on and "guarantee is for such images" in preset.calibrated_on
    preset.max_free = 0.7
    preset.load_state_dict(preset.state_dict())
    preset.save(tmp_path / "a")
    loaded = cw.Auditor.load(tmp_path / "a")
    assert loaded.calibrated_on == cw.Auditor.preset("latent").calibrated_on
    assert loaded.fingerprint() == preset.fingerprint()
    for change in (
        lambda auditor: setattr(auditor, "threshold", 2),
        lambda auditor: setattr(auditor, "roles", cw.grid(4)),
        lambda auditor: auditor.calibrate(pairs[0][:12], pairs[1][:12], coverage=0.5),
        lambda auditor: auditor.load_state_dict(latent.state_dict()),
    ):
        change(auditor := cw.Auditor.preset("latent"))
        assert auditor.calibrated_on is None and "calibrated_on" not in auditor.state()[0]
    with pytest.raises(cw.InputError, match="no preset 'pixel'"):
        cw.Auditor.preset("pixel")


@pytest.mark.parametrize("pipelined", [False, True])
def test_scoring_finds_the_edit_where_there_is_no_mask(edits, tmp_path, monkeypatch, pipelined):
    monkeypatch.setattr(stream, "is_pipelined", lambda device: pipelined)
    auditor, items = cw.Auditor.preset("latent"), [{"source": s, "edited": e} for s, e in zip(*edits, strict=True)]
    items.append({**items[0], "free": pictures.box(0, 20, 0, 20, side=256)})
    summary = cw.scoring.score(items, auditor, tmp_path, free="find", metrics="psnr", device="cpu")
    rows, verdict = cw.scoring.read_results(tmp_path), auditor(*edits, free="find")
    assert rows.accepted.tolist() == [True, False, False, False] and rows.valid.tolist() == [True, True, False, True]
    assert rows.free_share[:2].tolist() == pytest.approx([AREA.float().mean().item()] * 2, rel=0.15)
    assert rows.free_share[2] == 0 and rows.free_share.isna()[3] and rows.psnr[0] > 28 > rows.psnr[3]
    assert rows.parameters[0] == pytest.approx(verdict.parameters[0].numpy(), abs=1e-4)
    assert summary.found.count == 2 and summary.masks.edited == 1 and auditor.calibrated_on in str(summary)
    with pytest.raises(cw.InputError, match='begun with free="find"'):
        cw.scoring.score(items, auditor, tmp_path, metrics="psnr")


def test_the_command_says_what_to_add_and_then_reports(cli, folders, tmp_path):
    out = tmp_path / "out"
    command = "audit", *folders, "--preset", "latent", "--out", out, "--no-report"
    code, text, _ = cli(*command, "--threshold", 1.01)
    assert code == 0 and "add --free find" in text and "guarantee" not in text
    code, text, _ = cli(*command, "--free", "find", "--max-free", 0.4, "--restart")
    assert code == 0 and "add --free find" not in text and "guarantee is for such images" in text
    assert "more than 40% of the picture" in text
    run = json.loads((out / "run.json").read_text())
    assert run["free"] == "find" and run["calibrated_on"] in text
    assert cli("report", out, "--worst", 1)[0] == 0
    assert [file.name[0] for file in out.glob("*/*.jpg")] == ["1"]  # drawn only if it gets the run's grade again


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--preset latent .* --auditor FILE .* --codec NAME.* --threshold"),
        ("--preset latent --grid 4", "--preset already fixes --grid"),
        ("--preset latent --auditor a", "--auditor already fixes --preset"),
        ("--preset latent --free masks", "--free was 'masks'"),
        ("--preset latent --max-free 0.7", "--max-free limits the area of --free find"),
        ("--threshold 1 --atlas gain-bias --free find", "cannot use --free find"),
        ("--threshold 1 --atlas aligned:0.9", "max_drift"),
    ],
)
def test_refusals(cli, folders, tmp_path, options, message):
    code, _, error = cli("audit", *folders, "--out", tmp_path / "out", *options.split())
    assert code == 2 and re.search(message, error, re.DOTALL) and not (tmp_path / "out").exists()


def test_a_run_that_found_the_edits_is_not_compared_with_one_that_did_not(folders, tmp_path):
    runs = {"found": tmp_path / "found", "whole": tmp_path / "whole"}
    for out, free in zip(runs.values(), ("find", None), strict=True):
        cw.scoring.score(cw.scoring.Pairs(*folders), cw.Auditor.preset("latent"), out, free=free)
    with pytest.raises(cw.InputError, match='audited with free="find"'):
        cw.scoring.compare(runs)
