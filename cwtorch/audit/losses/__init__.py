"""Losses: how far a witness is from the edit in each role."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cwtorch.audit.losses.adaptive import Adaptive
from cwtorch.audit.losses.base import Loss, WitnessGroup
from cwtorch.audit.losses.dssim import Dissimilarity
from cwtorch.audit.losses.features import FeatureDistance
from cwtorch.audit.losses.function import ErrorFunction, FunctionLoss
from cwtorch.audit.losses.pixel import PixelLoss
from cwtorch.errors import InputError

__all__ = ["FeatureDistance", "Loss", "LossLike", "WitnessGroup", "as_loss", "restore_loss"]

LossLike = str | Loss | ErrorFunction
ALIASES: dict[str, Loss] = {
    loss.name: loss for loss in (*map(PixelLoss, ("rmse", "mae", "max")), Dissimilarity(), Adaptive())
}


def as_loss(loss: Any) -> Loss:
    """The loss that a name, a `Loss` or a function stands for."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str) and loss in ALIASES:
        return ALIASES[loss]
    if isinstance(loss, str) and loss.startswith("features:"):
        return FeatureDistance(loss.removeprefix("features:"))
    if callable(loss) and not isinstance(loss, type):
        return FunctionLoss(loss)
    raise InputError(
        f"loss was {loss!r}. Pass one of {', '.join(map(repr, ALIASES))}, 'features:MODEL', a cw.Loss, "
        "or a function of (edited, witnesses)."
    )


def restore_loss(
    config: Any, tensors: Mapping[str, Tensor], *, backbone: torch.nn.Module | None, given: LossLike | None
) -> Loss:
    """The inverse of `Loss.state`. A `backbone`, or a loss of the user's own, must be `given` again."""
    if isinstance(config, str):
        return as_loss(config)
    if "scales" in config:
        return Adaptive.restore(config)
    if "weights" in config:
        return FeatureDistance.restore(config, backbone)
    if given is None or as_loss(given).state()[0] != config:
        raise InputError(
            f"loss was {given!r}, but a file cannot hold code, and this auditor was saved with the loss "
            f"{config['name']!r}. Pass it again: load(path, loss=...)."
        )
    return as_loss(given)
