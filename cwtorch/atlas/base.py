"""What an auditor asks of a family of witnesses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from cwtorch.checks import names_of
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch_kernels.inputs import Witnesses

__all__ = ["Atlas", "Callables", "Range", "Witnesses", "as_float"]

Range = tuple[float, float]
Callables = Mapping[str, Callable[..., Any]]


def as_float(images: Tensor, value_range: Range) -> Tensor:
    """Images as floats in the units of `value_range`, onto which uint8 is mapped."""
    low, high = value_range
    if images.dtype == torch.uint8:
        return images.float() * (high - low) / 255 + low
    return images if images.is_floating_point() else images.float()


class Atlas(ABC):
    """A family of witnesses, each of which belongs to a named action. It never changes once built.

    To write one, subclass this, pass the witnesses' names to `__init__`, and define `witnesses`.

    Attributes:
        names: the Q witnesses.
        actions: the distinct actions, in order of first appearance. An integer `action=` indexes these.
        action_indices: the index of each of those.
        owners: for each witness, the index of its action.
    """

    kind: ClassVar[str]
    """The name of the class in saved files; by default, the class's own."""
    source_dims = 4
    """Sources are (B,C,H,W), or (B,Q,C,H,W) where they are the witnesses themselves."""
    runs_user_code = True
    """Whether its witnesses may draw random numbers, or change without its state showing that."""
    fused: ClassVar[bool] = False
    """Whether `witnesses` yields just the sources, and warps that depend only on their size, for a kernel to read."""
    convex: ClassVar[bool] = False
    """Whether each witness has continuous parameters, which an audit fits."""
    _kinds: ClassVar[dict[str, type["Atlas"]]] = {}

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)
        Atlas._kinds[cls.kind] = cls
        if "witnesses" in vars(cls):
            cls.fused, cls.runs_user_code = vars(cls).get("fused", False), vars(cls).get("runs_user_code", True)

    def __init__(self, names: Sequence[str], actions: Sequence[str] | None = None) -> None:
        self.names = tuple(names)
        owned = self.names if actions is None else names_of("actions", actions, len(self.names), unique=False)
        indices = {action: index for index, action in enumerate(dict.fromkeys(owned))}
        self.actions, self.owners = tuple(indices), tuple(indices[action] for action in owned)
        self.action_indices, self._memo = indices, Memo()

    def __repr__(self) -> str:
        return f"<{self.kind} atlas: {len(self.names)} witnesses, {len(self.actions)} actions>"

    def suited_to(self, source: Tensor) -> "Atlas":
        """The atlas for this batch of sources. Raises if they do not suit it."""
        return self

    @abstractmethod
    def witnesses(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Witnesses]:
        """The witnesses of a batch, in order, in one or more groups of images (B,q,C,H,W).

        The sources are as the user gave them, and must not be changed. Witnesses are uint8, or numbers in
        `value_range`. Costs will be computed in `dtype`.
        """

    def render(self, source: Tensor, value_range: Range = (0, 1)) -> Tensor:
        """Every witness as an image, (B,Q,C,H,W), in floats. For pictures and tests: an audit does without."""
        groups = self.witnesses(source, value_range, torch.float32)
        return torch.cat([as_float(group.images, value_range) for group in groups], 1)

    def known(self, height: int, width: int, device: torch.device) -> Tensor | None:
        """(Q,H,2) int32: in each row, the first column that a witness knows and one past the last; or None."""
        return None

    def drifts(self, source: Tensor, value_range: Range) -> Iterator[Tensor]:
        """For a net: bounds (B,C,H,W), in shares of the range, on how far the witnesses around a point are from it."""
        return iter(())

    def cell_size(self, channels: int) -> int:
        """How many 4-byte numbers an audit holds for one role of one witness."""
        return 1

    def owner_indices(self, device: torch.device) -> Tensor:
        return self._memo.get(("owners", device), lambda: torch.tensor(self.owners, device=device))

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON and tensors from which `restore` rebuilds the atlas."""
        return {"kind": self.kind, "names": self.names, "actions": [self.actions[a] for a in self.owners]}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        """The inverse of `state`. `transforms` are the callables that a file cannot hold."""
        raise InputError(f"the atlas {cls.kind!r} cannot be loaded. Define its methods state and from_state.")

    @staticmethod
    def restore(config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> "Atlas":
        if config["kind"] not in Atlas._kinds:
            raise InputError(f"the file has an atlas of kind {config['kind']!r}. Import its class, or upgrade cwtorch.")
        return Atlas._kinds[config["kind"]].from_state(config, tensors, transforms)
