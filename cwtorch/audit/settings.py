"""An auditor's choices, frozen, as its evaluators take them."""

from typing import NamedTuple

from cwtorch.atlas.base import Atlas, Range
from cwtorch.audit.losses import Loss
from cwtorch.audit.roles import Roles

MIN_AUDITED = 0.01
"""The default floor on the audited share: below what outpainting or a replaced background leaves."""
MAX_FREE = 0.5


class Settings(NamedTuple):
    """`Auditor` describes the fields."""

    atlas: Atlas
    roles: Roles
    loss: Loss
    value_range: Range
    min_support: float
    min_audited: float = 0.0
    exceptions: int = 0
    free_margin: int = 0
    max_free: float = MAX_FREE
    action_thresholds: dict[str, float] | None = None
