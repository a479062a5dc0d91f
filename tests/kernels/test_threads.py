"""A launch finishes every row or raises, whatever signals and other threads do meanwhile."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import cwtorch as cw
from cwtorch_kernels.buffers import buffer
from cwtorch_kernels.jit import Launch, kernel
from cwtorch_kernels.threads import _thread, interrupted

MUCH = 1 << 24
FINISH, FAIL, HANG, HANG_ON_WORKERS = range(4)


@kernel
def visit(start, stop, scratch, visits, mode, main):
    own = buffer((scratch[1], 0), "int64:int64:1")
    own[0] = start
    if mode == FAIL and stop == len(visits):
        raise ValueError("the last row")
    if mode == HANG_ON_WORKERS and _thread() == main:
        while visits[0] + visits[1] + visits[2] == 0 and not interrupted():  # until a worker has a range
            pass
        return
    for row in range(start, stop):
        visits[row] += 1
    while mode >= HANG and not interrupted():
        pass
    visits[start] += own[0] != start or scratch[1] % 64


def run(mode, visits, work=MUCH, chunk=None, words=3):
    Launch(visit, len(visits), work, (words, 1), chunk)(visits, mode, threading.main_thread().ident)
    return visits


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    run(FINISH, np.zeros(1, int))
    yield
    torch.set_num_threads(before)


@contextmanager
def ctrl_c(after, handler=signal.default_int_handler):
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(after, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("count", [0, 1, 2, 10, 1001])
@pytest.mark.parametrize(("work", "chunk"), [(0, None), (MUCH, None), (MUCH, 1), (MUCH, 7), (1 << 40, None)])
def test_every_row_is_visited_once(count, work, chunk):
    assert run(FINISH, np.zeros(count, int), work, chunk).tolist() == [1] * count


def test_errors_reach_the_caller():
    with pytest.raises(ValueError, match="the last row"):
        run(FAIL, np.zeros(10, int))
    with pytest.raises(MemoryError):
        run(FINISH, np.zeros(10, int), words=1 << 58)
    with pytest.raises(TypeError, match="compiled kernel"):
        Launch(lambda start, stop: None, 10, MUCH)()


@pytest.mark.parametrize(("mode", "work"), [(HANG, 0), (HANG_ON_WORKERS, MUCH)])
def test_ctrl_c_ends_a_kernel_that_would_never_end(mode, work):
    with pytest.raises(KeyboardInterrupt), ctrl_c(after=0.01):
        run(mode, np.zeros(3, int), work)
    assert run(FINISH, np.zeros(3, int)).tolist() == [1, 1, 1]


def test_a_handler_may_launch_a_kernel_and_other_threads_carry_on():
    def handler(*_):
        raise SystemExit(run(FINISH, np.zeros(5, int)).sum())

    def bystander():
        while not over.wait(0.001):
            assert run(FINISH, np.zeros(50, int), chunk=1).all()

    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(bystander)
        try:
            with pytest.raises(SystemExit, match="5"), ctrl_c(0.01, handler):
                run(HANG, np.zeros(3, int))
        finally:
            over.set()
        other.result()


def test_an_interrupted_audit_gives_no_verdict():
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.1)
    source, edited = torch.rand(2, 6, 3, 200, 200)
    expected = auditor(source, edited).grade
    for step in range(40):
        with pytest.raises(KeyboardInterrupt), ctrl_c(after=step * 1e-4):
            for _ in range(1000):
                assert torch.equal(auditor(source, edited).grade, expected)


def test_python_threads_share_an_auditor():
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.1)
    batches = [torch.rand(2, 3, 3, side, side) for side in (24, 24, 300, 300)]
    expected = [auditor(*batch).grade for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        grades = list(pool.map(lambda batch: auditor(*batch).grade, 20 * batches))
    torch.testing.assert_close(grades, 20 * expected, rtol=0, atol=0)
