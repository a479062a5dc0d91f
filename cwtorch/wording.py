"""Lists and counts inside messages."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

_LONGEST = 200


def first_few(
    items: Collection[Any], most: int = 5, *, show: Callable[[Any], str] = repr, total: int | None = None
) -> str:
    """The first `most` items, and the number of the rest. `total` counts them if `items` is only their start.

    >>> first_few(["a", "b", "c"], 2)
    "'a', 'b' and 1 more"
    >>> first_few([1, 2], show=str)
    '1, 2'
    """
    texts = [show(item) for item in islice(items, most)]
    shown = ", ".join(text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..." for text in texts)
    rest = (len(items) if total is None else total) - len(texts)
    return f"{shown} and {rest:,} more" if rest > 0 else shown


def printable(text: str) -> str:
    """A user's text, with no way to steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
