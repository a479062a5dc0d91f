"""`cwtorch calibrate`: an auditor whose threshold comes from coherent pairs on disk."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cwtorch.cli import _scoring as shared


def calibrate(
    edits: shared.Edits = None,
    *,
    coherent: Annotated[Path, Option(help=f"Pairs known to be right, never an editor's output. {shared.PAIRS}")],
    out: Annotated[Path, Option(help="The auditor's file, such as auditor.safetensors.", dir_okay=False)],
    coverage: Annotated[float, Option(help="The share of coherent pairs, or units, to accept.")] = 0.975,
    device: shared.Device = None,
    workers: shared.Workers = None,
    atlas: shared.AtlasSpec = None,
    grid: shared.Grid = None,
    loss: shared.Loss = None,
    exceptions: shared.Exceptions = None,
    free_margin: shared.FreeMargin = None,
    border: shared.Border = None,
    ignore_saturated: shared.IgnoreSaturated = False,
    masks: shared.Masks = None,
    mask_marks: shared.MaskMarks = None,
    labels: shared.Labels = None,
    column: shared.Columns = None,
    resize: shared.Resize = False,
    value_range: shared.ValueRange = None,
) -> None:
    """Set an auditor's threshold from pairs that are known to be coherent, and save it."""
    from cwtorch.io.outputs import check_output, saved
    from cwtorch.scoring.calibration import set_threshold

    target = check_output(out, saved("auditor"), inputs=[coherent])
    reading = {"masks": masks, "labels": labels, "mask_marks": mask_marks, "resize": resize}
    files = shared.opened(coherent, edits, column, value_range=value_range, **reading)
    auditor = shared.designed(
        files, atlas, grid, border, ignore_saturated, loss=loss, exceptions=exceptions, free_margin=free_margin
    )
    used = set_threshold(files, auditor, coverage, device=device, workers=workers, say=typer.echo)
    auditor.save(target)
    for action, threshold in (auditor.action_thresholds or {}).items():
        typer.echo(f"Threshold of {action!r}: {threshold:.6g}")
    if not auditor.action_thresholds:
        typer.echo(f"Threshold: {auditor.threshold:.6g}")
    typer.echo(f"Calibrated on {used:,} pairs at coverage {coverage:g}, and saved to {out}")
