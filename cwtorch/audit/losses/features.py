"""The distance between a network's feature maps as a loss."""

import copy
import os
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import shares
from cwtorch.audit.losses import backbones
from cwtorch.audit.losses.base import Loss, WitnessGroup, joined, prepared, role_means
from cwtorch.checks import described, names_of, number
from cwtorch.errors import InputError
from cwtorch.io import storage
from cwtorch.memo import Memo
from cwtorch_kernels.costs.reference import root
from cwtorch_kernels.dispatch import eager, recorded
from cwtorch_kernels.features.op import feature_distance

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
POOLED_AT_ONCE = 8
"""Witnesses whose maps of distances are held, and then pooled together."""


def _frozen(module: torch.nn.Module) -> torch.nn.Module:
    """Every copy needs this again: a traced module comes back from a copy or a pickle in training mode."""
    return module.eval().requires_grad_(False)


def _by_device(module: torch.nn.Module) -> dict[torch.device, torch.nn.Module]:
    return {next(iter(module.state_dict().values()), torch.empty(0)).device: module}


def _extractor(network: torch.nn.Module, layers: Sequence[Any] | None) -> torch.nn.Module:
    """The network up to its named submodules, whose outputs it gives."""
    if layers is None:
        return network
    from torchvision.models.feature_extraction import create_feature_extractor

    names = names_of("layers", layers)
    try:
        extractor: torch.nn.Module = create_feature_extractor(network, list(names))
    except Exception as error:  # tracing runs the user's code, which may raise anything
        raise InputError(
            f"layers was {layers!r}, which cannot be taken from the backbone ({error}). Pass names from "
            "backbone.named_modules(), or a module that returns the maps itself and no layers."
        ) from error
    return extractor


def _usual_normalisation(network: torch.nn.Module) -> backbones.Normalisation:
    first = next((each for each in network.modules() if isinstance(each, torch.nn.Conv2d)), None)
    if first is None or first.in_channels != 3:
        return (0,), (1,)
    trained = getattr(network, "pretrained_cfg", {})  # timm's
    return (trained["mean"], trained["std"]) if "mean" in trained else IMAGENET


def _stretched(coarse: Tensor, size: Sequence[int]) -> Tensor:
    return interpolate(coarse, tuple(size), mode="nearest-exact")


def _prepared(
    images: Tensor, keep: Tensor | None, value_range: Range, *, outside: Tensor | float = 0.5
) -> tuple[Tensor, Tensor]:
    """`prepared`, but with a bare 0 for the holes if there are none. Only the CPU can tell that without waiting."""
    if keep is None and images.is_cpu and eager():
        values = shares(images, value_range, torch.float32)
        if values.detach().sum().isfinite():
            return values, values.new_zeros(())
    return prepared(images, keep, value_range, torch.float32, outside=outside)


class FeatureDistance(Loss):
    """A loss: the distance between the feature maps that a frozen module gives for the edit and for the witness.

    Feature vectors are scaled to length 1 at each place. A role's cost is half the root mean square of their
    distance, over its pixels and over the layers, so it lies in [0, 1]. Pixels that no witness is judged on are
    painted grey in both images first, so they change nothing. Where only some warps know a pixel, the others show the
    edit there, so the edit passes through the network once.

    Args:
        backbone: any module that takes (B,C,H,W). It is copied, so later training or `.half()` has no effect. Or the
            name of a pretrained one, such as "timm/resnet18.a1_in1k" or "facebook/dinov2-small".
        layers: names of submodules whose outputs, (B,C,H,W) or (B,H,W,C), are compared; later ones are not run. By
            default, the module's own output: a map, or a list or dict of maps. For a model of timm or transformers,
            numbers of its stages will do too, and the default is two early ones.
        mean, std: per channel, for images from 0 to 1. Grey images are repeated to match. By default, those that the
            model's library gives; or ImageNet's if the first convolution takes three channels; or else the images go
            in as they are.

    >>> import cwtorch as cw
    >>> loss = FeatureDistance(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.ReLU()))
    >>> image = torch.rand(1, 3, 16, 16)
    >>> cw.regional_costs(image, image[:, None], cw.grid(1, 2), loss)
    tensor([[[0., 0.]]])
    """

    runs_user_code = False

    def __init__(
        self,
        backbone: torch.nn.Module | str | os.PathLike[str],
        layers: Sequence[str | int] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        if layers is not None and (
            isinstance(layers, str) or not isinstance(layers, Iterable) or not (layers := tuple(layers))
        ):
            raise InputError(
                f"layers was {layers!r}. Pass a list of one or more names, or of a library model's stages."
            )
        self.layers, self.backbone_name = (
            layers,
            os.fspath(backbone) if isinstance(backbone, str | os.PathLike) else None,
        )
        with torch.inference_mode(False):
            if self.backbone_name is not None:
                network, trained = backbones.load_backbone(self.backbone_name)
            elif isinstance(backbone, torch.nn.Module):
                network, trained = copy.deepcopy(backbone), None
            else:
                raise InputError(f"backbone was {described(backbone)}. Pass a torch.nn.Module, or a model's name.")
            network = _frozen(network.float())
            adapter = backbones.adapted(network, layers, by_name=self.backbone_name is not None)
            module = _frozen(_extractor(network, layers) if adapter is None else adapter)
        if mean is None and std is None:
            mean, std = trained or _usual_normalisation(network)
        if not isinstance(mean, Sequence) or not isinstance(std, Sequence) or not 0 < len(mean) == len(std):
            raise InputError(f"mean was {mean!r} and std {std!r}. Pass two lists with one number for each channel.")
        self.mean = tuple(number("mean", each, -1e6, 1e6) for each in mean)
        self.std = tuple(number("std", each, 1e-6, 1e6) for each in std)
        self._weights = (
            storage.fingerprint({}, module.state_dict()) if adapter is None else backbones.weights_hash(adapter)
        )
        self._modules, self._memo = _by_device(module), Memo()
        self._channels_last = None if adapter is None else [False] * len(adapter.indices)

    def __repr__(self) -> str:
        named = "" if self.backbone_name is None else f"{self.backbone_name!r}, "
        return f"FeatureDistance({named}layers={self.layers})"

    def __deepcopy__(self, memo: object) -> "FeatureDistance":
        return self  # it never changes, so copies can share its weights

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_modules": next(iter(self._modules.values()))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _modules=_by_device(_frozen(state["_modules"])), _memo=Memo())

    def costs(self, edited: Tensor, groups: Iterable[WitnessGroup], value_range: Range) -> Tensor:
        tables, last_shown = [], None
        for images, scope, surroundings, _ in groups:
            shown = scope if surroundings is None else surroundings
            if shown is not last_shown:
                edit, edit_holes = _prepared(edited, shown.keep, value_range)
                own, last_shown = self._features(edit), shown
            for witnesses in images.split(POOLED_AT_ONCE, 1):
                distances, holes = [], []
                for witness in witnesses.unbind(1):
                    image, its_holes = _prepared(witness, scope.keep, value_range, outside=edit)
                    distances.append(list(map(feature_distance, own, self._features(image))))
                    holes.append(its_holes)
                layers = [torch.stack(layer, 1) for layer in zip(*distances, strict=True)]
                total = reduce(lambda coarse, fine: _stretched(coarse, fine.shape[2:]) + fine, layers) / len(layers)
                errors = _stretched(total.to(scope.support.dtype), edited.shape[2:])
                if edit_holes.dim() or any(each.dim() for each in holes):
                    *holes, own_holes = torch.broadcast_tensors(*holes, edit_holes)
                    errors = errors + (torch.stack(holes, 1) + own_holes[:, None])
                tables.append(role_means(errors, scope))
        squares = joined(tables)
        return squares.sqrt() if eager() and not recorded(squares) else root(squares)  # the first is one launch

    def _normalised(self, images: Tensor) -> Tensor:
        if len(self.mean) not in (1, images.shape[1]) and images.shape[1] != 1:
            raise InputError(
                f"the images have {images.shape[1]} channels, and mean has {len(self.mean)}. Make them agree."
            )

        def constants() -> tuple[Tensor, ...]:
            mean, std = (torch.tensor(each, dtype=torch.float64, device="cpu") for each in (self.mean, self.std))
            return torch.stack([-mean / std, 1 / std]).float().to(images.device)[..., None, None].unbind()

        offsets, gains = self._memo.get(images.device, constants)
        return torch.addcmul(offsets, images, gains).contiguous()

    def _features(self, images: Tensor) -> list[Tensor]:
        """The maps (B,C,H,W) of images from 0 to 1, coarsest first."""
        images = self._normalised(images)
        maps = self._run(images)
        if self._channels_last is None:
            self._channels_last = self._find_channels_last(images, maps)
        maps = [each.movedim(3, 1) if last else each for each, last in zip(maps, self._channels_last, strict=True)]
        return sorted((each.float() for each in maps), key=lambda each: each.shape[2] * each.shape[3])

    def _run(self, images: Tensor) -> list[Tensor]:
        if images.device not in self._modules:
            with torch.inference_mode(False):
                first = next(iter(self._modules.values()))
                self._modules[images.device] = _frozen(copy.deepcopy(first).to(images.device))
        with torch.autocast(images.device.type, enabled=False):
            output = self._modules[images.device](images)
        maps = backbones.as_list(output)
        if not maps or not all(isinstance(each, Tensor) and each.dim() == 4 for each in maps):
            raise InputError(
                f"the backbone gave {', '.join(map(described, maps)) or 'nothing'}. Pass layers=[...] that name maps "
                "of shape (B,C,H,W), such as 'layer1' of a ResNet."
            )
        return maps

    def _find_channels_last(self, images: Tensor, maps: list[Tensor]) -> list[bool]:
        """Which maps are (B,H,W,C), as Swin's are: those whose second axis follows the height of the image."""
        try:
            with torch.no_grad():
                taller = self._run(images[:1].repeat(1, 1, 2, 1))
        except (
            AssertionError,
            RuntimeError,
            ValueError,
        ):  # it takes one size, so see which axes have the image's shape
            height, width = images.shape[2:]
            sizes = (each.shape[1:] for each in maps)
            return [abs(a * width / height - b) < abs(b * width / height - c) for a, b, c in sizes]
        return [tall.shape[1] != each.shape[1] for tall, each in zip(taller, maps, strict=True)]

    def state(self) -> tuple[Any, dict[str, Tensor]]:
        """The weights are there as a hash."""
        named = {} if self.backbone_name is None else {"backbone": self.backbone_name}
        return {"layers": self.layers, "mean": self.mean, "std": self.std, "weights": self._weights, **named}, {}

    @classmethod
    def restore(cls, config: dict[str, Any], backbone: torch.nn.Module | str | None) -> "FeatureDistance":
        backbone = config.get("backbone") if backbone is None else backbone
        loss = None if backbone is None else cls(backbone, config["layers"], config["mean"], config["std"])
        if loss is None or loss._weights != config["weights"]:
            raise InputError(
                f"backbone {'is missing' if loss is None else 'has other weights than it had'}, and the threshold "
                "holds for one network only. Pass the module that it was saved with: load(path, backbone=module)."
            )
        return loss
