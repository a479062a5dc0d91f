"""All that `make gpu` does. It needs no install, and is sized for one GPU and 16 cores.

First the checks run side by side with processes that compile the benchmark's kernels and peers. Then the benchmark has
the machine to itself. Each step is a process with its own log and deadline, so none can hide another's result.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

CHECKS_SHARE = 0.45
"""Of the time; the benchmark gets all that the checks leave."""
SUITES = {
    "cuda": {
        "large": "",
        "training": "",
        "audit": "",
        "scoring": "GPU-sized",
        "search": "",
        "witnesses": "dssim|features|convex.*256²",
        "projection": "",
    },
    "cpu": {"large": "28×28", "training": "update 4×|loss 128×", "audit": "grid 1×5×1×28×28", "scoring": "grey PNG"},
}
"""The cases of each suite, most wanted first. On a CPU a few small ones rehearse the run."""
TESTS = {"cuda": ["tests"], "cpu": ["tests/training/test_loss.py", "tests/witnesses/test_minimax.py"]}


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    log: Path

    @property
    def failed(self) -> bool:
        return not self.status.startswith(("ok", "skipped"))


class Run:
    def __init__(self, device: str, folder: Path, seconds: float) -> None:
        self.device, self.folder, self.seconds, self.start = device, folder, seconds, time.monotonic()
        self.cores, self.data = len(os.sched_getaffinity(0)), os.environ.get("CWTORCH_DATA")
        self.outcomes: list[Outcome] = []

    def step(self, name: str, command: list, *, until: float, unless: str = "", **environment: str) -> None:
        """Run `command` until that share of the time is over, `unless` there is a reason to skip it."""
        log, began = self.folder / f"{name.replace(' ', '-')}.log", time.monotonic()
        left = self.start + until * self.seconds - began
        with log.open("w") as output:
            if unless or left <= 0:
                status = f"skipped: {unless}" if unless else "OUT OF TIME"
            else:
                status = _status(command, output, left, os.environ | {"PYTHONUNBUFFERED": "1"} | environment)
        if status == "FAILED" and (absent := re.search(r"No module named '(?!cwtorch)(\w+)'\s*$", log.read_text())):
            status = f"skipped from where it needs {absent[1]}"
        self.outcomes.append(Outcome(name, status, time.monotonic() - began, log))
        print(f"{time.monotonic() - self.start:4.0f} s  {name}: {status}", flush=True)

    def check(self, name: str, *arguments: object, unless: str = "") -> None:
        one_thread = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self.step(name, _python(*arguments), until=CHECKS_SHARE, unless=unless, **one_thread)

    def self_check(self) -> None:
        """The sanitizers follow it, and so find the kernels compiled."""
        arguments = "cwtorch", "check", "--device", self.device
        self.check("self-check", *arguments)
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
        with ThreadPoolExecutor() as pool:
            for tool in ("memcheck", "racecheck"):
                command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *_python(*arguments)]
                absent = "" if sanitizer else "no compute-sanitizer"
                # Without torch's cache each tensor is an allocation of its own, whose bounds the sanitizer knows.
                environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
                pool.submit(self.step, tool, command, until=CHECKS_SHARE, unless=absent, **environment)

    def tests(self) -> None:
        workers = ["-n", self.cores // 2] if self.cores >= 4 and find_spec("xdist") else []
        options = "-v", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.on_device", f"--on-device={self.device}"
        self.check("tests", "pytest", *options, *workers, *TESTS[self.device])

    def main_jobs(self) -> None:
        no_data = "" if self.data else "CWTORCH_DATA is not set"
        edits = Path(self.data or "", "edits", "migan_object", "pairs.csv")
        options = "--threshold", 0.02, "--mask-marks", "white", "--device", self.device, "--restart"
        self.check("demo", "cwtorch", "demo", "--out", self.folder / "demo")
        self.check("edits", "cwtorch", "audit", edits, *options, "--out", self.folder / "edits", unless=no_data)
        self.check("MNIST study", "examples.mnist", unless=no_data)

    def compile(self, first: int, step: int) -> None:
        suites = [f"{suite}:{only}" for suite, only in SUITES[self.device].items() if suite != "scoring"]
        self.check(f"compile {first + 1}", "benchmarks", *suites, "--device", self.device, "--compile", first, step)

    def benchmark(self) -> None:
        """A process for each suite, since a fault on the GPU ends every later launch of its process."""
        for suite, only in SUITES[self.device].items():
            options = "--device", self.device, "--kernels", "--seconds", 0.1, "--json", self.folder / f"{suite}.json"
            self.step(f"benchmark {suite}", _python("benchmarks", f"{suite}:{only}", *options), until=1)

    def everything(self) -> None:
        compilers = max(3 * self.cores // 8, 1)
        with ThreadPoolExecutor(self.cores) as pool:
            jobs = [pool.submit(job) for job in (self.self_check, self.tests, self.main_jobs)]
            jobs += [pool.submit(self.compile, first, compilers) for first in range(compilers)]
        for job in jobs:
            job.result()
        self.benchmark()

    def report(self) -> str:
        parts = []
        for outcome in self.outcomes:
            lines = outcome.log.read_text(errors="replace").splitlines()
            if outcome.name.startswith("benchmark"):
                parts.append("\n".join(line for line in lines if line.startswith("|")))
            if outcome.failed or outcome.name == "tests":
                parts.append("\n".join([f"The end of {outcome.log}:", *lines[-15 if outcome.failed else -1 :]]))
        steps = [f"| {each.name} | {each.status} | {each.seconds:.0f} |" for each in self.outcomes]
        return "\n\n".join([*parts, "\n".join(["| step | result | s |", "|---|---|---|", *steps])]) + "\n"


def _python(*arguments: object) -> list[str]:
    return [sys.executable, "-m", *map(str, arguments)]


def _status(command: list, output, seconds: float, environment: dict[str, str]) -> str:
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **streams, env=environment, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run", description=__doc__)
    parser.add_argument("--device", choices=list(SUITES), default="cuda", help="cpu rehearses the run at small sizes")
    parser.add_argument("--out", type=Path, default=Path("results/gpu"), help="the folder for logs and tables")
    parser.add_argument("--seconds", type=float, default=580, help="the time for everything")
    options = parser.parse_args()
    has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    run = Run(options.device, options.out, options.seconds)
    if options.device == "cuda" and subprocess.run([sys.executable, "-c", has_gpu]).returncode:
        sys.exit("This Python's torch sees no GPU. `make gpu OPTIONS='--device cpu'` rehearses the run without one.")
    options.out.mkdir(parents=True, exist_ok=True)
    run.everything()
    (options.out / "report.md").write_text(run.report())
    print(f"\n{run.report()}")
    sys.exit(any(outcome.failed for outcome in run.outcomes))
