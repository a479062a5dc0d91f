"""The auditor: an atlas, roles, a loss and a threshold, applied to batches of pairs."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Callables, Range
from cwtorch.audit import coherent_pairs, presets, saving
from cwtorch.audit.actions import requested_action
from cwtorch.audit.codecs import CodecLike
from cwtorch.audit.evaluate import Evaluator, Free, PairBatch, Request, check_settings, evaluator_for
from cwtorch.audit.evaluate.batch import as_plane, call_signature, should_find
from cwtorch.audit.explain.explanation import Explanation
from cwtorch.audit.explain.margins import suggested_margin
from cwtorch.audit.losses import Loss, LossLike, as_loss
from cwtorch.audit.pairs import GivenPairs, T, are_batches, as_batch, joined, map_batches, one_batch, one_pair
from cwtorch.audit.roles import Roles
from cwtorch.audit.settings import MAX_FREE, MIN_AUDITED, RULES, SettingRule, Settings
from cwtorch.audit.verdict import Verdict
from cwtorch.checks import number
from cwtorch.errors import InputError
from cwtorch.io import storage
from cwtorch.io.outputs import PathLike
from cwtorch.memo import Memo

_RULES = RULES | {
    "threshold": SettingRule(lambda name, value: None if value is None else number(name, value, 0), calibrated=True)
}


class Auditor(torch.nn.Module):
    """Accepts an edit if one witness of `atlas` explains all `roles` but `exceptions`, to within `threshold`.

    It has no parameters or buffers: it follows its inputs' device, and a parent's `.half()` changes nothing.

    Args:
        loss, value_range, min_support: as in `regional_costs`.
        threshold: the largest grade that is accepted. Set it here, or with `calibrate`.
        free_margin: pixels by which a `free` mask is grown on every side.
        min_audited: a witness explains nothing unless it is judged on this share of the roles' pixels, and on 32 of
            them. With 0, one pixel will do.
        max_free: with `free="find"`, the largest share of the picture that the intended edit may take.

    Attributes:
        action_thresholds: after calibration by action, each action's own threshold. Costs are then in units of
            these, and `threshold` is 1. Setting `threshold` drops them.
        calibrated_on: for a preset, what it was calibrated on and what it guarantees. Calibrating again drops it, as
            does setting the threshold, the atlas, the roles, the loss, `exceptions` or `min_support`.

    >>> import cwtorch as cw
    >>> auditor = Auditor(cw.atlas.shifts(1), cw.grid(2, 2), threshold=0.01)
    >>> source = torch.rand(1, 3, 16, 16)
    >>> verdict = auditor(source, source.roll(1, dims=3))
    >>> bool(verdict.accepted), auditor.atlas.names[verdict.witness]
    (True, 'right 1')
    """

    action_thresholds: dict[str, float] | None
    calibrated_on: str | None = None
    _evaluators: Memo

    def __init__(
        self,
        atlas: Atlas,
        roles: Roles,
        loss: LossLike = "rmse",
        exceptions: int = 0,
        threshold: float | None = None,
        value_range: Range = (0, 1),
        min_support: float = 0.25,
        free_margin: int = 0,
        *,
        min_audited: float = MIN_AUDITED,
        max_free: float = MAX_FREE,
    ) -> None:
        super().__init__()
        self.atlas, self.roles, self.exceptions, self.threshold = atlas, roles, exceptions, threshold
        self.loss: Loss = as_loss(loss)
        self.value_range, self.min_support, self.free_margin = value_range, min_support, free_margin
        self.min_audited, self.max_free = min_audited, max_free
        check_settings(self.settings, self.roles)

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting is checked whenever it is set, and drops the evaluators that were built on the old one."""
        if name not in _RULES:
            super().__setattr__(name, value)
            return
        vars(self).update({name: _RULES[name].check(name, value), "_evaluators": Memo()})
        if name == "threshold":
            vars(self)["action_thresholds"] = None
        if _RULES[name].calibrated:
            vars(self).pop("calibrated_on", None)

    @classmethod
    def preset(
        cls, name: str, *, value_range: Range = (0, 1), free_margin: int = 0, max_free: float = MAX_FREE
    ) -> Self:
        """An auditor that is calibrated already. Its `calibrated_on` says on what.

        "latent" suits editors that pass the picture through an autoencoder: `Auditor(cw.atlas.aligned(), cw.grid(8, 8),
        loss="adaptive")` at coverage 0.95. It takes images of 244×244 pixels and up.

        >>> Auditor.preset("latent").threshold
        1.0
        """
        arguments, statement = presets.read(name)
        auditor = cls(**arguments, value_range=value_range, free_margin=free_margin, max_free=max_free)
        auditor.calibrated_on = statement
        return auditor

    @property
    def settings(self) -> Settings:
        return Settings(*[getattr(self, name) for name in Settings._fields])

    @property
    def runs_user_code(self) -> bool:
        """Whether an audit may run code that the fingerprint cannot see, and that may draw random numbers."""
        return self.atlas.runs_user_code or self.loss.runs_user_code

    def extra_repr(self) -> str:
        return f"{self.atlas}, {self.roles}, loss={self.loss}, exceptions={self.exceptions}, threshold={self.threshold}"

    def forward(
        self,
        source: Tensor,
        edited: Tensor,
        diagnostics: bool = True,
        *,
        action: Any = None,
        free: Free = None,
        roles: Roles | None = None,
        sync: bool = True,
    ) -> Verdict:
        """Audit (B,C,H,W) pairs. For a stored atlas, `source` holds the witnesses (B,Q,C,H,W).

        Args:
            diagnostics: whether to compute `local`, `repair` and `blocked`, which need more of the atlas read.
            action: the requested action, as a name or an index into `atlas.actions`; one for all, or one per pair.
            free: (B,H,W) or (B,1,H,W); marked pixels may change, and the verdict says nothing about them. Flags and
                integers mark with any value but 0, and floats with any above 0.02. With "find", the largest changed
                area is taken for the mask, and returned as `verdict.free`.
            roles: roles for this batch, in place of the auditor's.
            sync: whether values may be read on the host. If not, a pair that does not suit the value range or has an
                unknown action index is invalid, not an error. It is off under `torch.compile` and CUDA graph capture.
        """
        if not are_batches(source, edited, free):
            verdicts = self.map_batches(
                lambda each, _: self.forward(each.source, each.edited, diagnostics, **each.options, sync=sync),
                GivenPairs(source, edited, action, free, roles),
            )
            return verdicts[0] if len(verdicts) == 1 else Verdict.cat(verdicts)
        request = Request(self.required_threshold(), bool(diagnostics))
        evaluator, batch = self.prepare(source, edited, action=action, free=free, roles=roles)
        return evaluator.audit(batch, request, sync=sync)

    def map_batches(self, function: Callable[[GivenPairs, slice], T], pairs: GivenPairs) -> list[T]:
        """`function(batch, rows)` for the batches of tensors that hold `pairs`, in order."""
        return map_batches(function, pairs, dims=self.atlas.source_dims)

    def prepare(
        self,
        source: Tensor,
        edited: Tensor,
        *,
        action: Any = None,
        free: Free = None,
        roles: Roles | None = None,
    ) -> tuple[Evaluator, PairBatch]:
        """The evaluator for a call, and the call's checked arguments. A signature is checked only when it is new."""
        find = should_find(free)
        mask: Any = None if find else free
        key, used = call_signature(source, edited, mask, roles), self.roles if roles is None else roles
        if key is not None and find:
            key = key, free
        if key is not None and self.action_thresholds is not None:  # the dict can be changed in place
            key = key, *self.action_thresholds.items()
        evaluator = self._evaluators.get(
            key, lambda: evaluator_for(self.settings, source, edited, free=mask, roles=used, find=find)
        )
        action = None if action is None else requested_action(action, evaluator.atlas, edited)
        return evaluator, PairBatch(source, edited, used, as_plane(mask), action)

    @torch.no_grad()
    def explain(
        self,
        source: Tensor,
        edited: Tensor,
        *,
        action: Any = None,
        free: Free = None,
        roles: Roles | None = None,
    ) -> Explanation:
        """Why one pair of (C,H,W) images is accepted or rejected. The keywords are those of a call, for that pair."""
        threshold = self.required_threshold()
        pair = one_pair(GivenPairs(source, edited, action, free, roles), dims=self.atlas.source_dims)
        evaluator, batch = self.prepare(pair.source, pair.edited, **pair.options)
        why = evaluator.explain(batch, threshold)
        found = getattr(why.verdict, "free", None)
        if batch.free is None and found is None:
            return why
        options = pair.options if found is None else {**pair.options, "free": found}

        def audit_with(margin: int) -> Verdict:
            wider = copy.copy(self)
            wider.free_margin = margin
            return wider.forward(pair.source, pair.edited, **options)

        return replace(why, margin=suggested_margin(why, self.free_margin, audit_with))

    @torch.no_grad()
    def slack(self, source: Tensor, *, free: Free = None, roles: Roles | None = None) -> Tensor:
        """(B,): how far the grade over a net's whole interval can lie below the net's own. 0 for other atlases."""
        source = as_batch("source", source, self.atlas.source_dims)
        pairs = one_batch(
            GivenPairs(source, source[:, 0] if source.dim() == 5 else source, None, free, roles), dims=source.dim()
        )
        evaluator, batch = self.prepare(pairs.source, pairs.edited, **pairs.options)
        return evaluator.slack(batch)

    def costs(self, source: Tensor, edited: Tensor, *, free: Free = None, roles: Roles | None = None) -> Tensor:
        """The whole table of costs (B,Q,M), differentiable and in the threshold's units.

        For a convex atlas they are taken at each witness's best parameters, which the gradient holds fixed.
        """

        def table(pairs: GivenPairs, _: slice) -> Tensor:
            evaluator, batch = self.prepare(pairs.source, pairs.edited, **pairs.options)
            return evaluator.costs(batch, sync=True)

        return joined(self.map_batches(table, GivenPairs(source, edited, None, free, roles)))

    def required_threshold(self) -> float:
        """The threshold. Raises if there is none yet."""
        if self.threshold is None:
            raise InputError(
                "this auditor has no threshold. Call calibrate(source, coherent) or calibrate(source, codec=NAME), "
                'pass threshold=, or take Auditor.preset("latent").'
            )
        return self.threshold

    @torch.no_grad()
    def calibrate(
        self,
        source: Tensor | Iterable[Mapping[str, Any]],
        coherent: Tensor | None = None,
        coverage: float = 0.975,
        unit: Any = None,
        *,
        action: Any = None,
        free: Free = None,
        roles: Roles | None = None,
        codec: CodecLike | None = None,
    ) -> "Auditor":
        """Set the threshold so that a new coherent pair is accepted with probability at least `coverage`.

        The pairs must be known to be coherent. An editor's own output would pass by construction. The adaptive
        loss first fits its scales on some of them, and the others set the threshold.

        Args:
            source: sources, or an iterable of mappings with `source`, `coherent` (or `edited`), and optionally
                `unit`, `action`, `free` and `roles`.
            unit: an identifier per pair, such as its patient or object. The guarantee is then per unit.
            action: if given, `requested` is calibrated, and each action gets its own entry in `action_thresholds`.
            codec: in place of `coherent`, what makes it from the sources: an autoencoder of diffusers or its name or
                folder, "jpeg:QUALITY", or a function of float images (B,C,H,W) in `value_range`.

        Raises:
            InputError: a pair is invalid, or there are too few. The auditor is then unchanged.
        """
        given = {"coherent": coherent, "unit": unit, "action": action, "free": free, "roles": roles}
        raw = copy.copy(self)
        raw.threshold, raw.loss = None, self.loss.with_calibration([])
        self.loss, self.threshold, self.action_thresholds = coherent_pairs.calibrated(
            self.settings, raw.prepare, source, given, coverage=coverage, codec=codec
        )
        return self

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON and tensors that say everything about the auditor, callables aside."""
        return saving.state_of(self.settings, self.threshold, self.calibrated_on)

    def fingerprint(self) -> str:
        """A hash that changes with any setting, threshold, role or witness. It cannot see into callables."""
        return storage.fingerprint(*self.state())

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, whole or not at all."""
        storage.save(path, saving.FORMAT, *self.state())

    @classmethod
    def load(
        cls,
        path: PathLike,
        transforms: Callables | None = None,
        backbone: torch.nn.Module | None = None,
        *,
        loss: LossLike | None = None,
    ) -> "Auditor":
        """Read a saved auditor.

        An atlas made of functions needs them again as `transforms`, under the same names. A `FeatureDistance` needs
        its `backbone`, with the same weights, and a loss of your own is passed again as `loss`.
        """
        arguments, attributes = saving.read(path, transforms=transforms, backbone=backbone, loss=loss)
        auditor = cls(**arguments)
        auditor.action_thresholds, auditor.calibrated_on = attributes
        return auditor

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A parent module's checkpoint keeps a calibration."""
        destination.update(saving.checkpoint_entries(prefix, self.threshold, self.action_thresholds, self.loss))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        """A checkpoint with no calibration, or with the same, leaves this one as it is."""
        if (found := saving.checkpoint_calibration(state_dict, prefix, self.atlas)) is not None:
            loss = saving.checkpoint_loss(state_dict, prefix, self.loss)
            if (loss.calibration(), *found) != (self.loss.calibration(), self.threshold, self.action_thresholds):
                self.loss, (self.threshold, self.action_thresholds) = loss, found
