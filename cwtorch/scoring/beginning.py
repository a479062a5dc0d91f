"""Beginning, resuming and restarting a run. A file goes only if its contents, not just its name, show it to be ours."""

import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from cwtorch.audit import Auditor
from cwtorch.errors import InputError
from cwtorch.io import outputs
from cwtorch.io.run_files import AUDITOR_FILE, PARTS, PICTURE_NAME, PICTURES, REPORT_FILE, RUN_FILE, run_format
from cwtorch.scoring.plan import FORMAT, Run
from cwtorch.scoring.results import Folder, auditor_header, part_files, part_marks, schema_of, writing

ELSEWHERE = "Use another folder, or discard the old results with restart=True."
_FORMAT_1_REPORT_END = re.compile(
    r"<footer>cwtorch \S+ · auditor \w+ · input \w+</footer>\s*</main>\s*</body>\s*</html>\s*$"
)


def is_report(path: Path) -> bool:
    """Whether `path` is a report as it was written. Those of format 1 have no checksum, and are told by their end."""
    if not outputs.contains(b"<footer>cwtorch ")(path):
        return False
    page = path.read_bytes()
    if outputs.SEAL_NAME.encode() in page:
        return outputs.is_sealed(page)
    return bool(_FORMAT_1_REPORT_END.search(page[-200:].decode(errors="replace")))


def begin(path: Path, run: Run, auditor: Auditor, restart: bool) -> list[int]:
    """Make `path` the folder of `run`, or check that it is, and return its finished parts."""
    schema_of(run)  # refuses clashing names before anything is discarded
    if restart or not run_format(path):
        for file in _to_discard(path, run, restart):
            file.unlink(missing_ok=True)
        path.mkdir(parents=True, exist_ok=True)
        with writing(path / RUN_FILE, replace=restart) as draft:
            draft.write_text(run.text(), encoding="utf-8")
    folder = same_run(path, run)
    (path / PARTS).mkdir(exist_ok=True)
    if not os.path.lexists(path / AUDITOR_FILE):
        with writing(path / AUDITOR_FILE) as draft:
            auditor.save(draft)
    return folder.finished()


def same_run(path: Path, run: Run) -> Folder:
    """The folder at `path`, if `run` can go on in it."""
    if not (path / RUN_FILE).exists():
        raise InputError(f"this host cannot see {path / RUN_FILE}. Put the results on storage that all hosts share.")
    folder = Folder(path)
    if (old := folder.run).format < FORMAT:
        raise InputError(
            f"{path} holds results of format {old.format}, from an earlier cwtorch that graded some pairs differently. "
            f"They can be read and reported on, but not resumed. {ELSEWHERE}"
        )
    if old.auditor != run.auditor:
        raise InputError(
            f"{path} holds results of another auditor ({old.description}; threshold {old.threshold:g}). {ELSEWHERE}"
        )
    if old.input != run.input:
        counts = f"{old.count:,} pairs then, {run.count:,} now" if old.count != run.count else "as many pairs"
        raise InputError(
            f"{path} holds results for other input ({counts}): the ids, paths or reading options differ. {ELSEWHERE}"
        )
    if old.free != run.free:
        raise InputError(f'{path} was begun {"with" if old.free else "without"} free="find". {ELSEWHERE}')
    for name, then, now in (("metrics", old.metrics, run.metrics), ("columns", old.extra_columns, run.extra_columns)):
        if set(then) != set(now):
            raise InputError(f"{path} was begun with the {name} {then}, and now they are {now}. {ELSEWHERE}")
    if old.probe and run.probe and not np.allclose(old.probe, run.probe, rtol=1e-3, atol=1e-4):
        raise InputError(f"the atlas's transforms, or the first pair, changed since {path} was begun. {ELSEWHERE}")
    return folder


def _to_discard(path: Path, run: Run, restart: bool) -> list[Path]:
    """The files of an earlier run, in an order that leaves a run to resume wherever the removal stops.

    Raises:
        InputError: another file has a name that `run` needs. Nothing has been removed then.
    """
    old, had_run = None, bool(run_format(path))
    if had_run and not restart:  # another process has just begun it
        return []
    try:
        old = Folder(path)
    except InputError:  # a damaged run can be restarted; one of a later format may hold files that we do not know
        if (run_format(path) or 0) > FORMAT:
            raise
    saved = auditor_header(path).get("sha256")

    def is_auditor(file: Path) -> bool:
        if old is None:  # if run.json is damaged, nothing says which auditor was its own
            return saved == run.auditor or (had_run and outputs.saved("auditor")(file))
        return saved in (run.auditor, old.run.auditor)

    ours: dict[Path, outputs.Recogniser] = {
        path / REPORT_FILE: is_report,
        path / AUDITOR_FILE: is_auditor,
        path / RUN_FILE: lambda _: bool(run_format(path)),
    }
    for file, is_ours in ours.items():
        if os.path.lexists(file) and not (_is_plain(file) and ((restart and _is_empty(file)) or is_ours(file))):
            raise _in_the_way(file)
    if os.path.lexists(path / PARTS) and not (path / PARTS).is_dir():
        raise _in_the_way(path / PARTS)

    parts = []
    for part, file in part_files(path).items():
        is_part = _is_part(file, old, had_run)
        if is_part and restart:
            parts.append(file)
        elif is_part:
            raise InputError(f"{file} is left from a run whose {RUN_FILE} is gone. {ELSEWHERE}")
        elif part * run.part_size < run.count:
            raise _in_the_way(file)
    if not restart:
        return []
    auditor = [] if saved == run.auditor else [path / AUDITOR_FILE]
    return [path / REPORT_FILE, *_pictures(path, old), *parts, *auditor]


def _is_plain(file: Path) -> bool:
    """cwtorch makes no links, so a link is the user's, whatever it leads to."""
    return file.is_file() and not file.is_symlink()


def _is_empty(file: Path) -> bool:
    return file.stat().st_size == 0


def _in_the_way(file: Path) -> InputError:
    return InputError(f"{file} exists and is not from an audit, or was changed since. Move it, or use another folder.")


def _is_part(file: Path, old: Folder | None, had_run: bool) -> bool:
    if not _is_plain(file):
        return False
    marks = part_marks(file)
    if file.parent.is_symlink():  # perhaps to the parts of another run
        return old is not None and marks == old.marks
    if marks is None:  # cut short or damaged, unless it never was Parquet
        return had_run and (_is_empty(file) or outputs.starts_with(b"PAR1")(file))
    return bool(marks)


def _pictures(path: Path, old: Folder | None) -> list[Path]:
    """Those with the old run's id in their name, or in format 1 with the stamp of one of its rows."""
    if old is None or not (path / PICTURES).is_dir():
        return []
    found = []
    for match in filter(None, map(PICTURE_NAME.fullmatch, os.listdir(path / PICTURES))):
        file, row = path / PICTURES / match[0], {"position": int(match[1]), "stamp": int(match[2])}
        with suppress(InputError, OSError):
            if old.run.format == 1:
                part, place = divmod(row["position"], old.run.part_size)
                if old.read(part, list(row)).slice(place, 1).to_pylist() != [row]:
                    continue
            if file in old.picture_files(row) and _is_plain(file):
                found.append(file)
    return found
