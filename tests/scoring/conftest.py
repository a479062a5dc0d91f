import numpy as np
import pytest
from PIL import Image

import cwtorch as cw
from cwtorch.scoring import stream


@pytest.fixture
def auditor():
    return cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.02)


@pytest.fixture
def save(tmp_path):
    """Write (H,W) or (H,W,C) pixels, or a PIL image, under the test's folder."""

    def write(name, pixels, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
        return path

    return write


@pytest.fixture
def snapshot():
    """The contents and times of the files under a folder."""

    def take(folder):
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}

    return take


@pytest.fixture
def noise():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.integers(0, 200, shape or (12, 16, 3), dtype=np.uint8)


@pytest.fixture
def folders(tmp_path, save, noise):
    """Make `count` pairs of three sizes. In every third, from the first, the top left role is 51 levels brighter."""

    def make(count=6):
        for index in range(count):
            source = noise(*[(12, 16), (9, 7), (12, 16), (20, 20)][index % 4], 3)
            edited = source.copy()
            edited[: len(source) // 2, : source.shape[1] // 2] += 51 * (index % 3 == 0)
            save(f"sources/{index:04d}.png", source)
            save(f"edits/{index:04d}.png", edited)
        return tmp_path / "sources", tmp_path / "edits"

    return make


@pytest.fixture
def both(tmp_path, monkeypatch, device):
    """The rows of the CPU's route, and those of the GPU's."""

    def run(pairs, auditor, metrics=None, **options):
        cw.scoring.score(pairs, auditor, tmp_path / "host", metrics=metrics, device="cpu", workers=0)
        with monkeypatch.context() as patch:
            patch.setattr(stream, "is_pipelined", lambda device: True)
            cw.scoring.score(pairs, auditor, tmp_path / "device", metrics=metrics, device=device, **options)
        return cw.scoring.read_results(tmp_path / "host"), cw.scoring.read_results(tmp_path / "device")

    return run


@pytest.fixture
def audit(cli, tmp_path):
    """Run `cwtorch audit` afresh, and give its rows by id."""

    def run(*arguments):
        out = tmp_path / "out"
        defaults = ["--threshold", 0.02, "--grid", "2x2"] * ("--auditor" not in arguments)
        code, _, error = cli("audit", *arguments, "--out", out, "--restart", "--no-report", *defaults)
        assert code == 0, error
        return cw.scoring.read_results(out).set_index("id")

    return run
