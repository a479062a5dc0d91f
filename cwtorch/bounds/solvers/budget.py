"""A budget as a price λ on the cells outside the relation, which leaves a pure flow for each λ."""

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.solvers.program import Program, Solution
from cwtorch.bounds.solvers.transport import Transport

_STEPS = 200
_NOISE = 1e-14


def solve(
    program: Program, relation: Relation, payoffs: Floats, feasible: Flags, solver: str, max_iterations: int
) -> Solution:
    """Both ends of a program whose one constraint is a budget outside `relation`.

    The search keeps a cheap plan that overspends and a dear one that does not, and tries the price at which
    they tie. A better plan replaces one of them. If there is none, their mixture that spends the budget is
    optimal. A search that does not settle leaves a gap, which the certificate check refuses.
    """
    assert isinstance(program.support, Relation)
    transport = Transport(program.support, program.low, program.high, favoured=relation)
    outside, budgets, signs = program.weights[0], program.limits, np.array([[1.0], [-1.0]])
    costs, size = signs * payoffs, abs(payoffs).max(-1)

    def plans(prices: Floats, wanted: Flags) -> Solution:
        return transport.solve(payoffs + signs * prices[..., None] * outside, wanted, solver, max_iterations)

    def worth(flows: Floats) -> tuple[Floats, Floats]:
        return np.einsum("...e,...e->...", flows, costs), flows @ outside

    prices = np.zeros((len(feasible), 2))
    cheap, potentials = plans(prices, feasible)[:2]
    binding = feasible[:, None] & (cheap @ outside > budgets + _NOISE)
    ceiling = prices + 2 * program.low.shape[1] * size + (size == 0)  # more than any cycle of cells can gain
    dear = plans(ceiling, binding.any(1)).flows
    budgets = np.maximum(budgets, dear @ outside)  # which rounding can put just above a feasible budget
    searching = binding = binding & (cheap @ outside > budgets + _NOISE)
    for _ in range(_STEPS):
        (cheap_cost, over), (dear_cost, under) = worth(cheap), worth(dear)
        spread = (over - under).clip(min=_NOISE)
        if not searching.any():
            break
        prices = np.where(searching, ((dear_cost - cheap_cost) / spread).clip(0, ceiling), prices)
        tried = plans(prices, searching.any(1))
        potentials[searching] = tried.potentials[searching]
        cost, spent = worth(tried.flows)
        searching = searching & (cheap_cost - cost + prices * (over - spent) > _NOISE * (size + prices))
        overspends = spent > budgets + _NOISE
        for kept, replaced in ((cheap, searching & overspends), (dear, searching & ~overspends)):
            kept[replaced] = tried.flows[replaced]
    share = np.where(binding, ((budgets - under) / spread).clip(0, 1), 1)[..., None]
    return Solution(share * cheap + (1 - share) * dear, potentials, prices[..., None], feasible)
