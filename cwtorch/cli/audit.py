"""`cwtorch audit`: score pairs on disk into a result folder, and report on it."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from cwtorch.cli import options as shared
from cwtorch.cli.flags import with_flags
from cwtorch.errors import InputError

METRICS = (
    "Also measure psnr, mse or ssim outside the mask; or PIE-Bench's pie_psnr, pie_mse, pie_ssim, pie_lpips or "
    "pie_structure."
)
NO_THRESHOLD = """there is no threshold. Pass one of:
  --preset latent    for photographs from an editor that has an autoencoder, as Stable Diffusion does
  --auditor FILE     from `cwtorch calibrate SOURCES --codec NAME`, or from `cwtorch calibrate --coherent PAIRS`
  --threshold 0.02   the largest error to accept, for an editor that keeps the other pixels as they are"""
NO_MASKS = (
    "These pairs have no masks, so the intended edit counts as a fault too. If each edit changes one area, add "
    "--free find --restart. If you have masks, add them with --masks."
)
TOO_LARGE = (
    "Some edits change more than {:.0%} of the picture. If they are meant to, as when a background is replaced, give "
    "masks, or raise --max-free and add --restart. An editor that redraws everything leaves nothing to audit."
)


def audit(
    pairs: Annotated[Path, typer.Argument(help=shared.PAIRS)],
    edits: shared.Edits = None,
    *,
    out: Annotated[Path, Option(help="The result folder. A run that was begun there is resumed.", file_okay=False)],
    preset: Annotated[str | None, Option(metavar="latent", help="An auditor that is calibrated already.")] = None,
    auditor: Annotated[Path | None, Option(help="A saved auditor, as `cwtorch calibrate` writes.")] = None,
    threshold: Annotated[float | None, Option(help="Without --auditor: the largest grade to accept.")] = None,
    free: Annotated[str | None, Option(metavar="find", help="With no mask, excuse the largest changed area.")] = None,
    fail_under: Annotated[float | None, Option(metavar="RATE", help="Exit with 1 if acceptance is lower.")] = None,
    metrics: Annotated[list[str] | None, Option(help=METRICS, metavar="NAME,...")] = None,
    csv: shared.Csv = None,
    report: Annotated[bool, Option(help="Write report.html into the result folder.")] = True,
    worst: shared.Worst = 6,
    restart: Annotated[bool, Option("--restart", help="Discard the results in --out first.")] = False,
    device: shared.Device = None,
    workers: shared.Workers = None,
    atlas: shared.AtlasSpec = None,
    grid: shared.Grid = None,
    loss: shared.Loss = None,
    exceptions: shared.Exceptions = None,
    free_margin: shared.FreeMargin = None,
    max_free: shared.MaxFree = None,
    border: shared.Border = None,
    ignore_saturated: shared.IgnoreSaturated = False,
    masks: shared.Masks = None,
    mask_marks: shared.MaskMarks = None,
    labels: shared.Labels = None,
    column: shared.Columns = None,
    resize: shared.Resize = False,
    value_range: shared.ValueRange = None,
) -> None:
    """Audit edited images against their sources, and write the results and a report."""
    settings = {"threshold": threshold, "loss": loss, "exceptions": exceptions}
    freeing = shared.given(free_margin=free_margin, max_free=max_free)
    design = {"atlas": atlas, "grid": grid, "border": border, "ignore_saturated": ignore_saturated or None, **settings}
    if auditor is None and preset is None and threshold is None:
        raise InputError(NO_THRESHOLD)
    if auditor is not None:
        _refuse_beside("auditor", design | {"preset": preset})
    elif preset is not None:
        _refuse_beside("preset", design | {"threshold": None})
    if free not in (None, "find"):
        raise InputError(f"--free was {free!r}. Pass --free find, or a folder of masks with --masks.")
    if max_free is not None and free is None:
        raise InputError("--max-free limits the area of --free find. Pass both, or neither.")
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise InputError(f"--fail-under was {fail_under:g}. Pass a share from 0 to 1, such as 0.95.")

    from cwtorch import scoring
    from cwtorch.audit import Auditor, Reason
    from cwtorch.io.outputs import check_output
    from cwtorch.scoring.feed import Feed
    from cwtorch.scoring.ranks import launched
    from cwtorch.scoring.report import report_target
    from cwtorch.scoring.results import is_exported
    from cwtorch.scoring.run import score_on_ranks

    if csv is not None:
        check_output(csv, is_exported, inputs=[pairs, auditor], planned=out)
    if report:
        report_target(out)
    files = shared.opened(
        pairs, edits, column, masks=masks, labels=labels, mask_marks=mask_marks, resize=resize, value_range=value_range
    )
    if auditor is not None:
        chosen = Auditor.load(auditor)
    elif preset is not None:
        chosen = Auditor.preset(preset, **shared.given(value_range=files.value_range))
    else:
        chosen = shared.build_auditor(files, atlas, grid, border, ignore_saturated, **settings)
    for name, value in shared.given(threshold=threshold, **freeing).items():
        setattr(chosen, name, value)
    feed = Feed(files, chosen, free=free)
    with launched(out) as ranks:
        try:
            summary = score_on_ranks(
                ranks, feed, out, metrics=metrics, device=device, workers=workers, restart=restart, worded=with_flags
            )
        except KeyboardInterrupt:
            if ranks.rank == 0:
                again = "the command again without --restart" if restart else "the same command again"
                typer.echo(f"Interrupted. Finished results are kept: run {again} to resume.", err=True)
            raise
        if not ranks.leads:  # with exit code 0, or torchrun would end the leader before it has written the report
            return
        typer.echo(summary)
        is_mostly_rejected = summary.errors < summary.count and not summary.passes(0.8)
        if is_mostly_rejected and chosen.loss.name == "adaptive" and not (free or files.has_masks):
            typer.echo(NO_MASKS)
        if summary.reasons[Reason.AREA_TOO_LARGE.text] or summary.reasons[Reason.CHANGED_EVERYWHERE.text]:
            typer.echo(TOO_LARGE.format(chosen.settings.max_free))
        if csv is not None:
            scoring.export_csv(out, csv)
        if report:
            typer.echo(f"Report: {scoring.write_report(out, files, chosen, worst=worst)}")
    if summary.errors == summary.count:
        raise InputError("no pair could be audited. Mend the cause above, and run again with --restart.")
    if fail_under is not None and not summary.passes(fail_under):
        cause = f"{summary.acceptance.hits:,} of {summary.rated:,} is under {fail_under:g}"
        typer.echo(f"Failed: {cause if summary.rated else 'every pair has nothing to audit'}.", err=True)
        raise typer.Exit(1)


def _refuse_beside(option: str, others: dict[str, Any]) -> None:
    if clash := next(iter(shared.given(**others)), None):
        raise InputError(f"--{option} already fixes --{clash.replace('_', '-')}. Pass one or the other.")
