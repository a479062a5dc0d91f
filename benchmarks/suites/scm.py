"""Gaussian-process causal models: fits against scikit-learn, and counterfactuals against sampling."""

import sys
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr, softmax

from benchmarks.harness import Contest
from cwtorch import scm

PARENTS = ["x1", "x2"]
OUTCOMES = {"continuous": scm.Continuous, "binary": scm.Binary, "ordinal": scm.Ordinal}
NOISE = 0.5
SCORES = {
    "waves": lambda a, b: [1.5 * np.sin(1.5 * a), a * b, np.cos(2 * b) + 0.5 * a],
    "ridges": lambda a, b: [2 * np.tanh(a - b), 1 - (a + b) ** 2 / 2, 1.2 * np.sin(a) * b - 0.5],
}


def sample(n, seed, shape="waves"):
    """A table with two parents, a nominal and an ordinal outcome; and the nominal one's true law."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 2))
    scores = np.stack(SCORES[shape](*x.T), 1)
    kind = (scores + rng.gumbel(size=(n, 3))).argmax(1)
    grade = np.digitize((scores[:, 0] + scores[:, 1]) / 2 + rng.normal(size=n), [-0.5, 0.5])
    return pd.DataFrame(x, columns=PARENTS).assign(kind=kind, grade=grade), softmax(scores, 1)


def fit(table, device, node="kind"):
    outcome = scm.Nominal(PARENTS) if node == "kind" else scm.Ordinal(PARENTS)
    return scm.CausalModel({"x1": scm.Root(), "x2": scm.Root(), node: outcome}, device).fit(table)


def log_loss(probs, truth):
    """Expected over the held-out rows' labels, so that their own noise does not blur a comparison."""
    return float(-(truth * np.log(probs)).sum(1).mean())


def note(text):
    print(f"  {text}", file=sys.stderr)


def against_scikit_learn(n, shape, device):
    """Both fit variance × RBF, with a length scale per parent, for each class against the rest.

    The product adds its trend and priors, and records overlap and shares.
    """
    from sklearn.gaussian_process import GaussianProcessClassifier
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel

    table, _ = sample(n, 0, shape)
    held_out, truth = sample(5000, 1, shape)

    def check(ours, theirs):
        mine = log_loss(ours.observational(held_out)["kind"].probs.numpy(force=True), truth)
        peer = log_loss(theirs.predict_proba(held_out[PARENTS].to_numpy()), truth)
        note(f"log loss {mine:.5f}, scikit-learn's {peer:.5f}")
        assert mine < peer + 2e-4

    def peer():
        classifier = GaussianProcessClassifier(ConstantKernel() * RBF([1.0, 1.0]), copy_X_train=False)
        return classifier.fit(table[PARENTS].to_numpy(), table["kind"])

    return Contest(lambda: fit(table, device), {"scikit-learn": peer}, check)


def large_fit(n, device):
    """No peer: one dense covariance of 100,000 rows takes 75 GiB."""
    table, _ = sample(n, 0)
    held_out, truth = sample(5000, 1)
    noted = []

    def fit_and_note():
        model = fit(table, device)
        if not noted:  # on the first call only
            summary, probs = model.summary(), model.observational(held_out)["kind"].probs.numpy(force=True)
            noted.append(f"rank {summary['rank'].max()}; variance left out {summary['left_out'].max():.1e}")
            note(f"{noted[0]}; log loss {log_loss(probs, truth):.5f}, the truth's {log_loss(truth, truth):.5f}")
            assert summary["within_tolerance"].all()
        return model

    return Contest(fit_and_note, {})


def sampler(model, node, rows, do, draws=4000, block=50):
    """The paper's estimator, vectorised in 32 bits and in blocks that stay in cache.

    It is given the posterior moments, whose cost is not timed. It draws the latent pair and the abducted noise
    for each row, and weights draws by the factual class's chance, so that it estimates the same quantity.
    """
    mechanism, columns, device = model.mechanisms[node], model.fitted.columns, model.device
    worlds = [torch.tensor(table[PARENTS].to_numpy(), device=device) for table in (rows, rows.assign(**do))]
    both = torch.stack(worlds, 1)
    x = torch.cat([columns[name].features(both[..., k]) for k, name in enumerate(PARENTS)], -1)
    beliefs = [process.belief(x) for process in mechanism.posteriors]
    widening = getattr(mechanism, "widening", 1)
    mean = torch.stack([belief.mean.float() for belief in beliefs], 1)  # (N,L,2,1)
    loadings = torch.stack([widening * belief.loadings[:, :, 0].float() for belief in beliefs], 1)  # (N,L,2,Z)
    observed = torch.tensor(rows[node].to_numpy(), device=device)
    process = mechanism.posteriors[0]

    def race(f, y, *_):
        p = f.sigmoid_()
        p, q = (p / p.sum(1, keepdim=True)).unbind(2)
        at = torch.arange(len(y), device=device), y
        clocks = torch.rand(p.shape, device=device).log_().neg_()  # exp(−Gumbel), abducted from the top down
        first = clocks[at]
        clocks[at] = 0
        times = clocks.addcmul_(p, first[:, None]).div_(q)
        return times == times.amin(1, keepdim=True), p[at]

    def threshold(f, y, z, inputs):
        moved = process.parameters[:, None] + process.parameter_loadings @ z[0, 0, 2:].double()
        before, after = mechanism.likelihood.cutpoints_at(moved, inputs[:, None]).float().permute(1, 2, 0, 3)
        edges = torch.nn.functional.pad(torch.special.ndtr(before - f[:, :, 0]), (0, 0, 1, 1))
        edges[:, -1], at = 1, torch.arange(len(y), device=device)
        lower, upper = edges[at, y], edges[at, y + 1]
        u = torch.lerp(lower, upper, torch.rand_like(lower))
        level = (u[:, None] > torch.special.ndtr(after - f[:, :, 1])).sum(1, keepdim=True, dtype=torch.uint8)
        return level == torch.arange(3, device=device, dtype=torch.uint8)[:, None], upper - lower

    def run():
        parts = []
        for mu, root, y, inputs in zip(*(each.split(block) for each in (mean, loadings, observed, x)), strict=True):
            z = torch.randn(*root.shape[:2], root.shape[-1], draws, device=device)
            z[1:, :, 2:] = z[0, :, 2:]  # a block's rows share each draw of the cutpoints
            won, weights = (race if node == "kind" else threshold)((root @ z).add_(mu), y, z, inputs)
            parts.append((won * weights[:, None]).sum(-1) / weights.sum(-1, keepdim=True))
        return torch.cat(parts)

    return run


def against_sampling(node, shape, device):
    """The product also reads the table, predicts, and returns bounds, both intervals and errors."""
    model, (rows, _) = fit(sample(500, 0, shape)[0], device, node), sample(1000, 2, shape)
    do = {"x1": np.random.default_rng(3).uniform(-2, 2, len(rows))}
    exact = model.counterfactual(rows, do, draws=8192, seed=100)[node].probs

    def check(_, theirs):
        ours = torch.stack([model.counterfactual(rows, do, seed=seed)[node].probs for seed in range(10)])
        mine, peer = ((probs - exact).square().mean().sqrt().item() for probs in (ours, theirs))
        note(f"root mean square error {mine:.4f} over ten seeds, sampling's {peer:.4f}")
        assert mine <= peer < 0.01

    return Contest(lambda: model.counterfactual(rows, do), {"sampling": sampler(model, node, rows, do)}, check)


def trial(n):
    """Two covariates, a treatment, an ordinal mediator and a binary outcome."""
    rng = np.random.default_rng(0)
    x, z, t = *rng.normal(size=(2, n)), rng.integers(2, size=n)
    m = np.digitize(x / 2 + t / 2 + (1 + t / 2) * rng.normal(size=n), [-0.5, 0.5])
    table = pd.DataFrame({"x": x, "z": z, "t": t, "m": m, "y": np.sin(z) + m / 2 + rng.logistic(size=n) > 0})
    roots = {"x": scm.Root(), "z": scm.Root(), "t": scm.Root([0, 1])}
    return table, roots | {"m": scm.Ordinal(["x", "z", "t"]), "y": scm.Binary(["x", "z", "t", "m"])}


def one_outcome(kind, n, parents, shape, seed):
    """A table of normal parents and an outcome y; and each row's true mean, or its true law."""
    rng = np.random.default_rng([seed, n, parents])
    x = rng.normal(size=(n, parents))
    if shape == "smooth":
        f = np.sin(x[:, 0]) + x[:, 1] / 2 + 0.3 * x.sum(1) / parents**0.5
    else:
        f = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, -2] / 2 + (np.abs(x[:, 2:]) - 0.8).sum(1) / parents**0.5
    if kind == "continuous":
        y, truth = f + NOISE * rng.normal(size=n), f
    elif kind == "binary":
        y, truth = 1.5 * f + rng.logistic(size=n) > 0, softmax(np.outer(f, [0, 1.5]), 1)
    else:
        y = np.digitize(f + rng.normal(size=n), [-0.5, 0.5])
        truth = np.diff(ndtr([-0.5, 0.5] - f[:, None]), prepend=0, append=1)
    return pd.DataFrame(x).add_prefix("x").assign(y=y), truth


def normal_log_loss(mean, std, truth):
    return float(np.mean(np.log(2 * np.pi * std**2) + ((mean - truth) ** 2 + NOISE**2) / std**2) / 2)


def one_outcome_against_scikit_learn(kind, n, parents, shape, device):
    """The peer fits variance × RBF, with a length scale per parent. For an ordinal outcome it is the classifier."""
    from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

    (table, _), (held_out, truth) = one_outcome(kind, n, parents, shape, 0), one_outcome(kind, 2000, parents, shape, 1)
    names, kernel = list(table)[:-1], ConstantKernel() * RBF(np.ones(parents))
    nodes = {name: scm.Root() for name in names} | {"y": OUTCOMES[kind](names)}
    x, new = table[names].to_numpy(), held_out[names].to_numpy()

    def check(ours, theirs):
        node = ours.observational(held_out)["y"]
        if kind == "continuous":
            laws = (node.mean.numpy(force=True), node.std.numpy(force=True)), theirs.predict(new, return_std=True)
            losses = [normal_log_loss(*law, truth) for law in laws]
        else:
            losses = [log_loss(law, truth) for law in (node.probs.numpy(force=True), theirs.predict_proba(new))]
        note("log loss {:.5f}, scikit-learn's {:.5f}".format(*losses))
        # The models differ by the trend. On one table, each of its weights costs 1 / 2n, give or take as much again.
        assert losses[0] < losses[1] + (parents + 1) / n

    def peer():
        if kind == "continuous":
            return GaussianProcessRegressor(kernel + WhiteKernel(), normalize_y=True).fit(x, table["y"])
        return GaussianProcessClassifier(kernel).fit(x, table["y"])

    return Contest(lambda: scm.CausalModel(nodes, device).fit(table), {"scikit-learn": peer}, check)


def mediated(step, n, device):
    """No peer. "average" includes the query."""
    table, nodes = trial(n)
    model = scm.CausalModel(nodes, device).fit(table[:2000])
    steps = {
        "fit": lambda: scm.CausalModel(nodes, device).fit(table),
        "query": lambda: model.counterfactual(table, {"t": 1}),
        "average": lambda: model.counterfactual(table, {"t": 1})["y"].average(),
    }
    return Contest(steps[step], {})


CASES = {
    "gp fit, n = 500": partial(against_scikit_learn, 500, "waves"),
    "gp fit, n = 500, other data": partial(against_scikit_learn, 500, "ridges"),
    "gp fit, n = 2,000": partial(against_scikit_learn, 2000, "waves"),
    **{
        f"gp fit, {kind}, {n:,} rows, {parents} parents, {shape}": partial(
            one_outcome_against_scikit_learn, kind, n, parents, shape
        )
        for kind, n, parents, shape in product(OUTCOMES, (200, 500, 1000, 2000), (2, 4, 8), ("smooth", "rough"))
        if n <= 500 or (kind == "continuous" and shape == "rough")  # with more rows, the hardest kind alone
    },
    "gp fit, n = 10,000": partial(large_fit, 10_000),
    "gp fit, n = 100,000": partial(large_fit, 100_000),
    "counterfactuals, 1,000 rows, nominal": partial(against_sampling, "kind", "waves"),
    "counterfactuals, 1,000 rows, nominal, other data": partial(against_sampling, "kind", "ridges"),
    "counterfactuals, 1,000 rows, ordinal": partial(against_sampling, "grade", "waves"),
    **{
        f"mediated trial, {step}, {n:,} rows": partial(mediated, step, n)
        for step in ("fit", "query", "average")
        for n in (200, 2000, 20_000)
    },
}
