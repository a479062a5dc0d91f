"""Auditors that are calibrated already. `python -m experiments.preset` writes their numbers, in `presets.json`."""

import json
from importlib.resources import files
from typing import Any

from cwtorch.atlas.alignment import aligned
from cwtorch.audit.losses.adaptive import Adaptive
from cwtorch.audit.roles import grid
from cwtorch.errors import InputError

FILE = "presets.json"
LATENT_GRID, LATENT_COVERAGE = (8, 8), 0.95


def latent_design() -> dict[str, Any]:
    """The arguments of an auditor that suits latent editors, before its calibration."""
    return {"atlas": aligned(), "roles": grid(*LATENT_GRID), "loss": "adaptive"}


def read(name: str) -> tuple[dict[str, Any], str]:
    """A preset's arguments, and the statement of its calibration."""
    presets = json.loads(files("cwtorch.audit").joinpath(FILE).read_text(encoding="utf-8"))
    if not isinstance(name, str) or name not in presets:
        raise InputError(f"there is no preset {name!r}. Pass {' or '.join(map(repr, presets))}.")
    stored = presets[name]
    calibrated = {"loss": Adaptive.restore(stored["loss"]), "threshold": stored["threshold"]}
    return latent_design() | calibrated, stored["calibrated_on"]
