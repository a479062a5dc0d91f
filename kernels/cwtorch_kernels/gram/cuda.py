"""There is no Triton kernel: on a GPU, torch's own float64 operations do the work."""

from cwtorch_kernels.gram.reference import gram

__all__ = ["gram"]
