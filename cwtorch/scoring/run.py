"""Auditing pairs that need not fit in memory."""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cwtorch.audit import Auditor
from cwtorch.checks import whole_number
from cwtorch.errors import InputError
from cwtorch.io.outputs import PathLike
from cwtorch.io.run_files import RUN_FILE
from cwtorch.scoring import stream
from cwtorch.scoring.batches import stacked
from cwtorch.scoring.beginning import ELSEWHERE, begin, same_run
from cwtorch.scoring.feed import Feed
from cwtorch.scoring.interrupts import interruptible
from cwtorch.scoring.metrics import Metrics
from cwtorch.scoring.plan import Run
from cwtorch.scoring.ranks import Ranks, launched
from cwtorch.scoring.results import Folder, Row, writing
from cwtorch.scoring.summary import Summary, summarize
from cwtorch.wording import first_few


def score(
    pairs: Any,
    auditor: Auditor,
    out: PathLike,
    *,
    free: str | None = None,
    metrics: str | Iterable[str] | None = None,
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
            A manifest's other columns, and the other scalars of a Dataset's first item, become columns of text.
        free: with "find", a pair that has no mask takes its largest changed area for the intended edit.
        metrics: further columns, from "psnr", "mse" and "ssim" over the protected pixels, and PIE-Bench's "pie_psnr",
            "pie_mse", "pie_ssim", "pie_lpips" and "pie_structure".
        device: by default a GPU, if there is one.
        workers: processes that read pairs. By default as many as help for `Pairs`, and none for other Datasets.
        part_size: rows in each Parquet part of a new run. A killed run loses only its unfinished parts.
        version: a name for the contents of a Dataset. Without one, resuming reads finished items again to see
            that they have not changed.
        restart: whether to discard the results in `out`. Other files there are kept.
        shard: whether processes under torchrun, srun or mpirun share the work. All must then make this call.

    Raises:
        InputError: `out` holds results of another auditor or other input, or another file under a name that the
            run needs; or a metric's network cannot be loaded. `out` is left as it was.
    """
    feed = Feed(pairs, auditor, version, free=free)
    with launched(Path(out), shard) as ranks:
        options: dict[str, Any] = {"device": device, "workers": workers, "part_size": part_size}
        return score_on_ranks(ranks, feed, Path(out), metrics=metrics, restart=restart, progress=progress, **options)


def score_on_ranks(
    ranks: Ranks,
    feed: Feed,
    out: Path,
    *,
    metrics: str | Iterable[str] | None,
    device: str | torch.device | None,
    workers: int | None,
    restart: bool,
    part_size: int | None = None,
    progress: bool = True,
    worded: Callable[[str], str] = str,
) -> Summary:
    """`score`, for a caller that needs to know afterwards whether it leads the other ranks.

    Args:
        worded: rewrites each row's error for those who will read it.
    """
    chosen, show = stream.chosen_device(device), progress and ranks.rank == 0
    workers = None if workers is None else whole_number("workers", workers, 0)  # before a restart discards anything
    measured = Metrics(metrics, chosen)
    run = _planned(feed, out, measured.names, part_size=part_size, processes=ranks.size, device=chosen)
    finished: list[int] = ranks.once(lambda: begin(out, run, feed.auditor, restart))
    written: list[int] = []

    def in_shares(parts: list[int], shares: list[int]) -> list[int]:
        return sorted(part for share in shares for part in parts[share :: ranks.size])

    def check(shares: list[int]) -> None:
        _check_unchanged(same_run(out, run), feed, in_shares(finished, shares), show)

    def audit(shares: list[int]) -> None:
        folder = Folder(out)
        mine = in_shares(sorted(set(folder.parts) - set(finished)), shares)
        mine = [part for part in mine if not folder.file(part).exists()]  # a task that died may have begun this share
        title = "Auditing" if ranks.size == 1 else f"Auditing ({len(shares)} of {ranks.size} shares)"
        done = folder.pairs_in(finished) if ranks.size == 1 else 0
        with stream.progress_bar(show, title, done + folder.pairs_in(mine), done) as bar:
            _audit(
                folder, feed, mine, metrics=measured, device=chosen, workers=workers, worded=worded, advance=bar.advance
            )
        written.extend(mine)
        if (
            0 in shares
            and (current := replace(folder.run, pairs=run.pairs, skipped=run.skipped)).text() != folder.run.text()
        ):
            with writing(out / RUN_FILE) as draft:  # the images have moved, or other files have come or gone
                draft.write_text(current.text(), encoding="utf-8")

    ranks.divide(check, audit)
    if feed.files is None and len(written) < len((folder := Folder(out)).parts):  # other processes wrote ids too
        ids: set[str] = set()
        for part in folder.parts:
            _claim(ids, (row["id"] for row in folder.read(part, ["id", "error"]).to_pylist() if row["error"] is None))
    return summarize(out)


def _audit(
    folder: Folder,
    feed: Feed,
    parts: list[int],
    *,
    metrics: Metrics,
    device: torch.device,
    workers: int | None,
    worded: Callable[[str], str],
    advance: Callable[[int], None],
) -> None:
    """Write each of `parts` once all its rows are in. `advance` is told the number of pairs in each batch."""
    positions = np.concatenate([np.arange(0), *(np.array(folder.positions(part)) for part in parts)])
    waiting: dict[int, list[Row]] = defaultdict(list)
    ids: set[str] = set()
    with interruptible() as check_interrupt:
        for rows in stream.rows(feed, positions, device, workers, metrics=metrics):
            check_interrupt()
            if feed.files is None:
                _claim(ids, (row["id"] for row in rows if "error" not in row))
            for row in rows:
                if "error" in row:
                    row["error"] = worded(row["error"])
                part = row["position"] // folder.run.part_size
                waiting[part].append(row)
                if len(waiting[part]) == len(folder.positions(part)):
                    folder.write(part, waiting.pop(part))
            advance(len(rows))


def _claim(ids: set[str], new: Iterable[str]) -> None:
    for each in new:
        if each in ids:
            raise InputError(f"pairs has a duplicate id, {each!r}. Give each pair its own id.")
        ids.add(each)


def _planned(
    feed: Feed, out: Path, metrics: list[str], *, part_size: int | None, processes: int, device: torch.device
) -> Run:
    auditor, files = feed.auditor, feed.files
    threshold = auditor.required_threshold()
    if metrics:
        feed.check_sources()
    size = min(max(-(-len(feed) // (8 * processes)), 16), 1024) if part_size is None else part_size
    where = None
    if files is not None:  # relative, so that the results and the images can move together
        paths = {name: _relative(path, out) for name, path in files.locations.items()}
        where = {"paths": paths, "options": files.options}
    own_roles, atlas, roles = feed.has_own_roles, auditor.atlas, auditor.roles
    grid = None if own_roles else roles.cells
    witnesses = first_few(atlas.names, 3)
    regions = "each pair's own" if own_roles else "{}×{} grid".format(*grid) if grid else len(roles)
    return Run(
        count=len(feed),
        part_size=whole_number("part_size", size, 1),
        auditor=auditor.fingerprint(),
        input=feed.fingerprint(),
        threshold=float(threshold),
        description=f"atlas: {atlas.kind} ({witnesses or 'unnamed'}); roles: {regions}; loss: {auditor.loss}; "
        f"exceptions: {auditor.exceptions}",
        grid=None if grid is None else list(grid),
        role_names=None if own_roles or grid else list(roles.names),
        pairs=where,
        probe=_probe(feed, device) if auditor.runs_user_code else None,
        id=secrets.token_hex(8),
        skipped=[] if files is None else [_relative(file, out) for file in files.skipped],
        metrics=metrics,
        extra_columns=feed.keep_extra_columns(metrics),
        free=feed.free,
        calibrated_on=auditor.calibrated_on,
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


def _check_unchanged(folder: Folder, feed: Feed, parts: list[int], progress: bool) -> None:
    total = folder.pairs_in(parts)
    with interruptible(), stream.progress_bar(progress and total > 0, "Checking finished pairs", total) as bar:
        for part in parts:
            for row in folder.read(part, ["position", "id", "stamp"]).to_pylist():
                if feed.stamp(row["position"]) != row["stamp"]:
                    raise InputError(
                        f"pair {row['id']!r} has changed since it was audited. To audit it and its neighbours again, "
                        f"delete {folder.file(part)}. Otherwise: {ELSEWHERE}"
                    )
            bar.advance(len(folder.positions(part)))
