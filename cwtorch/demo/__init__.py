"""The demo: edits of photographs with no mask, some with a fault that whole-image scores miss."""

import csv
import io
import itertools
import os
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from cwtorch import scoring
from cwtorch.audit import Auditor
from cwtorch.demo.edits import FAULTS, PHOTOGRAPHS, pair
from cwtorch.errors import InputError
from cwtorch.io import outputs

__all__ = ["FAULTS", "PHOTOGRAPHS", "pair", "run"]
_MARKER, _GOOD = "CREDITS.md", "no fault"
_EXPLAINED = {"astronaut": "detail lost", "chelsea": "colour leak", "coffee": "part moved"}
_INTRODUCTION = """\
One area of each photograph was repainted, and the picture went through Stable Diffusion's autoencoder.
The demo adds a slight drift, and to most edits a small synthetic fault. The audit gets no mask.
Auditing with the preset "latent" (the first run also compiles the kernels) ...
"""


def _name(photograph: str, fault: str | None) -> str:
    return f"{photograph}-{(fault or _GOOD).replace(' ', '-')}"


def _pair_files() -> dict[str, bytes]:
    """Each photograph, its edits with and without each fault, and their manifest."""
    files = resources.files(__name__)
    rows, contents = [], {f"images/{each}.jpg": (files / f"{each}.jpg").read_bytes() for each in PHOTOGRAPHS}
    for photograph, fault in itertools.product(PHOTOGRAPHS, (None, *FAULTS)):
        name = _name(photograph, fault)
        pair(photograph, fault)[1].save(jpeg := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        contents[f"images/{name}.jpg"] = jpeg.getvalue()
        rows.append([name, f"images/{photograph}.jpg", f"images/{name}.jpg", fault or _GOOD, photograph])
    csv.writer(manifest := io.StringIO()).writerows([["id", "source", "edited", "group", "unit"], *rows])
    return {**contents, "pairs.csv": manifest.getvalue().encode()}


def _write_inputs(out: Path) -> None:
    """They are the same in every demo, so a file of their name that differs is the user's, and ends the demo."""
    credits = (resources.files(__name__) / _MARKER).read_bytes()
    is_demo = (out / _MARKER).is_file() and outputs.starts_with(credits.splitlines()[0])(out / _MARKER)
    if not is_demo and out.exists() and any(out.iterdir()):
        raise InputError(f"{out} holds files that are not the demo's. Pass a new or empty folder.")
    contents = {_MARKER: credits, **_pair_files()}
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
    """Write the pairs, their results, one explanation's picture and the report into `out`."""
    _write_inputs(out)
    picture = outputs.check_output(out / "explanation.png", outputs.is_figure)
    auditor, pairs, results = Auditor.preset("latent"), scoring.Pairs(out / "pairs.csv"), out / "results"

    say(_INTRODUCTION)
    scoring.score(pairs, auditor, results, free="find", metrics="psnr", workers=0, restart=True, shard=False)
    rows = scoring.read_results(results)
    say(f"{'':12} {'mean PSNR':>10} {'accepted':>10}")
    for group, own in rows.groupby("group", sort=False):
        say(f"{group:12} {own.psnr.mean():7.1f} dB {f'{own.accepted.sum()} of {len(own)}':>10}")

    for photograph, fault in _EXPLAINED.items():
        name = _name(photograph, fault)
        shown = pairs[rows.id.tolist().index(name)]
        why = auditor.explain(shown["source"], shown["edited"], free="find")
        say(f"\n{name}\n{why.text}")
    outputs.save_figure(why.figure(), picture)
    say(f"\nPicture: {picture}")
    say(f"Report:  {scoring.write_report(results, pairs, auditor, worst=4)}")
