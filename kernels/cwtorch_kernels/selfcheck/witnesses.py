"""Problems for the ops behind label maps, projection, convex atlases and perceptual losses."""

from collections.abc import Iterator

import torch

from cwtorch_kernels.boxes.op import LABEL_BOXES
from cwtorch_kernels.costs.reference import pixel_errors, pool
from cwtorch_kernels.features.op import FEATURE_DISTANCE
from cwtorch_kernels.gram.op import GRAM
from cwtorch_kernels.screen.op import SCREEN
from cwtorch_kernels.selfcheck.problem import Problem, Rand, some_roles
from cwtorch_kernels.ssim.op import DISSIMILARITY, DISSIMILARITY_BACKWARD
from cwtorch_kernels.ssim.reference import blur


def _screen(roles: str, loss: str, dtype: torch.dtype, rand: Rand) -> Problem:
    witnesses, candidates = (rand(*size, 2, 9, 13).to(dtype) for size in ((2, 3), (40,)))
    members, boxes, _, _ = some_roles(roles, 2, 9, 13, rand)
    keep = None if roles == "grid" else rand(2, 9, 13) < 0.8
    gaps = (candidates[:2, None] - witnesses) * (1 if keep is None else keep[:, None, None])
    typical = torch.stack([pool(pixel_errors(gap, loss), members, 6, loss == "max") for gap in gaps.unbind(1)], 1)
    witnesses[0, 1, 0, 0, :5] = candidates[3, 1, 8, :5] = torch.nan
    limits, order = typical[..., None] * typical.new_tensor([0.95, 1.05]), rand(2, 6).argsort(1)
    tensors = witnesses, candidates, members, boxes, keep, limits, order
    return Problem(f"screen: {roles}, {loss}", SCREEN, tensors, {"loss": loss, "exceptions": 2})


def problems(rand: Rand) -> Iterator[Problem]:
    yield Problem("label boxes", LABEL_BOXES, (some_roles("labels", 3, 19, 43, rand).members,), {"count": 6})
    yield _screen("grid", "rmse", torch.float32, rand)
    yield _screen("labels", "max", torch.float32, rand)
    yield _screen("weights", "mae", torch.float64, rand)

    edited, images, ranges = rand(2, 2, 13, 27), (255 * rand(2, 9, 2, 13, 27)).byte(), (0.0, 1.0, 0.0, 255.0)
    for roles, count, split in [("labels", 9, False), ("weights", 1, True)]:
        members, boxes, _, _ = some_roles(roles, 2, 7, 19, rand)
        tensors = edited[..., :7, :19], images[:, :count, :, :7, :19], members, boxes, rand(2, 7, 19) < 0.8
        yield Problem(f"Gram matrices: {roles}", GRAM, tensors, {"split": split, "ranges": ranges})

    keep = (rand(2, 1, 13, 27) < 0.9).double()
    inputs = edited.double(), images[:, :2], torch.where(keep > 0, 1 / blur(keep), 0)[:, 0]
    inputs[0][1, 0, 3, :3] = torch.nan
    yield Problem("dissimilarity", DISSIMILARITY, inputs, {"ranges": ranges})
    slopes, constants = rand(2, 2, 13, 27).double(), {"ranges": ranges, "both_sides": True}
    yield Problem("gradients: dissimilarity", DISSIMILARITY_BACKWARD, (slopes, *inputs), constants)
    maps = rand(2, 21, 5, 9), rand(2, 21, 5, 9) * (rand(2, 1, 5, 9) < 0.8)
    yield Problem("feature distances", FEATURE_DISTANCE, maps, {})
