"""Audit counterfactual image edits, bound counterfactual features, and estimate them.

Names load on first use, so that the command line starts without torch and an audit needs no solver.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "atlas": "atlas",
    "bounds": "bounds",
    "couplings": "scm.couplings",
    "helly": "audit.helly",
    "scm": "scm",
    "scoring": "scoring",
    "training": "training",
}
_NAMES = {
    "atlas": ("affine_minimax", "convex_minimax"),
    "audit": (
        "Auditor",
        "FeatureDistance",
        "Roles",
        "Verdict",
        "certify",
        "explain",
        "grid",
        "project",
        "regional_costs",
    ),
    "bounds": (
        "CouplingLayer",
        "InfeasibleError",
        "Relation",
        "check_editor",
        "confidence_bounds",
        "hall_deficiency",
        "sharp_bounds",
    ),
    "errors": ("InputError",),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted([*_MODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = import_module(f"cwtorch.{_MODULES[name]}")
    elif name in _HOMES:
        value = getattr(import_module(f"cwtorch.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module 'cwtorch' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
