import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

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
