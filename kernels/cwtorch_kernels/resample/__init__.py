"""A source under a warp and a tone curve of its own."""
