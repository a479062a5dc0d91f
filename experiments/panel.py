"""The paper's 100-digit panel, from audit to bound. `python -m experiments.panel`.

The paper does not give its feature. Ours is a digit's slant, in the seven classes of `slant_class`, and the query is
the chance that a rotation raises it. The coupling is between the panel's 100 sources and 100 edits, each of mass
1/100, so the relation is the set of accepted image pairs and the hidden truth is the matching that made the edits.
"""

import torch

import cwtorch as cw
from benchmarks import mnist
from benchmarks.peers import rotated
from benchmarks.problems import ANGLES, coherent
from experiments.rotations import CALIBRATION, calibrated

SLANT_CUTS = torch.tensor([-25.0, -15, -5, 5, 15, 25])


def slant_class(images: torch.Tensor) -> torch.Tensor:
    """The lean to the right of the bright pixels, from their second moments, cut every 10 degrees."""
    ink, steps = (images[:, 0] - 0.2).clamp(min=0), torch.arange(28.0)
    ink = ink / ink.sum((1, 2), keepdim=True)
    y, x = (steps - (ink.sum(axis) * steps).sum(1, keepdim=True) for axis in (2, 1))
    lean = torch.einsum("nyx,ny,nx->n", ink, y, x) / (ink.sum(2) * y**2).sum(1)
    return torch.bucketize(torch.rad2deg(torch.atan(-lean)), SLANT_CUTS)


def main() -> None:
    torch.manual_seed(0)
    (train, train_labels), (test, labels) = mnist.load("train"), mnist.load("test")
    fitting, held_out = torch.randperm(len(train))[: 2 * CALIBRATION].chunk(2)
    auditor = calibrated(train[fitting] / 255, 4)
    violated = ~auditor(train[held_out], coherent(rotated(train[held_out] / 255, ANGLES))).accepted

    sources = torch.cat([test[labels == digit][:10] for digit in range(10)]) / 255
    edits = coherent(rotated(sources, ANGLES))
    relation = cw.project(auditor, sources, edits, range(100), range(100))
    payoff, uniform = (slant_class(edits) > slant_class(sources)[:, None]).double(), [0.01] * 100
    truth, deficiency = float(payoff.diag().mean()), float(cw.hall_deficiency(uniform, uniform, relation).mass)
    print(f"The relation holds {len(relation) / 100**2:.4f} of pairs (paper: 0.0097), and lacks mass {deficiency:.2f}.")
    print(f"The hidden paired value is {truth:.4f} (paper: 0.2100).\n")

    pooled = cw.bounds.calibrate_budget(violated)
    by_digit = cw.bounds.calibrate_budget(
        violated, strata=train_labels[held_out], weights=dict.fromkeys(range(10), 0.1)
    )
    print("| Restriction | Budget | Interval | Holds the truth | Paper |\n" + "|---" * 5 + "|")
    for name, allowed, budget, paper in [
        ("none", None, 0.0, "[0.0600, 0.8200]"),
        ("hard support", relation, 0.0, "infeasible"),
        ("the paper's declared budget", relation, 0.08, "[0.1517, 0.2600]"),
        ("the paper's stratified budget", relation, 0.12, "[0.1183, 0.2975]"),
        ("budget calibrated, pooled", relation, pooled.mass, ""),
        ("budget calibrated by digit", relation, by_digit.mass, ""),
    ]:
        found = cw.sharp_bounds(uniform, uniform, payoff, allowed, budget, on_infeasible="flag")
        holds = "yes" if found.lower - 1e-9 <= truth <= found.upper + 1e-9 else "no"
        interval = f"[{found.lower:.4f}, {found.upper:.4f}] | {holds}" if found.feasible else "infeasible | "
        print(f"| {name} | {budget:.4f} | {interval} | {paper} |")


if __name__ == "__main__":
    main()
