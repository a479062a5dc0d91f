"""Every kind of atlas and loss, through the metric, the hook, the loss, and a scored run with its report."""

import pytest
import torch

import cwtorch as cw
from cwtorch import atlas

KINDS = {
    "shifts": lambda: (atlas.shifts(1), "rmse"),
    "rotation net": lambda: (atlas.rotation_net(-10, 10, 5), "rmse"),
    "transforms": lambda: (atlas.from_transforms({"same": lambda x: x, "dim": lambda x: x / 2}), "rmse"),
    "stored": lambda: (atlas.stored(), "rmse"),
    "learned": lambda: (atlas.PCARidge.fit(x := torch.rand(20, 3, 16, 16), {"same": x, "dim": x / 2}, 4), "rmse"),
    "gain and bias": lambda: (atlas.gain_bias(), "rmse"),
    "gain and bias of shifts": lambda: (atlas.gain_bias(atlas.shifts([(0, 0), (0, 1)])), "rmse"),
    "mixtures": lambda: (atlas.mixtures(2), "rmse"),
    "structural": lambda: (atlas.identity(), "dssim"),
    "features": lambda: (atlas.identity(), cw.FeatureDistance(torch.nn.Conv2d(3, 4, 1))),
}


@pytest.fixture(params=KINDS)
def case(request, device):
    """Four pairs: two untouched, one inverted on its right half, and one with NaN."""
    witnesses, loss = KINDS[request.param]()
    source = torch.rand(4, 3, 16, 16, device=device)
    edited = source.clone()
    edited[2, ..., 8:], edited[3] = 1 - source[2, ..., 8:], torch.nan
    source = torch.stack([source, source.roll(1, 2)], 1) if witnesses.source_dims == 5 else source
    return cw.Auditor(witnesses, cw.grid(2), loss, threshold=0.01), source, edited


def test_hook_and_metric(case):
    auditor, source, edited = case
    editor = torch.nn.Identity()
    with cw.training.attach(editor, auditor, extract=lambda args, kwargs, output: (source, output)) as hook:
        editor(edited)
    result = hook.compute()
    assert [result[name] for name in ("count", "invalid", "acceptance")] == [4, 1, 0.5]
    torch.testing.assert_close(result["mean_grade"], auditor(source, edited).grade[:3].mean())


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_loss(case, temperature):
    auditor, source, edited = case
    loss = cw.training.WitnessLoss(auditor, temperature, reduction="none")
    grade = auditor(source, edited).grade
    edited[1] = 4 * edited[1].flip(2)
    with torch.autocast(edited.device.type, torch.bfloat16):
        values = loss(source, edited.requires_grad_())
    (gradient,) = torch.autograd.grad(values.sum(), edited)
    assert values[3].isnan() and gradient.isfinite().all() and not gradient[3].any()
    torch.testing.assert_close(values[[0, 2]], grade[[0, 2]], rtol=0, atol=3 * temperature + 1e-5)
    assert (loss(source, edited - 0.01 * gradient.sign())[1:3] < values[1:3]).all()


def test_scoring(case, tmp_path):
    auditor, source, edited = case
    dataset, verdict = torch.utils.data.TensorDataset(source, edited), auditor(source, edited)
    for _ in range(2):
        cw.scoring.score(dataset, auditor, tmp_path, device=source.device)
    rows = cw.scoring.read_results(tmp_path)
    assert rows.accepted.tolist() == [True, True, False, False] and rows.error.isna().all()
    assert rows.grade.tolist() == pytest.approx(verdict.grade.tolist(), abs=1e-6)
    assert rows.parameters[:3].notna().all() == auditor.atlas.convex
    assert cw.scoring.write_report(tmp_path, dataset, auditor, worst=1).read_text("utf-8").count("<img") == 1
