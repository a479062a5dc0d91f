"""Causal models with Gaussian-process mechanisms: counterfactual estimates, each inside its range over couplings.

Names load on first use, so that `couplings` needs neither GPyTorch nor pandas.
"""

from typing import TYPE_CHECKING

from cwtorch.lazy import load_on_use

if TYPE_CHECKING:
    from cwtorch.scm.answers import CausalAnswer
    from cwtorch.scm.averages import ChangedShare, ContinuousAverage, DiscreteAverage
    from cwtorch.scm.model import CausalModel
    from cwtorch.scm.node_answers import ContinuousAnswer, DiscreteAnswer
    from cwtorch.scm.nodes import Binary, Continuous, Nominal, Ordinal, Root
else:
    __getattr__, __dir__ = load_on_use(__name__)

__all__ = [
    "Binary",
    "CausalAnswer",
    "CausalModel",
    "ChangedShare",
    "Continuous",
    "ContinuousAnswer",
    "ContinuousAverage",
    "DiscreteAnswer",
    "DiscreteAverage",
    "Nominal",
    "Ordinal",
    "Root",
]
