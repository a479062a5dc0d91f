"""Fractional-Helly bounds: if many small sets of roles can be explained, then so can one large set.

They hold for one convex family of `dimension` d and `roles` roles, and are (12) and (13) in exact integers. A face
here is a set of d+1 roles that one choice of parameters explains together. `of_nerve` counts an audit's own faces.
"""

import bisect
import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Any

import numpy as np

from cwtorch.audit.explain.nerve import Nerve
from cwtorch.checks import number, whole_number
from cwtorch.errors import InputError

__all__ = ["HellyBound", "core_from_faces", "core_from_share", "most_faces", "of_nerve"]

MAX_SETS = 10_000_000
"""The most sets of roles that one count may solve."""


@dataclass(frozen=True)
class HellyBound:
    """How many roles one choice of a witness's parameters must explain. `print` says it in a sentence.

    Attributes:
        witness, dimension: the convex witness, and its number d of free parameters.
        roles: how many roles are audited.
        sets: how many sets of d+1 roles there are.
        tried, faces: how many of them were solved, and how many of those some parameters explain.
        core: some parameters explain at least this many roles at once.
        level: the probability that this is true: 1 if every set was tried, and 1 − β if a random sample was.
    """

    witness: int
    dimension: int
    roles: int
    sets: int
    tried: int
    faces: int
    core: int
    level: float

    def __str__(self) -> str:
        sets = f"the {self.sets:,}" if self.level == 1 else f"{self.tried:,} random"
        confidence = "" if self.level == 1 else f", with {100 * self.level:.10g}% confidence"
        return (
            f"Some parameters explain {self.faces:,} of {sets} sets of {self.dimension + 1} roles, so by the "
            f"fractional Helly theorem one choice explains at least {self.core} of the {self.roles} roles{confidence}."
        )


def of_nerve(
    nerve: Nerve, witness: int, *, max_sets: int = 2000, beta: float = 0.001, seed: int = 0
) -> HellyBound | None:
    """The bound (12) for one witness of an explanation's `nerve`, or None where the theorem does not apply.

    It applies to a witness of a convex atlas that has more audited roles than parameters. A finite atlas, a net and a
    fitted warp are not convex, and neither are several witnesses together. No role is excused as an exception.

    Args:
        max_sets: if there are more sets of d+1 roles, this many are drawn at random, and the share of faces is
            replaced by its lower confidence limit.
        beta: the chance that this limit may be wrong.
        seed: of the draw.
    """
    if not isinstance(nerve, Nerve):
        raise InputError(f"nerve was a {type(nerve).__name__}. Pass an explanation's nerve.")
    if whole_number("max_sets", max_sets, 1) > MAX_SETS:
        raise InputError(f"max_sets was {max_sets:,}. Pass at most {MAX_SETS:,}.")
    beta, seed = number("beta", beta, 1e-12, 0.5), whole_number("seed", seed, 0)
    family = nerve.convex_family(whole_number("witness", witness, 0))
    if family is None or len(family.roles) <= family.dimension:
        return None
    roles, size = len(family.roles), family.dimension + 1
    sets = math.comb(roles, size)
    if sets <= max_sets:
        tried, level = np.fromiter(combinations(family.roles, size), (np.int64, (size,)), sets), 1.0
        faces = least_faces = int(family.explains(tried).sum())
    else:
        from cwtorch.bounds.calibration import clopper_pearson

        random = np.random.default_rng(seed)
        tried, level = np.array([random.choice(family.roles, size, replace=False) for _ in range(max_sets)]), 1 - beta
        faces = int(family.explains(tried).sum())
        least_faces = math.ceil(Fraction(float(clopper_pearson(faces, max_sets, beta)[0])) * sets)
    core = core_from_faces(roles, family.dimension, least_faces)
    return HellyBound(witness, family.dimension, roles, sets, len(tried), faces, core, level)


def _checked(roles: Any, dimension: Any) -> tuple[int, int]:
    dimension = whole_number("dimension", dimension, 0)
    return whole_number("roles", roles, dimension + 1), dimension


def most_faces(roles: int, dimension: int, explained: int) -> int:
    """(12): the most faces there can be if no witness explains more than `explained` roles.

    >>> most_faces(10, 1, 6)
    35
    """
    roles, dimension = _checked(roles, dimension)
    if whole_number("explained", explained, 0) > roles:
        raise InputError(f"explained was {explained}. Pass at most the number of roles, {roles}.")
    return math.comb(roles, dimension + 1) - math.comb(min(dimension + roles - explained, roles), dimension + 1)


def core_from_faces(roles: int, dimension: int, faces: int) -> int:
    """(12) inverted: how many roles one witness must explain, given the number of faces.

    >>> core_from_faces(10, 1, 35), core_from_faces(10, 1, 36)
    (6, 7)
    """
    roles, dimension = _checked(roles, dimension)
    if whole_number("faces", faces, 0) > (most := math.comb(roles, dimension + 1)):
        raise InputError(f"faces was {faces}. Pass at most {most}, the number of sets of {dimension + 1} roles.")
    return bisect.bisect_left(range(roles + 1), faces, key=lambda explained: most_faces(roles, dimension, explained))


def core_from_share(roles: int, dimension: int, share: float | Fraction) -> int:
    """(13): ⌈(1 − (1 − α)^(1/(d+1))) · m⌉ roles are explained by one witness if a `share` α of the sets are faces.

    A float is read as the decimal that was typed.

    >>> core_from_share(100, 1, 0.91)
    70
    """
    roles, dimension = _checked(roles, dimension)
    typed = repr(number("share", share, 0, 1))
    missing = (1 - (share if isinstance(share, Fraction) else Fraction(typed))) * roles ** (dimension + 1)
    return bisect.bisect_left(range(roles + 1), True, key=lambda core: (roles - core) ** (dimension + 1) <= missing)
