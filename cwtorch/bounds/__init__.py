"""Sharp and confidence bounds on a counterfactual feature, given which changes are admissible.

Importing this loads no general solver, table library or plotting library: each is loaded where it is used.
"""

from cwtorch.bounds import payoffs
from cwtorch.bounds.calibration import Budget, calibrate_budget
from cwtorch.bounds.confidence import ConfidenceBounds, compatibility, confidence_bounds
from cwtorch.bounds.covariates import CovariateBounds, Overlap, OverlapWarning, covariate_bounds
from cwtorch.bounds.curve import budget_curve
from cwtorch.bounds.editor import check_editor
from cwtorch.bounds.errors import InfeasibleError, PrecisionError
from cwtorch.bounds.hall import hall_deficiency
from cwtorch.bounds.joint import JointBounds, joint_bounds
from cwtorch.bounds.layer import CouplingLayer
from cwtorch.bounds.missing import bounds_with_missing
from cwtorch.bounds.query import Constraint
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import SharpBounds, sharp_bounds
from cwtorch.errors import SolverError

__all__ = [
    "Budget",
    "ConfidenceBounds",
    "Constraint",
    "CouplingLayer",
    "CovariateBounds",
    "InfeasibleError",
    "JointBounds",
    "Overlap",
    "OverlapWarning",
    "PrecisionError",
    "Relation",
    "SharpBounds",
    "SolverError",
    "bounds_with_missing",
    "budget_curve",
    "calibrate_budget",
    "check_editor",
    "compatibility",
    "confidence_bounds",
    "covariate_bounds",
    "hall_deficiency",
    "joint_bounds",
    "payoffs",
    "sharp_bounds",
]
