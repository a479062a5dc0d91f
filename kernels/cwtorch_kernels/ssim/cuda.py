"""There is no Triton kernel: on a GPU, torch's own operations do the work."""

from cwtorch_kernels.ssim.reference import dissimilarity, dissimilarity_backward

__all__ = ["dissimilarity", "dissimilarity_backward"]
