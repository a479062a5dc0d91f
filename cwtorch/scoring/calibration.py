"""Calibrating over pairs that need not fit in memory."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cwtorch.audit import Auditor, calibration, scales
from cwtorch.audit.codecs import CodecLike
from cwtorch.errors import InputError
from cwtorch.scoring import stream
from cwtorch.scoring.feed import Feed
from cwtorch.scoring.interrupts import interruptible
from cwtorch.scoring.results import NOTHING_TO_AUDIT, Row, deciding_grade
from cwtorch.scoring.sources import RoundTripFeed
from cwtorch.scoring.summary import MaskCheck, advice, skipped_note
from cwtorch.wording import first_few

_PAIRS_FOR_MASK_CHECK = 32


def calibrate(
    pairs: Any,
    auditor: Auditor,
    coverage: float = 0.975,
    *,
    codec: CodecLike | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Auditor:
    """`Auditor.calibrate` over `pairs` that are known to be coherent, in any form that `score` takes.

    It calibrates per unit and per action if the pairs have them, and returns `auditor`. Pairs with nothing to audit
    are left out, as they are from rates. It warns of those, of skipped files, and of masks that look inverted.

    With a `codec`, as in `Auditor.calibrate`, only the sources are used, and `pairs` may also be a folder of them, or a
    Dataset of images.

    Raises:
        InputError: a pair is unreadable or otherwise invalid, or there are too few. The auditor is then unchanged.
    """

    def warn(note: str) -> None:
        warnings.warn(note, stacklevel=4)

    set_threshold(pairs, auditor, coverage, codec=codec, device=device, workers=workers, say=warn, progress=progress)
    return auditor


def set_threshold(
    pairs: Any,
    auditor: Auditor,
    coverage: float,
    *,
    codec: CodecLike | None,
    device: str | torch.device | None,
    workers: int | None,
    say: Callable[[str], object],
    progress: bool = True,
) -> int:
    """`calibrate`, which tells its notes to `say` and returns the number of pairs that it used."""
    share, chosen = calibration.checked_coverage(coverage), stream.chosen_device(device)
    feed = Feed(pairs, auditor, version="") if codec is None else RoundTripFeed(pairs, auditor, codec, chosen)
    workers = workers if codec is None else 0  # a forked process cannot use a model
    feed.auditor = raw = copy.copy(auditor)
    raw.threshold, raw.loss = 0.0, auditor.loss.with_calibration([])
    if feed.files is not None:
        if feed.files.skipped:
            say(skipped_note(feed.files.skipped))
        if codec is None and feed.files.mask_marks and (masks := _mask_check(feed, chosen)).looks_inverted:
            say(str(masks))
    grades: list[float] = []
    units: list[Any] = []
    requests: list[str] = []
    samples: list[scales.ScaleSample] = []
    ids: list[str] = []
    left_out: list[str] = []
    with interruptible() as check_interrupt, stream.progress_bar(progress, "Calibrating", len(feed)) as bar:
        for rows in stream.rows(feed, np.arange(len(feed)), chosen, workers, diagnostics=False):
            check_interrupt()
            for row in rows:
                if row.get("reason") == NOTHING_TO_AUDIT:
                    left_out.append(row["id"])
                    continue
                grades.append(_usable_grade(row))
                samples += [row["sample"]] if "sample" in row else []
                ids += [row["id"]] if "sample" in row else []
                units += [row["unit"]] if "unit" in row else []
                requests += [row["action"]] if "requested" in row else []
            bar.advance(len(rows))
    if not grades:
        raise InputError(f"every coherent pair has nothing to audit. {advice(NOTHING_TO_AUDIT)}")
    if left_out:
        say(f"Left out {len(left_out):,} of {len(feed):,} pairs, with nothing to audit: {first_few(sorted(left_out))}")
    if requests and not feed.actions:
        raise InputError("calibration by action needs named witnesses. Use cw.atlas.stored(names).")
    owners = [feed.indices[action] for action in requests]
    auditor.loss, auditor.threshold, auditor.action_thresholds = scales.calibrated(
        auditor.settings, grades, samples, units=units, owners=owners, actions=feed.actions, coverage=share, ids=ids
    )
    return len(grades)


def _usable_grade(row: Row) -> float:
    if not row["valid"] or deciding_grade(row) == np.inf:
        reason = row.get("reason") or "its grade is infinite"
        raise InputError(
            f"coherent pair {row['id']!r} cannot be used: {row.get('error') or f'{reason}. {advice(reason)}'}"
        )
    if row.get("unit", "") is None:
        raise InputError(f"coherent pair {row['id']!r} has no unit. Give one to every pair, or to none.")
    return float(deciding_grade(row))


def _mask_check(feed: Feed, device: torch.device) -> MaskCheck:
    """Of a few pairs. Inverted masks would give a threshold that accepts any edit, and no later run could tell."""
    positions = np.unique(np.linspace(0, len(feed) - 1, _PAIRS_FOR_MASK_CHECK).astype(np.int64))
    rows = [row for batch in stream.rows(feed, positions, device, workers=0) for row in batch]
    check = MaskCheck()
    check.add(*(np.array([row.get(name) for row in rows], float) for name in ("changed", "changed_outside")))
    return check
