"""The MNIST row of the paper's Table 1: coherent rotations against patchworks. `python -m experiments.rotations`.

Edits are rendered by torchvision, so the audit's own warps are not judged by themselves.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats

import cwtorch as cw
from benchmarks import mnist
from benchmarks.peers import rotated
from benchmarks.problems import ANGLES, coherent, measured

CALIBRATION = 3000


def patchwork(turned: torch.Tensor, roles: cw.Roles) -> torch.Tensor:
    """One random angle for each region, drawn again where all came out equal."""
    angles = torch.zeros(len(turned), len(roles), dtype=torch.int64)
    while (alike := (angles == angles[:, :1]).all(1)).any():
        angles[alike] = torch.randint(turned.shape[1], (int(alike.sum()), len(roles)))
    regions = roles.masks(28, 28)[0].byte().argmax(0)
    return measured(turned.gather(1, angles[:, None, None, regions])[:, 0])


def auroc(true: ArrayLike, false: ArrayLike) -> float:
    """The chance that a patchwork has a higher grade than a true response; ties count half."""
    true, false = np.asarray(true).ravel(), np.asarray(false).ravel()
    ranks = stats.rankdata(np.concatenate([false, true]).astype(float))[: false.size]
    return float((ranks.mean() - (false.size + 1) / 2) / true.size)


def calibrated(sources: torch.Tensor, side: int) -> cw.Auditor:
    auditor = cw.Auditor(cw.atlas.rotations(ANGLES, border="fill"), cw.grid(side, side))
    return auditor.calibrate(sources, coherent(rotated(sources, ANGLES)), coverage=0.975)


def main() -> None:
    train, test = mnist.load("train")[0], mnist.load("test")[0] / 255
    turned, rows = rotated(test, ANGLES), []
    print("| seed | regions | threshold | coherent | patchwork local | patchwork global | AUROC |\n" + "|---" * 7 + "|")
    for seed in range(3):
        for side in (2, 3, 4, 8):
            torch.manual_seed(seed)
            auditor = calibrated(train[torch.randperm(len(train))[:CALIBRATION]] / 255, side)
            good, bad = auditor(test, coherent(turned)), auditor(test, patchwork(turned, auditor.roles))
            shares = [float(each.double().mean()) for each in (good.accepted, bad.local <= bad.threshold, bad.accepted)]
            rows.append([*shares, auroc(good.grade, bad.grade)])
            print(f"| {seed} | {side**2} | {auditor.threshold:.4f} |", *(f"{each:.4f} |" for each in rows[-1]))
    print("| range | | |", *(f"{min(column):.4f}–{max(column):.4f} |" for column in zip(*rows, strict=True)))
    print("| paper | | | 0.9709–0.9777 | 0.9702–0.9804 | 0–0.0018 | 0.9988–1.0000 |")


if __name__ == "__main__":
    main()
