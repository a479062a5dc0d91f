"""The auditor: an atlas, roles, a loss and a threshold, applied to batches of pairs."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from cwtorch import storage
from cwtorch.atlas.base import Atlas, Callables, Range
from cwtorch.audit import calibration, engine, images
from cwtorch.audit.actions import action_indices
from cwtorch.audit.batch import Batch
from cwtorch.audit.costs import Loss, checked_loss
from cwtorch.audit.explain.explanation import Explanation
from cwtorch.audit.inquiry import explain_pair
from cwtorch.audit.perceptual import FeatureDistance
from cwtorch.audit.roles import Roles
from cwtorch.audit.scope import check_roles, checked_free
from cwtorch.audit.verdict import Evidence, Verdict, checked_exceptions
from cwtorch.checks import described, number, whole_number
from cwtorch.errors import InputError
from cwtorch.memo import Memo

__all__ = ["Auditor", "Batch"]

FORMAT = 1


class Auditor(torch.nn.Module):
    """Accepts an edit if one witness of `atlas` explains all `roles` but `exceptions`, to within `threshold`.

    It has no parameters or buffers: it follows its inputs' device, and a parent's `.half()` changes nothing.

    Args:
        loss, value_range, min_support: as in `regional_costs`.
        threshold: the largest grade that is accepted. Set it here, or with `calibrate`.
        free_margin: pixels by which a `free` mask is grown on every side.

    Attributes:
        action_thresholds: after calibration by action, each action's own threshold. Costs are then in units of
            these, and `threshold` is 1.

    >>> import cwtorch as cw
    >>> auditor = Auditor(cw.atlas.shifts(1), cw.grid(2, 2), threshold=0.01)
    >>> source = torch.rand(1, 3, 16, 16)
    >>> verdict = auditor(source, source.roll(1, dims=3))
    >>> bool(verdict.accepted), auditor.atlas.names[verdict.witness]
    (True, 'right 1')
    """

    def __init__(
        self,
        atlas: Atlas,
        roles: Roles,
        loss: Loss = "rmse",
        exceptions: int = 0,
        threshold: float | None = None,
        value_range: Range = (0, 1),
        min_support: float = 0.25,
        free_margin: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(atlas, Atlas):
            raise InputError(f"atlas was {described(atlas)}. Pass one from cw.atlas, such as cw.atlas.identity().")
        check_roles(roles)
        self.atlas, self.roles, self.loss = atlas, roles, checked_loss(loss)
        if atlas.convex and loss != "rmse":
            why = "has no Gram form" if loss in ("mae", "max") else "is not convex in the parameters"
            raise InputError(
                f"loss was {loss!r}, which {why}, so a convex atlas cannot prove its grade. Pass 'rmse', cover the "
                "parameter with cw.atlas.net, or write the losses for cw.convex_minimax."
            )
        self.exceptions = checked_exceptions(exceptions, len(roles))
        self.threshold = None if threshold is None else number("threshold", threshold, 0)
        self.action_thresholds: dict[str, float] | None = None
        self.value_range = images.checked_range(value_range)
        self.min_support = number("min_support", min_support, 0, 1)
        self.free_margin = whole_number("free_margin", free_margin, 0)
        self._memo = Memo()

    def extra_repr(self) -> str:
        return (
            f"{self.atlas}, {self.roles}, loss={self.loss!r}, exceptions={self.exceptions}, threshold={self.threshold}"
        )

    def forward(
        self,
        source: Tensor,
        edited: Tensor,
        diagnostics: bool = True,
        *,
        action: Any = None,
        free: Tensor | None = None,
        roles: Roles | None = None,
        sync: bool = True,
    ) -> Verdict:
        """Audit (B,C,H,W) pairs. For a stored atlas, `source` holds the witnesses (B,Q,C,H,W).

        Args:
            diagnostics: whether to compute `local`, `repair` and `blocked`, which need more of the atlas read.
            action: the requested action, as a name or an index into `atlas.actions`; one for all, or one per pair.
            free: (B,H,W) or (B,1,H,W); pixels other than 0 may change, and the verdict says nothing about them.
            roles: roles for this batch, in place of the auditor's.
            sync: whether values may be read on the host. If not, a pair that is far out of range or has an unknown
                action index is invalid, not an error. It is off under `torch.compile` and CUDA graph capture.
        """
        threshold = self.required_threshold()
        batch = self.batch(source, edited, action=action, free=free, roles=roles, sync=sync)
        return engine.judge(self, batch, threshold, self.units(batch), diagnostics, sync)

    @torch.no_grad()
    def explain(
        self,
        source: Tensor,
        edited: Tensor,
        *,
        action: Any = None,
        free: Tensor | None = None,
        roles: Roles | None = None,
    ) -> Explanation:
        """Why one pair of (C,H,W) images is accepted or rejected. The keywords are those of a call, for that pair."""
        return explain_pair(self, self.required_threshold(), source, edited, action, free, roles)

    @torch.no_grad()
    def slack(self, source: Tensor, *, free: Tensor | None = None, roles: Roles | None = None) -> Tensor:
        """(B,): how far the grade over a net's whole interval can lie below the net's own. 0 for other atlases."""
        like = source[:, 0] if isinstance(source, Tensor) and source.dim() == 5 else source
        batch = self.batch(source, like, free=free, roles=roles)
        return engine.slack(batch, self.units(batch), engine.comparison_of(self, batch))

    def required_threshold(self) -> float:
        """The threshold. Raises if there is none yet."""
        if self.threshold is None:
            raise InputError("this auditor has no threshold. Call calibrate(source, coherent), or pass threshold=.")
        return number("threshold", self.threshold, 0)

    def batch(
        self,
        source: Tensor,
        edited: Tensor,
        *,
        action: Any = None,
        free: Tensor | None = None,
        roles: Roles | None = None,
        sync: bool = True,
    ) -> Batch:
        """Check the arguments of a call."""
        dims, roles = self.atlas.source_dims, self.roles if roles is None else roles
        images.check_pairs("source" if dims == 4 else "witnesses", source, dims, edited, self.value_range)
        check_roles(roles, edited)
        checked_exceptions(self.exceptions, len(roles))
        atlas = self.atlas.suited_to(source)
        if action is not None:
            action = action_indices(action, atlas.actions, edited.shape[0], edited.device, sync)
        return Batch(atlas, source, edited, roles, checked_free(free, edited), action)

    def evidence(self, batch: Batch) -> Evidence:
        """Every cost of a batch, differentiable and in the threshold's units, and what else a verdict needs."""
        return engine.evidence(self, batch, self.units(batch))

    def costs(
        self, source: Tensor, edited: Tensor, *, free: Tensor | None = None, roles: Roles | None = None
    ) -> Tensor:
        """The whole table of costs (B,Q,M), differentiable and in the threshold's units.

        For a convex atlas they are taken at each witness's best parameters, which the gradient holds fixed.
        """
        batch = self.batch(source, edited, free=free, roles=roles)
        costs, _, _, stray, _ = self.evidence(batch)
        assert stray is not None
        if not images.may_sync(True, stray):
            return torch.where(stray[:, None, None], torch.nan, costs)
        engine.refuse_strays(self, batch, stray)
        return costs

    def units(self, batch: Batch) -> Tensor | None:
        """The divisor (Q,1) of each witness's costs: its action's threshold."""
        if self.action_thresholds is None:
            return None
        atlas, by_action = batch.atlas, self.action_thresholds
        if tuple(by_action) != atlas.actions:
            raise InputError(
                f"the auditor was calibrated for the actions {list(by_action)}, but now has {list(atlas.actions)}. "
                "Pass the same witnesses, or calibrate again."
            )
        dtype, device = images.working_dtype(batch.source, batch.edited), batch.edited.device
        values = tuple(by_action.values())
        return self._memo.get(
            (values, atlas.owners, dtype, device),
            lambda: torch.tensor([[values[owner]] for owner in atlas.owners], dtype=dtype, device=device),
        )

    @torch.no_grad()
    def calibrate(
        self,
        source: Tensor | Iterable[Mapping[str, Any]],
        coherent: Tensor | None = None,
        coverage: float = 0.975,
        unit: Any = None,
        *,
        action: Any = None,
        free: Tensor | None = None,
        roles: Roles | None = None,
    ) -> "Auditor":
        """Set the threshold so that a new coherent pair is accepted with probability at least `coverage`.

        The pairs must be known to be coherent. An editor's own output would pass by construction.

        Args:
            source: sources, or an iterable of mappings with `source`, `coherent` (or `edited`), and optionally
                `unit`, `action`, `free` and `roles`.
            unit: an identifier per pair, such as its patient or object. The guarantee is then per unit.
            action: if given, `requested` is calibrated, and each action gets its own entry in `action_thresholds`.

        Raises:
            InputError: a pair is invalid, or there are too few. The auditor is then unchanged.
        """
        share = calibration.checked_coverage(coverage)
        given = {"coherent": coherent, "unit": unit, "action": action, "free": free, "roles": roles}
        grades: list[float] = []
        units: list[Hashable] = []
        owners: list[int] = []
        for each in calibration.batches(source, given):
            batch = self.batch(
                each["source"],
                each["coherent"],
                action=each["action"],
                free=each["free"],
                roles=each["roles"],
            )
            verdict = engine.judge(self, batch, 0.0, None, False, True)
            grades += calibration.finite_grades(verdict, len(grades))
            units += [] if each["unit"] is None else calibration.checked_units(each["unit"], len(verdict))
            owners += [] if batch.action is None else batch.action.tolist()
        actions = batch.atlas.actions if owners else ()
        self.threshold, self.action_thresholds = calibration.thresholds(grades, units, owners, actions, share)
        return self

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON and tensors that say everything about the auditor, callables aside."""
        config: dict[str, Any] = {name: getattr(self, name) for name in _SETTINGS}
        config["action_thresholds"] = self.action_thresholds and list(self.action_thresholds.items())
        if isinstance(self.loss, FeatureDistance):
            config["loss"] = self.loss.state()
        tensors: dict[str, Tensor] = {}
        for name, part in (("atlas", self.atlas), ("roles", self.roles)):
            config[name], own = part.state()
            tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
        return config, tensors

    def fingerprint(self) -> str:
        """A hash that changes with any setting, threshold, role or witness. It cannot see into callables."""
        return storage.fingerprint(*self.state())

    def save(self, path: storage.PathLike) -> None:
        """Write a safetensors file, whole or not at all."""
        storage.save(path, "auditor", FORMAT, *self.state())

    @classmethod
    def load(
        cls, path: storage.PathLike, transforms: Callables | None = None, backbone: torch.nn.Module | None = None
    ) -> "Auditor":
        """Read a saved auditor.

        An atlas made of functions needs them again as `transforms`, under the same names. A `FeatureDistance` needs
        its `backbone`, with the same weights.
        """
        config, tensors = storage.load(path, "auditor", FORMAT)
        if isinstance(config["loss"], dict):
            config["loss"] = FeatureDistance.restore(config["loss"], backbone)

        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

        atlas = Atlas.restore(config["atlas"], under("atlas."), transforms)
        auditor = cls(
            atlas,
            Roles.restore(config["roles"], under("roles.")),
            **{name: config[name] for name in _SETTINGS},
        )
        auditor.action_thresholds = config["action_thresholds"] and dict(config["action_thresholds"])
        return auditor

    def get_extra_state(self) -> Tensor:
        """The thresholds, so that a parent module's checkpoint keeps a calibration."""
        values = [] if self.threshold is None else [self.threshold, *(self.action_thresholds or {}).values()]
        return torch.tensor(values, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.threshold, *by_action = state.tolist() or [None]
        actions = self.atlas.actions or [str(index) for index in range(len(by_action))]
        self.action_thresholds = dict(zip(actions, by_action, strict=True)) if by_action else None


_SETTINGS = ("loss", "exceptions", "threshold", "value_range", "min_support", "free_margin")
