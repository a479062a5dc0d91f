"""Gram matrices of basis images and an edit, role by role, in float64."""
