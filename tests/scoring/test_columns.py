"""The columns that a run adds to the built-in ones."""

import csv
import math
from dataclasses import replace

import pytest

import cwtorch as cw
from cwtorch.scoring import export_csv, read_results, results, summarize
from cwtorch.scoring.beginning import begin
from cwtorch.scoring.plan import Run


@pytest.fixture
def run(auditor):
    nothing = dict.fromkeys(("grid", "role_names", "pairs", "probe"))
    columns = {"metrics": ["psnr", "mse"], "extra_columns": ["=prompt", "a.b"]}
    return Run(3, 3, auditor.fingerprint(), "input", 0.02, "", **nothing, id="1", **columns)


def test_metrics_and_extra_columns_are_stored_summarized_and_exported(run, auditor, tmp_path):
    begin(out := tmp_path / "out", run, auditor, restart=False)
    common = {"accepted": True, "valid": True, "patchwork": False, "grade": 0.0, "=prompt": "@x", "a.b": "007"}
    values = [{"psnr": 20.0, "mse": 0.01}, {"psnr": math.inf, "mse": 0.0}, {"psnr": math.nan}]
    results.Folder(out).write(0, [{"id": str(k), "position": k, **common, **each} for k, each in enumerate(values)])
    rows, summary = read_results(out), summarize(out)
    assert rows.psnr[:2].tolist() == [20, math.inf] and rows.mse.isna().tolist() == [False, False, True]
    assert rows["a.b"].tolist() == ["007"] * 3
    assert (summary.metrics["psnr"].mean, summary.metrics["mse"].mean, summary.metrics["mse"].count) == (60, 0.005, 2)
    assert "Mean psnr        60, over the 2 pairs" in str(summary)

    for _ in range(2):
        export_csv(out, sheet := tmp_path / "rows.csv")
    first = next(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert (first["psnr"], first["'=prompt"]) == ("20.0", "'@x")
    sheet.write_bytes(sheet.read_bytes().replace(b"\r\n", b",my note\r\n"))
    with pytest.raises(cw.InputError, match="left alone"):
        export_csv(out, sheet)


def test_a_run_resumes_only_with_the_same_columns(run, auditor, tmp_path):
    begin(tmp_path, run, auditor, restart=False)
    assert begin(tmp_path, replace(run, metrics=["mse", "psnr"]), auditor, restart=False) == []
    for other in (replace(run, metrics=["psnr"]), replace(run, extra_columns=[])):
        with pytest.raises(cw.InputError, match="was begun with the"):
            begin(tmp_path, other, auditor, restart=False)


def test_no_column_hides_another(run, auditor, tmp_path):
    assert results.extra_names(["grade", "input_grade"]) == {"grade": "input_input_grade", "input_grade": "input_grade"}
    for metrics in (["grade"], ["psnr", "psnr"]):
        with pytest.raises(cw.InputError, match="second column"):
            begin(tmp_path / "out", replace(run, metrics=metrics), auditor, restart=True)
    assert not (tmp_path / "out").exists()
