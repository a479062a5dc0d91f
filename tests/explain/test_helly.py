"""Fractional-Helly bounds from an audit's own nerve."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch

import cwtorch as cw

THRESHOLD = 0.1


def explain_greys(greys, **options):
    """A mixture of black and white has one parameter, and explains a flat cell if it is within the threshold."""
    edited = torch.tensor(greys, dtype=torch.float32).repeat_interleave(8).expand(1, 1, 8, -1)
    bases = torch.stack([torch.zeros_like(edited), torch.ones_like(edited)], 1)
    exceptions = options.pop("exceptions", 0)
    auditor = cw.Auditor(cw.atlas.mixtures(2), cw.grid(1, len(greys)), threshold=THRESHOLD, exceptions=exceptions)
    return auditor.explain(bases, edited, **options)


def faces_and_deepest(greys):
    faces = sum(abs(a - b) <= 2 * THRESHOLD for a, b in combinations(greys, 2))
    return faces, max(sum(low <= grey <= low + 2 * THRESHOLD for grey in greys) for low in greys)


@pytest.mark.parametrize("exceptions", [0, 1])
@pytest.mark.parametrize("seed", range(4))
def test_faces_are_counted_and_the_core_exists(seed, exceptions):
    greys = np.random.default_rng(seed).uniform(0.25, 0.65, 14)
    why, (faces, deepest) = explain_greys(greys, exceptions=exceptions), faces_and_deepest(greys)
    bound = why.helly
    assert (bound.dimension, bound.roles, bound.sets, bound.tried, bound.faces, bound.level) == (
        1,
        14,
        91,
        91,
        faces,
        1,
    )
    assert bound.core == min(core for core in range(1, 15) if 91 - math.comb(15 - core, 2) >= faces) <= deepest
    assert f"explain {faces} of the 91 sets of 2 roles" in why.text and f"at least {bound.core} of the 14" in why.text


def test_masked_roles_do_not_count():
    greys, free = [0.3, 0.35, 0.4, 0.45, 0.9, 0.9], torch.zeros(1, 8, 48, dtype=torch.bool)
    free[..., :8] = True
    bound = explain_greys(greys, free=free).helly
    assert (bound.roles, bound.faces) == (5, faces_and_deepest(greys[1:])[0])


def test_a_sample_promises_no_more_than_the_full_count():
    greys = np.random.default_rng(0).normal(0.5, 0.07, 60)
    nerve = explain_greys(greys).nerve
    full, sampled = (cw.helly.of_nerve(nerve, 0, max_sets=most) for most in (2000, 500))
    assert (full.level, sampled.level, sampled.tried) == (1, 0.999, 500) and "99.9% confidence" in str(sampled)
    assert sampled.faces / 500 == pytest.approx(full.faces / full.sets, abs=0.04)
    assert 0.75 * full.core < sampled.core < full.core <= faces_and_deepest(greys)[1]


def test_each_witness_of_several_is_a_family_of_its_own():
    source = 0.2 + 0.5 * torch.rand(1, 3, 32, 32)
    edited = 0.9 * source.roll(1, -1) + 0.02
    edited[..., 8:16, 8:16] = 1 - edited[..., 8:16, 8:16]
    why = cw.Auditor(cw.atlas.gain_bias(cw.atlas.shifts(1)), cw.grid(4, 4), threshold=0.01).explain(source, edited)
    assert "Helly" not in why.text  # 11,440 sets are too many to count unasked
    bound = cw.helly.of_nerve(why.nerve, why.repair_witness, max_sets=20_000)
    assert (bound.dimension, bound.faces, bound.core) == (6, math.comb(15, 7), 8)
    assert cw.helly.of_nerve(why.nerve, (why.repair_witness + 1) % 9, max_sets=50).core == 0
    with pytest.raises(cw.InputError, match="candidates"):
        cw.helly.of_nerve(why.nerve, 9)


def test_no_bound_is_stated_where_the_theorem_does_not_apply():
    """Here every pair of roles shares a witness, but no witness explains three: a convex family could not do that."""
    costs = torch.ones(6, 4)
    for witness, pair in enumerate(combinations(range(4), 2)):
        costs[witness, list(pair)] = 0
    why = cw.explain(costs, 0.1)
    assert why.helly is None and "Helly" not in why.text
    images = torch.rand(2, 1, 3, 16, 16)
    assert cw.Auditor(cw.atlas.gain_bias(), cw.grid(2, 3), threshold=0.01).explain(*images).helly is None
    assert explain_greys([0.2, math.nan, 0.8]).helly is None
