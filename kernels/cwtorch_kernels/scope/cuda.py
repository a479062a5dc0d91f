"""Scopes on a GPU, in one launch for each op."""

from cwtorch_kernels.scope.cuda_keep import prepare_keep_pixels
from cwtorch_kernels.scope.cuda_weights import prepare_weigh_roles

__all__ = ["prepare_keep_pixels", "prepare_weigh_roles"]
