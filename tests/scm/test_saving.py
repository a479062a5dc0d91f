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


ROW = pd.DataFrame([{"dose": 0.5, "site": "west", "blood": 110, "grade": "None", "kind": "a", "cured": False}])


def test_a_version_1_file_keeps_its_meaning_also_when_saved_again(tmp_path):
    """The file has a node of each type, and named, stock and softmax kernels. Never write it again."""
    model = scm.CausalModel.load(Path(__file__).with_name("model-v1.safetensors"))
    model.save(tmp_path / "model")
    for each in model, scm.CausalModel.load(tmp_path / "model"):
        answer = each.counterfactual(ROW, {"dose": 2.5}, upstream="declared")
        found = [answer["blood"].mean.item()] + [answer[name].probs[0, 1].item() for name in answer.affected[1:]]
        assert found == pytest.approx([149.840770, 0.281083, 0.182878, 0.429150], abs=1e-5)
        assert answer["cured"].bounds[0, 1].tolist() == pytest.approx([0.428972, 0.647447], abs=1e-5)
        assert each.shares().empty and len(each.summary()) == 4


def test_a_version_2_file_keeps_its_meaning():
    """The file has a trend, gaps that vary, a widened nominal node, overlap and shares. Never write it again."""
    model = scm.CausalModel.load(Path(__file__).with_name("model-v2.safetensors"))
    answer = model.counterfactual(ROW, {"site": "east", "dose": [1.0]})
    assert answer["grade"].probs[0].tolist() == pytest.approx([0.752342, 0.246557, 0.001101], abs=1e-5)
    assert answer["kind"].probs[0].tolist() == pytest.approx([0.818798, 0.101750, 0.079452], abs=1e-5)
    assert model.summary().loc[0, ["worst_share", "gaps_vary_with"]].tolist() == ["mid at site west", "site"]
    assert not answer.no_overlap.any() and model.counterfactual(ROW, {"dose": 5.0}).no_overlap.all()
