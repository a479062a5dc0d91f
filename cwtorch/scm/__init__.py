"""Causal models with Gaussian-process mechanisms: counterfactual estimates, each inside its sharp bounds.

Names load on first use, so that `couplings` needs neither GPyTorch nor pandas.
"""

from typing import TYPE_CHECKING

from cwtorch.lazy import load_on_use

if TYPE_CHECKING:
    from cwtorch.scm.answers import CausalAnswer, ContinuousAnswer, DiscreteAnswer
    from cwtorch.scm.model import CausalModel
    from cwtorch.scm.nodes import Binary, Continuous, Nominal, Ordinal, Root
else:
    __getattr__, __dir__ = load_on_use(__name__)

__all__ = [
    "Binary",
    "CausalAnswer",
    "CausalModel",
    "Continuous",
    "ContinuousAnswer",
    "DiscreteAnswer",
    "Nominal",
    "Ordinal",
    "Root",
]
