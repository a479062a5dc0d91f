"""Keeps a forward hook out of a module's copies, pickles and TorchScript, for which torch has no option.

A module keeps its hooks in `OrderedDict`s. A call reads their `items`, TorchScript their `values`, and `copy` and
`pickle` their `__reduce_ex__`. The last two are overridden on the instance, because a new dict in its place would
leave the handles of the user's own hooks pointing at the old one.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


def _tables(handle: RemovableHandle) -> list[Any]:
    """The dict of hooks, then those of their options. There are none if the module is gone."""
    tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    return [] if any(table is None for table in tables) else tables


def _override(table: Any, hidden: set[int]) -> None:
    def shown() -> dict[int, Any]:
        return {key: value for key, value in table.items() if key not in hidden}

    table.hidden = hidden
    table.values = lambda: shown().values()
    table.__reduce_ex__ = lambda protocol: (OrderedDict, (), None, None, iter(shown().items()))


def hide(handle: RemovableHandle) -> None:
    for table in _tables(handle):
        _override(table, {handle.id, *getattr(table, "hidden", ())})


def restore(handle: RemovableHandle, hook: Callable[..., None], *, first: bool) -> None:
    """Put a hook that takes keywords into the copy of its module, given a handle that was copied along."""
    if tables := _tables(handle):
        hooks, takes_keywords = tables[:2]
        hooks[handle.id], takes_keywords[handle.id] = hook, True
        hooks.move_to_end(handle.id, last=not first)
        hide(handle)


def remove(handle: RemovableHandle) -> None:
    handle.remove()
    for table in _tables(handle):
        table.hidden.discard(handle.id)
        if not table.hidden:
            del table.hidden, table.values, table.__reduce_ex__
