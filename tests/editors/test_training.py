"""The aligned atlas, the adaptive loss and `free="find"` in the metric, the hook and the training loss."""

import pytest
import torch

import cwtorch as cw
from cwtorch.training import AuditMetric, WitnessLoss, attach
from tests.editors.pictures import box

PATCH = box(40, 70, 40, 70)


def test_the_metric_and_the_hook_count_what_the_auditor_says(latent, fresh, device):
    source, edited = fresh[0].clone().to(device), fresh[1].masked_fill(PATCH, 1).to(device)
    source[0] = 0.5
    metric = AuditMetric(latent)
    metric.update(source, edited)
    assert [float(metric.compute()[name]) for name in ("count", "invalid", "acceptance")] == [6, 1, 0]

    def extract(args, kwargs, output):
        return {"source": source, "edited": output, "free": "find"}

    with attach(editor := torch.nn.Identity(), latent, extract=extract) as hook:
        editor(edited)
    assert float(hook.compute()["acceptance"]) == pytest.approx(5 / 6)


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_descent_removes_a_fault_and_leaves_free_pixels_alone(latent, fresh, temperature):
    source, free = fresh[0][:1], box(90, 128, 0, 50)[None]
    edited = (fresh[1][:1] + 0.08 * PATCH * torch.tensor([1, 0, -1])[:, None, None]).requires_grad_()
    loss, optimizer, before = (
        WitnessLoss(latent, temperature),
        torch.optim.Adam([edited], 0.004),
        edited.detach().clone(),
    )
    assert loss(source, edited, free=free) > 0.5
    for _ in range(40):
        optimizer.zero_grad()
        loss(source, edited, free=free).backward()
        optimizer.step()
    assert latent(source, edited.detach(), free=free).grade < 0.5 * latent(source, before, free=free).grade
    assert torch.equal(edited[:, :, free[0]], before[:, :, free[0]])


@pytest.mark.parametrize("free", [None, "find"])
def test_pairs_with_no_usable_fit_still_give_a_finite_loss_and_gradient(latent, fresh, free):
    source, edited = fresh[0][:4].clone(), fresh[0][:4].clone()
    source[0], edited[1], edited[2] = 0.5, 3 * torch.randn(3, 128, 128), 0
    with torch.autocast("cpu"):
        losses = WitnessLoss(latent, reduction="none")(source.requires_grad_(), edited.requires_grad_(), free=free)
    losses.sum().backward()
    assert losses[:3].min() > 1 > losses[3]
    assert torch.cat([losses, edited.grad.flatten(), source.grad.flatten()]).isfinite().all()


def test_gradients_are_those_of_the_costs():
    auditor = cw.Auditor(cw.atlas.shifts([(0, 0), (1, 0)]), cw.grid(1, 2), "adaptive")
    source, edited = (torch.rand(1, 2, 9, 13, dtype=torch.float64, requires_grad=True) for _ in range(2))
    free = torch.rand(1, 9, 13) < 0.1
    assert torch.autograd.gradcheck(lambda *images: auditor.costs(*images, free=free), (source, edited), fast_mode=True)


def test_an_audit_traces_whole_so_it_reads_nothing_on_the_host(latent, fresh):
    source, edited = fresh[0][:2], fresh[1][:2].masked_fill(PATCH, 1)

    def audit(source, edited):
        verdict = latent(source, edited, free="find")
        return verdict.grade, verdict.free

    torch.testing.assert_close(
        torch.compile(audit, backend="eager", fullgraph=True)(source, edited), audit(source, edited)
    )


def test_the_kernels_gradient_and_its_own_gradient_are_those_of_plain_torch(device):
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), "adaptive", value_range=(-1, 1))
    images, free = 2 * torch.rand(2, 2, 3, 15, 21, device=device) - 1, torch.rand(2, 15, 21, device=device) < 0.2

    def gradients(dtype):
        source, edited = (each.to(dtype).requires_grad_() for each in images)
        first = torch.autograd.grad(auditor.costs(source, edited, free=free).sum(), (source, edited))
        [again] = torch.autograd.grad(auditor.costs(source, edited, free=free).sum(), edited, create_graph=True)
        return [each.float() for each in (*first, *torch.autograd.grad(again.square().sum(), edited))]

    for ours, plain in zip(gradients(torch.float32), gradients(torch.float64), strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-3 * float(plain.abs().max()))
