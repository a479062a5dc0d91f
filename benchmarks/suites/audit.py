"""Whole audits, selection and gradients, on uniform noise. Needs only torch, torchvision, Numba and Triton.

Shapes read B×Q×C×H×W. On noise all witnesses are equally bad, so the auditor can skip none.
"""

from functools import partial

import torch

import cwtorch as cw
from benchmarks import peers
from benchmarks.harness import Contest

THRESHOLD = 0.4


def images(shape, device, dtype=torch.float32, channels_last=False):
    witnesses, edited = torch.rand(shape, device=device), torch.rand(shape[0], *shape[2:], device=device)
    pair = [(255 * each if dtype == torch.uint8 else each).to(dtype) for each in (witnesses, edited)]
    return [each.movedim(-3, -1).contiguous().movedim(-1, -3) for each in pair] if channels_last else pair


def audit_with(costs, exceptions=0):
    return lambda *arguments: peers.select(costs(*arguments), THRESHOLD, exceptions)


def grid(device, shape, side, exceptions=0, eager=False, **options):
    witnesses, edited = images(shape, device, **options)
    auditor = cw.Auditor(cw.atlas.stored(), cw.grid(side, side), exceptions=exceptions, threshold=THRESHOLD)
    plain = audit_with(peers.grid_costs, exceptions)
    rivals = {"compiled": peers.compiled(plain), **({"eager": plain} if eager else {})}
    rivals = {name: partial(rival, edited, witnesses, side) for name, rival in rivals.items()}
    floors = {"one read": peers.one_read(witnesses, edited)}
    return Contest(partial(auditor, witnesses, edited), rivals, peers.same_verdict, floors)


def nearness(maps, count, height, width, device):
    """(maps,count,H,W): how near each pixel is to each of `count` random points, like a segmenter's scores."""
    y, x = torch.rand(2, maps, count, 1, 1, device=device)
    rows, columns = (torch.linspace(0, 1, size, device=device) for size in (height, width))
    return -count * ((rows[:, None] - y).square() + (columns - x).square())


def regions(device, shape, count, kind, per_image=False):
    """With `per_image`, both sides also pay for preparing each batch's roles."""
    witnesses, edited = images(shape, device)
    scores = nearness(shape[0] if per_image else 1, count, *shape[3:], device)
    labels = scores.argmax(1)
    masks = {"labels": lambda: None, "masks": lambda: scores > -0.6, "soft masks": lambda: scores.softmax(1)}[kind]()

    def roles():
        return cw.Roles.from_labels(labels, count=count) if masks is None else cw.Roles.from_masks(masks)

    def weights():
        dense = labels[:, None] == torch.arange(count, device=device)[:, None, None] if masks is None else masks
        dense = dense.flatten(2).float()
        return ((dense / dense.sum(2, keepdim=True).clamp(min=1e-30)).squeeze(0),)

    def slots():
        flat = labels.flatten(1)
        return flat, edited.new_zeros(len(flat), count).scatter_add(1, flat, edited.new_ones(()).expand_as(flat))

    def rival(costs, prepare):
        if per_image:
            return torch.compile(lambda: audit_with(costs)(edited, witnesses, *prepare()), dynamic=False)
        return partial(torch.compile(audit_with(costs), dynamic=False), edited, witnesses, *prepare())

    torch.compiler.reset()
    rivals = {"compiled matmul": rival(peers.matmul_costs, weights)}
    if masks is None:
        rivals["compiled scatter"] = rival(peers.scatter_costs, slots)
    auditor = cw.Auditor(cw.atlas.stored(), roles(), threshold=THRESHOLD)
    floors = {"one read": peers.one_read(witnesses, edited)}
    return Contest(
        lambda: auditor(witnesses, edited, roles=roles() if per_image else None), rivals, peers.same_verdict, floors
    )


def warps(device, shape, side, kind="rotations", dtype=torch.float32):
    source, edited = images((shape[0], 1, *shape[2:]), device, dtype)
    source, angles, radius = source[:, 0], torch.linspace(-20, 20, shape[1]).tolist(), round(shape[1] ** 0.5) // 2
    atlas, render = {
        "rotations": (cw.atlas.rotations(angles, border="fill"), partial(peers.rotated, source, angles)),
        "shifts": (cw.atlas.shifts(radius, border="fill"), partial(peers.shifted, source, radius)),
    }[kind]
    auditor = cw.Auditor(atlas, cw.grid(side, side), threshold=THRESHOLD)
    audit = peers.compiled(audit_with(peers.grid_costs))
    rivals = {"render, then compiled": lambda: audit(edited, render(), side)}
    return Contest(partial(auditor, source, edited), rivals, peers.same_verdict)


def selection(device, shape, exceptions):
    costs = torch.rand(shape, device=device)
    rivals = {"compiled topk": partial(peers.compiled(peers.select), costs, 0.9, exceptions)}
    return Contest(
        partial(cw.certify, costs, 0.9, exceptions), rivals, peers.same_verdict, {"one read": peers.one_read(costs)}
    )


def gradients(device, shape, side, both=False):
    witnesses, edited = images(shape, device)
    leaves = [each.requires_grad_() for each in ([edited, witnesses] if both else [edited])]
    roles, weights = cw.grid(side, side), torch.rand(*shape[:2], side * side, device=device)
    rival = peers.compiled(peers.grid_costs)
    return Contest(
        lambda: torch.autograd.grad(cw.regional_costs(edited, witnesses, roles), leaves, weights),
        {"compiled": lambda: torch.autograd.grad(rival(edited, witnesses, side), leaves, weights)},
        partial(torch.testing.assert_close, rtol=1e-3, atol=1e-7),
    )


ONE, DIGITS, PHOTOS, LARGE = (1, 5, 1, 28, 28), (10_000, 5, 1, 28, 28), (64, 8, 3, 256, 256), (4, 4, 3, 1024, 1024)
CASES = {}


def case(name, build, shape, size, **options):
    notes = [
        str(value).removeprefix("torch.")
        if key in ("dtype", "kind")
        else key.replace("_", " ") + ("" if value is True else f" {value}")
        for key, value in options.items()
        if key != "eager"
    ]
    detail = f"{size} exceptions" if build is selection else f"{size if build is regions else size**2} roles"
    CASES[", ".join([f"{name} {'×'.join(map(str, shape))}", detail, *notes])] = lambda device: build(
        device, shape, size, **options
    )


case("grid", grid, ONE, 4, eager=True)
case("grid", grid, (1, 5, 3, 32, 32), 4)
case("grid", grid, (6, 5, 3, 24, 40), 4)
case("grid", grid, DIGITS, 2)
case("grid", grid, DIGITS, 4, eager=True)
for small in [(4000, 5, 3, 28, 28), (8000, 5, 1, 32, 32), (3000, 5, 3, 32, 32)]:
    case("grid", grid, small, 2)
    case("grid", grid, small, 4)
case("grid", grid, PHOTOS, 4, eager=True)
case("grid", grid, PHOTOS, 32)
case("grid", grid, LARGE, 8)
case("regions", regions, DIGITS, 16, kind="labels")
case("regions", regions, PHOTOS, 64, kind="labels")
case("regions", regions, PHOTOS, 16, kind="labels", per_image=True)
case("regions", regions, PHOTOS, 16, kind="masks")
case("regions", regions, PHOTOS, 16, kind="soft masks")
case("regions", regions, PHOTOS, 8, kind="masks", per_image=True)
case("warps", warps, DIGITS, 4)
case("warps", warps, PHOTOS, 4)
case("warps", warps, LARGE, 8)
case("warps", warps, (64, 9, 3, 256, 256), 4, kind="shifts")
case("certify", selection, (20_000, 16, 256), 3)
case("certify", selection, (200_000, 5, 16), 0)
case("certify", selection, (16, 16, 100_000), 1000)
case("backward", gradients, DIGITS, 4)
case("backward", gradients, PHOTOS, 4)
case("backward", gradients, PHOTOS, 4, both=True)

# Inputs that the kernels were not tuned on.
case("odd", grid, (37, 7, 3, 333, 517), 7)
case("odd", grid, (50, 6, 4, 200, 300), 10, exceptions=40)
case("odd", grid, (200, 1, 1, 512, 512), 4)
case("odd", grid, (4, 500, 3, 96, 128), 4)
case("odd", grid, (100_000, 5, 1, 28, 28), 4)
case("odd", grid, PHOTOS, 8, dtype=torch.uint8)
case("odd", grid, DIGITS, 4, dtype=torch.float16)
case("odd", grid, PHOTOS, 8, dtype=torch.float16)
case("odd", grid, PHOTOS, 8, dtype=torch.bfloat16)
case("odd", grid, PHOTOS, 8, channels_last=True)
case("odd", grid, PHOTOS, 8, dtype=torch.uint8, channels_last=True)
case("odd", warps, (16, 5, 3, 333, 517), 7, dtype=torch.uint8)
