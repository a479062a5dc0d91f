"""How often thresholds by unit and action, and an editor's interval, keep the probability that they state."""

import argparse
from fractions import Fraction

import numpy as np
from scipy import stats

import cwtorch as cw
from cwtorch.audit.calibration import thresholds

ACTIONS = 7


def unit_grades(rng, units, shared):
    """(units, actions) log-normal grades. Actions differ in scale and spread; `shared` is their correlation."""
    noise = np.sqrt(shared) * rng.normal(size=(units, 1)) + np.sqrt(1 - shared) * rng.normal(size=(units, ACTIONS))
    return np.geomspace(1e-3, 0.1, ACTIONS) * np.exp(np.linspace(0.2, 0.5, ACTIONS) * noise)


def whole_units(rng, repetitions):
    print(f"New units that pass in all {ACTIONS} actions, at a coverage of 0.975.\n")
    print("| units | correlation 0 | 0.5 | 0.95 |\n|---|---|---|---|")
    for units in (39, 100, 279, 1000):
        unit, owner = (index.ravel().tolist() for index in np.indices((units, ACTIONS)))
        cells = []
        for shared in (0, 0.5, 0.95):
            rates = []
            for _ in range(repetitions):
                grades = unit_grades(rng, units, shared).ravel().tolist()
                _, found = thresholds(grades, unit, owner, [*map(str, range(ACTIONS))], Fraction(39, 40))
                rates.append((unit_grades(rng, 1000, shared) <= list(found.values())).all(1).mean())
            cells.append(f"{np.mean(rates):.3f}")
        print(f"| {units} | {' | '.join(cells)} |")


def editors(rng, repetitions):
    print("\nCoverage of an editor's 95% interval, beside Student's t, and their ratio of mean widths.\n")
    print("| payoffs | their chances | pairs | check_editor | t | width ÷ t |\n|---|---|---|---|---|---|")
    for values, law, pairs in [
        ((0, 1, 2), (0.3, 0.4, 0.3), 30),
        ((0, 1, 2), (0.3, 0.4, 0.3), 1000),
        ((0, 1, 2), (0.98, 0.01, 0.01), 50),
        ((0, 1, 100), (0.5, 0.49, 0.01), 100),
    ]:
        bounds, truth, found = cw.sharp_bounds([1.0], law, [values]), np.dot(values, law), []
        for outputs in rng.choice(3, (repetitions, pairs), p=law):
            check = cw.check_editor(0 * outputs, outputs, [values], bounds)
            margin = stats.t.ppf(0.975, pairs - 1) * check.standard_error
            found.append([check.interval, (check.value - margin, check.value + margin)])
        low, high = np.transpose(found)
        covered, widths = ((low <= truth) & (truth <= high)).mean(1), (high - low).mean(1)
        print(f"| {values} | {law} | {pairs} | {covered[0]:.3f} | {covered[1]:.3f} | {widths[0] / widths[1]:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=2000)
    repetitions, rng = parser.parse_args().repetitions, np.random.default_rng(0)
    whole_units(rng, repetitions)
    editors(rng, repetitions)


if __name__ == "__main__":
    main()
