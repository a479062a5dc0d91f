"""Fractional-Helly bounds, (12) and (13), in exact integers.

They hold for one convex family of `dimension` d and `roles` roles. A face here is a set of d+1 roles that one witness
explains together.
"""

import bisect
import math
from fractions import Fraction
from typing import Any

from cwtorch.checks import number, whole_number
from cwtorch.errors import InputError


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
