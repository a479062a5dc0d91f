"""The atlas whose witnesses come with each batch."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Callables, Range, Witnesses
from cwtorch.checks import names_of
from cwtorch.errors import InputError


class Stored(Atlas):
    kind, source_dims, runs_user_code, fused = "stored", 5, False, True

    def suited_to(self, source: Tensor) -> Atlas:
        count = source.shape[1]
        if not self.names:
            return self._memo.get(count, lambda: Stored([str(index) for index in range(count)]))
        if count != len(self.names):
            raise InputError(f"witnesses has {count} images per pair. Pass one for each of {list(self.names)}.")
        return self

    def witnesses(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Witnesses]:
        yield Witnesses(source)

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        return cls(config["names"], config["actions"] or None)


def stored(names: Sequence[str] | None = None, actions: Sequence[str] | None = None) -> Atlas:
    """Witnesses that you already have as images: call the auditor with (B,Q,C,H,W) in place of the sources.

    Args:
        names: one per witness. By default any Q is taken, and witnesses are called "0", "1", ...
        actions: the action of each witness. By default each is its own.
    """
    if names is None:
        return Stored([str(index) for index in range(len(actions or ()))], actions)
    return Stored(names_of("names", names), actions)
