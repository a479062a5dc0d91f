"""What a run is: the contents of its `run.json`."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from cwtorch.errors import InputError
from cwtorch.io import storage
from cwtorch.io.run_files import RUN_FILE

FORMAT = 2


@dataclass(frozen=True)
class Run:
    """The contents of `run.json`; docs/scoring.md describes them."""

    count: int
    part_size: int
    auditor: str
    input: str
    threshold: float
    description: str
    grid: list[int] | None
    role_names: list[str] | None
    pairs: dict[str, Any] | None
    probe: list[float] | None
    id: str = ""
    """Random, since two editors' runs on one benchmark have the same fingerprints. Empty in format 1."""
    skipped: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    """The names of the rows' further columns of numbers."""
    extra_columns: list[str] = field(default_factory=list)
    """The names of their further columns of text, from the input."""
    free: str | None = None
    """Is "find" if the intended edit was looked for in the pairs that have no mask."""
    calibrated_on: str | None = None
    """A preset's statement of its calibration."""
    format: int = FORMAT

    def text(self) -> str:
        entries = asdict(self)
        entries = {"cwtorch_results": entries.pop("format"), **entries}
        return json.dumps({**entries, "sha256": storage.fingerprint(entries, {})}, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Run":
        file, remedy = folder / RUN_FILE, "Restore it from a copy, or audit the pairs again with restart=True."
        if not file.is_file():
            raise InputError(f"{folder} has no {RUN_FILE}. Pass the result folder of an audit.")
        try:
            entries = json.loads(file.read_text(encoding="utf-8-sig"))
            version = entries["cwtorch_results"]
            is_newer = version > FORMAT
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{file} is damaged or not cwtorch's ({error!r}). {remedy}") from error
        if is_newer:
            raise InputError(f"{folder} has format version {version}, and this is {FORMAT}. Upgrade cwtorch.")
        checksum, entries_known = entries.pop("sha256", None), {each.name for each in fields(cls)}
        if version == 1 and checksum is None:
            is_intact = _is_plausible(entries)
        else:
            is_intact = checksum == storage.fingerprint(entries, {})
        if not is_intact:
            raise InputError(f"{file} is damaged, or was edited after the run wrote it. {remedy}")
        return cls(**{name: entries[name] for name in entries.keys() & entries_known} | {"format": version})


def _is_plausible(entries: dict[str, Any]) -> bool:
    """Format 1 has no checksum. `Folder` compares its numbers with the parts and the auditor."""
    match entries:
        case {
            "count": int(count),
            "part_size": int(part_size),
            "auditor": str(),
            "input": str(),
            "threshold": int() | float(),
            "description": str(),
            "grid": None | [int(), int()] as grid,
            "role_names": None | list(),
            "pairs": None | {"paths": dict(), "options": dict()},
            "probe": None | list(),
        }:
            return min(count, part_size, *(grid or ())) > 0 and count < 1 << 62 and "id" not in entries
    return False
