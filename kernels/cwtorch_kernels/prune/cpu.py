"""The Numba kernel that plans a round of pruning. `reference.py` describes the op, and this follows its names.

One pass over a pair's table finds the leaders, and a second gives each cell its step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int32

from cwtorch_kernels.buffers import View, buffer, empty, fetch, load, spec, store
from cwtorch_kernels.jit import Kernel, Launch, inlined, specialised
from cwtorch_kernels.operands import Addresses, Steps, addresses, lanes_for, reading, steps
from cwtorch_kernels.prune.reference import ALIKE, CAUTION, POWERS, Round
from cwtorch_kernels.select.cpu_ranks import FLAGS, INDICES, active_roles, audited_pixels, ranked
from cwtorch_kernels.simd import (
    absolute,
    bits,
    count,
    lane,
    maximum,
    minimum,
    ramp_like,
    splat_like,
    sqrt,
    to_int,
    total,
    where,
)

SOUND, ASKED, TRUSTED = 1, 2, 4
"""A witness's flags. Only a sound one is asked for."""


class Settings(NamedTuple):
    count: int  # type: ignore[assignment]
    roles: int
    pitch: int
    """The roles, padded to whole vectors."""
    rank: int
    bands: int
    squarings: int
    """A cost, squared this often, grows in proportion to the rows that are read."""
    probe_step: int
    threshold: float
    diagnostics: bool
    last: bool
    support: Steps
    pixels: Steps
    least_pixels: Steps
    allowed: Steps


@inlined
def _sum(values: Any, size: int, lanes: int, zero: Any) -> Any:
    summed = splat_like(values, zero)
    for role in range(0, size, lanes):
        summed = summed + load(values, role)
    return total(summed)


@inlined
def _leader(values: Any, states: Any, among: int, witnesses: int, infinity: Any) -> Any:
    """The least of `values` over the witnesses with all the flags `among`, and the first one with it."""
    least, leader = infinity, 0
    for q in range(witnesses):
        if states[q] & among == among and values[q] < least:
            least, leader = values[q], q
    return least, leader


@inlined
def _step_for(estimate: Any, bar: Any, read: Any, given: Settings) -> Any:
    """The largest power of two below `read` at which a cell should be seen to exceed `bar`."""
    ratio, step, power = estimate / bar, splat_like(read, type(lane(read, 0))(1)), 2
    for _ in range(given.squarings):
        ratio = ratio * ratio
    while power < given.probe_step:
        step, power = where((ratio >= CAUTION * power) & (read > power), power, step), 2 * power
    return step


@specialised
def _kernel(reals: str, step_spec: str, support_spec: str) -> Kernel:
    real, lanes = getattr(np, reals.split(":")[0]), int(reals.split(":")[3])
    itemsize, holder_spec = np.dtype(real).itemsize, spec(torch.int32, lanes=lanes)

    def plan_round(start: int, stop: int, scratch: View, given: Settings, at: Addresses) -> None:
        witnesses, roles, pitch, rank, last = given.count, given.roles, given.pitch, given.rank, given.last
        size, s, p, zero, infinity = stop * witnesses * roles, given.support, given.pixels, real(0), real(np.inf)
        table, read = buffer((at[0], size), reals), buffer((at[1], size), step_spec)
        support, pixels = buffer((at[2], s[0]), support_spec), buffer((at[3], 0), "int32:int64:1")
        least_pixels, allowed = buffer((at[4], 0), "int32:int64:1"), buffer((at[5], 0), FLAGS)
        row_steps, now_read = buffer((at[6], 0), FLAGS), buffer((at[7], 0), FLAGS)
        states, proved = buffer((scratch[0], 0), INDICES), buffer((scratch[1], 0), reals)
        likely, surely_over = buffer((scratch[2], 0), reals), buffer((scratch[3], 0), reals)
        likely_over, ceilings = buffer((scratch[4], 0), reals), buffer((scratch[5], 0), reals)
        floors, holders = buffer((scratch[6], 0), reals), buffer((scratch[7], 0), holder_spec)
        threshold, trust = real(given.threshold), TRUSTED if last else 0

        for b in range(start, stop):
            for role in range(0, pitch, lanes):
                store(ceilings, role, splat_like(table, infinity), lanes)
                store(floors, role, splat_like(table, infinity), lanes)
            negative, usable, least = 0, True, least_pixels[b * given.least_pixels[1]] if at[3] and at[4] else 0
            for q in range(witnesses):
                if q == 0 or s[2] or p[2]:
                    usable = audited_pixels(pixels, b * p[1] + q * p[2], given.bands) >= least
                    usable &= active_roles(support, b * s[1] + q * s[2] if at[2] else -1, roles, lanes) >= rank
                bounds = buffer((scratch[8] + q * pitch * itemsize, 0), reals)
                estimates = buffer((scratch[9] + q * pitch * itemsize, 0), reals)
                cells, broken, partial, sure, probable = (b * witnesses + q) * roles, 0, 0, 0, 0
                for role in range(0, pitch, lanes):
                    inside = ramp_like(table, int32(role)) < roles
                    cost = where(inside, fetch(table, cells + role), 0)
                    step = fetch(read, cells + role) if at[1] else splat_like(table, real(given.probe_step))
                    bound = where(absolute(cost) < (infinity if usable else zero), cost, infinity)
                    bound, step = where(inside, bound, 0), where(inside, step, 1)
                    negative |= bits((cost < 0) & (cost > -infinity))
                    broken, partial = broken | bits(bound == infinity), partial | bits(step != 1)
                    store(ceilings, role, minimum(where(step == 1, bound, infinity), load(ceilings, role)), lanes)
                    for _ in range(given.squarings):
                        step = sqrt(step)
                    estimate, floor = bound if last else bound * step, load(floors, role)
                    store(
                        holders, role, where(estimate < floor, splat_like(table, int32(q)), load(holders, role)), lanes
                    )
                    store(floors, role, minimum(estimate, floor), lanes)
                    store(bounds, role, bound, lanes)
                    store(estimates, role, estimate, lanes)
                    sure, probable = sure + count(inside & (bound > threshold)), probable + count(estimate > threshold)
                asked = at[5] == 0 or allowed[b * given.allowed[1] + q] != 0
                states[q] = 0 if broken else SOUND | (ASKED if asked else 0) | (0 if partial else TRUSTED)
                surely_over[q], likely_over[q] = sure, probable
                if not (broken or negative):
                    proved[q] = ranked(bounds, 0, pitch, lanes, rank)
                    likely[q] = ranked(estimates, 0, pitch, lanes, rank) if partial and not last else proved[q]
                else:
                    proved[q] = likely[q] = infinity

            bar, leader = _leader(likely, states, SOUND | trust, witnesses, infinity)
            asked_bar, asked_leader = _leader(likely, states, ASKED | trust, witnesses, infinity)
            fewest, repairer = _leader(likely_over, states, ASKED | trust, witnesses, infinity)
            local = ranked(floors, 0, pitch, lanes, rank) if given.diagnostics and not negative else infinity

            for q in range(witnesses):
                bounds = buffer((scratch[8] + q * pitch * itemsize, 0), reals)
                estimates = buffer((scratch[9] + q * pitch * itemsize, 0), reals)
                sound, asked, cells = states[q] & SOUND != 0, states[q] & ASKED != 0, (b * witnesses + q) * roles
                rival = sound and (proved[q] <= bar if q <= leader else proved[q] < bar)
                asked_rival = asked and (proved[q] <= asked_bar if q <= asked_leader else proved[q] < asked_bar)
                repair_rival = given.diagnostics and asked and surely_over[q] < fewest
                in_full = rival or asked_rival or repair_rival
                grade_bar, cutoff = asked_bar if asked_rival else bar if rival else real(-1), infinity
                if not last:
                    in_full = (
                        (sound and q == leader)
                        or (asked and q == asked_leader)
                        or (given.diagnostics and asked and q == repairer)
                    )
                    if sound and not in_full and likely[q] < ALIKE * bar:
                        in_full = likely[q] * roles < ALIKE * _sum(estimates, pitch, lanes, zero)
                    if repair_rival and not (in_full or negative):
                        cutoff = ranked(estimates, 0, pitch, lanes, int(fewest))
                for role in range(0, pitch, lanes):
                    bound, estimate, floor = load(bounds, role), load(estimates, role), load(floors, role)
                    before = fetch(read, cells + role) if at[1] else splat_like(table, real(given.probe_step))
                    step, ceiling = splat_like(table, real(in_full)), load(ceilings, role)
                    if last:
                        step = where((ceiling > local) & (bound < ceiling), 1, step)
                    elif not in_full:
                        bars = where(estimate >= likely[q], splat_like(table, grade_bar), -1)
                        bars = where(estimate >= cutoff, maximum(bars, threshold), bars)
                        bars = where((floor >= local) & (ceiling < infinity), maximum(bars, floor), bars)
                        if bits(bound <= bars):
                            step = where(bound <= bars, _step_for(estimate, bars, before, given), 0)
                        if given.diagnostics:
                            step = where((ceiling >= local) & (load(holders, role) == q), 1, step)
                    step = where((before != 1) & (bound < (-infinity if negative else infinity)), step, 0)
                    store(row_steps, cells + role, to_int(step), size - cells - role)
                    store(now_read, cells + role, to_int(where(step > 0, step, before)), size - cells - role)

    return plan_round


@reading(("table", "read", "support", "pixels", "least_pixels", "allowed"), support=1, allowed=1)
def prepare_plan_round(
    *tensors: Any, loss: str, probe_step: int, threshold: float, exceptions: int, diagnostics: bool, last: bool
) -> Callable[..., Round]:
    table, _, support, pixels, least_pixels, allowed = tensors
    shape, working, lanes = table.shape, table.dtype, lanes_for(table.dtype)
    (pairs, witnesses, roles), pitch = shape, -(-shape[2] // lanes) * lanes
    settings = Settings(
        count=witnesses,
        roles=roles,
        pitch=pitch,
        rank=exceptions + 1,
        bands=0 if pixels is None else pixels.shape[2],
        squarings=POWERS[loss].bit_length() - 1,
        probe_step=probe_step,
        threshold=float(threshold),
        diagnostics=diagnostics,
        last=last,
        support=steps(support, 3),
        pixels=steps(pixels, 3),
        least_pixels=steps(least_pixels),
        allowed=steps(allowed, 2),
    )
    specs = (spec(dtype, working, lanes=lanes) for dtype in (working, torch.uint8))
    kernel = _kernel(*specs, spec(working if support is None else support.dtype, lanes=lanes))
    scratch = *[witnesses] * 5, *[pitch] * 3, *[witnesses * pitch] * 2
    run = Launch(kernel, pairs, 16 * table.numel(), scratch)

    def launch(*tensors: Any) -> Round:
        found = Round(empty(shape, torch.uint8), empty(shape, torch.uint8))
        run(settings, addresses((*tensors, *found)))
        return found

    return launch
