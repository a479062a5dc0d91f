"""`method="auto"` beside Clopper–Pearson's: width and coverage over a grid, power, and a school experiment."""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats

import cwtorch as cw
from cwtorch.bounds import payoffs
from experiments.coupling_intervals import coverage_and_width

STATES = 2, 3, 5, 7, 12, 30
SIZES = (5, 6), (20, 20), (50, 51), (200, 200), (30, 3000), (1000, 1001), (100_000, 300), (30_000, 30_000)
RELATIONS = {
    "none": lambda states: (cw.Relation.full(states), 0.0),
    "monotone": lambda states: (cw.Relation.monotone(states), 0.0),
    "band of 1": lambda states: (cw.Relation.band(states, 1), 0.0),
    "monotone, budget 0.05": lambda states: (cw.Relation.monotone(states), 0.05),
}
QUERIES = {
    "improvement": lambda states: ("improvement", None),
    "harm": lambda states: ("harm", None),
    "no-change": lambda states: ("no-change", None),
    "mean-change": lambda states: ("mean-change", None),
    "necessity": lambda states: ("necessity", None),
    "sufficiency": lambda states: ("sufficiency", None),
    "mean-change, given the lowest state": lambda states: ("mean-change", [0]),
    "from the lowest state to the next": lambda states: (payoffs.transition(0, 1), None),
    "a random table": lambda states: (np.random.default_rng(states).random((states, states)), None),
}


def plans(relation, rng):
    """Couplings within the relation: ordinary ones, and ones whose laws are equal, rare, polarised or constant."""
    mask, states = relation.mask.numpy(), relation.shape[0]
    place = np.linspace(0, 1, states)
    bell, rare = np.exp(-(((place - 0.4) / 0.3) ** 2)), 0.1 ** np.arange(states).clip(max=3)
    ends, lowest = np.isin(place, (0, 1)) * 1.0, (place == 0) * 1.0
    found = [
        np.eye(states),
        np.diag(bell),
        np.diag(ends),
        np.outer(bell, bell[::-1]),
        np.outer(rare, rare),
        np.outer(ends, ends),
        np.outer(lowest, ends),
        np.outer(lowest, bell),
        np.outer(lowest, lowest),
        np.eye(states, k=1),
        rng.random(mask.shape),
        rng.gamma(0.1, size=mask.shape),
    ]
    found = np.array(found) * mask
    return found / found.sum((1, 2), keepdims=True)


def grid(repetitions, rng):
    print(f"Mean width ÷ Clopper–Pearson's: median (greatest), {repetitions} samples of each setting.\n")
    print(f"| query | {' | '.join(RELATIONS)} | coverage |\n|---|{'---|' * (len(RELATIONS) + 1)}")
    for name, ask in QUERIES.items():
        cells, covered = [], []
        for restrict in RELATIONS.values():
            ratios = []
            for states, sizes in product(STATES, SIZES):
                (relation, budget), (payoff, given) = restrict(states), ask(states)
                truths = plans(relation, rng)
                laws, asked = [truths.sum(axis).clip(max=1) for axis in (2, 1)], (payoff, relation, budget)
                sharp = cw.sharp_bounds(*laws, *asked, given=given, on_infeasible="flag")
                counts = [rng.multinomial(n, law, (repetitions, len(law))) for n, law in zip(sizes, laws, strict=True)]
                auto, bands = (
                    cw.confidence_bounds(*counts, *asked, method=method, given=given)
                    for method in ("auto", "clopper-pearson")
                )
                covers = (auto.lower <= sharp.lower + 1e-9) & (auto.upper >= sharp.upper - 1e-9)
                covered += covers[:, sharp.feasible].flatten().tolist()
                width, reference = ((found.upper - found.lower).mean(0) + 1e-12 for found in (auto, bands))
                ratios += (width / reference)[sharp.feasible].tolist()
            cells.append(f"{np.median(ratios):.2f} ({max(ratios):.3f})")
        print(f"| {name} | {' | '.join(cells)} | {np.mean(covered):.3f} |", flush=True)


def enumerated(rng):
    print("\nLeast coverage among 500 couplings, summed over every possible pair of samples.\n")
    print(f"| states | units | {' | '.join(RELATIONS)} |\n|---|---|{'---|' * len(RELATIONS)}")
    for states, sizes in (2, (10, 10)), (2, (60, 150)), (3, (6, 6)), (3, (12, 15)), (4, (6, 6)):
        every = [np.array([c for c in np.ndindex((n + 1,) * states) if sum(c) == n]) for n in sizes]
        cells = []
        for restrict in RELATIONS.values():
            (relation, budget), least = restrict(states), 1.0
            truths = rng.gamma(rng.choice([0.2, 1, 5], (500, 1, 1)), size=(500, states, states)) * relation.mask.numpy()
            laws = [truths.sum(axis) / truths.sum((1, 2))[:, None] for axis in (2, 1)]
            chances = [stats.multinomial.pmf(every[k], sizes[k], laws[k][:, None].clip(max=1)) for k in (0, 1)]
            for payoff, given in (ask(states) for ask in QUERIES.values()):
                found = cw.confidence_bounds(every[0][:, None], every[1], payoff, relation, budget, given=given)
                sharp = cw.sharp_bounds(*laws, payoff, relation, budget, given=given, on_infeasible="flag")
                for k in np.flatnonzero(sharp.feasible):
                    covers = (found.lower <= sharp.lower[k] + 1e-9) & (found.upper >= sharp.upper[k] - 1e-9)
                    least = np.minimum(least, chances[0][k] @ covers.numpy() @ chances[1][k])
            cells.append(f"{least:.4f}")
        print(f"| {states} | {sizes[0]} and {sizes[1]} | {' | '.join(cells)} |", flush=True)


def power(repetitions, rng):
    print(f"\nTrials whose lower end of improvement is above 0: 7 levels, 50 an arm, {repetitions:,} trials.\n")
    print("| cutpoints | relation | shift | auto | Clopper–Pearson | auto's coverage |\n|---|---|---|---|---|---|")
    scales = {"equal shares": stats.norm.ppf(np.arange(1, 7) / 7)} | {
        f"±{x}": np.linspace(-x, x, 6) for x in (1.5, 2.5)
    }
    settings = [(scale, "none", 0.8) for scale in scales] + [("±1.5", "monotone", 0.8), ("±1.5", "none", 0)]
    for scale, restriction, shift in settings:
        edges, relation = np.r_[-np.inf, scales[scale], np.inf], RELATIONS[restriction](7)[0]
        laws = [np.diff(stats.norm.cdf(edges - mean)) for mean in (0, shift)]
        counts = [rng.multinomial(50, law, repetitions) for law in laws]
        found = [cw.confidence_bounds(*counts, "improvement", relation, method=m) for m in ("auto", "clopper-pearson")]
        shares = [(each.lower > 0).double().mean().item() for each in found]
        coverage = coverage_and_width(found[0], cw.sharp_bounds(*laws, "improvement", relation))[0]
        print(f"| {scale} | {restriction} | {shift} | {shares[0]:.3f} | {shares[1]:.3f} | {coverage:.3f} |")


def paired(repetitions, rng):
    print(f"\nLeast coverage when both samples are the same units, over 36 settings of {repetitions:,} samples.\n")
    print("| query | correlation 1 | 0.8 | 0.4 | −1 |\n|---|---|---|---|---|")
    shifts = (0, 0), (0, 0.5), (-0.8, -0.8), (-0.8, -0.3), (1, 0.7), (-0.5, 1)
    least = {query: np.ones(4) for query in ("improvement", "harm", "no-change", "mean-change", "necessity")}
    for (column, correlation), states, units, means in product(
        enumerate((1, 0.8, 0.4, -1)), (2, 3, 7), (50, 1000), shifts
    ):
        first, noise = rng.normal(size=(2, 200_000))
        values = first + means[0], correlation * first + np.sqrt(1 - correlation**2) * noise + means[1]
        before, after = (np.digitize(each, np.linspace(-1.5, 1.5, states + 1)[1:-1]) for each in values)
        plan = np.bincount(before * states + after, minlength=states**2).reshape(states, states) / len(first)
        tables = rng.multinomial(units, plan.ravel(), repetitions).reshape(-1, states, states)
        for query, row in least.items():
            found = cw.confidence_bounds(tables.sum(2), tables.sum(1), query)
            row[column] = min(
                row[column], coverage_and_width(found, cw.sharp_bounds(plan.sum(1), plan.sum(0), query))[0]
            )
    for query, row in least.items():
        print(f"| {query} | {' | '.join(f'{each:.3f}' for each in row)} |", flush=True)


def school(path):
    pupils = pd.read_csv(path).query("stark in ('regular', 'small')").dropna(subset="mathk")
    table = pd.crosstab(pupils.stark, pupils.mathk)
    scores = [pupils.mathk[pupils.stark == arm] for arm in ("small", "regular")]
    low, high = stats.ttest_ind(*scores, equal_var=False).confidence_interval()
    print(f"\n{len(pupils):,} pupils, {table.shape[1]} scores. Welch: [{low:.1f}, {high:.1f}]")
    for method in ("auto", "clopper-pearson", "dual"):
        found = cw.confidence_bounds(*table.to_numpy(), payoffs.change_in(table.columns.to_numpy()), method=method)
        print(f"{method}: [{found.lower:.1f}, {found.upper:.1f}], {(found.upper - found.lower) / (high - low):.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=40, help="for the grid; power takes 250 times as many")
    parser.add_argument("--star", help="the STAR table of R's AER package, as CSV")
    arguments = parser.parse_args()
    power(250 * arguments.repetitions, np.random.default_rng(0))
    if arguments.star:
        school(arguments.star)
    enumerated(np.random.default_rng(2))
    paired(25 * arguments.repetitions, np.random.default_rng(3))
    print()
    grid(arguments.repetitions, np.random.default_rng(1))
