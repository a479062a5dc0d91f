"""The metric, the hook and the loss. A floor's ratio gives a target: bare audit ≥ 1/1.1, U-Net step ≥ 50."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

import cwtorch as cw
from benchmarks import peers
from benchmarks.harness import Contest

SIDE, THRESHOLD = 4, 0.03


class UNet(nn.Module):
    """Three levels of 16, 32 and 64 channels: 118,000 parameters."""

    def __init__(self, channels):
        super().__init__()

        def block(inputs, outputs):
            layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, padding=1)
            return nn.Sequential(*layers, nn.ReLU())

        self.down = nn.ModuleList([block(channels, 16), block(16, 32), block(32, 64)])
        self.up, self.head = nn.ModuleList([block(96, 32), block(48, 16)]), nn.Conv2d(16, channels, 1)

    def forward(self, x):
        skips = []
        for level, block in enumerate(self.down):
            skips.append(x := block(functional.max_pool2d(x, 2) if level else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([functional.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def inputs(shape, device, masked):
    source = torch.rand(shape, device=device)
    edited = peers.shifted(source, 1)[:, 1] + 0.02 * torch.randn_like(source)
    free = None
    if masked:
        free = torch.zeros(shape[0], *shape[2:], dtype=torch.bool, device=device)
        free[:, shape[2] // 3 : shape[2] // 2, shape[3] // 5 : shape[3] // 2] = True
    return cw.Auditor(cw.atlas.shifts(1, border="fill"), cw.grid(SIDE), threshold=THRESHOLD), source, edited, free


def torch_costs(source, edited, free):
    witnesses = peers.shifted(source, 1)
    if free is None:
        return peers.grid_costs(edited, witnesses, SIDE)
    rows, columns = (peers._bands(size, SIDE, edited.device) for size in edited.shape[2:])
    keep = (~free[:, None]).float()
    means = rows @ (peers.squared_errors(edited, witnesses) * keep) @ columns.T
    return (means / (rows @ keep @ columns.T).clamp(min=0.25)).flatten(2).sqrt()


def torch_totals(source, edited, free):
    costs = torch_costs(source, edited, free)
    grade, witness, accepted, _, local, repair = peers.select(costs, THRESHOLD, 0)
    blocked = costs.take_along_dim(witness[:, None, None], 1)[:, 0] > THRESHOLD
    passes = local <= THRESHOLD
    return torch.cat([torch.stack([grade, accepted, passes, passes & ~accepted, repair], 1), blocked], 1).sum(0)


def metric_contest(shape, device, masked=False, hook=False):
    auditor, source, edited, free = inputs(shape, device, masked)
    metric, network = cw.training.AuditMetric(auditor), UNet(shape[1]).to(device, memory_format=torch.channels_last)
    optimiser, compiled = torch.optim.Adam(network.parameters()), peers.compiled(torch_totals)

    def step():
        optimiser.zero_grad()
        functional.mse_loss(network(source), edited).backward()
        optimiser.step()

    def check(_, theirs):
        torch.testing.assert_close(metric.compute()["mean_grade"], theirs[0] / len(source), rtol=1e-3, atol=1e-5)

    product = partial(metric.update, source, edited, free=free)
    if hook:
        editor = nn.Identity()
        editor.forward = lambda source: edited
        cw.training.attach(editor, metric)
        product = partial(editor, source)
    rivals = {"eager": partial(torch_totals, source, edited, free), "compiled": partial(compiled, source, edited, free)}
    floors = {"bare audit": partial(auditor, source, edited, free=free), "U-Net step": step}
    return Contest(product, rivals, check, floors)


def loss_contest(shape, device, masked=False, temperature=0.0):
    auditor, source, edited, free = inputs(shape, device, masked)
    edited.requires_grad_()

    def torch_loss(source, edited, free):
        costs = torch_costs(source, edited, free)
        if not temperature:
            return costs.amax(2).amin(1).mean()
        worst = (costs / temperature).logsumexp(2) - costs.new_tensor(costs.shape[2]).log()
        return -temperature * ((-worst).logsumexp(1) - costs.new_tensor(costs.shape[1]).log()).mean()

    def gradient(loss):
        return lambda: torch.autograd.grad(loss(source, edited, free=free), edited)[0]

    rivals = {"eager": gradient(torch_loss), "compiled": gradient(peers.compiled(torch_loss))}
    check = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-7)
    return Contest(gradient(cw.training.WitnessLoss(auditor, temperature)), rivals, check)


CASES = {
    "update 4×1×28²": partial(metric_contest, (4, 1, 28, 28)),
    "update 128×1×28²": partial(metric_contest, (128, 1, 28, 28)),
    "update 8×3×128²": partial(metric_contest, (8, 3, 128, 128)),
    "update 5×4×75×101, masks": partial(metric_contest, (5, 4, 75, 101), masked=True),
    "hook 128×1×28²": partial(metric_contest, (128, 1, 28, 28), hook=True),
    "hook 8×3×128²": partial(metric_contest, (8, 3, 128, 128), hook=True),
    "loss 128×1×28²": partial(loss_contest, (128, 1, 28, 28)),
    "loss 16×3×256²": partial(loss_contest, (16, 3, 256, 256)),
    "loss 5×4×75×101, masks": partial(loss_contest, (5, 4, 75, 101), masked=True),
    "loss, smoothed 16×3×256²": partial(loss_contest, (16, 3, 256, 256), temperature=0.05),
}
