"""Run suites. A suite is a module in `suites/` whose `CASES` maps a name to a `device -> Contest` builder."""

import argparse
import json
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import harness

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("suites"))])]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of: {', '.join(SUITES)}")
parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--only", default="", help="a regular expression that case names must contain")
parser.add_argument("--seconds", type=float, default=0.6, help="sampling time for each contestant")
parser.add_argument("--json", type=Path, help="also write the rows to this file")
options = parser.parse_args()

machine, rows = harness.machine(options.device), []
print(f"{machine}\n\n{harness.HEADER}")
for suite in options.suites:
    for name, build in import_module(f"benchmarks.suites.{suite}").CASES.items():
        if re.search(options.only, name):
            torch.manual_seed(0)
            for row in harness.run(name, build(options.device), options.device, options.seconds):
                rows.append(row)
                print(harness.line(row), flush=True)
if options.json:
    options.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
