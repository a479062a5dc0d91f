"""The solvers of the coupling program, and the certificate check that every one of their solutions must pass."""
