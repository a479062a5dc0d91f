"""The Numba kernels on sizes and strides that cut their vectors, pieces and runs in every way."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cwtorch_kernels.costs import cpu_setup, op, reference
from cwtorch_kernels.costs.cpu_routes import Bands, stages
from cwtorch_kernels.scope.op import KEEP_PIXELS, WEIGH_ROLES
from cwtorch_kernels.select.op import Evidence, select_witness
from cwtorch_kernels.select.reference import is_miniature
from cwtorch_kernels.selfcheck.problem import Problem, some_roles

CPU = torch.device("cpu")


def framed(*shape):
    """Random values in a view whose surroundings are far out of range, so that reading them shows."""
    frame = torch.full([size + 2 for size in shape], 1e3)
    return frame[(slice(1, -1),) * len(shape)].uniform_()


@given(band=st.integers(0, 2), height=st.integers(3, 400), planes=st.integers(1, 5), pieces=st.integers(1, 3))
def test_the_stages_of_a_search_read_their_share_of_a_band_and_no_row_twice(band, height, planes, pieces):
    table, shares = stages(Bands(height, 3, pieces, planes))
    ends = table[band * len(shares) :][: len(shares)].tolist()
    every_row = [(plane, y) for plane in range(planes) for y in range(band * height // 3, (band + 1) * height // 3)]

    def rows(first, end):
        return [(plane, y) for plane, *cut, _ in table[first:end].view(-1, 4).tolist() for y in range(*cut)]

    assert sorted(rows(*ends[-2:])) == every_row
    for end, share in zip(ends[:-1], shares, strict=False):
        sample = rows(ends[0], end)
        assert len(sample) == len(set(sample) & set(every_row)) == round(share * planes * (height // 3))


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(5, 70), st.integers(81, 170)),
    grid=st.tuples(st.integers(1, 5), st.integers(1, 19)),
    block=st.sampled_from([1, 5000, 1 << 16]),
    tile=st.sampled_from([1, 1 << 15]),
)
def test_a_cell_has_the_same_bits_however_it_is_reached(size, grid, block, tile):
    edited, witnesses, layout = framed(2, 3, *size), framed(2, 11, 3, *size), some_roles("grid", 1, *size, None, grid)
    support = torch.bincount(layout.members.flatten()).float()[None, None]
    tensors = edited, witnesses, None, None, layout.members, layout.boxes, None, support, None
    constants = {"loss": "rmse", "pixel_scale": (1, 0, 0, 1), "grid": grid, "shifts": (), "check_range": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_setup, "PLANAR_BLOCK", block)
        patch.setattr(cpu_setup, "TILE", tile)

        def run(op, *tensors, **more):
            return op.prepare("cpu", *tensors, **constants, **more)(*tensors)

        costs, alone = run(op.ROLE_COSTS, *tensors), run(op.ROLE_COSTS, edited[1:], witnesses[1:, 9:], *tensors[2:])
        edited[0] = witnesses[0, 4] * 0.9
        near, decision = run(op.ROLE_COSTS, *tensors), {"threshold": 0.1, "exceptions": 0, "diagnostics": True}
        searched = run(op.SEARCH_COSTS, *tensors, None, None, None, **decision)
    torch.testing.assert_close(near, reference.role_costs(*tensors, **constants))
    assert torch.equal(alone, costs[1:, 9:])
    assert torch.equal(searched[0, 4], near[0, 4])
    assert ((searched > 0) & (searched <= near)).all()
    assert (searched[0] < near[0]).any() or size[0] < 8 * grid[0]  # a few rows cost less to read than to search


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(2, 140), st.integers(3, 140)),
    margin=st.sampled_from([0, 0, 1, 2, 7, 33, 500]),
    kind=st.sampled_from(["grid", "labels"]),
)
def test_scopes_of_any_size_equal_the_reference(size, margin, kind):
    free = torch.rand(2, *size) < 3 / (size[0] * size[1])
    assert Problem("", KEEP_PIXELS, (free, torch.rand(1, *size) < 0.9), {"margin": margin}).errors("cpu", CPU)[1]
    layout = some_roles(kind, 2, *size, lambda *shape: torch.rand(shape))
    known = torch.randint(size[1] + 1, (4, size[0], 2)).sort().values.int()
    known[0], known[1] = torch.tensor([0, size[1]]), torch.tensor([1, size[1] - 1])
    tensors = torch.rand(1, 6), layout.members, layout.boxes, torch.rand(2, *size) < 0.8, known
    assert Problem("", WEIGH_ROLES, tensors, {"grid": layout.grid, "min_support": 9.0}).errors("cpu", CPU)[1]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (3, 2, 1, 0)])
@pytest.mark.parametrize("width", [3, 17, 40])
def test_a_miniature_is_found_in_any_layout_and_only_by_its_own_values(order, width):
    shape, limits = (4, 3, 5, width), (0.0, 1.5 / 255, 1 / 65535)
    source = framed(*(shape[axis] for axis in order)).permute(*map(order.index, range(4))).div_(255)
    source[1, -1, -1, -1], source[2] = 0.5, 0.001
    for images in (source, source.clone()):
        evidence = Evidence(torch.rand(4, 5, 16), source=images, miniature=limits)
        found = select_witness(evidence, allowed=None, threshold=0.5, exceptions=0, diagnostics=True)
        assert (~found.valid).tolist() == is_miniature(images, *limits).tolist() == [True, False, False, True]
