"""Section 8.2: the three-state intervals, a relation that misses the truth, and coverage by sample size.

The paper does not print its marginals. These are a construction that gives both of its intervals.
"""

import numpy as np

import cwtorch as cw
from cwtorch.bounds.confidence import METHODS

MU0, MU1, STEP = [0.55, 0.35, 0.10], [0.2, 0.5, 0.3], cw.Relation.band(3, 1)
# A coupling of the same marginals with 0.20 of its mass two steps apart.
TRUTH = np.array([[0.20, 0.15, 0.20], [0, 0.35, 0], [0, 0, 0.10]])
SIZES, REPETITIONS = (100, 300, 1000, 3000, 10_000, 30_000), 300


def coverage_and_width(found, sharp):
    """The share of a batch of confidence intervals that hold the whole sharp interval, and their mean width."""
    covers = (found.lower <= sharp.lower + 1e-12) & (found.upper >= sharp.upper - 1e-12)
    return covers.double().mean().item(), (found.upper - found.lower).mean().item()


def main():
    target, outside = np.triu(TRUTH, 1).sum(), TRUTH[~STEP.mask.numpy()].sum()
    print(f"Under the misspecified law the target is {target:.2f}, with {outside:.2f} outside the relation.\n")
    print("| restriction | sharp interval | holds that target |\n|---|---|---|")
    for name, relation, budget in [("none", None, 0), ("one step", STEP, 0), ("one step, budget 0.20", STEP, outside)]:
        sharp = cw.sharp_bounds(TRUTH.sum(1), TRUTH.sum(0), "improvement", relation, budget)
        holds = sharp.lower - 1e-12 <= target <= sharp.upper + 1e-12
        print(f"| {name} | [{sharp.lower:.4f}, {sharp.upper:.4f}] | {'yes' if holds else 'no'} |")

    rng, sharp = np.random.default_rng(0), cw.sharp_bounds(MU0, MU1, "improvement", STEP)
    print(f"\nMean width (coverage) of 95% intervals, {REPETITIONS} repetitions each.\n")
    print(f"| n | {' | '.join(METHODS)} |\n|---|---|---|---|")
    for units in SIZES:
        counts = [rng.multinomial(units, law, REPETITIONS) for law in (MU0, MU1)]
        found = (cw.confidence_bounds(*counts, "improvement", STEP, method=method) for method in METHODS)
        cells = ("{1:.4f} ({0:.3f})".format(*coverage_and_width(each, sharp)) for each in found)
        print(f"| {units:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
