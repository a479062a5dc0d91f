import json

import pandas as pd
import pytest

STREP = "tables/strep_tb.csv", "--treatment", "arm", "--outcome", "rad_num"
ARTHRITIS = "tables/Arthritis.csv", "--treatment", "Treatment", "--outcome", "Improved"
LEVELS = "None", "Some", "Marked"


def result(cli, *arguments):
    code, out, err = cli("bounds", *arguments, "--json")
    assert (code, err) == (0, "")
    return json.loads(out)


def interval(part):
    return [part["lower"], part["upper"]]


@pytest.fixture
def trial(tmp_path):
    """Write rows such as "a,1" under a header; gives the command's first arguments."""

    def write(*rows):
        (tmp_path / "trial.csv").write_text("\n".join(["arm,y", *rows]), encoding="utf-8")
        return tmp_path / "trial.csv", "--treatment", "arm", "--outcome", "y"

    return write


@pytest.mark.parametrize(
    ("table", "options", "part", "expected"),
    [
        (STREP, [], "sharp", [0.4321678322, 0.9230769231]),
        (STREP, ["--relation", "monotone"], "sharp", [0.4321678322, 0.8503496503]),
        (STREP, [], "confidence", [0.07306288, 0.98966102]),
        (ARTHRITIS, ["--order", "None, Some, Marked"], "sharp", [0.3573454339, 0.6829268293]),
    ],
)
def test_known_values(cli, data, table, options, part, expected):
    found = result(cli, data / table[0], *table[1:], *options)
    assert interval(found[part]) == pytest.approx(expected, abs=1e-8)
    assert found["rows"]["missing"] == 0


def test_an_infeasible_sample_still_gets_its_confidence_interval(cli, data):
    arguments = data / STREP[0], *STREP[1:], "--relation", "band:1"
    found = result(cli, *arguments)
    assert found["sharp"] == {
        "lower": None,
        "upper": None,
        "feasible": False,
        "deficiency": pytest.approx(0.3062937063),
    }
    assert found["confidence"]["compatible"] and 0 < found["confidence"]["lower"] < found["confidence"]["upper"] < 1
    text = cli("bounds", *arguments)[1]
    assert "own marginals are infeasible" in text and "at most 1 level" in text
    assert f"95% confidence interval (clopper-pearson): [{found['confidence']['lower']:.4f}," in text


def test_a_rejected_relation_is_said_so(cli, trial):
    text = cli("bounds", *trial(*["0,2", "1,1"] * 50), "--relation", "monotone")[1]
    assert "The data reject the relation" in text and "[0.0000, 1.0000]" in text


def test_missing_rows_are_counted_and_none_is_a_level(cli, trial):
    arguments = *trial("Placebo,None", "placebo,some", "drug,Marked", "drug,NA", ",None", "drug,"), "--order"
    found = result(cli, *arguments, ",".join(LEVELS))
    assert (found["control"]["counts"], found["treated"]["counts"]) == ([1, 1, 0], [0, 0, 1])
    assert "Rows dropped for a missing value: 3." in cli("bounds", *arguments, ",".join(LEVELS))[1]
    assert result(cli, *arguments, "NA,None,Some,Marked")["treated"]["counts"] == [1, 0, 0, 1]


def test_parquet_brings_its_own_order(cli, tmp_path):
    outcome = pd.Categorical(["None", "Some", "Marked", None], LEVELS, ordered=True)
    pd.DataFrame({"arm": [False, True, True, True], "y": outcome}).to_parquet(tmp_path / "t.parquet")
    found = result(cli, tmp_path / "t.parquet", "--treatment", "arm", "--outcome", "y")
    assert (found["levels"], found["treated"]["counts"], found["rows"]["missing"]) == ([*LEVELS], [0, 1, 1], 1)


def test_numbers_are_ordered_as_numbers_and_keep_their_steps(cli, trial):
    arguments = trial("0,8", "0.0,9.0", "1,11", "1,12")
    found = result(cli, *arguments, "--relation", "band:2")
    assert found["levels"] == ["8", "9", "10", "11", "12"] and not found["sharp"]["feasible"]
    assert interval(result(cli, *arguments, "--order", "12,11,9,8")["sharp"]) == [0, 0]
    found = result(cli, *trial("0,0.5", "0,2", "1,2", "1,10"), "--query", "mean-change", "--given", "0.50")
    assert interval(found["sharp"]) == pytest.approx([1.5, 9.5])


def test_arms_can_be_chosen(cli, trial):
    found = result(cli, *trial("a,1", "b,2", "c,3"), "--control", "B", "--treated", "a", "--query", "harm")
    assert (found["control"]["arm"], found["rows"]["other_arms"], interval(found["sharp"])) == ("b", 1, [1, 1])


def test_a_condition_that_no_control_meets(cli, trial):
    found = result(cli, *trial("0,1", "1,2"), "--given", "2")
    assert found["sharp"]["lower"] is None and "No control unit" in found["notes"][0]


def test_labels_stay_text_in_plots_and_terminals(cli, trial, tmp_path):
    arguments = *trial("control,$\\bad{$", "\x1b[2J$\\x$,b"), "--order", "$\\bad{$,b", "--relation", "band:0"
    code, out, _ = cli("bounds", *arguments, "--plot", tmp_path / "plot.svg")
    assert code == 0 and "\x1b" not in out
    assert "$\\bad{$" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["0,low", "1,high"], [], "text levels 'low', 'high': list them from lowest to highest"),
        (["0,low", "1,hihg"], ["--order", "low,high"], "row 3 ('hihg'): not among the levels"),
        (["0,low", "1,high"], ["--order", "low,high,Low"], "each level once"),
        (["0,1", "1,2", "1,3?"], [], "row 4 ('3?')"),
        (["a,1", "b,2"], [], "Say which is the control"),
        (["1,1", "2,2"], [], "Say which is the control"),
        (["0,1", "1,2", "2,2"], [], "--control and --treated"),
        (["0,1", "1,"], [], "two different arms"),
        (["0,", "1,"], [], "No row has both"),
        (["0,1", "1,2"], ["--control", "x"], "'x' is no arm"),
        (["0,1", "1,2"], ["--given", "7"], "'7' is not a level"),
        (["0,1", "1,2"], ["--relation", "band"], "band:1"),
        (["0,1", "1,2"], ["--budget", "8"], "budget is 8"),
        (["0,1", "1,2"], ["--alpha", "5"], "alpha is 5"),
        (["0,1", "1,2"], ["--plot", "plot.bmp"], "'png'"),
        ([f"{k % 2},{k}.5" for k in range(1001)], [], "limit is 1,000"),
    ],
)
def test_bad_input(cli, trial, rows, options, message):
    code, out, err = cli("bounds", *trial(*rows), *options)
    assert (code, out) == (2, "") and message in err


def test_a_plot_replaces_only_an_earlier_plot(cli, trial, tmp_path):
    arguments, picture = trial("0,1", "0,2", "1,2"), tmp_path / "scan.svg"
    picture.write_text("<svg/>")
    assert cli("bounds", *arguments, "--plot", picture)[0] == 2 and picture.read_text() == "<svg/>"
    picture.unlink()
    picture.symlink_to(arguments[0])
    assert "an input" in cli("bounds", *arguments, "--plot", picture)[2]
    picture.unlink()
    assert [cli("bounds", *arguments, "--plot", picture)[0] for _ in range(2)] == [0, 0]


def test_an_outcome_that_never_varies_is_not_declared_constant(cli, trial):
    arguments = trial("0,0", "0,0", "1,0", "1,0")
    code, _, error = cli("bounds", *arguments)
    assert code == 2 and "--order" in error
    assert result(cli, *arguments, "--order", "0,1")["confidence"]["upper"] > 0.5
