"""Default fits keep their doubt, follow the data, and mark what the data cannot show."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

from cwtorch import scm

ROOTS = {"x": scm.Root(), "t": scm.Root([0, 1])}


@pytest.mark.parametrize("node", [scm.Binary, scm.Ordinal, scm.Nominal, scm.Continuous])
def test_a_treatment_with_no_sign_of_an_effect_keeps_the_doubt_of_two_samples(node):
    """Both arms hold the very same rows, which is as much evidence of no effect as there can be."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = np.digitize(x / 2 + rng.normal(size=100), [0] if node is scm.Binary else [-0.5, 0.5])
    table = pd.DataFrame({"x": np.tile(x, 2), "t": np.repeat([0, 1], 100), "y": np.tile(y, 2)})
    model = scm.CausalModel(ROOTS | {"y": node(["x", "t"])}).fit(table)
    answer = model.counterfactual(table[:100], {"t": 1})["y"]
    deviation = np.std(y if node is scm.Continuous else y == 0)
    width = answer.average().credible.diff().flatten()[0]
    assert 0.6 < width / (2 * 1.96 * deviation * np.sqrt(2 / 100)) < 1.3
    if node is not scm.Continuous:
        assert (answer.credible[range(100), y, 1] == 1).all() and answer.average().changed.outer[0] == 0
        assert model.counterfactual(table[:100][y == 0], {"t": 1})["y"].average().credible[0, 1] == 1


@pytest.mark.parametrize(
    "counts",
    [
        [[50, 500, 50], [240, 120, 240]],
        [[40, 120, 280, 120, 40], [40, 270, 30, 80, 180]],
        [[60, 480, 60], [220, 160, 220], [60, 480, 60]],
    ],
)
def test_an_ordinal_fit_follows_each_arm(counts, device):
    counts = np.array(counts)
    t, y = (np.repeat(index.ravel(), counts.ravel()) for index in np.indices(counts.shape))
    table, root = pd.DataFrame({"t": t, "y": y}), scm.Root(range(len(counts)), ordered=True)
    model, rigid = (
        scm.CausalModel({"t": root, "y": scm.Ordinal(["t"], shared_cutpoints=shared)}, device).fit(table)
        for shared in (False, True)
    )
    law, shares = model.observational(table.drop_duplicates("t"))["y"], counts / 600
    assert (law.credible[..., 0].cpu().numpy() < shares).all() and (shares < law.credible[..., 1].cpu().numpy()).all()
    assert model.shares()["observed"].tolist() == pytest.approx(shares.ravel())
    assert model.shares()["fitted"].tolist() == pytest.approx(shares.ravel(), abs=0.015)
    assert model.summary()["gaps_vary_with"].tolist() == ["t"]
    worst = rigid.summary().iloc[0]
    assert " at t " in worst["worst_share"] and abs(worst["observed_share"] - worst["fitted_share"]) > 0.1


def test_the_spread_follows_a_continuous_parent_and_no_other():
    rng = np.random.default_rng(0)
    x, t = rng.uniform(-2, 2, 1500), rng.integers(2, size=1500)
    y = np.digitize(t / 2 + np.exp(x / 3) * rng.normal(size=1500), [-1, 0, 1])
    table = pd.DataFrame({"x": x, "t": t, "y": y})
    model = scm.CausalModel(ROOTS | {"y": scm.Ordinal(["x", "t"])}).fit(table)
    truth = np.diff(ndtr((np.array([-1, 0, 1]) - t[:, None] / 2) / np.exp(x / 3)[:, None]), prepend=0, append=1)
    assert np.abs(model.observational(table)["y"].probs.numpy() - truth).mean() < 0.02
    assert model.summary()["gaps_vary_with"].tolist() == ["x"]


def test_many_terms_on_wild_parents_leave_every_gap_finite():
    table = pd.DataFrame(np.random.default_rng(1).standard_cauchy((130, 6)) ** 3, columns=list("abcdef"))
    nodes = {name: scm.Root() for name in table} | {"y": scm.Ordinal(list(table), levels=range(7), max_rank=1)}
    table["y"] = np.digitize(4 * table.clip(-1, 1).sum(axis=1), [-3, -2, -1, 0, 1, 2])
    probs = scm.CausalModel(nodes).fit(table).observational(table)["y"].probs.numpy()
    assert probs.min() >= 0 and probs.sum(1) == pytest.approx(1)


@pytest.mark.parametrize("design", ["random", "threshold", "band", "dose"])
def test_rows_without_overlap_are_marked_down_the_graph(design, device):
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 300))
    t = {"random": noise > 1, "threshold": x > 0, "band": (abs(x) < 0.7) & (noise > 0), "dose": x + noise / 8}[design]
    table = pd.DataFrame({"x": x, "z": z, "t": t, "m": x + t + rng.normal(size=300), "y": rng.random(300) < 0.5})
    nodes = {name: scm.Root() for name in "xzt"} | {"m": scm.Continuous(["x", "z", "t"]), "y": scm.Binary(["m"])}
    model = scm.CausalModel(nodes, device).fit(table)
    rows = table[:3].assign(x=[-1.5, 0.4, 1.5], z=0.0, t=0.0 if design == "dose" else False)
    answer = model.counterfactual(rows, {"t": 0.4 if design == "dose" else True})
    wanted = {"random": [False] * 3, "threshold": [True, False, False]}.get(design, [True, False, True])
    assert answer["y"].no_overlap.tolist() == answer.no_overlap.tolist() == answer.extrapolated.tolist() == wanted
    assert not model.counterfactual(rows, {"t": rows["t"]}).no_overlap.any()


def test_few_draws_below_a_mediator_reach_as_far_as_many(model, clinic):
    rows = clinic.query("not cured and dose < 1")[:10]

    def most_change(**options):
        return model.counterfactual(rows, {"grade": "high"}, **options)["cured"].credible[:, 1, 1].mean()

    assert sum(most_change(seed=seed) for seed in range(8)) / 8 > most_change(draws=2048)
