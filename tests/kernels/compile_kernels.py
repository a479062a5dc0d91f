"""Compiles the self-check's Triton launches with no GPU, and prints what came out as JSON lines.

The launchers run as they are, on CPU tensors, so each kernel is specialised exactly as it would be in use. Run it as
`python -m tests.kernels.compile_kernels TARGET ...`. For sm_90, or with `all`, every launch is compiled; otherwise the
first of each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

from benchmarks.absent_gpu import TARGETS, absent_gpu
from cwtorch_kernels import selfcheck


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    wide = len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"]))
    return {"registers": registers, "spilled_bytes": stack, "wide_loads": wide}


def compile_for(target, problems, everything):
    functions, seen = set(), set()

    def wanted(source):
        is_first = source.fn not in functions
        functions.add(source.fn)
        return everything or is_first

    with absent_gpu(target, compiling=wanted) as gpu:
        for problem in problems:
            problem.on("cuda", torch.device("cpu"))
            for kernel, _, _, arguments in gpu.launches:
                for kind, value in zip(kernel.src.signature.values(), arguments, strict=True):
                    assert kind != "i32" or -(2**31) <= value < 2**31, f"{kernel.name} would get {value} in 32 bits"
                if hasattr(kernel, "asm") and kernel not in seen:
                    seen.add(kernel)
                    found = {"target": target, "problem": problem.name, "kernel": kernel.name}
                    print(json.dumps(found | (describe(kernel) if target == "sm_90" else {})), flush=True)
            gpu.launches.clear()


if __name__ == "__main__":
    problems = list(selfcheck.problems())
    for target in [each for each in sys.argv[1:] if each != "all"] or TARGETS:
        compile_for(target, problems, everything=target == "sm_90" or "all" in sys.argv)
