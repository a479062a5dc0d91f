"""The demo: edits that move a photograph as a whole, and patchworks that move its halves apart."""

import csv
import io
import random
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from PIL import Image

from cwtorch import atlas, scoring
from cwtorch.audit import Auditor, grid
from cwtorch.errors import InputError
from cwtorch.scoring.summary import percent

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
SIDE, STEP = 224, 4
MOVES = [(down, right) for down in (0, -STEP, STEP) for right in (0, -STEP, STEP)]
CALIBRATION, AUDITED = 120, 60
_MARKER = "CREDITS.md"


def _write_pairs(folder: Path, name: str, kinds: list[str], chance: random.Random) -> Path:
    """One random crop and its edit, saved as a JPEG, for each of `kinds`. Returns their manifest."""
    files = resources.files(__name__)
    photographs = [Image.open(io.BytesIO((files / f"{each}.jpg").read_bytes())) for each in PHOTOGRAPHS]
    rows = []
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
            image.save(folder / path, quality=95)
        rows.append([stem, *paths, kind])
    manifest = folder / f"{name}.csv"
    with manifest.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "source", "edited", "group"], *rows])
    return manifest


def _claim(out: Path) -> None:
    """The demo replaces its files, so it writes only into a folder that is empty or its own."""
    credits = (resources.files(__name__) / _MARKER).read_bytes()
    ours = (out / _MARKER).is_file() and (out / _MARKER).read_bytes().splitlines()[:1] == credits.splitlines()[:1]
    if not ours and out.exists() and any(out.iterdir()):
        raise InputError(f"{out} holds files that are not the demo's. Pass a new or empty folder with --out.")
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_bytes(credits)
    (out / "images").mkdir(exist_ok=True)


def run(out: Path, say: Callable[[str], object]) -> None:
    """Write the pairs, the auditor, a certificate and the report into `out`."""
    _claim(out)
    chance = random.Random(0)
    known = _write_pairs(out, "calibration", ["reference"] * CALIBRATION, chance)
    pairs = scoring.Pairs(_write_pairs(out, "pairs", ["coherent", "patchwork"] * AUDITED, chance))

    say(f"An edit may move a photograph by {STEP} pixels. A patchwork moves its two halves in different ways.")
    say(f"Calibrating on {CALIBRATION} coherent edits (the first run also compiles the kernels) ...")
    auditor = scoring.calibrate(known, Auditor(atlas.shifts(MOVES), grid(4, 4)), workers=0)
    auditor.save(out / "auditor.safetensors")
    say(f"Threshold: {auditor.threshold:.4f}\n")

    summary = scoring.score(pairs, auditor, out / "results", workers=0, restart=True, shard=False)
    say(f"{'':10} {'pairs':>6} {'pass region by region':>23} {'pass with one witness':>23}")
    for kind, tally in summary.by["group"].items():
        local, common = percent(tally.local_acceptance.rate), percent(tally.acceptance.rate)
        say(f"{kind:10} {tally.count:6} {local:>23} {common:>23}")

    worst = pairs[summary.worst[0]["position"]]
    why = auditor.explain(worst["source"], worst["edited"])
    why.figure().savefig(out / "certificate.png")
    say(f"\n{worst['id']}\n{why.text}\n")
    say(f"Certificate: {out / 'certificate.png'}")
    say(f"Report:      {scoring.write_report(out / 'results', pairs, auditor, worst=4)}")
