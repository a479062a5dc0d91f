"""Losses beyond pixels. Each gives a map of dissimilarity, which the cost kernel pools role by role."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from cwtorch import storage
from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of, shares
from cwtorch.checks import described, names_of, number
from cwtorch.errors import InputError
from cwtorch_kernels.features.op import feature_distance_op
from cwtorch_kernels.ssim.op import dissimilarity_op
from cwtorch_kernels.ssim.reference import blur

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _learning(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _mended(images: Tensor) -> tuple[Tensor, Tensor]:
    """(B,C,H,W) with 0 for what is not finite, so that gradients stay finite; and NaN (B,H,W) at those pixels."""
    return images.nan_to_num(0, 0, 0), (images.detach() * 0).sum(1)


class Perceptual(ABC):
    squared: ClassVar[bool] = False
    """Whether a cost is the root of a role's mean, and not the mean itself."""

    @abstractmethod
    def maps(
        self, edited: Tensor, groups: Iterable[Tensor], keep: Tensor | None, value_range: Range, dtype: torch.dtype
    ) -> Iterator[Tensor]:
        """For each group of witnesses (B,q,C,H,W), maps (B,q,H,W) that depend on the pixels `keep` alone."""


class Structural(Perceptual):
    """`loss="dssim"`."""

    def maps(
        self, edited: Tensor, groups: Iterable[Tensor], keep: Tensor | None, value_range: Range, dtype: torch.dtype
    ) -> Iterator[Tensor]:
        if keep is None:  # the window is separable, and so is its weight inside a rectangle
            height, width = edited.shape[2:]
            down, across = (blur(edited.new_ones(1, 1, 1, size, dtype=dtype))[0, 0] for size in (height, width))
            norms = (blur(down.new_ones(1, 1, 1, 1))[0] / down.T / across).contiguous()
        else:
            norms = torch.where(keep, 1 / blur(keep[:, None].to(dtype))[:, 0], 0)
        for witnesses in groups:
            levels = [*scale_of(edited, value_range), *scale_of(witnesses, value_range)]
            yield dissimilarity_op(edited, witnesses, norms, levels)


class FeatureDistance(Perceptual):
    """A loss: the distance between the feature maps that a frozen module gives for the edit and for the witness.

    Feature vectors are scaled to length 1 at each place. A role's cost is half the root mean square of their
    distance, over its pixels and over the layers, so it lies in [0, 1]. Pixels that are not audited are painted grey
    in both images first, so they change nothing.

    Args:
        backbone: any module that takes (B,C,H,W). It is copied, so later training or `.half()` has no effect.
        layers: names of submodules whose (B,C,H,W) outputs are compared; later ones are not run. By default, the
            module's own output: a map, or a list or dict of maps.
        mean, std: per channel, for images from 0 to 1. Grey images are repeated to match. By default, ImageNet's if
            the first convolution takes three channels, and otherwise the images go in as they are.

    >>> import cwtorch as cw
    >>> loss = FeatureDistance(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.ReLU()))
    >>> image = torch.rand(1, 3, 16, 16)
    >>> cw.regional_costs(image, image[:, None], cw.grid(1, 2), loss)
    tensor([[[0., 0.]]])
    """

    squared = True

    def __init__(
        self,
        backbone: torch.nn.Module,
        layers: Sequence[str] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        if not isinstance(backbone, torch.nn.Module):
            raise InputError(f"backbone was {described(backbone)}. Pass a torch.nn.Module.")
        if mean is None and std is None:
            first = next((each for each in backbone.modules() if isinstance(each, torch.nn.Conv2d)), None)
            mean, std = IMAGENET if first is not None and first.in_channels == 3 else ((0,), (1,))
        if not isinstance(mean, Sequence) or not isinstance(std, Sequence) or not 0 < len(mean) == len(std):
            raise InputError(f"mean was {mean!r} and std {std!r}. Pass two lists with one number for each channel.")
        self.mean = tuple(number("mean", each, -1e6, 1e6) for each in mean)
        self.std = tuple(number("std", each, 1e-6, 1e6) for each in std)
        self.layers = None if layers is None else names_of("layers", layers)
        with torch.inference_mode(False):
            module = copy.deepcopy(backbone).float().eval().requires_grad_(False)
        if self.layers is not None:
            from torchvision.models.feature_extraction import create_feature_extractor

            try:
                module = create_feature_extractor(module, list(self.layers)).eval()
            except Exception as error:  # tracing runs the user's code, which may raise anything
                raise InputError(
                    f"layers was {layers!r}, which cannot be taken from the backbone ({error}). Pass names from "
                    "backbone.named_modules(), or a module that returns the maps itself and no layers."
                ) from error
        self._weights = storage.fingerprint({}, module.state_dict())
        self._modules = {next(iter(module.state_dict().values()), torch.empty(0)).device: module}

    def __repr__(self) -> str:
        return f"FeatureDistance(layers={self.layers})"

    def _features(self, images: Tensor, keep: Tensor | None, value_range: Range) -> tuple[list[Tensor], Tensor | float]:
        """The maps, coarsest first; and NaN at the pixels that are not finite."""
        if len(self.mean) not in (1, images.shape[1]) and images.shape[1] != 1:
            raise InputError(
                f"the images have {images.shape[1]} channels, and mean has {len(self.mean)}. Make them agree."
            )
        if images.device not in self._modules:
            with torch.inference_mode(False):
                self._modules[images.device] = copy.deepcopy(next(iter(self._modules.values()))).to(images.device)
        images, holes = _mended(images) if _learning(images) else (images, 0.0)
        images = shares(images, value_range, torch.float32)
        images = images if keep is None else torch.where(keep[:, None], images, 0.5)
        planes = images.expand(-1, len(self.mean), -1, -1).unbind(1) if len(self.mean) > 1 else [images]
        scaled = [(plane - mean) / std for plane, mean, std in zip(planes, self.mean, self.std, strict=True)]
        with torch.autocast(images.device.type, enabled=False):
            output = self._modules[images.device](torch.stack(scaled, 1) if len(scaled) > 1 else scaled[0])
        maps = output.values() if isinstance(output, Mapping) else output if isinstance(output, Sequence) else [output]
        if not maps or not all(isinstance(each, Tensor) and each.dim() == 4 for each in maps):
            raise InputError(
                f"the backbone gave {', '.join(map(described, maps)) or 'nothing'}. Pass layers=[...] that name maps "
                "of shape (B,C,H,W), such as 'layer1' of a ResNet."
            )
        return sorted((each.float() for each in maps), key=lambda each: each.shape[2] * each.shape[3]), holes

    def maps(
        self, edited: Tensor, groups: Iterable[Tensor], keep: Tensor | None, value_range: Range, dtype: torch.dtype
    ) -> Iterator[Tensor]:
        def stretched(coarse: Tensor, size: Sequence[int]) -> Tensor:
            return interpolate(coarse, tuple(size), mode="nearest-exact")

        own, own_holes = self._features(edited, keep, value_range)
        for witness in (each for group in groups for each in group.unbind(1)):
            theirs, holes = self._features(witness, keep, value_range)
            learning = _learning(edited, witness)
            distance = feature_distance_op.reference if learning else feature_distance_op
            layers = [distance(*pair)[:, None] for pair in zip(own, theirs, strict=True)]
            total = reduce(lambda coarse, fine: stretched(coarse, fine.shape[2:]) + fine, layers) / len(layers)
            whole = stretched(total.to(dtype), edited.shape[2:])
            yield (whole[:, 0] + own_holes + holes)[:, None] if learning else whole

    def state(self) -> dict[str, Any]:
        """JSON that identifies the loss. The weights are there as a hash."""
        return {"layers": self.layers, "mean": self.mean, "std": self.std, "weights": self._weights}

    @classmethod
    def restore(cls, config: dict[str, Any], backbone: torch.nn.Module | None) -> "FeatureDistance":
        loss = None if backbone is None else cls(backbone, config["layers"], config["mean"], config["std"])
        if loss is None or loss._weights != config["weights"]:
            raise InputError(
                f"backbone {'is missing' if loss is None else 'has other weights than it had'}, and the threshold "
                "holds for one network only. Pass the module that it was saved with: load(path, backbone=module)."
            )
        return loss
