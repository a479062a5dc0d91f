"""Packages whose names load on first use, so that a program imports only the libraries that it needs."""

import ast
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def load_on_use(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that has its imports under `if TYPE_CHECKING:`.

    Type checkers and editors read those imports as they stand, and here each is carried out when its name is first
    used. The package's own modules load by attribute too.
    """
    module = sys.modules[package]

    @cache
    def homes() -> dict[str, str]:
        source = ast.parse(Path(str(module.__file__)).read_text(encoding="utf-8"))
        guarded = (line for block in source.body if isinstance(block, ast.If) for line in block.body)
        imports = (line for line in guarded if isinstance(line, ast.ImportFrom))
        return {alias.name: str(line.module) for line in imports for alias in line.names}

    def get(name: str) -> Any:
        home = homes().get(name, package)
        if home != package:
            value = getattr(__import__(home, fromlist=[name]), name)  # as `from home import name`
        elif name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            value = import_module(f"{package}.{name}")
        else:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        setattr(module, name, value)
        return value

    return get, lambda: list(module.__all__)
