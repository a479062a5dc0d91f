"""A transport solver in rational arithmetic, for payoffs that no floating-point oracle resolves."""

from fractions import Fraction

import numpy as np


def least_cost(mu0, mu1, cost, mask):
    """By successive shortest paths. The marginals are fractions that have a coupling on `mask`."""
    left, k0 = [*mu0, *mu1], len(mu0)
    costs = {(int(row), k0 + int(col)): Fraction(cost[row, col]) for row, col in np.argwhere(mask)}
    flows = dict.fromkeys(costs, 0)
    while any(left):
        arcs = [(*cell, value) for cell, value in costs.items()]
        arcs += [(col, row, -costs[row, col]) for (row, col), flow in flows.items() if flow]
        paths = {row: (0, [row]) for row in range(k0) if left[row]}
        for _ in left:
            for tail, head, value in arcs:
                if tail in paths and (head not in paths or paths[tail][0] + value < paths[head][0]):
                    paths[head] = paths[tail][0] + value, [*paths[tail][1], head]
        _, path = min(found for node, found in paths.items() if node >= k0 and left[node])
        forward, backward = (list(zip(path[start::2], path[1::2], strict=False)) for start in (0, 2))
        amount = min(left[path[0]], left[path[-1]], *(flows[cell] for cell in backward))
        for cells, change in ((forward, amount), (backward, -amount)):
            flows.update({cell: flows[cell] + change for cell in cells})
        left[path[0]] -= amount
        left[path[-1]] -= amount
    return sum(costs[cell] * flow for cell, flow in flows.items())
