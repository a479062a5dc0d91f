"""Faults found through an autoencoder's error: python -m experiments.editors [PART ...]

The parts are faults, peers, inversions, finding and published. By default, all run.
docs/results/editors.md gives their method and figures.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import interpolate

import cwtorch as cw
from benchmarks.harness import public_data
from cwtorch.audit import calibration, presets, scales
from cwtorch.audit.losses.adaptive import KINDS
from experiments import editor_cases as cases
from experiments.preset import calibrated

GOOD, DRIFTS = "good", (False, True)
COVERAGE = calibration.checked_coverage(presets.LATENT_COVERAGE)
SPLITS, CALIBRATING = 50, 90
UNSEEN = slice(80, None)
"""The method's constants were chosen on the photographs before these."""
MASKS = {"migan_object": "white", "migan_freeform": "black", "brushnet": "black", "cyclegan": None}

Table = dict[tuple[str, bool], np.ndarray]
"""For a kind of edit, without and with drift: something about each photograph."""
Judge = Callable[[list[np.ndarray], np.ndarray], Callable[[np.ndarray], np.ndarray]]
"""From the good edits' entries and the photographs that calibrate, to a test of which entries are rejected."""

photographs = cache(cases.photographs)


@cache
def edits(kind: str, drift: bool) -> Tensor:
    if drift:
        return cases.drifted(edits(kind, False), seed=1)
    return photographs()[1] if kind == GOOD else cases.faulty(kind, photographs()[1])


def audited(auditor: cw.Auditor, source: Tensor, edited: Tensor, **options: object) -> cw.Verdict:
    return cw.Verdict.cat([auditor(*pair, **options) for pair in zip(source.split(10), edited.split(10), strict=True)])


def measured(auditor: cw.Auditor) -> Table:
    """Grades or, for the adaptive loss, every role's errors (M,6). An invalid pair's are infinite."""
    table = {}
    for case in ((kind, drift) for kind in (GOOD, *cases.FAULTS) for drift in DRIFTS):
        verdict = audited(auditor, photographs()[0], edits(*case), diagnostics=scales.are_fitted(auditor.loss))
        values = verdict.errors.excess if scales.are_fitted(auditor.loss) else verdict.grade
        table[case] = values.numpy().copy()
        table[case][~verdict.valid.numpy()] = np.inf
    return table


def by_grade(good: list[np.ndarray], chosen: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    threshold = calibration.conformal_threshold(np.max(good, 0)[chosen].tolist(), None, COVERAGE)
    return lambda grades: grades > threshold


def by_errors(auditor: cw.Auditor, good: list[np.ndarray], chosen: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The calibration of `Auditor.calibrate`, on errors that were measured once."""
    samples = [scales.ScaleSample(excess, photographs()[0].shape[1:]) for each in good for excess in each[chosen]]
    loss, threshold, _ = scales.calibrated(
        auditor.settings, [], samples, units=chosen.tolist() * len(good), owners=[], actions=(), coverage=COVERAGE
    )
    factors = np.divide(auditor.loss.scales, loss.scales)
    return lambda excess: (excess.max(1) * factors).max(1) > threshold


def rejected(table: Table, judge: Judge, orders: Sequence[np.ndarray], *, count: int, joint: bool = False) -> Table:
    """The share of each case that is rejected. In each order, the first `count` photographs calibrate."""
    shares: dict[tuple[str, bool], list[float]] = {case: [] for case in table}
    for order in orders:
        for drifts in [DRIFTS] if joint else [[drift] for drift in DRIFTS]:
            rejects = judge([table[GOOD, drift] for drift in drifts], order[:count])
            for case in (case for case in table if case[1] in drifts):
                shares[case].append(rejects(table[case][order[count:]]).mean())
    return {case: np.mean(each) for case, each in shares.items()}


def over_splits(table: Table, judge: Judge, joint: bool = False) -> Table:
    orders = [np.random.default_rng(seed).permutation(len(photographs()[0])) for seed in range(SPLITS)]
    return rejected(table, judge, orders, count=CALIBRATING, joint=joint)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def print_shares(rows: Iterator[tuple[str, Table]]) -> None:
    print_header("Method", *map(str.capitalize, cases.FAULTS), "Mean", "Good edits rejected")
    for name, shares in rows:
        shares |= {("mean", drift): np.mean([shares[kind, drift] for kind in cases.FAULTS]) for drift in DRIFTS}
        columns = (*cases.FAULTS, "mean", GOOD)
        print_row(name, *(", ".join(f"{shares[kind, drift]:.3f}" for drift in DRIFTS) for kind in columns))


def faults() -> Iterator[tuple[str, Table]]:
    auditor = cw.Auditor(**presets.latent_design(), threshold=1)
    table, judge = measured(auditor), partial(by_errors, auditor)
    yield "Aligned, adaptive", over_splits(table, judge)
    yield "… one calibration for both, as the preset has", over_splits(table, judge, joint=True)
    in_order = [np.arange(len(photographs()[0]))]
    yield "… on the last 50 photographs", rejected(table, judge, in_order, count=UNSEEN.start, joint=True)
    for index, kind in enumerate(KINDS):
        others = np.arange(len(KINDS)) != index
        yield f"Without {kind}", over_splits({case: np.where(others, each, 0) for case, each in table.items()}, judge)
    auditor.atlas = cw.atlas.identity()
    yield "Without the alignment", over_splits(measured(auditor), judge)


def peers() -> Iterator[tuple[str, Table]]:
    """PSNR and SSIM put pairs in the same order as the RMSE and the dissimilarity of the whole picture."""
    identity, whole, cells = cw.atlas.identity(), cw.grid(1), cw.grid(*presets.LATENT_GRID)
    for name, design in {
        "PSNR": (identity, whole, "rmse"),
        "SSIM": (identity, whole, "dssim"),
        "RMSE, worst role": (identity, cells, "rmse"),
        "Aligned, RMSE, worst role": (cw.atlas.aligned(), cells, "rmse"),
        "ResNet-18 features, worst role": (identity, cells, "features:timm/resnet18.a1_in1k"),
    }.items():
        with torch.no_grad():
            yield name, over_splits(measured(cw.Auditor(*design, threshold=1)), by_grade)


@cache
def held_out_auditor() -> cw.Auditor:
    return calibrated(*(images[: UNSEEN.start] for images in photographs()))


def inversions() -> None:
    source = photographs()[0]
    print_header("Before the autoencoder", "Latent noise", "Pairs", "Rejected", "Rejected with drift", "Median grade")
    for (kind, noise), (numbers, decoded) in cases.inversions(source).items():
        verdicts = [audited(held_out_auditor(), source[numbers], each) for each in (decoded, cases.drifted(decoded, 2))]
        counts = (int((~each.accepted).sum()) for each in verdicts)
        print_row(kind, noise, len(numbers), *counts, f"{verdicts[0].grade.median():.2f}")


@cache
def published_pairs(folder: str) -> list[dict[str, Tensor]]:
    manifest = public_data() / "edits" / folder / "pairs.csv"
    return list(cw.scoring.Pairs(manifest, mask_marks=MASKS[folder], resize=True))


def mask_shapes(side: int) -> Tensor:
    """(N,1,H,W): the largest connected part of each published mask, if it is under 45% of the picture."""
    shapes = []
    for folder in filter(MASKS.get, MASKS):
        for pair in published_pairs(folder):
            labels, _ = ndimage.label(interpolate(pair["free"][None, None].float(), (side, side), mode="area")[0] > 0.5)
            shapes.append(torch.from_numpy(labels == 1 + np.bincount(labels.ravel())[1:].argmax()))
    return torch.stack([shape for shape in shapes if shape.float().mean() < 0.45])


def second_changes(areas: Tensor) -> Tensor:
    """For each area, a square of 19 pixels that lies at least 20 from it and 10 from the border."""
    random, squares = np.random.default_rng(0), torch.zeros_like(areas)
    for area, square in zip(areas[:, 0], squares[:, 0], strict=True):
        distances = ndimage.distance_transform_cdt(~area.numpy())[20:-20, 20:-20]
        row, column = 20 + random.choice(np.argwhere(distances >= min(30, distances.max())))
        square[row - 9 : row + 10, column - 9 : column + 10] = True
    return squares


def finding() -> None:
    """The intended edit fills its area with another photograph, and the second change with a third."""
    source, decoded = (images[UNSEEN] for images in photographs())
    dice, shapes = cases.Dice(source, seed=3), mask_shapes(source.shape[3])
    row, column = (dice.between(0.35, 0.65) * dice.side for _ in range(2))
    ellipses = torch.hypot((dice.rows - row) / 52, (dice.columns - column) / 72) < 1
    print_header("Area", "Drift", "Median overlap", "Good edits accepted", "Second change found")
    masks = shapes[torch.arange(len(source)) % len(shapes)]
    for name, areas in {"an ellipse": ellipses, f"{len(shapes)} published masks": masks}.items():
        good = torch.where(areas, decoded.roll(1, 0), decoded)
        bad = torch.where(second_changes(areas), decoded.roll(2, 0), good)
        for drift in DRIFTS:
            *both, true = (cases.drifted(each, seed=4) if drift else each for each in (good, bad, areas.float()))
            first, second = (audited(held_out_auditor(), source, each, free="find") for each in both)
            true = true[:, 0] > 0.5
            overlap = (first.free & true).sum((1, 2)) / (first.free | true).sum((1, 2))
            figures = overlap.quantile(0.5), first.accepted.float().mean(), (~second.accepted).float().mean()
            print_row(name, "yes" if drift else "no", *(f"{each:.2f}" for each in figures))


def published() -> None:
    """The real outputs that the preset accepts."""
    print_header("Editor", "Pairs", "With masks", "… and a margin of 4", '"find"', "… and a `max_free` of 0.95")
    for folder, marks in MASKS.items():
        pairs = published_pairs(folder)
        source, edited, masks = ([pair.get(name) for pair in pairs] for name in ("source", "edited", "free"))
        counts = [
            int(cw.Auditor.preset("latent", **settings)(source, edited, free=free).accepted.sum())
            if marks or free == "find"
            else "–"
            for free, settings in [(masks, {}), (masks, {"free_margin": 4}), ("find", {}), ("find", {"max_free": 0.95})]
        ]
        print_row(folder, len(pairs), *counts)


PARTS = {
    "faults": lambda: print_shares(faults()),
    "peers": lambda: print_shares(peers()),
    "inversions": inversions,
    "finding": finding,
    "published": published,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
