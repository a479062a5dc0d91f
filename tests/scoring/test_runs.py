"""Rows equal the audit of each pair alone, however the run is divided, stopped and resumed."""

import csv
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, TensorDataset

import cwtorch as cw
from cwtorch.scoring import Pairs, batches, read_results, score
from cwtorch.scoring.feed import Pair


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_equal_numpy(folders, auditor, tmp_path, device, workers):
    pairs = Pairs(*folders(23))
    state = torch.get_rng_state()
    summary = score(pairs, auditor, tmp_path / "out", workers=workers, part_size=5, device=device)
    assert torch.get_rng_state().equal(state)
    rows = read_results(tmp_path / "out")
    assert rows.id.tolist() == [f"{index:04d}" for index in range(23)] and rows.error.isna().all()
    assert rows.attrs["auditor"] == auditor.fingerprint()
    for row, pair in zip(rows.itertuples(), pairs, strict=True):
        squares = ((pair["edited"].numpy() / 255 - pair["source"].numpy() / 255) ** 2).mean(0)
        y, x = len(squares) // 2, squares.shape[1] // 2
        costs = np.sqrt([part.mean() for half in (squares[:y], squares[y:]) for part in (half[:, :x], half[:, x:])])
        assert (row.grade, row.local, row.changed) == pytest.approx((costs.max(), costs.max(), squares.mean() ** 0.5))
        assert list(row.blocked) == np.flatnonzero(costs > 0.02).tolist() and row.repair == len(row.blocked)
        assert row.accepted == (costs.max() <= 0.02) and costs[row.certificate].max() == costs.max()
    assert (summary.count, summary.acceptance.hits, summary.unchanged) == (23, 15, 15)


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 9), max_size=30), max_size=4))
def test_stacking_loses_nothing_and_holds_little(strips):
    numbers = iter(range(1000))
    pairs = [[Pair({"n": (n := next(numbers))}, {"x": np.full(size, n)} if size else {}) for size in s] for s in strips]
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "BATCH_BYTES", 200)
        patch.setattr(batches, "HELD_BYTES", 500)
        for batch in batches.stacked(pairs):
            seen += (own := [row["n"] for row in batch.rows])
            if batch.tensors:
                assert (torch.tensor(own) == batch.tensors["x"].T).all() and batch.tensors["x"].nbytes < 200 + 72
    assert sorted(seen) == list(range(sum(map(len, strips))))


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_any_dataset(auditor, tmp_path):
    source = torch.rand(7, 3, 8, 8)
    edited = source + torch.arange(7).view(7, 1, 1, 1) / 100
    edited[3, 0, 0, 0], edited[5] = torch.nan, 200
    dicts = [
        {"source": a.numpy(), "edited": b, "id": torch.tensor(k)}
        for k, (a, b) in enumerate(zip(source, edited, strict=True))
    ]
    for name, dataset in {"tuples": TensorDataset(source, edited), "dicts": dicts, "stream": Stream(dicts)}.items():
        for _ in range(2):
            summary = score(dataset, auditor, tmp_path / name, part_size=3)
        rows = read_results(tmp_path / name)
        assert rows.id.tolist() == list("0123456") and (summary.errors, summary.invalid) == (1, 1)
        np.testing.assert_allclose(rows.grade, [0, 0.01, 0.02, np.inf, 0.04, np.nan, 0.06], atol=1e-6)
        assert "edited has values from 200" in rows.error[5] and not rows.accepted[3:].any()


def test_bad_items_name_their_cause(auditor, tmp_path):
    image = torch.rand(3, 8, 8)

    class Faulty(list):
        def __getitem__(self, index):
            return super().__getitem__(index) or {}["photo"]

    items = [
        None,
        {"source": image},
        {"source": image, "edited": image, "mask": image[0]},
        (image, "a.png"),
        (image, image[:1]),
    ]
    score(Faulty(items), auditor, tmp_path / "out")
    causes = ["KeyError: 'photo'", "no 'edited'", "Call it 'free'", "edited is a str", "same batch size, channels"]
    assert all(cause in error for cause, error in zip(causes, read_results(tmp_path / "out").error, strict=True))
    with pytest.raises(cw.InputError, match="duplicate id, 'a'"):
        score([{"source": image, "edited": image, "id": "a"}] * 2, auditor, tmp_path / "twice")


def test_an_integer_action_is_an_index_even_where_names_are_numbers(tmp_path):
    auditor = cw.Auditor(cw.atlas.shifts([(0, 0), (0, 1)], actions=["1", "0"]), cw.grid(2), threshold=0.02)
    image = torch.rand(3, 8, 8)
    score([{"source": image, "edited": image, "action": each} for each in (0, torch.tensor(1), "1")], auditor, tmp_path)
    rows = read_results(tmp_path)
    assert rows.action.tolist() == ["1", "0", "1"] and rows.accepted.tolist() == [True, False, True]


def test_a_change_is_refused_and_nothing_is_touched(snapshot, folders, save, noise, auditor, tmp_path):
    sources, edits = folders()
    out = tmp_path / "out"
    score(Pairs(sources, edits), auditor, out, part_size=2)
    (out / "parts/part-000002.parquet").unlink()
    before = snapshot(out)

    def refused(message, judge=auditor, **options):
        with pytest.raises(cw.InputError, match=message):
            score(Pairs(sources, edits, **options), judge, out)
        assert snapshot(out) == before

    refused("another auditor", cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.03))
    refused("other input", resize=True)
    extra = save("edits/new.png", noise())
    refused("6 pairs then, 7 now")
    extra.unlink()
    shutil.copyfile(sources / "0003.png", edits / "0003.png")
    refused("pair '0003' has changed.*part-000001")
    with pytest.raises(cw.InputError, match="holds 4 of 6 pairs"):
        read_results(out)
    assert len(read_results(out, partial=True)) == 4

    (out / "parts/part-000001.parquet").unlink()
    assert score(Pairs(sources, edits), auditor, out).acceptance.hits == 5
    assert snapshot(out).items() >= {(path, held) for path, held in before.items() if "000001" not in path.name}


def test_changed_items_and_callables_are_refused(tmp_path):
    def judge(gain):
        atlas = cw.atlas.from_transforms({"same": lambda x: x, "dim": lambda x: gain * x})
        return cw.Auditor(atlas, cw.grid(2, 2), threshold=0.02)

    images = torch.rand(5, 3, 8, 8)
    score(TensorDataset(images, images), judge(0.5), tmp_path / "a")
    score(TensorDataset(images, images), judge(0.5), tmp_path / "b", version="1")
    with pytest.raises(cw.InputError, match="transforms"):
        score(TensorDataset(images, images), judge(0.6), tmp_path / "a")
    images[4, 0, 0, 0] = 0
    with pytest.raises(cw.InputError, match="pair '4' has changed"):
        score(TensorDataset(images, images), judge(0.5), tmp_path / "a")
    with pytest.raises(cw.InputError, match="other input"):
        score(TensorDataset(images, images), judge(0.5), tmp_path / "b", version="2")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_loses_nothing(snapshot, folders, cli, tmp_path, monkeypatch):
    arguments = ("audit", *folders(40), "--out", tmp_path / "out", "--threshold", 0.02, "--no-report")
    write, room = cw.scoring.results.pq.write_table, iter([True])

    def filling(table, path, **options):
        if next(room, False):
            return write(table, path, **options)
        path.write_bytes(b"PAR1")
        with open("/dev/full", "wb", buffering=0) as full:
            return write(table, full, **options)

    with monkeypatch.context() as patch:
        patch.setattr(cw.scoring.results.pq, "write_table", filling)
        code, _, error = cli(*arguments)
    assert code == 2 and "No space left on device. Finished results are kept" in error
    assert len(kept := snapshot(tmp_path / "out/parts")) == 1
    assert cli(*arguments)[0] == 0 and snapshot(tmp_path / "out/parts").items() > kept.items()
    assert read_results(tmp_path / "out").accepted.tolist() == [index % 3 != 0 for index in range(40)]


@pytest.mark.parametrize("fate", ["raised", "dropped", "turned into an error"])
def test_ctrl_c_ends_a_run_and_leaves_no_wrong_row(auditor, tmp_path, fate):
    class Interrupted(list):
        def __getitem__(self, index):
            try:
                if index == 3:
                    signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if fate != "dropped":
                    raise KeyboardInterrupt if fate == "raised" else ImportError from None
            return super().__getitem__(index)

    pairs, before = [(torch.rand(3, 8, 8),) * 2] * 5, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            score(Interrupted(pairs), auditor, tmp_path, part_size=1)
        with pytest.raises(KeyboardInterrupt):
            cw.scoring.calibrate(Interrupted(pairs), auditor, 0.5)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and auditor.threshold == 0.02
    finally:
        signal.signal(signal.SIGINT, before)
    assert 0 < len(read_results(tmp_path, partial=True)) < 4
    assert score(pairs, auditor, tmp_path).acceptance.rate == 1


KILLED = """
import os, signal
from cwtorch.cli import main
from cwtorch.scoring import results
write, written = results.pq.write_table, []
def dying(table, path, **options):
    write(table, path, **options)
    written.append(path)
    if len(written) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
results.pq.write_table = dying
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_resumes_under_torchrun_and_then_alone(snapshot, folders, cli, tmp_path):
    sources, edits = folders(100)
    (edits / "0070.png").unlink()
    command = ["audit", sources, edits, "--threshold", "0.02", "--grid", "2x2", "--no-report", "--out"]
    assert cli(*command, tmp_path / "whole")[0] == 0
    expected, out = read_results(tmp_path / "whole"), tmp_path / "out"

    assert subprocess.run([sys.executable, "-c", KILLED, *command, out]).returncode == -signal.SIGKILL
    kept = {path: held for path, held in snapshot(out / "parts").items() if path.suffix == ".parquet"}
    assert len(kept) == 2

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, "-m", "cwtorch"]
    done = subprocess.run([*torchrun, *command, out], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("100 pairs: 1 with errors") == 1, done.stderr
    pd.testing.assert_frame_equal(read_results(out), expected)
    assert snapshot(out / "parts").items() > kept.items()

    (out / "parts/part-000005.parquet").unlink()
    assert cli(*command, out)[0] == 0
    pd.testing.assert_frame_equal(read_results(out), expected)
    assert sorted(pd.read_parquet(out / "parts").id) == expected.id.tolist()


def test_exit_codes(folders, cli, tmp_path):
    sources, edits = folders()
    (edits / "0001.png").unlink()
    command = ("audit", sources, edits, "--out", tmp_path / "out", "--threshold", 0.02, "--no-report")
    assert [cli(*command, "--fail-under", rate)[0] for rate in (0.5, 0.51)] == [0, 1]
    for path in edits.iterdir():
        path.write_bytes(b"junk")
    code, _, error = cli(*command, "--restart")
    assert code == 2 and "no pair could be audited" in error


def test_calibration_by_unit_and_action(save, cli, tmp_path):
    save("zero.png", np.zeros((8, 8, 3), np.uint8))
    rows = ["source,edited,unit,action,id"]
    for level in range(1, 21):
        save(f"{level}.png", np.full((8, 8, 3), level, np.uint8))
        rows.append(f"zero.png,{level}.png,u{(level - 1) // 2},rotate 0,a{level}")
        rows.append(f"{level}.png,1.png,u{(level - 1) // 2},1,b{level}")
    (tmp_path / "m.csv").write_text("\n".join(rows))
    out = tmp_path / "a.safetensors"
    command = ("calibrate", "--coherent", tmp_path / "m.csv", "--out", out, "--atlas", "rotations:0,180")
    code, _, error = cli(*command)
    assert code == 2 and "10 units" in error and "at least 39" in error and not out.exists()
    assert cli(*command, "--coverage", 0.8)[0] == 0
    # Of ten units, ⌊11 · 0.2⌋ = 2 may fail, one for each action: the worst by the first, and then the next.
    assert cw.Auditor.load(out).action_thresholds == pytest.approx({"rotate 0": 20 / 255, "rotate 180": 17 / 255})
    (tmp_path / "7.png").unlink()
    code, _, error = cli(*command, "--coverage", 0.8)
    assert code == 2 and "pair 'a7' cannot be used: cannot read edited '7.png'" in error


def test_calibrate_then_audit_two_folders(folders, cli, audit, tmp_path):
    sources, edits = folders(9)
    out = tmp_path / "a.safetensors"
    assert cli("calibrate", "--coherent", sources, edits, "--out", out, "--coverage", 0.7, "--grid", 2)[0] == 0
    assert cw.Auditor.load(out).threshold == pytest.approx(0.2)
    assert audit(sources, edits, "--auditor", out).accepted.sum() >= 7


def test_csv_keeps_names_as_text(auditor, tmp_path):
    image, names = torch.rand(3, 8, 8), ["=1+1", "+1", "-1+1", "@x", "\t=1", "-1", "007", 'a,"b"\nç']
    score([{"source": image, "edited": image, "id": name, "unit": name} for name in names], auditor, tmp_path / "out")
    cw.scoring.export_csv(tmp_path / "out", tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [f"'{name}" for name in names[:5]] + names[5:]
    assert [row["id"] for row in rows] == [row["unit"] for row in rows] == expected
    assert {(row["accepted"], row["grade"], row["blocked"], row["error"]) for row in rows} == {
        ("True", "0.0", "[]", "")
    }
    assert read_results(tmp_path / "out").id.tolist() == names
