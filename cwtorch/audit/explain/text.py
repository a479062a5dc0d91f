"""An explanation in a few sentences."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cwtorch.audit.reasons import Reason

if TYPE_CHECKING:
    from cwtorch.audit.explain.explanation import Explanation

LISTED = 4
"""Names given in one list before the rest are only counted."""


def _listed(names: Sequence[str], total: int) -> str:
    parts = [*names[:LISTED], *([f"{total - LISTED} more"] if total > LISTED else [])]
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def _roles(why: "Explanation", roles: Sequence[int]) -> str:
    return _listed([f'"{why.role_names[role]}"' for role in roles[:LISTED]], len(roles))


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def described_witness(name: str, parameters: dict[str, float] | None) -> str:
    values = [f"{key} = {round(value, 3) + 0.0:g}" for key, value in (parameters or {}).items()]
    return f"{name} ({', '.join(values[:8] + ['...'] * (len(values) > 8))})" if values else name


def _witness(why: "Explanation", witness: int, parameters: dict[str, float] | None) -> str:
    return described_witness(f'"{why.witness_names[witness]}"', parameters)


def _scores(why: "Explanation") -> str:
    """Grade and threshold, with as many digits as it takes to tell them apart."""
    digits = next((n for n in range(3, 17) if f"{why.grade:.{n}g}" != f"{why.threshold:.{n}g}"), 3)
    side = "within" if why.accepted else "above"
    return f"the grade {why.grade:.{digits}g} is {side} the threshold {why.threshold:.{digits}g}"


def _no_result(why: "Explanation") -> str:
    if why.reason is Reason.NOTHING_TO_AUDIT:
        roles = f"more roles with audited pixels than {_count(why.exceptions, 'exception')}"
        return f"there is nothing to audit. An audit needs {roles}, and enough of those pixels."
    if why.reason is Reason.VALID:
        return f'no witness of "{why.action}" has finite costs on enough pixels.'
    if why.reason is Reason.NOT_FINITE and why.certificate:
        return f"every witness has a cost that is NaN or infinite, in {_roles(why, why.certificate)}."
    return why.reason.advice[0].lower() + why.reason.advice[1:]


def _conflict(why: "Explanation") -> list[str]:
    family = "No witness" if why.action is None else f'No witness of "{why.action}"'
    if len(why.certificate) == 1:
        return [f"{family} explains {_roles(why, why.certificate)}."]
    excused = f", even with {_count(why.exceptions, 'exception')}" if why.exceptions else ""
    sentences = [f"{family} explains {_roles(why, why.certificate)} together{excused}."]
    if why.local <= why.nerve.threshold and why.action is None:
        roles = "Every role" if not why.exceptions else f"Every role but at most {why.exceptions}"
        sentences.append(f"{roles} fits some witness on its own, so this is a patchwork.")
    fits = [
        f'"{why.role_names[role]}" fits ' + ("none" if why.favourites[role] is None else f'"{why.favourites[role]}"')
        for role in why.certificate[:LISTED]
    ]
    if any(why.favourites[role] is not None for role in why.certificate[:LISTED]):
        sentences.append(f"Alone, {_listed(fits, len(fits))}.")
    return sentences


def _repair(why: "Explanation") -> str:
    (least, most), roles = why.repair_range, len(why.role_names)
    if most == roles:
        return "No witness explains any role." if least == most else "No witness was found that explains any role."
    kept = _witness(why, why.repair_witness, why.repair_parameters)
    proved = "" if least == most else f"; at least {least} must go"
    return f"Giving up {most} of {roles} roles ({_roles(why, why.repair)}) lets {kept} explain the rest{proved}."


def narrate(why: "Explanation") -> str:
    if not why.valid or why.grade == math.inf:
        return f"No result: {_no_result(why)}"
    if why.accepted:
        over = (why.costs[why.witness] > why.threshold).nonzero()[:, 0].tolist()
        but = f" but {_roles(why, over)}" if over else ""
        sentences = [
            f"Accepted: {_scores(why)}.",
            f"{_witness(why, why.witness, why.parameters)} explains every role{but}.",
        ]
    else:
        sentences = [f"Rejected: {_scores(why)}.", *_conflict(why), _repair(why)]
        if why.decide() == "undecided":
            sentences.append(
                f"A witness that was not tried could still pass: the grade may be as low as {why.lower:.3g}."
            )
    if why.audited < 1:
        sentences.append(f"The audit covered {math.floor(1000 * why.audited + 1e-4) / 10:g}% of the pair.")
    return " ".join(sentences)
