"""The paired study of section 8.1: a learned witness, a threshold per action, and patchworks that alternate actions.

Units for fitting, calibration and evaluation are disjoint. `python -m experiments.paired` runs it on two stand-ins;
`--morpho-mnist FOLDER` and `--small-norb FOLDER` run it on the official files.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

import cwtorch as cw
from experiments import panels
from experiments.panels import Panel
from experiments.rotations import auroc

ROLES, COVERAGE = cw.grid(4, 4), 0.975
RATES = ("coherent", "patch local", "patch global")
PAPER = {
    "digits": "| Morpho-MNIST, the paper | 4,000 digits | 0.978 | 0.977 | 0.114 | 0.987 |",
    "objects": "| smallNORB, the paper | 10 objects | 0.959 | 0.973 | 0.000 | 1.000 |",
}


def patchwork(panel: Panel, phase: int) -> torch.Tensor:
    """Each cell of the grid shows the action after those of the cells above it and to its left."""
    responses = torch.stack(list(panel.responses.values()))
    cell = ROLES.masks(*responses.shape[-2:])[0].byte().argmax(0)
    turn = (cell // 4 + cell % 4 + phase) % len(responses)
    return responses.gather(0, turn.expand(1, *responses.shape[1:]))[0]


def learned(fitting: Panel, calibration: Panel, evaluation: Panel, components: int) -> pd.DataFrame:
    units = [set(panel.unit.tolist()) for panel in (fitting, calibration, evaluation)]
    if sum(map(len, units)) != len(set.union(*units)):
        raise ValueError("fitting, calibration and evaluation share a unit.")
    atlas = cw.atlas.PCARidge.fit(fitting.source, fitting.responses, components, unit=fitting.unit)
    return outcomes(atlas, calibration, evaluation)


def outcomes(atlas: cw.atlas.Atlas, calibration: Panel, evaluation: Panel) -> pd.DataFrame:
    """One row for each evaluated source and action: a true response, and a patchwork that starts with that action."""
    requests = {name: name if name in atlas.actions else None for name in calibration.responses}
    batches = [
        {"source": calibration.source, "coherent": each, "action": requests[name]}
        for name, each in calibration.responses.items()
    ]
    # As in the paper, the quantile is over images. That is a guarantee only where a unit has one image.
    auditor, tables = cw.Auditor(atlas, ROLES).calibrate(batches, coverage=COVERAGE), []
    for phase, (name, response) in enumerate(evaluation.responses.items()):
        true = auditor(evaluation.source, response, diagnostics=False, action=requests[name])
        false = auditor(evaluation.source, patchwork(evaluation, phase))
        columns = dict(zip(RATES, (true.accepted, false.local <= false.threshold, false.accepted), strict=True))
        grades = {"true": true.grade / true.threshold, "false": false.grade / false.threshold}
        tables.append(pd.DataFrame({**columns, **grades, "unit": evaluation.unit}))
    return pd.concat(tables)


def summary(table: pd.DataFrame) -> dict[str, tuple[float, float, float]]:
    """Each measure with a 95% interval over units: Student's for the rates, and a bootstrap for the AUROC."""
    by_unit, result = table.groupby("unit"), {}
    for name in RATES:
        rates = by_unit[name].mean()
        margin = stats.t.ppf(0.975, len(rates) - 1) * rates.sem()
        result[name] = rates.mean(), max(rates.mean() - margin, 0), min(rates.mean() + margin, 1)
    true, false = (np.stack(by_unit[name].apply(np.array)) for name in ("true", "false"))
    draws = np.random.default_rng(0).integers(len(true), size=(400, len(true)))
    return result | {
        "AUROC": (auroc(true, false), *np.quantile([auroc(true[d], false[d]) for d in draws], [0.025, 0.975]))
    }


def report(name: str, noun: str, table: pd.DataFrame) -> None:
    cells = " | ".join("{:.3f} ({:.3f}–{:.3f})".format(*each) for each in summary(table).values())
    by_unit = table.groupby("unit")
    print("| Study | Units | Coherent | Patch local | Patch global | AUROC |\n" + "|---" * 6 + "|")
    print(f"{PAPER[noun]}\n| {name} | {len(by_unit):,} {noun} | {cells} |\n")
    fooled = int(by_unit["patch global"].any().sum())
    limit = stats.binomtest(fooled, len(by_unit), alternative="less").proportion_ci(0.95).high
    print(f"{fooled:,} {noun} have an accepted patchwork: at most {limit:.3f} of all (one-sided 95%, Clopper–Pearson).")
    if noun == "objects":
        print("Coherent acceptance by object:", ", ".join(f"{rate:.3f}" for rate in by_unit["coherent"].mean()))
    print()


def digit_study(train: Panel, test: Panel) -> pd.DataFrame:
    """Calibration and evaluation draw at random from the test split, since neither split is in random order."""
    test = test._replace(unit=-1 - test.unit)  # the two splits both count from 0
    drawn = test.unit[torch.randperm(len(test.unit), generator=torch.Generator().manual_seed(0))]
    return learned(train.of(range(12_000)), test.of(drawn[4000:7000]), test.of(drawn[:4000]), components=128)


def rotating_study(panel: Panel) -> pd.DataFrame:
    """With five objects, each is evaluated in turn: the next two fit the witness, and the last two calibrate it."""
    turns = [panel.unit.unique().roll(-turn) for turn in range(len(panel.unit.unique()))]
    return pd.concat(learned(panel.of(each[1:3]), panel.of(each[3:]), panel.of(each[:1]), 32) for each in turns)


def mixture_study() -> pd.DataFrame:
    """Beyond the paper: the witness mixes the object's own other nine photographs, and the other objects calibrate."""
    basis = [lighting for lighting in range(12) if lighting not in panels.LIGHTINGS]
    panel, atlas = panels.lit_objects(basis), cw.atlas.mixtures(cw.atlas.box(-2, 2, len(basis)))
    turns = [panel.unit.unique().roll(-turn) for turn in range(len(panels.OBJECTS))]
    return pd.concat(outcomes(atlas, panel.of(each[1:]), panel.of(each[:1])) for each in turns)


def norb_study(train: Panel, test: Panel) -> pd.DataFrame:
    """Of each category, four training objects fit, the fifth calibrates, and two test objects are evaluated."""
    fitting, held = (panel.unit.unique().view(5, -1) for panel in (train, test))
    return learned(train.of(fitting[:, :-1]), train.of(fitting[:, -1]), test.of(held[:, :2]), components=128)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--morpho-mnist", type=Path, help="a folder that holds plain/, thin/ and thic/")
    parser.add_argument("--small-norb", type=Path, help="a folder that holds the six smallnorb-*.mat files")
    options, splits = parser.parse_args(), ("train", "test")
    if options.morpho_mnist:
        report("Morpho-MNIST", "digits", digit_study(*(panels.morpho_mnist(options.morpho_mnist, s) for s in splits)))
    else:
        derived = panels.derived_digits("train", 12_000), panels.derived_digits("test", 10_000)
        report("Stand-in: thin and thick MNIST", "digits", digit_study(*derived))
    if options.small_norb:
        report("smallNORB", "objects", norb_study(*(panels.small_norb(options.small_norb, s) for s in splits)))
    else:
        report("Stand-in: crops of lit objects", "objects", rotating_study(panels.lit_objects()))
        report("The same crops, with mixtures of lightings", "objects", mixture_study())


if __name__ == "__main__":
    main()
