"""On a device without float64, audits compute what needs it on the CPU, and agree with the CPU's."""

from dataclasses import fields

import pytest
import torch

import cwtorch as cw
from tests.no_float64 import MPS, NoFloat64

GENERATOR = torch.Generator().manual_seed(0)
SOURCE = torch.nn.functional.interpolate(torch.rand(2, 3, 12, 12, generator=GENERATOR), size=48, mode="bilinear")
EDITED = 0.9 * SOURCE + 0.05
EDITED[1, :, :16, :16] = 1
FREE = torch.zeros(2, 48, 48, dtype=torch.bool)
FREE[:, 30:40, 30:40] = True
AUDITORS = {
    "gain and bias": lambda: (cw.atlas.gain_bias(cw.atlas.shifts(1)), "rmse"),
    "highlights": lambda: (cw.atlas.gain_bias(ignore_saturated=True), "rmse"),
    "mixtures": lambda: (cw.atlas.mixtures(2, lambda x: torch.stack([x, 1 - x], 1)), "rmse"),
    "rotations": lambda: (cw.atlas.rotations([0, 5]), "dssim"),
    "aligned": lambda: (cw.atlas.aligned(), "adaptive"),
}


def test_the_stand_in_refuses_what_mps_refuses():
    with NoFloat64():
        there = torch.ones(2, device="mps") + torch.ones(2).to(MPS)
        assert (there.device, there.cpu().double().device.type) == (MPS, "cpu")
        for refused in (there.double, there.numpy, lambda: there + torch.ones(2), lambda: there.cpu().double().to(MPS)):
            with pytest.raises((TypeError, RuntimeError), match=r"(?i)mps"):
                refused()


@pytest.mark.parametrize("name", AUDITORS)
def test_verdicts_gradients_and_explanations_are_those_of_the_cpu(name):
    def results(device):
        atlas, loss = AUDITORS[name]()
        auditor = cw.Auditor(atlas, cw.grid(2, 2), loss, threshold=0.02)
        source, edited, free = (each.to(device, copy=True) for each in (SOURCE, EDITED, FREE))
        verdict = auditor(source, edited.requires_grad_(), free=free)
        values = [getattr(verdict, field.name) for field in fields(verdict)]
        assert {each.device for each in values if isinstance(each, torch.Tensor)} == {torch.device(device)}
        (gradient,) = torch.autograd.grad(verdict.grade[1], edited)
        why = auditor.explain(source[1], edited[1], free=free[1])
        assert why.text.startswith("Rejected")
        return verdict.grade.cpu(), verdict.accepted.cpu(), gradient.cpu(), why.repair

    expected = results("cpu")
    with NoFloat64():
        found = results(MPS)
    torch.testing.assert_close(found, expected, rtol=0.01, atol=1e-3)


def test_fits_programs_and_messages_need_no_float64_on_the_device():
    with NoFloat64():
        best = cw.affine_minimax(torch.tensor([[1.0], [-1.0]]).to(MPS), torch.tensor([0.0, 1.0]).to(MPS), box=(-1, 1))
        assert (best.grade.item(), best.point.tolist(), best.point.device) == (0.5, [0.5], MPS)
        small = torch.rand(20, 1, 2, 2).to(MPS)
        atlas = cw.atlas.PCARidge.fit(small, {"dim": small / 2}, components=4, ridge=1e-9)
        auditor = cw.Auditor(atlas, cw.grid(1, 1), min_audited=0).calibrate(small, small / 2, 0.9, action="dim")
        assert auditor.action_thresholds["dim"] < 1e-5
        convex = cw.Auditor(cw.atlas.gain_bias(), cw.grid(1, 1), min_audited=0)
        assert convex.calibrate(small, small, 0.9, action=0)(small, small, action=0).accepted.all()
        with pytest.raises(cw.InputError, match="outside value_range"):
            auditor(255 * small, 255 * small)
