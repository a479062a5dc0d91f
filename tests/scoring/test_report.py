"""The report's figures, the page in a browser, the demo, and the stored format."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.scoring import read_results, report, score, summary, write_report

NAME = '<img src=x onerror="document.title=1">&amp;{{7*7}}$\\frac$'


def items(levels, **columns):
    """Black sources, whose edits have these values in their top right role."""
    edited = torch.zeros(len(levels), 3, 4, 4)
    edited[:, :, :2, 2:] = torch.tensor(levels).view(-1, 1, 1, 1)
    tags = [{name: values[k] for name, values in columns.items()} for k in range(len(levels))]
    return [{"source": torch.zeros(3, 4, 4), "edited": image, **tag} for image, tag in zip(edited, tags, strict=True)]


@given(st.lists(st.one_of(st.just(0.0), st.just(0.02), st.floats(1e-9, 1e4)), min_size=1, max_size=30))
def test_the_histogram_holds_every_grade_on_its_side_of_the_line(grades):
    spread = summary.Spread(0.02 * summary.RATIO_EDGES)
    spread.add(np.array(grades))
    chart = report._log_histogram([spread], 0.02)
    counts = [count for _, (count,) in chart.bars]
    assert sum(counts) == len(grades) and len(counts) <= report.MOST_BARS + 3
    assert sum(counts[: round(chart.line * len(counts))]) == sum(grade <= 0.02 for grade in grades)


def test_summary_across_parts(auditor, tmp_path):
    levels = [0, 0.01, 0.5, 0.25, float("nan"), 9, 0.75, 0.01]
    score(items(levels, unit=list("aabbccdd"), group=list("xxxxyyyy")), auditor, tmp_path, part_size=3)
    found = summary.Summary((folder := summary.Folder(tmp_path)).run)
    for table in folder.tables(False, rows=3):
        found.include(table)
    assert (found.count, found.units, found.errors, found.invalid, found.unchanged) == (8, 4, 1, 1, 1)
    assert found.acceptance == summary.rate(3, [2] * 4) and found.blocking == {1: 3}
    assert [row["id"] for row in found.worst[:3]] == ["6", "2", "3"]
    assert {name: tally.acceptance.rate for name, tally in found.by["group"].items()} == {"x": 0.5, "y": 0.25}


def test_its_size_does_not_grow(auditor, tmp_path):
    sizes = []
    for count in (200, 4000):
        levels = [[0.01, 0.5, 9][k % 3 if k < 60 else k % 2] for k in range(count)]
        score(items(levels, group=range(count)), auditor, tmp_path / str(count))
        sizes.append(write_report(tmp_path / str(count)).stat().st_size)
    assert sizes[1] < 1.02 * sizes[0]


def test_pictures_outlive_the_images_and_never_show_other_ones(folders, cli, tmp_path):
    sources, edits = folders(7)
    assert cli("audit", sources, edits, "--out", tmp_path / "out", "--threshold", 0.02, "--no-report")[0] == 0

    def page(worst):
        assert cli("report", tmp_path / "out", "--worst", worst, "--csv", tmp_path / "rows.csv")[0] == 0
        return (tmp_path / "out/report.html").read_text("utf-8")

    assert page(1).count("<img") == 1 and len((tmp_path / "rows.csv").read_text().splitlines()) == 8
    shutil.copytree(sources, edits, dirs_exist_ok=True)
    assert page(2).count("<img") == 1 and "has changed since it was audited" in page(2)
    shutil.rmtree(edits)
    assert page(2).count("<img") == 1 and "Certificate: row" in page(2)


def test_untouched_files_are_drawn_though_another_decoder_graded_them(folders, auditor, tmp_path):
    pairs = cw.scoring.Pairs(*folders(1))
    score(pairs, auditor, tmp_path / "out")
    (row,) = (folder := summary.Folder(tmp_path / "out")).read(0).to_pylist()
    folder.write(0, [row | {"grade": row["grade"] + 0.002}])
    read_otherwise = cw.scoring.Pairs(tmp_path / "sources", tmp_path / "edits", resize=True)
    assert "has changed" in write_report(tmp_path / "out", read_otherwise).read_text("utf-8")
    page = write_report(tmp_path / "out").read_text("utf-8")
    assert "<img" in page and "Audited again for this picture" in page


LOOK = """{
  title: page.title,
  sections: all("section").map(each => each.id),
  images: all("img").map(each => each.naturalWidth),
  outside: all("script, link, [href], [src]:not([src^='data:'])").length,
  names: all("h3, th.name").map(each => each.firstChild.textContent.trim()),
  accepted: box("#acceptance .fill").width / box("#acceptance .track").width,
  sides: [box("#grades .accepted").right, box("#grades .line").left, box("#grades .rejected").left],
  map: all(".map div").map(each => each.textContent),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
}"""


def test_the_page_in_chromium(look, tmp_path):
    auditor = cw.Auditor(cw.atlas.from_transforms({NAME: lambda x: x}), cw.grid(2, 2), threshold=0.02)
    pairs = items([0.01, 0.5, 0.25, 9], id=["a", NAME, "c", NAME + "!"], action=[NAME] * 4)
    score(pairs, auditor, tmp_path / "run")
    write_report(tmp_path / "run", pairs, auditor, out=tmp_path / "report.html", worst=1)
    seen = look(tmp_path / "report.html", LOOK)
    sides = seen.pop("sides")
    assert sides == sorted(sides)
    assert seen == {
        "title": "Audit report: run",
        "sections": ["acceptance", "grades", "blocking", "audited", "changed", "by-action", "errors", "worst"],
        "images": [1200],
        "outside": 0,
        "names": [NAME, NAME + "!", NAME],
        "accepted": pytest.approx(0.25, abs=0.01),
        "map": ["0.0%", "66.7%", "0.0%", "0.0%"],
        "overflow": 0,
    }


def test_a_version_1_folder_always_opens(tmp_path):
    """Never regenerate this folder: it stands for those that users have."""
    folder = shutil.copytree(Path(__file__).with_name("results-v1"), tmp_path / "old")
    rows = read_results(folder)
    assert rows.id.tolist() == ["007", "008", "009"] and rows.accepted.tolist() == [True, False, False]
    assert rows.grade[:2].tolist() == pytest.approx([0, 0.2]) and list(rows.certificate[1]) == [1]
    assert rows.error[2] == "this pair has no edited file."
    assert "Certificate: row 0, column 1" in write_report(folder).read_text("utf-8")
    assert cw.Auditor.load(folder / "run-auditor.safetensors").threshold == rows.attrs["threshold"] == 0.02
    assert rows.reason[2] == "unreadable" and rows[["resize", "changed_outside"]].isna().all(axis=None)
    assert cw.scoring.summarize(folder).acceptance.rate == 1 / 3
    write_report(folder, auditor=cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.02))
    with pytest.raises(cw.InputError, match="not the one that scored"):
        write_report(folder, auditor=cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.03))
    cw.scoring.export_csv(folder, tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text("utf-8-sig").splitlines()[1].startswith("007,True,0.0,")
    run = folder / "run.json"
    run.write_text(run.read_text().replace('"cwtorch_results": 1', '"cwtorch_results": 99'))
    with pytest.raises(cw.InputError, match=r"format version 99.*Upgrade"):
        read_results(folder)


def test_a_version_2_folder_always_opens(tmp_path):
    """Never regenerate this one either."""
    folder = shutil.copytree(Path(__file__).with_name("results-v2"), tmp_path / "old")
    rows, found = read_results(folder).set_index("id"), cw.scoring.summarize(folder)
    assert rows.accepted.to_dict() == {"007": True, "008": False, "009": False, "010": False}
    assert rows.reason.dropna().to_dict() == {"009": "unreadable", "010": "nothing to audit"}
    assert rows.loc["008", ["grade", "changed", "changed_outside"]].tolist() == pytest.approx([0.2, 0, 0.2 / 3**0.5])
    assert (found.acceptance.rate, found.resized) == (1 / 3, {"centre crop": 1})
    assert found.skipped == (str(tmp_path / "edits/notes.txt"),)
    auditor = cw.Auditor.load(folder / "run-auditor.safetensors")
    assert "Certificate: row 0, column 1" in write_report(folder, auditor=auditor).read_text("utf-8")


def test_a_report_is_written_without_the_runs_own_loss(tmp_path):
    def loss(edited, witnesses):
        return (edited[:, None] - witnesses).abs().mean(2)

    auditor, pairs = cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), loss=loss, threshold=0.02), items([0.5])
    score(pairs, auditor, tmp_path)
    assert "No picture" in write_report(tmp_path, pairs).read_text("utf-8")
    assert "<img" in write_report(tmp_path, pairs, auditor).read_text("utf-8")


def test_the_report_suggests_a_margin_in_the_commands_terms(auditor, tmp_path):
    source, free = torch.zeros(3, 64, 64), torch.zeros(64, 64, dtype=torch.bool)
    free[20:40, 20:40] = True
    edits = [source.clone(), source.clone()]
    edits[0][:, 17:43, 17:43], edits[1][:, :8, :8] = 1, 1
    pairs = [{"source": source, "edited": edited, "free": free} for edited in edits]
    score(pairs, auditor, tmp_path)
    for given_pairs in (pairs, None):  # the second time, from the words that the folder has kept
        page = write_report(tmp_path, given_pairs, auditor).read_text("utf-8")
        assert "In 1 of the 2 worst pairs" in page and "--free-margin 4 " in page
        assert "A small area at the upper left shows something else." in page


def test_the_readme_prints_what_its_comments_say(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    example = re.search(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out.split() == " ".join(re.findall(r"^# (.*)", example, re.MULTILINE)).split()


def test_the_demo_runs_twice_and_only_in_its_own_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = cli("demo"), cli("demo")
    assert first[:2] == second[:2] and first[0] == 0
    table = {
        kind: (float(psnr), int(count)) for kind, psnr, count in re.findall(r"(\w+) +([\d.]+) dB +(\d+) of", first[1])
    }
    psnr, accepted = table.pop("fault")
    assert accepted == 4 and len(table) == 3
    assert all(abs(own - psnr) < 0.5 and count <= 1 for own, count in table.values())
    assert all(words in first[1] for words in ("2 px lower than the rest", "is bluer", "has lost detail"))
    assert (tmp_path / "cwtorch-demo/explanation.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "cwtorch-demo/results/report.html").read_text("utf-8").count("<img") == 4
    code, _, error = cli("demo", "--out", tmp_path)
    assert code == 2 and "not the demo's" in error
    for name in ("explanation.png", "pairs.csv"):
        (mine := tmp_path / "cwtorch-demo" / name).write_text("mine")
        code, _, error = cli("demo")
        assert code == 2 and name in error and mine.read_text() == "mine"


def test_help_loads_no_torch():
    script = "import sys; from cwtorch.cli import app; app(['audit', '--help'], standalone_mode=False); "
    done = subprocess.run([sys.executable, "-c", script + "sys.exit('torch' in sys.modules)"], capture_output=True)
    assert done.returncode == 0 and b"audit" in done.stdout
