"""The Numba kernel for feature distances: (1 − cosine) / 2, from one read. Its sums are float64, so nothing cancels."""

from collections.abc import Callable

import torch
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, load, spec, store
from cwtorch_kernels.features.reference import QUIET, allocate
from cwtorch_kernels.jit import run_with_scratch, specialised
from cwtorch_kernels.simd import LANES, fma, maximum, splat, sqrt

BLOCK, TOGETHER = 1024, 4
"""Places whose sums stay in the cache, and channels that are added to them at a time."""


@specialised
def _kernel(feature_spec: str) -> Callable[..., None]:
    def distances(start: int, stop: int, scratch: View, channels: int, places: int, e: View, w: View, o: View) -> None:
        edit, witness, out = buffer(e, feature_spec), buffer(w, feature_spec), buffer(o, feature_spec)
        sums, blocks = buffer((scratch[0], 0), "float64:float64:1"), (places + BLOCK - 1) // BLOCK
        for item in range(start, stop):
            b, first = item // blocks, item % blocks * BLOCK
            size = min(BLOCK, places - first)
            for group in range(0, channels, TOGETHER):
                for x in range(0, size, LANES):
                    own = other = shared = splat(QUIET)
                    if group:
                        own, other, shared = load(sums, 3 * x), load(sums, 3 * x + LANES), load(sums, 3 * x + 2 * LANES)
                    for c in range(group, min(group + TOGETHER, channels)):
                        at = (b * channels + c) * places + first + x
                        left, right = fetch(edit, at), fetch(witness, at)
                        own, other, shared = fma(left, left, own), fma(right, right, other), fma(left, right, shared)
                    store(sums, 3 * x, own, LANES)
                    store(sums, 3 * x + LANES, other, LANES)
                    store(sums, 3 * x + 2 * LANES, shared, LANES)
            for x in range(0, size, LANES):
                cosine = load(sums, 3 * x + 2 * LANES) / sqrt(load(sums, 3 * x) * load(sums, 3 * x + LANES))
                store(out, b * places + first + x, maximum(0.0, (1 - cosine) / 2), size - x)

    return distances


def feature_distance(edit: Tensor, witness: Tensor) -> Tensor:
    out, edit, witness = allocate(edit, witness), edit.contiguous(), witness.contiguous()
    pairs, channels, height, width = edit.shape
    views = [(each.data_ptr(), each.numel()) for each in (edit, witness, out)]
    kernel, blocks = _kernel(spec(edit.dtype, torch.float64)), -(-height * width // BLOCK)
    run_with_scratch(kernel, pairs * blocks, 2 * edit.numel(), (3 * BLOCK,), channels, height * width, *views)
    return out
