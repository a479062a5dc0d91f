"""Causal models with Gaussian-process mechanisms: counterfactual estimates, each inside its sharp bounds.

Names load on first use, so that `couplings` needs neither GPyTorch nor pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cwtorch.scm.answers import Answer, ContinuousAnswer, DiscreteAnswer
    from cwtorch.scm.model import CausalModel
    from cwtorch.scm.nodes import Binary, Continuous, Nominal, Ordinal, Root

__all__ = [
    "Answer",
    "Binary",
    "CausalModel",
    "Continuous",
    "ContinuousAnswer",
    "DiscreteAnswer",
    "Nominal",
    "Ordinal",
    "Root",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cwtorch.scm' has no attribute {name!r}")
    home = "model" if name == "CausalModel" else "answers" if name.endswith("Answer") else "nodes"
    return getattr(import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return list(__all__)
