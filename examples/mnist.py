"""The whole way on MNIST: audit, relation, bounds and an estimate. Run `python -m examples.mnist` in a checkout.

The intervention turns a digit clockwise by 0 or 10 degrees, at random. The feature is its slant, in seven classes.
How often does the intervention raise a digit's slant? Two unpaired samples cannot say; a witness atlas narrows it,
and so does knowing what the turn leaves alone: which digit it is, and how thick and how stretched its strokes are.
"""

from functools import partial

import pandas as pd
import torch
from torchvision.transforms.v2.functional import gaussian_blur

import cwtorch as cw
from benchmarks import mnist
from benchmarks.peers import rotated
from benchmarks.problems import coherent
from experiments.panel import slant_class
from experiments.rotations import patchwork

STATES, TURNS = 7, [0, -10]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def intervene(digits: torch.Tensor) -> torch.Tensor:
    return coherent(rotated(digits, TURNS))


def unchanged(images: torch.Tensor, labels: torch.Tensor) -> pd.DataFrame:
    """Covariates that a turn leaves alone."""
    ink = images * (images > 0.1)  # without the background's noise
    mass = ink.flatten(1) / ink.sum((1, 2, 3))[:, None]
    thickness = (mass * gaussian_blur(ink, [9, 9], [2.0, 2.0]).flatten(1)).sum(1)  # the ink near a point of ink
    points = torch.cartesian_prod(torch.arange(28.0), torch.arange(28.0))
    offsets = points - (mass @ points)[:, None]
    narrow, long = torch.linalg.eigvalsh((offsets * mass[..., None]).mT @ offsets).T
    return pd.DataFrame({"digit": pd.Categorical(labels.numpy()), "thickness": thickness, "stretch": long / narrow})


def main() -> dict[str, tuple[float, float]]:
    torch.manual_seed(0)
    images, labels = (each[:10_000] for each in mnist.load("train"))
    calibration, panel, held_out, control, treated = (images / 255).chunk(5)

    # 1. Audit. Calibrate on pairs known to be coherent; edits that turn each region its own way are rejected.
    auditor = cw.Auditor(cw.atlas.rotations(TURNS, border="fill"), cw.grid(4, 4))
    auditor.calibrate(calibration.to(DEVICE), intervene(calibration).to(DEVICE))
    for name, edits in (
        ("coherent", intervene(held_out)),
        ("patchwork", patchwork(rotated(held_out, TURNS), auditor.roles)),
    ):
        verdict = auditor(held_out.to(DEVICE), edits.to(DEVICE))
        local, accepted = (verdict.local <= auditor.threshold).float().mean(), verdict.accepted.float().mean()
        print(f"{name} edits: {local:.1%} pass region by region, {accepted:.1%} as a whole")

    # 2. Relation. Which changes of slant does the audit accept? Held-out pairs bound the mass that the panel missed.
    edits = intervene(panel)
    classes = slant_class(panel), slant_class(edits)
    relation = cw.project(auditor, panel.to(DEVICE), edits.to(DEVICE), *classes, states=STATES)
    before, after = slant_class(held_out), slant_class(intervene(held_out))
    budget = cw.bounds.calibrate_budget(~relation.contains(before, after), beta=0.01)
    print(f"relation: {len(relation)} of {STATES**2} changes of slant, with a budget of {budget.mass:.4f}")

    # 3. Bounds, from two groups that share no digit.
    slants = [slant_class(group) for group in (control, intervene(treated))]
    counts = [each.bincount(minlength=STATES) for each in slants]
    laws, query = [each.double() / each.sum() for each in counts], cw.bounds.payoffs.improvement
    intervals = {
        "sharp, no restriction": cw.sharp_bounds(*laws, query),
        "sharp, under the relation": cw.sharp_bounds(*laws, query, relation, budget),
        "95% confidence, under the relation": cw.confidence_bounds(*counts, query, relation, budget, alpha=0.04),
    }
    results = {name: (float(found.lower), float(found.upper)) for name, found in intervals.items()}

    # 4. Estimates. A coupling is a further assumption, and picks one point of the unrestricted interval.
    for coupling in (cw.couplings.comonotone, cw.couplings.gumbel_max):
        results[f"{coupling.__name__} coupling"] = (float(coupling(*laws).triu(1).sum()),) * 2
    results["truth, from pairs"] = (float((after > before).double().mean()),) * 2

    # 5. Covariates. Only digits that agree in them may be coupled. They are read from the images before the turn,
    # whose resampling would thin the strokes a little.
    arm, table = torch.arange(2).repeat_interleave(len(control)), unchanged(images[6000:] / 255, labels[6000:])
    for columns in ([], ["digit", "thickness"], ["digit", "thickness", "stretch"]):
        study = partial(cw.covariate_bounds, arm, torch.cat(slants), table[columns], query, propensity=0.5)
        for name, found in (
            ("no restriction", study(states=STATES)),
            ("under the relation", study(relation, budget=budget, alpha=0.04)),
        ):
            known = ", ".join(columns) or "nothing"
            results[f"95% confidence, {name}, knowing {known}"] = float(found.lower), float(found.upper)

    for name, (low, high) in results.items():
        print(f"P(slant rises), {name}: " + (f"{low:.3f}" if low == high else f"[{low:.3f}, {high:.3f}]"))
    return results


if __name__ == "__main__":
    main()
