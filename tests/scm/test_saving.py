from pathlib import Path

import gpytorch
import pandas as pd
import pytest
import torch
from gpytorch import kernels as gp

from cwtorch import InputError, scm

TABLE = pd.DataFrame({"a": range(12), "b": [0.3, -1.0, 2.0] * 4, "y": [0, 0, 1, 0, 0, 1, 1, 0, 1, 1, 1, 1]})


class Cauchy(gp.Kernel):
    has_lengthscale = True

    def __init__(self, power=1):
        super().__init__()
        self.power = power

    def forward(self, x1, x2, **options):
        distances = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **options)
        return (1 + distances) ** -self.power


def saved(kernel, path):
    model = scm.CausalModel({"a": scm.Root(), "b": scm.Root(), "y": scm.Binary(["a", "b"], kernel=kernel)})
    model.fit(TABLE).save(path)
    return model


def ask(model):
    return model.counterfactual(TABLE, {"a": 7.5}).to_frame()


def test_a_loaded_model_gives_the_same_answers(model, clinic, device, tmp_path):
    model.save(tmp_path / "model")
    loaded = scm.CausalModel.load(tmp_path / "model", device)
    assert loaded.nodes == model.nodes
    assert loaded.summary().equals(model.summary())
    first, second = (each.counterfactual(clinic[:5], {"dose": 1}).to_frame() for each in (model, loaded))
    pd.testing.assert_frame_equal(first, second, rtol=0, atol=1e-9)


def test_stock_kernels_are_rebuilt_from_the_file_and_can_be_fitted_again(tmp_path):
    short = gp.MaternKernel(1.5, active_dims=[0], lengthscale_constraint=gpytorch.constraints.Interval(0.5, 2))
    kernel = gp.ScaleKernel(short) * gp.RQKernel(ard_num_dims=2) + gp.PolynomialKernel(2).requires_grad_(False)
    wanted = ask(saved(kernel, tmp_path / "model"))
    loaded = scm.CausalModel.load(tmp_path / "model")
    pd.testing.assert_frame_equal(ask(loaded), wanted)
    pd.testing.assert_frame_equal(ask(loaded.fit(TABLE)), wanted)


@pytest.mark.parametrize(
    ("make", "other"),
    [(Cauchy, Cauchy(power=2)), (lambda: gp.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(3, 2)), 1)],
)
def test_other_kernels_are_passed_again_and_checked(make, other, tmp_path):
    wanted = ask(saved(make(), tmp_path / "model"))
    pd.testing.assert_frame_equal(ask(scm.CausalModel.load(tmp_path / "model", kernels={"y": make()})), wanted)
    for kernels in None, {"y": other}:
        with pytest.raises(InputError, match=r"kernels=\{'y': kernel\}"):
            scm.CausalModel.load(tmp_path / "model", kernels=kernels)


def test_labels_that_json_cannot_hold_still_match_their_cells(tmp_path):
    table = TABLE.assign(y=pd.cut(TABLE["a"] + TABLE["b"], 3))
    model = scm.CausalModel({"a": scm.Root(), "y": scm.Ordinal(["a"])}).fit(table)
    model.save(tmp_path / "model")
    loaded = scm.CausalModel.load(tmp_path / "model")
    torch.testing.assert_close(*(each.counterfactual(table, {"a": 3})["y"].probs for each in (model, loaded)))


def test_a_version_1_file_keeps_its_meaning():
    """The file has a node of each type, and named, stock and softmax kernels. Never write it again."""
    model = scm.CausalModel.load(Path(__file__).with_name("model-v1.safetensors"))
    row = pd.DataFrame([{"dose": 0.5, "site": "west", "blood": 110, "grade": "None", "kind": "a", "cured": False}])
    answer = model.counterfactual(row, {"dose": 2.0}, draws=512)
    found = [answer["blood"].mean.item() / 100] + [answer[name].probs[0, 1].item() for name in answer.affected[1:]]
    assert found == pytest.approx([1.4006, 0.4297, 0.2605, 0.339], abs=0.005)
