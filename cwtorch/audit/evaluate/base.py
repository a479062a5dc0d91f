"""What every way of evaluating a batch shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.rendering import shares
from cwtorch.audit import images
from cwtorch.audit.actions import action_indices
from cwtorch.audit.evaluate import scope as scopes
from cwtorch.audit.evaluate.batch import PairBatch, Request, call_signature
from cwtorch.audit.explain.explanation import Explanation, explain_table
from cwtorch.audit.explain.scene import Scene, with_warp
from cwtorch.audit.losses.base import pooled
from cwtorch.audit.reasons import Reason
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import Verdict, decide, reason_codes, reasons_of
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch_kernels.dispatch import Launches
from cwtorch_kernels.inputs import Scope
from cwtorch_kernels.scope.op import keep_pixels
from cwtorch_kernels.select.op import Evidence
from cwtorch_kernels.select.reference import usable_witnesses

CHUNK_CELLS = 1 << 26
"""A batch is audited in parts of at most this many costs, and one pair may not have more."""
CHUNK_VALUES = {"cpu": 1 << 20, "cuda": 1 << 26}
"""The same for values of the edit, where images are rendered. One larger pair still goes through."""
_NO_COSTS = (Reason.OUT_OF_RANGE, Reason.RANGE_TOO_WIDE, Reason.NEGATIVE_COST)


class Evaluator(ABC):
    """One way of evaluating batches, built for the signature of `batch`: its shapes, strides, dtypes and device.

    It keeps whatever follows from that signature, its kernels' launches included, and none of the batch.

    Attributes:
        chunk_size: the most pairs that it takes at once. `audit` and `parts` cut a larger batch.
        scales: (Q,), each witness's action threshold, by which its costs are divided; or None.
        pixel_loss: the cost kernel's name for the loss, if that and the atlas's images are all there is to a cost.
    """

    cpu_chunks = 1
    """A part on the CPU holds this many times `CHUNK_VALUES`."""

    def __init__(self, settings: Settings, batch: PairBatch) -> None:
        self.settings, self.atlas, self.pixel_loss = settings, settings.atlas, settings.loss.kernel
        self.dtype, self.device = images.working_dtype(batch.source, batch.edited), batch.edited.device
        pairs, channels, height, width = batch.edited.shape
        self.size = height, width
        self.chunk_size = _pairs_that_fit(len(self.atlas.names), len(batch.roles), self.atlas.cell_size(channels))
        if self.renders:
            values = self.cpu_chunks * CHUNK_VALUES["cpu"] if self.device.type == "cpu" else CHUNK_VALUES["cuda"]
            self.chunk_size = min(self.chunk_size, max(values // (channels * height * width), 1))
        self.scales = self._action_scales()
        self._miniature = images.miniature_limits(settings.value_range) if batch.source.is_floating_point() else ()
        self._in_parts, self._memo = pairs > self.chunk_size, Memo()
        kept = call_signature(batch.source, batch.edited, batch.free, None) is not None
        self._launches: dict[Hashable, Launches] | None = {} if kept else None
        own_roles = batch.roles is settings.roles and not self._in_parts
        self._unmasked = (
            scopes.unmasked(settings, batch.roles, self.size, self.device, self.dtype) if own_roles else None
        )

    @property
    def renders(self) -> bool:
        """Whether it holds whole images beside the inputs."""
        return False

    @abstractmethod
    def evidence(self, batch: PairBatch, *, check_range: bool = True) -> Evidence:
        """Every cost, differentiable and in the threshold's units, and what else a verdict needs."""

    def verdict(self, batch: PairBatch, request: Request) -> Verdict:
        """The verdict on at most `chunk_size` pairs. It raises for no value."""
        return self._decide(self.evidence(batch, check_range=request.check_range), batch, request)

    def audit(self, batch: PairBatch, request: Request, *, sync: bool) -> Verdict:
        """The verdict on any batch. With `sync`, values are read on the host, if they can be, and mistakes raise."""
        if self._in_parts:
            tally, verdicts = request.tally, []
            for rows, evaluator, part in self.parts(batch):
                if tally is not None and tally.counted is not None:
                    request = request._replace(tally=tally._replace(counted=tally.counted[rows]))
                verdicts.append(evaluator.verdict(part, request))
            verdict = type(verdicts[0]).cat(verdicts)
        else:
            verdict = self.verdict(batch, request)
        if sync and images.may_sync(sync, batch.edited):
            self._refuse_mistakes(batch, reason_codes(verdict))
        return verdict

    def parts(self, batch: PairBatch) -> Iterator[tuple[slice, "Evaluator", PairBatch]]:
        """The batch in parts of at most `chunk_size` pairs, each after its rows and its evaluator."""
        if not self._in_parts:
            yield slice(None), self, batch
            return
        for rows, part in batch.split(self.chunk_size):
            key = call_signature(part.source, part.edited, part.free, part.roles)
            yield rows, self._memo.get(key, lambda part=part: type(self)(self.settings, part)), part  # type: ignore[misc]

    def costs(self, batch: PairBatch, *, sync: bool) -> Tensor:
        """The whole table (B,Q,M). A pair that `audit` would refuse raises, or without `sync` gets NaN."""
        evidence = self.evidence(batch)
        found = reasons_of(evidence, launches=self.launches("reasons"))
        if images.may_sync(sync, batch.edited):
            self._refuse_mistakes(batch, reason_codes(found))
            return evidence.costs
        refused = reduce(torch.logical_or, [found.reason == int(reason) for reason in _NO_COSTS])
        return torch.where(refused[:, None, None], torch.nan, evidence.costs)

    def explain(self, batch: PairBatch, threshold: float) -> Explanation:
        """Why the one pair of `batch` is accepted or rejected."""
        evidence, exceptions = self.evidence(batch), self.settings.exceptions
        launches = self.launches(("explain", threshold, type(batch.action)))
        verdict = self._decide(evidence, batch, Request(threshold, diagnostics=True), launches)
        self._refuse_mistakes(batch, reason_codes(verdict))
        scope = self.scope(batch)
        why = explain_table(self._explained_costs(evidence, scope), verdict, exceptions, **self._details(batch))
        if self.atlas.runs_user_code:
            return replace(why, _scene=self._scene(batch, why.witness, batch.source[0], scope))
        return replace(why, _scene=self._scene_with_witness(batch, why, scope))

    def _scene_with_witness(self, batch: PairBatch, why: Explanation, scope: Scope) -> Scene | Callable[[], Scene]:
        """With the image of `repair_witness`: in a patchwork, the best grade may go to a witness that fits no part."""
        witness, value_range = why.repair_witness, self.settings.value_range
        for group in self.atlas.witnesses(batch.source, value_range, self.dtype):
            count = group.images.shape[1] if group.warps is None else len(group.warps)
            if witness < count:
                break
            witness -= count
        if group.warps is None:
            expected = self._shown(group.images[0, witness], scopes.of_witness(scope, why.repair_witness).keep)
            scene = self._scene(batch, why.witness, batch.source[0], scope)
            return scene._replace(expected=expected, witness=why.repair_witness)
        scene = self._scene(batch, why.witness, batch.source[0], scope._replace(known=None))
        source = scene.source if group.images is batch.source else self._shown(group.images[0])
        scene = scene._replace(witness=why.repair_witness)
        return partial(with_warp, scene, source=source, warp=group.warps[witness], known=scope.known, best=why.witness)

    def _shown(self, image: Tensor, keep: Tensor | None = None) -> Tensor:
        """A copy of (C,H,W) on the CPU, in shares of the range, and NaN outside `keep` (1,H,W)."""
        image = shares(image, self.settings.value_range, torch.float32).to("cpu", copy=True)
        return image if keep is None else image.masked_fill(~keep.cpu(), torch.nan)

    def _explained_costs(self, evidence: Evidence, scope: Scope) -> Tensor:
        """The one pair's costs (Q,M) on the CPU, infinite for a witness that is judged on too little."""
        costs, usable = evidence.costs[0].cpu(), self.usable(scope).tolist()[0]
        if all(usable) or not any(usable):
            return costs
        return torch.where(costs.new_tensor(usable, dtype=torch.bool)[:, None], costs, torch.inf)

    def slack(self, batch: PairBatch) -> Tensor:
        """(B,): each pixel loss is a norm, so a cost moves by at most the cost of the pixels' own drift."""
        scope, loss = self.scope(batch), self.settings.loss
        most = scope.support.new_zeros(len(batch.edited))
        for witness, drift in enumerate(self.atlas.drifts(batch.source, self.settings.value_range)):
            if loss.kernel is None:
                raise InputError(f"loss was {loss.name!r}, which has no Lipschitz bound. Use 'rmse', 'mae' or 'max'.")
            most = most.maximum(pooled(drift[:, None], scopes.of_witness(scope, witness), loss.kernel).amax((1, 2)))
        return most if self.scales is None else most / self.scales.min()

    def unmasked(self, batch: PairBatch) -> scopes.Unmasked:
        if self._unmasked is not None and batch.roles is self.settings.roles:
            return self._unmasked
        return scopes.unmasked(self.settings, batch.roles, self.size, self.device, self.dtype)

    def scope(self, batch: PairBatch) -> Scope:
        """The pixels that the roles, the mask and the atlas leave to audit."""
        base, settings = self.unmasked(batch), self.settings
        if batch.free is None:
            return base.scope
        launches = self.launches("scope")
        return scopes.masked(
            base, batch.free, margin=settings.free_margin, min_support=settings.min_support, launches=launches
        )

    def usable(self, scope: Scope) -> Tensor:
        """(R,Q) flags on the witnesses that are judged on enough roles and pixels to explain anything."""

        def find() -> Tensor:
            table = scope.support.new_empty(()).expand(1, len(self.atlas.names), 1)
            return usable_witnesses(table, scope.support, scope.pixels, scope.least_pixels, self.settings.exceptions)

        return self._memo.get("usable" if self._unmasked and scope is self._unmasked.scope else None, find)

    def allowed(self, batch: PairBatch) -> Tensor | None:
        """(R,Q) flags on the witnesses of each pair's requested action."""
        action = batch.action
        if isinstance(action, int):
            return self._memo.get(action, lambda: self.atlas.owner_indices(self.device)[None] == action)
        return None if action is None else action[:, None] == self.atlas.owner_indices(self.device)

    def launches(self, key: Any) -> Launches | None:
        """Where ops keep their launches for the calls that `key` stands for."""
        if self._launches is None:
            return None
        return self._launches.get(key) or self._launches.setdefault(key, {})

    def _evidence(
        self, costs: Tensor, scope: Scope, *, source: Tensor | None = None, reasons: Tensor | None = None
    ) -> Evidence:
        """With `source`, the selection checks that the value range is not far too wide for it."""
        support, area = None if scope.pixels is None else scope.support, self.size[0] * self.size[1]
        source = source if self._miniature else None
        return Evidence(costs, support, scope.pixels, scope.least_pixels, area, reasons, source, self._miniature)

    def _decide(
        self, evidence: Evidence, batch: PairBatch, request: Request, launches: Launches | None = None
    ) -> Verdict:
        return decide(
            evidence,
            allowed=self.allowed(batch),
            threshold=request.threshold,
            exceptions=self.settings.exceptions,
            diagnostics=request.diagnostics,
            tally=request.tally,
            launches=launches,
        )

    def _action_scales(self) -> Tensor | None:
        thresholds, atlas = self.settings.action_thresholds, self.atlas
        if thresholds is None:
            return None
        if set(thresholds) != set(atlas.actions):
            raise InputError(
                f"the auditor was calibrated for the actions {list(thresholds)}, but now has {list(atlas.actions)}. "
                "Pass the same witnesses, or calibrate again."
            )
        values = [thresholds[atlas.actions[owner]] for owner in atlas.owners]
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def _refuse_mistakes(self, batch: PairBatch, codes: bytes) -> None:
        """Raise for the reasons that are mistakes in a call, not findings about an edit."""
        if codes.count(0) == len(codes):
            return
        value_range = self.settings.value_range
        if Reason.UNKNOWN_ACTION in codes:
            action_indices(batch.action, self.atlas.actions, len(codes), self.device)
        if (pair := codes.find(Reason.OUT_OF_RANGE)) >= 0:
            raise images.range_error(pair, {batch.source_name: batch.source, "edited": batch.edited}, value_range)
        if (pair := codes.find(Reason.RANGE_TOO_WIDE)) >= 0:
            raise images.wide_range_error(pair, batch.source_name, batch.source, value_range)
        if (pair := codes.find(Reason.NEGATIVE_COST)) >= 0:
            name = self.settings.loss.name
            raise InputError(f"the loss {name!r} gave a negative error in pair {pair}. Make it return 0 or more.")

    def _details(self, batch: PairBatch) -> dict[str, Any]:
        """What an explanation of the batch's one pair says of names, the action, and witnesses that were not tried."""
        allowed, atlas = self.allowed(batch), self.atlas
        slack = 0.0
        if next(atlas.drifts(batch.source, self.settings.value_range), None) is not None:
            # Only a pixel loss gives a bound between the points of a net.
            slack = math.inf if self.settings.loss.kernel is None else float(self.slack(batch))
        return {
            "candidates": list(range(len(atlas.names))) if allowed is None else allowed[0].nonzero()[:, 0].tolist(),
            "slack": slack,
            "action": None if batch.action is None else atlas.actions[int(batch.action)],
            "_role_names": batch.roles.names,
            "_witness_names": atlas.names,
        }

    def _scene(self, batch: PairBatch, witness: int, shown: Tensor, scope: Scope) -> Scene:
        """`shown` is the source (C,H,W); or the witnesses (Q,C,H,W), where they come in its place."""
        title, keep = "Source", scopes.of_witness(scope, witness).keep
        if shown.dim() == 4:
            shown, title = shown[witness], f"Best witness: {self.atlas.names[witness]}"
        keep, free = None if keep is None else keep[0].cpu(), None
        if batch.free is not None:
            free = ~keep_pixels(batch.free, covered=None, margin=self.settings.free_margin)[0].cpu()
        return Scene(self._shown(shown), title, self._shown(batch.edited[0]), batch.roles, keep, free=free)


def _pairs_that_fit(witnesses: int, roles: int, cell_size: int) -> int:
    cells, most = witnesses * roles, min(CHUNK_CELLS, 8 * CHUNK_CELLS // cell_size)
    if cells > most:
        raise InputError(
            f"{witnesses:,} witnesses and {roles:,} roles make {cells:,} costs for each pair, and the limit for this "
            f"atlas is {most:,}. Use fewer witnesses or roles."
        )
    return max(CHUNK_CELLS // (cells * cell_size), 1)
