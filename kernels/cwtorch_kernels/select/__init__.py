"""From a table of costs to grades, certificates and repair numbers, and to a metric's running sums."""
