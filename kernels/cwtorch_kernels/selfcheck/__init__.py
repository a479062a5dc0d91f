"""Holds a backend's kernels to the references, on a fixed set of awkward problems."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cwtorch_kernels.selfcheck import costs, editors, selection, witnesses
from cwtorch_kernels.selfcheck.problem import Problem

__all__ = ["Problem", "problems"]


def problems() -> Iterator[Problem]:
    """Between them, these reach every branch of every kernel."""
    for module in (costs, selection, witnesses, editors):
        generator = torch.Generator().manual_seed(0)

        def rand(*shape: int, generator: torch.Generator = generator) -> Tensor:
            return torch.rand(shape, generator=generator)

        yield from module.problems(rand)
