"""Queries against brute-force simulation of the fitted model, and bounds against linear programs."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.stats import norm

from cwtorch import Relation, scm
from cwtorch.scm import propagation
from cwtorch.scm.gp import factor
from experiments.counterfactual_worlds import WORLDS

DISCRETE = ["grade", "kind", "cured"]


def close(found, wanted, atol):
    np.testing.assert_allclose(torch.as_tensor(found).cpu(), torch.as_tensor(wanted).cpu(), rtol=0, atol=atol)


def simulate(model, row, do, abduct, count=40_000):
    """Both worlds of one row, from plain draws of functions and noise. Abduction is by rejection."""
    columns, device = model.fitted.columns, model.device
    facts = {n: torch.tensor(c.read(row, n), device=device).expand(count) for n, c in columns.items()}
    world = facts | {name: torch.full_like(facts[name], value) for name, value in do.items()}
    weights = torch.ones(count, dtype=torch.float64, device=device)
    for name, mechanism in model.mechanisms.items():
        parents = model.nodes[name].parents
        x = torch.cat([columns[p].features(torch.stack([facts[p], world[p]], 1)) for p in parents], -1)
        latents = []
        for process in mechanism.posteriors:
            mean, loadings = process.belief(x)
            z = torch.randn_like(loadings[:, :1])
            latents.append(mean + (loadings * z).sum(-1) * getattr(mechanism, "widening", 1))
        f = torch.cat(latents, -1)
        normal = torch.randn_like(f[:, :1])
        if name == "blood":
            f = columns[name].centre + columns[name].scale * f[..., 0]
            noise = facts[name] - f[:, 0] if abduct else mechanism.noise * normal[:, 0, 0]
            weights *= (-((noise / mechanism.noise) ** 2) / 2).exp() if abduct else 1
            world[name] = f[:, 1] + noise
            continue
        if name == "grade":
            moved = process.parameters[:, None] + process.parameter_loadings @ z[:, 0, 0, -len(process.parameters) :].T
            cuts = mechanism.likelihood.cutpoints_at(moved, x[None])[:, :, 0].permute(2, 1, 0)
            both = (f + normal > cuts).sum(-1)
        elif name == "kind":
            both = (f.sigmoid().log() - torch.rand_like(f[:, :1]).log().neg().log()).argmax(-1)
        else:
            both = (torch.rand_like(normal) < f.sigmoid())[..., 0].long()
        weights *= (both[:, 0] == facts[name]) if abduct else 1
        world[name] = both[:, 1]
    return world, weights / weights.sum()


@pytest.mark.parametrize("kind", ["counterfactual", "interventional"])
def test_every_node_matches_a_simulation(model, kind):
    row = pd.DataFrame([[0.3, "north", 118.0, "None", "a", False]], columns=["dose", "site", "blood", *DISCRETE])
    answer = getattr(model, kind)(row, {"dose": 2.0}, draws=512)
    world, weights = simulate(model, row, {"dose": 2.0}, kind == "counterfactual")
    for name in DISCRETE:
        close(answer[name].probs[0], torch.bincount(world[name], weights), 0.015)
    mean = weights @ world["blood"]
    close(answer["blood"].mean[0], mean, 0.1)
    close(answer["blood"].std[0], (weights @ (world["blood"] - mean) ** 2).sqrt(), 0.1)


@pytest.mark.parametrize("name", WORLDS)
def test_the_studys_exact_answers_match_its_equations(name):
    world, rng = WORLDS[name], np.random.default_rng(0)
    facts = world.rows.iloc[1]
    after, kept = dict(facts) | {key: value[1] for key, value in world.do.items()}, True
    for node, equation in world.equations.items():
        noise = equation.noise(rng, 200_000)
        kept &= equation.outcome(facts, noise) == facts[node]
        after[node] = equation.outcome(after, noise)
        close(world.truth(False)[node][1], np.bincount(after[node]) / len(noise), 0.005)
        close(
            world.truth(True)[node][1],
            np.bincount(after[node][kept], minlength=len(equation.levels)) / kept.sum(),
            0.005,
        )


@pytest.mark.parametrize("method", ["one-vs-rest", "softmax"])
def test_a_chain_approaches_its_true_counterfactuals(method):
    world = WORLDS["chain"]
    nodes = {"x": scm.Root(), "m": scm.Ordinal(["x"]), "y": scm.Nominal(["x", "m"], method=method)}
    answer = scm.CausalModel(nodes).fit(world.sample(3000, 0)).counterfactual(world.rows, world.do)
    for name, truth in world.truth(True).items():
        assert np.abs(answer[name].probs.numpy() - truth).sum(1).mean() / 2 < 0.07


@pytest.mark.parametrize("names", [[], ["dose"], ["site", "blood"], ["dose", "grade"]])
def test_intervening_at_the_facts_returns_them_exactly(model, clinic, names):
    rows = clinic[:12]
    answer = model.counterfactual(rows, {name: rows[name] for name in names})
    assert answer["blood"].mean.tolist() == rows["blood"].tolist()
    for name in DISCRETE:
        node = answer[name]
        facts = [[float(level == fact) for level in node.levels] for fact in rows[name]]
        assert node.probs.tolist() == facts
        assert not node.error.any()
        for end in (*node.bounds.unbind(-1), *node.credible.unbind(-1), *node.outer.unbind(-1)):
            assert end.tolist() == facts


@settings(max_examples=15)
@given(st.sampled_from(["dose", "blood"]), st.floats(-1e3, 1e3) | st.floats(0, 3) | st.just(1e300), st.integers(0, 9))
def test_estimates_lie_inside_their_bounds(model, clinic, name, value, seed):
    answer = model.counterfactual(clinic[seed : seed + 4], {name: value}, seed=seed, draws=16)
    for node in map(answer.get, DISCRETE):
        close(node.probs.sum(1), 1.0, 1e-12)
        assert (node.bounds[..., 0] <= node.probs).all() and (node.probs <= node.bounds[..., 1]).all()
        assert (node.outer[..., 0] <= node.bounds[..., 0]).all() and (node.bounds[..., 1] <= node.outer[..., 1]).all()


def extremes(p, q, i, allowed):
    """(C,2) the range of P(Y' = j | Y = i), by an independent linear program; None if there is none."""
    eye, limits = np.eye(3), [(0, None if cell else 0) for cell in allowed.ravel()]
    sums = np.vstack([np.kron(eye, np.ones(3)), np.kron(np.ones(3), eye)])
    costs = [sign * np.outer(eye[i], eye[j]).ravel() for j in range(3) for sign in (1, -1)]
    found = [linprog(cost, A_eq=sums, b_eq=np.append(p, q), bounds=limits) for cost in costs]
    return np.abs([each.fun for each in found]).reshape(3, 2) / p[i] if found[0].success else None


@pytest.mark.parametrize("relation", [None, Relation.band(3, 1), Relation.monotone(3)])
def test_bounds_are_the_linear_programs_of_the_fitted_laws(model, clinic, relation):
    rows, blood = clinic[:6].assign(blood=[110.0, 120, 130, 140, 150, 105]), [125.0, 135, 140, 130, 135, 160]
    relations = {"grade": relation} if relation else None
    found = model.counterfactual(rows, {"blood": blood}, relations=relations, draws=2048)["grade"]
    p, q = (model.interventional(rows, {"blood": x}, draws=2048)["grade"].probs.cpu() for x in (rows.blood, blood))
    for n, fact in enumerate(rows["grade"]):
        wanted = extremes(p[n].numpy(), q[n].numpy(), found.levels.index(fact), (relation or Relation.full(3)).mask)
        if wanted is None:
            assert not found.feasible[n] and found.deficiency[n] > 0.01 and found.bounds[n].isnan().all()
        else:
            close(found.bounds[n], wanted, 0.004)
    assert not relation or 0 < found.feasible.sum() < 6


def test_declared_downstream_bounds_mix_those_of_the_mediators_levels(model, clinic):
    """`cured` sees `blood` only through the levels of `grade`, once `kind` is held."""
    rows = clinic[:10]
    held = {"kind": rows["kind"]}
    answer = model.counterfactual(rows, held | {"blood": 135}, draws=1024, upstream="declared")
    each = [model.counterfactual(rows, held | {"grade": x}, draws=1024)["cured"] for x in answer["grade"].levels]
    mixed = torch.einsum("nk,knce->nce", answer["grade"].probs, torch.stack([node.bounds for node in each]))
    close(answer["cured"].bounds, mixed, 0.005)


def test_violation_is_the_declared_couplings_mass_outside_the_relation(model, clinic):
    rows = pd.concat([clinic[:1]] * 3).assign(blood=115.0, grade=["None", "mid", "high"])
    found = model.counterfactual(rows, {"blood": 145}, relations={"grade": Relation.band(3, 1)}, draws=1024)["grade"]
    p = model.observational(rows, draws=1024)["grade"].probs[0]
    close(found.violation, p[0] * found.probs[0, 2] + p[2] * found.probs[2, 0], 1e-3)
    assert (found.violation > 0.05).all() and (found.deficiency <= found.violation + 1e-9).all()


def test_the_reported_error_is_the_spread_over_seeds(model, clinic):
    runs = [model.counterfactual(clinic[:15], {"blood": 140}, seed=seed) for seed in range(20)]
    for name in DISCRETE:
        spread = torch.stack([run[name].probs for run in runs]).var(0).mean()
        reported = torch.stack([run[name].error for run in runs]).square().mean()
        assert 0.6 < (reported / spread).sqrt() < 1.6


def test_credible_intervals_are_the_posterior_quantiles(model, clinic):
    node = model.observational(clinic[:20], draws=4096, level=0.9)["blood"]
    deviation = (node.std.square() - model.mechanisms["blood"].noise ** 2).sqrt()
    close((node.credible - node.mean[:, None]) / deviation[:, None], [norm.ppf([0.05, 0.95]).tolist()] * 20, 0.09)


def test_a_rows_answer_depends_on_its_seed_and_nothing_else(model, clinic, monkeypatch):
    state, rows = torch.get_rng_state(), clinic[:6]
    first = model.counterfactual(rows, {"dose": 1.0}, seed=3)["cured"].probs
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, model.counterfactual(rows, {"dose": 1.0}, seed=3)["cured"].probs)
    assert not torch.equal(first, model.counterfactual(rows, {"dose": 1.0}, seed=4)["cured"].probs)
    monkeypatch.setattr(factor, "_BLOCK", 5000)
    close(model.counterfactual(rows[::-1], {"dose": 1.0}, seed=3)["cured"].probs.flip(0), first, 1e-5)


def test_mediators_past_the_path_limit_are_sampled_without_bias(model, clinic, monkeypatch):
    exact = model.counterfactual(clinic[:4], {"blood": 140}, draws=256, upstream="declared")["cured"]
    monkeypatch.setattr(propagation, "MAX_PATHS", 3)
    sampled = model.counterfactual(clinic[:4], {"blood": 140}, draws=256, upstream="declared")["cured"]
    close(sampled.probs, exact.probs, 0.015)
    assert exact.sharp.all() and not sampled.sharp.any()
    assert (sampled.bounds[..., 0] <= sampled.probs).all() and (sampled.probs <= sampled.bounds[..., 1]).all()


def test_an_intervention_cuts_a_node_off_from_its_parents(model, clinic):
    answer = model.counterfactual(clinic[:5], {"grade": "high"})
    assert answer.affected == ["kind", "cured"]
    assert answer["grade"].probs[:, 2].tolist() == [1] * 5
    assert answer["blood"].mean.tolist() == clinic["blood"][:5].tolist()
    fresh = model.interventional(clinic[["dose", "site", "blood"]][:5], {"grade": "high"}, draws=1024)["kind"]
    close(fresh.probs, model.observational(clinic[:5].assign(grade="high"), draws=1024)["kind"].probs, 1e-3)


def test_extrapolation_is_marked_down_the_graph(model, clinic):
    answer = model.counterfactual(clinic[:3], {"dose": [1.5, 3.05, 9.0]})
    assert answer.extrapolated.tolist() == answer["cured"].extrapolated.tolist() == [False, False, True]
    assert not answer["site"].extrapolated.any()


def test_frames_and_plots_keep_the_users_labels(model, clinic, tmp_path):
    answer = model.counterfactual(clinic[:3], {"dose": 1.0}, relations={"grade": Relation.band(3, 1)})
    frame = answer.to_frame().set_index(["row", "node", "level"])
    line, grade = frame.loc[101, "grade", "mid"], answer["grade"]
    assert len(frame) == 3 * (1 + 3 + 3 + 2)
    assert line["factual"] == clinic["grade"][101]
    assert line[["estimate", "bound_low", "bound_high"]].tolist() == [grade.probs[1, 1], *grade.bounds[1, 1]]
    figure = answer.plot(row=101)
    figure.savefig(tmp_path / "answer.png", dpi=20)
    assert [text.get_text() for text in figure.axes[1].get_xticklabels()] == grade.levels
    assert figure.axes[1].lines[0].get_ydata().tolist() == grade.probs[1].tolist()
