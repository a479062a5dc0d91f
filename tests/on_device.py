"""A pytest plugin for `make gpu`: it keeps the tests that use one device, and skips those that lack a package."""

import pytest
from hypothesis import settings


def pytest_addoption(parser):
    parser.addoption("--on-device", choices=["cpu", "cuda"], default="cuda")


def pytest_sessionstart():
    """On a GPU nearly every random example compiles kernels of its own, for several seconds."""
    settings.register_profile("few", settings.default, max_examples=4)
    settings.load_profile("few")


def _uses(item, device):
    names = {"cuda": ("cuda", "triton"), "cpu": ("cpu", "numba")}[device]
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value in names for value in values):
        return True
    needs_gpu = any("GPU" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    takes_any_gpu = item.path.name in ("test_pipeline.py", "test_runs.py") and "cpu" not in map(str, values)
    return device == "cuda" and (needs_gpu or takes_any_gpu)


def pytest_collection_modifyitems(config, items):
    """The kernels' own tests go first, in case time runs out."""
    kept = [item for item in items if _uses(item, config.getoption("on_device"))]
    items[:] = sorted(kept, key=lambda item: {"kernels": 0, "scoring": 2}.get(item.path.parent.name, 1))


def _missing_package(error):
    """The name of a third party's package whose absence caused `error`, or None."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    ours = ("cwtorch", "tests", "benchmarks", "experiments", "examples")
    return error.name if error is not None and error.name and not error.name.startswith(ours) else None


def _skip_if_missing(report, call, node):
    if report.failed and call is not None and call.excinfo and (name := _missing_package(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"Skipped: needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_missing(report, getattr(report, "call", None), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_missing((yield), call, item)
