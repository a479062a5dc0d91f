"""Minimal transversals of the blocker hypergraph (Proposition 4).

`weights` (Q,M) say how much each role counts against each witness: 0, 1, or `need` for a role that rules it out
alone. A transversal is a set of roles that counts at least `need` against every witness.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.integer]


def minimal_transversal(weights: Weights, need: int, merit: NDArray[np.floating]) -> list[int]:
    """A small inclusion-minimal transversal, of which one must exist. `merit` (M,), in [0, 1), breaks ties.

    It takes the role that counts against most open witnesses until none is open, then drops what became idle.

    >>> minimal_transversal(np.array([[1, 1, 0], [0, 1, 1]]), 1, np.zeros(3))
    [1]
    """
    against = weights.astype(bool)
    gain, loads = against.sum(0, dtype=np.int32) + merit, np.zeros(len(weights), np.int64)
    chosen, open_ = [], np.ones(len(weights), bool)
    while True:
        chosen.append(role := int(gain.argmax()))
        gain[role] = -np.inf
        loads += weights[:, role]
        (closed,) = (open_ & (loads >= need)).nonzero()
        open_[closed] = False
        if not open_.any():
            break
        for witness in closed:
            gain -= against[witness]
    kept = []
    for role in reversed(chosen):
        if (without := loads - weights[:, role]).min() >= need:
            loads = without
        else:
            kept.append(role)
    return sorted(kept)


def minimal_transversals(weights: Weights, need: int) -> Iterator[list[int]]:
    """Every inclusion-minimal transversal, once, by depth-first search.

    A branch ends as soon as one of its roles is idle, because more roles cannot make it needed again.

    >>> list(minimal_transversals(np.array([[1, 1, 0], [0, 1, 1]]), 1))
    [[1], [0, 2]]
    """

    def extensions(chosen: list[int], spare: NDArray[np.bool_]) -> Iterator[tuple[list[int], NDArray[np.bool_]]]:
        own = weights[:, chosen]
        loads = own.sum(1)
        open_ = loads < need
        # Rule out each spare role that would leave a chosen one needed by no witness.
        for column in own.T:
            room = need - (loads - column)
            needing = (column > 0) & (room > 0)
            spare = spare & (weights[needing] < room[needing, None]).any(0)
        choices = weights[open_] * spare
        margins = loads[open_] + choices.sum(1) - need
        if margins.min() < 0:
            return
        roles = np.flatnonzero(choices[margins.argmin()])
        for role in roles[np.argsort(-np.count_nonzero(choices[:, roles], axis=0), kind="stable")].tolist():
            spare = spare.copy()
            spare[role] = False
            yield [*chosen, role], spare

    if not len(weights):
        yield []
        return
    stack = [extensions([], np.ones(weights.shape[1], bool))]
    while stack:
        branch = next(stack[-1], None)
        if branch is None:
            stack.pop()
        elif weights[:, branch[0]].sum(1).min() >= need:
            yield sorted(branch[0])
        else:
            stack.append(extensions(*branch))
