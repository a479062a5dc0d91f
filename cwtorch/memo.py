"""A small cache for what depends only on an image size, a device and a dtype."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch

from cwtorch_kernels.dispatch import eager

T = TypeVar("T")
SIZE = 16


class Memo:
    """Keeps the last `SIZE` values. It stands aside while code is traced, and is not copied or pickled."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._captured: dict[int, Any] = {}

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value under `key`, which is built if need be. Under None, nothing is kept."""
        if key is None or not eager():
            return build()
        value = self._values.get(key)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            # A CUDA graph keeps only addresses, so what it reads must outlive the cache. What is built now holds no
            # values until the graph is replayed, so it is not kept.
            return cast(T, build() if value is None else self._captured.setdefault(id(value), value))
        if value is None:
            with torch.inference_mode(False), torch.no_grad():  # a later call may save it for backward
                value = build()
            self._values = {**dict(list(self._values.items())[1 - SIZE :]), key: value}  # safe across threads
        return cast(T, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()
