"""What only a real GPU can show."""

import pytest
import torch

import cwtorch as cw
from cwtorch.audit import search

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_offsets_past_two_to_the_31():
    witnesses = torch.zeros(700, 4, 3, 512, 512, dtype=torch.uint8, device="cuda")
    edited = torch.zeros_like(witnesses[:, 0])
    assert witnesses[:-1].numel() > 2**31
    witnesses[-1, 3, :, 256:, 256:] = 51
    costs = cw.regional_costs(edited, witnesses, cw.grid(2, 2))
    assert costs.nonzero().tolist() == [[699, 3, 3]]
    assert costs.max().item() == pytest.approx(0.2)


@pytest.mark.parametrize("skipping", [False, True])
def test_an_audit_replays_from_a_cuda_graph(skipping, monkeypatch):
    monkeypatch.setitem(search.LEAST_WORK, "cuda", 0 if skipping else 1 << 60)
    auditor = cw.Auditor(cw.atlas.rotations(range(9)), cw.grid(4, 4), threshold=0.01)
    source, edited = torch.rand(2, 4, 3, 128, 128, device="cuda")
    assert not auditor(source, edited).accepted.any()  # also compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        verdict = auditor(source, edited)
    edited.copy_(auditor.atlas.render(source)[:, 5])
    graph.replay()
    assert (verdict.accepted.tolist(), verdict.witness.tolist()) == ([True] * 4, [5] * 4)
