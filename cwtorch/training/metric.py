"""The audit as a torchmetrics `Metric`."""

import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torchmetrics import Metric

from cwtorch.audit import Auditor, Roles, Verdict
from cwtorch.audit.evaluate import Free, Request
from cwtorch.audit.pairs import are_batches
from cwtorch.checks import whole_number
from cwtorch.devices import widest_float
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch.training.arguments import check_auditor, check_keep
from cwtorch_kernels.select.fields import TOTALS
from cwtorch_kernels.select.op import Tally


class Statistics(dict[str, Tensor]):
    """The scalars of `AuditMetric`, as a logger takes them. `blocking` is found by its name, but is not listed."""

    blocking: Tensor | None = None

    def __missing__(self, name: str) -> Tensor:
        if name != "blocking" or self.blocking is None:
            raise KeyError(name)
        return self.blocking

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name == "blocking" and self.blocking is not None)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        if name == "blocking" and self.blocking is not None:
            self.setdefault(name, self.blocking)
            self.blocking = None
        return super().pop(name, *default)


class AuditMetric(Metric):
    """Running statistics of an auditor's verdicts, summed over ranks by `compute`.

    The state is one vector of sums. It follows the inputs' device and then keeps its address, through `reset` and
    `compute` too, so an `update` that was captured in a CUDA graph can be replayed for a whole run.

    `compute` returns:
        acceptance, local_acceptance, patchwork_rate: shares of `count`. An invalid pair is in none of them.
        mean_grade, mean_repair: means over valid pairs.
        mean_requested: the mean of the grade that was held to the threshold: `requested`, if there was an action.
        invalid, count: numbers of pairs.
        nothing_to_audit: the number of pairs whose mask and roles leave too little. They are not in `count`.
        blocking: (M,), the share of valid pairs in which each role exceeds the threshold under the best, or
            requested, witness. Iteration leaves it out, so that `log_dict` takes the result.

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
    __jit_unused_properties__: ClassVar[list[str]] = [*Metric.__jit_unused_properties__, "sums"]

    def __init__(self, auditor: Auditor, *, max_roles: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{"compute_with_cache": False, **kwargs})  # a graph's replay cannot clear the cache
        self.auditor = check_auditor(auditor)
        self.max_roles = len(auditor.roles) if max_roles is None else whole_number("max_roles", max_roles, 1)
        self.totals = torch.zeros(len(TOTALS) + self.max_roles, dtype=torch.float64)
        self._launches = Memo()
        self.add_state("sums", self.sums, "sum")

    @property
    def sums(self) -> Tensor:
        """The state as torchmetrics sees it: a copy of `totals`, and one NaN.

        It is a copy because wrappers keep the state and expect `reset` to leave it alone. The NaN makes it unequal to
        any other: a `MetricCollection` updates only one of the metrics whose states are equal after the first batch.
        """
        return torch.constant_pad_nd(self.totals, (0, 1), torch.nan)

    @sums.setter
    def sums(self, sums: Tensor) -> None:
        if sums.device != self.totals.device:
            self.totals = sums[:-1].clone()
        else:
            with torch.inference_mode(self.totals.is_inference()):
                self.totals.copy_(sums[:-1])

    def update(
        self,
        source: Tensor | Verdict,
        edited: Tensor | None = None,
        *,
        action: Any = None,
        free: Free = None,
        roles: Roles | None = None,
        keep: Tensor | None = None,
    ) -> None:
        """Count a batch, given as to the auditor; or a `Verdict` that you already have.

        Nothing is read on the host, so a pair that is far out of range is invalid, not an error.

        Args:
            keep: (B,) flags on the pairs to count.
        """
        if isinstance(source, Verdict):
            self._count(source, keep)
            return
        if not are_batches(source, edited, free):
            # The whole list is audited first, so that a bad image adds nothing to the sums.
            self._count(self.auditor(source, edited, action=action, free=free, roles=roles, sync=False), keep)
            return
        threshold = self.auditor.required_threshold()
        evaluator, batch = self.auditor.prepare(source, cast(Tensor, edited), action=action, free=free, roles=roles)
        tally = self._tally(batch.edited, len(batch.roles), keep)
        evaluator.audit(batch, Request(threshold, diagnostics=True, tally=tally), sync=False)

    def _count(self, verdict: Verdict, keep: Tensor | None) -> None:
        verdict.add_to(self._tally(verdict.grade, verdict.certificate.shape[1], keep), self._launches)

    def _tally(self, batch: Tensor, roles: int, keep: Tensor | None) -> Tally:
        """The sums, on the device of `batch`, with flags on the pairs to add."""
        if roles > self.max_roles:
            raise InputError(f"roles has {roles} roles, and this metric counts {self.max_roles}. Raise its max_roles.")
        if batch.device != self.totals.device:
            self.to(batch.device)
        return Tally(self.totals, None if keep is None else check_keep(keep, len(batch), batch.device))

    def compute(self) -> dict[str, Tensor]:
        totals = self.totals
        count, valid = totals[:2].tolist()
        if count > 0 and valid == 0:
            causes = f"Check for NaN, and that the images fit value_range={self.auditor.value_range}."
            warnings.warn(f"every pair was invalid. {causes}", stacklevel=3)
        shares, means, counts = (totals / count).float(), (totals / valid).float(), totals.long()
        return {
            "acceptance": shares[TOTALS.index("accepted")],
            "local_acceptance": shares[TOTALS.index("local")],
            "patchwork_rate": shares[TOTALS.index("patchwork")],
            "mean_grade": means[TOTALS.index("grade")],
            "mean_requested": means[TOTALS.index("requested")],
            "mean_repair": means[TOTALS.index("repair")],
            "blocking": means[len(TOTALS) :],
            "invalid": counts[TOTALS.index("count")] - int(valid),
            "count": counts[TOTALS.index("count")],
            "nothing_to_audit": counts[TOTALS.index("nothing_to_audit")],
        }

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Statistics]:
        """`Statistics` is built last, because torchmetrics rebuilds the result from the items that it lists."""
        synced = super()._wrap_compute(compute)

        @wraps(compute)
        def statistics() -> Statistics:
            values = dict(synced())
            blocking = values.pop("blocking").reshape(-1)
            result = Statistics(values)
            result.blocking = blocking
            return result

        return statistics

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A persistent metric's sums stay on this metric's device."""
        if (
            saved := state_dict.pop(prefix + "totals", None)
        ) is not None:  # format 1 has no count of empty pairs, or NaN
            at = TOTALS.index("nothing_to_audit")
            state_dict[prefix + "sums"] = torch.cat([saved[:at], saved.new_zeros(1), saved[at:], saved.new_zeros(1)])
        if (saved := state_dict.pop(prefix + "sums", None)) is not None:
            self.sums = saved.to(self.totals)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """Move, but never cast: a parent's `.to(bfloat16)` would stop the counts at 256."""
        device = fn(torch.zeros(0, device=self.device)).device
        with torch.inference_mode(False):  # the state outlives a validation loop
            return super()._apply(lambda state: state.to(device, widest_float(device)), exclude_state)
