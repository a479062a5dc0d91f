"""The witness nerve (4): which sets of roles one witness explains together."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, islice
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cwtorch.audit.explain.transversals import Weights, minimal_transversals
from cwtorch.checks import number, whole_number
from cwtorch.errors import InputError

Decision = Literal["accepted", "rejected", "undecided"]


def decision(lower: float, upper: float, threshold: float) -> Decision:
    """The verdict on a grade that is only known to lie between two bounds."""
    return "accepted" if upper <= threshold else "rejected" if lower > threshold else "undecided"


class ConvexFamily(NamedTuple):
    """One witness with continuous parameters. Those that fit a role form a convex set."""

    dimension: int
    roles: NDArray[np.int64]
    """The roles that are audited."""
    explains: Callable[[NDArray[np.int64]], NDArray[np.bool_]]
    """From sets of roles (S,k) to (S,) whether parameters were found that fit the whole set, with no exception."""


class Nerve(ABC):
    """The faces are the sets of roles that one witness explains to within `threshold`, `exceptions` aside.

    Sets of roles are given as indices or as M flags, and come back as sorted lists of indices.
    """

    def __init__(self, roles: int, threshold: float, exceptions: int) -> None:
        self.roles, self.threshold, self.exceptions = roles, threshold, exceptions

    def __repr__(self) -> str:
        return f"<nerve on {self.roles} roles: threshold={self.threshold:g}, exceptions={self.exceptions}>"

    def __contains__(self, roles: Iterable[int]) -> bool:
        """Whether `roles` is a face."""
        return self.decide(0, roles) == "accepted"

    def grade(self, roles: Iterable[int] | None = None) -> float:
        """The grade of these roles alone, as in (5); by default of all."""
        return self._bounds(self._subset(roles))[1]

    def decide(self, delta: float, roles: Iterable[int] | None = None) -> Decision:
        """The verdict on these roles if every cost may be wrong by up to `delta`, as in (14)."""
        delta, (lower, upper) = number("delta", delta, 0), self._bounds(self._subset(roles))
        return decision(lower - delta, upper + delta, self.threshold)

    def maximal_faces(self, limit: int | None = 100) -> Iterator[list[int]]:
        """Up to `limit` sets that one witness explains and to which no role can be added, found lazily."""
        return islice(self._maximal_faces(), _checked_limit(limit))

    def minimal_explanations(self, limit: int | None = 100) -> Iterator[list[int]]:
        """Up to `limit` sets that no witness explains and from which no role can be dropped, found lazily.

        There can be exponentially many. `limit=None` yields them all.
        """
        return islice(self._minimal_explanations(), _checked_limit(limit))

    def convex_family(self, witness: int) -> ConvexFamily | None:
        """This witness as a convex family, or None if it is not one, as in a finite atlas."""
        return None

    def _subset(self, roles: Any) -> list[int]:
        if roles is None:
            return list(range(self.roles))
        try:
            listed = list(roles.tolist() if hasattr(roles, "tolist") else roles)
            if len(listed) == self.roles and all(isinstance(each, bool) for each in listed):
                return [role for role, flag in enumerate(listed) if flag]
            if all(not isinstance(each, bool) and 0 <= operator.index(each) < self.roles for each in listed):
                return sorted(set(map(operator.index, listed)))
        except TypeError:
            pass
        raise InputError(f"roles was {roles!r}. Pass indices from 0 to {self.roles - 1}, or {self.roles} flags.")

    @abstractmethod
    def _bounds(self, roles: list[int]) -> tuple[float, float]:
        """A lower bound on the grade of these roles, and a grade that a witness attains."""

    @abstractmethod
    def _maximal_faces(self) -> Iterator[list[int]]: ...

    @abstractmethod
    def _minimal_explanations(self) -> Iterator[list[int]]: ...


def _checked_limit(limit: Any) -> int | None:
    return None if limit is None else whole_number("limit", limit, 0)


class TableNerve(Nerve):
    """The nerve of a finite atlas, from its costs (Q,M). A cost that is not finite is never excused."""

    def __init__(self, costs: NDArray[np.floating], threshold: float, exceptions: int) -> None:
        # The threshold is rounded as the costs are, so that a tie falls as it does in `certify`.
        with np.errstate(over="ignore"):
            super().__init__(costs.shape[1], float(costs.dtype.type(threshold)), exceptions)
        self._costs, finite = costs, np.isfinite(costs)
        self.weights: Weights = (costs > self.threshold).view(np.uint8)
        """(Q,M): how many exceptions each role uses up under each witness."""
        if not finite.all():
            self.weights = np.where(finite, self.weights, np.int32(exceptions + 1))

    def _bounds(self, roles: list[int]) -> tuple[float, float]:
        costs = self._costs[:, roles]
        costs, rank = costs[np.isfinite(costs).all(1)], len(roles) - 1 - self.exceptions
        grades = np.partition(costs, rank, axis=1)[:, rank] if rank >= 0 else np.zeros(len(costs))
        grade = float(grades.min(initial=np.inf))
        return grade, grade

    def _minimal_explanations(self) -> Iterator[list[int]]:
        return minimal_transversals(self.weights, self.exceptions + 1)

    def _maximal_faces(self) -> Iterator[list[int]]:
        """By (8), a face is a witness's good roles and any s of its blockers."""
        weights = self.weights[np.argsort(self.weights.sum(1), kind="stable")].astype(np.int64)
        for witness, row in enumerate(weights):
            if (weights[:witness] <= row).all(1).any():
                continue
            excusable = np.flatnonzero(row == 1).tolist()
            for excused in combinations(excusable, min(self.exceptions, len(excusable))):
                face = row == 0
                face[list(excused)] = True
                room = self.exceptions - weights @ face
                if (room[:witness] < 0).all() and not (weights[:, ~face] <= room[:, None]).any():
                    yield np.flatnonzero(face).tolist()
