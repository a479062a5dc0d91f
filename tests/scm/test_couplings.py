import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from cwtorch import InputError, couplings
from tests.no_float64 import MPS, NoFloat64

COUPLINGS = [couplings.gumbel_max, couplings.comonotone, couplings.independent]
WEIGHT = st.sampled_from([0.0, 1e-300, 1e-20, 1e-9, 1.0]) | st.floats(0.01, 1)


@st.composite
def laws(draw, most=7):
    classes = draw(st.integers(min(2, most), most))
    row = st.lists(WEIGHT, min_size=classes, max_size=classes).filter(any)
    weights = torch.tensor([draw(row), draw(row)], dtype=torch.float64)
    return weights / weights.sum(-1, keepdim=True)


def frequencies(first, second, classes):
    return torch.bincount(first * classes + second, minlength=classes**2).view(classes, -1) / len(first)


@pytest.mark.parametrize("coupling", COUPLINGS)
@given(laws())
def test_marginals_are_the_two_laws_and_rare_rows_keep_their_digits(coupling, pair):
    joint = coupling(*pair)
    assert (joint >= 0).all()
    torch.testing.assert_close(joint.sum(1), pair[0], rtol=1e-9, atol=1e-305)
    torch.testing.assert_close(joint.sum(0), pair[1], rtol=0, atol=1e-14)


@pytest.mark.parametrize("coupling", COUPLINGS[:2])
@given(laws())
def test_equal_laws_never_change_class(coupling, pair):
    torch.testing.assert_close(coupling(pair[0], pair[0]), pair[0].diag(), rtol=0, atol=1e-15)


@given(laws(most=2))
def test_the_couplings_agree_for_two_classes(pair):
    torch.testing.assert_close(couplings.gumbel_max(*pair), couplings.comonotone(*pair), rtol=0, atol=1e-15)


def test_gumbel_max_equals_its_integral():
    p, q = np.random.default_rng(0).dirichlet(np.ones(5), 2)
    ratios, joint = q / p, couplings.gumbel_max(p, q)
    for i, j in zip(*np.nonzero(ratios[:, None] < ratios), strict=True):
        area = integrate.quad(lambda t: np.maximum(t * p, q).sum() ** -2, ratios[i], ratios[j], points=ratios)
        assert joint[i, j] == pytest.approx(p[i] * q[j] * area[0], abs=1e-12)
        assert joint[j, i] == 0


def test_joint_laws_match_simulated_mechanisms():
    p, q = torch.tensor([0.4, 0.0, 0.3, 0.2, 0.1]), torch.tensor([0.1, 0.2, 0.0, 0.3, 0.4])
    noise = torch.distributions.Gumbel(0, 1).sample((300_000, 5))
    raced = frequencies((p.log() + noise).argmax(-1), (q.log() + noise).argmax(-1), 5)
    torch.testing.assert_close(couplings.gumbel_max(p, q), raced, rtol=0, atol=0.003)
    u = torch.rand(300_000)
    cut = frequencies(torch.bucketize(u, p.cumsum(0)[:-1]), torch.bucketize(u, q.cumsum(0)[:-1]), 5)
    torch.testing.assert_close(couplings.comonotone(p, q), cut, rtol=0, atol=0.003)


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_gradients(coupling):
    logits = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: coupling(*z.softmax(-1)), logits)


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("second", [[0.0, 1.0, 1.0, -80.0], [-900.0, 3.0, -900.0, -60.0]])
def test_gradients_keep_the_marginals_at_ties_and_zeros(coupling, second):
    logits = torch.tensor([[0.0, 1.0, 1.0, -80.0], second], requires_grad=True)
    weights, (p, q) = torch.randn(2, 4), logits.softmax(-1)
    joint = coupling(p, q)
    (found,) = torch.autograd.grad(joint.sum(1) @ weights[0] + joint.sum(0) @ weights[1], logits)
    (wanted,) = torch.autograd.grad((logits.softmax(-1) * weights).sum(), logits)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_image_classifiers_batches_broadcast(coupling, dtype, device):
    p = (8 * torch.randn(2, 1, 300, device=device)).softmax(-1).to(dtype)
    q = (8 * torch.randn(3, 300, device=device)).softmax(-1).to(dtype)
    joint = coupling(p, q)
    assert (joint.shape, joint.dtype, joint.device) == ((2, 3, 300, 300), torch.float32, p.device)
    torch.testing.assert_close(joint[1, 2], coupling(p[1, 0], q[2]))
    torch.testing.assert_close(joint[1].sum(-2), q.float(), rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("observed", range(3))
def test_abducted_noise_reproduces_the_joint_laws(observed, device):
    p, q = torch.tensor([[0.7, 0.2, 0.1], [0.2, 0.3, 0.5]], device=device)

    def check(counterfactual, coupling):
        found = torch.bincount(counterfactual, minlength=3) / len(counterfactual)
        torch.testing.assert_close(found, coupling(p, q)[observed] / p[observed], rtol=0, atol=0.007)

    gumbel = couplings.abduct_gumbel(p, observed, 100_000)
    assert ((p.log() + gumbel).argmax(-1) == observed).all()
    check((q.log() + gumbel).argmax(-1), couplings.gumbel_max)
    before, after = (torch.special.ndtri(law.cumsum(0)[:-1]) for law in (p, q))
    normal = couplings.abduct_normal(p.new_zeros(()), before, observed, 100_000)
    assert (torch.bucketize(normal, before) == observed).all()
    check(torch.bucketize(normal, after), couplings.comonotone)


def test_gumbel_noise_averaged_over_outcomes_is_its_prior():
    p = torch.tensor([0.6, 0.4, 1e-30, 0.0])
    noise = couplings.abduct_gumbel(p, torch.multinomial(p, 5000, replacement=True))[0]
    assert min(stats.kstest(column, "gumbel_r").pvalue for column in noise.T.numpy()) > 0.005


@pytest.mark.parametrize("score", [0.0, 9.0, -38.0, 40.0, -3000.0])
@pytest.mark.parametrize("observed", range(3))
def test_normal_noise_is_the_truncated_law_far_into_the_tails(score, observed):
    edges = np.array([-np.inf, -0.5, 0.5, np.inf]) - score
    noise = couplings.abduct_normal(score, [-0.5, 0.5], observed, 2000).numpy()
    assert stats.kstest(noise, stats.truncnorm(*edges[observed : observed + 2]).cdf).pvalue > 0.005


def test_uniform_noise_stays_on_its_side_of_the_threshold():
    p, observed = torch.tensor([1e-30, 0.3, 0.3, 1 - 1e-7]), torch.tensor([1, 1, 0, 0])
    noise = couplings.abduct_uniform(p, observed, 5000, torch.Generator().manual_seed(1))
    assert ((noise < p) == observed).all()
    assert torch.equal(noise, couplings.abduct_uniform(p, observed, 5000, torch.Generator().manual_seed(1)))
    assert stats.kstest(noise[:, 2], stats.uniform(0.3, 0.7).cdf).pvalue > 0.005


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (couplings.gumbel_max, ([2.0, -1.0], [0.5, 0.5]), r"p\[1\] is -1.*softmax"),
        (couplings.comonotone, ([0.5, 0.5], [0.5, float("nan")]), r"q\[1\] is nan"),
        (couplings.independent, ([0.5, 0.5], [1.0]), "2 classes and q has 1"),
        (couplings.gumbel_max, (torch.eye(2), torch.ones(3, 2) / 2), "broadcast"),
        (couplings.abduct_gumbel, ([1.0, 0.0], 1), "probability 0"),
        (couplings.abduct_gumbel, ([0.5, 0.5], 2), "from 0 to 1"),
        (couplings.abduct_uniform, (1.5, 1), "outside"),
        (couplings.abduct_normal, (0.0, [1.0, 0.0], 1), "order"),
        (couplings.abduct_normal, (0.0, [1.0, 1.0], 1), "equal cutpoints"),
    ],
)
def test_bad_input(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (couplings.gumbel_max, ([0.7, 0.2, 0.1], [0.2, 0.3, 0.5])),
        (couplings.comonotone, ([0.7, 0.2, 0.1], [0.2, 0.3, 0.5])),
        (couplings.independent, ([0.7, 0.2, 0.1], [0.2, 0.3, 0.5])),
        (couplings.abduct_gumbel, ([0.7, 0.2, 0.1], 2)),
        (couplings.abduct_uniform, ([0.3, 0.9], [1, 0])),
        (couplings.abduct_normal, ([0.0, 2.0], [-0.5, 0.5], [2, 1])),
    ],
)
def test_a_device_without_float64_gets_the_cpus_result(function, arguments):
    torch.manual_seed(0)
    wanted = function(*map(torch.tensor, arguments))
    with NoFloat64():
        torch.manual_seed(0)
        found = function(*(torch.tensor(each).to(MPS) for each in arguments))
        assert found.device == MPS and torch.equal(found.cpu(), wanted)


def test_couplings_load_only_torch():
    code = "import sys, cwtorch; cwtorch.couplings.gumbel_max([1], [1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"gpytorch", "pandas", "cvxpy", "ot"} & set(loaded.split())
