"""Awkward tables give sensible answers, and unusable ones an error that names the cause."""

import subprocess
import sys

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch

from cwtorch import InputError, Relation, scm
from tests.no_float64 import MPS, NoFloat64

LEVELS = ["low", "mid", "high"]
NODES = {
    "logistic": scm.Binary(["x"], ["low", "high"]),
    "probit": scm.Binary(["x"], ["low", "high"], link="probit"),
    "one-vs-rest": scm.Nominal(["x"], LEVELS),
    "softmax": scm.Nominal(["x"], LEVELS, method="softmax"),
    "learned": scm.Ordinal(["x"], LEVELS),
    "given": scm.Ordinal(["x"], LEVELS, cutpoints=[-0.5, 0.5]),
}


def fit(node, x, y, **options):
    table = pd.DataFrame({"x": x, "y": y})
    return scm.CausalModel({"x": scm.Root(), "y": node}).fit(table, **options), table


def noisy(n=80):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, n)
    return x, np.where(x + rng.normal(size=n) > 0, "high", "low")


@pytest.mark.parametrize("node", NODES.values(), ids=NODES)
@pytest.mark.parametrize("x", [[0.0], [1.0, 1.0], [0.0, 1.0, 2.0]])
def test_tiny_samples_give_finite_and_unsure_answers(node, x):
    model, table = fit(node, x, ["low", "high", "high"][: len(x)])
    assert model.counterfactual(table, {"x": 0.5}).to_frame().notna().all(axis=None)
    assert model.observational(table)["y"].credible.diff(dim=-1)[:, 0].min() > 0.1


@pytest.mark.parametrize("node", NODES.values(), ids=NODES)
def test_separable_classes_are_predicted_with_confidence(node):
    x = np.linspace(-2, 2, 60)
    model, _ = fit(node, x, np.where(x > 0, "high", "low"))
    rows = pd.DataFrame({"x": [-1.5, 1.5], "y": ["high", "low"]})  # each against all the evidence
    seen = model.observational(rows)["y"].probs[:, [0, -1]]
    assert (seen.diagonal() / seen.sum(1)).min() > 0.97
    assert seen.sum(1).min() > 1 - 2 / 60  # 60 rows cannot rule out a level that they lack
    answer = model.counterfactual(rows, {"x": [-1.0, -1.5]})["y"]
    assert (answer.bounds[..., 0] <= answer.probs).all() and (answer.probs <= answer.bounds[..., 1]).all()
    assert answer.probs[1, 0] > 0.99


@pytest.mark.parametrize(
    "node", [*list(NODES.values())[2:5], scm.Ordinal(["x"], ["mid", "low", "high"]), scm.Nominal(["x"], [*LEVELS, "?"])]
)
def test_a_level_never_seen_is_rare_but_can_be_a_fact(node):
    model, table = fit(node, *noisy())
    law = model.observational(table)["y"]
    assert 0 < law.probs[:, law.levels.index("mid")].mean() < 0.04
    assert model.counterfactual(table.assign(y="mid"), {"x": 1.0}).to_frame().notna().all(axis=None)


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e200, 0), (1, 1e9)])
def test_units_do_not_matter(scale, shift):
    x, y = noisy()
    plain, moved = (fit(scm.Binary(["x"]), values, y) for values in (x, x * scale + shift))
    wanted = plain[0].counterfactual(plain[1], {"x": 1.0})["y"].probs
    found = moved[0].counterfactual(moved[1], {"x": scale + shift})["y"].probs
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)


def test_one_wild_value_does_not_flatten_the_rest():
    x, y = noisy(200)
    model, table = fit(scm.Binary(["x"], ["low", "high"]), np.append(x, 99_999), np.append(y, "low"))
    probs = model.observational(table[:2].assign(x=[-1.5, 1.5]))["y"].probs[:, 1]
    assert probs[0] < 0.2 and probs[1] > 0.8


@pytest.mark.parametrize("slope", [0.0, 3.0, 1e200])
def test_duplicate_rows_without_noise(slope):
    x = np.linspace(0, 1, 15).repeat(4)
    model, table = fit(scm.Continuous(["x"]), x, 7 + slope * x)
    answer = model.counterfactual(table, {"x": 0.5})
    np.testing.assert_allclose(answer["y"].mean, 7 + slope / 2, rtol=2e-3)
    assert answer["y"].std.isfinite().all() and answer["y"].error.isfinite().all()


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (pd.Categorical(["b", "a", "c", "a"], ["c", "b", "a", "z"], ordered=True), ["c", "b", "a", "z"]),
        (["10", "9", "2", "9"], ["2", "9", "10"]),
        (pd.array([3, 1, 2, 1], dtype="Int64"), [1, 2, 3]),
    ],
)
def test_numbers_and_ordered_categories_bring_their_own_order(column, levels):
    model, table = fit(scm.Ordinal(["x"]), [True, False, True, False], column)
    assert model.counterfactual(table, {"x": "TRUE"})["y"].levels == levels


def test_spellings_of_the_same_content_are_read_alike():
    model, table = fit(scm.Binary(["x"]), ["3\u00a0325", "1\u00a0000", "2\u00a0500"], ["\u00e9", "e\u0301", "a"])
    answer = model.counterfactual(table, {})
    assert answer["x"].mean.tolist() == [3325, 1000, 2500]
    assert answer["y"].probs.argmax(1).tolist() == [1, 1, 0]


def test_declared_labels_are_never_missing_and_never_merged():
    model, table = fit(scm.Nominal(["x"], ["NA", "Aa", "aa"]), [1, 2, 3], ["NA", "aa", "Aa"])
    assert model.counterfactual(table, {})["y"].probs.argmax(1).tolist() == [0, 2, 1]


def test_dropping_incomplete_rows_is_the_same_as_not_passing_them():
    x, y = noisy(30)
    model, table = fit(scm.Binary(["x"]), np.append(np.nan, x), np.append("low", y), missing="drop")
    assert model.summary().equals(fit(scm.Binary(["x"]), x, y)[0].summary())
    answer = model.counterfactual(table, {"x": table["x"]}, missing="drop")
    assert answer.index.tolist() == list(range(1, 31))
    assert answer["x"].mean.tolist() == x.tolist()


def test_fitting_works_where_gradients_are_off():
    with torch.inference_mode():
        model, _ = fit(scm.Ordinal(["x"], LEVELS), *noisy(30))
    assert model.summary().equals(fit(scm.Ordinal(["x"], LEVELS), *noisy(30))[0].summary())


def test_a_device_without_float64_gives_way_to_the_cpu():
    table = pd.DataFrame(dict(zip("xy", noisy(30), strict=True)))
    with NoFloat64():
        model = scm.CausalModel({"x": scm.Root(), "y": scm.Binary(["x"])}, "mps")
        do = {"x": torch.ones(30).to(MPS)}
        assert model.fit(table).counterfactual(table, do)["y"].probs.device.type == model.device.type == "cpu"


def test_penguins(data):
    table, parents = pd.read_csv(data / "tables/penguins.csv"), ["bill_length_mm", "body_mass_g", "island"]
    model = scm.CausalModel({name: scm.Root() for name in parents} | {"species": scm.Nominal(parents)})
    with pytest.raises(InputError, match=r"'bill_length_mm', rows 3 .*271"):
        model.fit(table)
    table = table.sample(frac=1, random_state=0)
    held_out = table[::2].dropna()
    law = model.fit(table[1::2], missing="drop").observational(held_out)["species"]
    truth = torch.tensor([law.levels.index(name) for name in held_out["species"]])
    assert torch.nn.functional.nll_loss(law.probs.log(), truth) < 0.15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scm.CausalModel({"a": scm.Binary(["b"]), "b": scm.Binary(["a"])}), "cycle 'a' -> 'b' -> 'a'"),
        (lambda: scm.CausalModel({"a": scm.Binary(["b"])}), "'b' is a parent of 'a'"),
        (lambda: scm.CausalModel({"a": scm.Root}), "node 'a'"),
        (lambda: scm.CausalModel({"a": scm.Root()}).summary(), "not fitted"),
        (lambda: scm.CausalModel({"a": scm.Root()}, "gpu"), "device"),
        (lambda: scm.CausalModel({"a": scm.Root()}).fit(pd.DataFrame({"b": [1]})), "no column 'a'"),
        (lambda: scm.Binary("x"), "parents is 'x'"),
        (lambda: scm.Binary(["x"], kernel="gauss"), "'rbf'"),
        (lambda: scm.Ordinal(["x"], {"a", "b"}), "lowest first"),
        (lambda: scm.Ordinal(["x"], ["a", "a"]), "each level once"),
        (lambda: scm.Ordinal(["x"], shared_cutpoints="no"), "True or False"),
        (lambda: scm.Ordinal(["x"], cutpoints=[1, 0]), "increasing"),
        (lambda: fit(scm.Ordinal(["x"], cutpoints=[0, 1]), [1, 2], [1, 2]), "'y'.*2 cutpoints.*2 levels"),
        (lambda: fit(scm.Ordinal(["x"]), [1, 2], ["a", "b"]), "'y'.*no order"),
        (lambda: fit(scm.Ordinal(["x"]), [1, 2], pd.Categorical(["a", "b"])), "'y'.*no order"),
        (lambda: fit(scm.Ordinal(["x"], LEVELS), [1, 2], ["low", "hihg"]), r"'y', row 1 \('hihg'\)"),
        (lambda: fit(scm.Nominal(["x"]), [1, 2], ["a", None]), "'y', row 1.*missing"),
        (lambda: fit(scm.Nominal(["x"]), [1, 2], ["male", "Male"]), "only in spelling"),
        (lambda: fit(scm.Nominal(["x"]), [1, 2], ["male", "male."]), "only in spelling"),
        (lambda: scm.Ordinal(["x"], {"high": 1, "low": 0}), "lowest first"),
        (lambda: fit(scm.Nominal(["x"]), range(101), range(101)), "limit is 100"),
        (lambda: fit(scm.Binary(["x"]), [1, 2, 3], [1, 2, 3]), "binary column 'y'"),
        (lambda: fit(scm.Binary(["x"]), [1, 2], [1, 1]), "only the level 1"),
        (lambda: fit(scm.Binary(["x"]), ["1.5", "?"], [0, 1]), r"'x'.*row 1 \('\?'\)"),
        (lambda: fit(scm.Binary(["x"]), [1, np.inf], [0, 1]), "'x', row 1.*not finite"),
        (lambda: fit(scm.Binary(["x"]), [], []), "no complete row"),
        (lambda: fit(scm.Binary(["x"], kernel=gpytorch.kernels.RBFKernel(3)), [1, 2], [0, 1]), "on 1 columns"),
    ],
)
def test_bad_models_and_tables(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do": {"age": 1}}, "'age', which is no node"),
        ({"do": {"grade": "top"}}, "'grade' to 'top'.*'mid'"),
        ({"do": {"dose": float("nan")}}, "finite number"),
        ({"do": {"dose": [1, 2, 3]}}, "Pass one value, or 2"),
        ({"do": {"dose": [1, None]}}, "row 101.*missing"),
        ({"do": {"dose": pd.Series([1, 2])}}, "another index"),
        ({"do": {}, "relations": {"blood": Relation.full(3)}}, "Name a discrete node"),
        ({"do": {}, "relations": {"grade": Relation.full(4)}}, "on 3 states"),
        ({"do": {}, "draws": 10**9}, "draws"),
        ({"do": {}, "upstream": True}, "'free', 'declared'"),
        ({"do": {}, "level": 95}, "level"),
    ],
)
def test_bad_queries(model, clinic, options, message):
    with pytest.raises(InputError, match=message):
        model.counterfactual(clinic[:2], **options)


def test_a_query_loads_no_solver():
    code = """
import sys, pandas, cwtorch as cw
table = pandas.DataFrame({"x": [0, 1], "y": [0, 1]})
cw.scm.CausalModel({"x": cw.scm.Root(), "y": cw.scm.Binary(["x"])}).fit(table).counterfactual(table, {"x": 1})
print(*sys.modules)"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"cvxpy", "ot", "matplotlib"} & set(loaded.split())
