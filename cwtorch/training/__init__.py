"""Audits inside a training loop. `AuditCallback` needs Lightning, and loads it only when it is used."""

from typing import Any

from cwtorch.training.hook import attach
from cwtorch.training.loss import WitnessLoss
from cwtorch.training.metric import AuditMetric
from cwtorch.training.padding import unpadded

__all__ = ["AuditMetric", "WitnessLoss", "attach", "unpadded"]


def __getattr__(name: str) -> Any:
    if name != "AuditCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cwtorch.training.callback import AuditCallback

    return AuditCallback
