"""Witness families: the explanations that an edit may have."""

from cwtorch.atlas.base import Atlas
from cwtorch.atlas.learned import PCARidge
from cwtorch.atlas.supplied import stored
from cwtorch.atlas.transforms import from_transforms
from cwtorch.atlas.warps import affine, identity, rotations, shifts

__all__ = ["Atlas", "PCARidge", "affine", "from_transforms", "identity", "rotations", "shifts", "stored"]
