"""Several editors' result folders side by side: means with intervals, paired differences, tables and a page."""

from cwtorch.scoring.comparison.result import Comparison, compare

__all__ = ["Comparison", "compare"]
