"""Errors in units of the texture around them, for each role."""
