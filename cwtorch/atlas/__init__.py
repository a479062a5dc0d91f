"""Witness families: the explanations that an edit may have."""

from cwtorch.atlas.alignment import aligned
from cwtorch.atlas.base import Atlas, Witnesses, as_float
from cwtorch.atlas.domains import Domain, box, polytope, simplex
from cwtorch.atlas.learned import PCARidge
from cwtorch.atlas.minimax import Minimax, affine_minimax, convex_minimax
from cwtorch.atlas.nets import net, rotation_net
from cwtorch.atlas.photometric import gain_bias, mixtures
from cwtorch.atlas.supplied import stored
from cwtorch.atlas.transforms import from_transforms
from cwtorch.atlas.warps import affine, identity, rotations, shifts

__all__ = [
    "Atlas",
    "Domain",
    "Minimax",
    "PCARidge",
    "Witnesses",
    "affine",
    "affine_minimax",
    "aligned",
    "as_float",
    "box",
    "convex_minimax",
    "from_transforms",
    "gain_bias",
    "identity",
    "mixtures",
    "net",
    "polytope",
    "rotation_net",
    "rotations",
    "shifts",
    "simplex",
    "stored",
]
