"""From a table of costs to grades, certificates and repair numbers."""
