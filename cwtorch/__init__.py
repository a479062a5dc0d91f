"""Audit counterfactual image edits, bound counterfactual features, and estimate them.

Names load on first use, so that the command line starts without torch and an audit needs no solver.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cwtorch import atlas, bounds, scm, scoring, training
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
        hall_deficiency,
        sharp_bounds,
    )
    from cwtorch.errors import InputError
    from cwtorch.scm import couplings

__version__ = "0.1.0"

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
    "Verdict",
    "affine_minimax",
    "atlas",
    "bounds",
    "certify",
    "check_editor",
    "confidence_bounds",
    "convex_minimax",
    "couplings",
    "explain",
    "grid",
    "hall_deficiency",
    "helly",
    "project",
    "regional_costs",
    "scm",
    "scoring",
    "sharp_bounds",
    "training",
]
_MODULES = {name: name for name in ("atlas", "bounds", "scm", "scoring", "training")} | {
    "couplings": "scm.couplings",
    "helly": "audit.explain.helly",
}
_HOMES = {
    "InputError": "errors",
    **dict.fromkeys(("affine_minimax", "convex_minimax"), "atlas"),
    **dict.fromkeys(("Explanation", "explain"), "audit.explain.explanation"),
    **dict.fromkeys(("Auditor", "FeatureDistance", "Loss", "Reason", "Roles", "Verdict"), "audit"),
    **dict.fromkeys(("certify", "grid", "project", "regional_costs"), "audit"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cwtorch' has no attribute {name!r}")
    if name in _MODULES:
        value = import_module(f"cwtorch.{_MODULES[name]}")
    else:
        value = getattr(import_module(f"cwtorch.{_HOMES.get(name, 'bounds')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
