"""What the search must read next to settle each field of a verdict. `cpu_search.py` describes the search.

Each `ask_` function lists runs of cells and gives the list's length in words, or SETTLED once the bounds prove its
field. Estimates only choose what is read.
"""

from typing import Any, NamedTuple

import numpy as np

from cwtorch_kernels.buffers import load, store
from cwtorch_kernels.costs.cpu_runs import BAND, BEFORE, FIRST, LAST, RUN, STAGE, WITNESS
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.select.cpu_ranks import ranked
from cwtorch_kernels.simd import LANES, bits, count, lowest, where

SETTLED, STRIDE = -1, 5
USABLE, ALLOWED, SOUND, COMPLETE = 1, 2, 4, 8
"""A witness's flags. It is SOUND until a cost is found not to be finite, and COMPLETE once all cells are exact."""


class Shape(NamedTuple):
    witnesses: int
    roles: int
    pitch: int
    """The roles, padded with zeros to whole vectors."""
    columns: int
    exact: int
    """The last stage. The first, 0, has read nothing."""
    closer: int
    """The stage to which a witness is sampled before it is read in full."""
    room: int
    """For runs, in words."""


class Search(NamedTuple):
    """What is known of one pair. `bounds`, `estimates` and `stages` have a row for each witness."""

    bounds: Any
    estimates: Any
    stages: Any
    ceilings: Any
    """Each role's least exact cost."""
    flags: Any
    gains: Any
    """At each stage, the ratio of a cell's estimate to its bound; then a vector of zeros."""
    runs: Any
    spare: Any


@inlined
def ask(shape: Shape, known: Search, length: int, q: int, band: int, first: int, last: int, stage: int) -> int:
    """List a band's cells from column `first` up to `last`. Unless they become exact, they must be at one stage."""
    runs, run = known.runs, length - RUN
    before = 0 if stage == shape.exact else known.stages[q * shape.pitch + band * shape.columns + first]
    follows = length > 0 and runs[run + LAST] == first and runs[run + BAND] == band and runs[run + WITNESS] == q
    if follows and runs[run + BEFORE] == before and runs[run + STAGE] == stage:
        runs[run + LAST] = last
        return length
    if length == shape.room:  # a later round asks again
        return length
    runs[length + WITNESS], runs[length + BAND], runs[length + FIRST], runs[length + LAST] = q, band, first, last
    runs[length + BEFORE], runs[length + STAGE] = before, stage
    return length + RUN


@inlined
def _ask_cell(shape: Shape, known: Search, length: int, q: int, role: int, stage: int) -> int:
    band = role // shape.columns
    return ask(shape, known, length, q, band, role - band * shape.columns, role - band * shape.columns + 1, stage)


@inlined
def _stage_to_pass(shape: Shape, known: Search, cell: int, bar: Any) -> int:
    """The stage at which a cell's bound should exceed `bar`. Few rows mislead, so it goes at most STRIDE further."""
    stage, now = 0, known.stages[cell]
    for first in range(0, shape.exact, LANES):
        stage += count(bar * load(known.gains, first) >= known.estimates[cell])
    stage = now + 1 if stage <= now else now + STRIDE if stage > now + STRIDE else stage
    return stage if stage < shape.exact else shape.exact


@inlined
def _count_over(shape: Shape, table: Any, q: int, bar: Any) -> int:
    over = 0
    for role in range(0, shape.pitch, LANES):
        over += count(load(table, q * shape.pitch + role) > bar)
    return over


@inlined
def _ask_witness(shape: Shape, known: Search, q: int, in_full: bool) -> int:
    """A closer look at a witness that may lead; or, if it has had that, all of it."""
    length = 0
    for role in range(0 if in_full else shape.roles):
        if known.stages[q * shape.pitch + role] < shape.closer:
            length = _ask_cell(shape, known, length, q, role, shape.closer)
    for band in range(0 if length else shape.roles // shape.columns):
        length = ask(shape, known, length, q, band, 0, shape.columns, shape.exact)
    return length


@inlined
def _ask_proof(shape: Shape, known: Search, length: int, q: int, missing: int, bar: Any) -> int:
    """More rows of the `missing` cells that are likeliest to exceed `bar`, of those not yet known to."""
    row = q * shape.pitch
    for role in range(0, shape.pitch, LANES):
        proved = load(known.bounds, row + role) > bar
        store(known.spare, role, where(proved, 0, load(known.estimates, row + role)), LANES)
    cutoff = ranked(known.spare, 0, shape.pitch, LANES, missing)
    for first in range(0, shape.pitch, LANES):
        chosen = bits(load(known.spare, first) >= cutoff)
        while chosen and missing:
            role = first + lowest(chosen)
            length = _ask_cell(shape, known, length, q, role, _stage_to_pass(shape, known, row + role, bar))
            chosen, missing = chosen & (chosen - 1), missing - 1
    return length


@inlined
def ask_rivals(shape: Shape, known: Search, among: int, rank: int, threshold: Any, repair: bool) -> int:
    """For the grade of the witnesses with the flags `among`, or else for their `repair` number.

    The leader is the best complete witness. For the grade, each rival needs `rank` cells above the leader's grade, or
    at it if the rival comes later. For the repair number, it needs as many above `threshold` as the leader has.
    """
    real = type(threshold)
    leader, grade, fewest = shape.witnesses, real(np.inf), shape.roles
    for q in range(shape.witnesses):
        if known.flags[q] & (among | COMPLETE) == among | COMPLETE:
            own = ranked(known.bounds, q * shape.pitch, shape.pitch, LANES, rank)
            over = _count_over(shape, known.bounds, q, threshold)
            leader, grade = q if own < grade else leader, own if own < grade else grade
            fewest = over if over < fewest else fewest
    needed, earlier_bar = (fewest, threshold) if repair else (rank, grade)
    later_bar = threshold if repair else np.nextafter(grade, real(-1))

    length, contender, least_over, least_grade = 0, -1, needed, real(np.inf)
    for q in range(shape.witnesses):
        bar = later_bar if q > leader else earlier_bar
        is_rival = known.flags[q] & (among | COMPLETE) == among
        missing = needed - _count_over(shape, known.bounds, q, bar) if is_rival else 0
        if missing <= 0:
            continue
        over = _count_over(shape, known.estimates, q, bar)
        if over >= needed:
            length = _ask_proof(shape, known, length, q, missing, bar) if contender < 0 else 0
        elif over <= least_over:
            likely = ranked(known.estimates, q * shape.pitch, shape.pitch, LANES, rank)
            if over < least_over or likely < least_grade:
                contender, least_over, least_grade = q, over, likely
    if contender >= 0:  # a better leader makes every proof cheaper, so those wait
        return _ask_witness(shape, known, contender, leader == shape.witnesses)
    return length if length else SETTLED


@inlined
def ask_local(shape: Shape, known: Search, rank: int) -> int:
    """For the local score: the `rank` roles with the highest ceilings need a lower one, or proof that there is none."""
    bar, length, left = ranked(known.ceilings, 0, shape.pitch, LANES, rank), 0, rank
    for role in range(shape.roles):
        if not left or known.ceilings[role] < bar:
            continue
        left, contender, least = left - 1, -1, bar
        for q in range(shape.witnesses):
            if known.flags[q] & USABLE and known.estimates[q * shape.pitch + role] < least:
                contender, least = q, known.estimates[q * shape.pitch + role]
        for q in range(shape.witnesses):
            cell = q * shape.pitch + role
            if q == contender or (contender < 0 and known.flags[q] & USABLE and known.bounds[cell] < bar):
                stage = shape.exact if q == contender else _stage_to_pass(shape, known, cell, bar)
                length = _ask_cell(shape, known, length, q, role, stage)
    return length if length else SETTLED
