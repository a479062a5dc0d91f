"""Stacks pairs of like shape, and audits a stack into rows."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.audit import Auditor, Roles, grid, regional_costs
from cwtorch.errors import InputError
from cwtorch.scoring.feed import Pair, failed
from cwtorch.scoring.results import Row

BATCH_BYTES = 24 << 20
HELD_BYTES = 64 << 20
"""Bounds on one batch, and on all that wait to fill up. A single larger pair still goes through."""
_WHOLE = grid(1)
_CONVEX = ("parameters", "lower", "upper", "repair_lower")


class Batch(NamedTuple):
    """Rows and their stacked tensors. Rows that already have an error come with none."""

    rows: list[Row]
    tensors: dict[str, Tensor]
    roles: Roles | None = None

    def call(self, auditor: Auditor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The arguments with which `auditor` takes this batch."""
        tensors, roles = self.tensors, self.roles
        if "labels" in tensors:
            count = max(int(tensors["labels"].max()), auditor.exceptions) + 1
            roles = Roles.from_labels(tensors["labels"], count=count)
        options = {"action": tensors.get("action"), "free": tensors.get("free"), "roles": roles}
        return tensors["witnesses" if "witnesses" in tensors else "source"], tensors["edited"], options

    def to(self, device: torch.device) -> "Batch":
        return self._replace(tensors={name: each.to(device, non_blocking=True) for name, each in self.tensors.items()})


class _Stack:
    """Pairs of one shape. Its memory is used again, since fresh pages cost more than the copy into them."""

    def __init__(self, roles: Roles | None) -> None:
        self.roles = roles
        self.rows: list[Row] = []
        self.arrays: dict[str, NDArray[Any]] = {}
        self.held = 0

    def add(self, pair: Pair) -> None:
        count = len(self.rows)
        for name, array in pair.arrays.items():
            stack = self.arrays.get(name)
            if stack is None or count == len(stack):
                self.arrays[name] = np.empty((max(2 * count, 1), *array.shape), array.dtype)
                self.held += array.nbytes * max(count, 1)
                if stack is not None:
                    self.arrays[name][:count] = stack
            self.arrays[name][count] = array
        self.rows.append(pair.row)

    def empty(self) -> Iterator[Batch]:
        if rows := self.rows:
            self.rows = []
            yield Batch(rows, {name: torch.from_numpy(x[: len(rows)]) for name, x in self.arrays.items()}, self.roles)


def stacked(strips: Iterable[Iterable[Pair]]) -> Iterator[Batch]:
    """Batches that together hold all pairs; none spans two strips. Each is valid until the next is drawn."""
    stacks: dict[Hashable, _Stack] = {}
    held = 0
    for strip in strips:
        for pair in strip:
            if not pair.arrays:
                yield Batch([pair.row], {})
                continue
            key = (id(pair.roles), *[(name, array.shape, array.dtype) for name, array in pair.arrays.items()])
            stacks[key] = stack = stacks.pop(key, None) or _Stack(pair.roles)  # the last used comes last
            held -= stack.held
            stack.add(pair)
            held += stack.held
            if len(stack.rows) * sum(array.nbytes for array in pair.arrays.values()) >= BATCH_BYTES:
                yield from stack.empty()
            while len(stacks) > 1 and (held > HELD_BYTES or len(stacks) > 64):
                oldest = stacks.pop(next(iter(stacks)))
                held -= oldest.held
                yield from oldest.empty()
        for stack in stacks.values():
            yield from stack.empty()


@torch.no_grad()
def judge(auditor: Auditor, batch: Batch, diagnostics: bool = True) -> list[Row]:
    """The finished rows. A pair that the auditor refuses gets the reason, and leaves the others alone."""
    if not batch.tensors:
        return batch.rows
    try:
        columns = _columns(auditor, batch, diagnostics)
    except InputError as error:
        if len(batch.rows) == 1:
            return [failed(batch.rows[0], str(error).replace(" in pair 0", ""))]
        middle, rows = len(batch.rows) // 2, []
        for half in (slice(middle), slice(middle, None)):
            tensors = {name: tensor[half] for name, tensor in batch.tensors.items()}
            rows += judge(auditor, Batch(batch.rows[half], tensors, batch.roles), diagnostics)
        return rows
    for row, values in zip(batch.rows, zip(*columns.values(), strict=True), strict=True):
        row.update(zip(columns, values, strict=True))
        if not row["valid"]:  # these would depend on the other pairs of the batch, or mean nothing
            row.update(dict.fromkeys(("witness", "witness_name", "requested_witness", "repair", *_CONVEX)))
            row.update(certificate=[], blocked=[])
    return batch.rows


def _columns(auditor: Auditor, batch: Batch, diagnostics: bool) -> dict[str, list[Any]]:
    source, edited, options = batch.call(auditor)
    verdict = auditor(source, edited, diagnostics, **options)
    names = ("accepted", "grade", "witness", "requested", "requested_witness", "local", "repair", "audited", "valid")
    fields = {name: getattr(verdict, name, None) for name in (*names, *_CONVEX)}
    columns = {name: values.tolist() for name, values in fields.items() if values is not None}
    if diagnostics:
        witnesses = auditor.atlas.suited_to(source).names
        columns["witness_name"] = [witnesses[index] for index in columns["witness"]]
        columns["patchwork"] = verdict.patchwork.tolist()
        columns["certificate"], columns["blocked"] = _indices(verdict.certificate), _indices(verdict.blocked)
        if "source" in batch.tensors:
            columns["changed"] = _changed(batch.tensors["source"], edited, options["free"], auditor.value_range)
    return columns


def _indices(flags: Tensor) -> list[list[int]]:
    """The indices of each row's flags."""
    array = flags.numpy(force=True)
    found, ends = array.nonzero()[1].tolist(), array.sum(1).cumsum().tolist()
    return [found[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _changed(source: Tensor, edited: Tensor, free: Tensor | None, value_range: tuple[float, float]) -> list[float]:
    """The RMS difference inside the mask, or over the whole image if there is none, as a share of the range."""
    outside = None if free is None else free.logical_not()
    costs = regional_costs(edited, source[:, None], _WHOLE, "rmse", outside, value_range, min_support=0, sync=False)
    return costs.flatten().tolist()
