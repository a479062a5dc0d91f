"""Checks values, then times the product and its peers in turns, so that drift hits them alike."""

import ctypes
import os
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

PRODUCT = "cwtorch"
FEWEST_SAMPLES, LONG_SECONDS = 3, 1.5
"""So that one pause is never the median, each gets this many samples, unless those so far have taken this long."""


@dataclass
class Contest:
    """One piece of work, done by the product and by others.

    `check(ours, theirs)` must raise unless each peer's result agrees with the product's. A floor, such as one
    read of the inputs, is timed but has no result to compare.
    """

    product: Callable[[], object]
    peers: dict[str, Callable[[], object]]
    check: Callable[[object, object], None] = torch.testing.assert_close
    floors: dict[str, Callable[[], object]] = field(default_factory=dict)

    @property
    def calls(self) -> dict[str, Callable[[], object]]:
        return {PRODUCT: self.product, **self.peers, **self.floors}


class MissingData(SystemExit):
    """It ends a study with its message, and makes a benchmark skip the case."""


def machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    wanted = {"torch", "torchvision", "numba", "triton", "scipy", "cvxpy", "pot", "scikit-learn"}
    versions = sorted({f"{d.name} {d.version}" for d in metadata.distributions() if d.name.lower() in wanted})
    software = ", ".join([f"Python {platform.python_version()}", *versions])
    return f"{name}, {torch.get_num_threads()} threads; {software}"


def public_data() -> Path:
    if not os.environ.get("CWTORCH_DATA"):
        raise MissingData("This needs the public data: set CWTORCH_DATA to its folder (docs/development.md).")
    return Path(os.environ["CWTORCH_DATA"])


def timed(call: Callable[[], object], device: torch.device) -> tuple[float, object]:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    result = call()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, result


def _resident(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(key)).split()[1])


def measured(call: Callable[[], object], device: torch.device) -> tuple[float, float, object]:
    """Seconds, peak bytes beyond those already held (NaN where unknown), and the result of one call."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        seconds, result = timed(call, device)
        return seconds, torch.cuda.max_memory_allocated(device) - before, result
    if sys.platform != "linux":
        seconds, result = timed(call, device)
        return seconds, float("nan"), result
    ctypes.CDLL(None).malloc_trim(0)  # or freed blocks would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    seconds, result = timed(call, device)
    return seconds, max(_resident("VmHWM") - before, 0), result


def in_kernels(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """One profiled call's seconds in kernels, and their number, copies aside. On a CPU they are torch's operators."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.type.upper())]) as profile:
        timed(call, device)
    on_device = getattr(torch.autograd.DeviceType, device.type.upper())
    durations = [
        event.duration_ns()
        for event in profile.profiler.kineto_results.events()  # `events()` takes seconds to arrange many into a tree
        if event.device_type() == on_device and not (event.is_user_annotation() or event.name().startswith("Memcpy"))
    ]
    return {"in_kernels": sum(durations) / 1e9, "launches": len(durations)}


def run(name: str, contest: Contest, device: torch.device, seconds: float, *, kernels: bool = False) -> list[dict]:
    """One row per contestant. Each gets about `seconds` of samples."""
    calls, ours, peaks, once = contest.calls, None, {}, {}
    for who, call in calls.items():
        once[who], peaks[who], result = measured(call, device)
        if who == PRODUCT:
            ours = result
        elif who in contest.peers:
            contest.check(ours, result)
        del result
        once[who], peaks[who], _ = measured(call, device)  # again, since the first call may have compiled something

    samples = {who: [once[who]] if once[who] > seconds else [] for who in calls}
    for turn in (0.25, 0.5, 0.75, 1.0):
        for who, call in calls.items():
            times = samples[who]
            while sum(times) < turn * seconds or (len(times) < turn * FEWEST_SAMPLES and sum(times) < LONG_SECONDS):
                times.append(timed(call, device)[0])

    rows = []
    for who, times in samples.items():
        low, median, high = np.quantile(times, [0.1, 0.5, 0.9])
        ratio = median / np.median(samples[PRODUCT])
        timing = {"p10": low, "median": median, "p90": high, "samples": len(times), "ratio": ratio}
        rows.append({"case": name, "who": who, **timing, "peak_bytes": peaks[who]})
        if kernels and (who == PRODUCT or median < 1):  # a slow peer is not worth another run
            rows[-1] |= in_kernels(calls[who], device)
    return rows


def line(row: dict) -> str:
    times = " | ".join(f"{1e3 * row[key]:.4g}" for key in ("median", "p10", "p90"))
    peak = row["peak_bytes"] / 2**20
    kernels = f" {1e3 * row['in_kernels']:.4g} | {row['launches']} |" if "launches" in row else ""
    return f"| {row['case']} | {row['who']} | {times} | {row['samples']} | {peak:.1f} | {row['ratio']:.2f} |{kernels}"


def header(kernels: bool) -> str:
    columns = ["case", "who", "median ms", "p10", "p90", "samples", "peak MiB", "time ÷ cwtorch's"]
    columns += ["ms in kernels", "launches"] if kernels else []
    return f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|"
