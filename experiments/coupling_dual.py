"""The dual method: its width beside Clopper–Pearson's with many states, and its coverage on hard laws."""

import argparse

import numpy as np

import cwtorch as cw
from experiments.coupling_intervals import MU0, MU1, STEP, coverage_and_width


def bell(states, centre):
    """A discretised normal law that spans the states."""
    weights = np.exp(-0.5 * ((np.linspace(0, 1, states) - centre) / 0.2) ** 2)
    return weights / weights.sum()


def random_laws(rng, relation, count):
    """Marginals of random plans on the relation, whose states differ in mass."""
    (k0, k1), mask = relation.shape, relation.mask.numpy()
    plans = mask * rng.random((count, k0, k1)) * rng.gamma(3, size=(count, k0, 1)) * rng.gamma(3, size=(count, 1, k1))
    plans /= plans.sum((1, 2), keepdims=True)
    return plans.sum(2), plans.sum(1)


def widths(rng, repetitions):
    print("Width beyond the sharp interval at n = 10,000: dual ÷ Clopper–Pearson (Clopper–Pearson's own).\n")
    print("| laws, relation, payoff | K = 10 | K = 25 | K = 50 |\n|---|---|---|---|")
    for name, restrict in [
        ("shifted bells, none, improvement", cw.Relation.full),
        ("equal flat, none, improvement", cw.Relation.full),
        ("random, none, improvement", cw.Relation.full),
        ("random, none, uniform noise", cw.Relation.full),
        ("random, monotone, improvement", cw.Relation.monotone),
        ("random, band of K/5, improvement", lambda states: cw.Relation.band(states, states // 5)),
        ("random, band of 2, improvement", lambda states: cw.Relation.band(states, 2)),
    ]:
        cells = []
        for states in (10, 25, 50):
            relation, laws = restrict(states), random_laws(rng, restrict(states), repetitions)
            if "bells" in name:
                laws = [np.tile(bell(states, centre), (repetitions, 1)) for centre in (0.4, 0.6)]
            if "flat" in name:
                laws = np.full((2, repetitions, states), 1 / states)
            payoff = rng.random((states, states)) if "noise" in name else "improvement"
            sharp, counts = cw.sharp_bounds(*laws, payoff, relation), [rng.multinomial(10_000, law) for law in laws]
            bands, dual = (
                coverage_and_width(cw.confidence_bounds(*counts, payoff, relation, method=method), sharp)[1]
                - (sharp.upper - sharp.lower).mean().item()
                for method in ("clopper-pearson", "dual")
            )
            cells.append(f"{dual / bands:.2f} ({bands:.3f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def coverage(rng, repetitions):
    rare = np.array([0.9, 0.09, 0.007, 0.002, 0.001])
    jackpot = np.zeros((5, 5))
    jackpot[4] = 1000
    flat, same = np.full(10, 0.1), cw.Relation.band(3, 0)
    print(f"\nCoverage of the whole sharp interval by dual, {repetitions} repetitions each.\n")
    print("| law | n | at 95% | at 50% |\n|---|---|---|---|")
    for name, units, mu0, mu1, *query in [
        ("rare states", 200, rare, rare[::-1], "improvement"),
        ("a payoff of 1,000 in a state of mass 0.001", 1000, rare, rare, jackpot),
        ("tiny sample", 3, MU0, MU1, "improvement", STEP),
        ("small sample", 20, MU0, MU1, "improvement", STEP),
        ("edge: equal laws, monotone, K = 10", 1000, flat, flat, "improvement", cw.Relation.monotone(10)),
        ("edge: every unit moves one step", 1000, [0.6, 0.4, 0], [0, 0.6, 0.4], "improvement", STEP),
        ("budget 0.05", 1000, MU0, MU1, "improvement", STEP, 0.05),
        ("budget equal to the deficiency", 1000, MU0, MU1, "improvement", same, 0.35),
    ]:
        sharp = cw.sharp_bounds(mu0, mu1, *query)
        counts = [rng.multinomial(units, law, repetitions) for law in (mu0, mu1)]
        found = (cw.confidence_bounds(*counts, *query, alpha=alpha, method="dual") for alpha in (0.05, 0.5))
        cells = (f"{coverage_and_width(each, sharp)[0]:.3f}" for each in found)
        print(f"| {name} | {units:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=300, help="for coverage; widths take a tenth")
    repetitions = parser.parse_args().repetitions
    widths(np.random.default_rng(0), max(repetitions // 10, 1))
    coverage(np.random.default_rng(1), repetitions)
