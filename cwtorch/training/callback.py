"""A Lightning callback that logs the audit of what the steps return."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.loggers import TensorBoardLogger
    from lightning.pytorch.utilities import CombinedLoader
except ImportError as error:
    raise ImportError("AuditCallback needs Lightning. Install cwtorch with its `lightning` extra.") from error

from cwtorch.audit import Auditor, Verdict
from cwtorch.audit.explain.explanation import Explanation
from cwtorch.checks import described, whole_number
from cwtorch.errors import InputError
from cwtorch.io.memory import is_pillow
from cwtorch.training.arguments import NAMES, check_auditor, check_keep, extracted
from cwtorch.training.hook import unchanged_random_state
from cwtorch.training.metric import AuditMetric
from cwtorch.training.padding import padded_steps
from cwtorch_kernels import internals


class _Rejection(NamedTuple):
    grade: float
    arguments: dict[str, Any]
    """Those of `Auditor.explain`."""


class _Epoch:
    """What one loader has given so far."""

    def __init__(self, metric: AuditMetric, loader: Any) -> None:
        self.metric = metric
        self.rejections: list[_Rejection] = []
        self._padded = padded_steps(loader)

    def without_padding(self, batch: int, keep: Tensor | None, pairs: int, device: torch.device) -> Tensor | None:
        if (real := self._padded.get(batch)) is None:
            return keep
        if not real.any():
            return torch.zeros(pairs, dtype=torch.bool, device=device)
        if len(real) != pairs:
            if keep is None:
                raise InputError(
                    f"a batch of {len(real)} samples gave {pairs} pairs, so its padding cannot be found. "
                    "Return 'keep' for it, from cw.training.unpadded(sampler)."
                )
            return keep
        return real.to(device) if keep is None else keep & real.to(device)


def _merged(outputs: Any, batch: Any) -> dict[str, Any]:
    """The edit comes from the step alone: a batch's `edited` would be the target, not the editor's work."""
    given = dict(batch) if isinstance(batch, Mapping) else {}
    if not isinstance(outputs, Mapping) or "edited" not in outputs or "source" not in {**given, **outputs}:
        raise InputError(
            "AuditCallback found no images. Return a dict with 'edited' from the step, with 'source' in it or in the "
            "batch; or pass extract=lambda outputs, batch: {'source': ..., 'edited': ...}."
        )
    return {name: value for name, value in {**given, **outputs}.items() if name in NAMES}


class AuditCallback(Callback):
    """Logs `AuditMetric` after each validation and test epoch, as `val/audit/acceptance` and so on.

    The padding of a `DistributedSampler` is not counted. A TensorBoard logger also gets pictures of the worst
    rejections that the first rank saw.

    Args:
        extract: `extract(outputs, batch)` returns the arguments of `AuditMetric.update` as a dict, or None to skip
            the step. By default they are looked up by name in what the step returns, then in the batch.
        name: what stands for `audit` in the logged names. Callbacks with no name are `audit`, `audit_2` and so on, in
            the trainer's order.
        worst: how many rejections are drawn. Finding them reads each batch's grades on the host; 0 does not.
        train_every: if given, also audit every such training batch.

    Attributes:
        explanations: those of the last epoch's worst rejections, by the prefix of its logged names.
    """

    def __init__(
        self,
        auditor: Auditor,
        extract: Callable[[Any, Any], Any] | None = None,
        *,
        name: str | None = None,
        worst: int = 4,
        train_every: int | None = None,
        max_roles: int | None = None,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise InputError(f"name was {described(name)}. Pass a string such as 'strict'.")
        self.name, self._given_name = name or "audit", name
        self.auditor, self.worst = check_auditor(auditor), whole_number("worst", worst, 0)
        self.train_every = None if train_every is None else whole_number("train_every", train_every, 1)
        self.explanations: dict[str, list[Explanation]] = {}
        self._extract, self._max_roles = extract or _merged, max_roles
        self._epochs: dict[str, list[_Epoch]] = {}

    @property
    def state_key(self) -> str:
        return super().state_key if self.name == "audit" else self._generate_state_key(name=self.name)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Take a name that no other callback has: Lightning averages what is logged under one name."""
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        audits = [each for each in callbacks if isinstance(each, AuditCallback)]
        given = [each._given_name for each in audits]
        if self._given_name is None:
            numbered = ["audit", *(f"audit_{number}" for number in range(2, len(audits) + 1))]
            self.name = [name for name in numbered if name not in given][given[: audits.index(self)].count(None)]
        elif given.count(self.name) > 1:
            raise InputError(f"two AuditCallbacks have name={self.name!r}. Give each its own.")

    def _start(self, stage: str, module: LightningModule, loaders: Any) -> None:
        """Every rank makes every loader's metric now, so that all take part in each sum, with or without batches."""
        combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
        self._epochs[stage] = [
            _Epoch(AuditMetric(self.auditor, max_roles=self._max_roles).to(module.device), loader)
            for loader in combined.flattened
        ]

    def _start_training(self, trainer: Trainer, module: LightningModule) -> None:
        """Several training loaders make one batch together, in which no padding is looked for."""
        loaders = trainer.train_dataloader
        loaders = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
        self._start("train", module, loaders if len(loaders) == 1 else None)

    @torch.no_grad()
    def _step(self, stage: str, loader: int, outputs: Any, batch: Any, index: int) -> None:
        epoch = self._epochs[stage][loader]
        with unchanged_random_state():
            if (found := self._extract(outputs, batch)) is None:
                return
            arguments = extracted(found)
            keep = arguments.pop("keep", None)
            verdict = self.auditor(**arguments, sync=False)
        pairs, device = len(verdict), verdict.grade.device
        keep = None if keep is None else check_keep(keep, pairs, device)
        keep = epoch.without_padding(index, keep, pairs, device)
        epoch.metric.update(verdict, keep=keep)
        if self.worst and stage != "train":
            self._remember(epoch, verdict, keep, arguments)

    def _remember(self, epoch: _Epoch, verdict: Verdict, keep: Tensor | None, arguments: dict[str, Any]) -> None:
        grades = verdict.deciding_grade
        rejected = verdict.valid & ~verdict.accepted & (True if keep is None else keep)
        top, pairs = torch.where(rejected, grades, -1).topk(min(self.worst, len(verdict)))
        bar = epoch.rejections[-1].grade if len(epoch.rejections) == self.worst else -1
        for grade, pair in zip(top.tolist(), pairs.tolist(), strict=True):
            if grade > bar:
                one = {name: _item(value, pair) for name, value in arguments.items()}
                epoch.rejections.append(_Rejection(grade, internals.map_tensors(torch.clone, one)))
        epoch.rejections = sorted(epoch.rejections, key=lambda each: -each.grade)[: self.worst]

    def _end(self, stage: str, trainer: Trainer, module: LightningModule) -> None:
        epochs = self._epochs.pop(stage, [])
        for loader, epoch in enumerate([] if trainer.sanity_checking else epochs):
            prefix = f"{stage}/{self.name}" if len(epochs) == 1 else f"{stage}{loader}/{self.name}"
            values = epoch.metric.compute()
            # The values are already those of all ranks, so their mean changes nothing; it only quiets a warning.
            module.log_dict({f"{prefix}/{name}": value.float() for name, value in values.items()}, sync_dist=True)
            if trainer.is_global_zero:
                with unchanged_random_state():
                    self.explanations[prefix] = [self.auditor.explain(**each.arguments) for each in epoch.rejections]
                self._draw(prefix, trainer)

    def _draw(self, prefix: str, trainer: Trainer) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        for board in (logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)):
            for place, why in enumerate(self.explanations[prefix], 1):
                canvas: Any = FigureCanvasAgg(why.figure())
                canvas.draw()
                pixels = np.asarray(canvas.buffer_rgba())[..., :3]
                board.add_image(f"{prefix}/worst_{place}", pixels, trainer.global_step, dataformats="HWC")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.train_every:
            self._start_training(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.train_every and "train" not in self._epochs:  # a run that resumes in the middle of an epoch
            self._start_training(trainer, pl_module)
        if self.train_every and batch_idx % self.train_every == 0:
            self._step("train", 0, outputs, batch, batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("train", trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("val", pl_module, trainer.val_dataloaders)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._step("val", dataloader_idx, outputs, batch, batch_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("val", trainer, pl_module)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("test", pl_module, trainer.test_dataloaders)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._step("test", dataloader_idx, outputs, batch, batch_idx)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("test", trainer, pl_module)


def _item(value: Any, pair: int) -> Any:
    """One pair's share of an argument, which may be common to the batch."""
    common = value is None or isinstance(value, str | int) or getattr(value, "ndim", 1) == 0
    return value if common or is_pillow(value) else value[pair]
