"""Without a GPU, the Triton kernels are interpreted and compiled, each in a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.mark.skipif(triton.__version__.startswith("3.6."), reason="its interpreter cannot loop under NumPy 2.4")
def test_kernels_match_the_reference_and_brute_force_in_the_interpreter():
    options = "-q", "-p", "no:cacheprovider", "-p", "tests.kernels.strict_interpreter", "-k", "interpreter"
    files = (f"tests/kernels/test_{name}.py" for name in ("backends", "triton_cases", "cuda_costs"))
    output = python("-m", "pytest", *options, *files, TRITON_INTERPRET="1")
    assert " passed" in output
    assert "skipped" not in output


def test_kernels_compile_for_every_target_with_wide_loads_and_no_spills():
    kernels = [json.loads(line) for line in python("-m", "tests.kernels.compile_kernels").splitlines()]
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/**/*.py"))
    functions = re.findall(r"@triton.jit.*\ndef ([a-z]\w+)", sources)
    launched = {name for name in functions if not re.search(rf"(?<!def )(?<!reference\.)\b{name}\(", sources)}
    for target in ("sm_75", "sm_80", "sm_90", "gfx942"):
        assert {kernel["kernel"] for kernel in kernels if kernel["target"] == target} >= launched >= {"decide_pairs"}

    hopper = [kernel for kernel in kernels if kernel["target"] == "sm_90"]
    allowance = 16 if triton.__version__.startswith("3.6.") else 0  # its assembler trades a few words for occupancy
    assert [kernel for kernel in hopper if kernel["spilled_bytes"] > allowance] == []
    for aligned in ("costs: grid, stored, rmse, float32", "selection: 270×2×16"):
        assert any(kernel["wide_loads"] for kernel in hopper if kernel["problem"].startswith(aligned)), aligned
