"""Whether both arms occur at every value of the covariates."""

from dataclasses import dataclass

from cwtorch.bounds.inputs import Floats

EXTREME = 0.05
"""A propensity is extreme if it is nearer than this to 0 or 1."""

POOR_SHARE = 0.02


class OverlapWarning(UserWarning):
    """Some units had almost no chance of being in one of the arms."""


@dataclass(frozen=True)
class Overlap:
    """The spread of the propensities, known or estimated.

    Attributes:
        least, greatest: their extremes.
        share: the weighted share of units whose propensity is below 0.05 or above 0.95.
    """

    least: float
    greatest: float
    share: float

    @classmethod
    def of(cls, propensity: Floats, weights: Floats) -> "Overlap":
        extreme = (propensity < EXTREME) | (propensity > 1 - EXTREME)
        return cls(float(propensity.min()), float(propensity.max()), float(weights @ extreme / weights.sum()))

    @property
    def poor(self) -> bool:
        """Whether that share is over 2%."""
        return self.share > POOR_SHARE

    @property
    def caveat(self) -> str | None:
        if not self.poor:
            return None
        return (
            f"Overlap is poor: {self.share:.0%} of the units have a chance of treatment below {EXTREME:g} or above "
            f"{1 - EXTREME:g}. The data say little about their other arm, which widens the interval."
        )
