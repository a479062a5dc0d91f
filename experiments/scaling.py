"""Table 2 of Faghihi and Saki, and the constructions that make Theorems 3 and 5 sharp.

The paper prints sizes but not instances, so each row is a construction of that size whose answer is known in closed
form. Its times come from other hardware. Run `python -m experiments.scaling`.
"""

import time
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

import cwtorch as cw
from benchmarks.harness import machine
from benchmarks.problems import repeated_simplex


class Outcome(NamedTuple):
    found: str
    error: float
    """The distance from the known answer."""


def finite_sharpness(witnesses, exceptions):
    """Theorem 3's costs (Q, Q(s+1)): each witness fails a block of s+1 roles of its own."""
    return torch.eye(witnesses).repeat_interleave(exceptions + 1, 1)


def stratified_sharpness(dimensions):
    """Theorem 5's construction as an auditor and a pair, with one pixel for each role. Its grade is 1.

    In stratum a, the pixel of role (a, j) is (dₐ+1)·xⱼ and all others are 0, as is the edit.
    """
    sizes = torch.tensor(dimensions) + 1
    scale = sizes.repeat_interleave(sizes).double()
    basis = scale.diag()[None, :, None, None] / scale.max()  # within the range; the domains are scaled up to match
    domains = {
        f"stratum {a}": cw.atlas.polytope(-np.eye(size), np.zeros(size), np.ones((1, size)), [float(scale.max())])
        for a, size in enumerate(sizes.tolist())
    }
    auditor = cw.Auditor(cw.atlas.mixtures(domains), cw.grid(1, len(scale)), threshold=0.5)
    return auditor, basis, torch.zeros_like(basis[:, 0])


def sparse_coupling(states=10_000):
    """A band of half-width 5 and a random payoff. No closed form: the error is the residual of the marginals."""
    rng, relation = np.random.default_rng(0), cw.Relation.band(states, 5)
    plan, payoff = rng.dirichlet(np.ones(len(relation.rows))), rng.random(len(relation.rows))
    marginals = [np.bincount(index, plan, states) for index in (relation.rows, relation.cols)]

    def run():
        bounds = cw.sharp_bounds(*marginals, lambda *_: payoff, relation)
        assert bounds.lower <= plan @ payoff <= bounds.upper
        ends = (relation.rows, marginals[0]), (relation.cols, marginals[1])
        sums = [(np.bincount(index, flow.numpy(), states), mu) for flow in bounds.flows for index, mu in ends]
        return Outcome(f"{len(plan):,} edges", max(np.abs(ours - mu).max() for ours, mu in sums))

    return run


def affine(dimension, roles=100_000):
    slopes, offsets, point = repeated_simplex(roles, dimension, np.random.default_rng(dimension))

    def run():
        best = cw.affine_minimax(slopes, offsets, box=(-1, 1))
        errors = (
            best.grade - 1,
            best.lower - 1,
            best.point - torch.from_numpy(point),
            best.weights - 1 / (dimension + 1),
        )
        return Outcome(f"{len(best.certificate)}-role certificate", max(float(each.abs().max()) for each in errors))

    return run


def helly_tight(roles=1024):
    """Role j costs m·xⱼ on the simplex: the grade is 1, and 0 without any one role."""
    slopes, offsets = roles * np.eye(roles), np.zeros(roles)

    def run():
        domain = cw.atlas.simplex(roles)
        best, without = (cw.affine_minimax(slopes[at:], offsets[at:], domain=domain) for at in (0, 1))
        found = f"dimension {domain.dimension:,}, {len(best.certificate):,}-role certificate"
        return Outcome(found, max(abs(float(best.grade) - 1), abs(float(best.lower) - 1), abs(float(without.grade))))

    return run


def leave_one_out(roles=12):
    def run():
        why = cw.explain(finite_sharpness(roles, 0), 0.5)
        proper = [subset for size in range(1, roles) for subset in combinations(range(roles), size)]
        grades = [why.nerve.grade(subset) for subset in proper]
        found = f"{sum(grade <= 0.5 for grade in grades):,} proper faces, {len(why.certificate)}-role certificate"
        return Outcome(found, max(*grades, abs(why.grade - 1)))

    return run


TABLE_2 = [
    ("Sparse coupling, 10,000 states", "109,970 edges", 18.521, sparse_coupling),
    ("Affine minimax, d = 4, 100,000 roles", "5-role certificate", 0.251, partial(affine, 4)),
    ("Affine minimax, d = 8, 100,000 roles", "9-role certificate", 0.385, partial(affine, 8)),
    ("Affine minimax, d = 16, 100,000 roles", "17-role certificate", 0.786, partial(affine, 16)),
    ("Helly-tight, 1,024 roles", "dimension 1,023", 9.704, helly_tight),
    ("Finite-atlas sharpness, 12 roles", "4,094 proper faces", 0.192, leave_one_out),
]


def sharpness(why):
    """The certificate's size, the grade, and the largest grade with one role left out."""
    roles = range(why.nerve.roles)
    return len(why.certificate), why.grade, max(why.nerve.grade(set(roles) - {role}) for role in roles)


def main():
    print(machine(torch.device("cpu")))
    print("\n| Problem | Paper | Paper's time (s) | Here | Time (s) | Error |\n" + "|---" * 6 + "|")
    for name, printed, seconds, build in TABLE_2:
        run, times = build(), []
        while len(times) < 4 or sum(times[1:]) < 0.6:
            start = time.perf_counter()
            outcome = run()
            times.append(time.perf_counter() - start)
        ours = np.median(times[1:])  # the first run loads libraries
        print(f"| {name} | {printed} | {seconds} | {outcome.found} | {ours:.2g} | {outcome.error:.0e} |", flush=True)

    print("\n| Construction | Bound | Certificate | Grade | Largest grade without one role |\n" + "|---" * 5 + "|")
    row = "| {} | {} | {} | {:.6f} | {:.6f} |".format
    for count, exceptions in [(2, 0), (5, 2), (12, 3), (72, 1)]:
        why = cw.explain(finite_sharpness(count, exceptions), 0.5, exceptions)
        print(row(f"Theorem 3, Q = {count}, s = {exceptions}", count * (exceptions + 1), *sharpness(why)))
    for dimensions in [(3,), (0, 1, 2), (1, 4, 2, 7)]:
        auditor, basis, edited = stratified_sharpness(dimensions)
        why = auditor.explain(basis, edited)
        print(
            row(f"Theorem 5, d = {', '.join(map(str, dimensions))}", sum(dimensions) + len(dimensions), *sharpness(why))
        )


if __name__ == "__main__":
    main()
