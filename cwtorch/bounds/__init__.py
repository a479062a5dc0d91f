"""Sharp and confidence bounds on a counterfactual feature, given which changes are admissible."""

from cwtorch.bounds import payoffs
from cwtorch.bounds._query import Constraint
from cwtorch.bounds.calibration import Budget, calibrate_budget
from cwtorch.bounds.errors import InfeasibleError, SolverError
from cwtorch.bounds.hall import hall_deficiency
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import SharpBounds, sharp_bounds

__all__ = [
    "Budget",
    "Constraint",
    "InfeasibleError",
    "Relation",
    "SharpBounds",
    "SolverError",
    "calibrate_budget",
    "hall_deficiency",
    "payoffs",
    "sharp_bounds",
]
