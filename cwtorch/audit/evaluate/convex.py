"""Audits under a convex atlas: pixels become Gram matrices on their device, and the host solves the programs."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch.atlas.convex import Convex
from cwtorch.atlas.domains import Array
from cwtorch.atlas.rendering import scale_of
from cwtorch.audit.evaluate import highlights
from cwtorch.audit.evaluate import scope as scopes
from cwtorch.audit.evaluate.batch import PairBatch, Request
from cwtorch.audit.evaluate.rendered import RenderedEvaluator
from cwtorch.audit.explain.convex_nerve import explain_convex
from cwtorch.audit.explain.explanation import Explanation
from cwtorch.audit.losses import WitnessGroup
from cwtorch.audit.programs import Programs, check_search, strata_of
from cwtorch.audit.reasons import Reason
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import ConvexVerdict, Verdict, decide, reason_codes
from cwtorch.devices import float64_device, to_device
from cwtorch_kernels.dispatch import recorded, uncompiled
from cwtorch_kernels.gram.op import role_grams
from cwtorch_kernels.inputs import Scope
from cwtorch_kernels.minimax.reference import Fit, Problem
from cwtorch_kernels.select.op import Evidence

TOLERANCE = 1e-6
"""A pair is valid only if the bounds on its grade are this close, as a share of the value range."""
REPAIR_SOLVES, EXPLAINED_REPAIR_SOLVES = 64, 4096
"""Solves that a verdict, and an explanation, may spend on proving a witness's repair number."""


class _Reduced(NamedTuple):
    """A batch, once its pixels are no longer needed."""

    programs: Programs
    scopes: list[Scope]
    """Each witness's own."""
    joined: Scope
    """With the weights of them all."""
    usable: Array
    """(B,Q) flags."""
    reasons: Array


class ConvexEvaluator(RenderedEvaluator):
    """A compiler cannot follow the host's solver, so each method that uses it breaks the graph."""

    atlas: Convex

    def __init__(self, settings: Settings, batch: PairBatch) -> None:
        super().__init__(settings, batch)
        self.pixel_loss = None

    @property
    def renders(self) -> bool:
        return self.atlas.renders or self.atlas.ignore_saturated or self.device.type != "cpu"

    @uncompiled
    def evidence(self, batch: PairBatch, *, check_range: bool = True) -> Evidence:
        """The costs at each witness's best parameters. Their gradients hold those parameters fixed."""
        reduced = self._reduce(batch, check_range)
        costs = self._costs_at(reduced.programs.fit(), reduced, batch)
        return self._evidence(costs, reduced.joined, reasons=self._on_device(reduced.reasons))

    @uncompiled
    def verdict(self, batch: PairBatch, request: Request) -> Verdict:
        reduced = self._reduce(batch, request.check_range)
        fit = reduced.programs.fit(request.threshold, REPAIR_SOLVES if request.diagnostics else 0)
        verdict = self._verdict_at(fit, reduced, batch, request._replace(tally=None))
        if request.tally is not None:
            verdict.add_to(request.tally)
        return verdict

    def explain(self, batch: PairBatch, threshold: float) -> Explanation:
        reduced, channels = self._reduce(batch, check_range=True), batch.edited.shape[1]
        fit = reduced.programs.fit(threshold, EXPLAINED_REPAIR_SOLVES)
        verdict = self._verdict_at(fit, reduced, batch, Request(threshold, diagnostics=True))
        self._refuse_mistakes(batch, reason_codes(verdict))
        why = explain_convex(
            reduced.programs, fit, verdict, atlas=self.atlas, channels=channels, **self._details(batch)
        )
        shown = batch.source[0]
        if shown.dim() == 4:
            shown = self.atlas.render(batch.source, self.settings.value_range, verdict.parameters.nan_to_num())[0]
        return replace(why, _scene=self._scene(batch, why.witness, shown, reduced.scopes[why.witness]))

    @torch.no_grad()
    def _reduce(self, batch: PairBatch, check_range: bool) -> _Reduced:
        scope, value_range = self.scope(batch), self.settings.value_range
        reasons: Array = np.zeros(len(batch.edited), np.uint8)
        reasons = self._range_reasons(batch, scope).cpu().numpy() if check_range else reasons
        own = [scopes.of_witness(scope, witness) for witness in range(len(self.atlas.names))]
        if not self.atlas.ignore_saturated:
            return self._programs(batch, own, scope, reasons)

        # Fit without any highlight, then put back those that the fitted witness does not explain.
        in_edit = highlights.saturated(batch.edited, value_range)
        in_bases = [
            highlights.saturated(each, value_range) for each in self.atlas.bases(batch.source, value_range, self.dtype)
        ]
        clipped = [in_edit | in_basis for in_basis in in_bases]
        reduced = self._programs(batch, *self._without(clipped, own, batch), reasons)
        had_enough = self.usable(scope).any(1).cpu().numpy()
        reasons[had_enough & (reasons == 0) & ~reduced.usable.any(1)] = Reason.SATURATED
        if not any(each.any() for each in clipped):
            return reduced
        parameters = self._on_device(reduced.programs.parameters(reduced.programs.fit().points))
        fitted = self.atlas.witnesses(batch.source, value_range, self.dtype, parameters)
        excused = [
            pixels & ~highlights.unexplained(batch.edited, witness.images[:, 0], in_basis, value_range)
            for pixels, witness, in_basis in zip(clipped, fitted, in_bases, strict=True)
        ]
        if all(map(torch.equal, clipped, excused)):
            return reduced
        return self._programs(batch, *self._without(excused, own, batch), reasons)

    def _without(self, pixels: list[Tensor], own: list[Scope], batch: PairBatch) -> tuple[list[Scope], Scope]:
        """Each witness's scope less its `pixels` (B,H,W), and one with the weights of them all."""
        full, min_support = self.unmasked(batch).full, self.settings.min_support
        own = [
            scopes.masked(scopes.Unmasked(scope, full), free, margin=0, min_support=min_support)
            for scope, free in zip(own, pixels, strict=True)
        ]
        support, counts = (torch.cat([getattr(scope, name) for scope in own], 1) for name in ("support", "pixels"))
        return own, own[0]._replace(support=support, pixels=counts)

    def _programs(self, batch: PairBatch, own: list[Scope], joined: Scope, reasons: Array) -> _Reduced:
        edited, atlas, value_range = batch.edited, self.atlas, self.settings.value_range
        pairs, channels, count, roles = len(edited), edited.shape[1], len(own), len(batch.roles)
        strata, embeddings = atlas._memo.get(("strata", channels), lambda: strata_of(atlas, channels))
        check_search(strata, roles, self.settings.exceptions)
        _, groups, planes, _ = strata.lifts.shape
        grams = np.zeros((pairs, count, roles, groups, planes, planes))
        for q, (scope, basis) in enumerate(zip(own, atlas.bases(batch.source, value_range, self.dtype), strict=True)):
            gram = self._grams(edited, basis, scope)
            if count == 1:
                grams = gram[:, None]
            else:
                grams[:, q, ..., : gram.shape[3], : gram.shape[3]] = gram

        support = joined.support.cpu().numpy().astype(float)
        support = support if len(support) == pairs else support.repeat(pairs, 0)
        active, divisors = np.any(support > 0, axis=1), channels * np.where(support > 0, support, 1)
        if support.shape[1] > 1:  # the solver takes one divisor for each role
            grams *= (divisors[:, :1] / divisors)[..., None, None, None]
        usable = np.ones((pairs, count), bool)
        if joined.pixels is not None:
            usable &= self.usable(joined).cpu().numpy()
            grams[~usable & usable.any(1, keepdims=True)] = np.nan
        allowed = self.allowed(batch)
        problem = Problem(
            grams=grams,
            divisors=divisors[:, 0],
            active=active,
            allowed=np.ones((pairs, count), bool) if allowed is None else allowed.cpu().expand(pairs, -1).numpy(),
            action_scales=np.ones(count) if self.scales is None else self.scales.cpu().double().numpy(),
        )
        return _Reduced(Programs(strata, embeddings, problem, self.settings.exceptions), own, joined, usable, reasons)

    def _grams(self, edited: Tensor, basis: Tensor, scope: Scope) -> Array:
        """They are summed in float64: on the images' device, or on the CPU if that has none."""
        value_range, layout, keep = self.settings.value_range, scope.layout, scope.keep
        ranges = *scale_of(edited, value_range), *scale_of(basis, value_range)
        if (device := float64_device(self.device)) != self.device:
            edited, basis, keep = edited.to(device), basis.to(device), None if keep is None else keep.to(device)
            layout = layout._replace(members=layout.members.to(device), boxes=layout.boxes.to(device))
        return role_grams(edited, basis, layout, keep=keep, split=self.atlas.split, ranges=ranges).cpu().numpy()

    def _on_device(self, array: Any, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.from_numpy(array)
        return to_device(tensor if dtype is None else tensor.to(dtype), self.device)

    def _costs_at(self, fit: Fit, reduced: _Reduced, batch: PairBatch) -> Tensor:
        costs, value_range = self._on_device(fit.costs, self.dtype), self.settings.value_range
        if not recorded(batch.edited, batch.source):
            return costs
        parameters = self._on_device(reduced.programs.parameters(fit.points))
        witnesses = self.atlas.witnesses(batch.source, value_range, self.dtype, parameters)
        groups = (WitnessGroup(each.images, scope) for each, scope in zip(witnesses, reduced.scopes, strict=True))
        rendered = self._scaled(self.settings.loss.costs(batch.edited, groups, value_range))
        return torch.where(rendered.isfinite() & (costs > 0), costs + (rendered - rendered.detach()), costs)

    def _verdict_at(self, fit: Fit, reduced: _Reduced, batch: PairBatch, request: Request) -> ConvexVerdict:
        """Decided on the host from the table at the best parameters, then moved to the images' device."""
        programs, reasons = reduced.programs, reduced.reasons.copy()
        reasons[_unproved(fit, programs.problem) & (reasons == 0)] = Reason.UNPROVED
        evidence = self._evidence(
            torch.from_numpy(fit.costs).to(self.dtype), reduced.joined, reasons=torch.from_numpy(reasons)
        )
        plain = decide(
            Evidence(*(each.cpu() if isinstance(each, Tensor) else each for each in evidence)),  # type: ignore[arg-type]
            allowed=None if batch.action is None else torch.from_numpy(programs.problem.allowed),
            threshold=request.threshold,
            exceptions=programs.exceptions,
            diagnostics=request.diagnostics,
        )
        found: dict[str, Any] = _fitted_fields(plain, fit, reduced)
        found |= {field.name: getattr(plain, field.name) for field in fields(plain) if field.name not in found}
        if self.device.type != "cpu":
            found = {
                name: to_device(each, self.device) if isinstance(each, Tensor) else each for name, each in found.items()
            }
        if recorded(batch.edited, batch.source):
            costs = self._costs_at(fit, reduced, batch)
            for grade, witness in [("grade", "witness"), ("requested", "requested_witness")]:
                if found[grade] is not None:
                    found[grade] = self._attached(found[grade], found[witness], costs, fit)
        return ConvexVerdict(**found)

    def _attached(self, grade: Tensor, witness: Tensor, costs: Tensor, fit: Fit) -> Tensor:
        """The envelope theorem: the gradient of a grade is the mixture of its roles', by their dual weights."""
        weights = self._on_device(fit.weights, self.dtype)
        mixed = (weights * torch.where(weights > 0, costs, 0)).sum(2).gather(1, witness[:, None])[:, 0]
        return torch.where(grade.isfinite(), grade + (mixed - mixed.detach()), grade)


def _fitted_fields(plain: Verdict, fit: Fit, reduced: _Reduced) -> dict[str, Tensor | None]:
    """The fields that parameters other than the best bear on, and those that only a convex verdict has."""
    programs, allowed = reduced.programs, reduced.programs.problem.allowed
    solved, reason = np.isfinite(plain.deciding_grade.numpy()), plain.reason.numpy()
    parameters = programs.parameters(fit.points)[np.arange(len(solved)), plain.deciding_witness.numpy()]
    bounded = (reason == Reason.VALID) | (reason == Reason.UNPROVED)
    bounds = np.where((allowed & bounded[:, None])[..., None], fit.bounds, np.inf).min(1)
    found = {
        "certificate": (fit.proofs & (allowed & reduced.usable)[..., None]).any(1),
        "parameters": np.where(solved[:, None], parameters, np.nan),
        "lower": bounds[:, 0],
        "upper": bounds[:, 1],
    }
    if plain.repair is not None and plain.local is not None:
        local = plain.local.numpy()
        found["local"] = np.where(reason == Reason.VALID, np.minimum(fit.local.astype(local.dtype), local), local)
        # Rounding at the threshold must not make the repair number disagree with the verdict.
        ends = np.maximum(fit.repairs[:, :2].T, np.where(plain.accepted.numpy(), 0, programs.exceptions + 1))
        ends = np.where(solved, np.minimum(ends, plain.repair.numpy()), fit.costs.shape[2])
        found["repair_lower"], found["repair"] = ends
    return {"repair_lower": None} | {name: torch.from_numpy(values) for name, values in found.items()}


def _unproved(fit: Fit, problem: Problem) -> Array:
    """Pairs (B,) where a witness with an open gap could still be the best, overall or within the action."""
    found = np.zeros(len(fit.bounds), bool)
    for among in (np.ones_like(problem.allowed), problem.allowed):
        upper = np.where(among, fit.bounds[..., 1], np.inf).min(1, keepdims=True)
        found |= (among & (fit.bounds[..., 0] + TOLERANCE / problem.action_scales < upper)).any(1)
    return found
