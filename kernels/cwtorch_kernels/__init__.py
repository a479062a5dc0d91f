"""Fused ops behind cwtorch: each has a torch reference, a Numba kernel and a Triton kernel."""
