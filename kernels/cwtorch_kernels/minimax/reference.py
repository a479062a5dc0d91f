"""What a fit takes and gives. No plain-torch version exists: the tests hold the solver to cvxpy.

Shapes: B pairs, Q strata, M roles, G groups of P planes, points z = (1, x) of length up to N, up to K faces.
"""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]
RESOLUTION = 1e-7
"""Costs from float64 Gram matrices are good to about this. Two this close are tied, and a smaller one is 0."""


class Strata(NamedTuple):
    lifts: Array
    """(Q,G,P,N): the coefficient of each plane in the residual is lifts · z."""
    walls: Array
    """(Q,K,N): walls · z ≥ 0."""
    reach: Array
    """(Q,2,N): a box that holds those z."""
    sizes: Array
    """(Q,2): how much of N and of K each stratum uses."""


class Problem(NamedTuple):
    grams: Array
    """(B,Q,M,G,P,P)."""
    divisors: Array
    """(B,M): what turns a role's sum of squares into its mean."""
    active: Array
    """(B,M) flags."""
    allowed: Array
    """(B,Q): the strata that a repair may use."""
    action_scales: Array
    """(Q,): each stratum's costs are divided by this."""


class Fit(NamedTuple):
    """Costs are roots of mean squares, divided by `action_scales`."""

    costs: Array
    """(B,Q,M) at `points`; NaN where a Gram matrix is not finite."""
    points: Array
    """(B,Q,N): each stratum's best."""
    bounds: Array
    """(B,Q,2) on each stratum's grade; infinite for one with a NaN cost, or with too few active roles."""
    weights: Array
    """(B,Q,M): dual weights, which sum to 1."""
    proofs: Array
    """(B,Q,M): roles that prove each lower bound alone."""
    local: Array
    """(B,)."""
    repairs: Array
    """(B,3): bounds on the repair number, and the stratum of the upper one."""
    repair_points: Array
    """(B,N)."""
