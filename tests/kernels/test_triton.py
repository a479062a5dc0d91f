"""Without a GPU, the Triton kernels are interpreted and compiled, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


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
    assert {kernel["kernel"] for kernel in kernels} >= {
        "forward",
        "backward",
        "rank_witnesses",
        "decide_pairs",
        "enclose",
        "compare",
    }
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []
    aligned = [kernel for kernel in kernels if kernel["problem"].endswith("grid, stored, rmse, float32")]
    assert len(aligned) == 2
    assert all(kernel["wide_loads"] for kernel in aligned)
