"""A model declared in TOML: a table for each node, with its `type` and that type's arguments."""

import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from cwtorch.checks import choice
from cwtorch.errors import InputError
from cwtorch.io.outputs import PathLike
from cwtorch.scm.nodes import KINDS, Node, Root


def read_spec(path: PathLike) -> dict[str, Node]:
    """The nodes of a `CausalModel`. Raises `InputError`, naming the node, for a type or key that is unknown."""
    try:
        entries = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not UTF-8 TOML ({error}). Put names with spaces in quotes.") from error
    nodes = {}
    for name, entry in entries.items():
        try:
            nodes[name] = _node(entry)
        except InputError as error:
            raise InputError(f"{path}, node {name!r}: {error}") from error
    return nodes


def _node(entry: Any) -> Node:
    if not isinstance(entry, dict):
        raise InputError('not a table. Write [NAME], and under it a line such as type = "root".')
    kind = KINDS[choice("type", entry.pop("type", None), KINDS)]
    for key in entry:
        choice("a key", key, [field.name for field in fields(kind)])
    if kind is not Root:
        entry.setdefault("parents", [])
    return kind(**entry)
