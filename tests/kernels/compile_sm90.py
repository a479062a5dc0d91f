"""Compiles every Triton launch of the self-check for an H100, with no GPU, and prints what came out as JSON lines.

The launchers run as they are, on CPU tensors, so each kernel is specialised exactly as it would be in use.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from cwtorch_kernels import selfcheck


class AbsentH100:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    wide = len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"]))
    return {"kernel": kernel.name, "registers": registers, "spilled_bytes": stack, "wide_loads": wide}


def main():
    compiled, launch = [], JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        compiled.append(launch(self, *arguments, grid=grid, warmup=True, **options))
        for kind, value in zip(compiled[-1].src.signature.values(), arguments, strict=False):
            assert kind != "i32" or -(2**31) <= value < 2**31, f"{self} would be launched with {value} in 32 bits"

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentH100())
    for problem in selfcheck.problems():
        problem.on("cuda", torch.device("cpu"))
        while compiled:
            print(json.dumps({"problem": problem.name, **describe(compiled.pop(0))}), flush=True)


if __name__ == "__main__":
    main()
