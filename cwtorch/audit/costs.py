"""Regional costs: how far each witness is from the edit in each role."""

from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.supplied import stored
from cwtorch.audit.evaluate import Evaluator, PairBatch, evaluator_for
from cwtorch.audit.evaluate.batch import as_plane, call_signature
from cwtorch.audit.images import checked_range
from cwtorch.audit.losses import LossLike, as_loss
from cwtorch.audit.pairs import GivenPairs, Images, are_batches, one_batch
from cwtorch.audit.roles import Roles, checked_roles, grid
from cwtorch.audit.settings import Settings
from cwtorch.checks import number
from cwtorch.memo import Memo

_STORED, _NO_ROLES = stored(), grid(1, 1)
_EVALUATORS = Memo()
"""By signature, so that a call with new but equal roles builds nothing again."""


def regional_costs(
    edited: Images,
    witnesses: Images,
    roles: Roles,
    loss: LossLike = "rmse",
    free: Tensor | None = None,
    value_range: Range = (0, 1),
    *,
    min_support: float = 0.25,
    sync: bool = True,
) -> Tensor:
    """The cost (B,Q,M) of each witness in each role, as a fraction of `value_range`.

    It is float32, or float64 if an input is, and differentiable in `edited` and `witnesses`. An empty role costs 0.

    Args:
        edited: (B,C,H,W).
        witnesses: (B,Q,C,H,W).
        loss: "rmse" or "mae", weighted over a role's pixels and channels; or "max", over those of positive weight.
            "dssim" is the mean of (1 − SSIM) / 2, and a `FeatureDistance` compares a network's feature maps.
            Any `Loss` will do, and so will a function in place of `Loss.errors`.
        free: (B,H,W) or (B,1,H,W); marked pixels may change, and are ignored. A float marks above 0.02.
        value_range: black and white. uint8 is mapped onto it; other integers need it in raw units.
        min_support: a role's divisor is at least this share of its full weight.
        sync: whether values may be read on the host. If not, a pair far out of range gets NaN, not an error.

    >>> import torch
    >>> from cwtorch import grid
    >>> edited = torch.tensor([[[[0.0, 0.0, 0.5, 0.5]]]])
    >>> regional_costs(edited, torch.zeros(1, 1, 1, 1, 4), grid(1, 2))
    tensor([[[0.0000, 0.5000]]])
    """
    if not are_batches(witnesses, edited, free):
        witnesses, edited, _, free, _ = one_batch(GivenPairs(witnesses, edited, free=free), dims=5)
    least, limits = number("min_support", min_support, 0, 1), checked_range(value_range)
    # An evaluator keeps its own roles and their layout, so it gets only a grid. None is kept for a caller's loss.
    own_roles = roles if checked_roles(roles).cells else _NO_ROLES
    signature = call_signature(witnesses, edited, free, roles)
    key = (signature, loss, limits, least) if signature and isinstance(loss, str) else None

    def build() -> Evaluator:
        settings = Settings(_STORED, own_roles, as_loss(loss), value_range=limits, min_support=least)
        return evaluator_for(settings, witnesses, edited, free=free, roles=roles)

    evaluator = _EVALUATORS.get(key, build)
    batch = PairBatch(witnesses, edited, evaluator.settings.roles if roles.cells else roles, as_plane(free))
    return evaluator.costs(batch, sync=sync)
