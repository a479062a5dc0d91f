"""Audits under a convex atlas: pixels become Gram matrices on their device, and the host solves the programs."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch.atlas.convex import Convex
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
from cwtorch.audit.verdict import ConvexVerdict, Verdict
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
    usable: Any
    """(B,Q) flags, on the host."""
    reasons: Tensor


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
        return self._evidence_at(reduced.programs.fit(), reduced, batch, check_range)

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
        self._refuse_mistakes(batch, verdict)
        why = explain_convex(
            reduced.programs, fit, verdict, atlas=self.atlas, channels=channels, **self._details(batch)
        )
        shown = batch.source[0]
        if shown.dim() == 4:
            shown = self.atlas.render(batch.source, self.settings.value_range, verdict.parameters.nan_to_num())[0]
        return replace(why, scene=self._scene(batch, why.witness, shown, reduced.scopes[why.witness]))

    @torch.no_grad()
    def _reduce(self, batch: PairBatch, check_range: bool) -> _Reduced:
        scope, value_range = self.scope(batch), self.settings.value_range
        reasons = batch.edited.new_zeros(len(batch.edited), dtype=torch.uint8)
        reasons = self._range_reasons(batch, scope) if check_range else reasons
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
        had_enough = self.usable(scope).any(1)
        hidden = had_enough & (reasons == 0) & ~self._on_device(reduced.usable.any(1))
        reasons = torch.where(hidden, int(Reason.SATURATED), reasons)
        if not any(each.any() for each in clipped):
            return reduced._replace(reasons=reasons)
        parameters = self._on_device(reduced.programs.parameters(reduced.programs.fit().points))
        fitted = self.atlas.witnesses(batch.source, value_range, self.dtype, parameters)
        excused = [
            pixels & ~highlights.unexplained(batch.edited, witness.images[:, 0], in_basis, value_range)
            for pixels, witness, in_basis in zip(clipped, fitted, in_bases, strict=True)
        ]
        if all(map(torch.equal, clipped, excused)):
            return reduced._replace(reasons=reasons)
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

    def _programs(self, batch: PairBatch, own: list[Scope], joined: Scope, reasons: Tensor) -> _Reduced:
        edited, atlas, value_range = batch.edited, self.atlas, self.settings.value_range
        pairs, channels, count, roles = len(edited), edited.shape[1], len(own), len(batch.roles)
        strata, embeddings = atlas._memo.get(("strata", channels), lambda: strata_of(atlas, channels))
        check_search(strata, roles, self.settings.exceptions)
        _, groups, planes, _ = strata.lifts.shape
        grams = np.zeros((pairs, count, roles, groups, planes, planes))
        for q, (scope, basis) in enumerate(zip(own, atlas.bases(batch.source, value_range, self.dtype), strict=True)):
            levels = *scale_of(edited, value_range), *scale_of(basis, value_range)
            gram = role_grams(edited, basis, scope.layout, keep=scope.keep, split=atlas.split, levels=levels)
            if count == 1:
                grams = gram.cpu().numpy()[:, None]
            else:
                grams[:, q, ..., : gram.shape[3], : gram.shape[3]] = gram.cpu().numpy()

        support = joined.support.double().cpu().expand(pairs, -1, -1).numpy()
        active, divisors = np.any(support > 0, axis=1), channels * np.where(support > 0, support, 1)
        if support.shape[1] > 1:  # the solver takes one divisor for each role
            grams *= (divisors[:, :1] / divisors)[..., None, None, None]
        usable = self.usable(joined).cpu().expand(pairs, -1).numpy()
        grams[~usable & usable.any(1, keepdims=True)] = np.nan
        allowed = self.allowed(batch)
        problem = Problem(
            grams=grams,
            divisors=divisors[:, 0],
            active=active,
            allowed=np.ones((pairs, count), bool) if allowed is None else allowed.cpu().expand(pairs, -1).numpy(),
            units=np.ones(count) if self.scales is None else self.scales.double().cpu().numpy(),
        )
        return _Reduced(Programs(strata, embeddings, problem, self.settings.exceptions), own, joined, usable, reasons)

    def _on_device(self, array: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(array).to(self.device, dtype)

    def _evidence_at(self, fit: Fit, reduced: _Reduced, batch: PairBatch, check_range: bool) -> Evidence:
        costs, value_range = self._on_device(fit.costs, self.dtype), self.settings.value_range
        if recorded(batch.edited, batch.source):
            parameters = self._on_device(reduced.programs.parameters(fit.points))
            witnesses = self.atlas.witnesses(batch.source, value_range, self.dtype, parameters)
            groups = (WitnessGroup(each.images, scope) for each, scope in zip(witnesses, reduced.scopes, strict=True))
            rendered = self._scaled(self.settings.loss.costs(batch.edited, groups, value_range))
            costs = torch.where(rendered.isfinite() & (costs > 0), costs + (rendered - rendered.detach()), costs)
        return self._evidence(costs, reduced.joined, batch, check_range, reduced.reasons)

    def _verdict_at(self, fit: Fit, reduced: _Reduced, batch: PairBatch, request: Request) -> ConvexVerdict:
        """That of the table at the best parameters, with the fields that other parameters bear on replaced."""
        evidence, programs = self._evidence_at(fit, reduced, batch, request.check_range), reduced.programs
        unproved = self._on_device(_unproved(fit, programs.problem)) & (reduced.reasons == 0)
        reasons = torch.where(unproved, int(Reason.UNPROVED), reduced.reasons)
        plain = self._decide(evidence._replace(costs=evidence.costs.detach(), reasons=reasons), batch, request)
        found = {field.name: getattr(plain, field.name) for field in fields(plain)}
        found["certificate"] = self._on_device(
            (fit.proofs & (programs.problem.allowed & reduced.usable)[..., None]).any(1)
        )
        if evidence.costs.requires_grad:
            found["grade"] = self._attached(plain.grade, plain.witness, evidence.costs, fit)
        if evidence.costs.requires_grad and plain.requested is not None:
            found["requested"] = self._attached(plain.requested, plain.deciding_witness, evidence.costs, fit)
        solved, found["repair_lower"] = plain.deciding_grade.isfinite(), None
        if plain.repair is not None and plain.local is not None:
            local = torch.where(plain.valid, self._on_device(fit.local, self.dtype), torch.inf)
            # Rounding at the threshold must not make the repair number disagree with the verdict.
            ends = self._on_device(fit.repairs)[:, :2].T.maximum(
                torch.where(plain.accepted, 0, programs.exceptions + 1)
            )
            found["repair_lower"], found["repair"] = torch.where(solved, ends.minimum(plain.repair), fit.costs.shape[2])
            found["local"] = local.minimum(plain.local)
        parameters = self._on_device(programs.parameters(fit.points))
        parameters = parameters.take_along_dim(plain.deciding_witness[:, None, None], 1)[:, 0]
        bounds = self._on_device(np.where(programs.problem.allowed[..., None], fit.bounds, np.inf).min(1))
        lower, upper = torch.where(plain.valid | unproved, bounds.T, torch.inf)
        return ConvexVerdict(
            **found, parameters=torch.where(solved[:, None], parameters, torch.nan), lower=lower, upper=upper
        )

    def _attached(self, grade: Tensor, witness: Tensor, costs: Tensor, fit: Fit) -> Tensor:
        """The envelope theorem: the gradient of a grade is the mixture of its roles', by their dual weights."""
        weights = self._on_device(fit.weights, self.dtype)
        mixed = (weights * torch.where(weights > 0, costs, 0)).sum(2).gather(1, witness[:, None])[:, 0]
        return torch.where(grade.isfinite(), grade + (mixed - mixed.detach()), grade)


def _unproved(fit: Fit, problem: Problem) -> Any:
    """Pairs (B,) where a witness with an open gap could still be the best, overall or within the action."""
    found = np.zeros(len(fit.bounds), bool)
    for among in (np.ones_like(problem.allowed), problem.allowed):
        upper = np.where(among, fit.bounds[..., 1], np.inf).min(1, keepdims=True)
        found |= (among & (fit.bounds[..., 0] + TOLERANCE / problem.units < upper)).any(1)
    return found
