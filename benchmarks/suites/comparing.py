"""Comparing result folders, against the script that pandas and SciPy allow, and against reading the parts alone.

`python -m benchmarks.suites.comparing command` times the whole command instead, and gives its peak memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import stats

import cwtorch as cw
from benchmarks.harness import Contest
from cwtorch.scoring.beginning import begin
from cwtorch.scoring.plan import Run
from cwtorch.scoring.results import Folder

METRICS, THRESHOLD, PART_SIZE, GROUPS = ["psnr", "mse", "ssim"], 0.02, 1024, 10


def lists(flags):
    return pa.ListArray.from_arrays(np.r_[0, flags.sum(1).cumsum()], flags.nonzero()[1].astype(np.int32))


def write_runs(root, editors, count):
    """Made-up rows, in parts as `score` cuts them: 10 groups, units of 1 to 4 pairs, and 16 roles."""
    random, auditor = np.random.default_rng(0), cw.Auditor(cw.atlas.identity(), cw.grid(4), threshold=THRESHOLD)
    units, hardness = np.repeat(np.arange(count), random.integers(1, 5, count))[:count], random.lognormal(0, 0.5, count)
    common = {
        "id": np.char.mod("images/%08d", np.arange(count)),
        "unit": units.astype(str),
        "group": (units % GROUPS).astype(str),
        "position": np.arange(count),
        "source_checksum": random.integers(0, 1 << 32, count),
        "valid": np.ones(count, bool),
        "audited": random.random(count),
    }
    about = {"grid": [4, 4], "role_names": None, "pairs": None, "probe": None, "metrics": METRICS}
    for editor in range(editors):
        costs = (0.008 + 0.0005 * editor) * hardness[:, None] * random.lognormal(0, 0.3, (count, 16))
        grade, mse = costs.max(1), (costs**2).mean(1)
        columns = common | {"grade": grade, "local": grade, "accepted": grade <= THRESHOLD, "changed": costs[:, 0]}
        columns |= {"mse": mse, "psnr": -10 * np.log10(mse), "ssim": 1 - grade, "blocked": lists(costs > THRESHOLD)}
        columns["certificate"] = lists(costs >= np.maximum(grade, THRESHOLD)[:, None])
        run = Run(count, PART_SIZE, auditor.fingerprint(), "", THRESHOLD, "", id=str(editor), **about)
        begin(root / str(editor), run, auditor, restart=False)
        folder = Folder(root / str(editor))
        table = pa.table({name: columns.get(name, pa.nulls(count)) for name in folder.schema.names}).cast(folder.schema)
        for part in folder.parts:
            folder.write_table(part, table.slice(part * PART_SIZE, PART_SIZE))
    return {str(editor): root / str(editor) for editor in range(editors)}


def contest(editors, count, device):
    scratch = tempfile.TemporaryDirectory()
    folders, measures = write_runs(Path(scratch.name), editors, count), ["accepted", "grade", *METRICS]

    def product(scratch=scratch):  # holds the files for as long as the contest lives
        both = cw.scoring.compare(folders)
        return both.table["mean"].to_numpy(), both.pairs["difference"].to_numpy()

    def read():
        columns = ["id", "unit", "group", *measures]
        return [pd.read_parquet(folder / "parts", columns=columns) for folder in folders.values()]

    def script():
        """It checks nothing, and takes plain t intervals over the units' means."""
        frames = [frame.set_index("id").astype({"accepted": float}) for frame in read()]
        frames = [frame.loc[frames[0].index] for frame in frames]
        means, differences, of_units = [], [], []
        for frame in frames:
            by_unit = frame.groupby(["group", "unit"])[measures].mean()
            by_unit.groupby("group").sem(), by_unit.sem()
            means += [*frame[measures].mean(), *frame.groupby("group")[measures].mean().to_numpy().ravel()]
            of_units.append((by_unit.to_numpy(), frame[measures].mean()))
        for (first, first_mean), (second, second_mean) in combinations(of_units, 2):
            stats.ttest_rel(first, second).confidence_interval()
            differences += list(first_mean - second_mean)
        return means, differences

    def check(ours, theirs):
        for own, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(own, other, atol=1e-9)

    return Contest(product, {"pandas and SciPy": script}, check, {"reading the parts with pandas": read})


CASES = {
    "compare: 6 editors of 700 rows": partial(contest, 6, 700),
    "compare: 20 editors of 100,000 rows": partial(contest, 20, 100_000),
}


def whole_command(folders, out):
    """Seconds and peak resident bytes of `cwtorch compare`, imports included, writing every kind of file."""
    files = [f"--{kind}={out / kind}" for kind in ("csv", "pairs-csv", "markdown", "latex", "json", "html")]
    start = time.perf_counter()
    command = [sys.executable, "-m", "cwtorch", "compare", *folders, *files]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    if sys.argv[1:] != ["command"]:
        sys.exit("Pass command.")
    with tempfile.TemporaryDirectory() as scratch:
        seconds, peak = whole_command(write_runs(Path(scratch), 20, 100_000).values(), Path(scratch))
    print(f"20 editors of 100,000 rows: {seconds:.1f} s, peak {peak / 2**20:.0f} MiB")
