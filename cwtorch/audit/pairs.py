"""From pairs in any form that people hold them in, to the batches of tensors that an evaluator takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from cwtorch.audit.roles import Roles
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.io import memory

T = TypeVar("T")
Images = Any
"""A batch of images as a tensor (B,C,H,W), a NumPy array in either layout, or a list; or one image. A list holds PIL
images, arrays or tensors, of any sizes."""
STACK_BYTES = 1 << 28
"""A list's images are stacked up to this size at a time."""


class GivenPairs(NamedTuple):
    """The arguments of a call."""

    source: Any
    edited: Any
    action: Any = None
    free: Any = None
    roles: Any = None

    @property
    def options(self) -> dict[str, Any]:
        return {"action": self.action, "free": self.free, "roles": self.roles}


def are_batches(source: Any, edited: Any, free: Any = None) -> bool:
    """Whether these need no conversion."""
    tensors = isinstance(source, Tensor) and isinstance(edited, Tensor) and edited.dim() > 3
    return tensors and (free is None or isinstance(free, Tensor | str))


def map_batches(function: Callable[[GivenPairs, slice], T], pairs: GivenPairs, *, dims: int) -> list[T]:
    """`function(batch, rows)` for each of `batches_of`. An error says which pairs it counts from."""
    results = []
    for batch, rows in batches_of(pairs, dims=dims):
        try:
            results.append(function(batch, rows))
        except InputError as error:
            if not rows.start:
                raise
            raise InputError(f"counting pairs from number {rows.start} of the list: {error}") from error
    return results


def one_batch(pairs: GivenPairs, *, dims: int) -> GivenPairs:
    """The pairs as a single batch."""
    first, *others = (batch for batch, _ in batches_of(pairs, dims=dims, most_bytes=math.inf))
    if others:
        raise InputError("the images differ in size or dtype. Here they must all be alike.")
    return first


def one_pair(pairs: GivenPairs, *, dims: int) -> GivenPairs:
    """One pair, or a batch of one, as a batch of one with no gradient."""
    source, edited, action, free, roles = one_batch(pairs, dims=dims)
    for name, images, wanted in (("source", source, dims), ("edited", edited, 4)):
        if images.dim() > wanted or (images.dim() == wanted and len(images) != 1):
            raise InputError(f"{name} was {described(images)}. Explain one pair at a time, as in {name}[i].")
    source = source if source.dim() == dims else source[None]
    free = free[None] if isinstance(free, Tensor) and free.dim() == 2 else free
    return GivenPairs(source.detach(), edited.detach(), action, free, roles)


def as_batch(name: str, value: Images, dims: int = 4) -> Tensor:
    """Images that are all alike, as one tensor."""
    return memory.images(name, [value] if dims == 4 and memory.is_one_image(value) else value, dims)


def entries(name: str, values: Any, rows: slice, pairs: GivenPairs) -> Any:
    """The `rows` of something that has an entry for each of `pairs`. One value for all is left as it is."""
    if (
        rows.stop is None
        or isinstance(values, str)
        or not hasattr(values, "__len__")
        or getattr(values, "ndim", 1) == 0
    ):
        return values
    count = 1 if memory.is_one_image(pairs.edited) else len(pairs.edited)
    if len(values) != count:
        raise InputError(f"{name} has {len(values)} entries, but there are {count} pairs. Pass one for each.")
    return values[rows] if isinstance(values, Tensor | np.ndarray | list | tuple) else list(values)[rows]


def batches_of(pairs: GivenPairs, *, dims: int, most_bytes: float = STACK_BYTES) -> Iterator[tuple[GivenPairs, slice]]:
    """Batches of tensors that hold the pairs in order, each with its rows. Sources have `dims` axes."""
    if are_batches(pairs.source, pairs.edited, pairs.free):
        yield pairs, slice(0, None)
        return
    source, edited, action, free, roles = pairs = _as_sequences(pairs, dims)
    if not any(isinstance(each, list | tuple) for each in (source, edited, free)):
        masks = free if free is None or isinstance(free, str) else memory.masks("free", free)
        source, edited, masks = _together(
            memory.images("source", source, dims), memory.images("edited", edited, 4), masks
        )
        yield GivenPairs(source, edited, action, masks, roles), slice(0, None)
        return
    if not len(edited):
        raise InputError("edited is empty. Pass at least one pair.")
    if isinstance(roles, Roles):
        roles.check_count(len(edited))
    for name, values in (("source", source), ("free", free)):
        if not hasattr(values, "__len__") and (values is not None or name == "source"):
            raise InputError(f"{name} was {described(values)}. {memory.FORMS}")
        entries(name, values, slice(0), pairs)
    start = 0
    for items in _runs((_pair(pairs, index, dims) for index in range(len(edited))), most_bytes):
        rows, start = slice(start, start + len(items)), start + len(items)
        sources, edits, *own_masks = (memory.stacked("images", column) for column in zip(*items, strict=True))
        own_roles = roles[rows] if isinstance(roles, Roles) else roles
        own_free = own_masks[0] if own_masks else free
        yield GivenPairs(sources, edits, entries("action", action, rows, pairs), own_free, own_roles), rows


def _as_sequences(pairs: GivenPairs, dims: int) -> GivenPairs:
    """One pair becomes lists of one, and one source or mask beside several edits serves them all."""
    source, edited, free = pairs.source, pairs.edited, pairs.free
    if memory.is_one_image(edited):
        shape: Sequence[int] = getattr(edited, "shape", ())
        if len(shape) == 3 and min(shape[0], shape[2]) > memory.MOST_CHANNELS:
            raise InputError(
                f"edited has shape {tuple(shape)}, which may be a batch of grey images or one image. Pass (B,C,H,W)."
            )
        is_batch = getattr(source, "ndim", 0) == dims or (dims == 4 and isinstance(source, list | tuple))
        has_mask = free is not None and not isinstance(free, str | list | tuple)
        return pairs._replace(
            source=source if is_batch else [source], edited=[edited], free=[free] if has_mask else free
        )
    if not isinstance(edited, list | tuple | Tensor | np.ndarray):
        raise InputError(f"edited was {described(edited)}. {memory.FORMS}")
    if memory.is_pillow(source):
        source = [source] * len(edited)
    return pairs._replace(source=source, free=[free] * len(edited) if memory.is_pillow(free) else free)


def _pair(pairs: GivenPairs, index: int, dims: int) -> list[Tensor]:
    """Source, edit and, if there is one, mask."""
    source = memory.images(f"source[{index}]", pairs.source[index], dims - 1)
    edited = memory.images(f"edited[{index}]", pairs.edited[index], 3)
    free = (
        None if pairs.free is None or isinstance(pairs.free, str) else memory.mask(f"free[{index}]", pairs.free[index])
    )
    from_pillow = memory.is_pillow(pairs.source[index]) or memory.is_pillow(pairs.edited[index])
    if from_pillow and source.dim() == edited.dim() == 3 and {len(source), len(edited)} == {1, 3}:
        source, edited = source.expand(3, -1, -1), edited.expand(3, -1, -1)  # editors give RGB for a grey picture
    return [each for each in _together(source, edited, free) if each is not None]


def _together(*values: Any) -> list[Any]:
    """Tensors on the host follow one that is on a GPU, as images that were converted must."""
    devices = [each.device for each in values if isinstance(each, Tensor) and not each.is_cpu]
    return [each.to(devices[0]) if devices and isinstance(each, Tensor) and each.is_cpu else each for each in values]


def _runs(pairs: Iterator[list[Tensor]], most_bytes: float) -> Iterator[Sequence[list[Tensor]]]:
    """Consecutive pairs that can be stacked."""
    for _, alike in groupby(pairs, key=lambda pair: [(each.shape, each.dtype, each.device) for each in pair]):
        run: list[list[Tensor]] = []
        for pair in alike:
            if run and (len(run) + 1) * sum(each.nbytes for each in pair) > most_bytes:
                yield run
                run = []
            run.append(pair)
        yield run


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
