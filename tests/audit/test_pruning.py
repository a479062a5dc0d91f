"""Skipping cells must change no field of a verdict."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.audit.evaluate import pruned
from cwtorch_kernels.costs.op import role_costs


@pytest.fixture
def shares_read(monkeypatch):
    """Makes small batches take the pruned route, and lists the share of the table that each search or round reads."""
    shares, refine_costs, search_costs = [], pruned.refine_costs, pruned.search_costs

    def counted(comparison, table, *, row_steps, **options):
        shares.append(torch.where(row_steps > 0, 1 / row_steps, 0).mean().item())
        refine_costs(comparison, table, row_steps=row_steps, **options)

    def measured(comparison, **options):
        table = search_costs(comparison, **options)
        shares.append((table / role_costs(comparison)).square().nanmean().item())
        return table

    monkeypatch.setattr(pruned, "refine_costs", counted)
    monkeypatch.setattr(pruned, "search_costs", measured)
    monkeypatch.setattr(pruned, "should_prune", lambda *_: True)
    return shares


def assert_exact(auditor, source, edited, diagnostics, action=None, **options):
    verdict = auditor(source, edited, diagnostics, action=action, **options)
    evaluator, batch = auditor.prepare(source, edited, action=action, **options)
    evidence, allowed = evaluator.evidence(batch), evaluator.allowed(batch)
    costs = evidence.costs
    active = None if evidence.support is None else (evidence.support > 0).any(1).expand_as(verdict.certificate)
    full = cw.certify(costs, auditor.threshold, auditor.exceptions, allowed, active, diagnostics=diagnostics)
    for name in (
        "grade",
        "witness",
        "requested",
        "requested_witness",
        "accepted",
        "local",
        "repair",
        "blocked",
        "valid",
    ):
        torch.testing.assert_close(getattr(verdict, name), getattr(full, name), rtol=0, atol=0, msg=name)
    # The certificate's roles alone, at their true costs, give the grade.
    alone = cw.certify(torch.where(verdict.certificate[:, None], costs, 0), 0, auditor.exceptions, allowed)
    deciding = "grade" if action is None else "requested"
    assert torch.equal(getattr(alone, deciding)[verdict.valid], getattr(verdict, deciding)[verdict.valid])
    assert verdict.certificate.sum(1).max() <= costs.shape[1] * (auditor.exceptions + 1)
    return verdict, full


@given(
    seed=st.integers(0, 9999),
    exceptions=st.integers(0, 2),
    diagnostics=st.booleans(),
    asked=st.booleans(),
    labelled=st.booleans(),
)
def test_search_is_exact_under_ties_nan_and_errors_that_the_probe_misses(
    shares_read, device, seed, exceptions, diagnostics, asked, labelled
):
    torch.manual_seed(seed)
    shares_read.clear()
    shape = (6, 9, 1, 4, 4)
    levels = torch.randint(0, 4, shape) * (torch.rand(shape) < torch.rand(6, 9, 1, 1, 1)) / 4
    witnesses = levels.repeat_interleave(18, 3).repeat_interleave(17, 4).repeat(1, 1, 3, 1, 1)
    witnesses[:3, :, :, 3::6] = torch.rand(3, 9, 1, 1, 1)  # the rows that the probe reads tell lies
    witnesses[torch.rand(witnesses.shape) < 1e-5] = math.nan
    edited = torch.zeros(6, 3, 72, 68)
    edited[5, 0, 0, 0] = math.nan if seed % 2 else 0
    roles = cw.Roles.from_labels(cw.grid(4, 4).masks(72, 68).byte().argmax(1)) if labelled else cw.grid(4, 4)
    auditor = cw.Auditor(cw.atlas.stored(actions=list("aaabbbccc")), roles, exceptions=exceptions, threshold=0.3)
    auditor.action_thresholds = {"a": 1.0, "b": 0.5, "c": 2.0} if seed % 3 else None
    free = (torch.rand(6, 4, 4) < 0.3).repeat_interleave(18, 1).repeat_interleave(17, 2)
    action = torch.randint(0, 3, (6,)) if asked else None
    assert_exact(auditor, witnesses.to(device), edited.to(device), diagnostics, action, free=free.to(device))
    assert len(shares_read) == (1 if device.type == "cpu" and not labelled else pruned.ROUNDS[device.type])


@pytest.mark.parametrize("loss", ["rmse", "max"])
@given(seed=st.integers(0, 9999), exceptions=st.integers(0, 3), asked=st.booleans(), noise=st.sampled_from([0, 0.01]))
def test_a_search_that_skips_most_cells_is_exact(shares_read, loss, seed, exceptions, asked, noise):
    """Edits are patchworks of witnesses, of which some are alike, some equal, and some wrong or NaN in one pixel."""
    torch.manual_seed(seed)
    shares_read.clear()
    witnesses = torch.nn.functional.interpolate(torch.rand(4, 40, 9, 7), (96, 85), mode="bilinear")[:, :, None]
    witnesses[:, 20:30] = witnesses[:, :10]
    witnesses[:, 30:] = witnesses[:, :10].lerp(witnesses[:, 10:20], 0.2 * torch.rand(4, 10, 1, 1, 1))
    cut = torch.arange(85) < torch.tensor([0, 0, 20, 50]).view(4, 1, 1, 1)
    edited = torch.where(cut, *witnesses[:, torch.randperm(40)[:2]].unbind(1)) + noise * torch.randn(4, 1, 96, 85)
    for value in (math.nan, 1.0):
        witnesses[torch.rand(witnesses.shape) < 2e-5] = value
    auditor = cw.Auditor(cw.atlas.stored(actions=list("ab" * 20)), cw.grid(6, 5), loss, exceptions, threshold=0.03)
    assert_exact(auditor, witnesses, edited, True, torch.randint(2, (4,)) if asked else None)
    assert shares_read[0] < 0.95


@pytest.mark.parametrize("atlas", [cw.atlas.shifts(2), cw.atlas.rotations(range(-12, 13))], ids=["shifts", "rotations"])
def test_a_coherent_edit_needs_few_cells_and_keeps_its_gradient(atlas, shares_read, device):
    source = torch.nn.functional.interpolate(torch.rand(2, 3, 40, 40, device=device), (130, 136), mode="bilinear")
    edited = (atlas.render(source)[:, 7] + 0.01 * torch.randn_like(source)).requires_grad_()
    verdict, full = assert_exact(cw.Auditor(atlas, cw.grid(8, 8), exceptions=1, threshold=0.02), source, edited, True)
    assert (verdict.witness.tolist(), verdict.accepted.tolist()) == ([7, 7], [True, True])
    assert 0 < sum(shares_read) < 0.15
    torch.testing.assert_close(*(torch.autograd.grad(each.grade.sum(), edited) for each in (verdict, full)))


@pytest.mark.parametrize(
    ("pairs", "count", "side", "exceptions", "chosen"),
    [(64, 12, 8, 1, True), (1, 12, 8, 1, False), (64, 5, 8, 1, False), (64, 12, 32, 1, False), (64, 12, 8, 9, False)],
)
def test_the_search_is_chosen_only_where_it_can_skip_much(pairs, count, side, exceptions, chosen):
    auditor = cw.Auditor(cw.atlas.stored(), cw.grid(side, side), exceptions=exceptions)
    witnesses = torch.rand(count, 3, 256, 256).expand(pairs, -1, -1, -1, -1)
    assert isinstance(auditor.prepare(witnesses, witnesses[:, 2])[0], pruned.PrunedEvaluator) == chosen


def test_a_search_hands_noise_and_values_out_of_range_to_the_full_kernel(shares_read):
    auditor, witnesses = cw.Auditor(cw.atlas.stored(), cw.grid(2), threshold=0.1), torch.rand(4, 9, 3, 90, 90)
    edited = torch.rand(4, 3, 90, 90)
    assert not auditor(witnesses, edited).accepted.any() and shares_read == [1]
    edited[::2] = witnesses[::2, 2]
    assert assert_exact(auditor, witnesses, edited, True)[0].accepted.tolist() == [True, False, True, False]
    assert 0.5 < shares_read[1] < 0.6
    edited[2, 1, 7, 7] = 9
    with pytest.raises(cw.InputError, match=r"edited has values from .* in pair 2"):
        auditor(witnesses, edited)


def test_a_batch_with_labels_that_starts_like_noise_is_read_in_full(shares_read):
    roles, witnesses = cw.Roles.from_labels(cw.grid(2).masks(64, 64).byte().argmax(1)), torch.rand(4, 9, 3, 64, 64)
    auditor = cw.Auditor(cw.atlas.stored(), roles, threshold=0.1)
    assert not auditor(witnesses, torch.rand(4, 3, 64, 64)).accepted.any() and not shares_read
    assert auditor(witnesses, witnesses[:, 2].contiguous()).accepted.all() and shares_read
