"""The Numba kernel that writes warped images, with the taps that the cost kernels read."""

from collections.abc import Callable

from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, spec, store
from cwtorch_kernels.costs.cpu_blocks import blended, warp_taps
from cwtorch_kernels.jit import run_ranges, specialised
from cwtorch_kernels.operands import Addresses, addresses, lanes_for


@specialised
def _kernel(reals: str, lanes: int) -> Callable[..., None]:
    def warped_rows(start: int, stop: int, sizes: View, low: float, at: Addresses) -> None:
        count, channels, height, width = sizes
        source, warps, out = buffer((at[0], 0), reals), buffer((at[1], 0), reals), buffer((at[2], 0), reals)
        for row in range(start, stop):
            image, y = row // height, row % height
            b, w = image // count, 6 * (image % count)
            warp = warps[w], warps[w + 1], warps[w + 2], warps[w + 3], warps[w + 4], warps[w + 5]
            for x in range(0, width, lanes):
                taps = warp_taps(source, warp, (height, width), width, y, x)
                for c in range(channels):
                    value = blended(source, (b * channels + c) * height * width, width, taps, low, 1)
                    store(out, ((image * channels + c) * height + y) * width + x, value, width - x)

    return warped_rows


def warp_images(source: Tensor, warps: Tensor, *, low: float) -> Tensor:
    source, warps, lanes = source.to(warps.dtype).contiguous(), warps.contiguous(), lanes_for(warps.dtype)
    pairs, channels, height, width = source.shape
    out = empty((pairs, len(warps), channels, height, width), warps.dtype)
    kernel, sizes = _kernel(spec(warps.dtype, lanes=lanes), lanes), (len(warps), channels, height, width)
    run_ranges(kernel, pairs * len(warps) * height, 4 * out.numel(), sizes, float(low), addresses((source, warps, out)))
    return out
