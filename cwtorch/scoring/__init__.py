"""Audits of many pairs on disk: resumable runs, their results, and the HTML report."""

from cwtorch.scoring.calibration import calibrate
from cwtorch.scoring.comparison import Comparison, compare
from cwtorch.scoring.pairs import Pairs
from cwtorch.scoring.report import write_report
from cwtorch.scoring.results import export_csv, read_results
from cwtorch.scoring.run import score
from cwtorch.scoring.summary import Summary, summarize

__all__ = [
    "Comparison",
    "Pairs",
    "Summary",
    "calibrate",
    "compare",
    "export_csv",
    "read_results",
    "score",
    "summarize",
    "write_report",
]
