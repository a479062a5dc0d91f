"""The package as a whole: its names, the direction of its imports, its manual and its example."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cwtorch as cw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MAY_IMPORT = {
    "cli": {"scoring", "audit", "atlas", "bounds", "scm", "demo"},
    "demo": {"scoring", "audit", "atlas"},
    "scoring": {"audit", "atlas", "bounds"},
    "training": {"audit", "atlas"},
    "audit": {"atlas", "bounds"},
    "scm": {"bounds"},
    "atlas": set(),
    "bounds": set(),
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_run_one_way():
    for package, allowed in MAY_IMPORT.items():
        for path in (ROOT / "cwtorch" / package).rglob("*.py"):
            used = {name.split(".")[1] for name in imported(path) if name.startswith("cwtorch.")}
            assert used & set(MAY_IMPORT) <= allowed | {package}, path
    for path in (ROOT / "kernels").rglob("*.py"):
        assert not any(name.split(".")[0] == "cwtorch" for name in imported(path)), path


def test_every_public_name_loads():
    assert all(getattr(cw, name).__name__.endswith(name) for name in cw.__all__)
    assert not hasattr(cw, "missing")


def test_help_loads_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cwtorch", "--help"], capture_output=True, text=True
    )
    assert "counterfactual" in done.stdout
    assert not re.search(r"\| +(torch|numpy|pandas)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere_and_its_code_runs(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)[^)]*\)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)


def test_the_mnist_example_narrows_the_bounds_around_the_truth(data):
    from examples import mnist

    wide, narrow, confident, comonotone, gumbel, truth = mnist.main().values()
    assert wide[0] <= narrow[0] < narrow[1] < wide[1]
    assert confident[0] < narrow[0] <= truth[0] <= narrow[1] < confident[1]
    assert all(wide[0] <= estimate[0] <= wide[1] for estimate in (comonotone, gumbel))
