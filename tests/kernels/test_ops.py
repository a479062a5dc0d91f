"""The ops under torch's own machinery: opcheck, autograd, transforms, the compiler, autocast and workers."""

import subprocess
import sys

import pytest
import torch

import cwtorch as cw
from cwtorch_kernels import selfcheck

ONE_OF_EACH_OP = {problem.op.name: problem for problem in selfcheck.problems()}


@pytest.mark.parametrize("name", ONE_OF_EACH_OP)
def test_opcheck(name, device):
    problem = ONE_OF_EACH_OP[name]
    tensors = tuple(each if each is None else each.to(device).nan_to_num(0, 0, 0) for each in problem.tensors)
    constants = {key: list(value) if isinstance(value, tuple) else value for key, value in problem.constants.items()}
    checks = "test_schema", "test_faketensor", "test_aot_dispatch_static"
    assert set(torch.library.opcheck(problem.op.custom, tensors, constants, test_utils=checks).values()) == {"SUCCESS"}


def doubles(device, *shape):
    return torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize(
    ("loss", "kind"), [("rmse", "weights"), ("mae", "labels"), ("max", "grid"), ("max", "weights")]
)
def test_gradcheck_of_stored_costs(loss, kind, device):
    roles = {
        "grid": cw.grid(2, 3),
        "labels": cw.Roles.from_labels(torch.randint(-1, 3, (2, 4, 9))),
        "weights": cw.Roles.from_masks(torch.rand(3, 4, 9) * (torch.rand(3, 4, 9) < 0.7)),
    }[kind]
    free = torch.rand(2, 4, 9, device=device) < 0.2

    def costs(edited, witnesses):
        return cw.regional_costs(edited, witnesses, roles, loss, free, (-1, 1))

    inputs = doubles(device, 2, 2, 4, 9), doubles(device, 2, 2, 2, 4, 9)
    assert torch.autograd.gradcheck(costs, inputs, check_forward_ad=True, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(costs, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize(("loss", "atlas"), [("rmse", "rotations"), ("max", "rotations"), ("rmse", "shifts")])
def test_gradcheck_of_a_warp_audit_in_source_and_edit(loss, atlas, device):
    atlas = cw.atlas.rotations([-15, 20], border="fill") if atlas == "rotations" else cw.atlas.shifts(1, border="fill")
    auditor = cw.Auditor(atlas, cw.grid(2, 2), loss, exceptions=1, threshold=0.1, value_range=(-1, 1))

    def outputs(source, edited):
        verdict = auditor(source, edited, action=1)
        return auditor.costs(source, edited), verdict.grade, verdict.requested

    assert torch.autograd.gradcheck(
        outputs, (doubles(device, 2, 1, 6, 10), doubles(device, 2, 1, 6, 10)), nondet_tol=1e-12, fast_mode=True
    )


def test_function_transforms_give_real_derivatives(device):
    edited, witnesses = torch.rand(2, 3, 8, 8, device=device), torch.rand(2, 3, 3, 8, 8, device=device)
    auditor, direction = cw.Auditor(cw.atlas.stored(), cw.grid(2, 2), threshold=0.1), torch.randn_like(edited)

    def total(images):
        return auditor(witnesses, images).grade.sum()

    (expected,) = torch.autograd.grad(total(edited.requires_grad_()), edited)
    assert expected.abs().max() > 0
    torch.testing.assert_close(torch.func.grad(total)(edited.detach()), expected)
    torch.testing.assert_close(torch.func.jvp(total, (edited.detach(),), (direction,))[1], (expected * direction).sum())
    batches = torch.rand(2, *edited.shape, device=device)
    torch.testing.assert_close(torch.vmap(total)(batches), torch.stack([total(batch) for batch in batches]))


@pytest.mark.parametrize("kind", ["warps", "stored", "transforms"])
def test_compiles_into_one_graph_with_gradients(kind, device):
    source, edited = torch.rand(2, 4, 3, 12, 16, device=device)
    free, action = torch.rand(4, 12, 16, device=device) < 0.1, torch.tensor([0, 1, 1, 0], device=device)
    labels = torch.randint(-1, 3, (4, 12, 16), device=device)
    atlas = {
        "warps": cw.atlas.rotations([0, 10]),
        "stored": cw.atlas.stored(),
        "transforms": cw.atlas.from_transforms({"same": lambda x: x, "dim": lambda x: x / 2}),
    }[kind]
    source = torch.stack([source, source / 2], 1) if kind == "stored" else source
    auditor = cw.Auditor(atlas, cw.grid(2, 2), threshold=0.4, free_margin=int(kind == "warps"))

    def step(edited):
        roles = cw.Roles.from_labels(labels, count=3) if kind == "stored" else None
        verdict = auditor(source, edited, action=action, free=free, roles=roles)
        return verdict.requested, verdict.accepted, verdict.certificate, verdict.audited

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if kind == "warps" else "aot_eager")
    results = [run(edited.requires_grad_()) for run in (step, compiled)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result[0].sum(), edited) for result in results))


def test_autocast_changes_nothing(device):
    source, edited = torch.rand(2, 2, 3, 20, 20, device=device)
    for atlas in (cw.atlas.rotations([0, 7]), cw.atlas.from_transforms({"mix": lambda x: x @ x.mT / 20})):
        with torch.autocast(device.type, torch.bfloat16):
            inside = cw.Auditor(atlas, cw.grid(2, 2), threshold=0.1)(source, edited).grade
        assert torch.equal(inside, cw.Auditor(atlas, cw.grid(2, 2), threshold=0.1)(source, edited).grade)


def test_scope_built_in_inference_mode_serves_a_later_backward():
    auditor, source = cw.Auditor(cw.atlas.rotations([0, 7]), cw.grid(2, 2), threshold=0.1), torch.rand(1, 3, 20, 20)
    edited = torch.rand_like(source, requires_grad=True)
    with torch.inference_mode():
        auditor(source, source)
    auditor(source, edited).grade.sum().backward()
    assert edited.grad.abs().sum() > 0


FORKED = """
import sys, torch, cwtorch as cw
torch.set_num_threads(2)
witnesses, edited = torch.rand(64, 4, 3, 72, 72), torch.rand(64, 3, 72, 72)
auditor = cw.Auditor(cw.atlas.stored(), cw.grid(2, 2), threshold=0.1)
grades = auditor(witnesses, edited).grade
assert torch.get_num_threads() == 2
def audit(_):
    torch.set_num_threads(2)
    return auditor(witnesses, edited).grade
options = dict(num_workers=2, multiprocessing_context="fork", timeout=100)
loader = torch.utils.data.DataLoader(range(2), collate_fn=audit, **options)
assert [torch.equal(each, grades) for each in loader] == [True, True]
assert not {"cvxpy", "ot", "pandas", "matplotlib", "cwtorch_kernels.costs.cuda"} & set(sys.modules)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_threads_survive_forked_workers_and_an_audit_loads_no_solver():
    done = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_threads_that_split_a_pair_give_the_serial_result(three_threads):
    edited, witnesses = torch.rand(2, 3, 200, 200, requires_grad=True), torch.rand(2, 4, 3, 200, 200)
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        costs = cw.regional_costs(edited, witnesses, cw.grid(3, 3))
        results.append((costs, *torch.autograd.grad(costs.sum(), edited)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
