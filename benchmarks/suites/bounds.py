"""Sharp and confidence bounds. The product's time includes building its Relation, and every check."""

from functools import partial

import cvxpy as cp
import numpy as np
import ot
import scipy.sparse
import torch
from cvxpylayers.torch import CvxpyLayer
from scipy.optimize import linprog
from scipy.stats import beta

import cwtorch as cw
from benchmarks.harness import Contest

agree = partial(np.testing.assert_allclose, rtol=0, atol=1e-6)


def both_ends(bounds):
    return [bounds.lower.item(), bounds.upper.item()]


def sum_matrix(rows, cols, states):
    edges = np.tile(np.arange(len(rows)), 2)
    return scipy.sparse.csr_array((np.ones(len(edges)), (np.r_[rows, states + cols], edges)))


def large(device, states, payoff, shuffled=False, width=5, smooth=False, pot=True, cvxpy=False):
    """Both ends on a band of this width or, with `width=None`, on ten random cells a row.

    The marginals are those of a random plan, or of a `smooth` bell that drifts upward, so the program is feasible.
    """
    rng = np.random.default_rng(states)
    if width is None:
        cells = cw.Relation.from_edges(np.arange(10 * states) // 10, rng.integers(states, size=10 * states), states)
    else:
        cells = cw.Relation.band(states, width)
    rows, cols = cells.rows, cells.cols
    plan = rng.random(len(rows))
    values = rng.random(len(rows)) if payoff == "random" else (cols > rows).astype(float)
    if smooth:
        plan = np.exp(-0.5 * ((rows / states - 0.5) / 0.2) ** 2) * (1 + (cols > rows) / 4)
    if shuffled:
        rows, cols = rng.permutation(states)[rows], rng.permutation(states)[cols]
        order = np.lexsort((cols, rows))
        rows, cols, plan, values = rows[order], cols[order], plan[order], values[order]
    mu0, mu1 = (np.bincount(index, plan / plan.sum(), states) for index in (rows, cols))

    def product():
        return both_ends(cw.sharp_bounds(mu0, mu1, lambda *_: values, cw.Relation.from_edges(rows, cols, states)))

    def two_pot_calls():
        # Both costs are kept positive, which POT's artificial arcs need. `emd` is faster than `emd2`.
        costs = (scipy.sparse.coo_matrix((c, (rows, cols)), (states, states)) for c in (1 + values, 2 - values))
        low, high = (ot.emd(mu0, mu1, cost, 10**9, log=True)[1]["cost"] for cost in costs)
        return [low - 1, 2 - high]

    def highs():
        flow = cp.Variable(len(rows), nonneg=True)  # in units of 1/K, or HiGHS's tolerances blur the result
        fixed = [sum_matrix(rows, cols, states) @ flow == states * np.r_[mu0, mu1]]
        return [cp.Problem(aim(values @ flow), fixed).solve(cp.HIGHS) / states for aim in (cp.Minimize, cp.Maximize)]

    peers = {"two POT sparse calls": two_pot_calls} if pot else {}
    return Contest(product, peers | ({"cvxpy, HiGHS": highs} if cvxpy else {}), agree)


def monotone(device, states, pot=True):
    """Both ends of P(Y₁ > Y₀) under y′ ≥ y, for a treatment that lifts 30% of the units by one step."""
    mu0 = np.random.default_rng(states).dirichlet(np.ones(states))
    mu1 = 0.7 * mu0 + 0.3 * np.bincount(np.arange(1, states + 1).clip(max=states - 1), mu0)

    def product():
        return both_ends(cw.sharp_bounds(mu0, mu1, "improvement", cw.Relation.monotone(states)))

    def two_pot_calls():
        cells = np.triu_indices(states)
        values = (cells[1] > cells[0]).astype(float)
        costs = (scipy.sparse.coo_matrix((c, cells), (states, states)) for c in (1 + values, 2 - values))
        low, high = (ot.emd(mu0, mu1, cost, 10**9, log=True)[1]["cost"] for cost in costs)
        return [low - 1, 2 - high]

    return Contest(product, {"two POT sparse calls": two_pot_calls} if pot else {}, agree)


def unrestricted(device, states, payoff):
    """Both ends with no relation, for random laws."""
    rng = np.random.default_rng(states)
    mu0, mu1 = rng.dirichlet(np.ones(states), 2)
    table = rng.random((states, states)) if payoff == "random" else np.triu(np.ones((states, states)), 1)

    def two_pot_calls():
        low, high = (ot.emd(mu0, mu1, cost, 10**9, log=True)[1]["cost"] for cost in (table, 1 - table))
        return [low, 1 - high]

    return Contest(lambda: both_ends(cw.sharp_bounds(mu0, mu1, table)), {"two POT calls": two_pot_calls}, agree)


def bell(states, centre):
    heights = np.exp(-0.5 * ((np.arange(states) / states - centre) / 0.15) ** 2)
    return heights / heights.sum()


def by_linprog(values, **program):
    """Both ends by SciPy's HiGHS, for a program in masses times 1,000, since its tolerances are absolute.

    Its presolve would take most of the time.
    """
    return [sign * linprog(sign * values, **program, options={"presolve": False}).fun / 1000 for sign in (1, -1)]


def one_inequality(device, states, kind):
    """P(Y₁ > Y₀) for two bells, if at most 5% of the units move further than K/7: as a budget, or as a constraint."""
    mu0, mu1, width = bell(states, 0.45), bell(states, 0.55), states // 7
    rows, cols = np.divmod(np.arange(states**2), states)
    far = cw.bounds.Constraint(lambda y0, y1: (y0 - y1).abs() > width, upper=0.05)
    asked = (
        {"relation": cw.Relation.band(states, width), "budget": 0.05} if kind == "budget" else {"constraints": [far]}
    )
    program = {"A_eq": sum_matrix(rows, cols, states), "b_eq": 1000 * np.r_[mu0, mu1]}
    peer = partial(by_linprog, 1.0 * (cols > rows), A_ub=[abs(rows - cols) > width], b_ub=[50], **program)
    return Contest(lambda: both_ends(cw.sharp_bounds(mu0, mu1, "improvement", **asked)), {"linprog": peer}, agree)


def three_regimes(device, states, highs):
    """The share of units that rise twice, for three bells and no relation."""
    laws, cells = [bell(states, centre) for centre in (0.4, 0.5, 0.6)], np.indices((states,) * 3).reshape(3, -1)

    def rises_twice(y0, y1, y2):
        return (y0 < y1) & (y1 < y2)

    def whole_program():
        nodes, places = cells + states * np.arange(3)[:, None], np.tile(np.arange(states**3), 3)
        sums = scipy.sparse.csr_array((np.ones(len(places)), (nodes.ravel(), places)))
        return by_linprog(1.0 * rises_twice(*cells), A_eq=sums, b_eq=1000 * np.concatenate(laws))

    return Contest(
        lambda: both_ends(cw.joint_bounds(laws, rises_twice)), {"linprog": whole_program} if highs else {}, agree
    )


def batch(device, programs, states=10):
    """Both ends of unrestricted programs, and the gradients of their widths in logits and payoffs."""
    logits = torch.randn(2, programs, states, dtype=torch.float64, device=device, requires_grad=True)
    payoffs = torch.rand(programs, states, states, dtype=torch.float64, device=device, requires_grad=True)

    def with_backward(ends):
        def call():
            lower, upper = ends(*logits.softmax(-1))
            gradients = torch.autograd.grad((upper - lower).sum(), [logits, payoffs])
            return torch.stack([lower, upper]).detach().cpu(), [g.cpu() for g in gradients]

        return call

    def product(mu0, mu1):
        bounds = cw.sharp_bounds(mu0, mu1, payoffs)
        return bounds.lower, bounds.upper

    def pot_loop(mu0, mu1):
        # NumPy in the loop and the envelope theorem outside it: several times faster than POT's torch backend.
        arrays = [x.numpy(force=True) for x in (mu0, mu1, payoffs)]
        for sign in (1, -1):
            solved = [
                ot.emd(a, b, 1 + sign * h, log=True, check_marginals=False, center_dual=False)
                for a, b, h in zip(*arrays, strict=True)
            ]
            parts = zip(*((plan, log["u"], log["v"]) for plan, log in solved), strict=True)
            plans, f, g = (torch.from_numpy(np.array(part)).to(device) for part in parts)
            moved = (f * (mu0 - mu0.detach()) + g * (mu1 - mu1.detach())).sum(1)
            yield (plans * payoffs).sum((1, 2)) + sign * moved

    plan, cost = cp.Variable((states, states), nonneg=True), cp.Parameter((states, states))
    law0, law1 = cp.Parameter(states), cp.Parameter(states)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.multiply(cost, plan))), [plan.sum(1) == law0, plan.sum(0) == law1])
    layer = CvxpyLayer(problem, [law0, law1, cost], [plan])

    def cvxpylayers(mu0, mu1):
        for sign in (1, -1):
            yield (layer(mu0.cpu(), mu1.cpu(), sign * payoffs.cpu())[0].to(device) * payoffs).sum((1, 2))

    def check(ours, theirs):
        agree(ours[0], theirs[0])
        for mine, other in zip(ours[1], theirs[1], strict=True):  # an interior point blurs near-ties
            assert (mine - other).abs().median() < 1e-6
            assert (mine - other).abs().mean() < 1e-3

    peers = {"POT loop": with_backward(pot_loop), "cvxpylayers": with_backward(cvxpylayers)}
    return Contest(with_backward(product), peers, check)


def confidence(device):
    """The 1,800 Clopper–Pearson intervals of section 8.2."""
    rng, relation = np.random.default_rng(0), cw.Relation.band(3, 1)
    sizes = np.repeat([100, 300, 1000, 3000, 10_000, 30_000], 300)
    counts0, counts1 = rng.multinomial(sizes, [0.55, 0.35, 0.10]), rng.multinomial(sizes, [0.2, 0.5, 0.3])
    sums = sum_matrix(relation.rows, relation.cols, 3).toarray()
    both, total, cost = np.r_[sums, -sums], np.ones((1, len(relation))), 1.0 * (relation.cols > relation.rows)

    def product():
        bounds = cw.confidence_bounds(counts0, counts1, "improvement", cw.Relation.band(3, 1), method="clopper-pearson")
        return torch.stack([bounds.lower, bounds.upper], 1)

    def linprog_loop():
        hits, units, tail = np.c_[counts0, counts1], sizes[:, None], 0.05 / 12
        low = np.nan_to_num(beta.ppf(tail, hits, units - hits + 1), nan=0)
        high = np.nan_to_num(beta.isf(tail, hits + 1, units - hits), nan=1)
        return [[s * linprog(s * cost, both, tops, total, [1]).fun for s in (1, -1)] for tops in np.c_[high, -low]]

    return Contest(product, {"linprog loop": linprog_loop}, agree)


# To keep the suite short, cvxpy stops at K = 1,000, and POT where it would take over ten seconds.
CASES = {
    f"band K={states} {payoff}{' shuffled' if shuffled else ''}": partial(
        large,
        states=states,
        payoff=payoff,
        shuffled=shuffled,
        pot=states * (10 if payoff == "0/1" else 1) * (2 if shuffled else 1) <= 100_000,
        cvxpy=states <= 1000,
    )
    for states in (1000, 10_000, 100_000)
    for payoff in ("random", "0/1")
    for shuffled in (False, True)
}
CASES |= {
    "bell-shaped K=10000 random": partial(large, states=10_000, payoff="random", smooth=True),
    "bell-shaped K=10000 0/1": partial(large, states=10_000, payoff="0/1", smooth=True),
    "bell-shaped K=100000 0/1": partial(large, states=100_000, payoff="0/1", smooth=True, pot=False),
    "width 1 K=20000 random": partial(large, states=20_000, payoff="random", width=1),
    "width 50 K=3000 random": partial(large, states=3000, payoff="random", width=50),
    "width 50 K=3000 0/1": partial(large, states=3000, payoff="0/1", width=50),
    "scattered K=5000 random": partial(large, states=5000, payoff="random", width=None),
    "scattered K=5000 0/1": partial(large, states=5000, payoff="0/1", width=None),
    "scattered K=50000 0/1": partial(large, states=50_000, payoff="0/1", width=None, pot=False),
    "monotone K=1000": partial(monotone, states=1000),
    "monotone K=3000": partial(monotone, states=3000, pot=False),
    **{
        f"unrestricted K={states} {payoff}": partial(unrestricted, states=states, payoff=payoff)
        for states in (10, 1000)
        for payoff in ("random", "0/1")
    },
    **{f"{kind} K=200": partial(one_inequality, states=200, kind=kind) for kind in ("budget", "constraint")},
    **{
        f"three regimes K={states}": partial(three_regimes, states=states, highs=states < 100)
        for states in (5, 40, 120)
    },
    **{f"batch B={programs} K=10": partial(batch, programs=programs) for programs in (256, 2000)},
    "confidence 1800": confidence,
}
