from pathlib import Path

import pandas as pd
import pytest

from cwtorch import Relation, scm
from cwtorch.scm.spec import read_spec

SPEC = """
[dose]
type = "root"

[grade]
type = "ordinal"
parents = ["dose"]
levels = ["None", "mid", "high"]
"""


@pytest.fixture
def run(cli, clinic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clinic[:60].to_csv("table.csv", index=False)
    Path("model.toml").write_text(SPEC)
    return lambda *arguments, model="model.toml": cli("counterfactual", "table.csv", "--model", model, *arguments)


def test_the_command_gives_the_librarys_answer(run, clinic):
    rows = clinic[:60]
    rows.rename(columns=str.upper).to_csv("table.csv", sep=";", decimal=",", index=False)
    options = "--do", "Dose-=0.5", "--relation", "grade=band:1"
    code, text, _ = run(*options, "--out", "out.csv", "--plot", "out.svg", "--save", "fitted")
    model = scm.CausalModel(read_spec("model.toml")).fit(rows)
    wanted = model.counterfactual(rows, {"dose": rows["dose"] - 0.5}, relations={"grade": Relation.band(3, 1)})
    found, wanted = pd.read_csv("out.csv", keep_default_na=False, na_values=""), wanted.to_frame()
    pd.testing.assert_frame_equal(found.iloc[:, 1:], wanted.iloc[:, 1:], atol=1e-3, check_dtype=False)
    assert code == 0 and Path("out.svg").read_text().startswith("<?xml")
    assert f"estimate {1 - found.query('level == factual').estimate.mean():.3f}" in text
    assert run(*options, model="fitted")[1] == text


def test_one_row_shows_credible_intervals_and_extrapolation(run):
    code, text, _ = run("--do", "dose=30", "--row", 3, "--out", "out.parquet")
    assert code == 0 and "95% credible" in text and "Rows: 1, of which 1 lie far outside" in text
    assert pd.read_parquet("out.parquet")["row"].tolist() == [3, 3, 3]


def test_the_outer_interval_comes_first_and_only_a_sharp_range_is_called_so(run):
    header = run("--do", "dose+=1", "--row", 3)[1].splitlines()[0]
    assert " ".join(header.split()) == "grade as observed 95% outer estimate 95% credible sharp range"
    assert "shares are identified" in run("--do", "dose+=1")[1]
    mediator = '[blood]\ntype = "continuous"\nparents = ["dose"]\n'
    Path("model.toml").write_text(SPEC.replace('["dose"]', '["blood"]') + mediator)
    free, declared = (run("--do", "dose+=1", "--row", 3, "--upstream", each)[1] for each in ("free", "declared"))
    assert "range" in free and "sharp" not in free
    assert "sharp range" in declared and "declared couplings of the mediators" in declared


def test_a_poor_fit_and_rows_without_overlap_are_reported(run):
    t = [0] * 200 + [1] * 200
    table = pd.DataFrame({"site": ["a"] * 100 + ["b"] * 300, "t": t, "y": [1] * 190 + [0, 2] * 105})
    table.to_csv("table.csv", index=False)
    roots = '[site]\ntype = "root"\n[t]\ntype = "root"\nlevels = [0, 1]\n'
    Path("model.toml").write_text(roots + '[y]\ntype = "ordinal"\nparents = ["site", "t"]\nshared_cutpoints = true')
    text = run("--do", "t=1")[1]
    assert "The fit is poor: level 1 at t" in text and "No overlap in 100 of them" in text and "Lines 2, 3," in text


def test_the_levels_found_in_a_root_are_shown(run):
    Path("model.toml").write_text(SPEC.replace("dose", "site"))
    assert "Levels of site: 'east', 'north', 'west'" in run("--do", "site=North")[1]


def test_incomplete_rows_are_dropped_only_on_request(run, clinic):
    clinic[:60].assign(dose=lambda table: table["dose"].mask(table.index == 101)).to_csv("table.csv")
    code, _, error = run("--do", "dose+=1")
    assert code == 2 and "'dose', row 3" in error and "--drop-missing" in error
    assert "Incomplete rows left out: 1." in run("--do", "dose+=1", "--drop-missing")[1]


def test_labels_stay_text(run):
    Path("model.toml").write_text(SPEC.replace('"high"', '"high", "=1+1", -2, "$\\\\x$\\u001b[2J"'))
    code, text, _ = run("--do", "dose=1", "--out", "out.csv")
    assert code == 0 and "\x1b" not in text
    assert pd.read_csv("out.csv")["level"][3:5].tolist() == ["'=1+1", "-2"]
    Path("model.toml").write_text(SPEC.replace('"high"', "'high', '$\\x$'"))
    assert run("--do", "dose=1", "--plot", "out.png")[0] == 0


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (("ordinal", "ordered"), [], "node 'grade': type is 'ordered'"),
        (("levels", "level"), [], "node 'grade': a key is 'level'"),
        (("levels", "#"), [], "no order"),
        (("dose", "age"), ["--relation", "age=none"], "NAME=VALUE"),
        (("[dose]", "[a dose]"), [], "not UTF-8 TOML"),
        (("", ""), ["--do", "grade+=1"], "discrete"),
        (("", ""), ["--do", "grade=top"], "'grade' to 'top'"),
        (("", ""), ["--do", "dose=2"], "once for each name"),
        (("", ""), ["--upstream", "kept"], "'declared'"),
        (("", ""), ["--row", "1"], "2 to 61"),
        (("", ""), ["--out", "table.csv"], "is also an input"),
        (("", ""), ["--out", "out.xlsx"], "'.csv'"),
        (("", ""), ["--relation", "grade=up"], "band:W"),
    ],
)
def test_bad_input_ends_with_one_message(run, change, arguments, message):
    Path("model.toml").write_text(SPEC.replace(*change))
    code, _, error = run("--do", "dose=1", *arguments)
    assert code == 2 and message in error


def test_the_wine_example(cli, data, tmp_path):
    lines = (data / "tables/winequality-red.csv").read_text().splitlines()
    (tmp_path / "wine.csv").write_text("\n".join(lines[::8]))
    arguments = "--model", Path(__file__).parents[2] / "examples/wine.toml", "--out", tmp_path / "out.csv"
    assert cli("counterfactual", tmp_path / "wine.csv", "--do", "alcohol+=1", *arguments)[0] == 0
    quality = pd.read_csv(tmp_path / "out.csv").query("node == 'quality'")
    gain = (quality["estimate"] * (quality["level"] - quality["factual"])).groupby(quality["row"]).sum()
    assert 0.15 < gain.mean() < 0.5


@pytest.mark.parametrize(
    ("option", "name"), [("--out", "a.csv"), ("--out", "a.parquet"), ("--plot", "a.svg"), ("--save", "a.safetensors")]
)
def test_an_output_replaces_only_an_earlier_one(run, option, name):
    Path(name).write_text("row,node,notes\n")
    code, _, error = run("--do", "dose=1", option, name)
    assert code == 2 and "left alone" in error and Path(name).read_text() == "row,node,notes\n"
    Path(name).unlink()
    assert run("--do", "dose=1", "--row", 3, option, name)[0] == run("--do", "dose=2", "--row", 3, option, name)[0] == 0


def test_two_outputs_cannot_share_a_file_and_an_added_column_is_kept(run):
    assert run("--do", "dose=1", "--out", "a.csv", "--save", "a.csv")[0] == 2 and not Path("a.csv").exists()
    run("--do", "dose=1", "--out", "a.csv")
    pd.read_csv("a.csv").assign(checked=True).to_csv("a.csv", index=False)
    assert run("--do", "dose=2", "--out", "a.csv")[0] == 2 and pd.read_csv("a.csv")["checked"].all()
