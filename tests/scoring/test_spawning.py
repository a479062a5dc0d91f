"""macOS and Windows cannot fork, so their workers start afresh and get their work pickled."""

import pandas as pd
import torch
from torch.utils.data import DataLoader
from torchvision.utils import save_image

import cwtorch as cw


def test_spawned_workers_give_the_same_rows(tmp_path, monkeypatch):

    for folder in ("sources", "edits"):
        (tmp_path / folder).mkdir()
        for pair in range(4):
            save_image(torch.rand(3, 16, 16), tmp_path / folder / f"{pair}.png")
    pairs = cw.scoring.Pairs(tmp_path / "sources", tmp_path / "edits")
    auditor = cw.Auditor(cw.atlas.shifts(1), cw.grid(2, 2), threshold=0.4)
    cw.scoring.score(pairs, auditor, tmp_path / "alone", workers=0, device="cpu", metrics=["psnr"])
    begin, started = DataLoader.__iter__, []

    def spawned(loader):
        loader.multiprocessing_context = "spawn"
        started.append(loader.num_workers)
        return begin(loader)

    monkeypatch.setattr(DataLoader, "__iter__", spawned)
    cw.scoring.score(pairs, auditor, tmp_path / "spawned", workers=1, device="cpu", metrics=["psnr"])
    assert started == [1]
    pd.testing.assert_frame_equal(*(cw.scoring.read_results(tmp_path / name) for name in ("alone", "spawned")))
