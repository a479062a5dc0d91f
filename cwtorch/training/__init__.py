"""Audits inside a training loop. `AuditCallback` needs Lightning, and loads it only when it is used."""

from typing import TYPE_CHECKING

from cwtorch.lazy import load_on_use
from cwtorch.training.hook import attach
from cwtorch.training.loss import WitnessLoss
from cwtorch.training.metric import AuditMetric
from cwtorch.training.padding import unpadded

if TYPE_CHECKING:
    from cwtorch.training.callback import AuditCallback as AuditCallback
else:
    __getattr__, __dir__ = load_on_use(__name__)

# `AuditCallback` is public too. Listed here, it would make `import *` need Lightning.
__all__ = ["AuditMetric", "WitnessLoss", "attach", "unpadded"]
