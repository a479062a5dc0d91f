"""An auditor's choices, frozen, as its evaluators take them.

A new option is a field of `Settings`, and a keyword that `Auditor` assigns. The auditor then checks it whenever it is
set, and saves it. A file that was saved without it gets the default.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, get_type_hints

from cwtorch.atlas.base import Atlas, Range
from cwtorch.audit.images import checked_range
from cwtorch.audit.losses import Loss, as_loss
from cwtorch.audit.roles import Roles, checked_roles
from cwtorch.checks import described, number, whole_number
from cwtorch.errors import InputError

MIN_AUDITED = 0.01  # below what outpainting or a replaced background leaves
MAX_FREE = 0.5


class SettingRule(NamedTuple):
    """How an auditor treats one of its settings."""

    check: Callable[[str, Any], Any]
    """From the name and the user's value to the value that is kept."""
    calibrated: bool = False
    """Whether a calibration holds only for the value that it was made with."""


def _atlas(name: str, value: Any) -> Atlas:
    if not isinstance(value, Atlas):
        raise InputError(f"{name} was {described(value)}. Pass one from cw.atlas, such as cw.atlas.identity().")
    return value


_share, _count = partial(number, least=0, most=1), partial(whole_number, least=0)


class Settings(NamedTuple):
    """`Auditor` describes the fields."""

    atlas: Annotated[Atlas, SettingRule(_atlas, calibrated=True)]
    roles: Annotated[Roles, SettingRule(lambda _, value: checked_roles(value), calibrated=True)]
    loss: Annotated[Loss, SettingRule(lambda _, value: as_loss(value), calibrated=True)]
    value_range: Annotated[Range, SettingRule(lambda _, value: checked_range(value))]
    min_support: Annotated[float, SettingRule(_share, calibrated=True)]
    min_audited: Annotated[float, SettingRule(_share)] = MIN_AUDITED
    exceptions: Annotated[int, SettingRule(_count, calibrated=True)] = 0
    free_margin: Annotated[int, SettingRule(_count)] = 0
    max_free: Annotated[float, SettingRule(_share)] = MAX_FREE
    action_thresholds: Annotated[
        dict[str, float] | None, SettingRule(lambda _, value: None if value is None else dict(value), calibrated=True)
    ] = None


RULES: dict[str, SettingRule] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Settings, include_extras=True).items()
}
PARTS = ("atlas", "roles", "loss")
"""The settings that are objects, and save themselves."""
OPTIONS = tuple(name for name in RULES if name not in (*PARTS, "action_thresholds"))
"""Those that are plain values, and keywords of the auditor."""
