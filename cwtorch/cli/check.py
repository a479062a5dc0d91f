"""`cwtorch check`."""

import platform
from importlib import metadata
from typing import Annotated

import typer

from cwtorch import __version__
from cwtorch.errors import InputError


def check(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. By default the CPU and the first GPU.")
    ] = None,
) -> None:
    """Compare this machine's kernels with the plain-torch reference. Exits with 1 if any disagrees."""
    import torch

    from cwtorch_kernels import selfcheck
    from cwtorch_kernels.dispatch import backend_of

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if device is not None and device not in present:
        raise InputError(f"--device was {device!r}. This machine has {', '.join(present)}.")
    installed = {
        each.name: each.version for each in metadata.distributions() if each.name in ("torch", "numba", "triton")
    }
    versions = {"cwtorch": __version__, "Python": platform.python_version(), **dict(sorted(installed.items()))}
    typer.echo(", ".join(f"{name} {version}" for name, version in versions.items()))

    failures = 0
    for target in map(torch.device, present[:2] if device is None else [device]):
        cpu = f"{platform.machine()}, {torch.get_num_threads()} threads"
        typer.echo(
            f"\n{target} ({cpu if target.type == 'cpu' else torch.cuda.get_device_name(target)}): relative errors"
        )
        backend = backend_of(target)
        if backend is None:
            typer.echo("  Triton cannot be used, so these are plain torch's.")
        for problem in selfcheck.problems():
            try:
                with torch.cuda.device(target if target.type == "cuda" else -1):
                    (error, passed), cause = problem.errors(backend, target), ""
            except Exception as raised:  # a kernel that cannot be compiled or run must not hide the others
                error, passed, cause = torch.inf, False, f"\n{type(raised).__name__}: {raised}"
            failures += not passed
            typer.echo(f"  {'ok    ' if passed else 'FAILED'} {error:8.1e}  {problem.name}{cause}")
    typer.echo(
        f"\n{failures} kernels disagree with the reference." if failures else "\nAll kernels agree with the reference."
    )
    raise typer.Exit(1 if failures else 0)
