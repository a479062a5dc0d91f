"""Laplace inference for Gaussian processes, through a low-rank factor of the covariance.

Shapes: n rows, D input columns, m pivots, L latent functions that share a kernel, P likelihood parameters.
Everything is float64.
"""
