"""Audit counterfactual image edits, bound counterfactual features, and estimate them.

Names load on first use, so that the command line starts without torch and an audit needs no solver.
"""

from typing import TYPE_CHECKING

from cwtorch.lazy import load_on_use

if TYPE_CHECKING:
    from cwtorch import atlas, audit, bounds, demo, scm, scoring, tables, training
    from cwtorch.atlas import affine_minimax, convex_minimax
    from cwtorch.audit import (
        Auditor,
        FeatureDistance,
        Loss,
        Reason,
        Roles,
        Verdict,
        certify,
        grid,
        project,
        regional_costs,
    )
    from cwtorch.audit.explain import helly
    from cwtorch.audit.explain.explanation import Explanation, explain
    from cwtorch.bounds import (
        CouplingLayer,
        InfeasibleError,
        Relation,
        check_editor,
        confidence_bounds,
        covariate_bounds,
        hall_deficiency,
        joint_bounds,
        sharp_bounds,
    )
    from cwtorch.errors import InputError, SolverError
    from cwtorch.scm import couplings
else:
    __getattr__, __dir__ = load_on_use(__name__)

__version__ = "0.2.0.dev0"

__all__ = [
    "Auditor",
    "CouplingLayer",
    "Explanation",
    "FeatureDistance",
    "InfeasibleError",
    "InputError",
    "Loss",
    "Reason",
    "Relation",
    "Roles",
    "SolverError",
    "Verdict",
    "affine_minimax",
    "atlas",
    "audit",
    "bounds",
    "certify",
    "check_editor",
    "confidence_bounds",
    "convex_minimax",
    "couplings",
    "covariate_bounds",
    "demo",
    "explain",
    "grid",
    "hall_deficiency",
    "helly",
    "joint_bounds",
    "project",
    "regional_costs",
    "scm",
    "scoring",
    "sharp_bounds",
    "tables",
    "training",
]
