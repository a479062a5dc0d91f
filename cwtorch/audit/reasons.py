"""Why a pair has no real result."""

from enum import IntEnum

from cwtorch_kernels.select import fields


class Reason(IntEnum):
    """The codes in `Verdict.reason`. A pair with any but VALID is invalid, and is never accepted.

    >>> Reason.NOTHING_TO_AUDIT.text
    'nothing to audit'
    """

    VALID = fields.VALID
    NOT_FINITE = fields.NOT_FINITE
    OUT_OF_RANGE = fields.OUT_OF_RANGE
    RANGE_TOO_WIDE = fields.RANGE_TOO_WIDE
    NOTHING_TO_AUDIT = fields.NOTHING_TO_AUDIT
    UNKNOWN_ACTION = fields.UNKNOWN_ACTION
    SATURATED = 6
    UNPROVED = 7
    NEGATIVE_COST = 8
    FLAT_SOURCE = 9
    FIT_FAILED = 10
    BEYOND_LIMITS = 11
    AREA_TOO_LARGE = 12
    CHANGED_EVERYWHERE = 13

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def advice(self) -> str:
        """One sentence on the cause."""
        return _ADVICE[self]


_ADVICE = {
    Reason.VALID: "The pair has a real result.",
    Reason.NOT_FINITE: "Every witness has a cost that is NaN or infinite, as when an edit has diverged.",
    Reason.OUT_OF_RANGE: "A value lies far outside the value range: give the range that the images use.",
    Reason.RANGE_TOO_WIDE: "The source fills almost none of the value range: give the range that the images use.",
    Reason.NOTHING_TO_AUDIT: "The mask and the roles leave too few pixels, or no more audited roles than exceptions.",
    Reason.UNKNOWN_ACTION: "No witness belongs to the requested action.",
    Reason.SATURATED: "So much of the picture is clipped to white that too little is left to audit.",
    Reason.UNPROVED: "The solver did not prove its answer.",
    Reason.NEGATIVE_COST: "The loss gave a negative error: make it return 0 or more.",
    Reason.FLAT_SOURCE: "The audited part of the source is flat: it has no texture to align or to judge errors by.",
    Reason.FIT_FAILED: "No warp was found under which the edit resembles its source: check that they belong together.",
    Reason.BEYOND_LIMITS: "The whole picture has moved, or changed its tone, by more than the aligned atlas allows.",
    Reason.AREA_TOO_LARGE: "The changed area is a larger share of the picture than an intended edit may be.",
    Reason.CHANGED_EVERYWHERE: "The edit changes most or all of the picture, so no one area can be the intended edit.",
}
