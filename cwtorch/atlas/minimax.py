"""The grade (10) of losses that you supply: affine ones as arrays, and other convex ones as cvxpy expressions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch.atlas import domains
from cwtorch.atlas.domains import Array, Domain
from cwtorch.checks import described
from cwtorch.errors import InputError

TOLERANCE = 1e-7
"""A result is valid if its bounds are this close, as a share of how much the deciding losses vary."""
MAX_ROUNDS = 1000


@dataclass(frozen=True, eq=False)
class Minimax:
    """The least, over a convex set, of the largest of M losses. Tensors are float64.

    Attributes:
        grade: the largest loss at `point`, so an upper bound.
        point: the best parameters.
        certificate: at most d+1 roles that have this grade alone.
        weights: one for each of those, summing to 1. Their mixture of the losses is nowhere below `lower`.
        valid: whether `lower` meets `grade`.
    """

    grade: Tensor
    point: Tensor
    certificate: list[int]
    weights: Tensor
    lower: Tensor
    valid: bool


def _domain(box: Any, domain: Any, count: int) -> Domain:
    if (box is None) == (domain is None):
        raise InputError("the parameters need one bounded set. Pass either box=(low, high) or domain=.")
    if box is not None and not isinstance(box, Domain):
        if not hasattr(box, "__len__") or len(box) != 2:
            raise InputError(f"box was {box!r}. Pass (low, high), each a number or one for each parameter.")
        return domains.box(box[0], box[1], count)
    checked = domains.checked_domain("domain", box if domain is None else domain)
    if len(checked) != count:
        raise InputError(f"domain has {len(checked)} parameters, and the losses have {count}. Make them agree.")
    return checked


class _Master:
    """The linear program on the roles met so far, in HiGHS, which starts each solve from the last one's basis.

    HiGHS has absolute tolerances, so it sees parameters in [-1, 1], and losses that vary by about 1 near 0.
    """

    def __init__(self, domain: Domain) -> None:
        import highspy

        self.domain, self.middle, self.half = domain, domain.low / 2 + domain.high / 2, domain.high / 2 - domain.low / 2
        self.roles, self.rows, self.offsets = np.zeros(0, np.int64), np.zeros((0, len(domain))), np.zeros(0)
        self.level, self.scale, self.highs = 0.0, 0.0, highspy.Highs()
        options = {"output_flag": False, "presolve": "off", "solver": "simplex", "small_matrix_value": 1e-12}
        for name, value in {
            **options,
            "primal_feasibility_tolerance": 1e-10,
            "dual_feasibility_tolerance": 1e-10,
        }.items():
            self.highs.setOptionValue(name, value)
        ends = np.append(np.ones(len(domain)), np.inf)
        self.highs.addVars(len(ends), -ends, ends)
        self.highs.changeColCost(len(domain), 1)
        self.walls, shift = domain.rows * self.half, domain.rows @ self.middle
        self.least, self.most = domain.least - shift, domain.most - shift
        self._add(self.walls, 0, self.least, self.most)

    def _add(self, rows: Array, last: float, least: Array, most: Array) -> None:
        matrix = np.column_stack([rows, np.full(len(rows), last)])
        row, column = matrix.nonzero()
        starts = row.searchsorted(np.arange(len(rows))).astype(np.int32)
        self.highs.addRows(len(rows), least, most, len(row), starts, column.astype(np.int32), matrix[row, column])

    def solve(self, roles: np.ndarray, slopes: Array, offsets: Array) -> Array:
        """Add these roles. Gives the best parameters for all so far."""
        rows, offsets = slopes * self.half, offsets + slopes @ self.middle
        if not self.scale:
            varied = np.abs(rows).max(1)
            self.level, self.scale = offsets.max(), np.median(varied[varied > 0]) if varied.any() else 1.0
        self._add(rows / self.scale, -1, np.full(len(rows), -np.inf), (self.level - offsets) / self.scale)
        self.roles, self.offsets = np.append(self.roles, roles), np.append(self.offsets, offsets)
        self.rows = np.concatenate([self.rows, rows])
        self.highs.run()
        scaled = np.array(self.highs.getSolution().col_value[:-1] or np.zeros(len(self.half)))
        return np.clip(self.middle + self.half * scaled, self.domain.low, self.domain.high)

    def proof(self) -> tuple[np.ndarray, Array, float, float]:
        """Roles, their weights, the lower bound that weak duality gives them, and how much their losses vary."""
        duals = -np.array(self.highs.getSolution().row_dual or np.zeros(len(self.walls) + len(self.roles)))
        prices, weights = duals[: len(self.walls)] * self.scale, duals[len(self.walls) :]
        used = np.flatnonzero(weights > 1e-14)
        if not len(used):
            return self.roles[used], weights[used], -np.inf, 0.0
        used = used[self.roles[used].argsort()]
        weights, ends = weights[used] / weights[used].sum(), np.where(prices > 0, self.most, self.least)
        prices, ends = np.where(np.isfinite(ends), (prices, ends), 0)
        lower = (
            weights @ self.offsets[used] - prices @ ends - np.abs(weights @ self.rows[used] + prices @ self.walls).sum()
        )
        return self.roles[used], weights, float(lower), float(weights @ np.abs(self.rows[used]).max(1))


def _tensor(name: str, values: Any, device: torch.device | None = None) -> Tensor:
    try:
        return torch.as_tensor(values, dtype=torch.float64, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} was {described(values)} ({error}). Pass a tensor, array or list of numbers."
        ) from error


def _worst_of_each(values: Tensor, groups: int) -> Tensor:
    """The largest of each of about `groups` runs of values: as useful as the largest overall, and found in one pass."""
    run = -(-len(values) // groups)
    return torch.nn.functional.max_pool1d(values[None], run, ceil_mode=True, return_indices=True)[1][0]


def affine_minimax(slopes: Any, offsets: Any, box: Any = None, *, domain: Domain | None = None) -> Minimax:
    """min over θ of max over roles of slopes · θ + offsets, with the d+1 roles and the weights that prove it.

    Roles enter the linear program only once they are violated, so the M roles are read a few times, on their own
    device. `grade` is differentiable in `slopes` and `offsets`.

    Args:
        slopes: (M,d).
        offsets: (M,).
        box: (low, high), each a number or (d,). Or pass a `domain` from `cw.atlas.simplex` or `cw.atlas.polytope`.

    >>> best = affine_minimax([[1.0], [-1.0], [0.5]], [0.0, 1.0, 0.0], box=(-1, 1))
    >>> float(best.grade), best.point.tolist(), best.certificate, best.weights.tolist()
    (0.5, [0.5], [0, 1], [0.5, 0.5])
    """
    slopes = _tensor("slopes", slopes)
    offsets = _tensor("offsets", offsets, slopes.device)
    if slopes.dim() != 2 or not slopes.numel() or offsets.shape != slopes.shape[:1]:
        raise InputError(
            f"slopes was {described(slopes)} and offsets {described(offsets)}. Pass shapes (M,d) and (M,)."
        )
    within = _domain(box, domain, slopes.shape[1])
    master, groups = _Master(within), 4 * (len(within) + 1)
    point, reached = within.chart.embedding[:, 0], -np.inf
    with torch.no_grad():
        for turn in range(MAX_ROUNDS):
            # The first pass is at a point with no zero, so that every entry that is not finite shows.
            at = slopes.new_tensor(point if turn else np.where(point == 0, 1e-30, point))
            values = torch.addmv(offsets, slopes, at)
            if not turn and not values.sum().isfinite():
                role = int(values.nan_to_num(torch.inf).abs().argmax())
                raise InputError(f"slopes or offsets is not finite for role {role}. Pass finite numbers.")
            roles = _worst_of_each(values, groups)
            worst, roles = values[roles].cpu().numpy(), roles.cpu().numpy()
            roles = roles[worst > reached + 1e-12 * master.scale]
            if not len(roles) or turn == MAX_ROUNDS - 1:
                break
            point = master.solve(roles, slopes[roles].cpu().numpy(), offsets[roles].cpu().numpy())
            reached = float(torch.addmv(offsets[master.roles], slopes[master.roles], slopes.new_tensor(point)).max())
            reached += 1e-15 * abs(reached)
    certificate, weights, lower, varied = master.proof()
    upper, excess = (
        float(worst.max()),
        np.maximum(within.rows @ point - within.most, within.least - within.rows @ point),
    )
    inside = (excess <= 1e-9 * (np.abs(within.rows) @ (np.abs(point) + master.half))).all()
    valid = bool(inside and upper - lower <= TOLERANCE * varied + 1e-14 * abs(upper))
    mixed = slopes.new_tensor(weights) @ torch.addmv(offsets[certificate], slopes[certificate], at)
    grade = upper + (mixed - mixed.detach())
    return Minimax(
        grade, at, certificate.tolist(), slopes.new_tensor(weights), slopes.new_tensor(min(lower, upper)), valid
    )


def convex_minimax(losses: Sequence[Any], variable: Any, box: Any = None, *, domain: Domain | None = None) -> Minimax:
    """min over θ of max over roles of any convex losses, with at most d+1 roles that prove it.

    Args:
        losses: one scalar cvxpy expression per role, in `variable` alone.
        variable: a cvxpy variable of shape (d,). Its value is left at the best point.
        box, domain: as in `affine_minimax`.

    >>> import cvxpy as cp
    >>> x = cp.Variable(1)
    >>> best = convex_minimax([cp.norm1(x - 1), cp.sum_squares(x), cp.norm1(x + 1)], x, box=(-2, 2))
    >>> round(float(best.grade), 6), best.certificate
    (1.0, [0, 2])
    """
    import cvxpy as cp

    if (
        not isinstance(variable, cp.Variable)
        or variable.ndim != 1
        or variable.attributes["integer"]
        or variable.attributes["boolean"]
    ):
        raise InputError(f"variable was {variable!r}. Pass a continuous cvxpy.Variable(d).")
    if not isinstance(losses, Sequence) or not losses:
        raise InputError(f"losses was {described(losses)}. Pass a list with one cvxpy expression for each role.")
    for role, loss in enumerate(losses):
        if not isinstance(loss, cp.Expression) or loss.size != 1 or any(v is not variable for v in loss.variables()):
            raise InputError(f"losses[{role}] was {loss!r}. Pass a scalar cvxpy expression in `variable` alone.")
        if not loss.is_convex():
            raise InputError(
                f"losses[{role}] is not convex by cvxpy's rules: {loss}. Rewrite it with convex atoms, or cover the "
                "parameter with cw.atlas.net."
            )
    within = _domain(box, domain, variable.size)
    equal = within.least == within.most
    limits = [variable >= within.low, variable <= within.high]
    limits += [within.rows[equal] @ variable == within.most[equal]] if equal.any() else []
    limits += [within.rows[~equal] @ variable <= within.most[~equal]] if (~equal).any() else []
    level, flat = cp.Variable(), [cp.sum(loss) for loss in losses]

    def least(objective: Any, constraints: list[Any]) -> float:
        problem = cp.Problem(cp.Minimize(objective), constraints + limits)
        try:
            problem.solve(cp.CLARABEL, tol_gap_abs=1e-9, tol_gap_rel=1e-9, tol_feas=1e-9)
        except cp.SolverError:
            return np.nan
        if problem.status == cp.INFEASIBLE:
            raise InputError("no parameters lie both in the given set and where every loss is defined. Widen the set.")
        return float(problem.value)

    def solve(roles: list[int]) -> tuple[float, Array]:
        bounds = [flat[role] <= level for role in roles]
        value = least(level, bounds)
        return value, np.array([float(np.sum(each.dual_value)) if np.isfinite(value) else 1.0 for each in bounds])

    value, weights = solve(list(range(len(flat))))
    best = variable.value if np.isfinite(value) else within.chart.embedding[:, 0]
    variable.value = point = variable.project(np.clip(best, within.low, within.high))
    upper, margin = max(float(loss.value) for loss in flat), 10 * TOLERANCE * max(abs(value), 1)
    # An interior-point method spreads its weight over ties. By Helly's theorem, a minimal set has at most d+1 roles.
    roles = [int(role) for role in weights.argsort() if weights[role] > 1e-7 * weights.max()]
    size, at = max(len(roles) // 2, 1), 0
    while size:
        rest = roles[:at] + roles[at + size :]
        roles, at = (rest, at) if rest and solve(rest)[0] >= value - margin / 10 else (roles, at + size)
        size, at = (size // 2, 0) if at >= len(roles) else (size, at)
    roles.sort()
    weights = solve(roles)[1]
    weights /= weights.sum()
    lower = least(sum(weight * flat[role] for weight, role in zip(weights, roles, strict=True)), [])
    variable.value = point
    grade, where, shares, bound = (
        torch.tensor(each, dtype=torch.float64) for each in (upper, point, weights, min(lower, upper))
    )
    return Minimax(grade, where, roles, shares, bound, bool(upper - lower <= margin))
