import json

import numpy as np
import pandas as pd
import pytest

import cwtorch as cw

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
        (STREP, ["--method", "clopper-pearson"], "confidence", [0.07306288, 0.98966102]),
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
    assert f"95% confidence interval (auto): [{found['confidence']['lower']:.4f}," in text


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
        ([f"{k},{k % 2}" for k in range(21)], [], "--control and --treated"),
        ([f"{k},{k % 2}" for k in range(7)], ["--plot", "plot.png"], "at most 15 pairs"),
        (["placebo,1", "drug,2"] * 50 + ["drug.,1"] * 4, [], "rows 102 ('drug.'), 103"),
        (["0,1", "1,2"] * 50 + ["11,1"], [], "row 102 ('11'): an arm this small"),
        (["0,1", "1,2"], ["--covariates", "Y"], "'y' is the outcome"),
        (["0,1", "1,2"], ["--propensity", "0.5"], "only with --covariates"),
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


def test_the_default_keeps_the_finding_of_a_real_trial(cli, data):
    arguments = data / "tables/indo_rct.csv", "--treatment", "rx", "--outcome", "outcome", "--order", "1_yes,0_no"
    p0, p1 = 255 / 307, 268 / 295
    lower_ends = {"improvement": p1 - p0, "necessity": 1 - p0 / p1, "sufficiency": (p1 - p0) / (1 - p0)}
    for query, lower in lower_ends.items():
        found = result(cli, *arguments, "--control", "0_placebo", "--query", query)
        assert 0 < found["confidence"]["lower"] < found["sharp"]["lower"] == pytest.approx(lower)


def test_necessity_conditions_on_the_treated_outcome(cli, trial):
    arguments = *trial("0,1", "0,1", "0,3", "0,3", "1,2", "1,3"), "--query", "necessity"
    found = result(cli, *arguments, "--given", "2")
    assert found["question"].endswith("outcome under 1 would be 2") and interval(found["sharp"]) == [0, 1]
    assert interval(result(cli, *arguments)["sharp"]) == pytest.approx([0.5, 0.5])
    assert "No treated unit" in result(cli, *arguments, "--given", "1")["notes"][0]


def test_missing_outcomes_get_both_answers(cli, data, tmp_path):
    table = pd.read_csv(data / "tables/opt.csv")
    table["y"] = pd.cut(table["V5.PD.avg"], [0, 2.25, 2.5, 3, np.inf], labels=[3, 2, 1, 0])
    table.to_csv(tmp_path / "opt.csv")
    arguments = tmp_path / "opt.csv", "--treatment", "Group", "--outcome", "y", "--control", "C"
    found = result(cli, *arguments)
    assert interval(found["sharp"]) == pytest.approx([0.317, 0.898], abs=5e-4)
    assert interval(found["worst_case"]["sharp"]) == pytest.approx([0.058, 0.920], abs=5e-4)
    assert found["worst_case"]["confidence"]["lower"] < 0.058 < found["confidence"]["lower"]
    text = cli("bounds", *arguments, "--plot", tmp_path / "opt.svg")[1]
    assert text.index("no assumption") < text.index("[0.05") < text.index("completely at random") < text.index("[0.31")


def test_every_pair_of_arms_shares_one_alpha(cli, trial, tmp_path):
    arguments = trial(*["10,1", "10,2", "10,2", "5,1", "5,2", "Placebo,1"] * 30)
    found = result(cli, *arguments, "--alpha", "0.06", "--plot", tmp_path / "pairs.svg")
    pairs = [(each["control"]["arm"], each["treated"]["arm"]) for each in found["comparisons"]]
    assert pairs == [("Placebo", "5"), ("Placebo", "10"), ("5", "10")] and found["level"] == 0.94
    alone = result(cli, *arguments, "--control", "5", "--treated", "10", "--alpha", "0.02")
    assert found["comparisons"][2] == alone
    assert [each["confidence"]["level"] for each in result(cli, *arguments, "--control", "5")["comparisons"]] == [
        0.975
    ] * 2
    assert "together with probability 95%" in cli("bounds", *arguments)[1]


@pytest.fixture(scope="module")
def units():
    """A trial whose baseline almost decides the outcome. Treatment raises 28% of the units, and lowers none."""
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=800), rng.integers(2, size=800)
    y = np.digitize(x + 0.4 * arm, [-0.5, 0.5])
    return pd.DataFrame({"arm": arm, "y": y, "x": x.round(6), "site": rng.choice(["north", "south"], 800)})


def saved(table, folder, **options):
    table.to_csv(folder / "units.csv", index=False, **options)
    return folder / "units.csv", "--treatment", "arm", "--outcome", "y"


def test_covariates_narrow_the_interval_as_in_python(cli, units, tmp_path):
    arguments = saved(units, tmp_path, sep=";", decimal=",")
    found, plain = result(cli, *arguments, "--covariates", "x, Site", "--propensity", "0.5"), result(cli, *arguments)
    expected = cw.covariate_bounds(units.arm, units.y, units[["x", "site"]], "improvement", propensity=0.5)
    assert interval(found["confidence"]) == pytest.approx([expected.lower.item(), expected.upper.item()])
    assert np.ptp(interval(found["confidence"])) < np.ptp(interval(plain["confidence"])) / 2
    assert found["confidence"]["asymptotic"] and not plain["confidence"]["asymptotic"]


@pytest.mark.parametrize(("query", "truth"), [("improvement", 0.276), ("sufficiency", 0.399), ("necessity", 0.338)])
def test_covariates_with_missing_outcomes_and_conditions(cli, units, tmp_path, query, truth):
    helped = (units.x > 0.1) & (units.x < 0.4) & (units.arm == 1)  # lost because they did well
    found = result(cli, *saved(units.assign(y=units.y.mask(helped)), tmp_path), "--covariates", "x", "--query", query)
    lower, upper = interval(found["worst_case"]["confidence"])
    assert 0 < lower < truth < upper < found["worst_case"]["sharp"]["upper"]


def test_copies_of_a_unit_in_one_cluster_add_no_confidence(cli, units, tmp_path):
    copies = pd.concat([units.assign(id=range(len(units)))] * 9)
    once = result(cli, *saved(units, tmp_path), "--query", "mean-change")["confidence"]
    found = result(cli, *saved(copies, tmp_path), "--query", "mean-change", "--cluster", "id")["confidence"]
    error = np.sqrt((units.groupby("arm").y.var() / units.groupby("arm").y.size()).sum())
    assert np.ptp(interval(found)) == pytest.approx(2 * 1.96 * error, rel=0.1) and found["lower"] > once["lower"] - 0.02


def test_weights_act_as_repeated_rows(cli, units, tmp_path):
    table = units.assign(w=np.where(units.x > 0, 3, 1), y=units.y.mask(units.index % 20 == 0))
    repeated = result(cli, *saved(table.loc[table.index.repeat(table.w)], tmp_path))
    found = result(cli, *saved(table, tmp_path), "--weights", "w")
    for ours, theirs in ((found, repeated), (found["worst_case"], repeated["worst_case"])):
        assert interval(ours["sharp"]) == pytest.approx(interval(theirs["sharp"]))
        assert (
            ours["confidence"]["lower"] < ours["sharp"]["lower"] < ours["sharp"]["upper"] < ours["confidence"]["upper"]
        )


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("", ["--cluster", "x"], "row 4 (''): no cluster"),
        ("-1", ["--weights", "x"], "row 4 ('-1'): no weight"),
        ("3 kg", ["--covariates", "x"], "row 4 ('3 kg'): not a finite number"),
        ("1", ["--weights", "x", "--method", "dual"], "reads counts alone"),
    ],
)
def test_bad_designs(cli, tmp_path, cell, options, message):
    table = pd.DataFrame({"arm": [0, 1, 1], "y": [0, 0, 1], "x": ["1", "2", cell]})
    code, out, err = cli("bounds", *saved(table, tmp_path), *options)
    assert (code, out) == (2, "") and message in err


@pytest.mark.parametrize(
    ("form", "message"), [("${:.0f}", "not a finite number"), ("{:.3f} kg", "too many for categories")]
)
def test_numbers_with_a_unit_do_not_pass_for_categories(cli, units, tmp_path, form, message):
    code, _, err = cli("bounds", *saved(units.assign(x=units.x.map(form.format)), tmp_path), "--covariates", "x")
    assert code == 2 and message in err
