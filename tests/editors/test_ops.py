"""The ops against NumPy and SciPy, on sizes that the self-check does not have."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from cwtorch_kernels.areas.op import LABEL_AREAS
from cwtorch_kernels.cells.op import CELL_MOMENTS

SIZES = st.tuples(st.integers(1, 20), st.integers(1, 40))


@settings(max_examples=15)
@given(size=SIZES, side=st.sampled_from([2, 3]))
def test_cell_moments_are_those_of_the_kept_pixels(device, size, side):
    edited, witness, keep = torch.rand(1, 3, *size), torch.rand(1, 3, *size), torch.rand(1, *size) < 0.7
    expected = np.zeros((10, -(-size[0] // side), -(-size[1] // side)), np.float32)
    for row, column in np.ndindex(expected.shape[1:]):
        cell = np.s_[..., row * side : (row + 1) * side, column * side : (column + 1) * side]
        one, other = (image[0][cell][:, keep[0][cell]].numpy() for image in (edited, witness))
        if one.size:
            variances = one.var(1).mean(), other.var(1).mean(), (one - other).var(1).mean()
            expected[:, row, column] = one.shape[1] / side**2, *variances, *one.mean(1), *other.mean(1)
    for run in (CELL_MOMENTS, CELL_MOMENTS.reference):
        found = run(edited.to(device), witness.to(device), keep.to(device), side=side, ranges=(0.0, 1.0, 0.0, 1.0))
        np.testing.assert_allclose(found[0].cpu(), expected, atol=1e-6)


@given(size=SIZES, share=st.floats(0, 1))
def test_areas_are_scipys(device, size, share):
    mask = torch.rand(size) < share
    labels = np.where(mask, ndimage.label(mask)[0], -ndimage.label(~mask)[0])
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    for run in (LABEL_AREAS, LABEL_AREAS.reference):
        np.testing.assert_array_equal(run(mask[None].to(device))[0].cpu(), first[inverse].reshape(size))
