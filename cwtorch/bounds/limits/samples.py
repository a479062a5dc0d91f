"""What was seen in the two regimes."""

from typing import Any, NamedTuple

import numpy as np

from cwtorch.bounds import inputs
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import BoundsQuery
from cwtorch.errors import InputError


class Sample(NamedTuple):
    """One regime's `counts` (B,K), and its `units` (B,1), which include those whose state is missing."""

    counts: Floats
    units: Floats

    @property
    def missing(self) -> Floats:
        """(B,1)"""
        unseen: Floats = self.units - self.counts.sum(1, keepdims=True)
        return unseen

    def pick(self, items: Flags) -> "Sample":
        return Sample(self.counts[items], self.units[items])


Samples = tuple[Sample, Sample]


def samples_of(query: BoundsQuery, counts0: Floats, counts1: Floats, missing: Any = (0, 0)) -> Samples:
    """Checked counts, and a user's `missing`, flattened to the batch of `query`."""
    unseen = inputs.array("missing", missing).astype(float)
    if unseen.shape not in ((2,), (*query.batch, 2)):
        raise InputError(f"missing has shape {unseen.shape}. Pass one number for each regime, as (2,) or (B,2).")
    bad = ~((unseen >= 0) & (unseen <= 1e12) & (unseen == np.floor(unseen)))
    inputs.refuse_entries("missing", unseen, bad, "Pass whole numbers of units, from 0 to 1e12.")
    unseen = np.broadcast_to(unseen, (*query.batch, 2)).reshape(-1, 2)
    parts = np.split(query.side_by_side(counts0, counts1).numpy(), [query.shape[0]], axis=1)
    first, second = (Sample(part, (part.sum(1) + unseen[:, k])[:, None]) for k, part in enumerate(parts))
    return first, second


def side_by_side(samples: Samples) -> tuple[Floats, Floats, Floats]:
    """(B,N) each state's count, the most that it can be with the missing units, and its regime's units."""
    counts, most = np.hstack([s.counts for s in samples]), np.hstack([s.counts + s.missing for s in samples])
    return counts, most, np.hstack([np.broadcast_to(s.units, s.counts.shape) for s in samples])
