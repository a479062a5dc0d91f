"""The source as a whole: which file may import which, and what the package declares."""

import ast
import re
import sys
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "cli": {"scoring", "audit", "atlas", "bounds", "scm", "demo", "io"},
    "demo": {"scoring", "audit", "atlas", "io"},
    "scoring": {"audit", "atlas", "bounds", "io"},
    "training": {"audit", "atlas", "io"},
    "audit": {"atlas", "bounds", "io"},
    "scm": {"bounds", "io"},
    "atlas": {"io"},
    "bounds": {"io"},
    "io": set(),
}
FOLDERS = ["cwtorch", "kernels/cwtorch_kernels", "benchmarks", "experiments", "examples"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("kernels.").removesuffix(".__init__"): path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}
SHIPPED = [name for name in MODULES if name.startswith("cwtorch")]


@cache
def nodes(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))))


def strings(module):
    return [node.value for node in nodes(module) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def imports(module):
    """Every module that this one names, also in a function or for type checkers alone."""
    found = set()
    for node in nodes(module):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found |= {name if (name := f"{node.module}.{each.name}") in MODULES else node.module for each in node.names}
        elif isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "import_module":
            named = node.args[0]
            options = (named.body, named.orelse) if isinstance(named, ast.IfExp) else (named,)
            found |= {each.value for each in options if isinstance(each, ast.Constant)}
    return found - {module}


def test_packages_import_one_way():
    for module in MODULES:
        (top, package, *_), used = [*module.split("."), ""], imports(module)
        if top == "cwtorch" and package and package != "__main__":
            packages = {name.split(".")[1] for name in used if name.startswith("cwtorch.")} & set(MAY_IMPORT)
            assert packages <= MAY_IMPORT.get(package, {"io"}) | {package}, module
        order = [folder.removeprefix("kernels/") for folder in (FOLDERS[1], FOLDERS[0], *FOLDERS[2:])] + ["tests"]
        assert not {name.split(".")[0] for name in used} & set(order[order.index(top) + 1 :]), module


def test_no_file_is_in_a_cycle():
    # `cwtorch` itself loads no name until it is used, so its files may read its version.
    graph = {module: imports(module) for module in MODULES if module != "cwtorch"}
    assert set(graph) <= set(TopologicalSorter(graph).static_order())


def test_only_the_command_line_knows_its_flags():
    library = [module for module in SHIPPED if not module.startswith("cwtorch.cli")]
    flagged = {module for module in library if re.search(r"(?<![\w-])--[a-z]{2}", " ".join(strings(module)))}
    assert not flagged


def test_no_modules_name_has_a_leading_underscore():
    assert not {module for module in MODULES if re.search(r"\._(?!_)", module)}


def test_one_module_uses_the_private_interfaces_of_torch_and_numba():
    private = r"\b(torch|numba)(\.\w+)*\._(?!_)|\bnumba\.core\.\w|from numba\.core import (?!(cgutils|event)$)"
    found = {name for name in SHIPPED if re.search(private, MODULES[name].read_text(encoding="utf-8"), re.MULTILINE)}
    assert found == {"cwtorch_kernels.internals"}


def test_the_package_declares_what_it_imports_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name not in ("dev", "docs")]
    requirements = [each for group in (project["dependencies"], *extras) for each in group]
    assert all(">=" in each for each in requirements)
    used = {name.split(".")[0] for module in SHIPPED for name in imports(module)}
    # torch's GPU builds install the one release of Triton that they work with.
    used -= {*sys.stdlib_module_names, "cwtorch", "cwtorch_kernels", "triton"}
    distributions = {{"PIL": "pillow", "ot": "pot", "sklearn": "scikit-learn"}.get(name, name) for name in used}
    assert distributions == {re.match(r"[\w-]+", each)[0] for each in requirements}
