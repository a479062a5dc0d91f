"""Holds a backend's kernels to the references, on a fixed set of awkward problems."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.boxes.reference import label_boxes
from cwtorch_kernels.certify.reference import certify
from cwtorch_kernels.costs.reference import costs, costs_backward
from cwtorch_kernels.features.reference import feature_distance
from cwtorch_kernels.gram.reference import gram
from cwtorch_kernels.screen.reference import screen
from cwtorch_kernels.ssim.reference import blur, dissimilarity, dissimilarity_backward

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
"""Of a result's error, relative to its largest entry. Integers and flags must be equal."""


class Problem(NamedTuple):
    name: str
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]

    def on(self, backend: str, device: torch.device) -> Any:
        """The result of the kernel in the module `backend`, "cpu" or "cuda"."""
        module = import_module(f"{self.reference.__module__.rpartition('.')[0]}.{backend}")
        moved = [each.to(device) if isinstance(each, Tensor) else each for each in self.arguments]
        return getattr(module, self.reference.__name__)(*moved)

    def errors(self, backend: str, device: torch.device) -> tuple[float, bool]:
        """The largest relative error of the kernel's results, and whether each is within its tolerance."""
        results = [self.on(backend, device), self.reference(*self.arguments)]
        pairs = list(zip(*([each] if isinstance(each, Tensor) else each for each in results), strict=True))
        found = [(_error(ours.cpu(), theirs), TOLERANCE.get(theirs.dtype, 0)) for ours, theirs in pairs]
        return max(error for error, _ in found), all(error <= tolerance for error, tolerance in found)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype or not torch.equal(ours.isfinite(), theirs.isfinite()):
        return torch.inf
    ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (ours, theirs))
    return float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30)) if ours.numel() else 0.0


def _roles(kind: str, pairs: int, height: int, width: int, rand: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """Members and boxes of six roles."""
    labels = (torch.arange(height)[:, None] * 2 // height * 3 + torch.arange(width) * 3 // width).int()[None]
    if kind == "grid":
        return labels, label_boxes(labels, 6)[..., :4]
    labels = torch.where(rand(pairs, height, width) < 0.1, labels - 1, labels).clamp(max=4)  # some in none; one empty
    boxes = label_boxes(labels, 6)[..., :4]
    if kind == "labels":
        return labels, boxes
    masks = labels[:, None] == torch.arange(6)[:, None, None]
    masks[:, 1] |= masks[:, 3]
    boxes[:, 1] = torch.tensor([0, height, 0, width])
    return masks if kind == "masks" else masks * rand(*masks.shape), boxes


def _cost_problems(
    roles: str,
    atlas: str,
    loss: str,
    dtypes: tuple[torch.dtype, torch.dtype],
    shape: tuple[int, int, int],
    extras: str,
    rand: Callable[..., Tensor],
) -> Iterator[Problem]:
    pairs, count, working = 3, 3, torch.promote_types(dtypes[0], torch.float32)
    edited, witnesses = (
        (255 * rand(*size, *shape)).to(dtype) if dtype == torch.uint8 else (2 * rand(*size, *shape) - 1).to(dtype)
        for size, dtype in zip([(pairs,), (pairs, count if atlas == "stored" else 1)], dtypes, strict=True)
    )
    (edit_low, edit_span), (low, span) = ((0.0, 255.0) if dtype == torch.uint8 else (-1.0, 2.0) for dtype in dtypes)
    levels = [span / edit_span, low - edit_low * span / edit_span, low, span]
    warps = None
    if atlas != "stored":
        moves = torch.tensor([[1.0, 0, 0, 0, 1, 0], [1, 0, -3, 0, 1, 2], [1, 0, 9, 0, 1, -1]])
        warps = (moves if atlas == "shifted" else moves + 0.4 * rand(count, 6) - 0.2).to(working)
    if "channels-last" in extras:
        edited, witnesses = (each.movedim(-3, -1).contiguous().movedim(-1, -3) for each in (edited, witnesses))
    members, boxes = _roles(roles, pairs, *shape[1:], rand)
    keep = None
    if roles != "grid" or "free" in extras:
        keep = (rand(pairs, *shape[1:]) < 0.8) & (members >= 0 if members.dim() == 3 else members.amax(1) > 0)
    wanted = rand(pairs, count, 6) < 0.4 if "sparse" in extras else None
    if edited.is_floating_point():
        edited[1, 0, 1, :4] = torch.nan
        edited[2] *= 1 if "sparse" in extras else 9
    types = "/".join(str(each).removeprefix("torch.") for each in dict.fromkeys(dtypes))
    name = ", ".join(filter(None, [roles, atlas, loss, types, extras]))
    images, options = (
        (edited, witnesses, warps, members, boxes, keep),
        (loss, roles == "grid", atlas == "shifted", levels),
    )
    yield Problem(f"costs: {name}", costs, (*images, 1 + rand(len(boxes), 6).to(working), wanted, *options))
    if loss in ("rmse", "mae") and edited.is_floating_point():
        slopes = (rand(pairs, count, 6) * (rand(pairs, count, 1) < 0.7)).to(working)
        yield Problem(
            f"gradients: {name}", costs_backward, (slopes, *images, *options, [True, witnesses.is_floating_point()])
        )


def _screen_problem(roles: str, loss: str, dtype: torch.dtype, rand: Callable[..., Tensor]) -> Problem:
    witnesses, candidates = (rand(*size, 2, 9, 13).to(dtype) for size in ((2, 3), (40,)))
    members, boxes = _roles(roles, 2, 9, 13, rand)
    keep = None if roles == "grid" else rand(2, 9, 13) < 0.8
    ones, levels = torch.ones(1, 6, dtype=dtype), [1.0, 0.0, 0.0, 1.0]
    typical = costs(candidates[:2], witnesses, None, members, boxes, keep, ones, None, loss, False, False, levels)[0]
    typical = typical if loss == "max" else 2 * typical ** (2 if loss == "rmse" else 1)
    witnesses[0, 1, 0, 0, :5] = candidates[3, 1, 8, :5] = torch.nan
    limits, order = typical[..., None] * typical.new_tensor([0.95, 1.05]), rand(2, 6).argsort(1)
    return Problem(
        f"screen: {roles}, {loss}", screen, (witnesses, candidates, members, boxes, keep, limits, order, loss, 2)
    )


def _witness_problems(rand: Callable[..., Tensor]) -> Iterator[Problem]:
    """The ops behind convex atlases and perceptual losses."""
    edited, images, levels = rand(2, 2, 13, 27), (255 * rand(2, 9, 2, 13, 27)).byte(), [0.0, 1.0, 0.0, 255.0]
    for roles, count, split in [("labels", 9, False), ("weights", 1, True)]:
        arguments = (
            edited[..., :7, :19],
            images[:, :count, :, :7, :19],
            *_roles(roles, 2, 7, 19, rand),
            rand(2, 7, 19) < 0.8,
        )
        yield Problem(f"Gram matrices: {roles}", gram, (*arguments, split, levels))
    keep = (rand(2, 1, 13, 27) < 0.9).double()
    inputs = edited.double(), images[:, :2], torch.where(keep > 0, 1 / blur(keep), 0)[:, 0], levels
    inputs[0][1, 0, 3, :3] = torch.nan
    yield Problem("dissimilarity", dissimilarity, inputs)
    yield Problem("gradients: dissimilarity", dissimilarity_backward, (rand(2, 2, 13, 27).double(), *inputs, True))
    yield Problem(
        "feature distances", feature_distance, (rand(2, 21, 5, 9), rand(2, 21, 5, 9) * (rand(2, 1, 5, 9) < 0.8))
    )


def problems() -> Iterator[Problem]:
    """Between them, these reach every branch of every kernel."""
    generator = torch.Generator().manual_seed(0)

    def rand(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    byte, half, brain, single, double = torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64
    for case in [
        ("grid", "stored", "rmse", (single, single), (3, 37, 160), ""),
        ("grid", "warped", "rmse", (single, single), (1, 28, 28), "free"),
        ("grid", "shifted", "peak", (byte, byte), (1, 200, 256), "sparse"),
        ("labels", "stored", "mae", (half, half), (3, 19, 21), "channels-last"),
        ("labels", "warped", "max", (single, byte), (2, 19, 21), ""),
        ("masks", "shifted", "rmse", (brain, byte), (1, 13, 32), "sparse"),
        ("weights", "stored", "rmse", (double, double), (2, 9, 7), ""),
    ]:
        yield from _cost_problems(*case, rand)

    for dtype, (count, roles), exceptions in [(single, (5, 16), 0), (single, (11, 700), 3), (double, (3, 61), 25)]:
        table = (rand(6, count, roles) * roles).floor().to(dtype) / roles  # with ties
        table[1, 0, 3], table[2, :, 2], table[3, 1, 1], table[4, 1, 4] = torch.nan, torch.inf, -1, -torch.inf
        flags = (rand(6, count) < 0.6, rand(6, roles) < 0.8, rand(6) < 0.1) if exceptions else (None, None, None)
        name = f"certify: {count}×{roles}, {exceptions} exceptions, {str(dtype)[6:]}"
        yield Problem(name, certify, (table, *flags, 0.9, exceptions, dtype == single))
    for kind, loss, dtype in [("grid", "rmse", single), ("labels", "max", single), ("weights", "mae", double)]:
        yield _screen_problem(kind, loss, dtype, rand)
    yield from _witness_problems(rand)
    yield Problem("label boxes", label_boxes, (_roles("labels", 3, 19, 43, rand)[0], 6))
