import json
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

import cwtorch as cw
from cwtorch.training import AuditMetric, unpadded

OWN = {None: [0, 1, 2], "one": [0], "two": [1, 2]}
TABLE = st.lists(st.lists(st.sampled_from([0, 0.125, 0.25, 0.5, 1]), min_size=4, max_size=4), min_size=3, max_size=3)
PAIR = st.tuples(st.one_of(TABLE, TABLE, TABLE, st.just([[math.nan] * 4] * 3)), st.booleans())


def by_hand(tables, exceptions, action):
    def grade(costs):
        return sorted(costs)[-1 - exceptions]

    rows, blocked = [], []
    for table in (table for table in tables if not math.isnan(table[0][0])):
        own = [table[witness] for witness in OWN[action]]
        free, asked, local = min(map(grade, table)), min(map(grade, own)), grade(map(min, zip(*table, strict=True)))
        repair = min(sum(cost > 0.25 for cost in costs) for costs in own)
        rows.append([asked <= 0.25, local <= 0.25, local <= 0.25 < free, free, asked, repair])
        blocked.append([cost > 0.25 for cost in min(own, key=grade)])
    sums = torch.tensor(rows, dtype=torch.float32).view(-1, 6).sum(0)
    return {
        **dict(zip(["acceptance", "local_acceptance", "patchwork_rate"], sums[:3] / len(tables), strict=True)),
        **dict(zip(["mean_grade", "mean_requested", "mean_repair"], sums[3:] / len(rows), strict=True)),
        "blocking": torch.tensor(blocked, dtype=torch.float32).view(-1, 4).mean(0),
        "invalid": torch.tensor(len(tables) - len(rows)),
        "count": torch.tensor(len(tables)),
    }


@pytest.mark.filterwarnings("ignore:every pair was invalid")
@given(st.lists(st.lists(PAIR, max_size=5), min_size=1, max_size=3), st.integers(0, 2), st.sampled_from(list(OWN)))
def test_equals_a_count_by_hand(images, device, batches, exceptions, action):
    atlas = cw.atlas.stored(["a", "b", "c"], ["one", "two", "two"])
    auditor = cw.Auditor(atlas, cw.grid(1, 4), exceptions=exceptions, threshold=0.25)
    metric, plain = AuditMetric(auditor), AuditMetric(auditor)
    for batch in batches:
        pair = images(torch.tensor([table for table, _ in batch], device=device).view(-1, 3, 4))
        keep = torch.tensor([kept for _, kept in batch], dtype=torch.bool, device=device)
        metric.update(*pair, action=action, keep=keep)
        plain.update(auditor(*pair, action=action), keep=keep)
    expected = by_hand([table for batch in batches for table, kept in batch if kept], exceptions, action)
    found = {**metric.compute(), "blocking": metric.compute()["blocking"]}
    assert found.pop("nothing_to_audit") == 0
    torch.testing.assert_close(found, expected, equal_nan=True, check_device=False)
    torch.testing.assert_close(plain.totals, metric.totals)


def test_a_pair_with_nothing_to_audit_is_counted_outside_the_rate(device):
    metric = AuditMetric(cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=0.1))
    source, free = torch.rand(3, 1, 16, 16, device=device), torch.zeros(3, 16, 16, device=device)
    edited = source.clone()
    free[0], edited[1] = 1, torch.nan
    metric.update(source, edited, free=free)
    found = metric.compute()
    assert [found[name] for name in ("nothing_to_audit", "count", "invalid", "acceptance")] == [1, 2, 1, 0.5]


def test_state_is_small_exact_and_stays_in_place(auditor, images):
    metric = AuditMetric(auditor)
    torch.nn.Sequential(metric).to(torch.bfloat16).half()
    state = metric.totals
    witnesses, edited = images(torch.zeros(257, 3, 4))
    with torch.inference_mode():
        metric.reset()
        metric.update(witnesses, edited)
    metric.update(witnesses, edited.requires_grad_())
    metric.update(auditor(witnesses, edited))
    assert metric.compute()["count"] == 771 and metric.totals is state and state.grad_fn is None
    assert len(metric.metric_state) == 1 and state.shape == (13,)
    assert metric(witnesses[:2], edited[:2])["count"] == 2 and metric.compute()["count"] == 773
    assert metric.totals is state


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_update_reads_nothing_on_the_host(auditor, images):
    """Fake tensors hold no values, so any read would raise."""
    with FakeTensorMode():
        metric = AuditMetric(auditor)
        pair, flags = images(torch.rand(4, 3, 4)), torch.rand(4, 2, 8) > 0.5
        metric.update(*pair, action=torch.zeros(4, dtype=torch.int64), free=flags, keep=flags[:, 0, 0])
        with pytest.raises(DataDependentOutputException):
            metric.compute()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_update(auditor, images):
    metric, (witnesses, edited) = AuditMetric(auditor), images(torch.zeros(5, 3, 4, device="cuda"))
    metric.update(witnesses, edited, action="two")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        metric.update(witnesses, edited, action="two")
    metric.reset()
    graph.replay()
    edited.fill_(1)
    graph.replay()
    assert (metric.compute()["count"], metric.compute()["acceptance"]) == (10, 0.5)


def test_a_wrong_range_is_invalid_and_said(auditor, images):
    metric, (witnesses, edited) = AuditMetric(auditor), images(torch.zeros(2, 3, 4))
    metric.update(witnesses + 200, edited + 200)
    with pytest.warns(UserWarning, match="value_range"):
        result = metric.compute()
    assert (result["invalid"], result["acceptance"]) == (2, 0)


def test_bad_arguments(auditor, images):
    metric, pair = AuditMetric(auditor), images(torch.ones(2, 3, 4))
    with pytest.raises(cw.InputError, match="keep was"):
        metric.update(*pair, keep=torch.tensor([0, 1]))
    with pytest.raises(cw.InputError, match="max_roles"):
        metric.update(*pair, roles=cw.grid(2, 4))
    metric.update(*pair, roles=cw.grid(1, 2))
    assert metric.compute()["blocking"].tolist() == [1, 1, 0, 0]


@given(st.integers(1, 20), st.integers(1, 7), st.booleans())
def test_unpadded_keeps_each_sample_once(size, ranks, shuffle):
    samplers = [DistributedSampler(range(size), ranks, rank, shuffle) for rank in range(ranks)]
    kept = [index for each in samplers for index, real in zip(each, unpadded(each), strict=True) if real]
    assert sorted(kept) == list(range(size))


@given(st.integers(1, 20), st.integers(1, 5), st.integers(1, 4))
def test_unpadded_sees_through_loaders(regrouped, size, ranks, batch):
    for wrap in (lambda each: BatchSampler(each, batch, False), regrouped):
        loaders = [
            DataLoader(range(size), batch_sampler=wrap(DistributedSampler(range(size), ranks, rank)))
            for rank in range(ranks)
        ]
        kept = torch.cat([torch.cat(list(loader))[unpadded(loader)] for loader in loaders])
        assert sorted(kept.tolist()) == list(range(size))


@pytest.mark.parametrize("wrap", [lambda metric: metric, lambda metric: Running(metric, window=2)])
def test_metrics_that_agree_on_the_first_batch_stay_apart(auditor, images, wrap):
    strict = AuditMetric(auditor)
    loose = strict.clone()
    loose.auditor.threshold = 0.75
    original = MetricCollection({"strict": wrap(strict), "loose": wrap(loose)})
    for prefix, both in (("val/", original.clone(prefix="val/")), ("", original)):
        for cost in (0, 0.5):
            both.update(*images(torch.full((2, 3, 4), cost)))
        found = both.compute()
        assert (found[f"{prefix}strict_acceptance"], found[f"{prefix}loose_acceptance"]) == (0.5, 1)
        assert all(value.dim() == 0 for value in found.values())


def test_blocking_is_there_by_name(images):
    metric = AuditMetric(cw.Auditor(cw.atlas.stored(["a", "b", "c"]), cw.grid(1, 1), threshold=0.25))
    found = metric(*images(torch.ones(2, 3, 4)))
    assert "blocking" in found and found.get("blocking").tolist() == [1] and "blocking" not in list(found)
    assert found.pop("blocking").tolist() == [1] and found.get("blocking") is None
    with pytest.raises(KeyError):
        del found["blocking"]


def test_persistent_sums_are_restored(auditor, images):
    metric = AuditMetric(auditor)
    metric.persistent(True)
    metric.update(*images(torch.ones(2, 3, 4)))
    saved = metric.state_dict()
    format_1 = {
        "totals": torch.cat([metric.totals[:8], metric.totals[9:]]),
        "auditor._extra_state": torch.tensor([0.25]),
    }
    for checkpoint in (saved, format_1):
        resumed = AuditMetric(auditor)
        resumed.load_state_dict(checkpoint)
        resumed.update(*images(torch.zeros(2, 3, 4)))
        assert resumed.compute()["acceptance"] == 0.5


@pytest.mark.parametrize("wrap", [AuditMetric, cw.training.WitnessLoss, lambda auditor: auditor])
def test_an_earlier_checkpoint_loads_and_keeps_the_threshold(auditor, wrap):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(2, 2)})
    without_audit = model.state_dict()
    model["audit"] = wrap(cw.Auditor(auditor.atlas, auditor.roles))
    before_calibration = model.state_dict()
    model["audit"] = wrap(auditor)
    for checkpoint in (without_audit, before_calibration):
        model.load_state_dict(checkpoint, strict=True)
        assert auditor.threshold == 0.25


RANK = """
import json, sys, torch, torch.distributed as dist, cwtorch as cw
from torch.utils.data import DataLoader, DistributedSampler
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
metric = cw.training.AuditMetric(cw.Auditor(cw.atlas.identity(), cw.grid(1, 4), threshold=0.25))
state, edits = metric.totals, torch.arange(7.0).view(7, 1, 1, 1).expand(7, 3, 2, 8) / 10
sampler, size = DistributedSampler(edits), 1 + 2 * rank
for batch, keep in zip(DataLoader(edits, size, sampler=sampler), cw.training.unpadded(sampler).split(size)):
    metric.update(torch.zeros_like(batch), batch, keep=keep)
results = [metric.compute(), metric.compute()]
metric.reset()
if rank:
    metric.update(edits, edits)
results.append(metric.compute())
assert metric.totals is state and "lightning" not in sys.modules
print(json.dumps([[float(each[name]) for name in ("count", "acceptance", "mean_grade")] for each in results]))
dist.destroy_process_group()
"""


def test_two_uneven_ranks(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = [[sys.executable, "-c", RANK, str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        for process in ranks:
            first, again, one_sided = json.loads(process.communicate(timeout=600)[0])
            assert first == again == pytest.approx([7, 3 / 7, 0.3]) and one_sided == [7, 1, 0]
    finally:
        for process in ranks:
            process.kill()
