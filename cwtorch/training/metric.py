"""The audit as a torchmetrics `Metric`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from cwtorch.audit import Auditor, Roles, Verdict
from cwtorch.checks import described, whole_number
from cwtorch.errors import InputError
from cwtorch.training.arguments import check_auditor, check_keep
from cwtorch.training.totals import FIELDS, accumulate


class AuditMetric(Metric):
    """Running statistics of an auditor's verdicts, summed over ranks by `compute`.

    The state is one vector of sums. It follows the inputs' device and then keeps its address, through `reset` and
    `compute` too, so an `update` that was captured in a CUDA graph can be replayed for a whole run.

    `compute` returns:
        acceptance, local_acceptance, patchwork_rate: shares of `count`. An invalid pair is in none of them.
        mean_grade, mean_repair: means over valid pairs.
        mean_requested: the mean of the grade that was held to the threshold: `requested`, if there was an action.
        invalid, count: numbers of pairs.
        blocking: (M,), the share of valid pairs in which each role exceeds the threshold under the best, or
            requested, witness.

    Args:
        max_roles: the length of `blocking`, where batches bring more `roles` than the auditor has.

    >>> import cwtorch as cw
    >>> metric = AuditMetric(cw.Auditor(cw.atlas.identity(), cw.grid(1, 2), threshold=0.1))
    >>> edited = torch.zeros(4, 1, 8, 8)
    >>> edited[0, :, :, 4:] = 1
    >>> metric.update(torch.zeros(4, 1, 8, 8), edited)
    >>> metric.compute()["acceptance"].item(), metric.compute()["blocking"].tolist()
    (0.75, [0.0, 0.25])
    """

    is_differentiable = False
    full_state_update = False
    totals: Tensor

    def __init__(self, auditor: Auditor, *, max_roles: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{"compute_with_cache": False, **kwargs})  # a graph's replay cannot clear the cache
        self.auditor = check_auditor(auditor)
        self.max_roles = len(auditor.roles) if max_roles is None else whole_number("max_roles", max_roles, 1)
        self.add_state("totals", torch.zeros(len(FIELDS) + self.max_roles, dtype=torch.float64), "sum")

    def update(
        self,
        source: Tensor | Verdict,
        edited: Tensor | None = None,
        *,
        action: Any = None,
        free: Tensor | None = None,
        roles: Roles | None = None,
        keep: Tensor | None = None,
    ) -> None:
        """Count a batch, given as to the auditor; or a `Verdict` that you already have.

        Nothing is read on the host, so a pair that is far out of range is invalid, not an error.

        Args:
            keep: (B,) flags on the pairs to count.
        """
        if isinstance(source, Verdict):
            verdict = source
        else:
            verdict = self.auditor(source, edited, action=action, free=free, roles=roles, sync=False)
        if verdict.blocked is None:
            raise InputError("the verdict has no diagnostics. Audit with diagnostics=True.")
        pairs, count = verdict.blocked.shape
        if count > self.max_roles:
            raise InputError(f"roles has {count} roles, and this metric counts {self.max_roles}. Raise its max_roles.")
        if (device := verdict.grade.device) != self.totals.device:
            self.to(device)
        accumulate(self.totals, verdict, None if keep is None else check_keep(keep, pairs, device))

    def compute(self) -> dict[str, Tensor]:
        sums = dict(zip(FIELDS, self.totals, strict=False))
        count, valid = sums["count"], sums["valid"]
        if count > 0 and valid == 0:
            causes = f"Check for NaN, and that the images fit value_range={self.auditor.value_range}."
            warnings.warn(f"every pair was invalid. {causes}", stacklevel=3)
        means = {
            "acceptance": sums["accepted"] / count,
            "local_acceptance": sums["local"] / count,
            "patchwork_rate": sums["patchwork"] / count,
            "mean_grade": sums["grade"] / valid,
            "mean_requested": sums["requested"] / valid,
            "mean_repair": sums["repair"] / valid,
            "blocking": self.totals[len(FIELDS) :] / valid,
        }
        counts = {"invalid": (count - valid).long(), "count": count.long()}
        return {name: value.float() for name, value in means.items()} | counts

    def reset(self) -> None:
        totals = self.totals
        super().reset()
        with torch.inference_mode(totals.is_inference()):
            self.totals = totals.zero_()

    def sync(self, *args: Any, **kwargs: Any) -> None:
        totals = self.totals
        super().sync(*args, **kwargs)
        if self.totals is not totals:
            self._cache = {"totals": totals}  # `unsync` would bring back a copy

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """Move, but never cast: a parent's `.to(bfloat16)` would stop the counts at 256."""
        device = fn(torch.zeros(0, device=self.device)).device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        with torch.inference_mode(False):  # the state outlives a validation loop
            return super()._apply(lambda state: state.to(device, dtype), exclude_state)


def unpadded(sampler: DistributedSampler[Any]) -> Tensor:
    """Flags on this rank's samples, in the order they are drawn: False on those that only pad it to equal length.

    Split them like the batches, and pass them as `keep`. They do not depend on the epoch or on shuffling.

    >>> unpadded(DistributedSampler(range(5), num_replicas=2, rank=1))
    tensor([ True,  True, False])
    """
    if not isinstance(sampler, DistributedSampler):
        raise InputError(f"sampler was {described(sampler)}. Pass a DistributedSampler, such as loader.sampler.")
    dataset: Any = sampler.dataset
    return sampler.rank + sampler.num_replicas * torch.arange(len(sampler)) < len(dataset)
