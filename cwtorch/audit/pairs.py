"""From pairs in any form that people hold them in, to the batches of tensors that an evaluator takes."""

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


class Pairs(NamedTuple):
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


def map_batches(function: Callable[[Pairs, slice], T], pairs: Pairs, *, dims: int) -> list[T]:
    """`function(batch, rows)` for batches of tensors that hold the pairs in order. Sources have `dims` axes."""
    results = []
    for batch, rows in _batches(pairs, dims):
        try:
            results.append(function(batch, rows))
        except InputError as error:
            if not rows.start:
                raise
            raise InputError(f"counting pairs from number {rows.start} of the list: {error}") from error
    return results


def one_batch(pairs: Pairs, *, dims: int) -> Pairs:
    """The pairs as a single batch."""
    first, *others = map_batches(lambda batch, _: batch, pairs, dims=dims)
    if others:
        raise InputError("the images differ in size or dtype. Here they must all be alike.")
    return first


def entries(name: str, values: Any, rows: slice, count: int | None) -> Any:
    """The `rows` of something that has an entry for each of `count` pairs. One value for all is left as it is."""
    if count is None or isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        return values
    if len(values) != count:
        raise InputError(f"{name} has {len(values)} entries, but there are {count} pairs. Pass one for each.")
    return values[rows] if isinstance(values, Tensor | np.ndarray) else list(values)[rows]


def listed_count(pairs: Pairs) -> int | None:
    """How many pairs there are, if they come in lists and so may be cut into several batches."""
    lists = [each for each in (pairs.edited, pairs.source, pairs.free) if isinstance(each, list | tuple)]
    return len(pairs.edited) if lists and not memory.is_one_image(pairs.edited) else None


def _batches(pairs: Pairs, dims: int) -> Iterator[tuple[Pairs, slice]]:
    if are_batches(pairs.source, pairs.edited, pairs.free):
        yield pairs, slice(0, None)
        return
    pairs = _as_sequences(pairs, dims)
    source, edited, action, free, roles = pairs
    count = listed_count(pairs)
    if count is None:
        masks = free if free is None or isinstance(free, str) else memory.masks("free", free)
        tensors = _together(memory.images("source", source, dims), memory.images("edited", edited, 4), masks)
        yield Pairs(tensors[0], tensors[1], action, tensors[2], roles), slice(0, None)
        return
    if not count:
        raise InputError("edited was an empty list. Pass at least one pair.")
    if isinstance(roles, Roles):
        roles.check_count(count)
    for name, values in (("source", source), ("free", free)):
        entries(name, values, slice(0), count)
    start = 0
    for items in _runs(_pair(pairs, index, dims) for index in range(count)):
        rows, start = slice(start, start + len(items)), start + len(items)
        sources, edits, *masks = (memory.stacked("images", column) for column in zip(*items, strict=True))
        own_roles = roles[rows] if isinstance(roles, Roles) else roles
        yield (
            Pairs(sources, edits, entries("action", action, rows, count), masks[0] if masks else free, own_roles),
            rows,
        )


def _as_sequences(pairs: Pairs, dims: int) -> Pairs:
    """One pair becomes lists of one, and one source or mask beside several edits serves them all."""
    source, edited, free = pairs.source, pairs.edited, pairs.free
    if memory.is_one_image(edited):
        shape = getattr(edited, "shape", ())
        if len(shape) == 3 and min(shape[0], shape[2]) > memory.MOST_CHANNELS:
            raise InputError(
                f"edited has shape {tuple(shape)}, which may be a batch of grey images or one image. Pass (B,C,H,W)."
            )
        is_batch = isinstance(source, list | tuple) if dims == 4 else False
        is_batch = is_batch or getattr(source, "ndim", 0) == dims
        has_mask = free is not None and not isinstance(free, str | list | tuple)
        return pairs._replace(
            source=source if is_batch else [source], edited=[edited], free=[free] if has_mask else free
        )
    if not isinstance(edited, list | tuple | Tensor | np.ndarray):
        raise InputError(
            f"edited was {described(edited)}. Pass tensors, NumPy arrays or PIL images, or a list of them."
        )
    if memory.is_pillow(source):
        source = [source] * len(edited)
    return pairs._replace(source=source, free=[free] * len(edited) if memory.is_pillow(free) else free)


def _pair(pairs: Pairs, index: int, dims: int) -> list[Tensor]:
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


def _runs(pairs: Iterator[list[Tensor]]) -> Iterator[Sequence[list[Tensor]]]:
    """Consecutive pairs that can be stacked."""
    for _, alike in groupby(pairs, key=lambda pair: [(each.shape, each.dtype, each.device) for each in pair]):
        run: list[list[Tensor]] = []
        for pair in alike:
            if run and (len(run) + 1) * sum(each.nbytes for each in pair) > STACK_BYTES:
                yield run
                run = []
            run.append(pair)
        yield run


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
