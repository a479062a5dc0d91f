import itertools
import json
import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest
from PIL import Image

import cwtorch as cw
from cwtorch.scoring import stream
from cwtorch.scoring.beginning import begin
from cwtorch.scoring.plan import Run
from cwtorch.scoring.results import Folder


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


@pytest.fixture
def stored(tmp_path, auditor):
    """Write a result folder from columns, of which `grade` is needed. `changes` alters rows, by their position."""
    numbers = itertools.count()

    def write(changes=None, auditor=auditor, **columns):
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        usual = {
            "valid": True,
            "patchwork": False,
            "audited": 1.0,
            "source_checksum": 0 if "id" not in columns else None,
        }
        for k, row in enumerate(rows):
            derived = {"id": str(k), "position": k, "accepted": row["grade"] <= auditor.threshold}
            rows[k] = usual | derived | {name: None if each != each else each for name, each in row.items()}
            rows[k] |= (changes or {}).get(k, {})
        about = dict.fromkeys(("role_names", "pairs", "probe")) | {"grid": [2, 2], "id": str(next(numbers))}
        about["metrics"] = [name for name in ("psnr", "mse") if name in columns]
        about["extra_columns"] = ["prompt"] if "prompt" in columns else []
        run = Run(len(rows), 16, auditor.fingerprint(), "", auditor.threshold, "", **about)
        begin(path := tmp_path / f"run-{run.id}", run, auditor, restart=False)
        for part in (folder := Folder(path)).parts:
            folder.write(part, rows[16 * part : 16 * part + 16])
        return path

    return write


FRAME = """<!doctype html><iframe src="PAGE" width="420" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  const box = query => page.querySelector(query).getBoundingClientRect();
  document.querySelector("pre").textContent = JSON.stringify(EXPRESSION);
};
</script>"""


@pytest.fixture
def look(tmp_path):
    """Open a page in Chromium, as narrow as a phone, and evaluate JavaScript that may use `page`, `all` and `box`."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs chromium on PATH")

    def evaluate(page, expression):
        (tmp_path / "look.html").write_text(FRAME.replace("PAGE", page.as_uri()).replace("EXPRESSION", expression))
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
        flags += " disable-sync allow-file-access-from-files dump-dom"
        flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
        dom = subprocess.run([*command, (tmp_path / "look.html").as_uri()], capture_output=True, text=True, timeout=300)
        return json.loads(unescape(re.search("<pre>(.*)</pre>", dom.stdout)[1]))

    return evaluate
