"""PIE-Bench's two metrics that need a pretrained network. Both feed it as the official script does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from cwtorch.atlas.rendering import shares
from cwtorch.errors import InputError
from cwtorch.scoring.metrics.pixels import Images

DINO, DINO_SIDE = "vit_base_patch8_224.dino", 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SMALLEST_LPIPS_SIDE = 17
"""SqueezeNet halves an image four times."""


class Lpips:
    """torchmetrics' LPIPS on SqueezeNet."""

    def __init__(self, device: torch.device) -> None:
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        remedy = f"Fetch them on a machine that is online, and copy {torch.hub.get_dir()} from there"
        with _loading("pie_lpips", "torchvision's weights for SqueezeNet 1.1", remedy):
            # The metric around this network would read each batch's extremes on the host.
            self._network = LearnedPerceptualImagePatchSimilarity(net_type="squeeze").net.to(device, torch.float32)

    def __call__(self, images: Images) -> Tensor:
        if not _is_grey_or_rgb(images) or min(images.edited.shape[2:]) < SMALLEST_LPIPS_SIDE:
            return images.undefined()
        return images.if_protected(images.in_parts(self._distances))

    def _distances(self, images: Images) -> Tensor:
        distances: Tensor = self._network(*_in_rgb(images.blacked_out()), normalize=True)
        return distances.flatten()


class Structure:
    """The mean squared difference of the cosine similarities among DINO's last keys, over the whole image.

    The script applies ImageNet's mean and deviation to values from 0 to 255, although they are meant for 0 to 1.
    """

    def __init__(self, device: torch.device) -> None:
        try:
            import timm
        except ImportError as error:
            raise InputError("pie_structure needs timm. Run: pip install 'cwtorch[backbones]'") from error

        remedy = "Fetch them on a machine that is online, and copy Hugging Face's cache from there"
        with _loading("pie_structure", f"the weights of timm/{DINO}", remedy):
            model: Any = timm.create_model(DINO, pretrained=True)
        model = model.to(device, torch.float32).eval().requires_grad_(False)
        # Without its last block and norm, the model gives the tokens from which that block makes its keys.
        *blocks, last = model.blocks
        model.blocks, model.norm = nn.Sequential(*blocks), nn.Identity()
        self._tokens = model.forward_features
        self._queries_keys_values = nn.Sequential(last.norm1, last.attn.qkv)
        self._mean, self._std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)[..., None, None]

    def __call__(self, images: Images) -> Tensor:
        return images.in_parts(self._distances, DINO_SIDE**2) if _is_grey_or_rgb(images) else images.undefined()

    def _distances(self, images: Images) -> Tensor:
        source, edited = map(self._similarities, _in_rgb(images))
        return (edited - source).square().mean((1, 2))

    def _similarities(self, images: Tensor) -> Tensor:
        images = interpolate(255 * images, (DINO_SIDE, DINO_SIDE), mode="bilinear", antialias=True)
        _, keys, _ = self._queries_keys_values(self._tokens((images - self._mean) / self._std)).chunk(3, -1)
        keys = normalize(keys, dim=-1)
        return keys @ keys.mT


@contextmanager
def _loading(metric: str, weights: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each hub and file format raises its own kinds
        raise InputError(
            f"{metric} needs {weights}, which cannot be loaded ({type(error).__name__}: {str(error)[:300]}). "
            f"{remedy}; or leave {metric} out."
        ) from error


def _is_grey_or_rgb(images: Images) -> bool:
    return images.edited.shape[1] in (1, 3)


def _in_rgb(images: Images) -> list[Tensor]:
    """The sources and the edits, from 0 to 1."""
    return [shares(each, images.value_range, torch.float32).expand(-1, 3, -1, -1) for each in images[:2]]
