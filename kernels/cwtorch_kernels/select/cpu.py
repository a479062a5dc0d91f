"""Prepares and launches the Numba kernels for selection. `reference.py` describes the ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cwtorch_kernels.buffers import buffer, empty, spec
from cwtorch_kernels.jit import Kernel, Launch, specialised
from cwtorch_kernels.operands import ANY_STRIDES, Addresses, addresses, lanes_for, reading, steps
from cwtorch_kernels.select.cpu_miniature import prepare_miniatures
from cwtorch_kernels.select.cpu_ranks import FLAGS, INDICES
from cwtorch_kernels.select.cpu_select import Offsets, Table, select_kernel
from cwtorch_kernels.select.fields import NOTHING_TO_AUDIT, TOTALS, Packed, Packing

_SUMMED = "reason", "grade", "requested", "local", "repair", "blocked"
_FIRST_ROLE = len(TOTALS)


@specialised
def _totals_kernel(real_spec: str) -> Kernel:
    real = getattr(np, real_spec.split(":")[0])

    def add_to_totals(start: int, stop: int, pairs: int, roles: int, bar: float, at: Addresses) -> None:
        """One thread adds all the pairs, in order."""
        totals, counted = buffer((at[0], 0), "float64:float64:1"), buffer((at[1], 0), FLAGS)
        reasons, grades = buffer((at[2], 0), FLAGS), buffer((at[3], 0), real_spec)
        requests, local = buffer((at[4], 0), real_spec), buffer((at[5], 0), real_spec)
        repairs, blocked, threshold = buffer((at[6], 0), INDICES), buffer((at[7], 0), FLAGS), real(bar)
        for b in range(pairs):
            if at[1] and not counted[b]:
                continue
            totals[_FIRST_ROLE - 1 if reasons[b] == NOTHING_TO_AUDIT else 0] += 1
            if requests[b] < np.inf:
                totals[1] += 1
                totals[2] += requests[b] <= threshold
                totals[3] += local[b] <= threshold
                totals[4] += local[b] <= threshold < grades[b]
                totals[5] += grades[b]
                totals[6] += requests[b]
                totals[7] += repairs[b]
            for role in range(roles):
                totals[_FIRST_ROLE + role] += blocked[b * roles + role]

    return add_to_totals


@reading(("totals", "counted", *_SUMMED), changes="totals")
def prepare_add_to_totals(*tensors: Any, threshold: float) -> Callable[..., None]:
    run, (pairs, roles) = Launch(_totals_kernel(spec(tensors[3].dtype)), 1, 0), tensors[-1].shape
    return lambda *tensors: run(pairs, roles, float(threshold), addresses(tensors))


@reading(
    ("costs", "support", "pixels", "least_pixels", "allowed", "reasons", "source", "totals", "counted"),
    changes="totals",
    costs=1,
    support=1,
    allowed=1,
    source=ANY_STRIDES,
)
def prepare_select_witness(
    *tensors: Any,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    locate: bool,
    area: int,
    miniature: Sequence[float],
) -> Callable[..., Packed]:
    costs, support, pixels, least_pixels, allowed, _, source, totals, _ = tensors
    (pairs, count, roles), packing = costs.shape, Packing(costs, diagnostics=diagnostics, locate=locate)
    offsets, lanes = Offsets(*(packing.fields[name].offset for name in Offsets._fields)), lanes_for(costs.dtype)
    table = Table(
        count=count,
        roles=roles,
        rank=exceptions + 1,
        bands=0 if pixels is None else pixels.shape[2],
        area=area,
        threshold=float(threshold),
        diagnostics=diagnostics,
        locate=locate,
        screened=source is not None,
        costs=steps(costs),
        support=steps(support, 3),
        pixels=steps(pixels, 3),
        least_pixels=steps(least_pixels),
        allowed=steps(allowed, 2),
    )
    support_spec = spec(costs.dtype if support is None else support.dtype, lanes=lanes)
    plain = diagnostics and not exceptions and support is None and pixels is None
    kernel = select_kernel(spec(costs.dtype, lanes=lanes), support_spec, plain)
    run = Launch(kernel, pairs, 2 * pairs * count * (roles + 64), (roles + lanes, roles + lanes, count))
    find_miniatures = None if source is None else prepare_miniatures(source, *miniature)
    add = None if totals is None else Launch(_totals_kernel(spec(costs.dtype)), 1, 0)
    summed = [getattr(offsets, name) for name in _SUMMED]

    def launch(*tensors: Any) -> Packed:
        block, at = empty(packing.size, torch.uint8), addresses(tensors)
        out = block.data_ptr()
        if find_miniatures is not None:
            find_miniatures(at[6], out + offsets.reason)
        run(table, offsets, at, out)
        if add is not None:
            add(pairs, roles, table.threshold, (*at[7:], *[out + offset for offset in summed]))
        return Packed(block, packing)

    return launch
