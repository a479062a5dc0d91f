"""Turns the items of any Dataset into arrays that an auditor takes, or into the reason why it cannot."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset

from cwtorch.atlas.base import Range
from cwtorch.audit import Auditor, Reason, Roles
from cwtorch.audit.actions import action_indices
from cwtorch.audit.evaluate import check_can_find
from cwtorch.audit.evaluate.batch import should_find
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.io import memory, storage
from cwtorch.io.depth import looks_narrower, with_white_marks
from cwtorch.io.labels import match
from cwtorch.scoring.listing import TAGS, WITNESS
from cwtorch.scoring.pairs import JpegPair, Pairs
from cwtorch.scoring.results import UNREADABLE, Row, extra_names

_IMAGES = ("source", "edited", "witnesses")
_FIELDS = frozenset((*_IMAGES, *TAGS, "coherent", "free", "mask", "labels", "roles", "resize", "kept"))
_TRIED_ITEMS = 16
_FORM = "Yield (source, edited), or a dict with 'source' and 'edited', as PIL images, tensors or arrays."


class Pair(NamedTuple):
    """`row` is the start of a result. It has an `error` where there are neither `arrays` nor `jpegs`."""

    row: Row
    arrays: dict[str, NDArray[Any]]
    roles: Roles | None = None
    jpegs: JpegPair | None = None
    free: str | None = None
    """What stands for the mask if the pair has none: "find"."""


class _NarrowDataError(InputError):
    """16-bit files that use only their lowest bits."""


class _InOrder:
    """An iterable as a sequence, which is cheap to read from front to back."""

    def __init__(self, items: Iterable[Any]) -> None:
        if isinstance(items, Iterator):
            raise InputError("pairs was an iterator, which cannot be read twice. Pass a Dataset or a list.")
        self._items, self._iterator, self._next = items, iter(()), float("inf")
        self._count = len(items) if isinstance(items, Sized) else sum(1 for _ in items)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if index < self._next:
            self._iterator, self._next = iter(self._items), 0
        skip, self._next = index - int(self._next), float("inf")  # after an exception, start again
        item: Any = next(islice(self._iterator, skip, None))
        self._next = index + 1
        return item


class Feed:
    """`pairs`, checked against `auditor`. With a `version`, a Dataset is trusted not to have changed."""

    def __init__(self, pairs: Any, auditor: Auditor, version: str | None = None, *, free: str | None = None) -> None:
        if not isinstance(auditor, Auditor):
            raise InputError(f"auditor was {described(auditor)}. Pass a cw.Auditor; Auditor.load reads a saved one.")
        if free is not None and not should_find(free):
            raise InputError(f"free was {described(free)}. Pass 'find', or give each pair its own mask.")
        if free:
            check_can_find(auditor.atlas)
        pairs = Pairs(pairs) if isinstance(pairs, str) or hasattr(pairs, "__fspath__") else pairs
        if isinstance(pairs, IterableDataset) or (isinstance(pairs, Iterable) and not hasattr(pairs, "__getitem__")):
            pairs = _InOrder(pairs)
        if not isinstance(pairs, Sized) or isinstance(pairs, Mapping) or not len(pairs):
            raise InputError(f"pairs was {described(pairs)} with no items. Pass cw.scoring.Pairs or a Dataset.")
        self.items: Any = pairs
        self.auditor, self.version, self.free = auditor, version, free
        self.files = pairs if isinstance(pairs, Pairs) else None
        self._stored = auditor.atlas.source_dims == 5
        self._order: list[int] | None = None
        self.actions = auditor.atlas.actions
        self.indices = {action: index for index, action in enumerate(self.actions)}
        self._typed: dict[str, int] = {}
        self._extra_names: dict[str, str] = {}
        if self.files is not None:
            self._check(self.files)

    def _check(self, files: Pairs) -> None:
        """Refuse at once what would fail on every pair."""
        atlas, have = self.auditor.atlas, files.witness_names
        if self._stored and not have:
            raise InputError(f"this atlas needs witness images. Name them in manifest columns {WITNESS}NAME.")
        if self._stored and set(atlas.names) == set(have):
            self._order = [have.index(name) for name in atlas.names]
        elif self._stored and atlas.kind != "mixtures" and not all(map(str.isdecimal, atlas.names)):
            raise InputError(
                f"the auditor's witnesses are {list(atlas.names)}, and the manifest has {list(have)}. "
                f"Give it one column {WITNESS}NAME for each."
            )
        if len(self.actions) > 1:
            try:
                self._typed = {action: self._action(action) for action in filter(None, files.distinct("action"))}
            except InputError as error:
                raise InputError(
                    f'{error} If the column only labels pairs, pass columns={{"group": "action"}}.'
                ) from error

    def __len__(self) -> int:
        return len(self.items)

    def fingerprint(self) -> str:
        listing = self.files.fingerprint() if self.files is not None else None
        return storage.fingerprint({"listing": listing, "count": len(self), "version": self.version}, {})

    def keep_extra_columns(self, metrics: Sequence[str]) -> list[str]:
        """From now on rows hold the manifest's other columns, or a Dataset's other scalars. Gives their names there."""
        labels = self._extra_keys() if self.files is None else self.files.extra_columns
        self._extra_names = extra_names(labels, metrics)
        return list(self._extra_names.values())

    def _extra_keys(self) -> list[str]:
        """Those of the first item that can be read. None stands for a scalar that this item lacks."""
        for position in range(min(len(self), _TRIED_ITEMS)):
            with suppress(Exception):  # its row will give the cause
                item = _as_mapping(self.items[position])
                keys = [key for key in item if isinstance(key, str) and key and key not in _FIELDS]
                return [key for key in keys if item[key] is None or _is_scalar(item[key])]
        return []

    def check_sources(self) -> None:
        """Refuse stored witnesses that come with no source, against which metrics are taken."""
        if self._stored and (arrays := self.read(0).arrays) and "source" not in arrays:
            raise InputError(
                "metrics compare an edit with its source, and these pairs have only witnesses. "
                "Yield dicts with 'source', 'witnesses' and 'edited', or leave metrics out."
            )

    def stamp(self, position: int) -> int:
        """What `read` would put in the row's `stamp`."""
        if self.files is not None:
            return self.files.stamp(position)
        return 0 if self.version is not None else int(self.read(position).row["stamp"])

    def read(self, position: int, encoded: bool = False) -> Pair:
        """With `encoded`, JPEG files that a device can decode are left as they are."""
        row: Row = {"position": position, "id": str(position), "stamp": 0}
        try:
            if self.files is None:
                return self._read_item(row)
            row |= self.files.tags(position)
            row["stamp"] = self.files.stamp(position)  # first, so that a file which changes now is noticed later
            if self._extra_names:
                row |= {self._extra_names[label]: text for label, text in self.files.extras(position).items()}
            try:
                item = self.files.encoded(position) if encoded else None
                item = item or self.files[position]
            finally:
                row["source_checksum"] = self.files.source_checksum(position)
            _note_resize(row, item)
            return Pair(row, self._suited(row, item, _arrays(item)), item.get("roles"), item.get("jpegs"), self.free)
        except Exception as error:  # one bad item must not end a run of a million
            reason = Reason.RANGE_TOO_WIDE.text if isinstance(error, _NarrowDataError) else UNREADABLE
            return Pair(failed(row, error, reason), {})

    def _read_item(self, row: Row) -> Pair:
        item = _as_mapping(self.items[row["position"]])
        row |= {name: _text(item[name]) for name in TAGS if item.get(name) is not None}
        row |= {name: _text(item[key]) for key, name in self._extra_names.items() if _is_scalar(item.get(key))}
        arrays, roles = _arrays(item), item.get("roles")
        if self.version is None:
            row["stamp"] = _checksum(row, arrays, roles)
        _note_resize(row, item)
        arrays = self._channels_first(arrays)
        if "source" in arrays:
            row["source_checksum"] = zlib.crc32(np.ascontiguousarray(arrays["source"]).data)
        return Pair(row, self._suited(row, item, arrays), roles, free=self.free)

    def _channels_first(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Images as NumPy and Pillow hold them, (H,W) or (H,W,C), as (C,H,W)."""
        for name, array in arrays.items():
            dims = 4 if name == "witnesses" or (name == "source" and self._stored and array.ndim > 3) else 3
            if array.ndim == dims and memory.has_channels_last(array.shape):
                array = np.moveaxis(array, -1, -3)
            if name in _IMAGES and array.ndim == 2:
                array = array[None]
            elif name not in _IMAGES and array.ndim == 3 and len(array) == 1:
                array = array[0]
            arrays[name] = array
        return arrays

    def _action(self, action: Any) -> int:
        """The index of a name or an index. A manifest's cells are text, so there an index is too."""
        if isinstance(action, str) and action in self.indices:
            return self.indices[action]
        if self.files is not None:
            if (index := match([action], list(self.indices))[0]) >= 0:
                return list(self.indices.values())[index]
            if (digits := action.removesuffix(".0")).isdecimal():  # as pandas writes a column that has gaps
                action = int(digits)
        if not self.actions:  # a stored atlas without names
            return int(action)
        return int(action_indices(action, self.actions, 1, torch.device("cpu")))

    @property
    def has_own_roles(self) -> bool:
        """Whether the pairs bring roles in place of the auditor's, as far as the first one shows."""
        if self.files is not None:
            return self.files.has_labels
        first = self.read(0)
        return first.roles is not None or "labels" in first.arrays

    def _suited(self, row: Row, item: Mapping[str, Any], arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        if self._stored and "witnesses" not in arrays and "source" in arrays:
            arrays["witnesses"] = arrays.pop("source")
        elif not self._stored:
            arrays.pop("witnesses", None)
        for name in ("edited", "witnesses" if self._stored else "source"):
            if name not in arrays and "jpegs" not in item:
                raise InputError(f"the item has no {name!r}. {_FORM}")
        if self._order is not None:
            arrays["witnesses"] = arrays["witnesses"][self._order]
        if "action" in item and len(self.actions) != 1:  # with one action there is nothing to request
            if item["action"] is None:
                raise InputError("this pair has no action. Give one to every pair, or to none.")
            index = self._typed[item["action"]] if self._typed else self._action(item["action"])
            arrays["action"] = np.array(index, np.int64)
            row["action"] = self.actions[index] if self.actions else row["action"]
        ranged = self.files is not None and self.files.value_range is not None
        kinds = (np.uint16, np.int32, np.float32) if ranged else (np.uint16,)
        if wide := [name for name in _IMAGES if name in arrays and arrays[name].dtype.type in kinds]:
            (low, high), (black, white) = self.auditor.value_range, self._raw_range([arrays[name] for name in wide])
            gain = (high - low) / (white - black)
            for name in wide:
                arrays[name] = np.multiply(with_white_marks(arrays[name], white), gain, dtype=np.float32)
                arrays[name] += np.float32(low - black * gain)
        return arrays

    def _raw_range(self, images: list[NDArray[Any]]) -> Range:
        """Black and white in images of more than 8 bits."""
        if self.files is not None and self.files.value_range is not None:
            return self.files.value_range
        low, high = self.auditor.value_range
        if high - low > 255:
            return low, high
        self._check_full_depth(images)
        return 0, 65535

    def _check_full_depth(self, images: list[NDArray[Any]]) -> None:
        if not all(map(looks_narrower, images)):
            return
        peak = max(int(image.max()) for image in images)
        if peak == min(int(image.min()) for image in images):  # one flat value, which no range can flatter
            return
        extent = f"reach only {peak}" if peak < 1 << 14 else f"are under {1 << 14} but for some bright marks"
        example = "value_range=(0, 4095)" if self.files is not None else "Auditor(..., value_range=(0, 4095))"
        raise _NarrowDataError(
            f"its 16-bit values {extent}, so they are probably 12- or 14-bit data. "
            f"Give their range, as in {example}, or 0 to 65535 if the images are just dark."
        )


def failed(row: Row, error: Exception, reason: str) -> Row:
    """The row of a pair that could not be audited."""
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    text = cause.replace(" in pair 0", "").encode(errors="backslashreplace").decode()[:1000]
    return {**row, "accepted": False, "valid": False, "patchwork": False, "reason": reason, "error": text}


def _note_resize(row: Row, item: Mapping[str, Any]) -> None:
    """`kept` is no column: it becomes part of `audited`."""
    if "kept" in item and isinstance(item.get("resize"), str) and item["resize"]:
        row["resize"], row["kept"] = item["resize"], float(item["kept"])


def _as_mapping(item: Any) -> Mapping[str, Any]:
    if isinstance(item, tuple | list) and len(item) == 2:
        return {"source": item[0], "edited": item[1]}
    if not isinstance(item, Mapping):
        raise InputError(f"the item is {described(item)}. {_FORM}")
    if "mask" in item and "free" not in item:
        raise InputError("the item has a 'mask', whose polarity is unknown. Call it 'free', with True on the edit.")
    return {"edited": item.get("coherent"), **item}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | Real) or getattr(value, "shape", None) == ()


def _text(value: Any) -> str:
    return str(value.tolist() if hasattr(value, "tolist") else value).encode(errors="backslashreplace").decode()


def _arrays(item: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    return {name: _array(name, item[name]) for name in (*_IMAGES, "free", "labels") if item.get(name) is not None}


def _array(name: str, value: Any) -> NDArray[Any]:
    """An array of a dtype that torch has. Its strides do not matter, since it is copied into a batch."""
    if memory.is_pillow(value) and name == "labels":
        value = np.array(value, np.int32)
    elif memory.is_pillow(value) or isinstance(value, list | tuple):
        value = (
            memory.mask(name, value)
            if name == "free"
            else memory.images(name, value, 3 if memory.is_pillow(value) else 4)
        )
    if isinstance(value, Tensor):
        tensor = value.float() if value.dtype == torch.bfloat16 else value
        return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)  # forcing costs microseconds
    if not isinstance(value, np.ndarray):
        raise InputError(f"{name} is {described(value)}. {_FORM}")
    return memory.plain_array(name, value)


def _checksum(row: Row, arrays: dict[str, NDArray[Any]], roles: Roles | None) -> int:
    text = [row, [(name, array.shape) for name, array in arrays.items()], roles and storage.fingerprint(*roles.state())]
    checksum = zlib.crc32(repr(text).encode())
    for array in arrays.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
