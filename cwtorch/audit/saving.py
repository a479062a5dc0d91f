"""An auditor in a file of its own, and its calibration in a parent module's checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Callables
from cwtorch.audit.losses import Loss, LossLike, restore_loss
from cwtorch.audit.roles import Roles
from cwtorch.audit.settings import OPTIONS, PARTS, Settings
from cwtorch.errors import InputError
from cwtorch.io import storage
from cwtorch.io.outputs import PathLike


def _add_area_limits(config: dict[str, Any], tensors: dict[str, Tensor]) -> storage.State:
    return {**config, "min_audited": 0.01, "max_free": 0.5}, tensors


FORMAT = storage.Format("auditor", migrations=[_add_area_limits])

ByAction = dict[str, float] | None


def state_of(
    settings: Settings, threshold: float | None, calibrated_on: str | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config: dict[str, Any] = {name: getattr(settings, name) for name in OPTIONS}
    config["threshold"] = threshold
    config["action_thresholds"] = settings.action_thresholds and list(settings.action_thresholds.items())
    config |= {} if calibrated_on is None else {"calibrated_on": calibrated_on}
    tensors: dict[str, Tensor] = {}
    for name in PARTS:
        config[name], own = getattr(settings, name).state()
        tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
    return config, tensors


def read(
    path: PathLike, *, transforms: Callables | None, backbone: torch.nn.Module | None, loss: LossLike | None
) -> tuple[dict[str, Any], tuple[ByAction, str | None]]:
    """The arguments of a saved auditor, and its `action_thresholds` and `calibrated_on`."""
    config, tensors = storage.load(path, FORMAT)
    arguments = {name: config[name] for name in (*OPTIONS, "threshold") if name in config}
    arguments["loss"] = restore_loss(config["loss"], _under("loss.", tensors), backbone=backbone, given=loss)
    arguments["atlas"] = Atlas.restore(config["atlas"], _under("atlas.", tensors), transforms)
    arguments["roles"] = Roles.restore(config["roles"], _under("roles.", tensors))
    return arguments, (config["action_thresholds"] and dict(config["action_thresholds"]), config.get("calibrated_on"))


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def checkpoint_entries(prefix: str, threshold: float | None, by_action: ByAction, loss: Loss) -> dict[str, Tensor]:
    """One scalar for the threshold, and one under the name of each action; and the loss's calibration."""
    values: dict[str, Any] = {} if threshold is None else {"threshold": threshold}
    values |= {f"action_thresholds.{action}": value for action, value in (by_action or {}).items()}
    values |= {"loss": loss.calibration()} if loss.calibration() else {}
    return {prefix + name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def checkpoint_loss(state: Mapping[str, Tensor], prefix: str, loss: Loss) -> Loss:
    """`loss` as it was when the checkpoint's thresholds were set."""
    return loss.with_calibration(state[prefix + "loss"].tolist() if prefix + "loss" in state else [])


def checkpoint_calibration(state: Mapping[str, Tensor], prefix: str, atlas: Atlas) -> tuple[float, ByAction] | None:
    """The thresholds that a checkpoint holds under `prefix`, if it holds any."""
    entries = _under(prefix, state)
    if "threshold" in entries:
        threshold = float(entries["threshold"])
        by_action = {action: float(value) for action, value in _under("action_thresholds.", entries).items()}
    elif len(entries.get("_extra_state", ())):  # format 1: one vector, in the order of the atlas's actions
        threshold, *values = entries["_extra_state"].tolist()
        names = atlas.actions if len(atlas.actions) == len(values) else map(str, range(len(values)))
        by_action = dict(zip(names, values, strict=True))
    else:
        return None
    if by_action and atlas.actions and set(by_action) != set(atlas.actions):
        raise InputError(
            f"the checkpoint was calibrated for the actions {list(by_action)}, but this auditor has "
            f"{list(atlas.actions)}. Build it with the same actions, or drop the entries under {prefix!r}."
        )
    return threshold, by_action or None
