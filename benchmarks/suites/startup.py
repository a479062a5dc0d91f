"""Whole processes, from start to exit. "New machine" means that every compiler's cache is empty."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.harness import Contest, public_data

INPUTS = "import torch; torch.manual_seed(0); w = torch.rand(8, 5, 3, 64, 64).to('{}'); e = torch.rand_like(w[:, 0]);"
OURS = "import cwtorch as cw; print(cw.Auditor(cw.atlas.stored(), cw.grid(4, 4), threshold=0.4)(w, e).witness.tolist())"
THEIRS = """from benchmarks import peers
print(peers.compiled(lambda: peers.select(peers.grid_costs(e, w, 4), 0.4, 0))()[1].tolist())"""


def python(*arguments, new_machine=False):
    with tempfile.TemporaryDirectory() as empty:
        caches = ["NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"] if new_machine else []
        environment = os.environ | dict.fromkeys(caches, empty)
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True).stdout


def against_torch(device, arguments):
    return Contest(partial(python, *arguments), {}, floors={"import torch": partial(python, "-c", "import torch")})


def command(device, line):
    """`line` names files in the public data as DATA/..., and a folder for results as OUT."""

    def run():
        with tempfile.TemporaryDirectory() as out:
            python(
                "-m",
                "cwtorch",
                *(word.replace("DATA", str(public_data())).replace("OUT", out) for word in line.split()),
            )

    return Contest(run, {})


def same_output(ours, theirs):
    assert ours == theirs


def first_audit(device, new_machine):
    ours, theirs = (
        partial(python, "-c", INPUTS.format(device) + code, new_machine=new_machine) for code in (OURS, THEIRS)
    )
    return Contest(ours, {"torch.compile": theirs}, same_output)


CASES = {
    "import cwtorch": partial(against_torch, arguments=["-c", "import cwtorch"]),
    "import and build an Auditor": partial(
        against_torch, arguments=["-c", "import cwtorch as cw; cw.Auditor(cw.atlas.identity(), cw.grid(4, 4))"]
    ),
    "cwtorch --help": partial(against_torch, arguments=["-m", "cwtorch", "--help"]),
    "cwtorch audit": partial(
        command, line="audit DATA/edits/migan_object/pairs.csv --threshold 0.02 --mask-marks white --out OUT"
    ),
    "cwtorch bounds": partial(command, line="bounds DATA/tables/strep_tb.csv --treatment arm --outcome rad_num"),
    "cwtorch counterfactual": partial(
        command, line="counterfactual DATA/tables/winequality-red.csv --model examples/wine.toml --do alcohol+=1"
    ),
    "first audit, new machine": partial(first_audit, new_machine=True),
    "first audit, later runs": partial(first_audit, new_machine=False),
}
