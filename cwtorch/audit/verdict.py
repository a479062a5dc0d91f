"""From a table of costs to a verdict: equations (5), (7) and (9)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from cwtorch.audit.actions import action_indices
from cwtorch.audit.images import may_sync, working_dtype
from cwtorch.audit.reasons import Reason
from cwtorch.checks import described, number, whole_number
from cwtorch.devices import same_device
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch_kernels.dispatch import Launches, eager, recorded, signature, transformed
from cwtorch_kernels.select.fields import Packed, Selection
from cwtorch_kernels.select.op import Evidence, Tally, add_to_totals, select_witness


@dataclass(frozen=True, eq=False)
class Verdict:
    """The audit of B pairs with M roles and s exceptions. Fields are (B,) unless noted.

    With an `action`, `certificate`, `repair` and `blocked` speak of that action's witnesses and of `requested`.
    An invalid pair has infinite grades and a `repair` of M. `grade` and `requested` are differentiable.

    Attributes:
        grade: the least, over witnesses, of the (s+1)-th largest cost.
        witness: the witness that attains it; ties go to the lowest index.
        requested: the grade over the requested action's witnesses; None without an action.
        requested_witness: the witness that attains that.
        accepted: whether `grade`, or `requested` if there is one, is at most the threshold.
        certificate: (B,M) flags on at most Q(s+1) roles whose grade alone equals the whole grade.
        local: the (s+1)-th largest of each role's least finite cost: what a check region by region sees.
        repair: the fewest roles to give up so that one witness explains the rest.
        blocked: (B,M) flags on the roles above the threshold under the best, or requested, witness.
        audited: the share of the image on which that witness was judged; from `certify`, the share of roles.
        valid: False where there is no real result. Such a pair is never accepted.
        reason: uint8, each pair's `Reason`. `reasons` gives them as text.
        threshold: the threshold that was applied.

    `local`, `repair` and `blocked` are None without diagnostics.
    """

    grade: Tensor
    witness: Tensor
    requested: Tensor | None
    requested_witness: Tensor | None
    accepted: Tensor
    certificate: Tensor
    local: Tensor | None
    repair: Tensor | None
    blocked: Tensor | None
    audited: Tensor
    valid: Tensor
    reason: Tensor
    threshold: float

    @classmethod
    def from_selection(
        cls, selection: Selection, *, threshold: float, asked: bool, diagnostics: bool, **known: Any
    ) -> Self:
        """The verdict with the fields of `selection`, but for those that are `known`. `asked` is for an action."""
        known["threshold"] = threshold
        if not asked:
            known["requested"] = known["requested_witness"] = None
        if not diagnostics:
            known["local"] = known["repair"] = known["blocked"] = None
        if not isinstance(selection, Packed):
            return cls(**{**{name: getattr(selection, name) for name in _SELECTED}, **known})
        verdict = object.__new__(cls)
        known["_selection"] = selection
        vars(verdict).update(known)
        return verdict

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """A kernel's results share one allocation, and become tensors only when they are read."""
            if name not in _SELECTED:
                raise AttributeError(f"a verdict has no {name!r}")
            tensor = vars(self)[name] = self._selection.field(name)
            return tensor

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.grade)

    def __bool__(self) -> bool:
        raise TypeError("a Verdict is neither true nor false. Use verdict.accepted.all().")

    @property
    def patchwork(self) -> Tensor:
        """Pairs that pass region by region although no one witness explains them: local ≤ threshold < grade."""
        if self.local is None:
            raise InputError("patchwork needs the local score. Audit with diagnostics=True.")
        return self.valid & (self.local <= self.threshold) & (self.grade > self.threshold)

    @property
    def reasons(self) -> list[str | None]:
        """Why each pair is invalid, such as "nothing to audit"; None for a valid one."""
        return [Reason(code).text if code else None for code in self.reason.tolist()]

    @property
    def deciding_grade(self) -> Tensor:
        """The grade that was held to the threshold: `requested`, if there was an action."""
        return self.grade if self.requested is None else self.requested

    @property
    def deciding_witness(self) -> Tensor:
        """The witness that attains `deciding_grade`."""
        return self.witness if self.requested_witness is None else self.requested_witness

    def add_to(self, tally: Tally, memo: Memo | None = None) -> None:
        """Count these pairs in a metric's running sums. The metric's `memo` keeps the launches."""
        if self.local is None or self.repair is None or self.blocked is None:
            raise InputError("the verdict has no diagnostics. Audit with diagnostics=True.")
        packed = vars(self).get("_selection")
        launches: Launches | None = None
        if memo is not None and packed is not None and tally.counted is None and eager():
            # The packing fixes the signature of every field.
            launches = memo.get((packed.packing, self.threshold, signature(tally.totals)), dict)
        add_to_totals(
            tally,
            reason=self.reason,
            grade=self.grade,
            requested=self.deciding_grade,
            local=self.local,
            repair=self.repair,
            blocked=self.blocked,
            threshold=self.threshold,
            launches=launches,
        )

    @classmethod
    def cat(cls, verdicts: Sequence["Verdict"]) -> "Verdict":
        """Join the verdicts that one auditor gave on several batches."""
        columns = [[getattr(verdict, field.name) for verdict in verdicts] for field in fields(verdicts[0])]
        return type(verdicts[0])(*map(_joined, columns))


def _joined(column: Sequence[Any]) -> Any:
    """One field of several verdicts: tensors, named tuples of them, or a value that all share.

    Where images of several shapes give a field several shapes, it becomes a list with an entry for each pair.
    """
    first = column[0]
    if isinstance(first, Tensor):
        if first.ndim == 1 or all(
            isinstance(each, Tensor) and each.shape[1:] == first.shape[1:] for each in column[1:]
        ):
            return torch.cat(list(column))
    elif isinstance(first, tuple):
        return type(first)(*map(_joined, zip(*column, strict=True)))
    elif not isinstance(first, list):
        return first
    return [pair for each in column for pair in each]


@dataclass(frozen=True, eq=False)
class ConvexVerdict(Verdict):
    """A `Verdict` whose witnesses have parameters. With an `action`, the added fields speak of `requested`.

    The certificate has at most Σ(dₐ+1) roles if there are no exceptions (Theorem 5). `repair` is a number of roles
    that some parameters achieve.

    Attributes:
        parameters: (B,D) float64, on MPS float32: those of the best witness, padded with 0. NaN for an invalid pair.
        lower, upper: float64 bounds on the grade. `parameters` attain the upper one; the certificate proves the lower.
        repair_lower: no fewer roles will do. Where it equals `repair`, that is exact. None without diagnostics.
    """

    parameters: Tensor
    lower: Tensor
    upper: Tensor
    repair_lower: Tensor | None


_SELECTED = frozenset(Verdict.__annotations__) - {"threshold"}


def checked_exceptions(exceptions: Any, roles: int) -> int:
    if whole_number("exceptions", exceptions, 0) >= roles:
        raise InputError(f"exceptions was {exceptions}, which excuses all {roles} roles. Pass at most {roles - 1}.")
    return int(exceptions)


def decide(
    evidence: Evidence,
    *,
    allowed: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    tally: Tally | None = None,
    launches: Launches | None = None,
) -> Verdict:
    """The verdict on a table, with its gradient. `allowed` (R,Q) flags the witnesses of the requested action."""
    locate = recorded(evidence.costs) or transformed()
    selection = select_witness(
        evidence,
        allowed=allowed,
        threshold=threshold,
        exceptions=exceptions,
        diagnostics=diagnostics,
        locate=locate,
        tally=tally,
        launches=launches,
    )

    def with_gradient(grade: Tensor, cell: Tensor) -> Tensor:
        return torch.where(grade.isfinite(), evidence.costs.flatten(1).gather(1, cell[:, None])[:, 0], grade)

    grades = {"grade": with_gradient(selection.grade, selection.cell)} if locate else {}
    if locate and allowed is not None:
        grades["requested"] = with_gradient(selection.requested, selection.requested_cell)
    asked = allowed is not None
    return Verdict.from_selection(selection, threshold=threshold, asked=asked, diagnostics=diagnostics, **grades)


def reasons_of(evidence: Evidence, *, launches: Launches | None = None) -> Selection:
    """A selection of which only `reason` matters."""
    return select_witness(evidence, allowed=None, threshold=0.0, exceptions=0, diagnostics=False, launches=launches)


def reason_codes(found: Verdict | Selection) -> bytes:
    """Each pair's reason, on the host."""
    packed = getattr(found, "_selection", found)
    return packed.reason_codes() if isinstance(packed, Packed) else found.reason.byte().cpu().numpy().tobytes()


def certify(
    costs: Tensor,
    threshold: float,
    exceptions: int = 0,
    action: Any = None,
    active: Tensor | None = None,
    *,
    diagnostics: bool = True,
    sync: bool = True,
) -> Verdict:
    """Decide whether one witness explains all but `exceptions` roles: ρₛ = min_w c₍ₛ₊₁₎(w) ≤ threshold.

    A witness with a NaN or infinite cost explains nothing. A pair is invalid if it has no other witness, or no more
    active roles than exceptions.

    Args:
        costs: (B,Q,M), not negative.
        action: the requested witness, as one index or (B,) indices; or (B,Q) flags on a requested set.
        active: (B,M) flags on the roles that count.
        sync: whether values may be read on the host. If not, a negative cost makes its pair invalid, not an error.

    >>> verdict = certify(torch.tensor([[[0.0, 0.5, 0.0], [0.5, 0.0, 0.0]]]), threshold=0.1)
    >>> verdict.local, verdict.grade, verdict.certificate
    (tensor([0.]), tensor([0.5000]), tensor([[ True,  True, False]]))
    """
    if not isinstance(costs, Tensor) or costs.dim() != 3 or 0 in costs.shape[1:] or costs.is_complex():
        raise InputError(f"costs was {described(costs)}. Pass real costs of shape (B,Q,M); add [None] to one table.")
    pairs, count, roles = costs.shape
    threshold, exceptions = number("threshold", threshold, 0), checked_exceptions(exceptions, roles)
    costs = costs.to(working_dtype(costs))
    allowed = None
    if isinstance(action, Tensor) and action.dtype == torch.bool:
        allowed = _flags("action", action, costs, count)
    elif action is not None:
        indices = action_indices(action, [str(index) for index in range(count)], pairs, costs.device, sync)
        allowed = indices[:, None] == torch.arange(count, device=costs.device)
    evidence = Evidence(costs)
    if active is not None:
        flags = _flags("active", active, costs, roles)[:, None]
        evidence = Evidence(costs, flags.to(costs.dtype), pixels=flags.sum(2, True, dtype=torch.int32), area=roles)
    verdict = decide(evidence, allowed=allowed, threshold=threshold, exceptions=exceptions, diagnostics=diagnostics)
    if may_sync(sync, costs) and Reason.OUT_OF_RANGE in reason_codes(verdict):
        negative = (costs < 0) & costs.isfinite() & (True if active is None else active[:, None])
        place = tuple(negative.nonzero()[0].tolist())
        raise InputError(f"costs{list(place)} is negative: {costs[place]:g}. Pass distances, which are 0 or more.")
    return verdict


def _flags(name: str, flags: Any, costs: Tensor, size: int) -> Tensor:
    if not isinstance(flags, Tensor) or flags.dtype != torch.bool or flags.shape != (len(costs), size):
        raise InputError(f"{name} was {described(flags)}. Pass a bool tensor of shape {len(costs), size}.")
    same_device(**{name: flags}, costs=costs)
    return flags.contiguous()
