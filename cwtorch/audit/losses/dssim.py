"""Structural dissimilarity as a loss."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of
from cwtorch.audit.losses.base import Loss, WitnessGroup, joined, role_means
from cwtorch_kernels.inputs import Scope
from cwtorch_kernels.ssim.op import dissimilarity
from cwtorch_kernels.ssim.reference import blur


class Dissimilarity(Loss):
    """A role's mean of (1 − SSIM) / 2, with each window cut to the audited pixels."""

    runs_user_code = False

    @property
    def name(self) -> str:
        return "dssim"

    def costs(self, edited: Tensor, groups: Iterable[WitnessGroup], value_range: Range) -> Tensor:
        tables, last_scope = [], None
        for images, scope, _, memo in groups:
            if scope is not last_scope:
                build, last_scope = partial(_window_norms, scope, *edited.shape[2:]), scope
                norms = build() if memo is None else memo.get("window norms", build)
            ranges = *scale_of(edited, value_range), *scale_of(images, value_range)
            tables.append(role_means(dissimilarity(edited, images, norms=norms, ranges=ranges), scope))
        return joined(tables)

    def state(self) -> tuple[Any, dict[str, Tensor]]:
        return self.name, {}


def _window_norms(scope: Scope, height: int, width: int) -> Tensor:
    """(R,H,W): one over the weight of each window's audited pixels, and 0 at the others."""
    if scope.keep is not None:
        return torch.where(scope.keep, 1 / blur(scope.keep[:, None].to(scope.support.dtype))[:, 0], 0)
    # The window is separable, and so is its weight inside a rectangle.
    down, across = (blur(scope.support.new_ones(1, 1, 1, size))[0, 0] for size in (height, width))
    return (blur(down.new_ones(1, 1, 1, 1))[0] / down.T / across).contiguous()
