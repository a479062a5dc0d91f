"""The demo: edits that move a photograph as a whole, and patchworks that move its halves apart."""

import csv
import io
import os
import random
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from PIL import Image

from cwtorch import atlas, scoring
from cwtorch.audit import Auditor, grid
from cwtorch.errors import InputError
from cwtorch.io import outputs
from cwtorch.scoring.intervals import percent

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
SIDE, STEP = 224, 4
MOVES = [(down, right) for down in (0, -STEP, STEP) for right in (0, -STEP, STEP)]
CALIBRATION, AUDITED = 120, 60
_MARKER = "CREDITS.md"


def _pair_files(name: str, kinds: list[str], chance: random.Random) -> dict[str, bytes]:
    """One random crop and its edit, saved as a JPEG, for each of `kinds`, and their manifest."""
    files = resources.files(__name__)
    photographs = [Image.open(io.BytesIO((files / f"{each}.jpg").read_bytes())) for each in PHOTOGRAPHS]
    rows, contents = [], {}
    for number, kind in enumerate(kinds):
        which = chance.randrange(len(photographs))
        photograph, stem = photographs[which], f"{kind}-{number:03d}-{PHOTOGRAPHS[which]}"
        left, top = (chance.randrange(STEP, size - SIDE - STEP) for size in photograph.size)
        source, edited, other = (
            photograph.crop((left - right, top - down, left - right + SIDE, top - down + SIDE))
            for down, right in [(0, 0), *chance.sample(MOVES[1:], 2)]
        )
        if kind == "patchwork":
            edited.paste(other.crop((0, 0, SIDE // 2, SIDE)))
        paths = [f"images/{stem}-{part}.jpg" for part in ("source", "edited")]
        for image, path in zip((source, edited), paths, strict=True):
            image.save(jpeg := io.BytesIO(), "JPEG", quality=95)
            contents[path] = jpeg.getvalue()
        rows.append([stem, *paths, kind])
    csv.writer(manifest := io.StringIO()).writerows([["id", "source", "edited", "group"], *rows])
    return {**contents, f"{name}.csv": manifest.getvalue().encode()}


def _write_inputs(out: Path) -> None:
    """They are the same in every demo, so a file of their name that differs is the user's, and ends the demo."""
    chance, credits = random.Random(0), (resources.files(__name__) / _MARKER).read_bytes()
    is_demo = (out / _MARKER).is_file() and outputs.starts_with(credits.splitlines()[0])(out / _MARKER)
    if not is_demo and out.exists() and any(out.iterdir()):
        raise InputError(f"{out} holds files that are not the demo's. Pass a new or empty folder.")
    contents = {
        _MARKER: credits,
        **_pair_files("calibration", ["reference"] * CALIBRATION, chance),
        **_pair_files("pairs", ["coherent", "patchwork"] * AUDITED, chance),
    }
    missing = {}
    for name, content in contents.items():
        if not os.path.lexists(out / name):
            missing[out / name] = content
        elif not (out / name).is_file() or (out / name).read_bytes() != content:
            raise InputError(f"{out / name} is not as this demo writes it. Move it, or pass a new or empty folder.")
    for path, content in missing.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with outputs.atomic(path) as draft:
            draft.write_bytes(content)


def run(out: Path, say: Callable[[str], object]) -> None:
    """Write the pairs, the auditor, a certificate and the report into `out`."""
    _write_inputs(out)
    outputs.check_output(out / "certificate.png", outputs.is_figure)
    auditor_file = outputs.check_output(out / "auditor.safetensors", outputs.saved("auditor"))
    known, pairs = out / "calibration.csv", scoring.Pairs(out / "pairs.csv")

    say(f"An edit may move a photograph by {STEP} pixels. A patchwork moves its two halves in different ways.")
    say(f"Calibrating on {CALIBRATION} coherent edits (the first run also compiles the kernels) ...")
    auditor = scoring.calibrate(known, Auditor(atlas.shifts(MOVES), grid(4, 4)), workers=0)
    auditor.save(auditor_file)
    say(f"Threshold: {auditor.threshold:.4f}\n")

    summary = scoring.score(pairs, auditor, out / "results", workers=0, restart=True, shard=False)
    say(f"{'':10} {'pairs':>6} {'pass region by region':>23} {'pass with one witness':>23}")
    for kind, tally in summary.by["group"].items():
        local, common = percent(tally.local_acceptance.rate), percent(tally.acceptance.rate)
        say(f"{kind:10} {tally.count:6} {local:>23} {common:>23}")

    worst = pairs[summary.worst[0]["position"]]
    why = auditor.explain(worst["source"], worst["edited"])
    outputs.save_figure(why.figure(), out / "certificate.png")
    say(f"\n{worst['id']}\n{why.text}\n")
    say(f"Certificate: {out / 'certificate.png'}")
    say(f"Report:      {scoring.write_report(out / 'results', pairs, auditor, worst=4)}")
