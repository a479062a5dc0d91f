"""Does one witness explain every protected region of an edit? If not, which few regions prove it?"""

from cwtorch.audit.auditor import Auditor
from cwtorch.audit.costs import regional_costs
from cwtorch.audit.evaluate.fitted import FittedVerdict
from cwtorch.audit.explain.explanation import Explanation
from cwtorch.audit.explain.nerve import Nerve
from cwtorch.audit.losses import FeatureDistance, Loss
from cwtorch.audit.projection import project
from cwtorch.audit.reasons import Reason
from cwtorch.audit.roles import Roles, grid
from cwtorch.audit.verdict import ConvexVerdict, Verdict, certify

__all__ = [
    "Auditor",
    "ConvexVerdict",
    "Explanation",
    "FeatureDistance",
    "FittedVerdict",
    "Loss",
    "Nerve",
    "Reason",
    "Roles",
    "Verdict",
    "certify",
    "grid",
    "project",
    "regional_costs",
]
