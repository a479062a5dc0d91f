"""An explanation in a few sentences."""

import math
import re
from collections.abc import Sequence

from cwtorch.audit.explain import excused
from cwtorch.audit.explain.facts import Facts
from cwtorch.audit.explain.phrases import LISTED, counted, listed
from cwtorch.audit.explain.scene import Scene
from cwtorch.audit.reasons import Reason
from cwtorch.wording import first_few

TOLD = 3
"""Findings that get a sentence each."""
_HELLY_ROLES = 2000  # in all sets together
_HUGGING = "The blocked roles hug the mask: if that is only blending, free_margin="
_REMEDIES = {
    Reason.BEYOND_LIMITS: "If that is no fault, raise its max_drift or max_tone.",
    Reason.AREA_TOO_LARGE: "If it is intended, raise max_free or pass its mask.",
    Reason.CHANGED_EVERYWHERE: "Such an edit, a change of style for one, keeps no region to audit.",
}


def _roles(why: Facts, roles: Sequence[int]) -> str:
    return listed([f'"{why.role_names[role]}"' for role in roles[:LISTED]], len(roles))


def described_witness(name: str, parameters: dict[str, float] | None) -> str:
    values = [f"{key} = {round(value, 3) + 0.0:g}" for key, value in (parameters or {}).items()]
    return f"{name} ({first_few(values, 8, show=str)})" if values else name


def _witness(why: Facts, witness: int, parameters: dict[str, float] | None) -> str:
    return described_witness(f'"{why.witness_names[witness]}"', parameters)


def _scores(why: Facts) -> str:
    """Grade and threshold, with as many digits as it takes to tell them apart."""
    digits = next((n for n in range(3, 17) if f"{why.grade:.{n}g}" != f"{why.threshold:.{n}g}"), 3)
    side = "within" if why.accepted else "above"
    return f"the grade {why.grade:.{digits}g} is {side} the threshold {why.threshold:.{digits}g}"


def _no_result(why: Facts) -> str:
    if why.reason is Reason.NOTHING_TO_AUDIT:
        roles = f"more roles with audited pixels than {counted(why.exceptions, 'exception')}"
        return f"there is nothing to audit. An audit needs {roles}, and enough of those pixels."
    if why.reason is Reason.VALID:
        return f'no witness of "{why.action}" has finite costs on enough pixels.'
    if why.reason is Reason.NOT_FINITE and why.certificate:
        return f"every witness has a cost that is NaN or infinite, in {_roles(why, why.certificate)}."
    advice = why.reason.advice[0].lower() + why.reason.advice[1:]
    return f"{advice} {_REMEDIES[why.reason]}" if why.reason in _REMEDIES else advice


def _conflict(why: Facts) -> list[str]:
    family = "No witness" if why.action is None else f'No witness of "{why.action}"'
    if len(why.certificate) == 1:
        return [f"{family} explains {_roles(why, why.certificate)}."]
    excused = f", even with {counted(why.exceptions, 'exception')}" if why.exceptions else ""
    sentences = [f"{family} explains {_roles(why, why.certificate)} together{excused}."]
    if why.local <= why.nerve.threshold and why.action is None:
        roles = "Every role" if not why.exceptions else f"Every role but at most {why.exceptions}"
        sentences.append(f"{roles} fits some witness on its own, so this is a patchwork.")
    fits = [
        f'"{why.role_names[role]}" fits ' + ("none" if why.favourites[role] is None else f'"{why.favourites[role]}"')
        for role in why.certificate[:LISTED]
    ]
    if any(why.favourites[role] is not None for role in why.certificate[:LISTED]):
        sentences.append(f"Alone, {listed(fits, len(fits))}.")
    return sentences


def _repair(why: Facts) -> str:
    (least, most), roles = why.repair_range, len(why.role_names)
    if most == roles:
        return "No witness explains any role." if least == most else "No witness was found that explains any role."
    kept = _witness(why, why.repair_witness, why.repair_parameters)
    proved = "" if least == most else f"; at least {least} must go"
    return f"Giving up {most} of {roles} roles ({_roles(why, why.repair)}) lets {kept} explain the rest{proved}."


def _helly(why: Facts) -> list[str]:
    """The bound is told if counting every set is quick, and it promises more than one such set."""
    family = why.nerve.convex_family(why.repair_witness)
    if family is None:
        return []
    size = family.dimension + 1
    is_quick = math.comb(len(family.roles), size) * size <= _HELLY_ROLES
    return [str(why.helly)] if is_quick and why.helly and why.helly.core > size else []


def _findings(why: Facts) -> list[str]:
    sentences = [finding.text for finding in why.findings[:TOLD]]
    if sentences and why.scene is not None:
        blocked = set(why.blockers[why.scene.witness])
        if others := len(blocked.difference(*(finding.roles for finding in why.findings[:TOLD]))):
            sentences.append(f"{counted(others, 'other role')} also {'fails' if others == 1 else 'fail'}.")
    return sentences


def _margin(why: Facts) -> list[str]:
    if why.margin is None:
        return []
    cleared = f"clears {len(why.margin.roles)} of the {len(why.blockers[why.witness])}"
    outcome = "accepts the pair" if why.margin.accepted else cleared
    return [f"{_HUGGING}{why.margin.size} {outcome}."]


def margin_in(text: str) -> int | None:
    """The `free_margin` that an explanation's text suggests. A result folder keeps only that text."""
    found = re.search(rf"{re.escape(_HUGGING)}(\d{{1,9}}) ", text)
    return int(found[1]) if found else None


def _share(box: tuple[int, int, int, int], scene: Scene) -> float:
    left, top, right, bottom = box
    return (right - left) * (bottom - top) / scene.edited[0].numel()


def _excused(why: Facts) -> list[str]:
    free, warp, curves = (getattr(why.verdict, name, None) for name in ("free", "warp", "tone"))
    sentences = [] if free is None else [excused.intended_edit(free[0])]
    if warp is not None and curves is not None and why.scene is not None:
        drift = excused.drift(warp[0], *why.scene.edited.shape[1:])
        parts = drift + excused.tone(curves[0], why.scene)
        is_bent = drift and any(each.shift and _share(each.box, why.scene) > 0.25 for each in why.findings)
        fit = "The fit, which so large a move pulls along," if is_bent else "The fit"
        sentences.append(
            f"{fit} excused {listed(parts, most=6)}." if parts else "The fit found no drift or change of tone."
        )
    return sentences


def _rejection(why: Facts) -> list[str]:
    """A certificate tells nothing more where there is one witness, or where every witness fails all over."""
    is_told = why.findings and (len(why.candidates) == 1 or why.findings[0].kind == "everywhere")
    is_told = is_told and not (why.local <= why.nerve.threshold and len(why.witness_names) > 1)
    proof = [] if is_told else [*_conflict(why), _repair(why)]
    return [f"Rejected: {_scores(why)}.", *_findings(why), *proof, *_helly(why), *_margin(why)]


def _untried(why: Facts) -> list[str]:
    if why.accepted or why.decide() != "undecided":
        return []
    if getattr(why.verdict, "warp", None) is not None:
        return ["The rejection holds for the one fit that was tried."]
    return [f"A witness that was not tried could still pass: the grade may be as low as {why.lower:.3g}."]


def _acceptance(why: Facts) -> list[str]:
    over = (why.costs[why.witness] > why.threshold).nonzero()[:, 0].tolist()
    but = f" but {_roles(why, over)}" if over else ""
    is_fitted = getattr(why.verdict, "warp", None) is not None
    witness = "One warp and tone curve" if is_fitted else _witness(why, why.witness, why.parameters)
    return [f"Accepted: {_scores(why)}.", f"{witness} explain{'' if is_fitted else 's'} every role{but}."]


def narrate(why: Facts) -> str:
    if not why.valid or why.grade == math.inf:
        return f"No result: {_no_result(why)}"
    sentences = [*(_acceptance(why) if why.accepted else _rejection(why)), *_excused(why), *_untried(why)]
    if why.audited < 1:
        sentences.append(f"The audit covered {math.floor(1000 * why.audited + 1e-4) / 10:g}% of the pair.")
    return " ".join(sentences)
