"""The package as a whole: its names, its manual and its example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cwtorch as cw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_every_public_name_loads():
    assert all(getattr(cw, name).__name__.endswith(name) for name in cw.__all__)
    assert not hasattr(cw, "missing")


def test_every_subpackage_loads_after_a_bare_import():
    names = [path.parent.name for path in (ROOT / "cwtorch").glob("*/__init__.py")]
    uses = [f"cw.{name}" for name in (*names, "SolverError", "Explanation", "scm.couplings", "tables.read_table")]
    subprocess.run([sys.executable, "-c", "; ".join(["import cwtorch as cw", *uses])], check=True)


def test_a_message_survives_a_pipe_that_cannot_encode_it():
    """On Windows, a pipe has the system's code page."""
    script = "import typer; from cwtorch import cli; cli.app = lambda: typer.echo('\\u2265 1'); cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert done.stdout.strip() == b"\\u2265 1"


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

    wide, narrow, confident, comonotone, gumbel, truth, *with_covariates = mnist.main().values()
    assert wide[0] <= narrow[0] < narrow[1] < wide[1]
    assert confident[0] < narrow[0] <= truth[0] <= narrow[1] < confident[1]
    assert all(wide[0] <= estimate[0] <= wide[1] for estimate in (comonotone, gumbel))
    assert all(lower < truth[0] < upper for lower, upper in with_covariates)
    widths = [upper - lower for lower, upper in with_covariates]  # without and with the relation, in turns
    assert widths[4] < 0.9 * widths[0] and widths[5] < widths[4]
