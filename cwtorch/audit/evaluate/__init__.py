"""Evaluators: one for each way of evaluating a batch. The atlas and the loss choose among them here alone."""

from typing import Any

from cwtorch.atlas.alignment import Aligned
from cwtorch.atlas.base import Atlas
from cwtorch.audit.evaluate import pruned
from cwtorch.audit.evaluate.base import Evaluator
from cwtorch.audit.evaluate.batch import Free, PairBatch, Request, as_plane, check_arguments
from cwtorch.audit.evaluate.convex import ConvexEvaluator
from cwtorch.audit.evaluate.finding import FindingEvaluator
from cwtorch.audit.evaluate.fitted import FittedEvaluator
from cwtorch.audit.evaluate.fused import FusedEvaluator
from cwtorch.audit.evaluate.rendered import RenderedEvaluator
from cwtorch.audit.losses.adaptive import Adaptive
from cwtorch.audit.roles import Roles
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import checked_exceptions
from cwtorch.errors import InputError

__all__ = ["Evaluator", "Free", "PairBatch", "Request", "check_can_find", "check_settings", "evaluator_for"]


def check_settings(settings: Settings, roles: Roles) -> None:
    """Raise if no evaluator serves these together."""
    checked_exceptions(settings.exceptions, len(roles))
    if settings.atlas.convex and settings.loss.kernel != "rmse":
        why = "is not convex in the parameters" if settings.loss.kernel is None else "has no Gram form"
        raise InputError(
            f"loss was {settings.loss.name!r}, which {why}, so a convex atlas cannot prove its grade. Pass 'rmse', "
            "cover the parameter with cw.atlas.net, or write the losses for cw.convex_minimax."
        )


def check_can_find(atlas: Atlas) -> None:
    """Raise if no evaluator serves `free="find"` under this atlas."""
    if atlas.convex:
        raise InputError(
            f'the convex atlas {atlas.kind} cannot use free="find". Give each pair a mask, or take the aligned atlas, '
            "which also fits the tone."
        )


def evaluator_for(
    settings: Settings, source: Any, edited: Any, *, free: Any, roles: Any, find: bool = False
) -> Evaluator:
    """Check the arguments of a call, and build the evaluator for all calls with their signature."""
    check_arguments(source, edited, free, roles, dims=settings.atlas.source_dims, value_range=settings.value_range)
    check_settings(settings, roles)
    # Not `_replace`, whose result torch 2.11's compiler cannot carry across a graph break.
    settings = Settings(settings.atlas.suited_to(source), *settings[1:])
    batch = PairBatch(source, edited, roles, as_plane(free))
    if find:
        check_can_find(settings.atlas)
    if settings.atlas.convex:
        return ConvexEvaluator(settings, batch)
    if find:
        return FindingEvaluator(settings, batch)
    if isinstance(settings.atlas, Aligned) or isinstance(settings.loss, Adaptive):
        return FittedEvaluator(settings, batch)
    if not settings.atlas.fused or settings.loss.kernel is None:
        return RenderedEvaluator(settings, batch)
    if pruned.should_prune(settings, batch):
        return pruned.PrunedEvaluator(settings, batch)
    return FusedEvaluator(settings, batch)
