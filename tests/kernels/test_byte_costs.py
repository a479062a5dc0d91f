"""The integer kernel for 8-bit images, against the same images as float64."""

import pytest
import torch

import cwtorch as cw
from cwtorch.audit.evaluate import pruned
from cwtorch_kernels.costs import cpu_bytes


@pytest.fixture
def launches(monkeypatch):
    found, prepare = [], cpu_bytes.prepare
    monkeypatch.setattr(cpu_bytes, "prepare", lambda *given, **named: found.append(1) or prepare(*given, **named))
    return found


def expected_costs(source, edited, free, atlas, border, rows, columns):
    """By slicing a padded source, which is NaN outside the picture unless that is filled."""
    height, width = edited.shape[2:]
    padded = torch.nn.functional.pad(source.double(), [40] * 4, value=0 if border == "fill" else torch.nan)
    costs = []
    for down, across in torch.tensor(next(atlas.witnesses(source, (0, 1), torch.float32)).shifts).view(-1, 2):
        errors = (padded[..., 40 + down :, 40 + across :][..., :height, :width] - edited).square().mean(1)
        errors = errors if free is None else errors.masked_fill(free, torch.nan)
        bands = errors.tensor_split([k * height // rows for k in range(1, rows)], 1)
        cells = [
            cell for band in bands for cell in band.tensor_split([k * width // columns for k in range(1, columns)], 2)
        ]
        costs.append(torch.stack([cell.nanmean((1, 2)).sqrt() / 255 for cell in cells], 1))
    return torch.stack(costs, 1)


@pytest.mark.parametrize(("border", "masked"), [("fill", True), ("ignore", False), ("ignore", True)])
@pytest.mark.parametrize(("size", "cells"), [((37, 101), (2, 3)), ((70, 32), (1, 1)), ((24, 128), (4, 2))])
def test_costs_are_exact(launches, border, masked, size, cells):
    torch.manual_seed(0)
    source = torch.randint(0, 256, (3, 3, size[0] + 3, size[1] + 5), dtype=torch.uint8)[..., 3:, 5:]
    edited = torch.randint(0, 256, (3, 3, *size), dtype=torch.uint8)
    source[0], edited[0] = 0, 255
    free = torch.rand(3, *size) < 0.2 if masked else None
    atlas = cw.atlas.shifts(2, border=border)
    costs = cw.Auditor(atlas, cw.grid(*cells)).costs(source, edited, free=free)
    assert launches
    expected = expected_costs(source, edited, free, atlas, border, *cells)
    torch.testing.assert_close(costs.double(), expected, rtol=2e-7, atol=0)


def test_a_pair_has_the_same_grade_in_a_batch_that_is_large_enough_to_prune(monkeypatch):
    monkeypatch.setitem(pruned.LEAST_WORK, "cpu", 1 << 22)
    source, edited = torch.randint(0, 256, (2, 12, 3, 128, 128), dtype=torch.uint8)
    auditor = cw.Auditor(cw.atlas.shifts(1), cw.grid(4), threshold=0.1)
    alone = [auditor(one[None], other[None]).grade for one, other in zip(source, edited, strict=True)]
    assert auditor(source, edited).grade.equal(torch.cat(alone))
