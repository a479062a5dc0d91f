"""Reads labelled input, such as a pandas Series or a dict, by its labels and never by its own order.

`value_counts` sorts by frequency and leaves out what it did not see, so a position means nothing. A label is a state's
number, from 0, or one of the categories of an ordered pandas Categorical. Anything else has no known order, and is
refused. pandas is never imported here: whoever passes its objects has loaded it.
"""

import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cwtorch.errors import InputError

_REMEDY = (
    "Label the states 0, 1, 2, ... or with an ordered Categorical, or pass an array from lowest to highest, "
    "as series.reindex(levels, fill_value=0).to_numpy() is."
)


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.Series, pandas.DataFrame))


def is_labelled(value: Any) -> bool:
    """Whether `value` has labels, or is a list of things that do."""
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], float | int) and any(map(is_labelled, value))
    return isinstance(value, Mapping) or is_pandas(value)


def _categories(labels: Any) -> list[Any] | None:
    return labels.categories.tolist() if getattr(labels, "ordered", False) else None


def _categories_for(name: str, labels: Any, states: int) -> list[Any] | None:
    categories = _categories(labels)
    if categories is not None and len(categories) != states:
        raise InputError(f"{name} has {len(categories)} categories, and there are {states} states. Make them agree.")
    return categories


def _numbers(name: str, labels: Any) -> NDArray[np.int64]:
    """The state that each label stands for."""
    ordered = _categories(labels) is not None
    found = labels.codes.tolist() if ordered else list(labels)
    for label, number in zip(labels, found, strict=True):
        if not (isinstance(number, Real | np.bool_) and 0 <= float(number) < 2**53 and float(number).is_integer()):
            raise InputError(f"{name} has the label {label!r}, which is no state's number. {_REMEDY}")
    if len(set(found)) < len(found):
        raise InputError(f"{name} has a label twice. Give each state one entry.")
    return np.array(found, np.int64)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    """Labels and values, for the whole of `value` or for each member of a list."""
    if isinstance(value, list | tuple):
        return [part for each in value for part in _parts(each)]
    if isinstance(value, Mapping):
        return [(list(value), list(value.values()))]
    return [(value.axes[-1], value.to_numpy())] if is_pandas(value) else []


def _scattered(name: str, value: Any, states: int, complete: bool) -> Any:
    """`value` with its last axis in the order of the states, and zeros for those that it leaves out."""
    if not is_labelled(value):
        return value
    if isinstance(value, list | tuple):
        return [_scattered(name, each, states, complete) for each in value]
    ((labels, entries),) = _parts(value)
    places = _places(name, labels, states, complete)
    try:
        entries = np.array(entries.tolist() if getattr(entries, "dtype", None) == np.dtype(object) else entries)
        result = np.zeros((*entries.shape[:-1], states), entries.dtype)
        if isinstance(value, Mapping) and entries.ndim > 1:
            raise ValueError("a label has several values")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} does not hold one number for each label ({error}).") from error
    result[..., places] = entries
    return result


def _places(name: str, labels: Any, states: int, complete: bool) -> NDArray[np.int64]:
    places, categories = _numbers(name, labels), _categories_for(name, labels, states)
    if places.max(initial=0) >= states:
        raise InputError(f"{name} has the label {places.max()}, and the states run from 0 to {states - 1}. {_REMEDY}")
    if complete and len(places) < states:
        absent = np.setdiff1d(np.arange(states), places)[0]
        raise InputError(f"{name} has no entry for the state {categories[absent] if categories else absent}. {_REMEDY}")
    return places


def _count(axis: Any) -> int:
    return len(_categories(axis) or axis)


def laws(named: Mapping[str, Any], shape: tuple[int, ...] | None = None) -> list[Any]:
    """Each of these laws or counts (...,K) in the order of its states. A state that is left out has no mass.

    Args:
        shape: each one's number of states, if something else fixes it. Otherwise the labelled ones share their
            states, so that one which a sample lacks is still there.
    """
    if not any(map(is_labelled, named.values())):
        return list(named.values())
    same_rows({name: value for name, value in named.items() if getattr(value, "ndim", 1) == 2}, align=False)
    axes = [(name, labels) for name, value in named.items() for labels, _ in _parts(value)]
    if shape is None:
        seen = np.unique(np.concatenate([_numbers(name, labels) for name, labels in axes]))
        sizes = [len(found) for _, labels in axes if (found := _categories(labels))]
        plain = [np.shape(value)[-1] for value in named.values() if not is_labelled(value) and np.ndim(value)]
        states = max(sizes or [len(seen), *plain])
        if len(seen) and seen[-1] >= states and not sizes:
            absent = np.setdiff1d(np.arange(states), seen)[0]
            raise InputError(f"the labels of {' and '.join(named)} reach {seen[-1]}, but lack {absent}. {_REMEDY}")
        shape = (states,) * len(named)
    return [_scattered(*each, states, complete=False) for each, states in zip(named.items(), shape, strict=True)]


def per_state(name: str, value: Any, states: int | None = None, *, complete: bool = True) -> Any:
    """A value for each state (...,K), in their order. Unless `complete`, one that is left out is 0 or False."""
    if not is_labelled(value):
        return value
    return _scattered(name, value, states or max(_count(labels) for labels, _ in _parts(value)), complete)


def matrix(name: str, value: Any) -> Any:
    """A value for each pair of states (...,K₀,K₁), in their order. A DataFrame has the factual ones in its index."""
    if not is_labelled(value):
        return value
    if isinstance(value, list | tuple):
        return [matrix(name, each) for each in value]
    if isinstance(value, Mapping) or value.ndim == 1:
        return per_state(name, value)
    rows = _places(f"the index of {name}", value.index, _count(value.index), complete=True)
    return per_state(name, value)[rows.argsort()]


def same_scale(named: Mapping[str, Any]) -> None:
    """Refuse labelled arguments in which one label would stand for two states."""
    axes = [(name, labels) for name, value in named.items() for labels, _ in _parts(value)]
    scales = [(name, found) for name, labels in axes if (found := _categories(labels))]
    for owner, categories in scales[:1]:
        state_of = {label: state for state, label in enumerate(categories)}
        for name, labels in axes:
            listed = _categories(labels)
            numbered = enumerate(listed) if listed else ((label, label) for label in labels)
            if any(state_of.get(label, state) != state for state, label in numbered):
                raise InputError(f"{owner} and {name} order their labels differently. Give both one Categorical dtype.")


def same_rows(named: Mapping[str, Any], *, align: bool = True) -> list[Any]:
    """Arguments with an entry for each unit. pandas objects are put in the order of the first one's index."""
    indexed = [(name, value.index) for name, value in named.items() if is_pandas(value)]
    result = dict(named)
    for name, index in indexed[1:]:
        first, order = indexed[0]
        if index.equals(order):
            continue
        if not (align and order.is_unique and len(index) == len(order) and order.isin(index).all()):
            raise InputError(
                f"{name} has another index than {first}. Align them, or pass .to_numpy() to pair by order."
            )
        result[name] = named[name].reindex(order)
    return list(result.values())


def of_units(name: str, value: Any, states: int) -> Any:
    """The state of each unit (N,): the codes of an ordered Categorical, and anything else as it is."""
    values = getattr(value, "array", value)
    return value if _categories_for(name, values, states) is None else values.codes
