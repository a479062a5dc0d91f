"""Affine minimax, convex audits, minimal certificates, and the structural and feature losses."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from scipy.optimize import linprog
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, conv2d, interpolate, normalize

import cwtorch as cw
from benchmarks.harness import Contest
from benchmarks.problems import repeated_simplex
from cwtorch.audit.losses.features import IMAGENET


def within(tolerance):
    return lambda ours, theirs: np.testing.assert_allclose(
        *(torch.as_tensor(each, dtype=torch.float64).cpu() for each in (ours, theirs)), rtol=0, atol=tolerance
    )


def textures(device, *shape):
    """Images from 0.1 to 0.7 with detail at several scales, as photographs have."""
    *lead, height, width = shape
    layers = [torch.rand(int(np.prod(lead)), 1, side, side, device=device) for side in (3, 9, 27)]
    return (0.1 + 0.2 * sum(interpolate(layer, (height, width), mode="bilinear") for layer in layers)).view(shape)


def affine(device, dimension, kind="random", roles=100_000):
    rng = np.random.default_rng(dimension)
    slopes, offsets = rng.normal(size=(roles, dimension)), rng.normal(size=roles)
    if kind == "repeated simplex":
        slopes, offsets, _ = repeated_simplex(roles, dimension, rng)
    elif kind == "tangent planes":  # of a paraboloid: many roles are nearly active
        slopes = rng.uniform(-1, 1, (roles, dimension))
        offsets = -0.5 * np.square(slopes + 0.3).sum(1)
    on_device = [torch.from_numpy(each).to(device) for each in (slopes, offsets)]
    rows, limits = np.column_stack([slopes, -np.ones(roles)]), [(-1, 1)] * dimension + [(None, None)]

    def highs():
        # Presolve finds nothing to remove here, and only adds time.
        return linprog(np.eye(dimension + 1)[-1], rows, -offsets, bounds=limits, options={"presolve": False}).fun

    return Contest(lambda: cw.affine_minimax(*on_device, box=(-1, 1)).grade, {"HiGHS, whole": highs}, within(1e-9))


def cone_program(roles, count, limits):
    """The peer's program, compiled once: a cone for each role, with the root of its Gram matrix as a parameter."""
    if not find_spec("cvxpy"):
        return None
    import cvxpy as cp

    theta, level, roots = cp.Variable(count), cp.Variable(), cp.Parameter((roles * (count + 1), count + 1))
    residuals = cp.reshape(roots @ cp.hstack([theta, -np.ones(1)]), (roles, count + 1), order="C")
    problem = cp.Problem(cp.Minimize(level), [cp.SOC(level * np.ones(roles), residuals, axis=1), *limits(theta)])

    def solve(grams):
        values, vectors = torch.linalg.eigh(grams.cpu())
        grades = []
        for root in (values.clamp(min=0).sqrt()[..., None] * vectors.mT).flatten(1, 2).numpy():
            roots.value = root
            grades.append(problem.solve(cp.CLARABEL))
        return grades

    return solve


def tiles(images, cells):
    """(B,K,C,H,W) as float64 (B,M,C,K,pixels)."""
    cut = images.unflatten(4, (cells, -1)).unflatten(3, (cells, -1)).permute(0, 3, 5, 2, 1, 4, 6)
    return cut.to(torch.float64, memory_format=torch.contiguous_format).flatten(5).flatten(1, 2)


def convex(device, kind, count, cells, side=64, pairs=256, diagnostics=False):
    """Every second edit is a patchwork of two halves. `count` is channels for gain and bias, or else basis images."""
    if kind == "gain":
        source = textures(device, pairs, count, side, side)
        gains = 0.7 + 0.6 * torch.rand(2, pairs, count, 1, 1, device=device)
        edited, other = gains * source + 0.02
        atlas, low, high = cw.atlas.gain_bias(), np.repeat([0.5, -0.1], count), np.repeat([2, 0.1], count)
        solve = cone_program(cells**2, 2 * count, lambda theta: [theta >= low, theta <= high])
    else:
        source = textures(device, pairs, count, 3, side, side)
        edited, other = (torch.randn(2, pairs, count, 1, 1, 1, device=device).softmax(2) * source).sum(2)
        atlas, solve = cw.atlas.mixtures(count), cone_program(cells**2, count, lambda w: [w >= 0, w.sum() == 1])
    edited[::2, :, :, side // 2 :] = other[::2, :, :, side // 2 :]
    edited = edited + 0.005 * torch.randn_like(edited)
    auditor = cw.Auditor(atlas, cw.grid(cells), threshold=0.01)

    def grams(source, edited):
        planes = [source[:, None], torch.ones_like(source)[:, None]] if kind == "gain" else [source]
        cut = tiles(torch.cat([*planes, edited[:, None]], 1), cells)
        each = cut @ cut.mT / (cut.shape[2] * cut.shape[4])
        if kind != "gain":
            return each.sum(2)
        whole = each.new_zeros(*each.shape[:2], 2 * count + 1, 2 * count + 1)
        for channel in range(count):
            at = torch.tensor([channel, count + channel, 2 * count])
            whole[:, :, at[:, None], at] += each[:, :, channel]
        return whole

    def cvxpy():
        return solve(torch.cat([grams(*part) for part in zip(source.split(8), edited.split(8), strict=True)]))

    rivals = {} if solve is None else {"cvxpy, pair by pair": cvxpy}
    return Contest(lambda: auditor(source, edited, diagnostics).grade, rivals, within(1e-6))


def certificate(device, kind, exceptions):
    """Explaining the table of one 512² pair with 72 stored witnesses, against the audit of that pair."""
    witnesses = textures(device, 1, 72, 3, 512, 512)
    edited = torch.cat([witnesses[:, 5, :, :256], witnesses[:, 40, :, 256:]], 2)
    auditor = cw.Auditor(cw.atlas.stored(), cw.grid(32), exceptions=exceptions, threshold=0.01)
    costs = auditor.costs(witnesses, edited)[0]
    if kind == "worst case":  # Theorem 3: each witness has blockers of its own, so all Q(s+1) are needed
        costs = (torch.arange(1024, device=device) % 72 == torch.arange(72, device=device)[:, None]).float()
    floors = {
        "the audit": lambda: auditor(witnesses, edited),
        "no diagnostics": lambda: auditor(witnesses, edited, False),
    }
    return Contest(lambda: cw.explain(costs, 0.01, exceptions).certificate, {}, floors=floors)


def plain_dssim(edited, witnesses, cells, banded=False):
    """The edit's moments are computed once. Blurs are separable: channels-last convolutions, or banded matrices."""
    taps = torch.arange(-5, 6, device=edited.device).div(1.5).square().div(-2).softmax(0)
    offsets = torch.arange(edited.shape[2], device=edited.device)
    offsets = offsets[:, None] - offsets
    band = torch.where(offsets.abs() <= 5, taps[(offsets + 5).clamp(0, 10)], 0) if banded else None

    def blur(images):
        if banded:
            return band @ images @ band
        kernel = taps.expand(images.shape[1], 1, 1, 11)
        across = conv2d(
            images.contiguous(memory_format=torch.channels_last), kernel, padding=(0, 5), groups=len(kernel)
        )
        return conv2d(across, kernel.mT, padding=(5, 0), groups=len(kernel))

    weight = blur(torch.ones_like(edited[:1, :1]))
    mean, square = (blur(torch.cat([edited, edited * edited], 1)) / weight).chunk(2, 1)
    variance, costs = square - mean * mean, []
    for witness in witnesses.unbind(1):
        own, square, cross = (blur(torch.cat([witness, witness * witness, witness * edited], 1)) / weight).chunk(3, 1)
        light = (2 * mean * own + 1e-4) / (mean * mean + own * own + 1e-4)
        structure = (2 * (cross - mean * own) + 9e-4) / (variance + square - own * own + 9e-4)
        costs.append((1 - avg_pool2d(light * structure, edited.shape[2] // cells).mean(1).flatten(1)) / 2)
    return torch.stack(costs, 1)


def structural(device, pairs, count, channels, side, cells=4, compiled=False, backward=False):
    witnesses = textures(device, pairs, count, channels, side, side)
    edited, roles = (
        (witnesses[:, 0] + 0.02 * torch.randn_like(witnesses[:, 0])).requires_grad_(backward),
        cw.grid(cells),
    )
    ways = {"torch, convolutions": plain_dssim, "torch, matrices": partial(plain_dssim, banded=True)}
    ways |= {"torch.compile": torch.compile(plain_dssim)} if compiled else {}

    def run(way, *arguments):
        costs = way(edited, witnesses, *arguments)
        return torch.autograd.grad(costs.sum(), edited)[0] if backward else costs

    peers = {name: partial(run, way, cells) for name, way in ways.items()}
    return Contest(partial(run, cw.regional_costs, roles, "dssim"), peers, within(1e-5 if backward else 1e-4))


class Recorded(torch.nn.Module):
    """Stands in for a backbone and takes no time: it hands out prepared maps in turn."""

    def __init__(self, maps):
        super().__init__()
        self.maps, self.turn = maps, -1

    def forward(self, images):
        if images.shape[2] == images.shape[3]:  # the loss finds the maps' layout with a taller image, once
            self.turn += 1
        return self.maps[self.turn % len(self.maps)]


def plain_distance(own, theirs, cells):
    gaps = [(one - normalize(other, dim=1)).square().sum(1) for one, other in zip(own, theirs, strict=True)]
    return (sum(adaptive_avg_pool2d(gap, cells) for gap in gaps) / (4 * len(gaps))).sqrt().flatten(1)


def features(device, pairs, count, side, layers, cells=4, compiled=False):
    """`layers` are (channels, stride). Both sides also prepare the images for the backbone."""
    witnesses, roles = torch.rand(pairs, count, 3, side, side, device=device), cw.grid(cells)
    edited = witnesses[:, 0].clone()
    shapes = [(pairs, channels, side // stride, side // stride) for channels, stride in layers]
    backbone = Recorded([[torch.randn(shape, device=device).relu() for shape in shapes] for _ in range(count + 1)])
    loss = cw.FeatureDistance(backbone, None, *IMAGENET)
    mean, std = (torch.tensor(each, device=device)[:, None, None] for each in (loss.mean, loss.std))

    def plain(distance):
        own = [normalize(each, dim=1) for each in backbone((edited - mean) / std)]
        return torch.stack([distance(own, backbone((each - mean) / std), cells) for each in witnesses.unbind(1)], 1)

    ways = {"torch": plain_distance} | ({"torch.compile": torch.compile(plain_distance)} if compiled else {})
    peers = {name: partial(plain, way) for name, way in ways.items()}
    return Contest(lambda: cw.regional_costs(edited, witnesses, roles, loss), peers, within(1e-5))


def case(build, *arguments, **options):
    return lambda device: build(device, *arguments, **options)


RESNET, VGG = [(64, 4), (128, 8), (256, 16)], [(64, 1), (128, 2), (256, 4)]
CASES = {
    **{f"affine, random, d={d}": case(affine, d) for d in (4, 8, 16)},
    **{f"affine, repeated simplex, d={d}": case(affine, d, "repeated simplex") for d in (4, 8, 16)},
    "affine, tangent planes, d=8": case(affine, 8, "tangent planes"),
    "convex, gain and bias, d=2, M=16": case(convex, "gain", 1, 4),
    "convex, gain and bias, d=6, M=16": case(convex, "gain", 3, 4),
    "convex, gain and bias, d=6, M=64": case(convex, "gain", 3, 8),
    "convex, gain and bias, d=6, M=64, 256²": case(convex, "gain", 3, 8, side=256),
    "convex, lights, d=3, M=16": case(convex, "lights", 3, 4),
    "convex, lights, d=12, M=16": case(convex, "lights", 12, 4),
    "convex, lights, d=12, M=64": case(convex, "lights", 12, 8),
    "convex with diagnostics, d=6, M=16": case(convex, "gain", 3, 4, diagnostics=True),
    "convex with diagnostics, d=12, M=64": case(convex, "lights", 12, 8, diagnostics=True),
    **{
        f"certificate, {kind}, s={s}": case(certificate, kind, s)
        for kind in ("patchwork", "worst case")
        for s in (0, 2)
    },
    "dssim, 16×4×3×256²": case(structural, 16, 4, 3, 256, compiled=True),
    "dssim, 2000×5×1×28²": case(structural, 2000, 5, 1, 28),
    "dssim, 20000×5×1×28²": case(structural, 20_000, 5, 1, 28),
    "dssim, 1×2×3×32²": case(structural, 1, 2, 3, 32),
    "dssim, 1×2×3×1000²": case(structural, 1, 2, 3, 1000),
    "dssim and its gradient, 8×4×3×256²": case(structural, 8, 4, 3, 256, backward=True),
    "features, ResNet maps, 16×4×3×256²": case(features, 16, 4, 256, RESNET, compiled=True),
    "features, VGG maps, 4×3×3×128²": case(features, 4, 3, 128, VGG),
}
