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


@pytest.mark.skipif(triton.__version__.startswith("3.6."), reason="its interpreter cannot loop under NumPy 2.4")
def test_kernels_match_the_reference_and_brute_force_in_the_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/kernels/test_backends.py",
        "-k",
        "interpreter",
    ]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout


def test_kernels_compile_for_sm90_with_wide_loads_and_no_spills():
    done = subprocess.run([sys.executable, Path(__file__).with_name("compile_sm90.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/*/*/cuda*.py"))
    launched = set(re.findall(r"@triton.jit.*\ndef ([a-z]\w+)", sources))
    assert {kernel["kernel"] for kernel in kernels} == launched
    allowance = 16 if triton.__version__.startswith("3.6.") else 0  # its assembler trades a few words for occupancy
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] > allowance] == []
    aligned = [kernel for kernel in kernels if kernel["problem"].endswith("grid, stored, rmse, float32")]
    assert len(aligned) == 2
    assert all(kernel["wide_loads"] for kernel in aligned)
