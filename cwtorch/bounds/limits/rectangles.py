"""The share of units in any set of cells, from the rectangles A × B that lie inside it.

With no relation, the sharp lower end is the greatest μ₀(A) + μ₁(B) − 1 among them (Hall's theorem), and the upper end
is that of the other cells.
"""

from dataclasses import dataclass

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.limits.binomials import Overlaps
from cwtorch.bounds.limits.samples import Sample
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.solvers.transport import Transport

MAX_CELLS = 1_000_000
"""Of a table whose rectangles are looked for."""

MOST_SET_STATES = 256
"""Of a regime all of whose sets of states are paid for."""

_LISTED = 3  # rectangles for each state; past that, a limit for each would be wider than a band around each cell


@dataclass(frozen=True)
class Rectangles:
    """Limits for a payoff with two values.

    Attributes:
        values: the payoff outside the event, and inside it.
        inside, outside: (K₀,K₁) the event's cells and the others. Both include the cells that can carry no mass.
        listed: for each of the two, (R,K₀) the rows of its largest rectangles, or None if they are too many.
        few: whether both are listed.
    """

    values: tuple[float, float]
    inside: Flags
    outside: Flags
    listed: tuple[Flags | None, Flags | None]
    few: bool

    @classmethod
    def of(cls, event: Flags, support: Relation, values: tuple[float, float]) -> "Rectangles | None":
        """`event` marks cells of `support`. None if there are too many rectangles to gain anything."""
        if support.shape[0] * support.shape[1] > MAX_CELLS:
            return None
        inside, outside = np.ones((2, *support.shape), bool)
        inside[support.rows, support.cols], outside[support.rows, support.cols] = event, ~event
        listed = _largest(inside), _largest(outside)
        few = all(rows is not None for rows in listed)
        if not few and min(support.shape) > MOST_SET_STATES:
            return None
        return cls(values, inside, outside, listed, few)

    def ends(self, sample0: Sample, sample1: Sample, budgets: Floats, alpha: float) -> Floats:
        """(B,2) limits that hold together with probability 1 − α."""
        lower = least_share(self.inside, self.listed[0], sample0, sample1, alpha / 2)
        upper = 1 - least_share(self.outside, self.listed[1], sample0, sample1, alpha / 2)
        return payoff_ends(lower, upper, self.values)


def payoff_ends(lower: Floats, upper: Floats, values: tuple[float, float]) -> Floats:
    """(B,2) limits for a payoff that has the second of `values` in an event, from limits for the event's share."""
    shares = np.stack([lower, upper] if values[0] < values[1] else [upper, lower], 1).clip(0, 1)
    ends: Floats = values[0] * (1 - shares) + values[1] * shares
    return ends


def _largest(cells: Flags) -> Flags | None:
    """(R,K₀) the rows of each rectangle in `cells` that cannot be enlarged. They are intersections of columns."""
    height = len(cells)
    columns = {int.from_bytes(bits.tobytes(), "little") for bits in np.packbits(cells.T, 1, bitorder="little")}
    found: set[int] = set()
    for column in sorted(columns, key=int.bit_count):
        found |= {column & rows for rows in found} | {column}
        if len(found) > _LISTED * sum(cells.shape):
            return None
    found.discard(0)
    packed = np.frombuffer(b"".join(rows.to_bytes(-(-height // 8), "little") for rows in sorted(found)), np.uint8)
    return np.unpackbits(packed.reshape(len(found), -(-height // 8)), 1, height, bitorder="little").astype(bool)


def _columns(rows: Flags, cells: Flags) -> Flags:
    """(...,K₁) the columns that complete each set of `rows` to a rectangle in `cells`."""
    complete: Flags = rows.astype(np.float32) @ (~cells).astype(np.float32) == 0
    return complete


def _whole(sets: Flags) -> Flags:
    return np.asarray(sets.all(1))


def least_share(cells: Flags, listed: Flags | None, sample0: Sample, sample1: Sample, tail: float) -> Floats:
    """(B,) a lower limit for the share of units in `cells`, from the rectangles with the `listed` rows, or from all."""
    (counts0, units0), (counts1, units1) = sample0, sample1
    if listed is None:  # take the sample's best rectangle, and pay for every one that it could have been
        laws = np.hstack([counts / counts.sum(1, keepdims=True) for counts in (counts0, counts1)])
        rows = Transport(Relation.from_mask(~cells), laws, laws).blocked
        cols, tail = _columns(rows, cells), tail / 2.0 ** min(cells.shape)
        rows = _columns(cols, cells.T)
        hits0, hits1 = (counts0 * rows).sum(1, keepdims=True), (counts1 * cols).sum(1, keepdims=True)
        overlaps = Overlaps(hits0, units0, hits1, units1, _whole(rows)[:, None], _whole(cols)[:, None])
    else:
        cols, tail = _columns(listed, cells), tail / max(len(listed), 1)
        overlaps = Overlaps(counts0 @ listed.T, units0, counts1 @ cols.T, units1, _whole(listed), _whole(cols))
    gains = overlaps.approximate(tail)
    best = (gains > 0) & (gains == gains.max(1, keepdims=True, initial=0))
    found: Floats = overlaps.exact(tail, best).max(1, initial=0)
    return found
