"""The low-rank Laplace machinery against dense formulas, scikit-learn and finite differences."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern, WhiteKernel

from cwtorch import scm
from cwtorch.scm.gp import factor, kernels, likelihoods
from cwtorch.scm.gp.functions import WholeFunctions
from cwtorch.scm.gp.laplace import find_mode
from cwtorch.scm.gp.named_search import NamedSearch
from cwtorch.scm.gp.posterior import Posterior

LIKELIHOODS = {
    "logistic": likelihoods.Logistic(),
    "softmax": likelihoods.Softmax(3),
    "probit": likelihoods.Probit([-0.5, 0.5]),
    "learned": likelihoods.LearnedProbit(3, anchor=1),
    "gaussian": likelihoods.Gaussian(),
}


def problem(name, n=40):
    x = torch.randn(n, 2, dtype=torch.float64)
    y = torch.bucketize(x[:, 0] * x[:, 1] + x[:, 0] + torch.randn(n), torch.tensor([-0.5, 0.5]))
    y = {"logistic": y.clamp_max(1), "gaussian": y.double()}.get(name, y)
    return x, y, kernels.named("rbf", 2, n), LIKELIHOODS[name]


def prior(x):
    """The named RBF kernel at its starting values."""
    return 2 * (-torch.cdist(x, x).square() / 2).exp() + x @ x.T + 10


def scaled_rbf():
    base = gpytorch.kernels.RBFKernel(ard_num_dims=2).initialize(lengthscale=1.4)
    return gpytorch.kernels.ScaleKernel(base).initialize(outputscale=2.0)


def laplace(x, y, kernel, likelihood, parameters):
    return find_mode(factor.factorise(kernel, x, 1e-11, 512, None), likelihood, y, parameters, accuracy=1e-14)


def fitted(node, table):
    return scm.CausalModel({"a": scm.Root(), "b": scm.Root(), "y": node}).fit(table)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-2, 2, (2, 150))
    scores = np.stack([1.5 * np.sin(1.5 * a), a * b, np.cos(2 * b) + a / 2], 1)
    return pd.DataFrame({"a": a, "b": b, "y": (scores + rng.gumbel(size=(150, 3))).argmax(1)})


@pytest.mark.parametrize("hinted", [False, True])
@pytest.mark.parametrize(("tolerance", "max_rank"), [(1e-2, 512), (1e-8, 512), (1e-8, 20)])
def test_the_factor_reports_its_true_error(tolerance, max_rank, hinted, monkeypatch, device):
    monkeypatch.setattr(factor, "_BLOCK", 5000)
    x = torch.randn(300, 2, dtype=torch.float64, device=device).repeat(2, 1)
    hint = torch.randperm(600).to(device) if hinted else None
    found = factor.factorise(kernels.named("rbf", 2, 600).to(device), x, tolerance, max_rank, hint)
    error = prior(x) - found.features.T @ found.features
    assert error.abs().max().item() == pytest.approx(found.left_out.max().item(), abs=1e-11)
    assert len(found.pivots) == 20 if max_rank == 20 else found.left_out.max() <= tolerance
    assert len(found.pivots) < 200


@pytest.mark.parametrize(("rank", "correlation"), [(8, "rbf"), (512, "matern52"), (8, "matern12"), (None, "matern32")])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_evidence_gradient_matches_finite_differences(name, rank, correlation, monkeypatch):
    """A rank of None stands for the dense form, which takes one latent function."""
    x, y, _, likelihood = problem(name)
    kernel, rank = kernels.named(correlation, 2, len(x)), rank or (512 if name == "softmax" else None)
    monkeypatch.setattr(factor, "_BLOCK", 25 * min(rank or 40, 40))
    search = NamedSearch(kernel, likelihood, 1e-11, 512, torch.arange(2))
    pivots = factor.factorise(kernel, x, 1e-11, rank or 512, None).pivots

    def fit(point):
        parameters = search._assign(point)
        form = factor.factorise(kernel, x, 1e-11, rank, pivots) if rank else kernels.covariance(kernel, x, x)
        return find_mode(form, likelihood, y, parameters, accuracy=1e-14)

    point = torch.cat([x.new_tensor([0.7, 0.0, 0.3]), likelihood.start(y)])
    slope, _ = search._slopes(fit(point), x)
    differences = [
        (fit(point + step).evidence - fit(point - step).evidence) / 2e-3 for step in 1e-3 * torch.eye(len(point))
    ]
    assert slope == pytest.approx(differences, rel=2e-3, abs=2e-4)


@pytest.mark.parametrize("name", ["logistic", "learned", "gaussian"])
def test_the_dense_and_low_rank_forms_agree(name):
    x, y, kernel, likelihood = problem(name)
    search, parameters = NamedSearch(kernel, likelihood, 1e-11, 512, torch.arange(2)), likelihood.start(y)
    dense, low_rank = find_mode(prior(x), likelihood, y, parameters), laplace(x, y, kernel, likelihood, parameters)
    assert dense.evidence == pytest.approx(low_rank.evidence, abs=1e-5)
    for first, second in zip(search._slopes(dense, x), search._slopes(low_rank, x), strict=True):
        np.testing.assert_allclose(first, second, atol=1e-3)
    vectors = torch.randn(3, len(x), dtype=torch.float64)
    for fit in dense, low_rank:
        posterior = torch.linalg.solve(torch.eye(len(x)) + prior(x) * fit.terms.curvature[0], prior(x))
        projected = sum(fit.covariance.project(vectors[:, rows], rows) for rows in (slice(15), slice(15, None)))
        torch.testing.assert_close(fit.covariance.among(projected), vectors @ posterior @ vectors.T, rtol=0, atol=1e-6)


def test_a_short_wave_is_found_among_many_parents():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 8)), columns=list("abcdefgh"))
    nodes = {name: scm.Root() for name in table} | {"y": scm.Continuous(list(table))}
    table["y"] = np.sin(4 * table["c"]) + table["a"] + 0.3 * rng.normal(size=200)
    assert scm.CausalModel(nodes).fit(table).mechanisms["y"].noise == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("name", ["softmax", "learned"])
def test_beliefs_match_dense_laplace_by_autograd(name):
    """The oracle holds C independent scores, or latents and cutpoints, at training and test inputs at once."""
    x, y, kernel, likelihood = problem(name, n=30)
    test, softmax = torch.randn(5, 2, dtype=torch.float64) * 1.5, name == "softmax"
    both = torch.cat([x, test])
    root = torch.linalg.cholesky(prior(both) + 1e-11 * torch.eye(35))

    def latents(z):
        return z.view(3, 35) @ root.T if softmax else (z[2:] @ root.T)[None]

    def loss(z):
        f = latents(z)[:, :30]
        if softmax:
            return torch.nn.functional.cross_entropy(f.T, y, reduction="sum") + z.square().sum() / 2
        cuts = torch.stack([z.new_tensor(-50), z[1] - z[0].exp(), z[1], z.new_tensor(50)])
        mass = torch.special.ndtr(cuts[y + 1] - f) - torch.special.ndtr(cuts[y] - f)
        return -mass.log().sum() + (z[0] ** 2 / 4 + z[1] ** 2 / 100 + z[2:].square().sum()) / 2

    def wanted(z):  # what the outcome's law depends on
        return (latents(z)[:, 30:] - (latents(z)[:, 30:].mean(0) if softmax else z[1])).flatten()

    z = torch.zeros(105 if softmax else 37, dtype=torch.float64)
    for _ in range(8):
        hessian = torch.autograd.functional.hessian(loss, z, vectorize=True)
        z = z - torch.linalg.solve(hessian, torch.autograd.functional.jacobian(loss, z))
    slopes = torch.autograd.functional.jacobian(wanted, z)

    fit = laplace(x, y, kernel, likelihood, z[:0] if softmax else z[:2])
    posterior = Posterior.of(fit, kernel, x)
    mean, loadings = (part[0].transpose(0, 1) for part in posterior.belief(test[None]))
    if softmax:
        mean, loadings = (torch.tensordot(likelihoods.contrasts(part), part, 1) for part in (mean, loadings))
        assert fit.evidence == pytest.approx((-loss(z) - hessian.logdet() / 2).item(), abs=1e-6)
    else:
        mean = mean - z[1]
        loadings[..., -2:] -= posterior.parameter_loadings[1]
    loadings = loadings.flatten(0, 1)
    torch.testing.assert_close(mean.flatten(), wanted(z), rtol=0, atol=1e-4)
    torch.testing.assert_close(loadings @ loadings.T, slopes @ hessian.inverse() @ slopes.T, rtol=0, atol=1e-4)


def test_past_the_joint_limit_each_input_keeps_its_law_with_the_factual_one():
    x, y, kernel, likelihood = problem("logistic")
    posterior = Posterior.of(laplace(x, y, kernel, likelihood, x[0, :0]), kernel, x)
    test = 2 * torch.randn(20, 2, dtype=torch.float64)
    many = posterior.belief(test[None]).loadings[0, :, 0]
    pairs = posterior.belief(torch.stack([test[:1].expand(20, 2), test], 1)).loadings[:, :, 0]
    torch.testing.assert_close(many @ many[0], (pairs[:, 0] * pairs[:, 1]).sum(-1))
    torch.testing.assert_close(many.square().sum(-1), pairs[:, 1].square().sum(-1))


def test_one_vs_rest_matches_scikit_learn(table):
    peer = GaussianProcessClassifier(ConstantKernel() * RBF([1.0, 1.0])).fit(table[["a", "b"]], table["y"])
    model = fitted(scm.Nominal(["a", "b"], kernel=scaled_rbf()), table)
    wanted = [each.log_marginal_likelihood_value_ for each in peer.base_estimator_.estimators_]
    assert model.summary()["evidence"].tolist() == pytest.approx(wanted, abs=1e-3)
    probs = model.observational(table, draws=512)["y"].probs.numpy()
    assert np.abs(probs - peer.predict_proba(table[["a", "b"]])).mean() < 0.005


def test_regression_matches_scikit_learn_in_the_users_units(table):
    table = table.assign(y=50 + 10 * (np.sin(2 * table["a"]) + table["b"] ** 2 + table["y"] / 4))
    model, x = fitted(scm.Continuous(["a", "b"], kernel=scaled_rbf()), table), table[["a", "b"]].to_numpy()
    centre = table["y"].median()
    peer = GaussianProcessRegressor(ConstantKernel(500) * RBF([1.0, 1.0]) + WhiteKernel(5))
    peer.fit(x, table["y"] - centre)
    found = model.summary().iloc[0]
    assert found["evidence"] == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-3)
    mean, std = peer.predict(x, return_std=True)
    answer = model.observational(table, draws=1024)["y"]
    np.testing.assert_allclose(answer.mean, mean + centre, atol=0.02)
    np.testing.assert_allclose(answer.std, std, rtol=0.01)

    # A new row's own outcome informs f before its noise is carried over.
    row = pd.DataFrame({"a": [2.3], "b": [2.3], "y": [110.0]})
    seen = GaussianProcessRegressor(peer.kernel_, optimizer=None)
    seen.fit(np.vstack([x, [2.3, 2.3]]), np.append(table["y"], 110) - centre)
    before, after = seen.predict([[2.3, 2.3], [0.0, 2.3]])
    found = model.counterfactual(row, {"a": 0.0}, draws=1024)["y"].mean.item()
    assert found == pytest.approx(110 + after - before, abs=0.1)


def test_a_named_kernel_maximises_the_evidence_times_its_priors(table):
    y = table["y"] == 1
    model = fitted(scm.Binary(["a", "b"], kernel="matern32"), table.assign(y=y))
    found, columns = model.summary().iloc[0], model.fitted.columns
    x = np.stack([(table[name] - columns[name].centre) / columns[name].scale for name in "ab"], 1)
    logs = np.log([found["variance"], *(found[f"length {name}"] / columns[name].scale for name in "ab")])
    kernel = ConstantKernel() * Matern([1.0, 1.0], nu=1.5) + DotProduct(10**0.5, "fixed")
    peer = GaussianProcessClassifier(kernel, optimizer=None).fit(x, y)
    assert found["evidence"] == pytest.approx(peer.log_marginal_likelihood(logs), abs=1e-3)

    def loss(logs):
        return np.square((logs - [0, 1, 1]) / [1.5, 0.75, 0.75]).sum() / 2 - peer.log_marginal_likelihood(logs)

    assert loss(logs) < minimize(loss, logs, tol=0.01).fun + 0.15


def test_a_kernels_priors_constraints_and_frozen_parameters_hold(table):
    base = gpytorch.kernels.RBFKernel(lengthscale_prior=gpytorch.priors.NormalPrior(3.0, 0.01))
    kernel = gpytorch.kernels.ScaleKernel(base, outputscale_constraint=gpytorch.constraints.Interval(0.01, 0.02))
    kernel += gpytorch.kernels.LinearKernel().requires_grad_(False)
    scaled, linear = fitted(scm.Ordinal(["a", "b"], kernel=kernel), table).mechanisms["y"].posteriors[0].kernel.kernels
    assert scaled.base_kernel.lengthscale.item() == pytest.approx(3, abs=0.01)
    assert 0.0099 < scaled.outputscale.item() < 0.0201
    assert linear.raw_variance.item() == 0
    assert not any(parameter.any() for parameter in kernel.parameters())  # a copy was fitted


def test_a_kernel_with_nothing_to_fit_gives_its_own_evidence(table):
    kernel, y = gpytorch.kernels.RBFKernel().requires_grad_(False), table["y"] == 1
    model = fitted(scm.Binary(["a", "b"], kernel=kernel), table.assign(y=y))
    lengths = [np.log(2) * model.fitted.columns[name].scale for name in "ab"]
    peer = GaussianProcessClassifier(RBF(lengths), optimizer=None).fit(table[["a", "b"]], y)
    assert model.summary()["evidence"][0] == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-4)


def test_many_rows_recover_a_wiggly_score_and_the_cutpoint_gap():
    rng = np.random.default_rng(1)
    a, b = rng.uniform(-2, 2, (2, 5000))
    table = pd.DataFrame({"a": a, "b": b, "y": np.digitize(np.sin(6 * a) + rng.normal(size=5000), [-0.5, 0.5])})
    model = fitted(scm.Ordinal(["a", "b"], max_rank=128), table)
    found = model.summary().iloc[0]
    assert found["within_tolerance"] and found["length a"] < 0.6 and found["length b"] > 10
    assert model.mechanisms["y"].cutpoints.diff().item() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("name", ["softmax", "learned"])
def test_whole_functions_have_the_posteriors_covariance_across_rows(name):
    x, y, kernel, likelihood = problem(name, n=60)
    posterior = Posterior.of(laplace(x, y, kernel, likelihood, likelihood.start(y)), kernel, x)
    mean, loadings = (part[0].transpose(0, 1).flatten(0, 1) for part in posterior.belief(x[None, :6]))
    whole = WholeFunctions.like(posterior)
    normals = torch.nn.functional.pad(torch.eye(whole.normals(1), dtype=x.dtype), (1, 0))
    for inputs in x[:6, None, None], x[:6, None, None] + 1e-12 * torch.randn(normals.shape[1], 1, 2):
        f = whole.draw(inputs, normals, x.new_empty(likelihood.latents, 1, 6, normals.shape[1])).flatten(0, 2)
        moved = f[:, 1:] - f[:, :1]
        torch.testing.assert_close(f[:, 0], mean, rtol=0, atol=1e-6)
        torch.testing.assert_close(moved @ moved.T, loadings @ loadings.T, rtol=0, atol=1e-4)
