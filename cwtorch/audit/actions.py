"""The forms in which a caller may request actions."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from cwtorch.audit.images import may_sync
from cwtorch.checks import described
from cwtorch.errors import InputError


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
        single = isinstance(action, str) or not isinstance(action, Iterable)
        lookup = {key: index for index, name in enumerate(known) for key in (name, index)}
        chosen = []
        for each in [action] if single else action:
            each = each.item() if hasattr(each, "item") else each
            if isinstance(each, bool) or not isinstance(each, str | int) or each not in lookup:
                raise _unknown(each, known)
            chosen.append(lookup[each])
        # A fill needs no copy from the host, so one action for all can be captured in a CUDA graph.
        indices = (
            torch.full((), chosen[0], device=device)
            if single
            else torch.tensor(chosen, dtype=torch.int64, device=device)
        )
    if not single and len(indices) != pairs:
        raise InputError(
            f"action has {len(indices)} entries, but there are {pairs} pairs. Pass one for each, or a single action."
        )
    return indices.expand(pairs)


def _unknown(action: object, known: Sequence[str]) -> InputError:
    listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
    return InputError(f"action {action!r} is unknown. Pass one of {listed}, or its index from 0 to {len(known) - 1}.")
