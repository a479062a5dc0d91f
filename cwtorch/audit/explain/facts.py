"""What is known of one verdict, which `text.py` tells and `plot.py` draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cwtorch.audit.explain.helly import HellyBound, of_nerve
from cwtorch.audit.explain.nerve import Decision, Nerve, decision
from cwtorch.audit.explain.scene import Margin, Scene
from cwtorch.audit.reasons import Reason
from cwtorch.audit.verdict import Verdict
from cwtorch.checks import number

if TYPE_CHECKING:
    from cwtorch.audit.explain.findings import Finding
    from cwtorch.audit.explain.pixels import Pixels


@dataclass(frozen=True, eq=False, repr=False)
class Facts:
    """An `Explanation`, which describes the fields, less its words and picture."""

    accepted: bool
    valid: bool
    reason: Reason
    grade: float
    lower: float
    local: float
    audited: float
    threshold: float
    exceptions: int
    witness: int
    certificate: list[int]
    repair: list[int]
    repair_witness: int
    repair_range: tuple[int, int]
    nerve: Nerve
    costs: Tensor
    candidates: list[int]
    action: str | None = None
    parameters: dict[str, float] | None = None
    repair_parameters: dict[str, float] | None = None
    verdict: Verdict | None = None
    margin: Margin | None = None
    _scene: Scene | Callable[[], Scene] | None = None
    _role_names: Sequence[str] | None = None
    _witness_names: Sequence[str] | None = None
    _blockers: dict[int, list[int]] = field(default_factory=dict)
    _fits: tuple[Sequence[str], Tensor] | None = None

    @cached_property
    def scene(self) -> Scene | None:
        """The pair's images; None for a bare table of costs."""
        return self._scene() if callable(self._scene) else self._scene

    @cached_property
    def role_names(self) -> tuple[str, ...]:
        return tuple(self._role_names or (f"role {role}" for role in range(self.costs.shape[1])))

    @cached_property
    def witness_names(self) -> tuple[str, ...]:
        return tuple(self._witness_names or map(str, range(len(self.costs))))

    @cached_property
    def blockers(self) -> dict[int, list[int]]:
        """For each candidate, the roles that it fails. For a convex one, a few that no parameters fit together."""
        over = (self.costs > self.threshold) | ~self.costs.isfinite()
        return self._blockers or {witness: over[witness].nonzero()[:, 0].tolist() for witness in self.candidates}

    @cached_property
    def favourites(self) -> list[str | None]:
        """The name of each role's own best witness, or None where even that fails.

        For a convex atlas, the choice is among a few fits that together cover as many roles as they can.
        """
        names, costs = self._fits or (self.witness_names, self.costs)
        least, best = costs.nan_to_num(torch.inf, torch.inf).min(0)
        first = 0 if self._fits else self.repair_witness
        best = torch.where(costs[first] == least, first, best)  # a flat region ties, and then sides with the rest
        fits = (least <= self.threshold) & least.isfinite()
        return [names[index] if fit else None for index, fit in zip(best.tolist(), fits.tolist(), strict=True)]

    @cached_property
    def pixels(self) -> "Pixels | None":
        """The edit beside its witness's image, if the pair is valid and there is one."""
        if not self.valid or self.grade == np.inf or self.scene is None or self.scene.expected is None:
            return None
        from cwtorch.audit.explain.pixels import Pixels  # SciPy's filters take a while to import

        return Pixels(self.scene, self.scene.expected)

    @cached_property
    def findings(self) -> "list[Finding]":
        """What is wrong and where, worst first. Empty if the pair is accepted or invalid, or `pixels` is None."""
        if self.accepted or self.scene is None or self.pixels is None:
            return []
        from cwtorch.audit.explain.findings import Case, findings_of

        case = Case(
            self.scene, self.costs, self.threshold, self.nerve.threshold, self.role_names, self.verdict, self.margin
        )
        return findings_of(case, self.pixels)

    @cached_property
    def helly(self) -> HellyBound | None:
        """The fractional-Helly bound for `repair_witness`. None if the pair is invalid, or the atlas not convex."""
        return of_nerve(self.nerve, self.repair_witness) if self.valid and self.grade < np.inf else None

    def decide(self, delta: float = 0) -> Decision:
        """The verdict if every cost may be wrong by up to `delta`, as in (14). An invalid pair is undecided."""
        delta = number("delta", delta, 0)
        return decision(self.lower - delta, self.grade + delta, self.nerve.threshold) if self.valid else "undecided"
