"""The forms in which a caller may request actions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas
from cwtorch.audit.images import may_sync
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.wording import first_few


def action_indices(action: Any, known: Sequence[str], pairs: int, device: torch.device, sync: bool = True) -> Tensor:
    """Indices (B,) into `known`, from one name or index for all pairs, or one for each.

    Without `sync`, the values of a tensor are not checked.
    """
    if isinstance(action, Tensor):
        if action.dim() > 1 or action.is_floating_point() or action.dtype == torch.bool:
            raise InputError(f"action was {described(action)}. Pass names, or integers of shape ({pairs},).")
        indices, single = action.to(device, torch.int64), action.dim() == 0
        if may_sync(sync, indices) and (unknown := indices[(indices < 0) | (indices >= len(known))]).numel():
            raise _unknown(int(unknown[0]), known)
    else:
        single = _is_single(action)
        lookup = {name: index for index, name in enumerate(known)}
        chosen = [_index(each, lookup) for each in ([action] if single else action)]
        indices = torch.tensor(chosen, dtype=torch.int64, device=device)
    if not single and len(indices) != pairs:
        raise InputError(
            f"action has {len(indices)} entries, but there are {pairs} pairs. Pass one for each, or a single action."
        )
    return indices.expand(pairs)


def requested_action(action: Any, atlas: Atlas, edited: Tensor) -> int | Tensor:
    """One index for all pairs, which needs no work on the device; or (B,) indices, unchecked if a tensor."""
    if _is_single(action):
        return _index(action, atlas.action_indices)
    return action_indices(action, atlas.actions, edited.shape[0], edited.device, sync=False)


def _is_single(action: Any) -> bool:
    return isinstance(action, str | int) or not isinstance(action, Tensor | Iterable)


def _index(action: Any, indices: Mapping[str, int]) -> int:
    action = action.item() if hasattr(action, "item") else action
    if isinstance(action, str) and action in indices:
        return indices[action]
    if isinstance(action, bool) or not isinstance(action, int) or not 0 <= action < len(indices):
        raise _unknown(action, list(indices))
    return action


def _unknown(action: object, known: Sequence[str]) -> InputError:
    listed = first_few(known, 12)
    return InputError(f"action {action!r} is unknown. Pass one of {listed}, or its index from 0 to {len(known) - 1}.")
