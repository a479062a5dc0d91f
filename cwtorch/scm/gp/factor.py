"""A pivoted Cholesky factor K ≈ ΦᵀΦ, grown in blocks until what it leaves out is below a tolerance."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from scipy.linalg.lapack import dpstrf
from threadpoolctl import ThreadpoolController
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.scm.gp.kernels import Kernel, covariance, variance

_CANDIDATES = 160
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Factor:
    """Φ = root⁻¹ K(pivots, x), (m,n), and the (n,) prior variance that it leaves out at each row."""

    pivots: Tensor
    root: Tensor
    features: Tensor
    left_out: Tensor


@cache
def _scipy_blas() -> Any:
    return ThreadpoolController().select(prefix="libscipy_openblas")


def one_scipy_thread() -> Any:
    """A context for a fit. SciPy's small calls would wake its own BLAS threads, which then spin against torch's."""
    return _scipy_blas().limit(limits=1)


def blocks(count: int, width: int) -> list[slice]:
    """Ranges of `count` items, each with about a million numbers if an item has `width`."""
    step = max(1, _BLOCK // max(1, width))
    return [slice(start, start + step) for start in range(0, count, step)]


@torch.no_grad()
def factorise(kernel: Kernel, x: Tensor, tolerance: float, max_rank: int, hint: Tensor | None) -> Factor:
    """Add pivots until no row has more than `tolerance` of variance left out, or there are `max_rank`.

    Each round draws candidates in proportion to what is left out (randomly pivoted Cholesky) and lets
    LAPACK keep the useful ones, so that all work on the n rows is matrix products. The first round's
    candidates are `hint`, the pivots of a similar kernel, which usually suffice.
    """
    left = variance(kernel, x).clone()
    if not 0 < (prior := float(left.max())) < torch.inf:
        raise InputError(f"the kernel gives a prior variance of {prior}. Pass one that is positive and finite.")
    tolerance = min(max(tolerance, 1e-13 * prior), prior / 1e3)
    max_rank = min(max_rank, len(x))
    features = x.new_empty(max_rank, len(x))
    pivots = x.new_zeros(0, dtype=torch.long)
    generator = torch.Generator().manual_seed(0)
    while (rank := len(pivots)) < max_rank and (worst := float(left.max())) > tolerance:
        if hint is None:
            clocks = torch.empty(len(x), dtype=x.dtype).exponential_(generator=generator).to(x.device)
            drawn = (left / clocks).topk(min(_CANDIDATES, len(x))).indices
            candidates = torch.cat([left.argmax()[None], drawn])
        else:
            candidates = hint
        known = features[:rank, candidates]
        block = covariance(kernel, x[candidates], x[candidates]) - known.T @ known
        # A pivot far below the largest error is wasted, and magnifies rounding in the rows that hold it.
        floor = tolerance / 4 if hint is not None else max(tolerance / 4, worst / 1e3)
        root, order = pivoted_cholesky(block, floor)
        kept, hint = min(root.shape[1], max_rank - rank), None
        if not kept:
            break
        root, chosen, known = root[:, :kept], candidates[order[:kept]], known[:, order[:kept]]
        # If the candidates are all the rows, their root already holds every row's new features.
        has_every_row = len(candidates) == len(x) == len(candidates.unique())
        places = candidates[order].argsort() if has_every_row else None
        for rows in blocks(len(x), kept):
            if places is not None:
                new = root[places[rows]].T
            else:
                cross = covariance(kernel, x[chosen], x[rows]).addmm(known.T, features[:rank, rows], alpha=-1)
                # Solved from the right, a row-major matrix needs no transposed copy.
                new = torch.linalg.solve_triangular(root[:kept].T, cross.T, upper=True, left=False).T
            features[rank : rank + kept, rows] = new
            left[rows] -= new.square().sum(0)
        pivots = torch.cat([pivots, chosen])
    features = features[: len(pivots)]
    return Factor(pivots, features[:, pivots].T.tril(), features, left.clamp_min(0))


def pivoted_cholesky(matrix: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """The columns of the lower root whose pivots pass `floor`, and the order that its rows are in."""
    root, order, kept, _ = dpstrf(matrix.cpu().numpy(), tol=floor, lower=True)
    order = torch.as_tensor(order - 1, device=matrix.device).long()
    return torch.as_tensor(root[:, :kept], device=matrix.device).tril(), order


def power(matrices: Tensor, exponent: float, floor: Tensor | float) -> Tensor:
    """A power of symmetric matrices, with eigenvalues up to `floor` taken for rounding and dropped."""
    if matrices.shape[-1] == 1:
        return torch.where(matrices > floor, matrices.pow(exponent), 0)
    values, axes = torch.linalg.eigh(matrices)
    values = values[..., None, :]
    result: Tensor = (axes * torch.where(values > floor, values**exponent, 0)) @ axes.mT
    return result
