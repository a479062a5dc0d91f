"""Relations as they are typed on the command line."""

import re

from cwtorch.bounds.relation import Relation
from cwtorch.errors import InputError


def parse_relation(text: str, states: int) -> tuple[Relation, str]:
    """The relation, and what it assumes in words."""
    if text == "none":
        return Relation.full(states), "Nothing is assumed about how a unit's two outcomes are linked"
    if text in ("monotone", "decreasing"):
        rises = text == "monotone"
        words = f"Treatment never {'lowers' if rises else 'raises'} a unit's outcome"
        return Relation.monotone(states, increasing=rises), words
    if match := re.fullmatch(r"band:([0-9]{1,9})", text):
        width = int(match[1])
        words = f"Treatment moves a unit's outcome by at most {width} {'level' if width == 1 else 'levels'}"
        return Relation.band(states, width), words
    raise InputError(f"--relation is {text!r}. Pass none, monotone, decreasing, or band:W such as band:1.")
