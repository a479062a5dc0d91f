"""Reading a finished run's pairs again, to draw them."""

import json
import math
from typing import Any

from torch import Tensor

from cwtorch.audit import Auditor
from cwtorch.audit.explain.explanation import Explanation
from cwtorch.errors import InputError
from cwtorch.io import storage
from cwtorch.io.run_files import AUDITOR_FILE
from cwtorch.scoring.batches import stacked
from cwtorch.scoring.feed import Feed
from cwtorch.scoring.pairs import Pairs
from cwtorch.scoring.plan import FORMAT, Run
from cwtorch.scoring.results import Folder, Row, auditor_header, deciding_grade


def scored(auditor: Auditor, folder: Folder) -> bool:
    """Whether this is the run's auditor."""
    return was_saved_by(folder, *auditor.state())


def was_saved_by(folder: Folder, config: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """The same, from an auditor's state. Settings that came after the run's version of cwtorch are not compared."""
    known = auditor_header(folder.path).get("config", config)
    as_then = {name: value for name, value in config.items() if name in known}
    return folder.run.auditor in (storage.fingerprint(each, tensors) for each in (config, as_then))


def files_of(folder: Folder) -> Pairs:
    if folder.run.pairs is None:
        raise InputError("the pairs came from a Dataset. Pass it as pairs= in Python.")
    return Pairs(**folder.locations() | folder.run.pairs["options"])


def _feed(folder: Folder, pairs: Any, auditor: Auditor | None) -> Feed:
    if auditor is None:
        auditor = Auditor.load(folder.path / AUDITOR_FILE)
        if auditor_header(folder.path).get("sha256") != folder.run.auditor:
            raise InputError(f"{AUDITOR_FILE} is no longer the auditor that scored this run.")
    if pairs is None:
        pairs = files_of(folder)
    return Feed(pairs, auditor, version="", free=folder.run.free)


def reopened(folder: Folder, pairs: Any = None, auditor: Auditor | None = None) -> Feed | str:
    """The run's pairs under its auditor, or the reason why they cannot be had."""
    try:
        return _feed(folder, pairs, auditor)
    except FileNotFoundError:
        return "the images or the auditor are no longer where they were."
    except (InputError, OSError) as error:
        return str(error)


def _reads_as_the_run_did(feed: Feed, run: Run) -> bool:
    """Whether equal stamps are enough to show that a pair is read, and meets the auditor, just as it did."""
    if run.pairs is None or feed.files is None or feed.auditor.runs_user_code:
        return False
    return bool(json.loads(json.dumps(feed.files.options)) == run.pairs["options"])


def has_same_grade(why: Explanation, row: Row) -> bool:
    return math.isclose(why.grade, float(deciding_grade(row)), rel_tol=1e-3, abs_tol=1e-6)


def explained(feed: Feed, row: Row, run: Run) -> Explanation:
    pair = feed.read(row["position"])
    if not pair.arrays:
        raise InputError(pair.row["error"])
    source, edited, options = next(stacked([[pair]])).call(feed.auditor)
    why = feed.auditor.explain(source, edited, **options)
    # Untouched files may get another grade: a GPU decodes JPEG to other pixels, and format 1 judged warps on fewer.
    is_untouched = pair.row["stamp"] == row["stamp"] and _reads_as_the_run_did(feed, run)
    if pair.row["id"] != row["id"] or not (has_same_grade(why, row) or is_untouched):
        otherwise = ", or this version of cwtorch grades it differently" if run.format < FORMAT else ""
        raise InputError(f"this pair has changed since it was audited{otherwise}.")
    return why
