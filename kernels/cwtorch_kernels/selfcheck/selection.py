"""Problems for the ops that read a table of costs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cwtorch_kernels.loss.op import REDUCE_GRADES, SMOOTH_GRADES
from cwtorch_kernels.prune.op import PLAN_ROUND
from cwtorch_kernels.select.fields import TOTALS
from cwtorch_kernels.select.op import ADD_TO_TOTALS, SELECT_WITNESS
from cwtorch_kernels.selfcheck.problem import Problem, Rand

PAIRS = 10


def _table(count: int, roles: int, dtype: torch.dtype, rand: Rand) -> Tensor:
    """With ties, broken witnesses, a broken pair and one that is out of range."""
    table = (rand(PAIRS, count, roles) * roles).floor().to(dtype) / roles
    table[1, 0, 3], table[2, :, 2], table[3, 1, 1], table[4, 1, 4] = torch.nan, torch.inf, -1, -torch.inf
    return table


def _scope(count: int, roles: int, dtype: torch.dtype, rand: Rand) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """support, pixels, least_pixels and allowed; with unusable witnesses, an empty pair and an unknown action."""
    support, pixels = (rand(PAIRS, count, roles) < 0.8).to(dtype), (50 * rand(PAIRS, count, 3)).int()
    allowed = rand(PAIRS, count) < 0.6
    support[0, 0, 1:], pixels[5], allowed[6] = 0, 0, False
    return support, pixels, torch.tensor([40], dtype=torch.int32), allowed


def _sources(rand: Rand) -> Tensor:
    """One is miniature. Others only start dark, are flat, or are dark in whole steps."""
    source = rand(PAIRS, 2, 9, 40)
    source[7:] /= 255
    source[8, 1, 8, 39], source[9], source[0] = 0.5, 0.001, source[0].round() / 255
    return source


def _selections(
    count: int, roles: int, exceptions: int, dtype: torch.dtype, plain: bool, rand: Rand
) -> Iterator[Problem]:
    table, name = _table(count, roles, dtype, rand), f"{count}×{roles}, {exceptions} exceptions, {str(dtype)[6:]}"
    scope = (None,) * 4 if plain else _scope(count, roles, dtype, rand)
    reasons, diagnostics = None if plain else 7 * (rand(PAIRS) < 0.1).byte(), dtype == torch.float32
    totals = rand(len(TOTALS) + roles + 1).double() if diagnostics else None
    counted = rand(PAIRS) < 0.8 if diagnostics and not plain else None
    decision = {"threshold": 0.9, "exceptions": exceptions, "diagnostics": diagnostics}
    constants = {**decision, "locate": not plain, "area": 150, "miniature": (0.0, 1.5 / 255, 1 / 65535)}
    tensors = table, *scope, reasons, _sources(rand), totals, counted
    yield Problem(f"selection: {name}", SELECT_WITNESS, tensors, constants, changes=(7,))
    if diagnostics and not plain:
        found = SELECT_WITNESS.reference(*tensors[:7], None, None, **constants)
        columns = totals, counted, found.reason, found.grade, found.requested, found.local, found.repair, found.blocked
        yield Problem(f"totals: {name}", ADD_TO_TOTALS, columns, {"threshold": 0.9}, changes=(0,))

    # Only the last round leaves a kernel no choice.
    read = torch.where(rand(PAIRS, count, 1) < 0.4, 1, 1 + 3 * (rand(*table.shape) < 0.7)).byte()
    constants = {**decision, "loss": "rmse", "probe_step": 4, "last": True}
    bounds = table if scope[0] is None else torch.where(scope[0] > 0, table, 0)
    yield Problem(f"pruning: {name}", PLAN_ROUND, (bounds, read, *scope), constants)
    if not exceptions:
        constants = {"exceptions": 0, "temperature": 0.1}
        yield Problem(f"smoothed grades: {name}", SMOOTH_GRADES, (table, scope[0], scope[3]), constants)


def problems(rand: Rand) -> Iterator[Problem]:
    yield from _selections(5, 16, 0, torch.float32, True, rand)
    yield from _selections(9, 6, 0, torch.float32, False, rand)
    yield from _selections(11, 700, 3, torch.float32, False, rand)
    yield from _selections(3, 61, 25, torch.float64, False, rand)
    for reduction, pairs in [("mean", 1500), ("none", 5)]:
        grades, reason = rand(pairs), torch.zeros(pairs, dtype=torch.uint8)
        grades[:2], reason[0], reason[1] = torch.inf, 4, 4 if reduction == "mean" else 1
        tensors = grades, reason, rand(pairs) < 0.9 if reduction == "mean" else None
        yield Problem(f"loss: {reduction}", REDUCE_GRADES, tensors, {"hinge": 0.3, "reduction": reduction})
