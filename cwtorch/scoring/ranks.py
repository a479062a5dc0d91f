"""The processes that a launcher started for one run, and how they divide it."""

import errno
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from cwtorch.errors import InputError
from cwtorch.io import outputs
from cwtorch.io.run_files import LOCK_FILE

PATIENCE = 20.0
"""Seconds from its own start for which a task waits for another to appear, before it takes that one's share."""
STORE_PATIENCE = 1800.0
"""Seconds for which a rank that cannot take another's share waits for it to appear."""
Work = Callable[[list[int]], None]
"""Does the shares with these numbers."""

_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
"""Inner launchers come first, since torchrun and mpirun are often started by Slurm."""
_SPECIAL_STEPS = 0xFFFFFFF0
"""Slurm's step numbers from here on are those of batch scripts and interactive shells."""
_ROUNDS = count()


def _number(*names: str) -> int | None:
    """The first of these environment variables that holds a whole number."""
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), None)


def _in_slurm_step() -> bool:
    step = _number("SLURM_STEP_ID", "SLURM_STEPID")
    return "SLURM_STEP_NUM_TASKS" in os.environ if step is None else step < _SPECIAL_STEPS


def local_rank() -> int | None:
    """This process's number among those on its host, if a launcher started it."""
    return _number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def local_size() -> int:
    """How many of the launcher's processes share the cores that this one may use."""
    if size := _number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        return size
    if sys.platform != "linux" or not _in_slurm_step():
        return 1
    if len(os.sched_getaffinity(0)) < (_number("SLURM_CPUS_ON_NODE") or 0):  # bound to cores of its own
        return 1
    return -(-(_number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1) // (_number("SLURM_STEP_NUM_NODES") or 1))


class Ranks:
    """One process alone, and the calls that each of several ranks makes, in this order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.leads = rank == 0
        """Whether this process speaks for the run. It is settled once `divide` returns."""

    def once(self, step: Callable[[], Any]) -> Any:
        """Run `step` in one process, and give its JSON result to all."""
        return step()

    def divide(self, *stages: Work) -> None:
        """Take each of the `size` shares through `stages`, and return when all are done."""
        for stage in stages:
            stage([0])


@contextmanager
def launched(folder: Path, shard: bool = True) -> Iterator[Ranks]:
    """The processes that the environment describes, for a run in `folder`."""
    rank, size, variable = 0, 1, ""
    for names in _RANKS if shard else ():
        own, total = (_number(name) for name in names)
        if own is not None and total is not None:
            rank, size, variable = own, total, names[0]
            break
    is_torchrun = variable == "RANK" and "TORCHELASTIC_RUN_ID" in os.environ
    if size <= 1:
        yield Ranks()
    elif rank >= size:
        raise InputError(f"{variable} is {rank}, but the launcher has only {size} processes. Mend the environment.")
    elif is_torchrun and _number("LOCAL_WORLD_SIZE") != size:  # on some file systems, locks hold within a host only
        yield _StoreRanks(rank, size)
    else:
        # A batch script is itself task 0 of SLURM_NTASKS, though Slurm has started no other.
        expects_others = variable != "SLURM_PROCID" or rank > 0 or _in_slurm_step()
        with _lock_file(folder) as file:
            if _has_locks(file):
                yield _LockRanks(rank, size, file, PATIENCE if expects_others else 0.0)
            elif is_torchrun:
                yield _StoreRanks(rank, size)
            elif not expects_others:
                yield Ranks()
            else:
                raise InputError(
                    f"{size} tasks cannot share {folder}, whose file system has no locks. Use another folder, start "
                    "the processes with torchrun, or start one task."
                )


@contextmanager
def _lock_file(folder: Path) -> Iterator[int]:
    folder.mkdir(parents=True, exist_ok=True)
    outputs.check_replaceable(folder / LOCK_FILE, outputs.starts_with(b'{"cwtorch_tasks"'))
    file = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield file
    finally:
        os.close(file)  # which releases every lock


@cache
def _store() -> Any:
    distributed: Any = torch.distributed
    # A rank that is done may wait for days; torchrun ends them all if one dies.
    store, _, _ = next(distributed.rendezvous("env://", timeout=timedelta(days=14)))
    return distributed.PrefixStore(f"cwtorch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class _StoreRanks(Ranks):
    """Ranks meet in torchrun's store. No process group is made, so a program that has its own is not disturbed."""

    def once(self, step: Callable[[], Any]) -> Any:
        store, turn = _store(), next(_ROUNDS)
        store.set(f"{turn}/{self.rank}", "")
        try:
            store.wait([f"{turn}/{rank}" for rank in range(self.size)], timedelta(seconds=STORE_PATIENCE))
        except torch.distributed.DistStoreError as error:
            raise InputError(
                f"not all {self.size} ranks called score within {STORE_PATIENCE:g} s. Call it on every rank, or pass "
                "shard=False."
            ) from error
        return self._run_and_sync(step if self.rank == 0 else lambda: None)

    def divide(self, *stages: Work) -> None:
        for stage in stages:
            self._run_and_sync(partial(stage, [self.rank]))

    def _run_and_sync(self, step: Callable[[], Any]) -> Any:
        """Run `step`, wait for all, and return rank 0's JSON result. A refusal is raised on every rank."""
        try:
            result = {"value": step()}
        except (InputError, OSError) as error:
            result = {"error": f"{error} (rank {self.rank})"}
        store, turn = _store(), next(_ROUNDS)
        store.set(f"{turn}/{self.rank}", json.dumps(result))
        results = [json.loads(store.get(f"{turn}/{rank}")) for rank in range(self.size)]
        store.set(f"{turn}/read/{self.rank}", "")
        if self.rank == 0:  # it may host the store, so it leaves last
            store.wait([f"{turn}/read/{rank}" for rank in range(self.size)])
        for each in results:
            if "error" in each:
                raise InputError(each["error"])
        return results[0]["value"]


_STATE, _PRESENCE, _SHARES = range(3)
"""The bytes of the lock file that stand for its contents, for the tasks that are at work, and for the first share."""


def _lock(file: int, byte: int, how: str) -> bool:
    """`wait` for a byte, `take` or `share` it if it is free, or `release` it."""
    import fcntl

    flags = {
        "wait": fcntl.LOCK_EX,
        "take": fcntl.LOCK_EX | fcntl.LOCK_NB,
        "share": fcntl.LOCK_SH | fcntl.LOCK_NB,
        "release": fcntl.LOCK_UN,
    }
    try:
        fcntl.lockf(file, flags[how], 1, byte)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


def _has_locks(file: int) -> bool:
    try:
        return _lock(file, _STATE, "wait") and _lock(file, _STATE, "release")
    except (ImportError, OSError):
        return False


def _polling() -> Iterator[None]:
    for attempt in count():
        yield
        time.sleep(min(0.02 * attempt, 2.0))


class _LockRanks(Ranks):
    """Tasks meet in a lock file in the result folder, which needs no address or port and works under any launcher.

    A task locks a share while it works on it, and the system releases the lock if it dies. Each does its own share,
    and then any that is neither done nor locked. So no task waits on one that has failed or never came.
    """

    def __init__(self, rank: int, size: int, file: int, patience: float) -> None:
        super().__init__(rank, size)
        self._file, self._deadline = file, time.monotonic() + patience

    @contextmanager
    def _state(self) -> Iterator[dict[str, Any]]:
        """The file's contents, to read and change. After an error the lock is held until the file is closed."""
        _lock(self._file, _STATE, "wait")
        before = os.pread(self._file, os.fstat(self._file).st_size, 0)
        try:
            state = json.loads(before)
        except ValueError:
            state = {}
        yield state
        if (after := json.dumps(state).encode()) != before:
            os.pwrite(self._file, after, 0)
            os.ftruncate(self._file, len(after))
        _lock(self._file, _STATE, "release")

    def once(self, step: Callable[[], Any]) -> Any:
        for _ in _polling():
            with self._state() as state:
                if _lock(self._file, _PRESENCE, "take"):  # nobody is at work, so this task is the first
                    state |= {"cwtorch_tasks": self.size, "result": step(), "arrived": [], "done": []}
                elif state.get("cwtorch_tasks") != self.size or self.rank in state["arrived"]:
                    continue  # the tasks of an earlier call or another job are still at work
                _lock(self._file, _PRESENCE, "share")
                _lock(self._file, _SHARES + self.rank, "take")
                state["arrived"].append(self.rank)
                break
        return state["result"]

    def divide(self, *stages: Work) -> None:
        self.leads = False
        for _ in _polling():
            with self._state() as state:
                left = sorted(set(range(self.size)) - set(state["done"]))
                if self.rank in left and self._take(self.rank):
                    shares = [self.rank]
                else:
                    due = left if time.monotonic() >= self._deadline else sorted(set(left) & set(state["arrived"]))
                    shares = list(filter(self._take, due))
            if not left:
                return
            if shares:
                for stage in stages:
                    stage(shares)
                self.leads |= 0 in shares
                with self._state() as state:
                    state["done"] += shares

    def _take(self, share: int) -> bool:
        return _lock(self._file, _SHARES + share, "take")
