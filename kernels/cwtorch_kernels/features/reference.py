"""The distance between feature directions in plain torch. This module defines the op."""

import torch
from torch import Tensor

QUIET = 1e-12
"""Each vector gets one more coordinate, of this square. Two silent vectors then agree, and gradients are finite."""


def allocate(edit: Tensor, witness: Tensor) -> Tensor:
    return edit.new_empty(edit.shape[0], *edit.shape[2:])


def feature_distance(edit: Tensor, witness: Tensor) -> Tensor:
    """From two (B,C,H,W) maps to (B,H,W): a quarter of the squared distance between their unit vectors, 0 to 1."""
    one, other = (torch.rsqrt(each.square().sum(1, keepdim=True) + QUIET) for each in (edit, witness))
    return ((edit * one - witness * other).square().sum(1) + QUIET * (one - other)[:, 0].square()) / 4
