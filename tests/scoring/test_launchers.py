"""Tasks as Slurm starts them: forked processes with its variables, which share nothing but the result folder."""

import errno
import multiprocessing
import os
import signal
import socket
import sys

import pytest
import torch

import cwtorch as cw
from cwtorch.scoring import ranks, read_results, score

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")
PAIRS = 12


class Logged:
    """Pairs that note which task read them. Task `dies` is killed at its second part."""

    def __init__(self, log, dies=None):
        self.log, self.dies, self.image = log, dies, torch.rand(3, 8, 8)

    def __len__(self):
        return PAIRS

    def __getitem__(self, index):
        task = os.environ.get("SLURM_PROCID")
        if task == self.dies and index > 5:
            os.kill(os.getpid(), signal.SIGKILL)
        if index:  # every task looks at the first pair
            with self.log.open("a") as file:
                file.write(f"{task} {index}\n")
        return self.image, self.image.roll(index % 2, 2)

    def readers(self):
        return sorted((int(index), int(task)) for task, index in map(str.split, self.log.read_text().splitlines()))


def step(task, tasks=3):
    names = {"PROCID": task, "LOCALID": task, "NTASKS": tasks, "STEP_NUM_TASKS": tasks, "STEP_ID": 0, "JOB_ID": 7}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


@pytest.fixture
def launch(auditor, tmp_path):
    """Call `work` in one process for each environment, and give their exit codes."""
    score([(torch.rand(3, 8, 8),) * 2], auditor, tmp_path / "warm")

    def run(work, environments):
        def task(environment):
            os.environ.update(environment)
            try:
                sys.exit(work())
            except cw.InputError:
                sys.exit(2)

        processes = [multiprocessing.get_context("fork").Process(target=task, args=[each]) for each in environments]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
        return [process.exitcode for process in processes]

    return run


@pytest.fixture
def scoring(auditor, tmp_path):
    def work(pairs, **options):
        summary = score(pairs, auditor, tmp_path / "out", part_size=2, version="1", **options)
        assert (summary.count, summary.acceptance.hits) == (PAIRS, PAIRS // 2)

    return work


def test_tasks_share_the_work_and_each_call_restarts_once(launch, scoring, tmp_path):
    pairs = Logged(tmp_path / "log")
    assert launch(lambda: scoring(pairs) or scoring(pairs, restart=True), map(step, range(3))) == [0, 0, 0]
    assert pairs.readers() == [(index, index // 2 % 3) for index in range(1, PAIRS) for _ in range(2)]


@pytest.mark.parametrize(
    "more", [{}, {"SLURM_STEP_ID": "4294967290"}, {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}]
)
def test_one_task_in_a_larger_allocation_does_everything_without_waiting(launch, scoring, tmp_path, monkeypatch, more):
    monkeypatch.setattr(ranks, "PATIENCE", 1e6)
    pairs = Logged(tmp_path / "log")
    assert launch(lambda: scoring(pairs), [{"SLURM_PROCID": "0", "SLURM_NTASKS": "4", **more}]) == [0]
    assert pairs.readers() == [(index, 0) for index in range(1, PAIRS)]


@pytest.mark.parametrize("dies", [0, 2])
def test_the_others_finish_for_a_task_that_dies(launch, scoring, tmp_path, monkeypatch, dies):
    monkeypatch.setattr(ranks, "PATIENCE", 1e6)
    codes = launch(lambda: scoring(Logged(tmp_path / "log", str(dies))), map(step, range(3)))
    assert codes == [-signal.SIGKILL * (task == dies) for task in range(3)]


def test_a_task_finishes_for_those_that_never_come(launch, scoring, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "PATIENCE", 0.1)
    assert launch(lambda: scoring(Logged(tmp_path / "log")), [step(1)]) == [0]


def test_a_refusal_ends_every_task(launch, scoring, auditor, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "PATIENCE", 1e6)
    score([(torch.rand(3, 8, 8),) * 2], auditor, tmp_path / "out")
    assert launch(lambda: scoring(Logged(tmp_path / "log")), map(step, range(3))) == [2, 2, 2]
    assert len(read_results(tmp_path / "out")) == 1


def test_one_task_speaks_and_sets_the_exit_code(launch, folders, cli, tmp_path):
    command = ("audit", *folders(40), "--out", tmp_path / "out", "--threshold", 0.02, "--grid", 2, "--worst", 0)
    assert launch(lambda: cli(*command, "--fail-under", 0.9)[0], map(step, range(3))) == [1, 0, 0]
    assert read_results(tmp_path / "out").accepted.tolist() == [index % 3 != 0 for index in range(40)]
    assert (tmp_path / "out/report.html").exists()


def test_unrelated_processes_may_begin_one_folder_together(launch, scoring, tmp_path):
    """As the jobs of an array do, each of which takes itself for the only one."""
    assert launch(lambda: scoring(Logged(tmp_path / "log")), [step(0, 1)] * 3) == [0, 0, 0]


def torchrun(numbers, local_size):
    """Environments like those of `step`, with torchrun's variables above them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": str(local_size), **address}
    return [{**step(rank, 5), **shared, "RANK": str(rank)} for rank in numbers]


def test_torchrun_across_hosts_shares_the_work_without_locks(launch, scoring, tmp_path):
    pairs = Logged(tmp_path / "log")
    assert launch(lambda: scoring(pairs, restart=True), torchrun([0, 1], local_size=1)) == [0, 0]
    assert pairs.readers() == [(index, index // 2 % 2) for index in range(1, PAIRS)]
    assert not list((tmp_path / "out").glob("*.lock"))


@pytest.mark.parametrize(("local_size", "code"), [(2, 0), (1, 2)])
def test_a_call_on_rank_0_alone_does_not_hang(launch, scoring, tmp_path, monkeypatch, local_size, code):
    monkeypatch.setattr(ranks, "PATIENCE", 0.1)
    monkeypatch.setattr(ranks, "STORE_PATIENCE", 0.1)
    monkeypatch.setattr(ranks, "_store", torch.distributed.HashStore)
    assert launch(lambda: scoring(Logged(tmp_path / "log")), torchrun([0], local_size)) == [code]


def test_a_file_system_without_locks(launch, scoring, tmp_path, monkeypatch):
    def lockf(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.lockf", lockf)
    batch_script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    assert launch(lambda: scoring(Logged(tmp_path / "log")), [step(0), batch_script]) == [2, 0]
