"""What only a real GPU can show."""

import copy

import pytest
import torch
from torch import nn

import cwtorch as cw
from cwtorch.audit.evaluate import pruned
from cwtorch.training import AuditMetric, WitnessLoss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def rotated_pairs(**options):
    """An auditor, sources, unrelated edits, and the edits that witness 5 explains."""
    auditor = cw.Auditor(cw.atlas.rotations(range(9)), cw.grid(4, 4), threshold=0.01, **options)
    source, edited = torch.rand(2, 4, 3, 128, 128, device="cuda")
    return auditor, source, edited, auditor.atlas.render(source)[:, 5]


def captured(call):
    call()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_pixels_past_two_to_the_31():
    witnesses = torch.zeros(700, 4, 3, 512, 512, dtype=torch.uint8, device="cuda")
    edited = torch.zeros_like(witnesses[:, 0])
    assert witnesses[:-1].numel() > 2**31
    witnesses[-1, 3, :, 256:, 256:] = 51
    costs = cw.regional_costs(edited, witnesses, cw.grid(2, 2))
    assert costs.nonzero().tolist() == [[699, 3, 3]]
    assert costs.max().item() == pytest.approx(0.2)


def test_masks_past_two_to_the_31():
    source = torch.zeros(8200, 1, 512, 512, dtype=torch.uint8, device="cuda")
    edited, free = torch.zeros_like(source), torch.zeros_like(source, dtype=torch.bool)
    assert free[:-2].numel() > 2**31
    edited[-2:, :, 8:13, 8:13], free[-1, :, 10, 10] = 255, True
    verdict = cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=0.001, free_margin=2)(source, edited, free=free)
    assert (~verdict.accepted).nonzero().tolist() == [[8198]]


def test_costs_past_two_to_the_31():
    costs = torch.zeros(2**21 + 2, 4, 256, device="cuda")
    costs[-1, :, 255] = torch.tensor([0.9, 0.8, 0.7, 0.8])
    verdict = cw.certify(costs, 0.5)
    assert (~verdict.accepted).nonzero().tolist() == [[2**21 + 1]]
    assert (verdict.witness[-1].item(), verdict.certificate[-1].nonzero().tolist()) == (2, [[255]])


@pytest.mark.parametrize("route", ["plain", "masked", "pruned"])
def test_an_audit_replays_from_a_cuda_graph(route, monkeypatch):
    monkeypatch.setattr(pruned, "should_prune", lambda *_: route == "pruned")
    auditor, source, edited, coherent = rotated_pairs(free_margin=2)
    free = torch.rand(4, 128, 128, device="cuda") < 0.001 if route == "masked" else None
    graph, verdict = captured(lambda: auditor(source, edited, free=free))
    graph.replay()
    assert not verdict.accepted.any()
    edited.copy_(coherent)
    graph.replay()
    assert (verdict.accepted.tolist(), verdict.witness.tolist()) == ([True] * 4, [5] * 4)


def test_a_metric_counts_each_replay_of_a_cuda_graph():
    auditor, source, edited, coherent = rotated_pairs()
    metric = AuditMetric(auditor)
    graph, _ = captured(lambda: metric.update(source, edited))
    metric.reset()
    graph.replay()
    edited.copy_(coherent)
    for _ in range(3):
        graph.replay()
    assert (metric.compute()["count"].item(), metric.compute()["acceptance"].item()) == (16, 0.75)


def test_the_loss_and_its_gradient_replay_from_a_cuda_graph():
    auditor, source, edited, _ = rotated_pairs()
    loss = WitnessLoss(auditor)

    def gradient():
        leaf = edited.detach().requires_grad_()
        return torch.autograd.grad(loss(source, leaf), leaf)[0]

    graph, replayed = captured(gradient)
    edited.copy_(torch.rand_like(edited))
    graph.replay()
    assert replayed.any()
    torch.testing.assert_close(replayed, gradient())


def test_a_repeated_audit_runs_on_the_current_stream():
    auditor, source, edited, coherent = rotated_pairs()
    assert not auditor(source, edited).accepted.any()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # kernels on any other stream would overtake the copy
        edited.copy_(coherent)
        verdict = auditor(source, edited, sync=False)
    torch.cuda.synchronize()
    assert verdict.accepted.all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_auditor_serves_two_gpus():
    auditor, source, edited, _ = rotated_pairs()
    grades = [auditor(source.to(device), edited.to(device)).grade.cpu() for device in ("cuda:1", "cuda:0") * 2]
    assert all(torch.equal(grade, grades[0]) for grade in grades)


def test_feature_distances_equal_the_cpus_whatever_the_batch(monkeypatch):
    """In training mode, batch normalisation would change them."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), loss=cw.FeatureDistance(backbone, ["2", "4"]))
    source, edited = torch.rand(2, 4, 3, 32, 32)
    expected = auditor.costs(source, edited)
    for count, each in [(4, auditor), (1, auditor), (2, copy.deepcopy(auditor).cuda())]:
        found = each.costs(source[:count].cuda(), edited[:count].cuda())
        torch.testing.assert_close(found.cpu(), expected[:count], rtol=1e-3, atol=1e-4)
