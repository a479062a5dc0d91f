"""Bounds that covariates narrow, after Ji, Lei and Spector (2023). Method and proofs: docs/covariates.md."""

from cwtorch.bounds.covariates.interval import CovariateBounds, covariate_bounds
from cwtorch.bounds.covariates.overlap import Overlap, OverlapWarning

__all__ = ["CovariateBounds", "Overlap", "OverlapWarning", "covariate_bounds"]
