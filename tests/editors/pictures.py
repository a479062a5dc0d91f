"""Photographs that need no download, and what editors do to them."""

import io

import numpy as np
import torch
from PIL import Image
from skimage import data
from torch.nn import functional as F


def crops(count, side):
    photographs = [torch.from_numpy(each()).permute(2, 0, 1) for each in (data.astronaut, data.chelsea, data.coffee)]
    generator, found = torch.Generator().manual_seed(0), []
    for index in range(count):
        photograph = photographs[index % 3]
        top, left = (int(torch.randint(size - 256, (), generator=generator)) for size in photograph.shape[1:])
        found.append(photograph[:, top : top + 256, left : left + 256] / 255)
    return F.interpolate(torch.stack(found), size=side, mode="area").contiguous()


def compressed(images, quality=60):
    files = [io.BytesIO() for _ in images]
    for image, file in zip((255 * images).round().byte(), files, strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "JPEG", quality=quality)
    return read(files).contiguous() / 255


def read(files):
    return torch.stack([torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) for file in files])


def warped(images, matrices):
    """The pixel (x, y) shows the point matrices (B,2,3) · (x, y, 1)."""
    height, width = images.shape[2:]
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)], 2).float() @ matrices[:, None].mT
    grid = 2 * points / torch.tensor([width - 1, height - 1]) - 1
    return F.grid_sample(images, grid, "bicubic", "border", align_corners=True).clamp(0, 1)


def corners(matrices, height, width):
    return matrices @ torch.tensor([[0.0, width - 1, 0, width - 1], [0, 0, height - 1, height - 1], [1, 1, 1, 1]])


def drifts(count, pixels, height, width):
    """Random matrices whose furthest corner moves that far, across or down."""
    moves = torch.randn(count, 2, 3) / torch.tensor([width / 2, height / 2, 1])
    moves[..., 2] -= moves[..., 0] * width / 2 + moves[..., 1] * height / 2
    return torch.eye(2, 3) + moves * pixels / corners(moves, height, width).abs().amax((1, 2), keepdim=True)


def box(top, bottom, left, right, side=128):
    mask = torch.zeros(side, side, dtype=torch.bool)
    mask[top:bottom, left:right] = True
    return mask


def blurred(images, size):
    return F.avg_pool2d(images, size, 1, size // 2, count_include_pad=False)
