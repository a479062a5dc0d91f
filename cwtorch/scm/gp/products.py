"""A constant, the encoded parents and their pairwise products: the features of the small side models."""

from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.nn.functional import pad

_MOST_PAIRS = 66
"""Enough for ten columns. Past it, no products are taken."""


def column_pairs(x: Tensor, groups: Tensor) -> Tensor:
    """(R,2) the features of rows `x` (n,D), whose columns belong to the parents `groups` (D,).

    A feature is the product of two columns, counted from 1, where column 0 is the constant. The constant and
    the columns themselves come first. Products that say nothing new are left out.
    """
    pairs, parent = [(0, a) for a in range(x.shape[1] + 1)], groups.tolist()
    curved = ((x > x.amin(0)) & (x < x.amax(0))).any(0).tolist()
    products = [
        (a + 1, b + 1)
        for a, b in combinations_with_replacement(range(x.shape[1]), 2)
        if parent[a] != parent[b] or (a == b and curved[a])
    ]
    return torch.tensor(pairs + products if len(pairs + products) <= _MOST_PAIRS else pairs, device=x.device)


def products(x: Tensor, pairs: Tensor, reach: float) -> Tensor:
    """(...,R) those features of (...,D) rows, with each column held within ± `reach`."""
    columns = pad(x.clamp(-reach, reach), (1, 0), value=1.0).movedim(-1, 0).contiguous()  # copied a column at a time
    return columns.index_select(0, pairs[:, 0]).mul_(columns.index_select(0, pairs[:, 1])).movedim(0, -1)
