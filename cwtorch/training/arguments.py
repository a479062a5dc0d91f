"""Checks that the metric, the loss, the hook and the callback share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cwtorch.audit import Auditor
from cwtorch.checks import described
from cwtorch.errors import InputError

NAMES = ("source", "edited", "action", "free", "roles", "keep")


def check_auditor(auditor: Any) -> Auditor:
    if not isinstance(auditor, Auditor):
        raise InputError(f"auditor was {described(auditor)}. Pass a cw.Auditor.")
    return auditor


def check_keep(keep: Any, pairs: int, device: torch.device) -> Tensor:
    if not isinstance(keep, Tensor) or keep.dtype != torch.bool or keep.shape != (pairs,):
        raise InputError(f"keep was {described(keep)}. Pass a bool tensor of shape ({pairs},).")
    return keep.to(device, non_blocking=keep.is_cpu)


def extracted(found: Any) -> dict[str, Any]:
    """What an `extract` callable returned, as keyword arguments of `AuditMetric.update`."""
    if isinstance(found, tuple | list) and len(found) == 2:
        return {"source": found[0], "edited": found[1]}
    if not isinstance(found, Mapping) or not {"source", "edited"} <= found.keys() <= set(NAMES):
        what = f"the keys {list(found)}" if isinstance(found, Mapping) else described(found)
        raise InputError(
            f"extract returned {what}. Return a dict with 'source' and 'edited', and any of 'action', 'free' (the "
            "mask of the edit), 'roles' and 'keep'; or None to skip the step."
        )
    return dict(found)
