"""Auditing and calibrating over pairs that need not fit in memory."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cwtorch.audit import Auditor, calibration
from cwtorch.checks import whole_number
from cwtorch.errors import InputError
from cwtorch.scoring import stream
from cwtorch.scoring.batches import stacked
from cwtorch.scoring.feed import Feed
from cwtorch.scoring.results import AUDITOR_FILE, PARTS, RUN_FILE, Folder, Row, Run
from cwtorch.scoring.summary import Summary, deciding_grade, summarize
from cwtorch.scoring.team import Team
from cwtorch.storage import PathLike

_ELSEWHERE = "Use another --out folder, or discard the old results with --restart (restart=True in Python)."


def score(
    pairs: Any,
    auditor: Auditor,
    out: PathLike,
    *,
    device: str | torch.device | None = None,
    workers: int | None = None,
    part_size: int | None = None,
    version: str | None = None,
    restart: bool = False,
    shard: bool = True,
    progress: bool = True,
) -> Summary:
    """Audit every pair into the folder `out`, or finish the run that was begun there.

    A pair that cannot be read or audited becomes a row with its `error`.

    Args:
        pairs: a `Pairs`, the path of a manifest, or any Dataset of `(source, edited)` or of dicts with `source` and
            `edited`, and optionally `id`, `free`, `labels` or `roles`, `witnesses`, `action`, `unit` and `group`.
        device: by default a GPU, if there is one.
        workers: processes that read pairs. By default as many as help for `Pairs`, and none for other Datasets.
        part_size: rows in each Parquet part of a new run. A killed run loses only its unfinished parts.
        version: a name for the contents of a Dataset. Without one, resuming reads finished items again to see
            that they have not changed.
        restart: whether to discard the results in `out`.
        shard: whether processes under torchrun share the work. All must then make this call.

    Raises:
        InputError: `out` holds results of another auditor or other input. It is left as it was.
    """
    feed, team, path, device = Feed(pairs, auditor, version), Team(shard), Path(out), stream.chosen_device(device)
    run = _planned(feed, path, part_size, team.size, device)
    team.agree(lambda: _begin(path, run, auditor, restart) if team.rank == 0 else None)
    finished = team.agree(lambda: _same_run(path, run).finished())
    folder = Folder(path)
    team.agree(lambda: _check_unchanged(folder, feed, finished[team.rank :: team.size], progress and team.rank == 0))

    mine = sorted(set(folder.parts) - set(finished))[team.rank :: team.size]
    positions = np.concatenate([np.arange(0), *(np.array(folder.positions(part)) for part in mine)])
    waiting: dict[int, list[Row]] = defaultdict(list)
    ids: set[str] = set()
    title = "Auditing" if team.size == 1 else f"Auditing (1 of {team.size} processes)"
    done = sum(len(folder.positions(part)) for part in finished) if team.size == 1 else 0
    with stream.progress_bar(progress and team.rank == 0, title, done + len(positions), done) as bar:
        for rows in stream.rows(feed, positions, device, workers):
            if feed.files is None:
                _claim(ids, (row["id"] for row in rows if "error" not in row))
            for row in rows:
                part = row["position"] // folder.run.part_size
                waiting[part].append(row)
                if len(waiting[part]) == len(folder.positions(part)):
                    folder.write(part, waiting.pop(part))
            bar.advance(len(rows))
    team.agree(lambda: None)
    if feed.files is None and len(mine) < len(folder.parts):  # other processes wrote ids too
        ids.clear()
        for part in folder.parts:
            _claim(ids, (row["id"] for row in folder.read(part, ["id", "error"]).to_pylist() if row["error"] is None))
    return summarize(path)


def _claim(ids: set[str], new: Iterable[str]) -> None:
    for each in new:
        if each in ids:
            raise InputError(f"pairs has a duplicate id, {each!r}. Give each pair its own id.")
        ids.add(each)


def _planned(feed: Feed, out: Path, part_size: int | None, processes: int, device: torch.device) -> Run:
    auditor, files = feed.auditor, feed.files
    if auditor.threshold is None:
        raise InputError("this auditor has no threshold. Calibrate it first, or pass threshold=.")
    size = min(max(-(-len(feed) // (8 * processes)), 16), 1024) if part_size is None else part_size
    where = None
    if files is not None:  # relative, so that the results and the images can move together
        paths = {name: _relative(path, out) for name, path in files.locations.items()}
        where = {"paths": paths, "options": files.options}
    own_roles, atlas, roles = feed.has_own_roles, auditor.atlas, auditor.roles
    grid = None if own_roles else roles.cells
    witnesses = ", ".join(map(repr, atlas.names[:3])) + f" and {len(atlas.names) - 3} more" * (len(atlas.names) > 3)
    regions = "each pair's own" if own_roles else "{}×{} grid".format(*grid) if grid else len(roles)
    return Run(
        count=len(feed),
        part_size=whole_number("part_size", size, 1),
        auditor=auditor.fingerprint(),
        input=feed.fingerprint(),
        threshold=float(auditor.threshold),
        description=f"atlas: {atlas.kind} ({witnesses or 'unnamed'}); roles: {regions}; loss: {auditor.loss}; "
        f"exceptions: {auditor.exceptions}",
        grid=None if grid is None else list(grid),
        role_names=None if own_roles or grid else list(roles.names),
        pairs=where,
        probe=_probe(feed, device) if auditor.runs_user_code else None,
    )


@torch.no_grad()
def _probe(feed: Feed, device: torch.device) -> list[float] | None:
    """Each witness's mean cost on the first usable pair. A fingerprint cannot see into callables, but this can."""
    for position in range(min(len(feed), 16)):
        if (pair := feed.read(position)).arrays:
            with suppress(InputError):
                source, edited, options = next(stacked([[pair]])).to(device).call(feed.auditor)
                costs = feed.auditor.costs(source, edited, roles=options["roles"])
                return costs[0].mean(1).nan_to_num(-1, -1).tolist()
    return None


def _relative(path: str, out: Path) -> str:
    try:
        return Path(os.path.relpath(path, out.resolve())).as_posix()
    except ValueError:  # another drive
        return path


def _begin(path: Path, run: Run, auditor: Auditor, restart: bool) -> None:
    Folder.create(path, run, restart)
    _same_run(path, run)
    (path / PARTS).mkdir(exist_ok=True)
    if not (path / AUDITOR_FILE).exists():
        auditor.save(path / AUDITOR_FILE)


def _same_run(path: Path, run: Run) -> Folder:
    if not (path / RUN_FILE).exists():
        raise InputError(f"this host cannot see {path / RUN_FILE}. Put --out on storage that all hosts share.")
    folder = Folder(path)
    if (old := folder.run).auditor != run.auditor:
        raise InputError(
            f"{path} holds results of another auditor ({old.description}; threshold {old.threshold:g}). {_ELSEWHERE}"
        )
    if old.input != run.input:
        counts = f"{old.count:,} pairs then, {run.count:,} now" if old.count != run.count else "as many pairs"
        raise InputError(
            f"{path} holds results for other input ({counts}): the ids, paths or reading options differ. {_ELSEWHERE}"
        )
    if old.probe and run.probe and not np.allclose(old.probe, run.probe, rtol=1e-3, atol=1e-4):
        raise InputError(f"the atlas's transforms, or the first pair, changed since {path} was begun. {_ELSEWHERE}")
    return folder


def _check_unchanged(folder: Folder, feed: Feed, parts: list[int], progress: bool) -> None:
    total = sum(len(folder.positions(part)) for part in parts)
    with stream.progress_bar(progress and total > 0, "Checking finished pairs", total) as bar:
        for part in parts:
            for row in folder.read(part, ["position", "id", "stamp"]).to_pylist():
                if feed.stamp(row["position"]) != row["stamp"]:
                    raise InputError(
                        f"pair {row['id']!r} has changed since it was audited. To audit it and its neighbours again, "
                        f"delete {folder.file(part)}. Otherwise: {_ELSEWHERE}"
                    )
            bar.advance(len(folder.positions(part)))


def calibrate(
    pairs: Any,
    auditor: Auditor,
    coverage: float = 0.975,
    *,
    device: str | torch.device | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Auditor:
    """`Auditor.calibrate` over `pairs` that are known to be coherent, in any form that `score` takes.

    It calibrates per unit and per action if the pairs have them, and returns `auditor`.

    Raises:
        InputError: a pair is unreadable or invalid, or there are too few. The auditor is then unchanged.
    """
    share, feed = calibration.checked_coverage(coverage), Feed(pairs, auditor, version="")
    feed.auditor = raw = copy.copy(auditor)
    raw.threshold, raw.action_thresholds = 0.0, None
    grades: list[float] = []
    units: list[Any] = []
    requests: list[str] = []
    with stream.progress_bar(progress, "Calibrating", len(feed)) as bar:
        for rows in stream.rows(feed, np.arange(len(feed)), stream.chosen_device(device), workers, diagnostics=False):
            for row in rows:
                grade = deciding_grade(row) if row["valid"] else np.inf
                if grade == np.inf:
                    cause = row.get("error") or "it holds NaN, or has no more audited roles than exceptions."
                    raise InputError(f"coherent pair {row['id']!r} cannot be used: {cause}")
                if row.get("unit", "") is None:
                    raise InputError(f"coherent pair {row['id']!r} has no unit. Give one to every pair, or to none.")
                grades.append(grade)
                units += [row["unit"]] if "unit" in row else []
                requests += [row["action"]] if "requested" in row else []
            bar.advance(len(rows))
    if requests and not feed.actions:
        raise InputError("calibration by action needs named witnesses. Use cw.atlas.stored(names).")
    found = calibration.thresholds(grades, units, [feed.indices[action] for action in requests], feed.actions, share)
    auditor.threshold, auditor.action_thresholds = found
    return auditor
