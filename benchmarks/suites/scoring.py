"""Two folders of images to a result folder, against decoding alone and against a DataLoader with an eager audit.

The cases named "GPU-sized" set a GPU against the same host's CPUs, and need neither torchcodec nor a solver package.

`python -m benchmarks.suites.scoring memory` measures the command's peak memory instead, on 10,000 and 100,000 pairs.
`python -m benchmarks.suites.scoring host` times the Python of the GPU's route, with no GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import resources
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanSquaredError
from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure

import cwtorch as cw
from benchmarks.harness import Contest
from benchmarks.peers import select
from cwtorch.demo import PHOTOGRAPHS
from cwtorch.io import images, jpeg
from cwtorch.scoring import stream

SIDE, THRESHOLD, DISTINCT = 4, 0.03, 32


def write_pairs(root, count, sizes, mode, suffix, masks=False):
    """Photographs with grain, whose edits move them a pixel. Every fourth is a patchwork. Files repeat as links."""
    random = np.random.default_rng(0)
    photographs = [Image.open(resources.files("cwtorch.demo") / f"{name}.jpg") for name in PHOTOGRAPHS]
    folders = [root / name for name in ("sources", "edits", "masks")[: 2 + masks]]
    for folder in folders:
        folder.mkdir(parents=True)
    names = [f"{{:06d}}.{each}" for each in (suffix, suffix, "png")]
    for index in range(count):
        paths = [folder / name.format(index) for folder, name in zip(folders, names, strict=False)]
        if index >= DISTINCT:
            for path, name in zip(paths, names, strict=False):
                os.link(path.with_name(name.format(index % DISTINCT)), path)
            continue
        width, height = sizes[index % len(sizes)]
        source = np.asarray(photographs[index % 4].resize((width, height)).convert("L" if mode == "L" else "RGB"))
        source = (source + random.normal(0, 2, source.shape)).clip(0, 255).astype(np.uint8)
        edited, mask = np.zeros_like(source), np.zeros((height, width), np.uint8)
        edited[1:] = source[:-1]
        if index % 4 == 3:
            edited[:, : width // 2] = source[:, : width // 2]
        mask[height // 3 : height // 2, width // 5 : width // 2] = 255
        pictures = Image.fromarray(source).convert(mode), Image.fromarray(edited).convert(mode), Image.fromarray(mask)
        for image, path in zip(pictures, paths, strict=False):
            image.save(path, quality=92, compress_level=3)
    return folders


class Files(Dataset):
    def __init__(self, folders, mode):
        try:
            from torchcodec.decoders import decode_image
        except ImportError:
            from torchvision.io import decode_image
        self.decode = decode_image
        self.paths = list(zip(*(sorted(folder.iterdir()) for folder in folders), strict=True))
        self.modes = ["GRAY" if mode == "L" else "RGB"] * 2 + ["GRAY"]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return [self.decode(path, mode=mode) for path, mode in zip(self.paths[index], self.modes, strict=False)]


class Discarded(Files):
    def __getitem__(self, index):
        return len(super().__getitem__(index))


def bands(size, device):
    edges, pixels = torch.arange(SIDE + 1, device=device)[:, None] * size // SIDE, torch.arange(size, device=device)
    inside = ((pixels >= edges[:-1]) & (pixels < edges[1:])).float()
    return inside / inside.sum(1, keepdim=True)


def eager_audit(source, edited, mask=None):
    """One shift at a time, which is faster than stacking all nine."""
    height, width = edited.shape[2:]
    padded, edited = functional.pad(source, [1] * 4).float(), edited.float()
    rows, columns = bands(height, edited.device), bands(width, edited.device).T
    keep = None if mask is None else (mask[:, 0] == 0).float()
    cells = []
    for y, x in np.ndindex(3, 3):
        errors = (padded[:, :, y : y + height, x : x + width] - edited).square_().sum(1)
        cells.append(rows @ (errors if keep is None else errors.mul_(keep)) @ columns)
    support = 1 if keep is None else (rows @ keep @ columns).clamp(min=0.25)[:, None]
    return select((torch.stack(cells, 1) / (edited.shape[1] * support)).flatten(2).sqrt() / 255, THRESHOLD, 0)


def contest(count, sizes, mode, suffix, device, masks=False, calibrate=False):
    scratch = tempfile.TemporaryDirectory()
    root = Path(scratch.name)
    folders = write_pairs(root, count, sizes, mode, suffix, masks)
    auditor = cw.Auditor(cw.atlas.shifts(1, border="fill"), cw.grid(SIDE), threshold=THRESHOLD)
    options = {"masks": folders[2], "mask_marks": "white"} if masks else {}
    workers, batch = torch.get_num_threads(), min(max((1 << 19) // int(np.prod(sizes[0])), 1), 256)

    def product(scratch=scratch):  # holds the files for as long as the contest lives
        pairs = cw.scoring.Pairs(*folders[:2], **options)
        cw.scoring.score(pairs, auditor, root / "ours", device=device, restart=True, progress=False)
        return root / "ours" / "parts"

    def eager_verdicts():
        loader = DataLoader(Files(folders, mode), batch if len(sizes) == 1 else 1, num_workers=workers)
        verdicts = [eager_audit(*(tensor.to(device) for tensor in tensors)) for tensors in loader]
        return [torch.cat(each).cpu() for each in zip(*verdicts, strict=True)]

    def loader_and_eager():
        grade, witness, accepted, _, local, repair = eager_verdicts()
        columns = {"grade": grade, "witness": witness, "accepted": accepted, "local": local, "repair": repair}
        pd.DataFrame(columns).to_parquet(root / "theirs.parquet")
        return root / "theirs.parquet"

    def decoding():
        return list(DataLoader(Discarded(folders, mode), -(-count // (4 * workers)), num_workers=workers))

    def check(ours, theirs):
        ours, theirs = (pd.read_parquet(path)[["grade", "local"]] for path in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)

    def our_threshold(scratch=scratch):
        pairs = cw.scoring.Pairs(*folders[:2], **options)
        return cw.scoring.calibrate(pairs, auditor, device=device, progress=False).threshold

    def their_threshold():
        return float(eager_verdicts()[0].kthvalue(-(-(count + 1) * 39 // 40)).values)

    peer, floors = "DataLoader, eager audit", {"decoding alone": decoding}
    if calibrate:
        return Contest(our_threshold, {peer: their_threshold}, partial(np.testing.assert_allclose, rtol=1e-3), floors)
    return Contest(product, {peer: loader_and_eager}, check, floors)


def gpu_contest(atlas, device):
    """12,000 JPEG pairs of 512². Without a GPU, a fortieth of them take the GPU's route on the CPU."""
    scratch = tempfile.TemporaryDirectory()
    root, count = Path(scratch.name), 300 if device.type == "cpu" else 12_000
    folders = write_pairs(root, count, [(512, 512)], "RGB", "jpg")
    auditor, decoder = cw.Auditor(atlas(), cw.grid(SIDE), threshold=THRESHOLD), jpeg.decoder_for(device)

    def scored(name, device, pipelined, scratch=scratch):
        with mock.patch.object(stream, "is_pipelined", lambda _: pipelined):
            cw.scoring.score(
                cw.scoring.Pairs(*folders), auditor, root / name, device=device, restart=True, progress=False
            )
        return root / name / "parts"

    def check(ours, theirs):
        """The decoders' pixels may differ by 2 levels on average."""
        ours, theirs = (pd.read_parquet(path) for path in (ours, theirs))
        assert ours.valid.all() and ours.id.equals(theirs.id)
        np.testing.assert_allclose(ours.grade, theirs.grade, atol=2 / 255)

    files = [images.read_file(path) for folder in folders for path in sorted(folder.iterdir())[:128]]
    files = [torch.frombuffer(data, dtype=torch.uint8) for data in files]

    def decoding():
        for start in range(0, 2 * count, len(files)):
            decoder(files[: 2 * count - start], (3, 512, 512))

    # Without torchcodec the CPU's run decodes with Pillow, and so is slower than users would find it.
    peer = "the host's CPUs" if images.get_image_metadata else "the host's CPUs, decoding with Pillow"
    floors = {} if decoder is None else {"decoding alone, from memory, one thread": decoding}
    return Contest(partial(scored, "ours", device, True), {peer: partial(scored, "cpu", "cpu", False)}, check, floors)


def write_pie_bench(root, count):
    """JPEG sources of 512², strips of four panels, and a mapping file whose masks are discs. Every tenth frees all."""
    sources, edits = write_pairs(root, count, [(512, 512)], "RGB", "jpg")
    sources = sources.rename(root / "annotation_images")
    for path in sorted(edits.iterdir())[:DISTINCT]:  # the links to a file change with it
        row = [np.asarray(Image.open(sources / path.name))] * 3 + [np.asarray(Image.open(path))]
        Image.fromarray(np.hstack(row)).save(path)
    mapping = {}
    for index in range(count):
        radius = 60 + index % 150
        halves = {256 + y: int((radius**2 - y**2) ** 0.5) for y in range(1 - radius, radius)}
        runs = [number for y, half in halves.items() for number in (512 * y + 256 - half, 2 * half)]
        mask = [0, 512**2] if index % 10 == 9 else runs
        mapping[f"{index:06d}"] = {"image_path": f"{index:06d}.jpg", "mask": mask, "editing_type_id": str(index % 10)}
    (root / "mapping_file.json").write_text(json.dumps(mapping))
    return root / "mapping_file.json", edits


def pair_by_pair(mapping, edits, count, device, channels_last=False):
    """PSNR, MSE and SSIM in the way of PIE-Bench's script, but with each mask and image converted only once."""
    metrics = PeakSignalNoiseRatio(data_range=1.0), MeanSquaredError(), StructuralSimilarityIndexMeasure(data_range=1.0)
    psnr, mse, ssim = (metric.to(device) for metric in metrics)
    rows = []
    for entry in list(json.loads(mapping.read_text()).values())[:count]:
        keep = np.pad(np.ones((510, 510, 1), np.float32), [(1, 1), (1, 1), (0, 0)])
        for start, length in zip(entry["mask"][::2], entry["mask"][1::2], strict=True):
            keep.reshape(-1)[start : start + length] = 0
        if not keep.any():
            rows.append([np.nan] * 3)
            continue
        files = (Image.open(folder / entry["image_path"]) for folder in (mapping.parent / "annotation_images", edits))
        arrays = (np.asarray(file, np.uint8)[:, -512:].astype(np.float32) / 255 * keep for file in files)
        pair = [torch.from_numpy(array).permute(2, 0, 1)[None].to(device) for array in arrays]
        pair = [each.clone(memory_format=torch.channels_last) for each in pair] if channels_last else pair
        rows.append([float(psnr(*pair)), float(mse(*(each.contiguous() for each in pair))), float(ssim(*pair))])
    return np.array(rows)


def pie_contest(count, device):
    scratch = tempfile.TemporaryDirectory()
    root, names = Path(scratch.name), ["pie_psnr", "pie_mse", "pie_ssim"]
    mapping, edits = write_pie_bench(root, count)
    auditor = cw.Auditor(cw.atlas.shifts(1), cw.grid(SIDE), threshold=THRESHOLD)
    workers = torch.get_num_threads()

    def product(scratch=scratch):
        pairs = cw.scoring.Pairs(mapping, edits)
        cw.scoring.score(pairs, auditor, root / "ours", metrics=names, device=device, restart=True, progress=False)
        return pd.read_parquet(root / "ours" / "parts")[names].to_numpy()

    def decoding():
        files = Discarded([root / "annotation_images", edits], "RGB")
        return list(DataLoader(files, -(-count // (4 * workers)), num_workers=workers))

    def check(ours, theirs):
        """A GPU may convolve in less precision."""
        np.testing.assert_allclose(ours[: len(theirs)], theirs, rtol=1e-4 if device.type == "cpu" else 0.1)

    script = partial(pair_by_pair, mapping, edits, count // 10, device)  # all of them would take minutes
    peers = {
        "torchmetrics pair by pair, on a tenth of the pairs": script,
        "the same with channels last, on a tenth": partial(script, channels_last=True),
    }
    return Contest(product, peers, check, {"decoding alone": decoding})


MIXED = [(300 + 7 * k, 420 - 5 * k) for k in range(DISTINCT)]
CASES = {
    "folders: 8,000 grey PNG 28²": partial(contest, 8000, [(28, 28)], "L", "png"),
    "folders: 2,000 JPEG 256²": partial(contest, 2000, [(256, 256)], "RGB", "jpg"),
    "folders: 20,000 JPEG 256²": partial(contest, 20_000, [(256, 256)], "RGB", "jpg"),
    "folders: 600 RGBA PNG 333×251": partial(contest, 600, [(333, 251)], "RGBA", "png"),
    "folders: 300 PNG of 32 sizes, masks": partial(contest, 300, MIXED, "RGB", "png", masks=True),
    "folders: 240 PNG 512²": partial(contest, 240, [(512, 512)], "RGB", "png"),
    "folders: 48 JPEG 1920×1080": partial(contest, 48, [(1920, 1080)], "RGB", "jpg"),
    "calibrate: 500 JPEG 401×299": partial(contest, 500, [(401, 299)], "RGB", "jpg", calibrate=True),
    "PIE-Bench: 700 strips of four panels, three metrics": partial(pie_contest, 700),
    "GPU-sized: JPEG 512², 25 shifts": partial(gpu_contest, partial(cw.atlas.shifts, 2)),
    "GPU-sized: JPEG 512², gain and bias": partial(gpu_contest, cw.atlas.gain_bias),
}


def peak_memory(count):
    """Peak resident bytes of the largest process of `cwtorch audit`, report included."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_pairs(Path(scratch), count, [(32, 32)], "RGB", "png")
        options = ["--atlas", "shifts", "--threshold", str(THRESHOLD), "--out", Path(scratch) / "out"]
        process = subprocess.Popen(
            [sys.executable, "-m", "cwtorch", "audit", *folders, *options], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), (options[-1] / "report.html").stat().st_size


def host_time(count=12_000):
    """CPU seconds a pair in the main process, and in the workers, of a whole run on the GPU's route.

    The files are 512² JPEGs, but the decoder is replaced by one that gives 8² images, so the kernels do almost nothing.
    """
    tiny = list(torch.randint(0, 256, (512, 3, 8, 8), dtype=torch.uint8))

    def decoder(files, shape):
        return torch.stack(tiny[: len(files)])

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(stream, "is_pipelined", lambda _: True),
        mock.patch.object(jpeg, "decoder_for", lambda _: decoder),
    ):
        folders = write_pairs(Path(scratch), count, [(512, 512)], "RGB", "jpg")
        auditor = cw.Auditor(cw.atlas.shifts(2), cw.grid(SIDE), threshold=THRESHOLD)
        torch.set_num_threads(1)  # or threads that spin would be counted
        for _ in range(2):  # the first run compiles
            own, before = time.process_time(), os.times()
            pairs = cw.scoring.Pairs(*folders)
            summary = cw.scoring.score(pairs, auditor, Path(scratch) / "out", device="cpu", workers=2, restart=True)
            own, after = time.process_time() - own, os.times()
        assert not summary.errors
    return own / count, (sum(after[2:4]) - sum(before[2:4])) / count


if __name__ == "__main__":
    if sys.argv[1:] == ["host"]:
        main, workers = host_time()
        print(f"µs a pair: {1e6 * main:.0f} in the main process, {1e6 * workers:.0f} in the workers")
    elif sys.argv[1:] == ["memory"]:
        peak_memory(DISTINCT)  # compiles the kernels
        for pairs in (10_000, 100_000):
            peak, report = peak_memory(pairs)
            print(f"{pairs:,} pairs: peak {peak / 2**20:.0f} MiB, report {report / 2**10:.0f} KiB")
    else:
        sys.exit("Pass memory or host.")
