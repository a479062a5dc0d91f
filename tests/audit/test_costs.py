"""Regional costs against brute force, for every kind of role, dtype and memory layout."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from tests import oracles


def random_roles(kind, pairs, height, width, shared):
    """The roles, and their weights for the oracle."""
    shape = (height, width) if shared else (pairs, height, width)
    if kind == "grid":
        rows, columns = torch.randint(1, 7, (2,)).tolist()
        return cw.grid(rows, columns), oracles.grid_weights(rows, columns, height, width)
    if kind == "labels":
        labels = torch.randint(-1, 4, shape)
        return cw.Roles.from_labels(labels, count=5), torch.stack([labels == role for role in range(5)], -3)
    masks = torch.rand(*shape[:-2], 3, height, width) < 0.4
    masks[..., 1, height // 2 :, :] = masks[..., 1, :, : width // 3] = False
    masks = masks if kind == "masks" else masks * torch.rand(masks.shape) * 3
    return cw.Roles.from_masks(masks), masks


@pytest.mark.parametrize(
    ("kind", "loss", "widths"),
    [
        ("grid", "rmse", (2, 150)),
        ("grid", "max", (2, 64)),
        ("labels", "rmse", (2, 150)),
        ("masks", "mae", (65, 99)),
        ("weights", "rmse", (2, 64)),
    ],
)
@given(
    data=st.data(),
    height=st.integers(1, 90),
    shared=st.booleans(),
    share=st.sampled_from([0, 0.3, 0.95]),
    seed=st.integers(0, 999),
)
def test_costs_equal_brute_force(kind, loss, widths, data, height, shared, share, seed, device):
    torch.manual_seed(seed)
    width = data.draw(st.integers(*widths))
    edited, witnesses, free = (
        torch.rand(2, 3, height, width),
        torch.rand(2, 2, 3, height, width),
        torch.rand(2, height, width) < share,
    )
    roles, weights = random_roles(kind, 2, height, width, shared)
    costs = cw.regional_costs(edited.to(device), witnesses.to(device), roles, loss, free.to(device))
    np.testing.assert_allclose(costs.cpu(), oracles.regional_costs(edited, witnesses, weights, loss, free), rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_float_dtype_accumulates_in_at_least_float32(dtype, device):
    edited, witnesses = (torch.rand(1, 3, 300, 300) / 2).to(dtype), (1 - torch.rand(1, 2, 3, 300, 300) / 2).to(dtype)
    costs = cw.regional_costs(edited.to(device), witnesses.to(device), cw.grid(1, 1))  # the sum overflows float16
    assert costs.dtype == torch.promote_types(dtype, torch.float32)
    expected = oracles.regional_costs(edited.double(), witnesses.double(), np.ones((1, 300, 300)))
    np.testing.assert_allclose(costs.cpu(), expected, rtol=1e-13 if dtype == torch.float64 else 1e-5)


LAYOUTS = {
    "channels-last": lambda x: x.movedim(-3, -1).contiguous().movedim(-1, -3),
    "transposed": lambda x: x.mT.contiguous().mT,
    "cropped out of NaN": lambda x: torch.nn.functional.pad(x, (2, 1, 3, 1), value=torch.nan)[..., 3:-1, 2:-1],
    "cropped out of 1e9": lambda x: torch.nn.functional.pad(x, (2, 1, 3, 1), value=1e9)[..., 3:-1, 2:-1],
    "lazily negated": lambda x: torch.complex(x, -x).conj().imag,
    "every other pair": lambda x: x.repeat_interleave(2, 0)[::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_changes_neither_costs_nor_gradients(layout, device):
    edited, witnesses = torch.rand(2, 3, 13, 19, device=device), torch.rand(2, 2, 3, 13, 19, device=device)
    results = []
    for inputs in ((edited, witnesses), [LAYOUTS[layout](each) for each in (edited, witnesses)]):
        costs = cw.regional_costs(*(each.requires_grad_() for each in inputs), cw.grid(2, 3))
        results.append((costs, *torch.autograd.grad(costs.square().sum(), inputs)))
    torch.testing.assert_close(*results)


def test_expanded_inputs_are_read_in_place_or_copied():
    edited, witnesses = torch.rand(1, 3, 9, 9).expand(2, -1, -1, -1), torch.rand(1, 2, 1, 9, 1).expand(2, -1, 3, -1, 9)
    expected = oracles.regional_costs(edited, witnesses, oracles.grid_weights(2, 2, 9, 9))
    np.testing.assert_allclose(cw.regional_costs(edited, witnesses, cw.grid(2, 2)), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", ["grid", "labels", "masks"])
def test_fused_gradients_equal_those_of_plain_torch_across_blocks(kind, device):
    edited, witnesses = torch.rand(2, 3, 130, 101, device=device), torch.rand(2, 2, 3, 130, 101, device=device)
    inputs = edited.requires_grad_(), witnesses.requires_grad_()
    roles, weights = random_roles(kind, 2, 130, 101, shared=False)
    weights = torch.as_tensor(weights, device=device).float().expand(2, -1, -1, -1)
    sums = torch.einsum("bqhw,bmhw->bqm", (edited[:, None] - witnesses).square().mean(2), weights)
    plain = (sums / weights.sum((2, 3))[:, None].clamp(min=1) + 1e-30).sqrt()
    upstream = torch.rand_like(plain) * (torch.rand_like(plain) < 0.5)
    ours = torch.autograd.grad(cw.regional_costs(*inputs, roles), inputs, upstream)
    torch.testing.assert_close(ours, torch.autograd.grad(plain, inputs, upstream), rtol=1e-3, atol=1e-9)


def test_roles_keep_their_own_copy_and_can_be_sliced():
    labels = torch.tensor([[[0, 1]], [[1, 1]]], dtype=torch.int32)
    roles = cw.Roles.from_labels(labels, ["sky", "sea"])
    labels.zero_()
    assert roles[1].masks(1, 2).tolist() == [[[[False, False]], [[True, True]]]]
    assert roles[1].names == ("sky", "sea")
    assert cw.Roles.from_labels(np.array([[0, 2]], np.uint8)).names == ("role 0", "role 1", "role 2")


def test_without_syncs_labels_out_of_range_have_no_role():
    roles = cw.Roles.from_labels(torch.tensor([[0, 7, -5, 2**32]]), count=2, sync=False)
    assert roles.masks(1, 4).int().tolist() == [[[[1, 0, 0, 0]], [[0, 0, 0, 0]]]]
