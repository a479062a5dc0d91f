"""There is no Triton kernel: on a GPU, torch's own operations do the work."""

from cwtorch_kernels.features.reference import feature_distance

__all__ = ["feature_distance"]
