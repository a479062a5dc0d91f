import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.training import WitnessLoss


def by_hand(witnesses, edited, exceptions, temperature):
    """Plain torch, for four upright strips."""
    costs = (witnesses - edited[:, None]).square().unflatten(4, (4, -1)).mean((2, 3, 5)).sqrt()
    rest = costs.sort(2, descending=True).values[:, :, exceptions:]
    if not temperature:
        return rest[:, :, 0].amin(1)
    worst = (rest.double() / temperature).exp().mean(2)
    return (-temperature * (1 / worst).mean(1).log()).float()


@given(st.integers(0, 99), st.integers(0, 2), st.sampled_from([0, 0.05, 1]), st.booleans(), st.sampled_from([1, 6]))
def test_value_and_gradient_equal_plain_torch(device, seed, exceptions, temperature, asked, reach):
    """With `reach` 6 the edit overshoots the range, which an audit would refuse."""
    torch.manual_seed(seed)
    witnesses = torch.rand(5, 3, 3, 4, 8, device=device)
    edited = (reach * torch.rand(5, 3, 4, 8, device=device)).requires_grad_()
    auditor = cw.Auditor(cw.atlas.stored(actions=["one", "two", "two"]), cw.grid(1, 4), exceptions=exceptions)
    ours = WitnessLoss(auditor, temperature, reduction="none")(witnesses, edited, action="two" if asked else None)
    theirs = by_hand(witnesses[:, asked:], edited, exceptions, temperature)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), edited) for each in (ours, theirs)))
    gap = ours - by_hand(witnesses[:, asked:], edited, exceptions, 0)
    assert -temperature * math.log(4) - 1e-5 <= gap.min() and gap.max() <= temperature * math.log(3) + 1e-5


def test_a_large_batch_that_overshoots_is_pulled_back():
    """At this size the auditor reads only some cells."""
    source = torch.rand(40, 3, 256, 256)
    edited = (source + 3).requires_grad_()
    loss = WitnessLoss(cw.Auditor(cw.atlas.shifts(1), cw.grid(4)))(source, edited)
    loss.backward()
    assert loss.item() == pytest.approx(3, rel=1e-4) and edited.grad.min() == 0
    torch.testing.assert_close(edited.grad.sum((1, 2, 3)), torch.full((40,), 1 / 40))


@pytest.mark.parametrize("temperature", [0, 0.1])
def test_pairs_without_a_grade(auditor, images, temperature):
    witnesses, edited = images(torch.full((4, 3, 4), 0.5))
    edited[1] = torch.nan
    edited.requires_grad_()
    free = torch.zeros(4, 2, 8, dtype=torch.bool)
    free[2] = True
    each = WitnessLoss(auditor, temperature, reduction="none")(witnesses, edited, free=free)
    assert each.tolist() == pytest.approx([0.5, math.nan, 0, 0.5], nan_ok=True)
    gradient = torch.autograd.grad(each.mean(), edited)[0].sum((1, 2, 3))
    assert gradient.tolist() == pytest.approx([-0.25, 0, 0, -0.25])
    kept = WitnessLoss(auditor, temperature)(witnesses, edited, free=free, keep=torch.arange(4) != 1)
    assert kept.item() == pytest.approx(0.5)
    assert WitnessLoss(auditor, temperature)(witnesses[:0], edited[:0]).item() == 0


@pytest.mark.parametrize("scale", [255, 1 / 255])
def test_sources_in_another_range_are_refused_until_a_batch_suits_it(scale):
    source, loss = torch.rand(2, 3, 8, 8), WitnessLoss(cw.Auditor(cw.atlas.identity(), cw.grid(2)))
    for _ in range(2):
        with pytest.raises(cw.InputError, match=r"source has values from .* value_range=\(0, 1\)"):
            loss(scale * source, source)
    assert loss(source, source + 9).item() == pytest.approx(9)
    assert loss(source + 9, source).item() == pytest.approx(9)  # later steps read nothing on the host


def test_sources_are_checked_only_where_they_count_and_are_not_trained():
    source, free = torch.rand(2, 3, 8, 8), torch.zeros(2, 8, 8, dtype=torch.bool)
    source[0, :, 0], source[1], free[0, 0] = 1e9, 1e9, True
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2))
    assert WitnessLoss(auditor)(source, source, free=free, keep=torch.tensor([True, False])) == 0
    assert WitnessLoss(auditor)(source.requires_grad_(), source) == 0


def test_hinge_charges_only_the_excess(auditor, images):
    pair = images(torch.tensor([0.125, 0.75]).view(2, 1, 1).expand(2, 3, 4))
    assert WitnessLoss(auditor, hinge=True, reduction="sum")(*pair).item() == 0.5


@pytest.mark.parametrize("temperature", [0, 0.02])
def test_training_under_autocast(device, temperature):
    """It starts at an exact fit in one role, where a bare square root has no finite slope."""
    source = torch.rand(8, 3, 8, 8, device=device) * (torch.arange(8, device=device) > 3)
    editor = torch.nn.Conv2d(3, 3, 1, bias=False, device=device)
    loss, optimiser = (
        WitnessLoss(cw.Auditor(cw.atlas.identity(), cw.grid(2)), temperature),
        torch.optim.Adam(editor.parameters(), 0.05),
    )
    values = []
    for _ in range(60):
        with torch.autocast(device.type, torch.bfloat16):
            values.append(loss(source, editor(source)))
        optimiser.zero_grad()
        values[-1].backward()
        assert values[-1].dtype == torch.float32 and editor.weight.grad.isfinite().all()
        optimiser.step()
    assert values[-1] < values[0] / 5
