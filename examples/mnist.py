"""The whole way on MNIST: audit, relation, bounds and an estimate. Run `python -m examples.mnist` in a checkout.

The intervention turns a digit clockwise by 0 or 10 degrees, at random. The feature is its slant, in seven classes.
How often does the intervention raise a digit's slant? Two unpaired samples cannot say; a witness atlas narrows it.
"""

import torch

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


def main() -> dict[str, tuple[float, float]]:
    torch.manual_seed(0)
    calibration, panel, held_out, control, treated = (mnist.load("train")[0][:10_000] / 255).chunk(5)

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
    counts = [slant_class(group).bincount(minlength=STATES) for group in (control, intervene(treated))]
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
    for name, (low, high) in results.items():
        print(f"P(slant rises), {name}: " + (f"{low:.3f}" if low == high else f"[{low:.3f}, {high:.3f}]"))
    return results


if __name__ == "__main__":
    main()
