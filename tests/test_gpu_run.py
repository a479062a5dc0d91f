"""How `make gpu` keeps its steps apart."""

import sys

from benchmarks.gpu_run import Run


def test_no_step_hides_anothers_result(tmp_path):
    run = Run("cpu", tmp_path, seconds=600)
    for name, code, until in [
        ("endless", "import time; time.sleep(600)", 0.5 / 600),
        ("late", "pass", 0),
        ("wrong", "raise ValueError('the cause')", 1),
        ("ours is missing", "import cwtorch_absent", 1),
        ("needs a package", "import absent_solver", 1),
        ("benchmark", "print('| a row |')", 1),
    ]:
        run.step(name, [sys.executable, "-c", code], until=until)
    statuses = [outcome.status for outcome in run.outcomes]
    assert statuses == [*["OUT OF TIME"] * 2, *["FAILED"] * 2, "skipped from where it needs absent_solver", "ok"]
    assert [outcome.failed for outcome in run.outcomes] == [True] * 4 + [False] * 2
    assert "ValueError: the cause" in run.report()
    assert "| a row |" in run.report()
