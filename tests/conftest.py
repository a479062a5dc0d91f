import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # workers that share cores spin on each other's OpenMP threads


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The longest file goes first. Meanwhile the other worker compiles the Numba kernels that both will need."""
    items.sort(key=lambda item: item.path.name != "test_triton.py")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if not os.environ.get("CWTORCH_DATA"):
        pytest.skip("needs the public data: set CWTORCH_DATA to its folder (docs/development.md)")
    return Path(os.environ["CWTORCH_DATA"])


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process; gives (exit code, stdout, stderr)."""
    from cwtorch.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cwtorch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run
