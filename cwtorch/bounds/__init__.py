"""Sharp and confidence bounds on a counterfactual feature, given which changes are admissible."""

from cwtorch.bounds.relation import Relation

__all__ = ["Relation"]
