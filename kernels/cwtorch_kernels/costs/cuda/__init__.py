"""The cost ops on a GPU. `../reference.py` describes them, and docs/cuda.md the kernels and when each is chosen."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from cwtorch_kernels.costs import reference
from cwtorch_kernels.costs.cuda import backward, bands, boxes, products, render, table, windows
from cwtorch_kernels.costs.cuda.job import LARGEST_INDEX, LONGEST_SIDE, Data, Job, Plan, describe
from cwtorch_kernels.launch import Launcher, allocator

Launch = Callable[..., Any]
SMALL_TENSORS = tuple(map(Data._fields.index, ("warps", "known", "boxes", "support", "scales")))
"""The places of the arguments that kernels read without strides."""


def _guarded(plain: Launch, contiguous: Collection[int]) -> Callable[[Callable[..., Launch]], Callable[..., Launch]]:
    """Serves the rare arguments that kernels do not take: vast planes, and strides where `contiguous`."""

    def decorate(prepare: Callable[..., Launch]) -> Callable[..., Launch]:
        @wraps(prepare)
        def guarded(*tensors: Any, **constants: Any) -> Launch:
            planes = [each.shape[-2:] for each in tensors[:2]]
            if any(max(plane) > LONGEST_SIDE or plane.numel() >= LARGEST_INDEX for plane in planes):
                return partial(torch.no_grad()(plain), **constants)
            given = [at for at, each in enumerate(tensors) if at in contiguous and each is not None]
            strided = [at for at in given if not tensors[at].is_contiguous()]

            def packed(tensors: tuple[Any, ...]) -> list[Any]:
                return [each.contiguous() if at in strided else each for at, each in enumerate(tensors)]

            launch = prepare(*packed(tensors), **constants)
            return (lambda *tensors: launch(*packed(tensors))) if strided else launch

        return guarded

    return decorate


def _launcher(plan: Plan, **more: Any) -> Launcher:
    return Launcher(plan.kernel, (plan.programs,), **plan.arguments, **more)


def _choose(job: Job, data: Data) -> Plan:
    if windows.serves(job):
        return windows.plan(job, data)
    if bands.serves(job):
        return bands.plan(job)
    return products.plan(job) if products.serves(job) else boxes.plan(job)


def _scratch_allocator(job: Job, data: Data, plan: Plan) -> Callable[[], Tensor] | None:
    """None where no programs share a cell."""
    return allocator(data.support, (table.scratch_words(job, plan),), torch.int64) if plan.splits > 1 else None


def _new_table(job: Job, data: Data, plan: Plan, dtype: torch.dtype) -> Launch:
    run, new_scratch = _launcher(plan), _scratch_allocator(job, data, plan)
    new = allocator(data.support, (job.pairs, job.sizes.table.witnesses, job.sizes.table.roles), dtype)

    def launch(*tensors: Any) -> Tensor:
        result = new()
        run(Data(*tensors), result, None, new_scratch and new_scratch())
        return result

    return launch


@_guarded(reference.role_costs, SMALL_TENSORS)
def prepare_role_costs(*tensors: Any, **constants: Any) -> Launch:
    data = Data(*tensors)
    job = describe(data, **constants)
    return _new_table(job, data, _choose(job, data), data.support.dtype)


@_guarded(reference.refine_costs, (*SMALL_TENSORS, 10))
def prepare_refine_costs(*tensors: Any, probe_step: int, **constants: Any) -> Launch:
    data, (costs, row_steps) = Data(*tensors[:9]), tensors[9:]
    job = describe(data, **constants)
    if row_steps is None:
        job = job._replace(form=replace(job.form, probe_step=probe_step))
    plan = _choose(job, data)
    run, new_scratch = _launcher(plan), _scratch_allocator(job, data, plan)

    def launch(*tensors: Any) -> None:
        run(Data(*tensors[:9]), *tensors[9:], new_scratch and new_scratch())

    def through_a_copy(*tensors: Any) -> None:
        packed = tensors[9].contiguous()
        launch(*tensors[:9], packed, tensors[10])
        tensors[9].copy_(packed)

    return launch if costs.is_contiguous() else through_a_copy


@_guarded(reference.worst_pixels, SMALL_TENSORS)
def prepare_worst_pixels(*tensors: Any, **constants: Any) -> Launch:
    data = Data(*tensors)
    job = describe(data, loss="max", check_range=False, **constants)
    return _new_table(job, data, boxes.plan(job, may_split=False), torch.int64)


prepare_warp_images = _guarded(reference.warp_images, contiguous=[1])(render.prepare)


@_guarded(reference.cost_gradients, (*SMALL_TENSORS, 11))
def prepare_cost_gradients(*tensors: Any, for_edit: bool, for_witnesses: bool, **constants: Any) -> Launch:
    data = Data(*tensors[:9])
    plan = backward.plan(describe(data, check_range=False, **constants))
    run = _launcher(plan, strides=tuple((*each.stride(), 0, 0)[:3] for each in tensors[9:11]))
    new_edit, new_images = (allocator(each, each.shape) for each in data[:2])
    no_edit, no_images = (each.new_empty(0) for each in data[:2])
    added = for_witnesses and data.warps is not None  # a source's gradient is summed in the working dtype
    if added:
        new_images = partial(torch.zeros, data.images.shape, dtype=data.support.dtype, device=data.images.device)

    def launch(*tensors: Any) -> reference.Gradients:
        to_edit, to_images = new_edit() if for_edit else None, new_images() if for_witnesses else None
        run(Data(*tensors[:9]), tensors[9:11], tensors[11], to_edit, to_images)
        if to_images is not None and added:
            to_images = to_images.to(no_images.dtype)
        return reference.Gradients(
            no_edit if to_edit is None else to_edit, no_images if to_images is None else to_images
        )

    return launch
