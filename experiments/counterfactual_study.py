"""How well GP causal models recover known counterfactuals, under right and wrong couplings.

python -m experiments.counterfactual_study [--seeds 10]
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from cwtorch import couplings, scm
from cwtorch.scm import draws as sampling
from experiments.counterfactual_worlds import WORLDS, Equation, World

SIZES = (100, 250, 500, 1000)
MAIN_SIZE = 500
DRAWS = 4096
DRAW_COUNTS = (16, 64, 256, 1024, 4096, 16384)

# For each world, the fits of its first outcome. The first two are run at every size. The chain's second
# outcome is always declared nominal, as it is.
FITS = {
    "binary": ["logistic", "probit"],
    "single-parent": ["nominal", "ordinal", "softmax"],
    "interaction": ["ordinal", "nominal", "given cutpoints"],
    "chain": ["ordinal", "nominal", "given cutpoints"],
}


def declare(fit: str, equation: Equation):
    known = list(equation.parents), equation.levels
    if fit in ("logistic", "probit"):
        return scm.Binary(*known, link=fit)
    if fit in ("nominal", "softmax"):
        return scm.Nominal(*known, method="softmax" if fit == "softmax" else "one-vs-rest")
    return scm.Ordinal(*known, cutpoints=equation.cutpoints if fit == "given cutpoints" else None)


def fitted(world: World, fit: str, n: int, seed: int) -> scm.CausalModel:
    nodes = {name: scm.Root() for name in world.roots}
    for k, (name, equation) in enumerate(world.equations.items()):
        nodes[name] = declare("nominal" if k else fit, equation)
    return scm.CausalModel(nodes).fit(world.sample(n, seed))


def distance(found, truth) -> float:
    """Total variation, averaged over the scenarios."""
    return float(np.abs(np.asarray(found) - truth).sum(-1).mean() / 2)


def holds(intervals: torch.Tensor, truth: np.ndarray) -> np.ndarray:
    lower, upper = np.moveaxis(intervals.numpy(), -1, 0)
    return (lower - 1e-9 <= truth) & (truth <= upper + 1e-9)


def accuracy(world: World, model: scm.CausalModel, seed: int) -> Iterator[dict]:
    counterfactual = model.counterfactual(world.rows, world.do, draws=DRAWS, seed=seed)
    interventional = model.interventional(world.rows, world.do, draws=DRAWS, seed=seed)
    for name, truth in world.truth(counterfactual=True).items():
        node = counterfactual[name]
        lower, upper = np.moveaxis(node.bounds.numpy(), -1, 0)
        open_ = (truth > 1e-9) & (truth < 1 - 1e-9)  # an interval that reaches 0 holds a true 0 for free
        yield {
            "node": name,
            "TVint": distance(interventional[name].probs, world.truth(counterfactual=False)[name]),
            "TVcf": distance(node.probs, truth),
            "bounds hold": holds(node.bounds, truth)[open_].mean(),
            "bounds width": (upper - lower).mean(),
            "outer holds": holds(node.outer, truth)[open_].mean(),
            "outer width": node.outer.diff(dim=-1).mean().item(),
            "credible holds": holds(node.credible, truth)[open_].mean(),
            "credible width": node.credible.diff(dim=-1).mean().item(),
        }


def ablations(world: World, model: scm.CausalModel, seed: int) -> dict[str, float]:
    """Counterfactual total variation of estimators that each lack one part, for a nominal fit of `y`."""
    mechanism, columns = model.mechanisms["y"], model.fitted.columns
    both = torch.tensor(np.stack([world.rows[list(world.roots)], world.rows.assign(**world.do)[list(world.roots)]], 1))
    x = torch.cat([columns[name].features(both[..., k]) for k, name in enumerate(world.roots)], -1)[:, None]
    normals = sampling.normals(sum(mechanism.normals(2)), DRAWS, sampling.stream(seed, 0))
    observed = torch.tensor(world.rows["y"].to_numpy())
    scores = mechanism.scores(x, normals)
    logs, conditionals = mechanism.transition(scores, observed)
    at_mean = mechanism.transition(mechanism.scores(x, 0 * normals[:, :1]), observed)[1]
    estimates = {
        "full estimator": model.counterfactual(world.rows, world.do, draws=DRAWS, seed=seed)["y"].probs,
        "plain average of conditionals": conditionals[:, 0].mean(-1).T,
        "posterior-mean latent": at_mean[:, 0, :, 0].T,
        "latent conditioned, noise not abducted": (scores[:, 1] * logs.softmax(-1)).sum(-1).T,
        "independent resampling": scores[:, 1].mean(-1).T,
        "oracle probabilities": world.truth(True, couplings.gumbel_max)["y"],
    }
    return {name: distance(found, world.truth(True)["y"]) for name, found in estimates.items()}


def convergence(world: World, model: scm.CausalModel, seed: int) -> Iterator[dict]:
    limit = model.counterfactual(world.rows, world.do, draws=65_536, seed=1000 + seed)["y"].probs
    for draws in DRAW_COUNTS:
        node = model.counterfactual(world.rows, world.do, draws=draws, seed=seed)["y"]
        errors = {"actual error": node.probs - limit, "reported error": node.error}
        squares = {name: error.square().mean().item() for name, error in errors.items()}
        yield {"draws": draws, "TVcf": distance(node.probs, world.truth(True)["y"]), **squares}


def show(title: str, table: pd.DataFrame, digits: int = 3) -> None:
    print(f"\n## {title}\n\n{table.to_string(float_format=f'{{:.{digits}f}}'.format)}")


def main(seeds: int) -> None:
    results, ablated, converging = [], [], []
    for name, world in WORLDS.items():
        for k, fit in enumerate(FITS[name]):
            for n, seed in ((n, seed) for n in (SIZES if k < 2 else [MAIN_SIZE]) for seed in range(seeds)):
                model, case = fitted(world, fit, n, seed), {"world": name, "fit": fit, "n": n}
                results += [case | line for line in accuracy(world, model, seed)]
                if n == MAIN_SIZE and fit == "nominal" and name != "chain":
                    ablated.append({"world": name} | ablations(world, model, seed))
                    if name == "interaction":
                        converging += convergence(world, model, seed)

    table, keys = pd.DataFrame(results), ["world", "fit", "node"]
    at_main = table[table["n"] == MAIN_SIZE].drop(columns="n").groupby(keys, sort=False)
    show(f"Total variation at n = {MAIN_SIZE}", at_main[["TVint", "TVcf"]].agg(["mean", "std"]))
    show("By sample size", table.pivot_table(["TVint", "TVcf"], keys, "n", sort=False))
    show("How often intervals hold the truth", at_main.mean().drop(columns=["TVint", "TVcf"]))
    show("Ablations", pd.DataFrame(ablated).groupby("world", sort=False).agg(["mean", "std"]).T.unstack(sort=False))
    by_draws = pd.DataFrame(converging).groupby("draws").mean()
    by_draws[["actual error", "reported error"]] **= 0.5
    show("Draws, for the nominal fit of the interaction", by_draws, digits=5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    main(parser.parse_args().seeds)
