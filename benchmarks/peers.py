"""The audit as a good PyTorch programmer would write it without cwtorch, and the floor that no full audit can beat."""

import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional


def compiled(function):
    torch.compiler.reset()  # every case gets code for its own shapes
    return torch.compile(function, fullgraph=True, dynamic=False)


def one_read(*tensors):
    """Sums each tensor's bytes as float32, which runs at memory speed."""
    flat = [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in tensors]
    flat = [raw[: len(raw) // 4 * 4].view(torch.float32) for raw in flat]
    return lambda: [words.sum() for words in flat]


def squared_errors(edited, witnesses):
    """(B,Q,H,W), averaged over channels."""
    scale = 255**2 if edited.dtype == torch.uint8 else 1
    return (witnesses.float() - edited[:, None].float()).square().mean(2) / scale


def grid_costs(edited, witnesses, side):
    pairs, count, channels, height, width = witnesses.shape
    if height % side or width % side:
        rows, columns = (_bands(size, side, edited.device) for size in (height, width))
        return (rows @ squared_errors(edited, witnesses) @ columns.T).flatten(2).sqrt()
    errors = (witnesses.float() - edited[:, None].float()).square()
    cells = errors.reshape(pairs, count, channels, side, height // side, side, width // side)
    return cells.mean((2, 4, 6)).flatten(2).sqrt() / (255 if edited.dtype == torch.uint8 else 1)


def _bands(size, side, device):
    edges, pixels = torch.arange(side + 1, device=device)[:, None] * size // side, torch.arange(size, device=device)
    inside = ((pixels >= edges[:-1]) & (pixels < edges[1:])).float()
    return inside / inside.sum(1, keepdim=True)


def matmul_costs(edited, witnesses, weights):
    """`weights` (M,HW) or (B,M,HW) sum to 1 over each role."""
    return (squared_errors(edited, witnesses).flatten(2) @ weights.mT).sqrt()


def scatter_costs(edited, witnesses, labels, areas):
    """`labels` is (R,HW) and `areas` (R,M), where R is 1 or B."""
    errors = squared_errors(edited, witnesses).flatten(2)
    sums = errors.new_zeros(*errors.shape[:2], areas.shape[1]).scatter_add(2, labels[:, None].expand_as(errors), errors)
    return (sums / areas[:, None].clamp(min=1)).sqrt()


def select(costs, threshold, exceptions):
    """grade, witness, accepted, certificate, local and repair."""
    floors = costs.amin(1)
    if exceptions:
        (top, roles), local = costs.topk(exceptions + 1), floors.topk(exceptions + 1).values[:, -1]
    else:
        (top, roles), local = costs.max(2, keepdim=True), floors.amax(1)
    grade, witness = top[..., -1].min(1)
    certificate = torch.zeros_like(floors, dtype=torch.bool).scatter(1, roles.flatten(1), True)
    return grade, witness, grade <= threshold, certificate, local, (costs > threshold).sum(2).amin(1)


def rotated(source, angles):
    return torch.stack([functional.rotate(source, angle, InterpolationMode.BILINEAR) for angle in angles], 1)


def shifted(source, radius):
    height, width = source.shape[2:]
    padded, steps = torch.nn.functional.pad(source, [radius] * 4), range(2 * radius + 1)
    return torch.stack([padded[:, :, i : i + height, j : j + width] for i in steps for j in steps], 1)


def same_verdict(ours, theirs):
    grade, _, _, _, local, _ = theirs
    torch.testing.assert_close((ours.grade, ours.local), (grade, local), rtol=1e-3, atol=1e-5)
