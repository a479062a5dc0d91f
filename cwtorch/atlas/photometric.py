"""Convex atlases for changes of exposure, colour and lighting."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cwtorch.atlas.alignment import Aligned
from cwtorch.atlas.base import Atlas, Callables, Range, Witnesses, as_float
from cwtorch.atlas.convex import MAX_PARAMETERS, Convex
from cwtorch.atlas.domains import Domain, box, checked_domain, simplex
from cwtorch.atlas.rendering import images_of
from cwtorch.checks import described, names_of
from cwtorch.errors import InputError

Limits = tuple[float, float]


def _limits(name: str, limits: Any) -> Limits:
    try:
        low, high = map(float, limits)
    except (TypeError, ValueError):
        low = high = float("nan")
    if not -1e6 <= low <= high <= 1e6:
        raise InputError(
            f"{name} was {limits!r}, which is empty or unbounded. Pass finite (low, high) with low ≤ high."
        )
    return low, high


class GainBias(Convex):
    kind, split = "gain-bias", True

    def __init__(self, base: Atlas | None, gain: Limits, bias: Limits, ignore_saturated: bool) -> None:
        if base is not None and (not isinstance(base, Atlas) or base.convex or isinstance(base, Aligned)):
            raise InputError(f"atlas was {base!r}. Pass a finite atlas, such as cw.atlas.shifts(1), or none.")
        actions = base and [base.actions[owner] for owner in base.owners]
        super().__init__(["gain and bias"] if base is None else base.names, actions or None, ignore_saturated)
        self.base, self.gain, self.bias = base, _limits("gain", gain), _limits("bias", bias)
        self.source_dims = 4 if base is None else base.source_dims
        self.renders = base is not None and (base.source_dims == 4 or not base.fused)
        self.runs_user_code = base is not None and base.runs_user_code

    def suited_to(self, source: Tensor) -> Atlas:
        if 2 * source.shape[-3] > MAX_PARAMETERS:
            raise InputError(
                f"source was {described(source)}. Gain and bias take at most {MAX_PARAMETERS // 2} channels."
            )
        base = self.base and self.base.suited_to(source)
        if base is self.base:
            return self
        return self._memo.get(base, lambda: GainBias(base, self.gain, self.bias, self.ignore_saturated))

    def known(self, height: int, width: int, device: torch.device) -> Tensor | None:
        return None if self.base is None else self.base.known(height, width, device)

    def drifts(self, source: Tensor, value_range: Range) -> Iterator[Tensor]:
        for drift in () if self.base is None else self.base.drifts(source, value_range):
            yield drift * max(map(abs, self.gain))

    def domains(self, channels: int) -> Sequence[Domain]:
        low, high = ([gain] * channels + [bias] * channels for gain, bias in zip(self.gain, self.bias, strict=True))
        return [self._memo.get(channels, lambda: box(low, high))] * len(self.names)

    def parameter_names(self, witness: int, channels: int) -> list[str]:
        suffixes = {1: [""], 3: [" R", " G", " B"]}.get(channels) or [f" {channel}" for channel in range(channels)]
        return [name + suffix for name in ("gain", "bias") for suffix in suffixes]

    def bases(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Tensor]:
        groups = [Witnesses(source[:, None])] if self.base is None else self.base.witnesses(source, value_range, dtype)
        for images in images_of(groups, value_range):
            yield from images.split(1, 1)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        base, tensors = (None, {}) if self.base is None else self.base.state()
        return {**super().state()[0], "base": base, "gain": self.gain, "bias": self.bias}, tensors

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        base = config["base"] and Atlas.restore(config["base"], tensors, transforms)
        return cls(base, config["gain"], config["bias"], config["ignore_saturated"])


def gain_bias(
    atlas: Atlas | None = None, gain: Limits = (0.5, 2), bias: Limits = (-0.1, 0.1), *, ignore_saturated: bool = False
) -> Convex:
    """gain · image + bias in each channel: a change of exposure or white balance. Parameters are gains, then biases.

    Args:
        atlas: a finite atlas, each of whose witnesses gets a gain and bias of its own. By default, the source.
        gain: its limits. A gain near 0 would explain a blank image.
        bias: its limits, as shares of the value range.
        ignore_saturated: whether to leave out clipped highlights, which no linear witness can follow, where the
            fitted witness would clip too. That lowers `audited`.

    >>> import cwtorch as cw
    >>> source = torch.rand(1, 1, 8, 8) / 2
    >>> verdict = cw.Auditor(gain_bias(), cw.grid(2, 2), threshold=0.01)(source, 1.5 * source + 0.05)
    >>> verdict.accepted, verdict.parameters.round(decimals=4).tolist()
    (tensor([True]), [[1.5, 0.05]])
    """
    return GainBias(atlas, gain, bias, ignore_saturated)


class Mixtures(Convex):
    kind = "mixtures"

    def __init__(
        self,
        domains: Mapping[str, Domain],
        bases: Callables | None,
        actions: Sequence[str] | None,
        ignore_saturated: bool,
    ) -> None:
        super().__init__(names_of("the keys of weights", list(domains)), actions, ignore_saturated)
        self._domains = [checked_domain(f"weights[{name!r}]", domain) for name, domain in domains.items()]
        if (most := max(map(len, self._domains))) > MAX_PARAMETERS:
            raise InputError(f"weights has {most} parameters for one witness. Use at most {MAX_PARAMETERS}.")
        if bases is not None and not (
            isinstance(bases, Mapping) and set(bases) == set(self.names) and all(map(callable, bases.values()))
        ):
            raise InputError(f"bases was {bases!r}. Pass a dict with a function for each of {list(self.names)}.")
        self._bases = None if bases is None else [bases[name] for name in self.names]
        self.source_dims = 5 if bases is None else 4
        self.renders = self.runs_user_code = bases is not None

    def suited_to(self, source: Tensor) -> Atlas:
        if self._bases is None and source.shape[1] != (count := sum(map(len, self._domains))):
            raise InputError(f"witnesses has {source.shape[1]} images per pair. Pass the {count} basis images.")
        return self

    def domains(self, channels: int) -> Sequence[Domain]:
        return self._domains

    def parameter_names(self, witness: int, channels: int) -> list[str]:
        return [f"weight {index}" for index in range(len(self._domains[witness]))]

    def bases(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Tensor]:
        if self._bases is None:
            yield from source.split(list(map(len, self._domains)), 1)
            return
        source = as_float(source, value_range)
        for name, domain, function in zip(self.names, self._domains, self._bases, strict=True):
            with torch.autocast(source.device.type, enabled=False):
                basis = function(source.clone())
            shape = (len(source), len(domain), *source.shape[1:])
            if not isinstance(basis, Tensor) or basis.shape != shape or basis.device != source.device:
                raise InputError(
                    f"the basis {name!r} returned {described(basis)}. Make it return {shape}, on the source's device."
                )
            yield basis

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        own = {"domains": [domain.recipe for domain in self._domains], "computed": self._bases is not None}
        return {**super().state()[0], **own}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        if config["computed"] and set(transforms or ()) != set(config["names"]):
            raise InputError(
                f"transforms was {transforms and list(transforms)}, but this auditor was saved with the bases "
                f"{config['names']}. A file cannot hold functions: load(path, transforms={{name: function}})."
            )
        domains = dict(zip(config["names"], map(Domain.restore, config["domains"]), strict=True))
        return cls(domains, transforms if config["computed"] else None, config["actions"], config["ignore_saturated"])


def mixtures(
    weights: int | Domain | Mapping[str, Domain],
    bases: Any = None,
    actions: Sequence[str] | None = None,
    *,
    ignore_saturated: bool = False,
) -> Convex:
    """Weighted sums of basis images, such as photographs of one scene under single lights.

    Args:
        weights: their domain; a count means the simplex. A dict from names to domains gives one witness for each,
            with as many basis images of its own as it has parameters.
        bases: by default, call the auditor with the basis images (B,K,C,H,W) in place of the sources, witness after
            witness. Or a function from sources to (B,K,C,H,W); for several witnesses, a dict of those.
        actions: the action of each witness. By default each is its own.
        ignore_saturated: as in `gain_bias`.

    >>> import cwtorch as cw
    >>> lights = torch.rand(1, 3, 1, 8, 8)
    >>> verdict = cw.Auditor(mixtures(3), cw.grid(2, 2), threshold=0.01)(lights, lights[:, :2].mean(1))
    >>> verdict.parameters.round(decimals=4).abs().tolist()
    [[0.5, 0.5, 0.0]]
    """
    if not isinstance(weights, Mapping):
        weights = {"mixture": weights if isinstance(weights, Domain) else simplex(weights)}
    if callable(bases):
        bases = dict.fromkeys(weights, bases)
    return Mixtures(weights, bases, actions, ignore_saturated)
