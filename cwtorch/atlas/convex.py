"""Atlases whose witnesses have continuous parameters, in which their images are linear: (10) and (11)."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Range, Witnesses
from cwtorch.atlas.domains import Array, Domain
from cwtorch.atlas.rendering import shares
from cwtorch.checks import described
from cwtorch.errors import InputError

MAX_PARAMETERS = 128


class Convex(Atlas):
    """Each of the Q witnesses is a stratum: basis images, and a convex set of weights for them.

    Weights apply to images with black at 0 and white at 1, so they do not depend on the value range.
    """

    convex = True
    renders = True
    """Whether `bases` computes images, so that batches must be taken in parts."""
    split: ClassVar[bool] = False
    """Whether each channel has weights of its own, and a plane of ones follows the basis images."""

    def __init__(self, names: Sequence[str], actions: Sequence[str] | None, ignore_saturated: bool) -> None:
        super().__init__(names, actions)
        self.ignore_saturated = bool(ignore_saturated)

    @abstractmethod
    def domains(self, channels: int) -> Sequence[Domain]:
        """Each witness's set of parameters."""

    @abstractmethod
    def parameter_names(self, witness: int, channels: int) -> list[str]: ...

    @abstractmethod
    def bases(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Tensor]:
        """Each witness's basis images (B,K,C,H,W): uint8, or numbers in `value_range`."""

    def cell_size(self, channels: int) -> int:
        planes = 3 if self.split else 1 + max(map(len, self.domains(channels)))
        return 8 * (channels if self.split else 1) * planes**2  # a Gram matrix in float64, and room for copies

    def placement(self, count: int, channels: int) -> Array:
        """(G,planes,count): how `count` parameters weigh the planes of each group of channels."""
        groups = channels if self.split else 1
        return np.eye(count).reshape(-1, groups, count).swapaxes(0, 1)

    def witnesses(
        self, source: Tensor, value_range: Range, dtype: torch.dtype, parameters: Tensor | None = None
    ) -> Iterator[Witnesses]:
        """The witnesses at `parameters` (B,Q,D); by default, at the centre of each domain."""
        (low, high), channels = value_range, source.shape[-3]
        for q, (domain, basis) in enumerate(
            zip(self.domains(channels), self.bases(source, value_range, dtype), strict=True)
        ):
            own = (
                torch.tensor(domain.chart.embedding[None, :, 0])
                if parameters is None
                else parameters[:, q, : len(domain)]
            )
            weights = own.to(dtype).to(source.device).unflatten(1, (-1, channels if self.split else 1))[..., None, None]
            image = weights[:, -1] if self.split else weights.new_zeros(())
            for plane, weight in zip(basis.unbind(1), weights.unbind(1), strict=False):
                image = torch.addcmul(image, shares(plane, value_range, dtype), weight)
            yield Witnesses((image if value_range == (0, 1) else image * (high - low) + low)[:, None])

    def render(self, source: Tensor, value_range: Range = (0, 1), parameters: Tensor | None = None) -> Tensor:
        """Every witness (B,Q,C,H,W) at `parameters` (B,D), such as a verdict's; by default, at its domain's centre."""
        if parameters is not None:
            shape = len(source), max(map(len, self.domains(source.shape[-3])))
            if not isinstance(parameters, Tensor) or parameters.shape != shape:
                raise InputError(f"parameters was {described(parameters)}. Pass a tensor of shape {shape}.")
            parameters = parameters[:, None].expand(-1, len(self.names), -1)
        return torch.cat([group.images for group in self.witnesses(source, value_range, torch.float32, parameters)], 1)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {**super().state()[0], "ignore_saturated": self.ignore_saturated}, {}
