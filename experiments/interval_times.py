"""How long `confidence_bounds` and `cwtorch bounds` take, on small and large inputs."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import cwtorch as cw
from experiments.coupling_dual import bell

METHODS = "auto", "clopper-pearson", "dual"


def milliseconds(call):
    """The median of the calls that fit in half a second, after one that is not timed if it is short."""
    times = []
    while sum(times) < 0.5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * np.median(times[1:] or times)


def in_python():
    rng = np.random.default_rng(0)
    print(f"| query | relation | states | units an arm | batch | {' | '.join(METHODS)} |\n|{'---|' * 8}")
    for query, restriction, states, units, batch in [
        ("improvement", "none", 7, 50, 1),
        ("improvement", "none", 7, 50, 10_000),
        ("improvement", "none", 7, 1000, 10_000),
        ("improvement", "none", 7, 1_000_000, 1),
        ("improvement", "none", 300, 10_000, 1),
        ("improvement", "none", 3000, 100_000, 1),
        ("improvement", "monotone", 100, 10_000, 1),
        ("improvement", "band of 5", 1000, 1_000_000, 1),
        ("no-change", "none", 200, 10_000, 1),
        ("necessity", "none", 7, 1000, 1),
        ("necessity", "none", 300, 10_000, 1),
        ("mean-change", "none", 38, 2000, 1),
        ("mean-change", "none", 38, 2000, 1000),
        ("mean-change", "none", 1000, 20_000, 1),
        ("a random table", "none", 10, 1000, 1000),
        ("a random table", "none", 300, 10_000, 1),
    ]:
        relations = {"monotone": cw.Relation.monotone, "band of 5": lambda size: cw.Relation.band(size, 5)}
        relation = relations[restriction](states) if restriction in relations else None
        shift = 2 / states if restriction == "band of 5" else 0.1
        counts = [rng.multinomial(units - arm, bell(states, 0.45 + arm * shift), batch) for arm in (0, 1)]
        asked = *counts, rng.random((states, states)) if "random" in query else query, relation
        cells = []
        for method in METHODS:
            skipped = (method == "dual" and query == "necessity") or (method != "auto" and states > 1000)
            taken = skipped or milliseconds(lambda: cw.confidence_bounds(*asked, method=method))  # noqa: B023
            cells.append("–" if skipped else f"{taken:,.{int(taken < 10)}f}")
        print(f"| {query} | {restriction} | {states:,} | {units:,} | {batch:,} | {' | '.join(cells)} |", flush=True)


def command(sizes):
    rng = np.random.default_rng(0)
    print(f"\n| options | {' | '.join(f'{rows:,} rows' for rows in sizes)} |\n|{'---|' * (len(sizes) + 1)}")
    with tempfile.TemporaryDirectory() as folder:
        for rows in sizes:
            x, arm = rng.normal(size=(rows, 3)).round(3), rng.integers(2, size=rows)
            y = pd.Series(np.digitize(x[:, 0] + 0.5 * arm + 0.5 * rng.normal(size=rows), [-1, -0.3, 0.3, 1]))
            columns = {"arm": arm, "arms": arm + 2 * rng.integers(3, size=rows), "id": np.arange(rows) // 10, "y": y}
            columns |= {"gaps": y.mask(rng.random(rows) < 0.1), "a": x[:, 0], "b": x[:, 1], "c": x[:, 2]}
            pd.DataFrame(columns).to_csv(Path(folder, f"{rows}.csv"), index=False)
        for name, options in {
            "Two arms": "--treatment arm --outcome y",
            "Six arms, outcomes missing": "--treatment arms --outcome gaps",
            "`--cluster`": "--treatment arm --outcome y --cluster id",
            "`--covariates`, three": "--treatment arm --outcome y --covariates a,b,c",
        }.items():
            cells = []
            for rows in sizes:
                start, words = time.perf_counter(), ["bounds", str(Path(folder, f"{rows}.csv")), *options.split()]
                subprocess.run([sys.executable, "-m", "cwtorch", *words], check=True, stdout=subprocess.DEVNULL)
                cells.append(f"{time.perf_counter() - start:.1f}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", help="time the command on tables of these sizes instead")
    if sizes := parser.parse_args().rows:
        command(sizes)
    else:
        in_python()
