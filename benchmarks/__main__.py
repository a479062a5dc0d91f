"""Run suites. A suite is a module in `suites/` whose `CASES` maps a name to a `device -> Contest` builder.

A case that fails is reported, and the others still run. One whose package or data is missing is skipped.
"""

import argparse
import gc
import itertools
import json
import pkgutil
import re
import sys
import traceback
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import harness

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("suites"))])]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", default=SUITES, help=f"SUITE or SUITE:REGEX, of: {', '.join(SUITES)}")
parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--only", default="", help="a regular expression that case names must contain")
parser.add_argument("--seconds", type=float, default=0.6, help="sampling time for each contestant")
parser.add_argument("--json", type=Path, help="also write the rows to this file")
parser.add_argument("--kernels", action="store_true", help="also give the time in kernels and the number of launches")
parser.add_argument(
    "--compile",
    nargs=2,
    type=int,
    metavar=("FIRST", "STEP"),
    help="time nothing, but run every STEP-th case once, to fill the compilers' caches beside other such processes",
)
options, failures = parser.parse_args(), []


def report(name, error):
    absent = isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith(("cwtorch", "benchmarks"))
    if absent or isinstance(error, harness.MissingData):
        print(f"| {name} | skipped: {error} |", flush=True)
    else:
        failures.append(name)
        traceback.print_exception(error)
        print(f"| {name} | FAILED: {type(error).__name__} |", flush=True)


def cases():
    for suite, _, pattern in (each.partition(":") for each in options.suites):
        try:
            found = import_module(f"benchmarks.suites.{suite}").CASES
        except Exception as error:
            report(suite, error)
            continue
        for name, build in found.items():
            if re.search(pattern, name) and re.search(options.only, name):
                yield name, build


def rows_of(name, build):
    torch.manual_seed(0)
    contest = build(options.device)
    torch.cuda.empty_cache()  # making the inputs can take several times their size
    if not options.compile:
        return harness.run(name, contest, options.device, options.seconds, kernels=options.kernels)
    for call in contest.calls.values():
        call()
    print(f"| {name} | compiled |", flush=True)
    return []


machine, rows = harness.machine(options.device), []
print(f"{machine}\n\n{harness.header(options.kernels)}", flush=True)
first, step = options.compile or (0, 1)
for name, build in itertools.islice(cases(), first, None, step):
    try:
        for row in rows_of(name, build):
            rows.append(row)
            print(harness.line(row), flush=True)
    except (Exception, harness.MissingData) as error:
        report(name, error)
    gc.collect()
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
sys.exit(bool(failures))
