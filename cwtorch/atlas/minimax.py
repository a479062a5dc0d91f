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
from cwtorch.devices import to_device, to_float64
from cwtorch.errors import InputError

TOLERANCE = 1e-7
"""A result is valid if its bounds are this close, as a share of how much the deciding losses vary."""
MAX_ROUNDS = 1000


@dataclass(frozen=True, eq=False)
class Minimax:
    """The least, over a convex set, of the largest of M losses. Tensors are float64, or on MPS float32.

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

    HiGHS has absolute tolerances, so parameters and losses are rescaled, by what the first roles show. The width of
    the domain alone would not do, since a box may be far wider than the answer.
    """

    def __init__(self, domain: Domain, slopes: Array, offsets: Array) -> None:
        import highspy

        self.domain, self.origin, widths = domain, np.clip(0, domain.low, domain.high), domain.high - domain.low
        steepness, values = np.abs(slopes).mean(0), offsets + slopes @ self.origin
        varied, spread = float((steepness * widths).max()) or 1.0, float(np.ptp(values))
        self.level, self.scale = values.max(), min(spread, varied) if spread > 1e-12 * varied else varied
        self.units = np.minimum(widths, self.scale / steepness.clip(1e-300 * self.scale + 1e-300))
        self.units[self.units == 0] = 1
        self.low, self.high = ((end - self.origin) / self.units for end in (domain.low, domain.high))
        self.roles, self.rows, self.offsets = np.zeros(0, np.int64), slopes[:0], offsets[:0]
        self.highs = highspy.Highs()
        options = {"output_flag": False, "presolve": "off", "solver": "simplex", "small_matrix_value": 1e-12}
        for name, value in {
            **options,
            "primal_feasibility_tolerance": 1e-10,
            "dual_feasibility_tolerance": 1e-10,
        }.items():
            self.highs.setOptionValue(name, value)
        self.highs.addVars(len(domain) + 1, np.append(self.low, -np.inf), np.append(self.high, np.inf))
        self.highs.changeColCost(len(domain), 1)
        walls, shift = domain.rows * self.units, domain.rows @ self.origin
        sizes = np.abs(walls).max(1).clip(1e-300)
        self.walls, self.least, self.most = (
            walls / sizes[:, None],
            (domain.least - shift) / sizes,
            (domain.most - shift) / sizes,
        )
        self._add(self.walls, 0, self.least, self.most)

    def _add(self, rows: Array, last: float, least: Array, most: Array) -> None:
        matrix = np.column_stack([rows, np.full(len(rows), last)])
        row, column = matrix.nonzero()
        starts = row.searchsorted(np.arange(len(rows))).astype(np.int32)
        self.highs.addRows(len(rows), least, most, len(row), starts, column.astype(np.int32), matrix[row, column])

    def solve(self, roles: np.ndarray, slopes: Array, offsets: Array) -> Array:
        """Add these roles. Gives the best parameters for all so far."""
        rows, offsets = slopes * self.units, offsets + slopes @ self.origin
        self._add(rows / self.scale, -1, np.full(len(rows), -np.inf), (self.level - offsets) / self.scale)
        self.roles, self.offsets = np.append(self.roles, roles), np.append(self.offsets, offsets)
        self.rows = np.concatenate([self.rows, rows])
        self.highs.run()
        scaled = np.array(self.highs.getSolution().col_value[:-1] or np.zeros(len(self.units)))
        return np.asarray(np.clip(self.origin + self.units * scaled, self.domain.low, self.domain.high))

    def result(self, point: Array, upper: float) -> tuple[np.ndarray, Array, float, bool]:
        """Roles and weights, the bound that weak duality gives them, and whether it proves that `point` is best."""
        duals = -np.array(self.highs.getSolution().row_dual or np.zeros(len(self.walls) + len(self.roles)))
        prices, weights = duals[: len(self.walls)] * self.scale, duals[len(self.walls) :]
        used = np.flatnonzero(weights > 1e-14)
        if not len(used):
            return self.roles[used], weights[used], -np.inf, False
        used = used[self.roles[used].argsort()]
        weights, ends = weights[used] / weights[used].sum(), np.where(prices > 0, self.most, self.least)
        prices, ends = np.where(np.isfinite(ends), (prices, ends), 0)
        tilt = weights @ self.rows[used] + prices @ self.walls
        lower = weights @ self.offsets[used] - prices @ ends + np.minimum(tilt * self.low, tilt * self.high).sum()
        scaled = (point - self.origin) / self.units
        excess = np.maximum(self.walls @ scaled - self.most, self.least - self.walls @ scaled)
        size = self.scale + weights @ np.abs(self.rows[used]) @ np.abs(scaled)
        closed = upper - lower <= TOLERANCE * size + 1e-14 * abs(upper)
        return (
            self.roles[used],
            weights,
            float(lower),
            bool(closed and (excess <= 1e-9 * (1 + np.abs(scaled).max())).all()),
        )


def _tensor(name: str, values: Any, device: torch.device | None = None) -> Tensor:
    try:
        if isinstance(values, Tensor):
            return to_float64(values, device)
        return torch.as_tensor(values, dtype=torch.float64, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} was {described(values)} ({error}). Pass a tensor, array or list of numbers."
        ) from error


def _entering(values: Array, reached: float, count: int) -> np.ndarray:
    """Some roles that exceed `reached`. The worst ones may all be alike, so as many again are taken evenly."""
    over = np.flatnonzero(values > reached)
    if len(over) <= 2 * count:
        return over
    run = len(over) // count
    starts = np.arange(0, run * count, run)
    worst = values[over[: run * count]].reshape(count, run).argmax(1)
    return np.union1d(over[np.append(starts, starts + worst)], values.argmax())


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
    device = slopes.device if isinstance(slopes, Tensor) else None
    slopes = _tensor("slopes", slopes)
    offsets = _tensor("offsets", offsets, slopes.device)
    if slopes.dim() != 2 or not slopes.numel() or offsets.shape != slopes.shape[:1]:
        raise InputError(
            f"slopes was {described(slopes)} and offsets {described(offsets)}. Pass shapes (M,d) and (M,)."
        )
    within = _domain(box, domain, slopes.shape[1])
    master, point, bar = None, within.chart.embedding[:, 0], -np.inf
    rows, ends = slopes.detach(), offsets.detach()
    for turn in range(MAX_ROUNDS):
        # The first pass is at a point with no zero, so that every entry that is not finite shows.
        at = rows.new_tensor(point if turn else np.where(point == 0, 1e-30, point))
        values = torch.addmv(ends, rows, at).cpu().numpy()
        if master is not None:
            bar = values[master.roles].max() + 1e-12 * master.scale
        elif not (finite := np.isfinite(values)).all():
            raise InputError(f"slopes or offsets is not finite for role {finite.argmin()}. Pass finite numbers.")
        roles = _entering(values, bar, 3 * (len(within) + 1))
        if not len(roles) or turn == MAX_ROUNDS - 1:
            break
        chosen = torch.from_numpy(roles).to(rows.device)
        entering = [each.index_select(0, chosen).cpu().numpy() for each in (rows, ends)]
        master = master or _Master(within, *entering)
        point = master.solve(roles, *entering)
    assert master is not None
    upper = float(values.max())
    certificate, weights, lower, valid = master.result(point, upper)
    mixed = slopes.new_tensor(weights) @ torch.addmv(offsets[certificate], slopes[certificate], at)
    grade = upper + (mixed - mixed.detach())
    found = grade, at, slopes.new_tensor(weights), slopes.new_tensor(min(lower, upper))
    grade, at, shares, bound = (to_device(each, device or slopes.device) for each in found)
    return Minimax(grade, at, certificate.tolist(), shares, bound, valid)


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
