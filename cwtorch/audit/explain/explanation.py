"""Why one pair was accepted or rejected."""

import base64
import html
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cwtorch.audit.explain.facts import Facts
from cwtorch.audit.explain.nerve import TableNerve
from cwtorch.audit.explain.text import narrate
from cwtorch.audit.explain.transversals import minimal_transversal
from cwtorch.audit.reasons import Reason
from cwtorch.audit.verdict import Verdict, certify
from cwtorch.checks import described, names_of
from cwtorch.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Facts):
    """The reasons behind one verdict. Roles and witnesses are indices into `role_names` and `witness_names`.

    With a requested action, everything but `local` and `favourites` speaks of that action's witnesses alone.
    `print` gives a few sentences, `figure()` a picture, and a notebook shows both.

    Attributes:
        certificate: roles that no witness explains together, none of which can be dropped. Empty if accepted.
        repair: the fewest roles to give up so that one witness, `repair_witness`, explains all the others.
        repair_range: bounds on that number. They differ only where a convex search met its limit.
        grade, witness, accepted, valid, reason, local, audited: as in a `Verdict`.
        lower: a proved lower bound on the grade over the whole family; below `grade` for a net or a convex atlas.
        costs: (Q,M), on the CPU; for a convex atlas, at each witness's best parameters.
        candidates: the witnesses of the requested `action`; without one, all.
        parameters, repair_parameters: for a convex atlas, those of `witness` and of `repair_witness`, by name.
        verdict: for an audit that fits something to the pair, its `FittedVerdict`.
        margin: if most blocked roles hug the mask, a `free_margin` that was found to clear them.
    """

    @cached_property
    def text(self) -> str:
        return narrate(self)

    def figure(self) -> "Figure":
        """Source, edit, and where they disagree; or, without images, the table of costs."""
        from cwtorch.audit.explain.plot import draw

        return draw(self)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        png = io.BytesIO()
        self.figure().savefig(png, format="png")
        encoded = base64.b64encode(png.getvalue()).decode()
        image = f'<img alt="The audit of this pair" src="data:image/png;base64,{encoded}">'
        # The classes keep MathJax from typesetting a name that holds dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self.text)}</p>{image}</div>'


def summary(verdict: Verdict, exceptions: int, candidates: list[int]) -> dict[str, Any]:
    """The fields of an `Explanation` that come straight from the verdict on its one pair."""
    assert verdict.local is not None
    grade, witness = verdict.deciding_grade, int(verdict.deciding_witness)
    return {
        "accepted": bool(verdict.accepted),
        "valid": bool(verdict.valid),
        "reason": Reason(int(verdict.reason)),
        "grade": float(grade),
        "local": float(verdict.local),
        "audited": float(verdict.audited),
        "threshold": verdict.threshold,
        "exceptions": exceptions,
        "witness": witness if witness in candidates else candidates[0],
        "candidates": candidates,
    }


def explain_table(
    costs: Tensor, verdict: Verdict, exceptions: int, candidates: list[int], slack: float = 0, **details: Any
) -> Explanation:
    """Explain `verdict`, which was decided from `costs` (Q,M) on the CPU, with 0 for roles that do not count."""
    known = summary(verdict, exceptions, candidates)
    table = costs.numpy() if len(candidates) == len(costs) else costs.numpy()[candidates]
    nerve = TableNerve(table, verdict.threshold, exceptions)
    loads = nerve.weights.sum(1, dtype=np.int64)
    certificate = []
    if loads.min() > exceptions:
        # Among roles that rule out equally many witnesses, take the one that the best witness misses most.
        worst = np.fmin(abs(costs.numpy()[known["witness"]]), 1e9, dtype=float)  # which takes the place of NaN too
        certificate = minimal_transversal(nerve.weights, exceptions + 1, 0.5 * worst / (worst.max() + 1e-30))
    loads = np.where(np.isfinite(table).all(1), loads, costs.shape[1] + 1)
    tied = [candidates[index] for index in (loads == loads.min()).nonzero()[0].tolist()]
    kept = known["witness"] if known["witness"] in tied else tied[0]
    given_up = nerve.weights[candidates.index(kept)] if known["grade"] < np.inf else np.ones(costs.shape[1])
    repair = given_up.nonzero()[0].tolist()
    return Explanation(
        **known,
        **details,
        lower=max(known["grade"] - slack, 0),
        certificate=certificate,
        repair=repair,
        repair_witness=kept,
        repair_range=(len(repair), len(repair)),
        nerve=nerve,
        costs=costs,
    )


def explain(
    costs: Tensor,
    threshold: float,
    exceptions: int = 0,
    *,
    action: int | None = None,
    active: Tensor | None = None,
    role_names: Sequence[str] | None = None,
    witness_names: Sequence[str] | None = None,
) -> Explanation:
    """Explain the verdict on one table of costs (Q,M).

    Args:
        action: the index of the requested witness, if only that one may explain the edit.
        active: (M,) flags on the roles that count.

    >>> why = explain(torch.tensor([[0.0, 0.5, 0.5], [0.5, 0.0, 0.0]]), 0.1, witness_names=["dim", "bright"])
    >>> why.certificate, why.blockers, why.repair, why.witness_names[why.repair_witness]
    ([0, 1], {0: [1, 2], 1: [0]}, [0], 'bright')
    >>> list(why.nerve.minimal_explanations()), why.decide(delta=0.45)
    ([[0, 1], [0, 2]], 'undecided')
    """
    if not isinstance(costs, Tensor) or costs.dim() != 2 or 0 in costs.shape:
        raise InputError(f"costs was {described(costs)}. Pass one table of shape (Q,M), such as costs[i].")
    if active is not None and (not isinstance(active, Tensor) or active.shape != costs.shape[1:]):
        raise InputError(f"active was {described(active)}. Pass {costs.shape[1]} flags, one for each role.")
    costs, active = costs.detach().cpu(), None if active is None else active.cpu()[None]
    verdict = certify(costs[None], threshold, exceptions, action, active)
    costs = costs.to(verdict.grade.dtype, copy=True)
    witness_names = None if witness_names is None else names_of("witness_names", witness_names, len(costs))
    return explain_table(
        costs if active is None else torch.where(active, costs, 0),
        verdict,
        exceptions,
        list(range(len(costs))) if action is None else [int(action)],
        action=None if action is None else str(action) if witness_names is None else witness_names[int(action)],
        _role_names=None if role_names is None else names_of("role_names", role_names, costs.shape[1]),
        _witness_names=witness_names,
    )
