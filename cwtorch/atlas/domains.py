"""Compact convex sets of parameters: boxes, simplices and polytopes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cwtorch.checks import described, whole_number
from cwtorch.errors import InputError

Array = NDArray[np.float64]
MAX_DIMENSION = 4096
THIN = 1e-9
"""A polytope that is thinner than this share of its extent is flat in that direction."""


class Chart(NamedTuple):
    """Coordinates z = (1, x) in which a domain has an interior, and x = 0 lies in it."""

    embedding: Array
    """(d,N): the parameters are embedding · z."""
    walls: Array
    """(K,N): the domain is walls · z ≥ 0."""
    reach: Array
    """(2,N): a box that holds it."""


@dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """The θ with low ≤ θ ≤ high and least ≤ rows · θ ≤ most. Build it with `box`, `simplex` or `polytope`."""

    low: Array
    high: Array
    rows: Array
    least: Array
    most: Array
    chart: Chart
    recipe: dict[str, Any]
    """JSON from which `restore` builds it again."""

    def __len__(self) -> int:
        """The number of parameters."""
        return len(self.low)

    def __repr__(self) -> str:
        return f"<{self.recipe['kind']} of {len(self)} parameters>"

    @property
    def dimension(self) -> int:
        """The affine dimension, which bounds the size of a certificate."""
        return int(self.chart.embedding.shape[1] - 1)

    @staticmethod
    def restore(recipe: dict[str, Any]) -> "Domain":
        builders: dict[str, Any] = {"box": box, "simplex": simplex, "polytope": polytope}
        domain: Domain = builders[recipe["kind"]](*recipe["arguments"])
        return domain


def _array(name: str, values: Any, dims: tuple[int, ...], shape: str) -> Array:
    try:
        array = np.array(values.detach().cpu().double().numpy() if isinstance(values, torch.Tensor) else values, float)
    except (TypeError, ValueError):
        array = None
    if array is None or array.ndim not in dims or not array.size or np.isnan(array).any():
        raise InputError(f"{name} was {described(values)} that is empty, misshapen or holds NaN. Pass {shape}.")
    if np.isinf(array).any():
        raise InputError(f"{name} is infinite, so the parameters are unbounded. Pass finite limits.")
    return array


def _checked_size(count: Any) -> int:
    if whole_number("the number of parameters", count, 1) > MAX_DIMENSION:
        raise InputError(f"that makes {count:,} parameters. Use at most {MAX_DIMENSION:,}.")
    return int(count)


def box(low: Any, high: Any, count: int | None = None) -> Domain:
    """low ≤ θ ≤ high. Each is a number or a list; two numbers need the `count` of parameters. Equal limits fix one.

    >>> box([0, 1], [2, 1]), box([0, 1], [2, 1]).dimension
    (<box of 2 parameters>, 1)
    """
    limits = [_array(name, end, (0, 1), "a number or a list") for name, end in (("low", low), ("high", high))]
    count = _checked_size(max(end.size for end in limits) if count is None else count)
    if any(end.size not in (1, count) for end in limits):
        raise InputError(f"the box has {limits[0].size} low and {limits[1].size} high limits. Pass {count} of each.")
    low, high = (np.broadcast_to(end, count).copy() for end in limits)
    if (low > high).any():
        at = int((low > high).argmax())
        raise InputError(f"the box is empty: parameter {at} runs from {low[at]:g} to {high[at]:g}. Pass low ≤ high.")
    axes = np.diag(high / 2 - low / 2)[:, low < high]
    free = np.eye(axes.shape[1])
    walls = np.column_stack([np.ones(2 * len(free)), np.vstack([free, -free])])
    chart = Chart(np.column_stack([low / 2 + high / 2, axes]), walls, np.outer([-1.0, 1.0], np.ones(len(free) + 1)))
    recipe = {"kind": "box", "arguments": [low.tolist(), high.tolist()]}
    return Domain(low, high, np.zeros((0, count)), np.zeros(0), np.zeros(0), chart, recipe)


def simplex(count: int) -> Domain:
    """`count` weights that are not negative and sum to 1.

    >>> simplex(3).dimension
    2
    """
    count = _checked_size(count)
    embedding = np.column_stack([np.full(count, 1 / count), np.vstack([np.eye(count - 1), -np.ones(count - 1)])])
    chart = Chart(embedding, embedding, np.outer([-1 / count, 1 - 1 / count], np.ones(count)))
    recipe = {"kind": "simplex", "arguments": [count]}
    return Domain(np.zeros(count), np.ones(count), np.ones((1, count)), np.ones(1), np.ones(1), chart, recipe)


def _lowest(cost: Array, below: Array, equal: Array) -> Any:
    """Minimise cost · θ. The rows of `below` and `equal` end with their right-hand sides."""
    from scipy.optimize import linprog

    # Presolve may not tell an empty program from an unbounded one.
    options = {"presolve": False, "primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = linprog(cost, below[:, :-1], below[:, -1], equal[:, :-1], equal[:, -1], (None, None), options=options)
    if result.status == 2:
        raise InputError(
            "the polytope is empty: no parameters meet all its rows. Check their signs: rows · θ ≤ limits."
        )
    if result.status:
        raise InputError("the polytope is unbounded. Add rows that limit every parameter from both sides.")
    return result


def _normalised(rows: Array) -> Array:
    norms = np.linalg.norm(rows[:, :-1], axis=1, keepdims=True)
    return np.asarray(rows / np.where(norms > 0, norms, 1))


def _interior(below: Array, equal: Array) -> Chart:
    """The chart of a polytope within [-1, 1]ᵈ, about the centre of its largest ball."""
    from scipy.linalg import null_space

    size = below.shape[1] - 1
    while True:
        axes = null_space(equal[:, :-1], THIN) if len(equal) else np.eye(size)
        widths = np.linalg.norm(below[:, :-1] @ axes, axis=1)
        below, widths = below[widths > THIN], widths[widths > THIN]
        rows = np.vstack([np.insert(below, size, widths, 1), np.r_[np.zeros(size), 1, 1]])
        ball = _lowest(-np.eye(size + 1)[-1], rows, np.insert(equal, size, 0, 1))
        if ball.x[-1] > THIN:
            break
        # No ball fits, so the rows that hold it back are equalities in disguise.
        equal = np.vstack([equal, below[ball.ineqlin.marginals[:-1] < -THIN]])
    centre = ball.x[:-1]
    walls = np.column_stack([below[:, -1] - below[:, :-1] @ centre, -below[:, :-1] @ axes])
    reach = np.r_[1, np.abs(axes).T @ (1.001 + np.abs(centre))]
    return Chart(np.column_stack([centre, axes]), walls, np.stack([-reach, reach]))


def polytope(rows: Any, limits: Any, equal_rows: Any = None, equal_limits: Any = None) -> Domain:
    """rows · θ ≤ limits, and optionally equal_rows · θ = equal_limits. It must be bounded, and not empty.

    >>> polytope([[-1, 0], [0, -1], [1, 1]], [0, 0, 2]).high.round(6)
    array([2., 2.])
    """

    def system(name: str, matrix: Any, ends: Any, size: int | None) -> Array:
        matrix, ends = _array(f"{name}rows", matrix, (2,), "a matrix"), _array(f"{name}limits", ends, (1,), "a list")
        if len(matrix) != len(ends) or size not in (None, matrix.shape[1]):
            raise InputError(
                f"{name}rows has shape {matrix.shape} and {name}limits has {len(ends)} entries. "
                "Pass one limit for each row, and one column for each parameter."
            )
        return np.column_stack([matrix, ends])

    below = system("", rows, limits, None)
    size, plain = _checked_size(below.shape[1] - 1), equal_rows is None and equal_limits is None
    equal = np.zeros((0, size + 1)) if plain else system("equal_", equal_rows, equal_limits, size)
    arguments = [part.tolist() for each in (below, equal) if len(each) for part in (each[:, :-1], each[:, -1])]
    below, equal = _normalised(below), _normalised(equal)
    low, high = (np.array([sign * _lowest(sign * axis, below, equal).fun for axis in np.eye(size)]) for sign in (1, -1))
    high = np.maximum(low, high)
    middle, half = (low + high) / 2, np.where(high - low > 1e-12 * np.abs(high), (high - low) / 2, 0)

    def scaled(each: Array) -> Array:
        return _normalised(np.column_stack([each[:, :-1] * half, each[:, -1] - each[:, :-1] @ middle]))

    chart = _interior(scaled(below), np.vstack([scaled(equal), np.eye(size, size + 1)[half == 0]]))
    embedding = half[:, None] * chart.embedding
    embedding[:, 0] += middle
    both, least = np.vstack([below, equal]), np.r_[np.full(len(below), -np.inf), equal[:, -1]]
    recipe = {"kind": "polytope", "arguments": arguments}
    return Domain(low, high, both[:, :-1], least, both[:, -1], chart._replace(embedding=embedding), recipe)


def checked_domain(name: str, domain: Any) -> Domain:
    if not isinstance(domain, Domain):
        raise InputError(f"{name} was {described(domain)}. Pass cw.atlas.box(...), simplex(...) or polytope(...).")
    return domain
