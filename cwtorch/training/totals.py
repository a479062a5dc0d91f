"""Adds a verdict to the running sums of `AuditMetric`, in place."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cwtorch.audit import Verdict
from cwtorch_kernels.dispatch import eager

FIELDS = ("count", "valid", "accepted", "local", "patchwork", "grade", "requested", "repair")
"""The first sums. One for each role follows them."""


def _fields(verdict: Verdict) -> list[Any]:
    requested = verdict.grade if verdict.requested is None else verdict.requested
    return [verdict.valid, verdict.accepted, verdict.local, verdict.grade, requested, verdict.repair, verdict.blocked]


@torch.no_grad()
def in_torch(totals: Tensor, verdict: Verdict, keep: Tensor | None) -> None:
    valid, accepted, local, grade, requested, repair, blocked = _fields(verdict)
    keep = torch.ones_like(valid) if keep is None else keep
    counted = valid & keep & (requested < torch.inf)
    columns = [valid, accepted, local <= verdict.threshold, verdict.patchwork, grade, requested, repair]
    rows = torch.cat([torch.stack(columns, 1), blocked], 1)
    totals[1 : 1 + rows.shape[1]] += torch.where(counted[:, None], rows, 0).sum(0, dtype=totals.dtype)
    totals[0] += keep.sum()


def _loop(
    totals: Any,
    threshold: Any,
    keep: Any,
    valid: Any,
    accepted: Any,
    local: Any,
    grade: Any,
    requested: Any,
    repair: Any,
    blocked: Any,
) -> None:
    limit = grade.dtype.type(threshold)
    for pair in range(len(valid)):
        if keep is not None and not keep[pair]:
            continue
        totals[0] += 1
        if valid[pair] and requested[pair] < torch.inf:
            totals[1] += 1
            totals[2] += accepted[pair]
            totals[3] += local[pair] <= limit
            totals[4] += local[pair] <= limit < grade[pair]
            totals[5] += grade[pair]
            totals[6] += requested[pair]
            totals[7] += repair[pair]
            for role in range(blocked.shape[1]):
                totals[8 + role] += blocked[pair, role]


@cache
def _compiled() -> Callable[..., None]:
    from cwtorch_kernels.jit import kernel

    return kernel(_loop)


def accumulate(totals: Tensor, verdict: Verdict, keep: Tensor | None) -> None:
    """On the CPU this is one Numba loop, because a dozen torch calls take half as long as a small audit."""
    if not (totals.is_cpu and eager()) or verdict.grade.requires_grad:
        in_torch(totals, verdict, keep)
        return
    arrays = [field.numpy() for field in _fields(verdict)]
    _compiled()(totals.numpy(), verdict.threshold, None if keep is None else keep.numpy(), *arrays)
