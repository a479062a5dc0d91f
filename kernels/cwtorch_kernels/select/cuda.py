"""Selection on a GPU: one launch and one allocation, unless the table is too large for one program a pair."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides
from cwtorch_kernels.select.cuda_miniature import describe_source
from cwtorch_kernels.select.cuda_pairs import NOTES, Extras, Summary, decide_pairs
from cwtorch_kernels.select.cuda_rows import name_roles, summarise_rows
from cwtorch_kernels.select.cuda_tables import (
    MOST_ROLES,
    TILE_CELLS,
    WARP_CELLS,
    Table,
    describe,
    exceptions_argument,
    tile_for,
)
from cwtorch_kernels.select.cuda_totals import add_pairs
from cwtorch_kernels.select.fields import Packed, Packing, Selection

LONGEST_TABLE, FEW_PAIRS = 1 << 17, 128
"""With fewer pairs than would occupy a GPU, a table of more cells is spread over a program for each witness."""


def prepare_select_witness(
    costs: Tensor,
    support: Tensor | None,
    pixels: Tensor | None,
    least_pixels: Tensor | None,
    allowed: Tensor | None,
    reasons: Tensor | None,
    source: Tensor | None,
    totals: Tensor | None,
    counted: Tensor | None,
    *,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    locate: bool,
    area: int,
    miniature: Sequence[float],
) -> Callable[..., Packed]:
    pairs, count, roles = costs.shape
    packing = Packing(costs, diagnostics=diagnostics, locate=locate)
    new_block = allocator(costs, (packing.size,), torch.uint8)
    shared = {
        **describe(Table(costs, support, pixels, least_pixels, allowed)),
        "at": Selection(**{name: field.offset for name, field in packing.fields.items()}),  # type: ignore[arg-type]
        "exceptions": exceptions_argument(exceptions),
        "threshold": float(threshold),
    }
    wanted = {"DIAGNOSTICS": diagnostics, "LOCATE": locate}
    large = roles > MOST_ROLES or (count * roles > LONGEST_TABLE and pairs < FEW_PAIRS)
    tile = {"BB": 1, "BQ": 256, "BM": 1, "num_warps": 4} if large else tile_for(costs)
    decide = Launcher(
        decide_pairs,
        (triton.cdiv(pairs, tile["BB"]),),
        extra_steps=Extras(*map(broadcast_strides, (reasons, totals, counted))),
        pairs=pairs,
        area=area,
        SUMMARISED=large,
        BS=WARP_CELLS * tile["num_warps"],
        **describe_source(source, miniature),
        **shared,
        **wanted,
        **tile,
    )
    if large:
        return _by_rows(costs, packing, decide, shared, wanted)

    def launch(*tensors: Tensor | None) -> Packed:
        costs, support, pixels, least_pixels, allowed, reasons, source, totals, counted = tensors
        block = new_block()
        decide(
            Table(costs, support, pixels, least_pixels, allowed), Extras(reasons, totals, counted), source, None, block
        )
        return Packed(block, packing)

    return launch


def _by_rows(
    costs: Tensor, packing: Packing, decide: Launcher, shared: dict[str, Any], wanted: dict[str, bool]
) -> Callable[..., Packed]:
    """Torch finds the order statistics: its `topk` spreads one long row over the whole GPU."""
    pairs, count, roles = costs.shape
    # Each role's least cost follows the table as one more row a pair, so that one `topk` gives `local` too.
    rows, local_rows = pairs * count, pairs if wanted["DIAGNOSTICS"] else 0
    across = min(max(triton.next_power_of_2(roles), 32), TILE_CELLS)
    tile = {"BM": across, "num_warps": max(across // WARP_CELLS, 1)}
    summarise = Launcher(summarise_rows, (rows,), **shared, **tile)
    name = Launcher(name_roles, (rows,), **shared, **wanted, **tile)
    new_block = allocator(costs, (packing.size,), torch.uint8)
    new_cleaned = allocator(costs, (rows + local_rows, roles))
    new_notes = allocator(costs, (pairs, count, NOTES.value), torch.int32)

    def tolerant(values: Tensor) -> Tensor:
        rank = int(shared["exceptions"]) + 1
        return values.amax(-1) if rank == 1 else values.topk(rank, sorted=False).values.amin(-1)

    def launch(*tensors: Any) -> Packed:
        table, (reasons, source, totals, counted) = Table(*tensors[:5]), tensors[5:]
        block, cleaned, notes = new_block(), new_cleaned(), new_notes()
        summarise(table, cleaned, notes, block)
        if local_rows:
            torch.amin(cleaned[:rows].view(pairs, count, roles), 1, out=cleaned[rows:])
        grades = tolerant(cleaned)
        summary = Summary(notes, grades, grades[rows:] if local_rows else None)
        decide(table, Extras(reasons, None, None), source, summary, block)
        name(table, notes, block)
        found: Any = Packed(block, packing)
        if totals is not None:
            columns = totals, counted, found.reason, found.grade, found.requested, found.local, found.repair
            prepare_add_to_totals(*columns, found.blocked, threshold=shared["threshold"])(*columns, found.blocked)
        return found  # type: ignore[no-any-return]

    return launch


def prepare_add_to_totals(*tensors: Any, threshold: float) -> Callable[..., None]:
    pairs, roles = tensors[-1].shape
    across = min(max(triton.next_power_of_2(roles), 16), 1024)
    together = max(WARP_CELLS // across, 1)
    return Launcher(
        add_pairs,
        (triton.cdiv(pairs, together), max(triton.cdiv(roles, across), 1)),
        steps=tuple(map(broadcast_strides, tensors)),
        pairs=pairs,
        roles=roles,
        threshold=float(threshold),
        BB=together,
        BM=across,
        num_warps=max(across // WARP_CELLS, 1),
    )
