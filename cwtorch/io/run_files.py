"""The names of the files in a result folder, so that no other output lands on one and no listing reads one."""

import os
import re
from pathlib import Path

RUN_FILE, AUDITOR_FILE, REPORT_FILE = "run.json", "run-auditor.safetensors", "report.html"
PARTS, PICTURES, LOCK_FILE = "parts", "pictures", ".cwtorch.lock"
PART_NAME = re.compile(r"part-([0-9]{6}|[1-9][0-9]{6,})\.parquet")
PICTURE_NAME = re.compile(r"([0-9]+)-([0-9]+)(?:-([0-9a-f]{16}))?\.(?:jpg|txt)")
"""A row's position and stamp, and from format 2 on the run's id."""


def run_format(folder: Path) -> int | None:
    """The format of the run in `folder`, even if its `run.json` is cut short. None if there is no run."""
    if not (folder / RUN_FILE).is_file():
        return None
    with (folder / RUN_FILE).open("rb") as file:
        match = re.search(rb'"cwtorch_results"\s*:\s*([0-9]{1,9})', file.read(1 << 20))
    return int(match[1]) if match else None


def is_run_file(path: str | os.PathLike[str], planned: Path | None = None) -> bool:
    """Whether a run keeps one of its files at `path`, or will. `planned` is the folder of a run that is to begin."""
    name = os.path.basename(path)  # listings ask this of every file, so the name decides first
    picture = PICTURE_NAME.fullmatch(name)
    inner = PICTURES if picture else PARTS if PART_NAME.fullmatch(name) else None
    if inner is None and name not in (RUN_FILE, AUDITOR_FILE, REPORT_FILE, LOCK_FILE):
        return False
    folder = Path(os.path.abspath(path)).parent
    if inner is not None:
        if folder.name != inner:
            return False
        folder = folder.parent
    if picture and not picture[3]:  # users name pictures like this too, but ours have a text beside them
        return run_format(folder) == 1 and all(Path(path).with_suffix(end).exists() for end in (".jpg", ".txt"))
    return (planned is not None and os.path.realpath(folder) == os.path.realpath(planned)) or bool(run_format(folder))
