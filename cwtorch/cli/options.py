"""The options that `audit` and `calibrate` share, and what they mean."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from cwtorch.errors import InputError
from cwtorch.wording import first_few

if TYPE_CHECKING:
    from cwtorch.atlas import Atlas
    from cwtorch.audit import Auditor
    from cwtorch.scoring import Pairs

PAIRS = "A folder of sources; a CSV, JSONL or Parquet manifest; or PIE-Bench's mapping_file.json."
ATLASES = (
    "identity, shifts:RADIUS, rotations:DEGREES,..., stored, aligned, aligned:MAX_DRIFT,MAX_TONE, mixtures, gain-bias, "
    "or gain-bias+ one of the first four"
)
LOSSES = "rmse, mae, max, dssim (structural dissimilarity), adaptive (scaled to a codec's error), or features:MODEL."


def _reading(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Reading the pairs")


def _design(text: str, default: str) -> Any:
    return Option(help=text, show_default=default, rich_help_panel="The auditor")


Edits = Annotated[Path | None, typer.Argument(help="The folder of edits, after a folder of sources or a mapping file.")]
Masks = Annotated[Path | None, _reading("A folder of masks of the edited areas, matched by stem.")]
Labels = Annotated[Path | None, _reading("A folder of label maps, whose segments replace the grid.")]
Columns = Annotated[list[str] | None, _reading("A manifest's own name for a field; may be repeated.", "FIELD=NAME")]
MaskMarks = Annotated[str | None, _reading("The colour of the edited area in masks.", "white|black|alpha")]
Resize = Annotated[bool, _reading("Stretch or crop a pair's other files to the size of its edit.")]
ValueRange = Annotated[tuple[float, float] | None, _reading("Black and white in 16-bit files.", "LOW HIGH")]
AtlasSpec = Annotated[str | None, _design(f"The witnesses: {ATLASES}.", "identity")]
Grid = Annotated[str | None, _design("The protected regions, as ROWSxCOLUMNS.", "4x4; 8x8 with the adaptive loss")]
Loss = Annotated[str | None, _design(LOSSES, "rmse")]
Exceptions = Annotated[int | None, _design("Regions that may fail.", "0")]
FreeMargin = Annotated[int | None, _design("Pixels by which masks are grown.", "0")]
MaxFree = Annotated[float | None, _design("With --free find: the largest share that the edit may take.", "0.5")]
Border = Annotated[str | None, _design("What warps bring in from outside: ignore, or fill with black.", "ignore")]
IgnoreSaturated = Annotated[bool, _design("With gain-bias or mixtures: leave out clipped highlights.", "no")]
Device = Annotated[str | None, Option(help="cpu or cuda.", show_default="a GPU if there is one")]
Workers = Annotated[int | None, Option(help="Processes that decode.", show_default="one per core")]
Worst = Annotated[int, Option(min=0, max=100, help="Pairs that the report shows.")]
Csv = Annotated[Path | None, Option(help="Also export every row to this CSV file.", dir_okay=False)]


def opened(
    pairs: Path, edits: Path | None, column: list[str] | None, *, sources_only: bool = False, **options: Any
) -> "Pairs":
    from cwtorch.scoring import Pairs
    from cwtorch.scoring.sources import Sources

    columns = {}
    for mapping in column or ():
        field, _, name = mapping.partition("=")
        if not name:
            raise InputError(f"--column was {mapping!r}. Pass FIELD=NAME, such as edited=target_img.")
        columns[field.strip()] = name.strip()
    found = (Sources if sources_only else Pairs)(pairs, edits, columns=columns, **options)
    if found.ignored_columns:
        typer.echo(f"Columns that the audit does not use: {first_few(found.ignored_columns, 30)}", err=True)
    return found


def _atlas(spec: str, border: Any, ignore_saturated: bool, pairs: "Pairs") -> "Atlas":
    from cwtorch import atlas

    if match := re.fullmatch(r"gain-bias(?:\+(.+))?", spec):
        base = _atlas(match[1], border, False, pairs) if match[1] else None
        return atlas.gain_bias(base, ignore_saturated=ignore_saturated)
    if spec == "mixtures":  # without witness columns, the run says that they are needed
        return atlas.mixtures(len(pairs.witness_names) or 2, ignore_saturated=ignore_saturated)
    if ignore_saturated:
        raise InputError(f"--ignore-saturated goes with gain-bias or mixtures, and --atlas was {spec!r}. Leave it out.")
    kind, _, argument = spec.partition(":")
    try:
        values = [float(value) for value in argument.split(",")] if argument else []
    except ValueError:
        kind, values = "", []
    if kind == "identity" and not values:
        return atlas.identity()
    if kind == "shifts" and re.fullmatch(r"\d*", argument):
        return atlas.shifts(int(argument or 1), border=border)
    if kind == "rotations" and values:
        return atlas.rotations(values, border=border)
    if kind == "aligned" and len(values) <= 2:
        if border != "ignore":
            raise InputError("the aligned atlas never audits what a warp brings in from outside. Leave out --border.")
        return atlas.aligned(*values)
    if kind == "stored" and not values:
        return atlas.stored(pairs.witness_names or None)
    raise InputError(f"--atlas was {spec!r}. Pass {ATLASES}; for example shifts:2 or rotations:-10,0,10.")


def build_auditor(
    pairs: "Pairs", atlas: str | None, grid: str | None, border: str | None, ignore_saturated: bool, **settings: Any
) -> "Auditor":
    """The auditor that the options describe. A setting that is None keeps its default."""
    import cwtorch.audit as audit

    default_grid = "8" if settings.get("loss") == "adaptive" else "4"
    if not (cells := re.fullmatch(r"(\d+)(?:[xX×](\d+))?", grid or default_grid)):
        raise InputError(f"--grid was {grid!r}. Pass rows and columns, such as 4x4.")
    roles = audit.grid(int(cells[1]), int(cells[2] or cells[1]))
    witnesses = _atlas(atlas or "identity", border or "ignore", ignore_saturated, pairs)
    return audit.Auditor(witnesses, roles, **given(**settings, value_range=pairs.value_range))


def given(**options: Any) -> dict[str, Any]:
    """The options that the user has set."""
    return {name: value for name, value in options.items() if value is not None}
