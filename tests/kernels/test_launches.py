"""The CUDA route through the public API, with no GPU: how much it launches, and what happens without Triton."""

import sys
import warnings
from collections import defaultdict
from functools import cache, partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cwtorch as cw
from cwtorch.audit.evaluate import pruned
from cwtorch.training import AuditMetric, WitnessLoss
from cwtorch_kernels import dispatch, selfcheck

triton = pytest.importorskip("triton")
from benchmarks.absent_gpu import AbsentGPU  # noqa: E402
from cwtorch_kernels.launch import Launcher  # noqa: E402

NO_KERNEL = {"empty", "new_empty", "empty_like", "empty_strided", "set_", "_local_scalar_dense"}


class TorchCalls(TorchDispatchMode):
    """Lists the torch operators that run, views aside."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(dispatch, "dispatch_mode_active", lambda: 0)  # or the mode would change the route
    with AbsentGPU().as_backend() as gpu:
        yield gpu


def launches(gpu, call):
    """The kernels of a repeated call, Triton's and torch's."""
    call()
    gpu.launches.clear()
    with TorchCalls() as calls:
        call()
    return [launch.kernel.name for launch in gpu.launches] + [name for name in calls.names if name not in NO_KERNEL]


def pairs(atlas, **options):
    edited = torch.rand(3, 3, 64, 64)
    source = torch.rand(3, 9, 3, 64, 64) if atlas == "stored" else torch.rand_like(edited)
    atlases = {"stored": cw.atlas.stored(), "shifts": cw.atlas.shifts(1), "rotations": cw.atlas.rotations(range(9))}
    return cw.Auditor(atlases[atlas], cw.grid(4), threshold=0.1, **options), source, edited


@pytest.mark.parametrize("atlas", ["stored", "shifts", "rotations"])
@pytest.mark.parametrize(("work", "most"), [("audit", 2), ("mask and margin", 4), ("update", 3), ("loss", 8)])
def test_launches_are_few(gpu, atlas, work, most):
    auditor, source, edited = pairs(atlas, free_margin=8)
    free, metric, loss = torch.rand(3, 64, 64) < 0.01, AuditMetric(auditor), WitnessLoss(auditor)
    calls = {
        "audit": lambda: auditor(source, edited).accepted,
        "mask and margin": lambda: auditor(source, edited, free=free).accepted,
        "update": lambda: metric.update(source, edited),
        "loss": lambda: torch.autograd.grad(loss(source, edited.requires_grad_()), edited),
    }
    names = launches(gpu, calls[work])
    assert "decide_pairs" in names
    assert len(names) <= most, names


@pytest.mark.parametrize(
    ("atlas", "labelled", "kernel"),
    [("stored", False, "bands"), ("shifts", False, "windows"), ("stored", True, "products")],
)
def test_cells_that_programs_share_take_no_further_launch(gpu, atlas, labelled, kernel):
    edited = torch.zeros(1, 1, 512, 512)
    source = edited[:, None].expand(1, 3, 1, 512, 512) if atlas == "stored" else edited
    roles = cw.Roles.from_labels(torch.arange(512).expand(512, 512) // 256) if labelled else cw.grid(2)
    auditor = cw.Auditor(getattr(cw.atlas, atlas)(), roles, threshold=0.1)
    assert launches(gpu, lambda: auditor(source, edited)) == [kernel, "decide_pairs"]


@pytest.mark.parametrize("atlas", ["stored", "rotations"])
def test_a_pruned_audit_launches_at_most_12(gpu, atlas, monkeypatch):
    monkeypatch.setattr(pruned, "should_prune", lambda *_: True)
    auditor, source, edited = pairs(atlas)
    names = launches(gpu, lambda: auditor(source, edited))
    assert "plan_pairs" in names
    assert len(names) <= 12, names


def test_many_exceptions_among_many_roles_take_one_topk(gpu):
    costs = torch.rand(2, 3, 5000)
    assert launches(gpu, lambda: cw.certify(costs, 0.5, exceptions=100).local).count("topk") == 1


def test_a_selection_takes_one_allocation(gpu):
    costs = torch.rand(5, 4, 16)
    cw.certify(costs, 0.5)
    with TorchCalls() as calls:
        cw.certify(costs, 0.5)
    assert [name for name in calls.names if "empty" in name] == ["empty_strided"]


def test_a_repeated_launch_gets_what_its_kernel_was_compiled_for(gpu):
    """Alignments, strides, batch sizes and actions change between calls of one auditor."""
    auditor, _, _ = pairs("rotations", free_margin=2)
    metric, loss, memory = AuditMetric(auditor), WitnessLoss(auditor), torch.rand(20_000)
    for count, start, action in [(2, 0, None), (2, 1, None), (1, 0, 0), (2, 0, torch.tensor([0, 0])), (2, 0, 0)] * 2:
        source = memory[start : start + count * 3 * 32 * 32].view(count, 3, 32, 32)
        for edited in (source.clone(), source.mT, source.detach()):
            options = {"action": action, "free": (memory > 0.99)[start : start + count * 1024].view(count, 32, 32)}
            auditor(source, edited, **options)
            metric.update(source, edited, keep=(memory > 0.5)[start : start + count], **options)
            torch.autograd.grad(loss(source, edited.requires_grad_(), **options), edited)
    specialised = defaultdict(set)
    for kernel, _, _, arguments in gpu.launches:
        *_, bind = kernel.src.fn.device_caches[gpu.device]
        specialised[kernel].add(str(bind(*arguments)[1]))
    assert len(specialised) < len(gpu.launches) / 4
    assert [kernel.name for kernel, forms in specialised.items() if len(forms) > 1] == []


def test_the_dispatcher_reaches_the_same_kernels():
    """Autograd and `torch.compile` call an op through it, and it passes some constants by position."""
    problems = {problem.op: problem for problem in selfcheck.problems()}
    with AbsentGPU().as_backend() as gpu:
        for op, problem in problems.items():
            problem.on("cuda", torch.device("cpu"))
            direct, gpu.launches = [launch.kernel.name for launch in gpu.launches], []
            op._dispatched(*(each if each is None else each.clone() for each in problem.tensors), **problem.constants)
            assert [launch.kernel.name for launch in gpu.launches] == direct, problem.name
            gpu.launches.clear()


def test_later_launches_skip_the_jit_and_follow_the_current_stream(gpu, monkeypatch):
    auditor, source, edited = pairs("stored")
    auditor(source, edited)
    first, gpu.launches, gpu.stream = gpu.launches[-2:], [], 7
    monkeypatch.delattr(triton.JITFunction, "run")
    auditor(source, edited)
    assert [(each.kernel, each.grid, each.stream) for each in gpu.launches] == [(*each[:2], 7) for each in first]


def test_a_launcher_refuses_what_would_fail_on_a_gpu():
    with pytest.raises(ValueError, match="smaller batch"):
        Launcher(None, (1, 65536))
    with pytest.raises(ValueError, match="num_warps was 0"):
        Launcher(None, (1,), num_warps=0)
    with pytest.raises(TypeError, match="steps must hold only tuples"):
        Launcher(None, (1,), steps=((4, 1), None))


@pytest.mark.parametrize(("missing", "cause"), [("triton", "triton"), ("compiler", "find C compiler")])
def test_without_triton_a_cuda_audit_takes_the_reference_and_warns_once(missing, cause, monkeypatch, tmp_path):
    auditor, source, edited = pairs("shifts")
    expected = auditor(source, edited)
    if missing == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.delenv("CC", raising=False)
        for name in ("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"):
            monkeypatch.setenv(name, str(tmp_path))
        nvidia = triton.backends.backends["nvidia"].driver
        monkeypatch.setattr(nvidia, "is_active", lambda: True)
        monkeypatch.setattr(triton.runtime.driver, "_active", None)
        monkeypatch.setattr(triton.runtime.driver, "_default", None)
    backend_of, backends = dispatch.backend_of, []
    monkeypatch.setattr(dispatch, "has_triton", cache(dispatch.has_triton.__wrapped__))
    monkeypatch.setattr(
        dispatch, "backend_of", lambda _: backends.append(backend_of(torch.device("cuda"))) or backends[-1]
    )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        verdicts = [pairs("shifts")[0](source[:count], edited[:count]) for count in (3, 2)]
    assert set(backends) == {None}
    assert len(caught) == 1
    assert "plain torch" in str(caught[0].message)
    assert cause in str(caught[0].message)
    torch.testing.assert_close(verdicts[0].grade, expected.grade)


@pytest.mark.parametrize("border", ["ignore", "fill"])
def test_a_projection_launches_no_more_for_more_warps(gpu, monkeypatch, border):
    # No kernel runs, so the screen is taken to reject every pair.
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda tensor: torch.zeros(0, tensor.dim(), dtype=torch.int64))
    panel, counts = torch.rand(4, 1, 28, 28), []
    for angles in ([-5, 5], range(9)):
        auditor = cw.Auditor(cw.atlas.rotations(angles, border=border), cw.grid(4), threshold=0.1)
        counts.append(len(launches(gpu, partial(cw.project, auditor, panel, panel, range(4), range(4)))))
    assert counts[0] == counts[1] <= 70
