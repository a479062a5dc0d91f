"""One call of an op, and how a kernel's result is compared with the reference's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.boxes.reference import label_boxes
from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.inputs import Layout

Rand = Callable[..., Tensor]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
"""Of a result's error, relative to its largest entry. Integers and flags must be equal."""


class Problem(NamedTuple):
    name: str
    op: Op[Any]
    tensors: tuple[Tensor | None, ...]
    constants: dict[str, Any]
    changes: tuple[int, ...] = ()
    """The places in `tensors` of those that the op changes, which count as results."""
    view: Callable[[list[Tensor]], list[Tensor]] = list
    """Where the op leaves a kernel some freedom: from results to what must agree."""

    def on(self, backend: str | None, device: torch.device) -> list[Tensor]:
        """The results of the kernel in the module `backend`, "cpu" or "cuda"; with None, of the reference."""
        moved = [
            each if each is None else each.to(device, copy=at in self.changes) for at, each in enumerate(self.tensors)
        ]
        result = self.op.prepare(backend, *moved, **self.constants)(*moved)
        if self.op.fields is not None:
            result = [getattr(result, name) for name in self.op.fields._fields]
        results = [] if result is None else [result] if isinstance(result, Tensor) else list(result)
        return [each.cpu() for each in (*results, *(moved[at] for at in self.changes)) if each is not None]

    def errors(self, backend: str | None, device: torch.device) -> tuple[float, bool]:
        """The largest relative error of the kernel's results, and whether each is within its tolerance."""
        pairs = zip(self.view(self.on(backend, device)), self.view(self.on(None, torch.device("cpu"))), strict=True)
        found = [(_error(ours, theirs), TOLERANCE.get(theirs.dtype, 0)) for ours, theirs in pairs]
        return max(error for error, _ in found), all(error <= tolerance for error, tolerance in found)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype or not torch.equal(ours.isfinite(), theirs.isfinite()):
        return torch.inf
    ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (ours, theirs))
    return float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30)) if ours.numel() else 0.0


def some_roles(kind: str, pairs: int, height: int, width: int, rand: Rand, grid: tuple[int, int] = (2, 3)) -> Layout:
    """A "grid"; or "labels", "masks" or "weights" that follow it roughly, for each of `pairs` images."""
    (rows, columns), count = grid, grid[0] * grid[1]
    row, column = (
        (torch.arange(1, size + 1) * parts - 1) // size for parts, size in ((rows, height), (columns, width))
    )
    labels = (row[:, None] * columns + column).int()[None]
    if kind != "grid":  # some pixels are in no role, and the last role is empty
        labels = torch.where(rand(pairs, height, width) < 0.1, labels - 1, labels).clamp(max=count - 2)
    boxes = label_boxes(labels, count)[..., :4].contiguous()
    if kind in ("grid", "labels"):
        return Layout(labels, boxes, grid if kind == "grid" else ())
    masks = labels[:, None] == torch.arange(count)[:, None, None]
    masks[:, 1] |= masks[:, 3]
    boxes[:, 1] = torch.tensor([0, height, 0, width])
    return Layout(masks if kind == "masks" else masks * rand(*masks.shape), boxes, ())
