"""The paper's learned witness: ridge regression between principal components."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Callables, Range, Witnesses, as_float
from cwtorch.checks import described, names_of, number, whole_number
from cwtorch.devices import to_float64, widest_float
from cwtorch.errors import InputError
from cwtorch.io import memory

EXACT_SIDE = 4096
"""Components are exact if there are at most this many images, or values in one. Past both, they are randomised."""


def _components(centred: Tensor, count: int) -> Tensor:
    """The leading principal directions (count,P) of (N,P), as orthonormal rows. One with no variance is 0."""
    if min(centred.shape) > EXACT_SIDE:
        generator = torch.Generator().manual_seed(0)
        sketch = torch.randn(len(centred), 2 * count + 10, generator=generator).to(centred)
        for _ in range(4):
            sketch = torch.linalg.qr(centred @ torch.linalg.qr(centred.T @ sketch).Q).Q
        centred = sketch.T @ centred
    wide = centred.shape[0] < centred.shape[1]
    variances, vectors = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    variances, vectors = variances[-count:, None].flip(0), vectors[:, -count:].flip(1).T
    rows = vectors @ centred / variances.sqrt() if wide else vectors
    return torch.where(variances > 1e-10 * variances[0] + 1e-20, rows, 0)


def _shares(name: str, images: Any, value_range: Range, like: Tensor | None = None) -> Tensor:
    """Images to fit on, as (N,P) float64 shares of the range."""
    images = memory.images(name, images, 4)
    if images.dim() != 4 or images.is_complex() or memory.has_channels_last(images.shape):
        raise InputError(f"{name} was {described(images)}. Pass a tensor of shape (N,C,H,W).")
    if like is not None and (images.shape, images.device) != (like.shape, like.device):
        raise InputError(
            f"{name} was {described(images)} on {images.device}, and source {described(like)} on {like.device}. "
            "Pass one response for each source, on the same device."
        )
    low, high = value_range
    shares = (to_float64(as_float(images.detach(), value_range).flatten(1)) - low) / (high - low)
    if not ((shares - 0.5).abs() <= 1).all():
        raise InputError(
            f"{name} has values from {images.float().min():g} to {images.float().max():g}, with "
            f"value_range={value_range}. Pass finite images, and the range that they use."
        )
    return shares


class PCARidge(Atlas):
    """One witness per action, which predicts that action's response to a source. Build it with `PCARidge.fit`.

    The source's principal components predict, by ridge regression, those of the change that the action makes.
    The witness is the source plus that change, clipped to the range, so it keeps detail that the components lack.

    >>> source = torch.rand(40, 1, 4, 4)
    >>> atlas = PCARidge.fit(source, {"dim": source / 2, "invert": 1 - source}, components=16, ridge=1e-9)
    >>> new = torch.rand(1, 1, 4, 4)
    >>> atlas.names, torch.allclose(atlas.render(new)[:, 0], new / 2, atol=1e-5)
    (('dim', 'invert'), True)
    """

    kind, runs_user_code = "pca-ridge", False
    _PARTS = ("mean", "encoder", "decoders", "offsets")

    def __init__(self, names: Any, tensors: Mapping[str, Tensor] | None = None) -> None:
        if tensors is None:
            raise InputError("a PCARidge is learned from data. Build it with PCARidge.fit(source, responses).")
        super().__init__(names)
        self._tensors = dict(tensors)

    @classmethod
    def fit(
        cls,
        source: Tensor,
        responses: Mapping[str, Tensor],
        components: int = 64,
        ridge: float = 1e-3,
        *,
        unit: Any = None,
        value_range: Range = (0, 1),
    ) -> Self:
        """Fit in float64, on the images' device if it has that. Calibrate and evaluate on other units than these.

        Args:
            source: (N,C,H,W).
            responses: for each action, its (N,C,H,W) responses to those sources.
            components: how many are kept of the sources, and of each action's changes; at most C·H·W are used.
            ridge: the penalty, as a share of the components' mean variance.
            unit: an identifier per source, such as its object. The fit needs two or more distinct ones.
        """
        if not isinstance(responses, Mapping):
            raise InputError(f"responses was {described(responses)}. Pass a dict from action names to images.")
        names, penalty = names_of("the keys of responses", list(responses)), number("ridge", ridge, 1e-15, 1e15)
        source = memory.images("source", source, 4)
        inputs = _shares("source", source, value_range)
        count = min(whole_number("components", components, 1), inputs.shape[1])
        if len(inputs) <= count:
            raise InputError(
                f"source has {len(inputs)} images, and components={count} needs at least {count + 1}. "
                "Add more units, or lower components."
            )
        if unit is not None:
            units = [each.item() if hasattr(each, "item") else each for each in unit]
            if len(units) != len(inputs) or len(set(units)) < 2:
                raise InputError(
                    f"unit has {len(units)} entries, {len(set(units))} of them distinct, for {len(inputs)} images. "
                    "Pass one for each image, from at least 2 units."
                )
        mean = inputs.mean(0)
        inputs -= mean
        encoder = _components(inputs, count)
        scores = inputs @ encoder.T
        # The scores are uncorrelated, up to the error of a randomised decomposition.
        gram = scores.T @ scores
        gram.diagonal().add_(penalty * gram.diagonal().mean() + 1e-30)
        solver = torch.linalg.solve(gram, scores.T)
        decoders, offsets = [], []
        for name in names:
            changes = _shares(f"responses[{name!r}]", responses[name], value_range, source).sub_(inputs).sub_(mean)
            offsets.append(changes.mean(0))
            basis = _components(changes.sub_(offsets[-1]), count)
            decoders.append(solver @ (changes @ basis.T) @ basis)
        parts = mean.view(source.shape[1:]), encoder, torch.stack(decoders), torch.stack(offsets)
        return cls(names, {key: part.float().cpu() for key, part in zip(cls._PARTS, parts, strict=True)})

    def suited_to(self, source: Tensor) -> Atlas:
        if source.shape[1:] != (shape := self._tensors["mean"].shape):
            raise InputError(
                f"source was {described(source)}, but the witness was fitted on {tuple(shape)}. Resize it."
            )
        return self

    def witnesses(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Witnesses]:
        (low, high), device = value_range, source.device
        # float64 keeps a witness the same under autocast and TF32, and at any batch size.
        exact = widest_float(device)
        mean, encoder, decoders, offsets = self._memo.get(
            (device, exact), lambda: [self._tensors[key].to(device, exact) for key in self._PARTS]
        )
        shares = (as_float(source, value_range).to(exact).reshape(-1, math.prod(mean.shape)) - low) / (high - low)
        scores = (shares - mean.flatten()) @ encoder.T
        for decoder, offset in zip(decoders, offsets, strict=True):
            image = torch.addmm(shares + offset, scores, decoder).to(dtype).clamp(0, 1) * (high - low) + low
            yield Witnesses(image.view(source.shape)[:, None])

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return super().state()[0], self._tensors

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        return cls(config["names"], tensors)
