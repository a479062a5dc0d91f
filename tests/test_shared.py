"""The small pieces that every package shares."""

import csv
import io
import math

import pytest
import torch

import cwtorch as cw
from cwtorch import checks, devices
from cwtorch.io import export, labels, storage


@pytest.mark.parametrize("classes", [2, 1000, 100_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_float32_softmax_is_a_probability_vector_in_any_dtype(classes, dtype):
    softmax = (3 * torch.randn(8, classes, generator=torch.Generator().manual_seed(0))).softmax(-1).to(dtype)
    values, rounding = checks.probabilities("p", softmax, torch.float64)
    assert all(math.fsum(row) == pytest.approx(1, abs=1e-14) for row in values.tolist())
    assert rounding == max(torch.finfo(dtype).eps, 2**-23)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[0.5, 0.5], [0.5, 0.499]], r"the sum of p\[1\] is 0.999"),
        ([3, 4], "the sum of p is 7"),
        ([1.5, -0.5], r"p\[1\] is -0.5"),
        ([math.nan, 1], r"p\[0\] is nan"),
        ([math.inf, 1], "the sum of p is inf"),
        (1.0, r"shape \(\)"),
    ],
)
def test_other_vectors_are_refused_with_the_entry_at_fault(values, message):
    with pytest.raises(cw.InputError, match=message):
        checks.probabilities("p", torch.tensor(values))


def test_labels_match_across_spellings_but_never_by_a_guess():
    assert labels.match(["SOME", "1,0", "true", "1.000", "−2.5"], ["some", 1, -2.5]) == [0, 1, 1, 1, 2]
    assert labels.match(["a", "A", "a "], ["a", "A"]) == [0, 1, -1]
    assert labels.match(["1,000", "9007199254740993"], [1, 1000, "9007199254740992"]) == [-1, -1]
    assert len({labels.spelling(each) for each in ("1", "1.000", "1,000")}) == 3


def test_no_exported_cell_is_a_formula():
    formulas = ["=1+1", " =1", "+1", "-1+1", "@a", "\t1", "＝1", "-inf"]
    export.write_csv(text := io.StringIO(newline=""), formulas, [["-1", "-.5e3", "a=b", -1, None]])
    header, row = csv.reader(io.StringIO(text.getvalue().removeprefix("\ufeff")))
    assert header == [f"'{each}" for each in formulas]
    assert row == ["-1", "-.5e3", "a=b", "-1", ""]


def test_a_file_of_any_older_version_passes_through_the_later_steps(tmp_path):
    steps = [lambda c, t: (c | {"second": 1}, {"x": t["x"] + 1}), lambda c, t: (c | {"third": 1}, {"x": t["x"] * 10})]
    for done, (names, value) in enumerate([(["second", "third"], 20), (["third"], 10), ([], 1)]):
        storage.save(tmp_path / "file", storage.Format("thing", steps[:done]), {}, {"x": torch.ones(1)})
        config, tensors = storage.load(tmp_path / "file", storage.Format("thing", steps))
        assert (list(config), tensors["x"].item()) == (names, value)


def test_devices_are_checked_by_name():
    with pytest.raises(cw.InputError, match="p is on cpu and q is on meta"):
        devices.same_device(p=torch.ones(1), q=torch.ones(1, device="meta"))
    with pytest.raises(cw.InputError, match="'gpu' cannot be used"):
        devices.usable_device("gpu")
    assert devices.float64_device(torch.device("mps")) == torch.device("cpu")
    assert devices.float64_device(torch.device("cuda:1")) == torch.device("cuda:1")
