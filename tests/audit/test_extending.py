"""A user's own losses and atlases."""

import math

import pytest
import torch

import cwtorch as cw
from tests import oracles


def absolute(edited, witnesses):
    return (edited[:, None] - witnesses).abs().mean(2)


class Absolute(cw.Loss):
    def errors(self, edited, witnesses):
        return absolute(edited, witnesses)


class Flips(cw.atlas.Atlas):
    """Three witnesses, in groups of the given sizes."""

    def __init__(self, sizes=(1, 2)):
        super().__init__(["same", "mirror", "upside down"])
        self.sizes = sizes

    def witnesses(self, source, value_range, dtype):
        images = torch.stack([source, source.flip(3), source.flip(2), source], 1)
        for group in images[:, : sum(self.sizes)].split(self.sizes, 1):
            yield cw.atlas.Witnesses(group)


ATLASES = {
    "identity": cw.atlas.identity(),
    "shifts": cw.atlas.shifts([(0, 0), (2, -3)]),
    "rotations": cw.atlas.rotations([0, 30]),
    "own": Flips(),
}


@pytest.mark.parametrize("loss", [absolute, Absolute()], ids=["function", "class"])
@pytest.mark.parametrize(
    ("atlas", "signed", "masked"),
    [("identity", False, False), ("shifts", False, True), ("rotations", True, False), ("own", True, True)],
)
def test_a_mean_of_absolute_errors_is_the_mae_with_its_gradient(atlas, loss, signed, masked, device):
    source, edited = torch.rand(2, 2, 3, 12, 16, device=device) * (1 + signed) - int(signed)
    free = torch.rand(2, 12, 16, device=device) < 0.3 if masked else None
    results = []
    for each in (loss, "mae"):
        auditor = cw.Auditor(ATLASES[atlas], cw.grid(2, 3), each, threshold=0.3, value_range=(-int(signed), 1))
        verdict = auditor(source, edited.requires_grad_(), free=free)
        gradient = torch.autograd.grad(verdict.grade.sum(), edited)
        results.append((auditor.costs(source, edited, free=free), verdict.audited, gradient))
    torch.testing.assert_close(*results)


def test_a_function_gets_floats_from_0_to_1_and_cannot_spoil_them():
    edited, witnesses = torch.randint(0, 256, (2, 3, 8, 8), dtype=torch.uint8), 2 * torch.rand(2, 2, 3, 8, 8) - 1
    expected = oracles.regional_costs(edited / 255, (witnesses + 1) / 2, oracles.grid_weights(2, 2, 8, 8), "mae")
    costs = cw.regional_costs(edited, witnesses, cw.grid(2), absolute, value_range=(-1, 1))
    assert costs.numpy() == pytest.approx(expected, abs=1e-6)

    edited, before = torch.rand(2, 3, 8, 8), witnesses.abs_().clone()
    cw.regional_costs(edited, witnesses, cw.grid(2), lambda edited, witnesses: witnesses.zero_().sum(2))
    assert torch.equal(witnesses, before)


def test_a_function_can_hide_no_nan_and_sees_no_free_pixel():
    def blurred_mismatches(edited, witnesses):
        return torch.nn.functional.avg_pool2d((absolute(edited, witnesses) > 0.1).float(), 5, 1, 2)

    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), blurred_mismatches, threshold=0)
    source, free = torch.rand(2, 3, 16, 16), torch.zeros(2, 16, 16, dtype=torch.bool)
    edited = source.clone()
    edited[:, :, 4:8, 4:8], edited[:, 0, 5, 5], free[0, 4:8, 4:8] = 0, math.nan, True
    verdict = auditor(source, edited, free=free)
    assert (verdict.accepted.tolist(), verdict.reasons) == ([True, False], [None, "not finite"])


def test_wrong_errors_are_named():
    source = torch.rand(2, 3, 8, 8)
    signed = cw.Auditor(cw.atlas.identity(), cw.grid(2), lambda a, b: (a[:, None] - b).mean(2), threshold=1)
    edited = torch.stack([source[0], source[1] / 2])
    with pytest.raises(cw.InputError, match="negative error in pair 1"):
        signed(source, edited)
    assert signed(source, edited, sync=False).reasons == [None, "negative cost"]
    assert cw.training.WitnessLoss(signed, reduction="none")(source, edited).isnan().tolist() == [False, True]
    with pytest.raises(cw.InputError, match=r"returned a float32 tensor of shape \(2, 1\).*\(2, 1, 8, 8\)"):
        cw.regional_costs(edited, source[:, None], cw.grid(2), lambda a, b: absolute(a, b).mean((2, 3)))
    with pytest.raises(cw.InputError, match="'absolute', which is not convex"):
        cw.Auditor(cw.atlas.gain_bias(), cw.grid(2), absolute)


def test_an_own_loss_is_given_again_on_load(tmp_path):
    auditor, (source, edited) = cw.Auditor(cw.atlas.shifts(1), cw.grid(2), absolute), torch.rand(2, 9, 1, 8, 8)
    auditor.calibrate(source, edited, coverage=0.5).save(tmp_path / "a")
    loaded = cw.Auditor.load(tmp_path / "a", loss=absolute)
    assert loaded(source, edited).accepted.sum() == 5 and loaded.fingerprint() == auditor.fingerprint()
    for other in (None, Absolute(), "mae"):
        with pytest.raises(cw.InputError, match="saved with the loss 'absolute'"):
            cw.Auditor.load(tmp_path / "a", loss=other)


@pytest.mark.parametrize("sizes", [(3,), (1, 2), (1, 1, 1)])
@pytest.mark.parametrize("loss", ["rmse", "dssim"])
def test_every_group_of_an_own_atlas_counts(sizes, loss):
    source = torch.rand(3, 1, 12, 12)
    edited = torch.stack([source[0], source[1].flip(2), source[2].flip(1)])
    auditor = cw.Auditor(Flips(sizes), cw.grid(2), loss, threshold=1e-4)
    verdict = auditor(source, edited)
    assert verdict.accepted.all() and verdict.witness.tolist() == [0, 1, 2]
    assert '"upside down" explains every role' in auditor.explain(source[2], edited[2]).text
    assert cw.project(auditor, source, edited, range(3), range(3)).mask.int().tolist() == torch.eye(3).tolist()


def test_an_own_atlas_can_take_gain_and_bias_and_its_mistakes_are_named(tmp_path):
    source = torch.rand(1, 1, 12, 12) / 2
    verdict = cw.Auditor(cw.atlas.gain_bias(Flips()), cw.grid(2), threshold=1e-4)(source, 1.5 * source.flip(2))
    assert verdict.accepted and verdict.witness == 2
    for sizes in [(1, 1), (2, 2)]:
        with pytest.raises(cw.InputError, match=f"3 names, but gave {sum(sizes)} witnesses"):
            cw.Auditor(Flips(sizes), cw.grid(2), threshold=0.1)(source, source)
    cw.Auditor(Flips(), cw.grid(2)).save(tmp_path / "a")
    with pytest.raises(cw.InputError, match="'Flips' cannot be loaded"):
        cw.Auditor.load(tmp_path / "a")
