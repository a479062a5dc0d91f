"""The paper's editor study (section 8.1) on thin and thick digits, and what `WitnessLoss` does to it.

The digits are a stand-in for Morpho-MNIST, and the paper gives neither model's architecture, so both are ours.
The editors, the witness in their loss, the judging witness and the evaluation each have digits of their own.
"""

import argparse
import time

import numpy as np
import torch
from torch import nn
from torchmetrics.functional.image import structural_similarity_index_measure

import cwtorch as cw
from experiments import digits
from experiments.digits import ACTIONS

EDITOR, TEACHER, JUDGE = slice(0, 4000), slice(4000, 7000), slice(7000, 12000)
"""Training digits. Each witness is fitted on two thirds of its own, and calibrated on the rest."""
WEIGHT = 0.01
"""Of the witness loss, whose unit is the threshold, beside a mean absolute error of about 0.01."""
VARIANTS = {"editor": None, "editor + exact loss": {}, "editor + smoothed hinge": {"temperature": 0.1, "hinge": True}}
PAPER = "The paper, on Morpho-MNIST: SSIM 0.9031 for its editor and 0.8706 for conditional ridge."


class LatentResidualEditor(nn.Module):
    """Encodes a digit, adds a residual that depends on the action to its latent map, and decodes it."""

    def __init__(self, width=32):
        super().__init__()
        half = width // 2
        self.encode = nn.Sequential(nn.Conv2d(1, half, 4, 2, 1), nn.SiLU(), nn.Conv2d(half, width, 4, 2, 1))
        self.action = nn.Embedding(len(ACTIONS), 2 * width)
        self.mix, self.residual = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 1)
        self.decode = nn.Sequential(
            nn.Conv2d(width, 2 * width, 3, padding=1), nn.SiLU(), nn.Conv2d(2 * width, 16, 1), nn.PixelShuffle(4)
        )

    def forward(self, source, action):
        latent = self.encode(source)
        scale, shift = self.action(action)[..., None, None].chunk(2, 1)
        latent = latent + self.residual(nn.functional.silu(self.mix(latent) * (1 + scale) + shift))
        return self.decode(latent)


def requests(data, rows=slice(None)):
    """Source, action and true response for every digit under every action, one action after the other."""
    plain = data["plain"][rows] / 255
    action = torch.arange(len(ACTIONS)).repeat_interleave(len(plain))
    return plain.repeat(len(ACTIONS), 1, 1, 1), action, torch.cat([data[name][rows] for name in ACTIONS]) / 255


def witness(data, rows):
    middle = rows.start + 2 * (rows.stop - rows.start) // 3
    fitting, held_out = slice(rows.start, middle), slice(middle, rows.stop)
    atlas = cw.atlas.PCARidge.fit(data["plain"][fitting], {name: data[name][fitting] for name in ACTIONS})
    source, action, truth = requests(data, held_out)
    return cw.Auditor(atlas, cw.grid(4, 4)).calibrate(source, truth, action=action)


def conditional_ridge(source, action, truth, penalty=1e-3):
    """For each action, ridge regression from the source's pixels to the response's."""
    fits = []
    for index in range(len(ACTIONS)):
        x, y = (each[action == index].flatten(1).double() for each in (source, truth))
        centred = x - x.mean(0)
        gram = centred.T @ centred + penalty * len(x) * torch.eye(x.shape[1])
        weights = torch.linalg.solve(gram, centred.T @ y)
        fits.append((weights.float(), (y.mean(0) - x.mean(0) @ weights).float()))

    def edit(source, action):
        responses = torch.stack([source.flatten(1) @ weights + bias for weights, bias in fits])
        return responses[action, torch.arange(len(action))].view_as(source)

    return edit


def train(source, action, truth, regulariser, seed, steps):
    torch.manual_seed(seed)
    editor = LatentResidualEditor()
    optimiser = torch.optim.Adam(editor.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for rows in torch.randint(len(source), (steps, 64)):
        edited = editor(source[rows], action[rows])
        loss = (edited - truth[rows]).abs().mean()
        if regulariser is not None:
            loss = loss + WEIGHT * regulariser(source[rows], edited, action=action[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return editor


@torch.no_grad()
def evaluate(edit, judge, source, action, truth):
    """SSIM, the worst region's RMSE against the true response, then the judge's figures."""
    metric, ssim, worst = cw.training.AuditMetric(judge), 0.0, 0.0
    for sources, actions, truths in zip(source.split(500), action.split(500), truth.split(500), strict=True):
        edited = truths if edit is None else edit(sources, actions).clamp(0, 1)
        metric.update(sources, edited, action=actions)
        ssim += float(structural_similarity_index_measure(edited, truths, data_range=1.0, reduction="sum"))
        worst += float(cw.regional_costs(edited, truths[:, None], judge.roles).amax(2).sum())
    audit = metric.compute()
    names = ("acceptance", "local_acceptance", "patchwork_rate", "mean_requested")
    return [ssim / len(source), worst / len(source), *(float(audit[name]) for name in names)]


def row(name, runs):
    """The mean over seeds, and half their range."""
    cells = [f"{np.mean(each):.4f}" + f" ± {np.ptp(each) / 2:.4f}" * (len(runs) > 1) for each in np.transpose(runs)]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m experiments.editor", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--digits", type=int, default=6000, help="test digits to evaluate on")
    options, start = parser.parse_args(), time.process_time()
    data = digits.load("train", JUDGE.stop)
    training, test = requests(data, EDITOR), requests(digits.load("test", options.digits))
    teacher, judge = witness(data, TEACHER), witness(data, JUDGE)

    print("| | SSIM | worst-region RMSE | accepted | pass locally | patchworks | mean requested grade |")
    print("|---" * 7 + "|")
    row("true responses", [evaluate(None, judge, *test)])
    row("no edit", [evaluate(lambda source, action: source, judge, *test)])
    row("conditional ridge", [evaluate(conditional_ridge(*training), judge, *test)])
    for name, settings in VARIANTS.items():
        regulariser = None if settings is None else cw.training.WitnessLoss(teacher, **settings)
        editors = (train(*training, regulariser, seed, options.steps) for seed in range(options.seeds))
        row(name, [evaluate(editor, judge, *test) for editor in editors])
    print(f"\n{PAPER}\nThis took {time.process_time() - start:.0f} CPU seconds.")


if __name__ == "__main__":
    main()
