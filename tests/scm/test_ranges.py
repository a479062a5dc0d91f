"""Ranges below mediators and ranges of averages, against linear programs and a search over every coupling."""

from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog
from scipy.special import expit

from cwtorch import InputError, Relation, scm
from cwtorch.scm import ranges, upstream

GRAPHS = {  # each node's parents, and its number of levels
    "chain": {"a": ("t", 3), "y": ("ta", 3)},
    "long chain": {"a": ("t", 2), "b": ("a", 3), "y": ("b", 2)},
    "side by side": {"a": ("t", 3), "b": ("t", 2), "y": ("ab", 2)},
    "diamond": {"a": ("t", 2), "b": ("ta", 2), "c": ("ta", 2), "y": ("bc", 2)},
}


def close(found, wanted, atol):
    np.testing.assert_allclose(torch.as_tensor(found).cpu(), wanted, rtol=0, atol=atol)


def random_model(graph, device="cpu", n=1500):
    """Each configuration of a node's parents has a random law of its own."""
    rng = np.random.default_rng(3)
    table, nodes = pd.DataFrame({"t": rng.integers(2, size=n)}), {"t": scm.Root([0, 1])}
    for name, (parents, count) in graph.items():
        laws = rng.dirichlet([3] * count, 9)[table.groupby(list(parents)).ngroup()]
        table[name] = (rng.random((n, 1)) > laws.cumsum(1)).sum(1)
        nodes[name] = (scm.Binary if count == 2 else scm.Ordinal)(list(parents), range(count))
    return scm.CausalModel(nodes, device).fit(table), table


def fitted_laws(model, table, name):
    parents = list(model.nodes[name].parents)
    rows = table.drop_duplicates(parents)
    laws = model.observational(rows, draws=1024)[name].probs.cpu().numpy()
    return dict(zip(map(tuple, rows[parents].to_numpy()), laws, strict=True))


def best_coupling(p, q, payoff, allowed=None):
    eye, ones = np.eye(len(p)), np.ones(len(p))
    sums = np.vstack([np.kron(eye, ones), np.kron(ones, eye)])
    limits = (0, None) if allowed is None else [(0, None if cell else 0) for cell in allowed.ravel()]
    found = linprog(-payoff.ravel(), A_eq=sums, b_eq=np.append(p, q), bounds=limits)
    return found.x.reshape(payoff.shape) if found.success else None


def brute_force(model, graph, laws, row):
    """(C,2) over every choice of an extreme coupling for each mediator and each configuration of its parents."""
    choices = {}
    for name, (parents, count) in graph.items():
        factual, eye = tuple(row[list(parents)]), np.eye(count)
        for new, q in laws[name].items():
            p, seen = laws[name][factual], row[name]
            if new == factual:
                choices[name, new] = [eye[seen]]
            elif parents[0] != "t" or new[0] != row["t"]:
                payoffs = [np.outer(eye[seen], order) for order in permutations(range(count))]
                choices[name, new] = np.unique(
                    [best_coupling(p, q, h)[seen].round(9) / p[seen] for h in payoffs], axis=0
                )
    *mediators, _ = graph
    keys, found = [key for key in choices if key[0] != "y"], []
    for chosen in product(*(choices[key] for key in keys)):
        couplings, ends = dict(zip(keys, chosen, strict=True)), 0
        for path in product(*(range(graph[name][1]) for name in mediators)):
            world = dict(zip(mediators, path, strict=True)) | {"t": 1 - row["t"]}
            new = {name: tuple(world[parent] for parent in parents) for name, (parents, _) in graph.items()}
            chance = np.prod([couplings[name, new[name]][world[name]] for name in mediators])
            ends += chance * np.stack([np.min(choices["y", new["y"]], 0), np.max(choices["y", new["y"]], 0)], -1)
        found.append(ends)
    return np.stack([np.min(found, 0)[:, 0], np.max(found, 0)[:, 1]], -1)


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_bounds_below_mediators_are_the_extremes_over_all_couplings(graph, device, monkeypatch):
    model, table = random_model(graph, device)
    rows, laws = table.drop_duplicates()[:3], {name: fitted_laws(model, table, name) for name in graph}
    wanted = np.stack([brute_force(model, graph, laws, row) for _, row in rows.iterrows()])

    def ask(**options):
        return model.counterfactual(rows, {"t": 1 - rows["t"]}, draws=256, **options)["y"]

    free = ask()
    close(free.bounds, wanted, 0.003)
    assert free.sharp.all()
    assert (free.bounds.diff() - ask(upstream="declared").bounds.diff()).max() > 0.03
    assert (free.outer.diff() - free.bounds.diff()).min() >= 0 and (free.outer - free.bounds).abs().max() < 0.4

    # With no room to try the couplings in turn, or for any table, the range only widens, and is not called sharp.
    for cells in (8, 1) if len(graph["y"][0].replace("t", "")) > 1 else (1,):
        monkeypatch.setattr(upstream, "MAX_CELLS", cells)
        wide = ask()
        assert not wide.sharp.any() and ((wide.bounds - free.bounds).cpu() * torch.tensor([-1, 1])).min() > -1e-9


def test_a_continuous_mediators_noise_need_not_be_kept():
    rng = np.random.default_rng(0)
    t, noise = rng.integers(2, size=400), rng.normal(size=400)
    table = pd.DataFrame({"t": t, "m": np.where(t, -noise, noise)})  # the treatment turns each unit's noise round
    table["y"] = table["m"] + 0.2 * rng.logistic(size=400) > 0
    model = scm.CausalModel({"t": scm.Root([0, 1]), "m": scm.Continuous(["t"]), "y": scm.Binary(["m"])}).fit(table)
    row = pd.DataFrame({"t": [0], "m": [-1.5], "y": [False]})
    free, declared = (model.counterfactual(row, {"t": 1}, upstream=each)["y"] for each in ("free", "declared"))
    assert declared.bounds[0, 1, 1] < 0.05 and free.bounds[0, 1, 1] > 0.95 and not free.sharp.any()


@pytest.mark.parametrize("relation", [Relation.monotone(3), Relation.band(3, 1), Relation.band(5, 1)])
def test_each_draws_range_under_a_relation_holds_the_linear_programs(relation):
    rng, allowed = np.random.default_rng(0), relation.mask.numpy()
    count = len(allowed)
    for seen in range(count):
        joint, eye, one = rng.dirichlet([1] * count**2).reshape(count, count) * allowed, np.eye(count), torch.ones(1, 1)
        p, q = joint.sum(1) / joint.sum(), joint.sum(0) / joint.sum()
        laws = torch.tensor(p).view(-1, 1, 1), torch.tensor(q).view(-1, 1, 1, 1)
        worlds = ranges.Worlds(torch.tensor([seen]), one[None] < 0, one[None], one, one, *laws)
        lower, upper = worlds.of_each_draw(relation).flatten(1).numpy() * p[seen]
        least, most = (
            np.array([best_coupling(p, q, sign * np.outer(eye[seen], eye[j]), allowed)[seen, j] for j in range(count)])
            for sign in (-1, 1)
        )
        assert (lower <= least + 1e-9).all() and (most <= upper + 1e-9).all()
        if count == 3:
            close([*lower, *upper], [*least, *most], 1e-9)


def test_rows_with_equal_parents_share_one_coupling(device):
    model, table = random_model({"y": ("t", 3)}, device)
    laws, counts = fitted_laws(model, table, "y"), np.array([30, 5, 15])
    rows = pd.DataFrame({"t": 0, "y": np.repeat([0, 1, 2], counts)})
    node = model.counterfactual(rows, {"t": 1})["y"]
    average, weights = node.average(), counts / counts.sum() / laws[0,]

    def ends(payoff):
        return [(best_coupling(laws[0,], laws[1,], sign * payoff) * payoff).sum() for sign in (-1, 1)]

    close(average.bounds, [ends(np.outer(weights, level)) for level in np.eye(3)], 0.003)
    close(average.changed.bounds, ends(weights[:, None] * (1 - np.eye(3))), 0.003)
    assert average.sharp and average.changed.sharp and not average.identified
    assert (node.bounds.mean(0).diff() - average.bounds.diff()).min() > 0.05

    both_ways = pd.concat([rows, rows.assign(t=1)])
    assert not model.counterfactual(both_ways, {"t": 1 - both_ways["t"].to_numpy()})["y"].average().sharp


@pytest.fixture(scope="module")
def trial(device):
    rng = np.random.default_rng(1)
    x, t = rng.normal(size=800), rng.integers(2, size=800)
    table = pd.DataFrame({"x": x, "t": t, "y": rng.random(800) < expit(x / 2 + t - 0.5)})
    table["z"] = x + t + rng.normal(size=800)
    nodes = {"x": scm.Root(), "t": scm.Root([0, 1]), "y": scm.Binary(["x", "t"]), "z": scm.Continuous(["x", "t"])}
    return scm.CausalModel(nodes, device).fit(table), table


def test_the_rate_in_a_whole_table_is_identified(trial):
    model, table = trial
    node = model.counterfactual(table, {"t": 1})["y"]
    average, rate = node.average(), model.interventional(table, {"t": 1})["y"].average()
    assert average.identified and node.bounds.mean(0).diff().min() > 0.2
    close(average.bounds, rate.probs[:, None].cpu().expand(2, 2), 0.005)
    assert average.outer[1, 0] < rate.credible[1, 0] + 0.01 < rate.credible[1, 1] - 0.01 < average.outer[1, 1]
    assert average.outer.diff().max() < 0.15 and average.changed.outer[0] > 0
    close(node.average(sample=False).bounds, node.bounds.mean(0).cpu(), 1e-9)
    with pytest.raises(InputError, match="sample"):
        node.average(sample="yes")


@pytest.mark.parametrize("chosen", ["not y", "y == (x > 0)", "y or index % 3 == 0", "index < 15"])
def test_rows_chosen_by_their_outcomes_are_no_sample(trial, chosen):
    model, table = trial
    node = model.counterfactual(table.query(chosen, engine="python"), {"t": 1})["y"]
    assert not node.average().identified
    close(node.average().bounds, node.bounds.mean(0).cpu(), 1e-9)


@pytest.mark.parametrize("favoured", ["y", "not y", "y == (x > 0)"])
def test_a_selection_too_slight_to_detect_still_leaves_a_range(trial, favoured):
    """One coupling for each sign of x, at either extreme, gives a rate inside the range."""
    model, table = trial
    rows = table.query(f"t == 0 and (({favoured}) or index % 3 > 0)", engine="python")[:100]
    node = model.counterfactual(rows, {"t": 1})["y"]
    average, y = node.average(), rows["y"].to_numpy()
    assert not average.identified and not average.sharp
    assert (average.bounds.diff() < node.bounds.mean(0).diff()).all()
    p, q = (model.observational(rows.assign(t=t))["y"].probs[:, 1].numpy(force=True) for t in (0, 1))
    for least in True, False, rows["x"] > 0, rows["x"] < 0:
        both = np.where(least, np.maximum(0, p + q - 1), np.minimum(p, q))
        assert average.bounds[1, 0] <= np.where(y, both / p, (q - both) / (1 - p)).mean() <= average.bounds[1, 1]


def test_only_whole_groups_of_the_fitted_rows_are_known_to_be_a_sample(trial):
    model, table = trial
    arm = table[table["t"] == 0]
    assert model.counterfactual(arm[::-1], {"t": 1})["y"].average().identified
    node = model.counterfactual(arm[arm["x"] > -1], {"t": 1})["y"]
    assert (
        not node.average().identified and 0 < node.average().bounds.diff().max() < node.bounds.mean(0).diff().min() / 4
    )
    assert node.average(sample=True).bounds.diff().max() == 0


@pytest.mark.parametrize(("pull", "identified"), [(0.0, True), (0.01, False), (0.6, False)])
def test_settings_chosen_by_the_outcomes_identify_nothing(trial, pull, identified):
    model, table = trial
    average = model.counterfactual(table, {"x": table["x"] - 0.3 + pull * table["y"]})["y"].average()
    assert average.identified == identified == (average.bounds.diff().max() == 0)


def test_a_relation_narrows_the_outer_interval_where_the_fit_obeys_it(trial):
    model, table = trial
    rows = table.query("t == 0 and not y and -1 < x < 1")[:30]
    free, obeyed, broken = (
        model.counterfactual(rows, {"t": 1}, relations={"y": relation})["y"]
        for relation in (Relation.full(2), Relation.monotone(2), Relation.band(2, 0))
    )
    assert (obeyed.outer.diff() < free.outer.diff() / 1.5).all() and obeyed.average().outer.diff().max() < 0.3
    assert broken.average().bounds.isnan().all() and not broken.sharp.any() and not broken.average().sharp
    close(broken.outer, free.outer.cpu(), 1e-6)


def test_an_average_effect_has_the_interval_of_a_regression(trial):
    model, table = trial
    design = np.stack([table["t"], table["x"], np.ones(800)], 1)
    (effect, *_), (squares,), *_ = np.linalg.lstsq(design, table["z"], rcond=None)
    margin = 1.96 * np.sqrt(squares / 797 * np.linalg.inv(design.T @ design)[0, 0])
    untreated = table[table["t"] == 0]
    average = model.counterfactual(untreated, {"t": 1})["z"].average()
    close(average.credible - untreated["z"].mean(), [effect - margin, effect + margin], 0.2 * margin)
    # Within one draw, treating half of the rows and untreating the others all but cancels.
    assert model.counterfactual(table, {"t": 1 - table["t"]})["z"].average().credible.diff() < margin / 2


def test_every_node_has_an_average_whose_intervals_nest(model, clinic):
    answer = model.counterfactual(clinic[:30], {"dose": clinic["dose"][:30] + 0.5})
    for name in "site", "grade", "kind", "cured":
        for average in answer[name].average(), answer[name].average(sample=False):
            close(average.probs, answer[name].probs.mean(0).cpu(), 1e-12)
            for each, point in (average, average.probs), (average.changed, average.changed.estimate):
                for inner in each.bounds, each.credible:
                    steps = torch.stack([each.outer[..., 0], inner[..., 0], point, inner[..., 1], each.outer[..., 1]])
                    assert steps.diff(dim=0).min() > -1e-12
    assert not answer["cured"].average(sample=False).sharp
    close(answer["dose"].average().credible, [clinic["dose"][:30].mean() + 0.5] * 2, 1e-12)
