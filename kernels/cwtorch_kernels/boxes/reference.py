"""Bounding boxes and areas of labels in plain torch. This module defines the op."""

import torch
from torch import Tensor


def label_boxes(labels: Tensor, count: int) -> Tensor:
    """(R,H,W) int32 labels in [-1, count) to (R,count,5) int32: top, bottom, left, right and area.

    A label that does not occur has the box (H, 0, W, 0).
    """
    images, height, width = labels.shape
    slots = labels.flatten(1).long() + 1
    pixels = torch.arange(height * width, device=labels.device, dtype=torch.int32).expand(images, -1)
    y, x = pixels // width, pixels % width
    columns = [
        (y, height, "amin"),
        (y + 1, 0, "amax"),
        (x, width, "amin"),
        (x + 1, 0, "amax"),
        (x * 0 + 1, 0, "sum"),
    ]
    reduced = [
        labels.new_full((images, count + 1), start).scatter_reduce(1, slots, values, how)[:, 1:]
        for values, start, how in columns
    ]
    return torch.stack(reduced, 2)


def blank(labels: Tensor, count: int) -> Tensor:
    """The result before any pixel is seen."""
    boxes = labels.new_zeros(labels.shape[0], count, 5)
    boxes[..., 0], boxes[..., 2] = labels.shape[1], labels.shape[2]
    return boxes
