"""`Auditor.calibrate`'s pass over the coherent pairs, in whichever form they are given."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch.audit import calibration, scales
from cwtorch.audit.codecs import CodecLike, RoundTrips
from cwtorch.audit.evaluate import Evaluator, PairBatch, Request
from cwtorch.audit.evaluate.batch import should_find
from cwtorch.audit.losses import Loss
from cwtorch.audit.pairs import GivenPairs, batches_of, entries
from cwtorch.audit.reasons import Reason
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import Verdict
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.io import memory
from cwtorch.wording import first_few


def calibrated(
    settings: Settings,
    prepare: Callable[..., tuple[Evaluator, PairBatch]],
    source: Any,
    given: dict[str, Any],
    *,
    coverage: float,
    codec: CodecLike | None,
) -> tuple[Loss, float, dict[str, float] | None]:
    """The loss with its fitted scales, the threshold, and each action's own.

    Args:
        prepare: `Auditor.prepare` of an auditor with these settings and no calibration.
        given: the other arguments of `calibrate`, by name.
    """
    share = calibration.checked_coverage(coverage)
    grades: list[float] = []
    units: list[Hashable] = []
    owners: list[int] = []
    samples: list[scales.ScaleSample] = []
    round_trips = None if codec is None else RoundTrips(codec, settings)
    for each in batches(source, given, dims=settings.atlas.source_dims, round_trips=round_trips):
        if should_find(each["free"]) and scales.are_fitted(settings.loss):
            raise InputError(
                "free was 'find', but the area that is found depends on the scales that are being calibrated. "
                "Calibrate on pairs with no intended edit, or pass their masks."
            )
        evaluator, batch = prepare(
            each["source"], each["coherent"], action=each["action"], free=each["free"], roles=each["roles"]
        )
        verdict = evaluator.audit(batch, Request(diagnostics=scales.are_fitted(settings.loss)), sync=True)
        grades += finite_grades(verdict, len(grades))
        samples += scales.samples_of(verdict, batch.edited.shape[1:])
        units += [] if each["unit"] is None else checked_units(each["unit"], len(verdict))
        owners += [] if batch.action is None else torch.as_tensor(batch.action).expand(len(verdict)).tolist()
    actions = evaluator.atlas.actions if owners else ()
    return scales.calibrated(settings, grades, samples, units=units, owners=owners, actions=actions, coverage=share)


def checked_units(unit: Any, pairs: int) -> list[Hashable]:
    if isinstance(unit, str) or not isinstance(unit, Iterable):
        raise InputError(f"unit was {unit!r}. Pass one identifier for each of the {pairs} pairs.")
    units = [each.tolist() if hasattr(each, "tolist") else each for each in unit]
    if len(units) != pairs or not all(
        isinstance(each, Hashable) and each is not None and each == each for each in units
    ):
        raise InputError(
            f"unit has {len(units)} entries for {pairs} pairs. Pass one identifier for each, with none missing."
        )
    return units


def batches(
    source: Any, given: dict[str, Any], *, dims: int, round_trips: Callable[[Tensor], Tensor] | None = None
) -> Iterator[dict[str, Any]]:
    """The arguments of `calibrate` as mappings, with `source` and every key of `given`, which holds the defaults."""
    if isinstance(source, Tensor | np.ndarray) or given["coherent"] is not None or not isinstance(source, Iterable):
        if given["coherent"] is None and round_trips is None:
            raise InputError(
                "coherent is missing. Pass edits that are known to be right, one for each source, or a codec."
            )
        source = [{"source": source}]
    elif round_trips is not None and isinstance(source, list | tuple) and all(map(memory.is_one_image, source)):
        source = [{"source": source}]
    for each in [source] if isinstance(source, Mapping) else source:
        if not isinstance(each, Mapping) or "source" not in each:
            raise InputError(
                f"a batch was {described(each)} with no 'source'. Yield dicts with 'source' and 'coherent'."
            )
        each = {**given, **({"coherent": each["edited"]} if "edited" in each else {}), **each}
        if round_trips is not None and each["coherent"] is not None:
            raise InputError("there are both coherent edits and a codec to make them. Pass one or the other.")
        edited = each["coherent" if round_trips is None else "source"]
        pairs = GivenPairs(each["source"], edited, each["action"], each["free"], each["roles"])
        for batch, rows in batches_of(pairs, dims=dims):
            unit = entries("unit", each["unit"], rows, pairs)
            coherent = batch.edited if round_trips is None else round_trips(batch.source)
            yield {**each, **batch.options, "source": batch.source, "coherent": coherent, "unit": unit}


def finite_grades(verdict: Verdict, seen: int) -> list[float]:
    """The grades to calibrate on. `seen` pairs came before these."""
    grades = verdict.deciding_grade
    if invalid := (~grades.isfinite()).nonzero()[:, 0].tolist():
        reason = Reason(int(verdict.reason[invalid[0]])) or Reason.NOT_FINITE  # or only the requested witnesses failed
        places = first_few([seen + pair for pair in invalid])
        raise InputError(
            f"coherent has {len(invalid)} invalid pairs, first at [{places}]. {reason.advice} Remove or mend them."
        )
    return grades.tolist()
