"""Convex atlases against cvxpy on the pixels themselves, and against every choice of exceptions."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch

import cwtorch as cw
from experiments.scaling import sharpness, stratified_sharpness

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")  # the oracle's, on flat regions

TRIANGLE = np.array([[-1.0, 0, 0], [0, -1, 0], [1, 1, 0], [0, 0, 1], [0, 0, -1]]), np.array([0, 0, 1.2, 0.3, 0.3])
DOMAINS = {
    "box": (lambda: cw.atlas.box([0, -1, 0.2], [0.4, 1, 0.2]), lambda w: [w >= [0, -1, 0.2], w <= [0.4, 1, 0.2]]),
    "simplex": (lambda: cw.atlas.simplex(3), lambda w: [w >= 0, w.sum() == 1]),
    "polytope": (lambda: cw.atlas.polytope(*TRIANGLE), lambda w: [TRIANGLE[0] @ w <= TRIANGLE[1]]),
    "flat polytope": (
        lambda: cw.atlas.polytope(np.vstack([-np.eye(3), [[1, 2, 1], [-1, -2, -1]]]), [0, 0, 0, 1, -1]),
        lambda w: [w >= 0, w @ [1, 2, 1] == 1],
    ),
}


def oracle(basis, edited, masks, limits):
    """The grade of any set of roles with no exceptions. `basis` is (K,C,H,W), and `masks` (M,H,W) weights."""
    basis, edited, masks = (each.detach().cpu().double().numpy() for each in (basis, edited, masks))
    import cvxpy as cp  # here, so that the other tests run without it

    weights, level, excused = cp.Variable(len(basis)), cp.Variable(), cp.Parameter(len(masks))
    costs = []
    for mask in masks:
        root = np.sqrt(mask[mask > 0] / (mask.sum() * len(edited)))
        rows, targets = (basis[..., mask > 0] * root).reshape(len(basis), -1).T, (edited[:, mask > 0] * root).ravel()
        costs.append(cp.norm(rows @ weights - targets))
    problem = cp.Problem(cp.Minimize(level), [cp.hstack(costs) <= level + excused, level >= 0, *limits(weights)])

    @cache
    def grade(*roles):
        excused.value = np.array([0.0 if role in roles else 10.0 for role in range(len(masks))])
        return problem.solve(cp.CLARABEL)

    return grade


def tolerant(grade, roles, exceptions):
    return min(grade(*kept) for kept in combinations(roles, max(len(roles) - exceptions, 0)))


def lit(pairs, roles, noise=0.02, count=3):
    """Each of `roles` columns of 4 pixels has one of two mixtures."""
    basis = torch.rand(pairs, count, 1, 4, 4 * roles)
    mixed = (torch.randn(2, pairs, count, 1, 1, 1).softmax(2) * basis).sum(2)
    side = (torch.rand(pairs, 1, 1, roles) < 0.6).repeat_interleave(4, 3)
    return basis, torch.where(side, *mixed) + noise * torch.randn_like(mixed[0])


@pytest.mark.parametrize("name", DOMAINS)
@pytest.mark.parametrize("exceptions", [0, 2])
def test_every_field_equals_brute_force(device, name, exceptions):
    (basis, edited), roles, (domain, limits) = lit(3, 6), cw.grid(1, 6), DOMAINS[name]
    basis[1, 1], basis[2, :, :, :, :8] = basis[1, 0], 0.5  # dependent images, and flat regions
    atlas, threshold = cw.atlas.mixtures(domain()), 0.08
    auditor = cw.Auditor(atlas, roles, exceptions=exceptions, threshold=threshold)
    verdict = auditor(basis.to(device), edited.to(device))
    assert (
        verdict.valid.all()
        and (verdict.upper - verdict.lower).max() < 1e-6
        and verdict.lower.device == verdict.grade.device
    )
    at_best = cw.regional_costs(edited, atlas.render(basis, parameters=verdict.parameters.cpu()), roles)[:, 0]
    torch.testing.assert_close(
        at_best.sort(descending=True).values[:, exceptions], verdict.grade.cpu(), rtol=0, atol=1e-6
    )
    assert torch.equal(verdict.blocked.cpu(), at_best > threshold)
    for pair in range(3):
        grade, proof = oracle(basis[pair], edited[pair], roles.masks(4, 24)[0], limits), verdict.certificate[pair]
        truth = tolerant(grade, range(6), exceptions)
        assert verdict.lower[pair] - 1e-7 <= truth <= verdict.upper[pair] + 1e-7
        assert tolerant(grade, proof.nonzero()[:, 0].tolist(), exceptions) == pytest.approx(truth, abs=1e-6)
        assert exceptions or proof.sum() <= domain().dimension + 1
        assert verdict.local[pair].item() == pytest.approx(sorted(map(grade, range(6)))[-1 - exceptions], abs=1e-6)
        repair = next(size for size in range(7) if tolerant(grade, range(6), size) <= threshold)
        assert verdict.repair[pair] == verdict.repair_lower[pair] == repair


def test_gain_and_bias_with_soft_roles_and_a_free_mask(device):
    source, edited = torch.rand(2, 2, 3, 9, 11)
    masks, free = torch.rand(4, 9, 11) * (torch.rand(4, 9, 11) < 0.6), torch.rand(2, 9, 11) < 0.2
    auditor = cw.Auditor(cw.atlas.gain_bias(), cw.Roles.from_masks(masks), threshold=0.1, value_range=(-1, 1))
    hidden = torch.where(free[:, None], torch.nan, 2 * edited - 1)
    verdict = auditor(2 * source.to(device) - 1, hidden.to(device), free=free.to(device))
    planes, low, high = torch.eye(3)[:, :, None, None], np.repeat([0.5, -0.1], 3), np.repeat([2, 0.1], 3)
    for pair in range(2):
        basis = torch.cat([planes * source[pair], planes.expand(3, 3, 9, 11)])
        grade = oracle(basis, edited[pair], masks * ~free[pair], lambda w: [w >= low, w <= high])
        assert verdict.grade[pair].item() == pytest.approx(grade(0, 1, 2, 3), abs=1e-6)


@pytest.mark.parametrize("exceptions", [0, 1])
def test_the_explanation_and_nerve_equal_brute_force(exceptions):
    (basis, edited), roles = lit(1, 6, 0.01), cw.grid(1, 6)
    edited[..., 12:20], edited[..., 20:] = basis[:, 1, ..., 12:20], basis[:, 2, ..., 20:]
    why = cw.Auditor(cw.atlas.mixtures(3), roles, exceptions=exceptions, threshold=0.03).explain(basis[0], edited[0])
    grade = oracle(basis[0], edited[0], roles.masks(4, 24)[0], DOMAINS["simplex"][1])
    every = [each for size in range(7) for each in combinations(range(6), size)]
    grades = [tolerant(grade, each, exceptions) for each in every]
    assert [why.nerve.grade(each) for each in every] == pytest.approx(grades, abs=1e-6)
    faces, others = (
        [set(each) for each, value in zip(every, grades, strict=True) if (value <= 0.03) == fits]
        for fits in (True, False)
    )
    minimal = sorted(sorted(a) for a in others if not any(b < a for b in others))
    assert sorted(why.nerve.minimal_explanations()) == minimal and why.certificate in minimal
    assert sorted(why.nerve.maximal_faces()) == sorted(sorted(a) for a in faces if not any(a < b for b in faces))
    kept = cw.atlas.mixtures(3).render(basis, parameters=torch.tensor([list(why.repair_parameters.values())]))
    assert (cw.regional_costs(edited, kept, roles)[0, 0] > 0.03 + 1e-6).nonzero()[:, 0].tolist() == why.repair
    assert why.repair_range == (len(why.repair),) * 2 and "weight 0 =" in why.text and "patchwork" in why.text
    assert None not in why.favourites and why.figure().axes[0].get_title() == "Best witness: mixture"


@pytest.mark.parametrize("dimensions", [(3,), (0, 1, 2), (1, 4, 2)])
def test_theorem_5_is_sharp(dimensions):
    auditor, basis, edited = stratified_sharpness(dimensions)
    expected = sum(dimensions) + len(dimensions), 1, 0
    assert sharpness(auditor.explain(basis.float(), edited.float())) == pytest.approx(expected, abs=1e-6)


def test_the_gradient_is_that_of_the_optimum(device):
    """Several roles are active, so no one role's gradient would do."""
    basis, edited = (each.to(device).requires_grad_() for each in lit(4, 6))
    for exceptions in (0, 1):
        auditor = cw.Auditor(cw.atlas.mixtures(3), cw.grid(1, 6), exceptions=exceptions, threshold=0.1)
        verdict, steps = auditor(basis, edited), [1e-4 * torch.randn_like(each) for each in (basis, edited)]
        assert verdict.certificate.sum(1).min() > 1
        slopes = torch.autograd.grad(verdict.grade.sum(), (basis, edited))
        ahead, behind = (auditor(basis + sign * steps[0], edited + sign * steps[1]).upper for sign in (1, -1))
        predicted = sum((slope * step).flatten(1).sum(1) for slope, step in zip(slopes, steps, strict=True))
        torch.testing.assert_close(predicted.double(), (ahead - behind) / 2, rtol=0.02, atol=2e-8)
        costs = auditor.costs(basis, edited)
        assert costs.requires_grad and torch.equal(cw.certify(costs, 0.1, exceptions).grade, verdict.grade)


def test_a_repair_past_the_limit_is_a_range_that_holds_the_truth(monkeypatch):
    (basis, edited), auditor = lit(16, 14, 0.04), cw.Auditor(cw.atlas.mixtures(3), cw.grid(1, 14), threshold=0.05)
    mixed = (torch.randn(16, 3, 1, 1, 14).mul(0.4).softmax(1).repeat_interleave(4, 4) * basis).sum(1)
    edited[8:] = mixed[8:]  # a mixture for each role, so that conflicts need three roles
    monkeypatch.setattr(cw.audit.evaluate.convex, "REPAIR_SOLVES", 1)
    hurried = auditor(basis, edited)
    grades = [
        cw.Auditor(auditor.atlas, auditor.roles, exceptions=s, threshold=0.05)(basis, edited, False) for s in range(14)
    ]
    truth = sum((~each.accepted).long() for each in grades)
    assert (hurried.repair_lower <= truth).all() and (truth <= hurried.repair).all()
    assert (hurried.repair_lower < hurried.repair).any()
    assert [auditor.explain(*pair).repair_range for pair in zip(basis, edited, strict=True)] == [
        (n, n) for n in truth.tolist()
    ]


def test_an_open_gap_is_not_valid(monkeypatch):
    from cwtorch_kernels.minimax import cpu

    def hurried(*arguments, fit=cpu.fit):
        result = fit(*arguments)
        result.bounds[0, :, 0] -= 1e-5
        return result

    monkeypatch.setattr(cpu, "fit", hurried)
    (basis, edited), auditor = lit(2, 4), cw.Auditor(cw.atlas.mixtures(3), cw.grid(1, 4), threshold=1)
    verdict = auditor(basis, edited)
    assert verdict.valid.tolist() == verdict.accepted.tolist() == [False, True]
    assert auditor.explain(basis[0], edited[0]).text == "No result: the solver did not prove its answer."
