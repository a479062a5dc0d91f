"""Does one witness explain every protected region of an edit? If not, which few regions prove it?"""

from cwtorch.audit.auditor import Auditor
from cwtorch.audit.convex import ConvexVerdict
from cwtorch.audit.costs import regional_costs
from cwtorch.audit.explain.explanation import Explanation, explain
from cwtorch.audit.explain.nerve import Nerve
from cwtorch.audit.perceptual import FeatureDistance
from cwtorch.audit.projection import project
from cwtorch.audit.roles import Roles, grid
from cwtorch.audit.verdict import Verdict, certify

__all__ = [
    "Auditor",
    "ConvexVerdict",
    "Explanation",
    "FeatureDistance",
    "Nerve",
    "Roles",
    "Verdict",
    "certify",
    "explain",
    "grid",
    "project",
    "regional_costs",
]
