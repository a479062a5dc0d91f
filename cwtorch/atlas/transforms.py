"""The atlas whose witnesses are functions of the source."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Callables, Range, Witnesses, as_float
from cwtorch.checks import described, names_of
from cwtorch.errors import InputError


class Transforms(Atlas):
    kind = "transforms"

    def __init__(self, transforms: Callables, actions: Sequence[str] | None = None) -> None:
        if not isinstance(transforms, Mapping) or not all(map(callable, transforms.values())):
            raise InputError(f"transforms was {transforms!r}. Pass a dict from names to functions of a batch.")
        super().__init__(names_of("the keys of transforms", list(transforms)), actions)
        self._transforms = tuple(transforms.values())

    def witnesses(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Witnesses]:
        source = as_float(source, value_range)
        for name, transform in zip(self.names, self._transforms, strict=True):
            # Each gets a copy, since it may work in place; and autocast must not change what a witness is.
            with torch.autocast(source.device.type, enabled=False):
                image = transform(source.clone())
            if not isinstance(image, Tensor) or image.shape != source.shape or image.device != source.device:
                raise InputError(
                    f"the transform {name!r} returned {described(image)} for {described(source)}. "
                    "Make it return a batch of the same shape, on the same device."
                )
            yield Witnesses(image[:, None])

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        names = config["names"]
        if transforms is None or set(transforms) != set(names):
            raise InputError(
                f"transforms was {transforms and list(transforms)}, but a file cannot hold functions, and this "
                f"auditor was saved with {names}. Pass them again: load(path, transforms={{name: function}})."
            )
        return cls({name: transforms[name] for name in names}, config["actions"])


def from_transforms(transforms: Callables, actions: Sequence[str] | None = None) -> Atlas:
    """One witness per named function.

    Each function maps a batch (B,C,H,W) of floats in the auditor's `value_range` to a batch of the same shape.
    It must be deterministic and treat each image alone, because large batches are passed in parts.

    >>> from_transforms({"same": lambda x: x, "mirror": lambda x: x.flip(-1)}).names
    ('same', 'mirror')
    """
    return Transforms(transforms, actions)
