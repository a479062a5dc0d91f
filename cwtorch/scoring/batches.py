"""Stacks pairs of like shape, and audits a stack into rows."""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.audit import Auditor, Reason, Roles, scales
from cwtorch.errors import InputError
from cwtorch.io.jpeg import Shape
from cwtorch.scoring.feed import Pair, failed
from cwtorch.scoring.metrics import Metrics
from cwtorch.scoring.metrics.pixels import Images, rmse
from cwtorch.scoring.pairs import JpegPair
from cwtorch.scoring.results import UNREADABLE, Row
from cwtorch_kernels.planes import copy_into
from cwtorch_kernels.scope.reference import FAINTEST_MARK

BATCH_BYTES = 24 << 20
HELD_BYTES = 64 << 20
"""Bounds on one batch, and on all that wait to fill up. A single larger pair still goes through."""
DEVICE_BYTES = 384 << 20
"""The bound on a batch of JPEG files once they are decoded: 256 pairs of 512². As files, it is 2 × BATCH_BYTES."""
_CONVEX = ("parameters", "lower", "upper", "repair_lower")


class Jpegs(NamedTuple):
    """The files of a batch in one tensor, which is cheap to send between processes: each source, then its edit."""

    data: Tensor
    lengths: list[int]
    shape: Shape


class StackedPairs(NamedTuple):
    """Rows and their stacked tensors. Rows that already have an error come with none."""

    rows: list[Row]
    tensors: dict[str, Tensor]
    roles: Roles | None = None
    jpegs: Jpegs | None = None
    """`source` and `edited`, if they are still to be decoded."""
    free: str | None = None

    def call(self, auditor: Auditor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The arguments with which `auditor` takes this batch."""
        tensors, roles = self.tensors, self.roles
        if "labels" in tensors:
            count = max(int(tensors["labels"].max()), auditor.exceptions) + 1
            roles = Roles.from_labels(tensors["labels"], count=count)
        options = {"action": tensors.get("action"), "free": tensors.get("free", self.free), "roles": roles}
        return tensors["witnesses" if "witnesses" in tensors else "source"], tensors["edited"], options

    def to(self, device: torch.device) -> "StackedPairs":
        """Only a copy from pinned memory runs beside the GPU's other work."""
        pinned = {name: each.pin_memory() if device.type == "cuda" else each for name, each in self.tensors.items()}
        return self._replace(tensors={name: each.to(device, non_blocking=True) for name, each in pinned.items()})

    def part(self, pairs: slice) -> "StackedPairs":
        tensors, jpegs = {name: tensor[pairs] for name, tensor in self.tensors.items()}, self.jpegs
        if jpegs is not None:
            start, stop, _ = pairs.indices(len(self.rows))
            lengths = jpegs.lengths[2 * start : 2 * stop]
            jpegs = Jpegs(jpegs.data.narrow(0, sum(jpegs.lengths[: 2 * start]), sum(lengths)), lengths, jpegs.shape)
        return self._replace(rows=self.rows[pairs], tensors=tensors, jpegs=jpegs)

    def halves(self) -> list["StackedPairs"]:
        middle = len(self.rows) // 2
        return [self.part(slice(middle)), self.part(slice(middle, None))]


class _Stack:
    """Pairs of one shape. Its memory is used again, since fresh pages cost more than the copy into them."""

    def __init__(self, first: Pair, room: int) -> None:
        """It starts with `room` for that many pairs, and grows as needed."""
        self.roles, self.free, self._room = first.roles, first.free, room
        self.rows: list[Row] = []
        self.arrays: dict[str, NDArray[Any]] = {}
        self.jpegs: list[JpegPair] = []
        self.held = self.filled = 0

    def add(self, pair: Pair) -> None:
        count = len(self.rows)
        for name, array in pair.arrays.items():
            stack = self.arrays.get(name)
            if stack is None or count == len(stack):
                self.arrays[name] = np.empty((2 * count or self._room, *array.shape), array.dtype)
                self.held += array.nbytes * (count or self._room)
                if stack is not None:
                    self.arrays[name][:count] = stack
            copy_into(self.arrays[name][count, ...], array)
            self.filled += array.nbytes
        if pair.jpegs is not None:
            self.jpegs.append(pair.jpegs)
            self.held += (encoded := len(pair.jpegs.source) + len(pair.jpegs.edited))
            self.filled += encoded
        self.rows.append(pair.row)

    @property
    def is_full(self) -> bool:
        if not self.jpegs:
            return self.filled >= BATCH_BYTES
        return self.filled >= 2 * BATCH_BYTES or 2 * len(self.rows) * math.prod(self.jpegs[0].shape) >= DEVICE_BYTES

    def empty(self) -> Iterator[StackedPairs]:
        if not (rows := self.rows):
            return
        jpegs = None
        if files := [file for pair in self.jpegs for file in (pair.source, pair.edited)]:
            data = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
            jpegs = Jpegs(data, list(map(len, files)), self.jpegs[0].shape)
            self.held -= len(data)
        self.rows, self.jpegs, self.filled = [], [], 0
        tensors = {name: torch.from_numpy(stack[: len(rows)]) for name, stack in self.arrays.items()}
        yield StackedPairs(rows, tensors, self.roles, jpegs, self.free)


def _room_for(pair: Pair) -> int:
    """How many such pairs fill a batch, if they are decoded."""
    if pair.jpegs is not None:
        return 1
    return -(-BATCH_BYTES // max(sum(array.nbytes for array in pair.arrays.values()), 1))


def stacked(strips: Iterable[Iterable[Pair]]) -> Iterator[StackedPairs]:
    """Batches that together hold all pairs; none spans two strips. Each is valid until the next is drawn."""
    stacks: dict[Hashable, _Stack] = {}
    for strip in strips:
        for pair in strip:
            if not pair.arrays and pair.jpegs is None:
                yield StackedPairs([pair.row], {})
                continue
            shapes = [(name, array.shape, array.dtype) for name, array in pair.arrays.items()]
            key = (id(pair.roles), pair.jpegs and pair.jpegs.shape, *shapes)
            # The last used comes last. The first shape is often the only one, so it gets all its room at once.
            stacks[key] = stack = stacks.pop(key, None) or _Stack(pair, 1 if stacks else _room_for(pair))
            stack.add(pair)
            if stack.is_full:
                yield from stack.empty()
            while len(stacks) > 1 and (len(stacks) > 64 or sum([each.held for each in stacks.values()]) > HELD_BYTES):
                yield from stacks.pop(next(iter(stacks))).empty()
        for stack in stacks.values():
            yield from stack.empty()


@torch.no_grad()
def audit_rows(
    auditor: Auditor, batch: StackedPairs, diagnostics: bool = True, sync: bool = True, metrics: Metrics | None = None
) -> list[Row]:
    """The finished rows. A pair that the auditor cannot take gets the cause, and leaves the others alone.

    Without `sync`, the host waits for the device once, for all columns. The rows are the same.
    """
    if not batch.tensors:
        return batch.rows
    try:
        columns = _columns(auditor, batch, diagnostics, sync, metrics)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        alone = len(batch.rows) == 1
        if isinstance(error, torch.AcceleratorError) or (alone and isinstance(error, torch.OutOfMemoryError)):
            raise  # the machine's fault, which a resumed run may not meet
        if alone:
            return [failed(batch.rows[0], error, _reason_for(error, auditor, batch))]
        columns = None  # the halves are tried once this traceback has let go of its memory
    if columns is None:
        return [row for half in batch.halves() for row in audit_rows(auditor, half, diagnostics, sync, metrics)]
    rows = []
    for index, (start, values) in enumerate(zip(batch.rows, zip(*columns.values(), strict=True), strict=True)):
        row = start.copy()
        row.update(zip(columns, values, strict=True))
        row["audited"] *= row.pop("kept", 1)
        if not row["valid"]:
            if not sync and row["reason"] != Reason.NOTHING_TO_AUDIT.text:  # only `sync` gives a range's error
                [row] = audit_rows(auditor, batch.part(slice(index, index + 1)), diagnostics, metrics=metrics)
            else:  # these would depend on the other pairs of the batch, or mean nothing
                row.update(dict.fromkeys(("witness", "witness_name", "requested_witness", "repair", *_CONVEX)))
                row.update(certificate=[], blocked=[])
        rows.append(row)
    return rows


def _reason_for(error: Exception, auditor: Auditor, pair: StackedPairs) -> str:
    """The auditor raises for a pair that does not suit its range. Without `sync`, it gives that as the reason."""
    if isinstance(error, InputError):
        with suppress(InputError):
            source, edited, options = pair.call(auditor)
            reason = Reason(int(auditor(source, edited, False, sync=False, **options).reason))
            if reason in (Reason.OUT_OF_RANGE, Reason.RANGE_TOO_WIDE):
                return reason.text
    return UNREADABLE


def _columns(
    auditor: Auditor, batch: StackedPairs, diagnostics: bool, sync: bool, metrics: Metrics | None
) -> dict[str, list[Any]]:
    source, edited, options = batch.call(auditor)
    sampling = not diagnostics and scales.are_fitted(auditor.loss)  # only a calibration does without diagnostics
    verdict = auditor(source, edited, diagnostics or sampling, sync=sync, **options)
    names = ["accepted", "grade", "witness", "requested", "requested_witness", "local", "repair", "audited", "valid"]
    names += ["reason", *_CONVEX, *(["patchwork", "certificate", "blocked"] if diagnostics else [])]
    fields = {name: values for name in names if (values := getattr(verdict, name, None)) is not None}
    free = batch.tensors.get("free")
    if (found := getattr(verdict, "free", None)) is not None:
        free, fields["free_share"] = found, found.sum((1, 2)).float() / found[0].numel()
    if diagnostics and "source" in batch.tensors:
        images = Images(batch.tensors["source"], edited, _flags(free), auditor.value_range)
        fields |= _changes(images)
        if metrics is not None and metrics.names:
            fields |= metrics(images)
    if not sync:
        fields = on_host(fields)
    columns: dict[str, list[Any]] = {
        name: _indices(values) if name in ("certificate", "blocked") else values.tolist()
        for name, values in fields.items()
    }
    columns["reason"] = [Reason(code).text if code else None for code in columns["reason"]]
    if sampling:
        columns["sample"] = scales.samples_of(verdict, edited.shape[1:])
    if diagnostics:
        witnesses = auditor.atlas.suited_to(source).names
        columns["witness_name"] = [witnesses[index] for index in columns["witness"]]
    return columns


def on_host(fields: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors of any dtypes, in one transfer."""
    names = sorted(fields, key=lambda name: -fields[name].element_size())  # widest first, so that all stay aligned
    flat = [fields[name].clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for name in names]
    parts = torch.cat(flat).cpu().split([len(each) for each in flat])
    return {
        name: part.view(fields[name].dtype).view(fields[name].shape) for name, part in zip(names, parts, strict=True)
    }


def _indices(flags: Tensor) -> list[list[int]]:
    """The indices of each row's flags."""
    array = flags.numpy(force=True)
    found, ends = array.nonzero()[1].tolist(), array.sum(1).cumsum().tolist()
    return [found[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _flags(free: Tensor | None) -> Tensor | None:
    if free is None:
        return None
    return free > FAINTEST_MARK if free.is_floating_point() else free.bool()


def _changes(images: Images) -> dict[str, Tensor]:
    """RMS differences, as shares of the range, inside and outside the mask, or over all of an image without one."""
    if images.free is None:
        return {"changed": rmse(images)}
    return {"changed": rmse(images._replace(free=~images.free)), "changed_outside": rmse(images)}
