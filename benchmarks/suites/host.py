"""The host's share of a repeated call on the CUDA route, with no GPU. A sample is 1,000 calls, so ms read as µs a call.

cwtorch runs on CPU tensors up to the driver call, which `absent_gpu.py` stubs; its time does not depend on their size.
`torch.compile` cannot be stubbed like that. It runs its CPU code on the same tiny input, where the work is a few µs and
is one call, against several launches on a GPU. So its figure is below what it would spend on a GPU's host.
"""

from functools import partial

import torch

import cwtorch as cw
from benchmarks import peers
from benchmarks.absent_gpu import AbsentGPU
from benchmarks.harness import Contest
from benchmarks.suites import training

CALLS, SHAPE = 1000, (2, 1, 8, 8)


def repeated(call):
    for _ in range(CALLS):
        call()


def plain_audit(source, edited, free):
    return peers.select(training.torch_costs(source, edited, free), training.THRESHOLD, 0)


def plain_loss(source, edited, free):
    return training.torch_costs(source, edited, free).amax(2).amin(1).mean()


def audit(masked=False, read=False):
    auditor, source, edited, free = training.inputs(SHAPE, "cpu", masked)
    ours, theirs = (
        partial(auditor, source, edited, free=free),
        partial(peers.compiled(plain_audit), source, edited, free),
    )
    return (lambda: ours().accepted) if read else ours, theirs


def update():
    auditor, source, edited, _ = training.inputs(SHAPE, "cpu", False)
    metric, compiled = cw.training.AuditMetric(auditor), peers.compiled(training.torch_totals)
    totals = compiled(source, edited, None)
    return partial(metric.update, source, edited), lambda: totals.add_(compiled(source, edited, None))


def loss():
    auditor, source, edited, _ = training.inputs(SHAPE, "cpu", False)
    edited.requires_grad_()

    def gradient(loss):
        return lambda: torch.autograd.grad(loss(source, edited, free=None), edited)

    return gradient(cw.training.WitnessLoss(auditor)), gradient(peers.compiled(plain_loss))


def contest(build, device):
    (ours, theirs), gpu = build(), AbsentGPU(record=False)

    def stubbed():
        with gpu.as_backend():
            repeated(ours)

    return Contest(stubbed, {}, floors={"torch.compile, on the CPU": partial(repeated, theirs)})


CASES = {
    "host: audit, 1,000 calls": partial(contest, audit),
    "host: audit, reading accepted, 1,000 calls": partial(contest, partial(audit, read=True)),
    "host: audit with a mask, 1,000 calls": partial(contest, partial(audit, masked=True)),
    "host: update, 1,000 calls": partial(contest, update),
    "host: loss and gradient, 1,000 calls": partial(contest, loss),
}
