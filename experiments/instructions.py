"""Counts the instructions that the CUDA cost kernels spend on one compared value. It needs Triton, but no GPU.

Each case is compiled for sm_90 as an audit would launch it, with range checks on, and disassembled. Run
`python -m experiments.instructions`, with some words after it to take only the cases whose names hold them.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from benchmarks.absent_gpu import absent_gpu
from cwtorch_kernels.costs import op, reference
from cwtorch_kernels.selfcheck.costs import BRAIN, BYTE, HALF, SINGLE, Case, comparison_of

PHOTO, LARGE, ODD, DIGIT = (3, 256, 256), (3, 512, 512), (3, 333, 517), (1, 28, 28)
SQUARE = r"(FFMA|FMUL) R\d+, (R\d+)(\.reuse)?, \2\b"
"""Each compared value is squared once; so are the four in a packed product, `IDP`."""
FINITE = r"FSETP\S* .*\|R\d+\|(\.reuse)?, \+INF"
"""The backward pass tests each difference once."""


class Row(NamedTuple):
    name: str
    case: Case
    prototype: float | None = None
    """The same count for the prototype of this shape that was timed on an H200."""


def case(atlas="stored", dtype=SINGLE, shape=PHOTO, side=8, witnesses=8, roles="grid", extras=""):
    return Case(roles, atlas, "rmse", (dtype, dtype), shape, f"unit {extras}", (side, side), witnesses)


ROWS = [
    Row("stored, float32", case(), 3.7),
    Row("stored, bfloat16", case(dtype=BRAIN), 5.9),
    Row("stored, float16", case(dtype=HALF)),
    Row("stored, uint8", case(dtype=BYTE), 6.5),
    Row("stored, channels last", case(extras="channels-last")),
    Row("stored, channels last, uint8", case(dtype=BYTE, extras="channels-last")),
    Row("stored, with a mask", case(extras="free")),
    Row("stored, 1,024 roles", case(side=32)),
    Row("stored, 333×517 in 7×7", case(shape=ODD, side=7)),
    Row("stored, 500 witnesses of 96×128", case(shape=(3, 96, 128), side=4, witnesses=500)),
    Row("stored, 1024² in 4×4", case(shape=(3, 1024, 1024), side=4)),
    Row("identity", case("identity", side=4)),
    Row("digits, float32", case(shape=DIGIT, side=4, witnesses=5), 21.6),
    Row("digits, uint8", case(dtype=BYTE, shape=DIGIT, side=4, witnesses=5), 18.6),
    Row("9 shifts", case("window", side=4, witnesses=9), 5.4),
    Row("25 shifts", case("window", shape=LARGE, witnesses=25), 3.5),
    Row("25 shifts, borders ignored", case("window", shape=LARGE, witnesses=25, extras="borders")),
    Row("25 shifts, borders ignored, with a mask", case("window", shape=LARGE, witnesses=25, extras="borders free")),
    Row("25 shifts, borders ignored, 512² in 2×2", case("window", shape=LARGE, side=2, witnesses=25, extras="borders")),
    Row("81 shifts, borders ignored", case("window", witnesses=81, extras="borders")),
    Row("25 shifts, uint8", case("window", BYTE, LARGE, witnesses=25), 1.2),
    Row("25 shifts, uint8, borders ignored", case("window", BYTE, LARGE, witnesses=25, extras="borders")),
    Row("25 shifts, uint8, channels last", case("window", BYTE, LARGE, witnesses=25, extras="borders channels-last")),
    Row("25 shifts, uint8, 333×517, with a mask", case("window", BYTE, ODD, 7, 25, extras="borders free")),
    Row("81 shifts, uint8, borders ignored", case("window", BYTE, witnesses=81, extras="borders")),
    Row("rotations", case("warped", shape=LARGE, witnesses=9), 29.2),
    Row("rotations, borders ignored", case("warped", shape=LARGE, witnesses=9, extras="borders")),
    Row("rotations of digits", case("warped", shape=DIGIT, side=4, witnesses=5)),
    Row("64 shared labels", case(roles="labels", extras="shared"), 11.5),
    Row("16 shared labels, digits", case(shape=DIGIT, side=4, witnesses=5, roles="labels", extras="shared")),
    Row("16 labels for each pair", case(side=4, roles="labels")),
    Row("16 labels for each pair, identity", case("identity", side=4, roles="labels")),
    Row("16 shared labels, rotations", case("warped", side=4, roles="labels", extras="shared borders")),
    Row("16 shared masks", case(side=4, roles="masks", extras="shared")),
    Row("16 shared soft masks", case(side=4, roles="weights", extras="shared")),
    Row("gradient, stored", case(side=4)),
    Row("gradient, digits", case(shape=DIGIT, side=4, witnesses=5)),
    Row("gradient, rotations", case("warped", side=4)),
]


def compiled(row):
    """The kernel that reads the images."""
    comparison = comparison_of(row.case, lambda *shape: torch.rand(shape), pairs=2)
    tensors, constants = op.flattened(comparison)
    if row.name.startswith("gradient"):
        table = reference.role_costs(*tensors, **constants, check_range=False)
        chosen, tensors = op.COST_GRADIENTS, (*tensors, table, table, None)
        constants |= {"for_edit": True, "for_witnesses": False}
    else:
        chosen, constants = op.ROLE_COSTS, {**constants, "check_range": True}
    with absent_gpu("sm_90", compiling=True) as gpu:
        chosen.prepare("cuda", *tensors, **constants)(*tensors)
    return gpu.launches[0].kernel


def disassembled(kernel):
    """Instructions by address, and the registers and the bytes of spills that a thread has."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(address, 16): line for address, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", text)}
    return code, *map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())


def values_in(lines, sign):
    return sum(4 if "IDP.4A" in line else bool(re.search(sign, line)) for line in lines)


def inner_loop(code, sign):
    """Of the innermost loops that compare values, the first that compares most. With no such loop, the whole kernel."""
    jumps = ((re.search(r"BRA.*0x([0-9a-f]+)", line), end) for end, line in code.items())
    loops = [range(int(jump[1], 16), end + 16, 16) for jump, end in jumps if jump and int(jump[1], 16) < end]
    loops = [loop for loop in loops if values_in(map(code.get, loop), sign)]
    innermost = [loop for loop in loops if not any(other != loop and {*other} <= {*loop} for other in loops)]
    bodies = [[code[address] for address in loop] for loop in innermost]
    return max(bodies, key=lambda body: values_in(body, sign), default=None) or whole(code)


def whole(code):
    """Without the subroutines after it, which divide and take roots of very small or large numbers."""
    last = max(address for address, line in code.items() if "EXIT" in line)
    return [line for address, line in code.items() if address <= last]


def main():
    print("| Case | Kernel | Instructions a value | Prototype | Widest load, bits | Registers | Spilled bytes |")
    print("|---|---|---|---|---|---|---|")
    for row in ROWS:
        if all(word in row.name for word in sys.argv[1:]):
            kernel, sign = compiled(row), FINITE if row.name.startswith("gradient") else SQUARE
            code, registers, spills = disassembled(kernel)
            lines = whole(code) if row.name.startswith("digits") else inner_loop(code, sign)
            loads = [re.search(r"LDG\S*?(?:\.U?(8|16|64|128)\b\S*)? ", line) for line in lines]
            widest = max(int(load[1] or 32) for load in loads if load)
            count = f"{len(lines) / values_in(lines, sign):.1f}"
            figures = row.name, f"`{kernel.name}`", count, row.prototype or "", widest, registers, spills
            print("|", " | ".join(map(str, figures)), "|", flush=True)


if __name__ == "__main__":
    main()
