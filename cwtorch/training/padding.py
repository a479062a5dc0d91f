"""Finds the samples that a `DistributedSampler` repeats to give every rank the same number."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.training.hook import unchanged_random_state


def unpadded(sampler: Iterable[Any]) -> Tensor:
    """Flags on this rank's samples, in the order they are drawn: False on those that only pad it to equal length.

    Split them like the batches, and pass them as `keep`.

    Args:
        sampler: a `DistributedSampler`, or a batch sampler or `DataLoader` that draws from one. The flags depend on
            the epoch only if a sampler of your own changes the order.

    >>> unpadded(DistributedSampler(range(5), num_replicas=2, rank=1))
    tensor([ True,  True, False])
    """
    if isinstance(sampler, DistributedSampler):
        dataset: Any = sampler.dataset
        return sampler.rank + sampler.num_replicas * torch.arange(len(sampler)) < len(dataset)
    steps = _step_sampler(sampler)
    if (inner := _distributed_sampler(steps)) is None:
        raise InputError(f"sampler was {described(sampler)}. Pass a DistributedSampler, or a loader that uses one.")
    if (flags := _flags_by_step(steps, inner)) is None:
        raise InputError(_UNREPEATABLE)
    return torch.cat([torch.zeros(0, dtype=torch.bool), *flags])


def padded_steps(loader: Any) -> dict[int, Tensor]:
    """The flags of `unpadded` for each step of `loader` that holds padding, by the step's number."""
    steps = _step_sampler(loader)
    if (inner := _distributed_sampler(steps)) is None or unpadded(inner).all():
        return {}
    if (flags := _flags_by_step(steps, inner)) is None:
        warnings.warn(f"{_UNREPEATABLE} Until then, one sample of this rank is counted twice.", stacklevel=2)
    return {step: real for step, real in enumerate(flags or ()) if not real.all()}


_UNREPEATABLE = (
    "the sampler draws in another order on every pass, so its padding cannot be found. Seed it by the epoch."
)


def _held(holder: Any) -> list[Any]:
    """The loaders and samplers among an object's attributes."""
    values = getattr(holder, "__dict__", {}).values()
    return [each for each in values if isinstance(each, Iterable) and not isinstance(each, Dataset | Tensor)]


def _step_sampler(loader: Any) -> Any:
    """What yields one item per step: a loader's batch sampler or, if it does not batch, its sampler."""
    if not isinstance(loader, DataLoader):  # a prefetcher holds its loader
        loader = next((each for each in _held(loader) if isinstance(each, DataLoader)), loader)
    if not isinstance(loader, DataLoader):
        return loader
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _distributed_sampler(sampler: Any, depth: int = 4) -> DistributedSampler[Any] | None:
    if isinstance(sampler, DistributedSampler):
        return sampler
    found = (_distributed_sampler(each, depth - 1) for each in (_held(sampler) if depth else ()))
    return next((each for each in found if each is not None), None)


def _flags_by_step(steps: Any, inner: DistributedSampler[Any]) -> Sequence[Tensor] | None:
    """None if the order of `steps` cannot be known in advance."""
    flags = unpadded(inner)
    if steps is inner:
        return list(flags.split(1))
    if type(steps) is BatchSampler and steps.sampler is inner:
        return list(flags.split(steps.batch_size))[: len(steps)]
    # Any other sampler may regroup the samples, so a copy of it is run, and the repeated sample is found by its index.
    # A rank has at most one, and draws it last.
    steps, inner = copy.deepcopy((steps, inner), {id(inner.dataset): inner.dataset})
    with unchanged_random_state():
        first, second = ([list(step) if isinstance(step, Iterable) else [step] for step in steps] for _ in range(2))
        repeated = None if flags.all() else list(inner)[-1]
    if first != second:
        return None
    return [torch.tensor([index != repeated for index in step], dtype=torch.bool) for step in first]
