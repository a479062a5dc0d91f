"""The nerve and the explanation of one pair under a convex atlas, where each question about a subset is a solve."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cwtorch.atlas.convex import Convex
from cwtorch.atlas.domains import Array
from cwtorch.audit.explain.explanation import Explanation, summary
from cwtorch.audit.explain.nerve import ConvexFamily, Nerve
from cwtorch.audit.explain.text import described_witness
from cwtorch.audit.explain.transversals import minimal_transversals
from cwtorch.audit.programs import Programs
from cwtorch.audit.verdict import ConvexVerdict
from cwtorch.errors import InputError
from cwtorch_kernels.minimax.reference import RESOLUTION, Fit, Problem, Strata

PATIENCE = 20_000
"""Sets that an enumeration may try in a row without finding one to yield."""
FITS = 5
"""How many fits the picture may use to cover the roles."""
_BATCH_BYTES = 1 << 25


def _narrowed(programs: Programs, roles: Any) -> Programs:
    grams, divisors, active, allowed, action_scales = programs.problem
    problem = Problem(grams[:, :, roles], divisors[:, roles], active[:, roles], allowed, action_scales)
    return programs._replace(problem=problem)


class ConvexNerve(Nerve):
    def __init__(self, programs: Programs, witnesses: list[int], threshold: float, real: type[np.floating]) -> None:
        grams, divisors, active, allowed, action_scales = programs.problem
        with np.errstate(over="ignore"):  # grades and threshold are rounded as a verdict's are
            super().__init__(active.shape[1], float(real(threshold)), programs.exceptions)
        problem = Problem(grams[:, witnesses], divisors, active, allowed[:, witnesses], action_scales[witnesses])
        strata = Strata(*(each[witnesses] for each in programs.strata))
        self._programs, self._real = programs._replace(strata=strata, problem=problem), real
        self._witnesses = witnesses

    def convex_family(self, witness: int) -> ConvexFamily | None:
        if witness not in self._witnesses:
            raise InputError(f"witness was {witness!r}. Pass one of the explanation's candidates, {self._witnesses}.")
        place, programs = self._witnesses.index(witness), self._programs
        roles = np.flatnonzero(programs.problem.active[0])
        return ConvexFamily(int(programs.strata.sizes[place, 0]) - 1, roles, partial(self._explains, place))

    def _explains(self, place: int, sets: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Each set of roles is solved as if it were one pair of a batch."""
        whole, strata = self._programs.problem, Strata(*(each[[place]] for each in self._programs.strata))
        grams, found = whole.grams[0, place], []
        for part in np.array_split(sets, 1 + sets.size * grams[0].nbytes // _BATCH_BYTES):
            problem = Problem(
                grams=grams[part][:, None],
                divisors=whole.divisors[0, part],
                active=np.ones(part.shape, bool),
                allowed=np.ones((len(part), 1), bool),
                action_scales=whole.action_scales[[place]],
            )
            found.append(self._programs._replace(strata=strata, problem=problem, exceptions=0).fit().bounds[:, 0, 1])
        return np.asarray(np.concatenate(found).astype(self._real) <= self.threshold)

    def _bounds(self, roles: list[int]) -> tuple[float, float]:
        if not roles:
            return 0.0, 0.0
        programs = _narrowed(self._programs, roles)
        fit = programs.fit()
        if programs.problem.active.sum() <= self.exceptions and np.isfinite(fit.costs[0]).all(1).any():
            return 0.0, 0.0
        lower, upper = fit.bounds[0].min(0)
        return float(lower), float(self._real(upper))

    def shrunk(self, roles: list[int]) -> list[int]:
        """A minimal explanation among `roles`, which are no face. The earlier ones are dropped first."""
        for role in list(roles):
            if (rest := [other for other in roles if other != role]) not in self:
                roles = rest
        return sorted(roles)

    def _grown(self, face: list[int], rest: list[int]) -> list[int]:
        if face + rest in self:
            return face + rest
        half = len(rest) // 2
        return self._grown(self._grown(face, rest[:half]), rest[half:]) if half else face

    def _frontier(self, wanted: bool) -> Iterator[list[int]]:
        """Maximal faces if `wanted`, or else minimal explanations.

        A minimal set that lies in no known face is either a minimal explanation, or grows into a new face.
        """
        outside, cores, idle = np.zeros((0, self.roles), np.int8), set(), 0
        while True:
            for roles in minimal_transversals(outside, 1):
                if (idle := idle + 1) > PATIENCE:
                    raise InputError(
                        f"limit was too high: no further set turned up in {idle:,} tries. Pass a lower one."
                    )
                if tuple(roles) in cores:
                    continue
                if is_face := roles in self:
                    roles = sorted(self._grown(roles, [role for role in range(self.roles) if role not in roles]))
                    outside = np.vstack([outside, ~np.isin(np.arange(self.roles), roles)])
                else:
                    cores.add(tuple(roles))
                if is_face == wanted:
                    idle = 0
                    yield roles
                if is_face:
                    break
            else:
                return

    def _maximal_faces(self) -> Iterator[list[int]]:
        return self._frontier(True)

    def _minimal_explanations(self) -> Iterator[list[int]]:
        return self._frontier(False)


def _repair_of(programs: Programs, fit: Fit) -> tuple[int, Array, Array]:
    """The witness of a fit's repair, its parameters, and the cost of each role there."""
    (grams, divisors, active, _, action_scales), witness, point = (
        programs.problem,
        int(fit.repairs[0, 2]),
        fit.repair_points[0],
    )
    mix = programs.strata.lifts[witness] @ point
    squares = np.einsum("mgij,gi,gj->m", grams[0, witness], mix, mix) / divisors[0]
    costs = np.where(active[0] & (squares > RESOLUTION**2), np.sqrt(squares.clip(0)) / action_scales[witness], 0)
    return witness, programs.embeddings[witness] @ point, costs


def _cover(
    programs: Programs, threshold: float, first: tuple[int, Array, Array]
) -> tuple[list[tuple[int, Array]], Array]:
    """A few (witness, parameters) that explain most roles between them, and their costs.

    A last row of costs passes the roles that none of those explains but other parameters do.
    """
    anyone = programs.problem._replace(allowed=np.ones_like(programs.problem.allowed))
    programs, fits, tables = programs._replace(problem=anyone, exceptions=0), [first[:2]], [first[2]]
    lone = np.full(len(first[2]), math.inf)
    while len(left := np.flatnonzero(~(np.fmin.reduce(tables) <= threshold))):
        if len(fits) == FITS:
            lone[left] = [_narrowed(programs, [role]).fit().bounds[0, :, 1].min() for role in left]
            break
        witness, parameters, table = _repair_of(programs, _narrowed(programs, left).fit(threshold, 16))
        if not (table[left] <= threshold).any():
            break
        fits.append((witness, parameters))
        tables.append(table)
    return fits, np.array([*tables, lone])


def explain_convex(
    programs: Programs,
    fit: Fit,
    verdict: ConvexVerdict,
    *,
    atlas: Convex,
    channels: int,
    candidates: list[int],
    slack: float,
    **details: Any,
) -> Explanation:
    """Explain `verdict`, which was decided from the `fit` of one pair's `programs`."""
    threshold, costs = verdict.threshold, torch.from_numpy(fit.costs[0]).to(verdict.grade.dtype)
    assert verdict.repair is not None and verdict.repair_lower is not None
    known, nerve = (
        summary(verdict, programs.exceptions, candidates),
        ConvexNerve(programs, candidates, threshold, costs.numpy().dtype.type),
    )

    def named(witness: int, values: Array) -> dict[str, float]:
        return dict(zip(atlas.parameter_names(witness, channels), values.tolist(), strict=False))

    certificate = []
    if nerve.decide(0) != "accepted":
        roles = np.flatnonzero(fit.proofs[0, candidates].any(0))
        roles = roles[fit.weights[0, known["witness"], roles].argsort()].tolist()
        certificate = nerve.shrunk(list(range(nerve.roles)) if roles in nerve else roles)
    over = ((costs > threshold) | costs.isnan()).numpy()
    failed = fit.bounds[0, :, 1].astype(costs.numpy().dtype) > nerve.threshold
    blockers = {q: np.flatnonzero(fit.proofs[0, q] if failed[q] else over[q]).tolist() for q in candidates}

    kept, values, kept_costs = _repair_of(programs, fit)
    repair = sorted((-kept_costs).argsort(kind="stable")[: int(verdict.repair)].tolist())
    fits, tables = _cover(programs, threshold, (kept, values, kept_costs))
    names = [described_witness(atlas.names[witness], named(witness, own)) for witness, own in fits]
    return Explanation(
        **known,
        **details,
        lower=max(float(verdict.lower) - slack, 0),
        certificate=certificate,
        repair=repair,
        repair_witness=kept,
        repair_range=(int(verdict.repair_lower), len(repair)),
        nerve=nerve,
        costs=costs,
        parameters=named(known["witness"], verdict.parameters[0].cpu().numpy()),
        repair_parameters=named(kept, values),
        _blockers=blockers,
        _fits=([*names, "other parameters"], torch.from_numpy(tables)),
    )
