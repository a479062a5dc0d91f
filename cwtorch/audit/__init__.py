"""Does one witness explain every protected region of an edit? If not, which few regions prove it?"""

from cwtorch.audit.auditor import Auditor
from cwtorch.audit.costs import regional_costs
from cwtorch.audit.roles import Roles, grid
from cwtorch.audit.verdict import Verdict, certify

__all__ = ["Auditor", "Roles", "Verdict", "certify", "grid", "regional_costs"]
