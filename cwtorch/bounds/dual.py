"""Confidence bounds from dual potentials, whose width does not pay for every cell. Proof: docs/dual.md."""

import math

import cvxpy as cp
import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import BoundsQuery, refuse_large_program
from cwtorch.bounds.solvers.highs import incidence, run
from cwtorch.errors import InputError, SolverError

MAX_UNITS = 10**9 - 1  # of NumPy's hypergeometric sampler
_STAKES = 0.99 * 0.9 ** np.arange(200)  # as shares of the largest stake that cannot lose everything


def dual_ends(query: BoundsQuery, counts: Floats, wanted: Flags, alpha: float, seed: int) -> Floats:
    """(B,2) both ends of the `wanted` items of `counts` (B,N), each wrong with probability at most α/2."""
    refuse_large_program(len(query.support))
    payoffs, ends = query.payoff.detach().numpy(), np.zeros((len(counts), 2))
    for item in np.flatnonzero(wanted):
        payoff = payoffs[item % len(payoffs)]
        offset, scale = payoff.min(), np.ptp(payoff)
        sample = _Split(query, counts[item], seed, alpha / 2)
        for end, sign in enumerate((1, -1)):
            cost = sign * (payoff - offset) / (scale or 1)
            potentials, level = sample.choose(cost, query.budgets[item])
            ends[item, end] = offset + scale * np.clip(sign * (level + sample.mean_bound(potentials)), 0, 1)
    return ends


class _Split:
    """Counts as a pilot quarter, which makes every choice, and the rest, which is only averaged.

    Arrays list the rows and then the columns. `delta` is the chance that one `mean_bound` may be wrong.
    """

    def __init__(self, query: BoundsQuery, counts: Floats, seed: int, delta: float) -> None:
        self.query, self.delta = query, delta
        if (units := self._totals(counts).max()) > MAX_UNITS:
            raise InputError(
                f"a regime has {units:,.0f} units, and method='dual' takes {MAX_UNITS:,}. "
                "Use method='clopper-pearson', which is narrow at this size."
            )
        # With the seed alone, every sample's pilot would err in the same direction.
        rng = np.random.default_rng([seed, *counts.astype(np.int64)])
        regimes = np.split(counts.astype(np.int64), [query.shape[0]])
        pilot = np.concatenate([rng.multivariate_hypergeometric(part, part.sum() // 4) for part in regimes])
        self.rest = counts - pilot
        self.sizes = self._totals(self.rest)
        # Variances use half a unit more in every state, so that no unseen state looks free of risk.
        self.law, self.cautious = ((pilot + prior) / self._totals(pilot + prior) for prior in (1e-9, 0.5))

    def _totals(self, values: Floats) -> Floats:
        """At each state, the sum of `values` over its regime."""
        return np.repeat(np.add.reduceat(values, [0, self.query.shape[0]]), self.query.shape)

    def choose(self, cost: Floats, budget: float) -> tuple[Floats, float]:
        """Potentials f, g that promise a high bound, and a level with E f + E g + level ≤ the least cost."""
        sums, box = incidence(self.query.support).T, len(self.law)
        outside = self.query.weights[0] if self.query.budgeted else np.zeros(len(cost))
        potentials, level, price = cp.Variable(box), cp.Variable(), cp.Variable(nonneg=True)
        variances = self.cautious / self.sizes
        spread = cp.multiply(np.sqrt(variances / variances.sum()), potentials)
        # The norm is the margin that `mean_bound` will take; the square keeps the pilot's noise from being chased.
        margin = math.sqrt(-2 * math.log(self.delta) * variances.sum())
        penalty = margin * (cp.norm(spread) + cp.sum_squares(spread) / 4)
        problem = cp.Problem(
            cp.Maximize(self.law @ potentials + level - budget * price - penalty),
            [sums @ potentials + level <= cost + price * outside, cp.abs(potentials) <= box, price <= 4 * box],
        )
        if (status := run(problem, cp.CLARABEL)) not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
            raise SolverError(f"Clarabel stopped with status {status!r} while choosing potentials.")
        # The level is recomputed, so the inequality holds however well the solver did.
        rate = max(float(price.value), 0.0)
        return potentials.value, (cost + rate * outside - sums @ potentials.value).min() - rate * budget

    def mean_bound(self, potentials: Floats) -> float:
        """A number that E f(Y₀) + E g(Y₁) reaches with probability 1 − δ, by a bet that the pilot sizes."""
        centres = self._totals(self.cautious * potentials)
        returns = (potentials - centres) / self.sizes
        stakes = _STAKES / max(-returns.min(), 1e-15)
        growth = np.log1p(np.multiply.outer(stakes, returns))
        best = ((growth @ (self.cautious * self.sizes) + math.log(self.delta)) / stakes).argmax()
        return float(centres[0] + centres[-1] + (growth[best] @ self.rest + math.log(self.delta)) / stakes[best])
