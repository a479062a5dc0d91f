import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import cwtorch as cw

lightning = pytest.importorskip("lightning.pytorch")
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|log_every_n_steps|LeafSpec|DistributedSampler).*")

ITEMS = [{"source": torch.zeros(3, 8, 8), "edited": torch.zeros(3, 8, 8), "level": k / 10} for k in range(7)]


class Editor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, index, dataloader_idx=0):
        edited = batch["source"] + self.gain * batch["level"].float().view(-1, 1, 1, 1)
        return {"loss": 0 * edited.sum(), "edited": edited}

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.fixture
def trainer(tmp_path):
    def make(*others, **options):
        callback = cw.training.AuditCallback(cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=0.25), **options)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": bool(others)}
        logger = lightning.loggers.TensorBoardLogger(tmp_path)
        return lightning.Trainer(
            max_epochs=2, devices=1, logger=logger, callbacks=[callback, *others], **quiet
        ), callback

    return make


def test_scalars_and_pictures_reach_tensorboard(trainer):
    checkpoint = lightning.callbacks.ModelCheckpoint(monitor="val/audit/acceptance", mode="max")
    fit, callback = trainer(checkpoint, worst=2, train_every=2)
    fit.fit(Editor(), DataLoader(ITEMS, 3), DataLoader(ITEMS, 3))
    board = events.EventAccumulator(fit.logger.log_dir).Reload()
    expected = {"val/audit/acceptance": 3 / 7, "val/audit/count": 7, "train/audit/mean_grade": (0.1 + 0.2 + 0.6) / 4}
    for name, value in expected.items():
        assert [event.value for event in board.Scalars(name)] == pytest.approx([value] * 2)
    assert checkpoint.best_model_score.item() == pytest.approx(3 / 7)
    assert board.Tags()["images"] == ["val/audit/worst_1", "val/audit/worst_2"]
    assert [event.step for event in board.Images("val/audit/worst_1")] == [3, 6]
    assert [why.grade for why in callback.explanations["val/audit"]] == pytest.approx([0.6, 0.5])


def test_each_loader_is_apart_and_padding_is_not_counted(trainer):
    run, _ = trainer(worst=0)
    padded = DataLoader(ITEMS, 3, sampler=DistributedSampler(ITEMS, 2, 1, shuffle=False))
    run.test(Editor(), [DataLoader(ITEMS, 4), padded], verbose=False)
    assert [run.callback_metrics[f"test{k}/audit/count"] for k in (0, 1)] == [7, 3]
    assert run.callback_metrics["test1/audit/mean_grade"].item() == pytest.approx(0.3)


def test_a_batchs_target_is_never_taken_for_the_edit(trainer):
    editor = Editor()
    editor.validation_step = lambda *_: {"loss": 0}
    with pytest.raises(cw.InputError, match="found no images"):
        trainer()[0].validate(editor, DataLoader(ITEMS, 4))


def quiet_trainer(*callbacks):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return lightning.Trainer(max_epochs=1, devices=1, logger=False, callbacks=list(callbacks), **quiet)


def audit(threshold=0.25, **options):
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=threshold)
    return cw.training.AuditCallback(auditor, worst=0, **options)


def test_padding_is_found_under_any_wrapping(regrouped):
    sampler = DistributedSampler(ITEMS, 2, 1, shuffle=False)
    batches = BatchSampler(sampler, 3, False)
    collate = torch.utils.data.default_collate
    loaders = [
        DataLoader(ITEMS, batch_sampler=batches),
        DataLoader(ITEMS, batch_sampler=regrouped(sampler)),
        DataLoader(ITEMS, None, sampler=sampler, collate_fn=lambda item: collate([item])),
    ]
    run = quiet_trainer(audit(train_every=1))
    run.fit(Editor(), loaders[0], loaders)
    for stage in ("train", "val0", "val1", "val2"):
        assert run.callback_metrics[f"{stage}/audit/count"] == 3
        assert run.callback_metrics[f"{stage}/audit/mean_grade"].item() == pytest.approx(0.3)


def test_each_callback_logs_under_its_own_name():
    callbacks = audit(0.05), audit(0.25, name="middle"), audit(0.45)
    (found,) = quiet_trainer(*callbacks).validate(Editor(), DataLoader(ITEMS, 4), verbose=False)
    rates = [found[f"val/{name}/acceptance"] for name in ("audit", "middle", "audit_2")]
    assert rates == pytest.approx([1 / 7, 3 / 7, 5 / 7]) and len({each.state_key for each in callbacks}) == 3
    with pytest.raises(cw.InputError, match="Give each its own"):
        quiet_trainer(audit(name="same"), audit(name="same")).validate(Editor(), DataLoader(ITEMS, 4))


@pytest.mark.filterwarnings("ignore:.*needs to be floating")
def test_log_dict_takes_the_metrics_result():
    class Logging(Editor):
        def validation_step(self, batch, index):
            self.metric.update(batch["source"], self.training_step(batch, index)["edited"])

        def on_validation_epoch_end(self):
            self.log_dict(self.metric.compute())

    editor = Logging()
    editor.metric = cw.training.AuditMetric(audit().auditor)
    (found,) = quiet_trainer().validate(editor, DataLoader(ITEMS, 4), verbose=False)
    assert (found["count"], found["acceptance"]) == pytest.approx((7, 3 / 7))
