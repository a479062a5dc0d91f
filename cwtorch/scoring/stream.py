"""Decodes and audits pairs in worker processes, and hands back their rows."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich import progress as bars
from rich.console import Console
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from cwtorch.checks import whole_number
from cwtorch.devices import usable_device
from cwtorch.io import jpeg
from cwtorch.scoring import pipeline
from cwtorch.scoring.batches import StackedPairs, audit_rows, stacked
from cwtorch.scoring.feed import Feed, Pair
from cwtorch.scoring.metrics import Metrics
from cwtorch.scoring.ranks import local_rank, local_size
from cwtorch.scoring.results import Row

STRIP = 512
"""The most consecutive pairs that one worker takes at a time."""
MOST_WORKERS = 32
MOST_READERS = 6
"""Enough workers to feed a GPU that does the decoding. Each further one would only add its start to the run."""
WORKER_BYTES, PAIR_BYTES = 32 << 20, 64 << 10
"""Decoded bytes that repay the start of a worker, and the bytes that cost as much as opening a pair's files."""


def chosen_device(device: str | torch.device | None) -> torch.device:
    """By default, and for plain "cuda", the GPU that a launcher gave this process."""
    device, rank = device or ("cuda" if torch.cuda.is_available() else "cpu"), local_rank()
    if str(device) == "cuda" and rank is not None:
        device = f"cuda:{rank % max(torch.cuda.device_count(), 1)}"
    return usable_device(device)  # with its index, since other threads do not share this one's current device


def _default_workers(feed: Feed, positions: NDArray[np.int64], first: Pair) -> int:
    # A user's Dataset may hold a model or a connection, which a forked process cannot use.
    if feed.files is None:
        return 0
    pairs, pair_bytes, most = len(positions), sum(each.nbytes for each in first.arrays.values()), MOST_WORKERS
    if first.jpegs is not None:
        pair_bytes += 2 * math.prod(first.jpegs.shape)
        sample = (feed.read(position, encoded=True) for position in positions[:: pairs // 8 + 1].tolist())
        if all(pair.jpegs is not None and pair.arrays.keys() <= {"action"} for pair in sample):
            most = MOST_READERS
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = cores // local_size()
    cost = WORKER_BYTES * (1 if sys.platform == "linux" else 64)  # elsewhere, each worker imports torch anew
    workers = min(share, most, pairs, pairs * (pair_bytes + PAIR_BYTES) // cost)
    return workers if workers > 1 else 0


class _Work(IterableDataset[StackedPairs]):
    """A worker that can `audit` does so with what it decoded, and no image leaves it. Others send their batches on."""

    def __init__(
        self, feed: Feed, positions: NDArray[np.int64], audit: Callable[[StackedPairs], list[Row]] | None, encoded: bool
    ) -> None:
        self.feed, self.positions, self.audit, self.encoded = feed, positions, audit, encoded

    def __iter__(self) -> Iterator[StackedPairs]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        turns = max(-(-len(self.positions) // (STRIP * workers)), 1 if info is None or self.audit is None else 2)
        strips = np.array_split(self.positions, turns * workers)[worker::workers]
        read = partial(self.feed.read, encoded=self.encoded)
        # The memory of a batch is used again for the next, so it is copied now, straight to where it is sent from.
        copied = Tensor.clone if info is None else Tensor.share_memory_
        for batch in stacked(map(read, strip.tolist()) for strip in strips):
            if self.audit is not None:
                yield StackedPairs(self.audit(batch), {})
            else:
                yield batch._replace(tensors={name: copied(tensor) for name, tensor in batch.tensors.items()})


def is_pipelined(device: torch.device) -> bool:
    """Whether this process audits what the workers read. That route runs on any device, but on a CPU it is slower."""
    return device.type != "cpu"


def rows(
    feed: Feed,
    positions: NDArray[np.int64],
    device: torch.device,
    workers: int | None,
    diagnostics: bool = True,
    metrics: Metrics | None = None,
) -> Iterator[list[Row]]:
    """The rows of `positions`, a batch at a time and roughly in order."""
    workers = None if workers is None else whole_number("workers", workers, 0)
    if not len(positions):
        return
    pipelined = is_pipelined(device)
    decoder = jpeg.decoder_for(device) if pipelined and feed.files is not None else None
    stages = pipeline.Pipeline(feed, device, decoder, diagnostics, metrics)
    audit = None if pipelined else partial(audit_rows, feed.auditor, diagnostics=diagnostics, metrics=metrics)
    # The first pair loads the kernels, which forked workers then inherit.
    first = feed.read(int(positions[0]), encoded=decoder is not None)
    batch = next(stacked([[first]]))
    yield (audit or stages.audit_now)(batch)
    if workers is None:
        workers = _default_workers(feed, positions[1:], first)
    del first, batch
    loader = DataLoader(
        _Work(feed, positions[1:], audit, encoded=decoder is not None),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=1 if workers and pipelined else None,  # waiting batches fill shared memory
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),  # or the loader would draw from the user's random state
        in_order=not workers,
    )
    yield from stages.audit_all(loader) if pipelined else (batch.rows for batch in loader)


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def progress_bar(show: bool, title: str, total: int, done: int = 0) -> Iterator["_Bar"]:
    """A bar on standard error, if that is a terminal. It has no thread, which a fork could catch holding a lock."""
    console = Console(stderr=True)
    columns = (title, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(elapsed_when_finished=True))
    options: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with bars.Progress(*columns, console=console, disable=not (show and console.is_terminal), **options) as progress:
        yield _Bar(progress, progress.add_task("", total=total, completed=done))


class _Bar:
    def __init__(self, progress: bars.Progress, task: bars.TaskID) -> None:
        self._progress, self._task, self._drawn = progress, task, 0.0

    def advance(self, pairs: int) -> None:
        self._progress.advance(self._task, pairs)
        if (now := self._progress.get_time()) > self._drawn + 0.2:
            self._progress.refresh()
            self._drawn = now
