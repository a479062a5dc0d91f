"""The Numba kernel for structural dissimilarity. `reference.py` describes the arguments.

Each row is blurred across into a ring of eleven rows, which is blurred down, so no whole plane of moments exists.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, load, spec, store, view
from cwtorch_kernels.costs.cpu import _rows
from cwtorch_kernels.jit import run_with_scratch, specialised
from cwtorch_kernels.simd import LANES, fma, maximum, splat, where
from cwtorch_kernels.ssim.reference import C1, C2, RADIUS, TAPS, allocate

SPAN = 2 * RADIUS + 1


@specialised
def _kernel(working: str, edit_spec: str, witness_spec: str) -> Callable[..., None]:
    real, real_spec = getattr(np, working), f"{working}:{working}:1"
    edit_step, witness_step = int(edit_spec.split(":")[2]), int(witness_spec.split(":")[2])
    taps = np.array(TAPS, real)

    def dissimilarity_maps(
        start: int, stop: int, scratch: View, sizes: View, levels: tuple[float, ...], e: View, w: View, n: View, o: View
    ) -> None:
        count, channels, height, width, pitch = sizes
        edit, witnesses, norms, out = (
            buffer(e, edit_spec),
            buffer(w, witness_spec),
            buffer(n, real_spec),
            buffer(o, real_spec),
        )
        lines, ring, zero = buffer((scratch[0], 0), real_spec), buffer((scratch[1], 0), real_spec), splat(real(0))
        edit_low, edit_scale, low, scale = real(levels[0]), real(levels[1]), real(levels[2]), real(levels[3])
        for at in range(0, 4 * pitch, LANES):
            store(lines, at, zero, LANES)
        for item in range(start, stop):
            b, q = item // count, item % count
            for c in range(channels):
                for at in range(0, 4 * SPAN * pitch, LANES):
                    store(ring, at, zero, LANES)
                for y in range(height + RADIUS):
                    edit_row, row = b * e[2] + c * e[3] + y * e[4], b * w[2] + q * w[3] + c * w[4] + y * w[5]
                    for x in range(0, width, LANES):
                        both = gap = zero
                        if y < height:
                            kept = fetch(norms, b * n[2] + y * width + x) > 0
                            one = (fetch(edit, edit_row + x * edit_step) - edit_low) / edit_scale
                            other = (fetch(witnesses, row + x * witness_step) - low) / scale
                            both, gap = where(kept, one + other - 1, zero), where(kept, one - other, zero)
                        store(lines, LANES + x, both, width - x)
                        store(lines, LANES + x + pitch, gap, width - x)
                        store(lines, LANES + x + 2 * pitch, both * both, width - x)
                        store(lines, LANES + x + 3 * pitch, gap * gap, width - x)
                    for x in range(0, width, LANES):
                        for moment in range(4):
                            blurred, at = zero, moment * pitch + LANES - RADIUS + x
                            for tap in range(SPAN):
                                blurred = fma(load(lines, at + tap), taps[tap], blurred)
                            store(ring, 4 * (x * SPAN + y % SPAN * LANES) + moment * LANES, blurred, LANES)
                    if y < RADIUS:
                        continue
                    oldest = (y + 1) % SPAN
                    for x in range(0, width, LANES):
                        mean = shift = spread = noise = zero
                        for tap in range(SPAN):
                            at = 4 * (x * SPAN + (oldest + tap - (SPAN if oldest + tap >= SPAN else 0)) * LANES)
                            mean = fma(load(ring, at), taps[tap], mean)
                            shift = fma(load(ring, at + LANES), taps[tap], shift)
                            spread = fma(load(ring, at + 2 * LANES), taps[tap], spread)
                            noise = fma(load(ring, at + 3 * LANES), taps[tap], noise)
                        norm = fetch(norms, b * n[2] + (y - RADIUS) * width + x)
                        mean, shift = mean * norm, shift * norm * (shift * norm)
                        spread, noise = maximum(zero, spread * norm - mean * mean), maximum(zero, noise * norm - shift)
                        light = 2 * shift / ((mean + 1) * (mean + 1) + shift + 2 * C1)
                        structure = 2 * noise / (spread + noise + 2 * C2)
                        at = (item * height + y - RADIUS) * width + x
                        earlier = fetch(out, at) if c else zero
                        store(out, at, fma(light + structure - light * structure, 0.5 / channels, earlier), width - x)

    return dissimilarity_maps


def dissimilarity(edited: Tensor, witnesses: Tensor, norms: Tensor, levels: list[float]) -> Tensor:
    out, norms = allocate(edited, witnesses, norms), norms.contiguous()
    edited, witnesses = _rows(edited, 4), _rows(witnesses, 4)
    specs = [spec(images.dtype, norms.dtype, images.stride(-1)) for images in (edited, witnesses)]
    pairs, count, channels, height, width = witnesses.shape
    pitch = (width + 3 * LANES - 1) // LANES * LANES
    run_with_scratch(
        _kernel(str(norms.dtype)[6:], *specs),
        pairs * count,
        8 * witnesses.numel(),
        (4 * pitch, 4 * SPAN * pitch),
        (count, channels, height, width, pitch),
        tuple(map(float, levels)),
        view(edited),
        view(witnesses),
        view(norms),
        (out.data_ptr(), out.numel()),
    )
    return out
