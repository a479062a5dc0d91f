"""The cost ops, and how a cost gets its gradient. `reference.py` describes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cwtorch_kernels.costs import reference
from cwtorch_kernels.costs.peaks import peak_gradients
from cwtorch_kernels.costs.reference import Gradients
from cwtorch_kernels.dispatch import Launches, Op, is_plain, recorded, signature, transformed
from cwtorch_kernels.inputs import Comparison, Layout, Scope, Witnesses


def _allocate_costs(edited: Tensor, witnesses: Tensor, warps: Tensor | None, *rest: Any, **_: Any) -> Tensor:
    _known, _members, boxes, _keep, support, *_others = rest
    costs: Tensor = support.new_empty(edited.shape[0], reference.witness_count(witnesses, warps), boxes.shape[1])
    return costs


def _allocate_gradients(edited: Tensor, witnesses: Tensor, *_: Any, **constants: Any) -> Gradients:
    return Gradients(
        edited.new_empty(edited.shape if constants["for_edit"] else 0),
        witnesses.new_empty(witnesses.shape if constants["for_witnesses"] else 0),
    )


def _allocate_images(source: Tensor, warps: Tensor, **_: Any) -> Tensor:
    return warps.new_empty(source.shape[0], warps.shape[0], *source.shape[1:])


ROLE_COSTS = Op(reference.role_costs, _allocate_costs)
REFINE_COSTS = Op(reference.refine_costs, lambda *_, **__: None, mutates=["table"])
SEARCH_COSTS = Op(reference.search_costs, _allocate_costs)
WORST_PIXELS = Op(reference.worst_pixels, lambda *tensors, **_: _allocate_costs(*tensors).long())
COST_GRADIENTS = Op(reference.cost_gradients, _allocate_gradients, fields=Gradients)
WARP_IMAGES = Op(reference.warp_images, _allocate_images)


def warp_images(source: Tensor, warps: Tensor, *, low: float) -> Tensor:
    """The kernels only go forward, so a source that needs a gradient takes the reference."""
    return (reference.warp_images if recorded(source) else WARP_IMAGES)(source, warps, low=float(low))


def flattened(comparison: Comparison) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The tensors and the constants that the ops begin with."""
    edited, (images, warps, shifts), scope, loss, pixel_scale, scales, _ = comparison
    members, boxes, grid, _ = scope.layout
    tensors = edited, images, warps, scope.known, members, boxes, scope.keep, scope.support, scales
    return tensors, {"loss": loss, "pixel_scale": pixel_scale, "grid": grid, "shifts": shifts}


def role_costs(comparison: Comparison, *, launches: Launches | None = None) -> Tensor:
    """Costs (B,Q,M). `with_gradient` makes them, or one of each pair's, differentiable."""
    tensors, constants = flattened(comparison)
    return ROLE_COSTS(*tensors, **constants, check_range=comparison.check_range, launches=launches)


def repeat_role_costs(comparison: Comparison, launches: Launches) -> Callable[[Tensor, Tensor], Tensor]:
    """`role_costs` again, as `launches` has it, as a function of only the edits and the witnesses' images."""
    launch, fixed = launches[ROLE_COSTS], flattened(comparison)[0][2:]
    return lambda edited, images: launch(edited, images, *fixed)


def search_costs(
    comparison: Comparison,
    *,
    allowed: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    launches: Launches | None = None,
) -> Tensor:
    """Costs (B,Q,M), or lower bounds where those suffice for a selection with these arguments."""
    (tensors, constants), scope = flattened(comparison), comparison.scope
    return SEARCH_COSTS(
        *(*tensors, scope.pixels, scope.least_pixels, allowed),
        **constants,
        check_range=comparison.check_range,
        threshold=threshold,
        exceptions=exceptions,
        diagnostics=diagnostics,
        launches=launches,
    )


def probe_costs(comparison: Comparison, *, step: int, launches: Launches | None = None) -> Tensor:
    """A lower bound on every cost, from one row in `step`."""
    table = _allocate_costs(*flattened(comparison)[0])
    refine_costs(comparison, table, row_steps=None, probe_step=step, launches=launches)
    return table


def refine_costs(
    comparison: Comparison,
    table: Tensor,
    *,
    row_steps: Tensor | None,
    probe_step: int,
    launches: Launches | None = None,
) -> None:
    tensors, constants = flattened(comparison)
    constants |= {"check_range": comparison.check_range, "probe_step": probe_step}
    REFINE_COSTS(*tensors, table, row_steps, **constants, launches=launches)


def with_gradient(
    comparison: Comparison, costs: Tensor, *, cells: Tensor | None = None, launches: Launches | None = None
) -> Tensor:
    """`costs`, differentiable in the edit and the witnesses.

    They are the whole table (B,Q,M); or (B,), the costs of each pair's cell q · M + m, and infinite where there is
    none.
    """
    if not torch.compiler.is_compiling() and transformed():  # the reference has run, and torch follows that itself
        if cells is None:
            return costs
        chosen = role_costs(comparison).flatten(1).gather(1, cells[:, None])[:, 0]
        return torch.where(costs.isfinite(), chosen, costs)
    if not recorded(comparison.edited, comparison.witnesses.images):
        return costs
    tensors, constants = flattened(comparison)
    attached: Tensor = _Costs.apply(*tensors, costs, cells, constants, launches)
    return attached


class _Costs(torch.autograd.Function):
    """Gives costs that are known already the gradient that they have."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, costs, cells, ctx.constants, ctx.launches = arguments
        result: Tensor = costs.clone() if torch.compiler.is_compiling() else costs.detach()
        ctx.save_for_backward(*tensors, result, cells)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, costs, cells), (for_edit, for_witnesses) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        constants, needs = ctx.constants, {"for_edit": for_edit, "for_witnesses": for_witnesses}
        if constants["loss"] == "max":
            found = _of_maximum(tensors, constants, costs, grad, cells, needs)
        elif torch.is_grad_enabled():  # `create_graph=True` needs a backward pass that can itself be differentiated
            found = COST_GRADIENTS.reference(*tensors, costs, grad, cells, **constants, **needs)
        else:
            launches = None
            if ctx.launches is not None and all(map(is_plain, (grad, costs, *tensors[:2]))):
                # Hooks on saved tensors may give them back in another form.
                key = *map(signature, (grad, *tensors[:2])), for_edit, for_witnesses
                launches = ctx.launches.setdefault(key, {})
            found = COST_GRADIENTS(*tensors, costs, grad, cells, **constants, **needs, launches=launches)
        return found.edited if for_edit else None, found.witnesses if for_witnesses else None, *[None] * 11


def _of_maximum(
    tensors: list[Any], constants: dict[str, Any], costs: Tensor, grad: Tensor, cells: Tensor | None, needs: Any
) -> Gradients:
    edited, images, warps, known, members, boxes, keep, support, scales = tensors
    peaks = WORST_PIXELS(*tensors[:-1], **{name: value for name, value in constants.items() if name != "loss"})
    slopes = torch.where((costs > 0) & (costs < torch.inf), grad, 0)
    scope = Scope(Layout(members, boxes, constants["grid"]), keep, known, support)
    comparison = Comparison(edited, Witnesses(images, warps), scope, "max", constants["pixel_scale"], scales)
    return peak_gradients(comparison, reference.as_table(slopes, cells, *peaks.shape[1:]), peaks.clamp(min=0), **needs)
