"""When two spellings mean one column, arm, level or action."""

import math
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

_TRUTH = {"false": "0", "true": "1"}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?P<comma>,\d{3})|\.000)")


def key(text: object) -> str:
    """What is left of a name when case, Unicode form and the kind of word break are ignored.

    >>> key(" Rad  Num") == key("rad_num")
    True
    """
    folded = unicodedata.normalize("NFKC", str(text)).casefold()
    return re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", " ", folded).strip()


def number(label: object) -> float | None:
    """The finite number that a label spells, if any. True is 1. `1,500` could be two numbers, and so is none.

    >>> number("1,5"), number("TRUE"), number("1,500"), number("low")
    (1.5, 1.0, None, None)
    """
    text = key(label).replace("−", "-")
    if (grouped := _THOUSANDS.fullmatch(text)) and grouped["comma"]:
        return None
    try:
        value = float(_TRUTH.get(text, text).replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def spelling(label: object) -> str:
    """What the spellings of one value share: `Some` and `some`, 5 and `5.0`, or True, `TRUE` and 1.

    `1.000` may be a thousand, and a number past 2⁵³ has lost digits, so these keep their text.
    """
    text, value = key(label), number(label)
    if value is None or abs(value) >= 2**53 or _THOUSANDS.fullmatch(text):
        return text
    return str(int(value)) if value.is_integer() else repr(value)


def match(found: Iterable[Hashable], known: Sequence[Hashable]) -> list[int]:
    """For each label, its place in `known`, or −1. It matches itself, or else the only one that is spelled alike.

    >>> match(["High", "high", "2.0", "none"], ["low", "high", 2])
    [1, 1, 2, -1]
    """
    places = {label: place for place, label in enumerate(known)}
    by_spelling, by_number = _only(map(spelling, known)), _only(map(_short_number, known))

    def place_of(label: Hashable) -> int:
        if label in places:
            return places[label]
        return by_spelling.get(spelling(label), by_number.get(_short_number(label), -1))

    return [place_of(label) for label in found]


def _short_number(label: object) -> float | None:
    value = number(label)
    return value if value is not None and abs(value) < 2**53 else None


def _only(forms: Iterable[Hashable]) -> dict[Hashable, int]:
    """The place of each form, or −1 where several labels share it."""
    places: dict[Hashable, int] = {}
    for place, form in enumerate(forms):
        places[form] = -1 if form is None or form in places else place
    return places
