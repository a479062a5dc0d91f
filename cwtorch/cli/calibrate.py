"""`cwtorch calibrate`: an auditor whose threshold comes from coherent pairs on disk, or from sources and a codec."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cwtorch.cli import options as shared
from cwtorch.errors import InputError

IMAGES = "With --codec: a folder or a manifest of sources. After --coherent SOURCES: the folder of their edits."
CODEC = (
    "Make the pairs by passing sources through an autoencoder (its name or folder, or a pipeline's) or jpeg:QUALITY. "
    "The defaults are then --atlas aligned --loss adaptive --coverage 0.95."
)
WAYS = (
    "Pass SOURCES --codec NAME, or pairs that are known to be right as --coherent SOURCES EDITS or --coherent MANIFEST."
)


def calibrate(
    images: Annotated[Path | None, typer.Argument(help=IMAGES)] = None,
    *,
    codec: Annotated[str | None, Option(metavar="NAME", help=CODEC)] = None,
    coherent: Annotated[
        Path | None, Option(help=f"Pairs known to be right, never an editor's output. {shared.PAIRS}")
    ] = None,
    out: Annotated[Path, Option(help="The auditor's file, such as auditor.safetensors.", dir_okay=False)],
    coverage: Annotated[
        float | None, Option(help="The share of coherent pairs, or units, to accept.", show_default="0.975")
    ] = None,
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
    """Set an auditor's threshold from coherent pairs, or from sources and the editor's codec, and save it."""
    if codec is not None and coherent is not None:
        raise InputError(f"--codec makes the pairs that --coherent names, so they do not go together. {WAYS}")
    first, edits = (coherent, images) if codec is None else (images, None)
    if first is None:
        raise InputError(f"there is nothing to calibrate on. {WAYS}")

    from cwtorch.audit.presets import LATENT_COVERAGE
    from cwtorch.io.outputs import check_output, saved
    from cwtorch.scoring.calibration import set_threshold

    if codec is not None:
        atlas, loss = atlas or "aligned", loss or "adaptive"
    if coverage is None:
        coverage = 0.975 if codec is None else LATENT_COVERAGE
    target = check_output(out, saved("auditor"), inputs=[first])
    reading = {"masks": masks, "labels": labels, "mask_marks": mask_marks, "resize": resize}
    files = shared.opened(first, edits, column, sources_only=codec is not None, value_range=value_range, **reading)
    auditor = shared.build_auditor(
        files, atlas, grid, border, ignore_saturated, loss=loss, exceptions=exceptions, free_margin=free_margin
    )
    used = set_threshold(files, auditor, coverage, codec=codec, device=device, workers=workers, say=typer.echo)
    auditor.save(target)
    for action, threshold in (auditor.action_thresholds or {}).items():
        typer.echo(f"Threshold of {action!r}: {threshold:.6g}")
    if not auditor.action_thresholds:
        typer.echo(f"Threshold: {auditor.threshold:.6g}")
    what = "pairs" if codec is None else f"round trips through {codec}"
    typer.echo(f"Calibrated on {used:,} {what} at coverage {coverage:g}, and saved to {out}")
