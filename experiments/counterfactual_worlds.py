"""The four structural causal models of the counterfactual study, their scenarios, and their exact answers.

The kinds of model follow Sinnott, Karimi and Kohandel (arXiv:2610.08689). The equations are this project's
own, and were fixed before any estimate was looked at: do not tune them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from numpy import cos, sin
from scipy.special import ndtr, softmax

from cwtorch.scm import couplings

Values = Mapping[str, np.ndarray | float]


@dataclass(frozen=True)
class Equation:
    """With `cutpoints`, the number of them below score + N(0, 1). Without, the argmax of scores + Gumbel."""

    parents: tuple[str, ...]
    score: Callable[..., np.ndarray | list[np.ndarray]]
    cutpoints: tuple[float, ...] | None = None

    @property
    def levels(self) -> list[int]:
        return list(range(len(self.cutpoints) + 1 if self.cutpoints else 3))

    def scores(self, values: Values) -> np.ndarray:
        score = self.score(*(np.asarray(values[name]) for name in self.parents))
        return np.asarray(score)[..., None] if self.cutpoints else np.stack(np.broadcast_arrays(*score), -1)

    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.normal(size=(n, 1)) if self.cutpoints else rng.gumbel(size=(n, 3))

    def outcome(self, values: Values, noise: np.ndarray) -> np.ndarray:
        noisy = self.scores(values) + noise
        return (noisy > self.cutpoints).sum(-1) if self.cutpoints else noisy.argmax(-1)

    def law(self, values: Values) -> np.ndarray:
        if self.cutpoints:
            return np.diff(ndtr(np.array([-np.inf, *self.cutpoints, np.inf]) - self.scores(values)))
        return softmax(self.scores(values), -1)

    @property
    def coupling(self) -> Callable:
        return couplings.comonotone if self.cutpoints else couplings.gumbel_max


@dataclass(frozen=True)
class World:
    """Roots uniform on (-span, span), equations in causal order, and scenarios.

    A scenario lists the roots, the outcomes, and last the value that the first root is set to.
    """

    roots: tuple[str, ...]
    span: float
    equations: dict[str, Equation]
    scenarios: list[tuple[float, ...]]

    def sample(self, n: int, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        values = {name: rng.uniform(-self.span, self.span, n) for name in self.roots}
        for name, equation in self.equations.items():
            values[name] = equation.outcome(values, equation.noise(rng, n))
        return pd.DataFrame(values)

    @property
    def rows(self) -> pd.DataFrame:
        return pd.DataFrame([row[:-1] for row in self.scenarios], columns=[*self.roots, *self.equations])

    @property
    def do(self) -> dict[str, np.ndarray]:
        return {self.roots[0]: np.array([row[-1] for row in self.scenarios])}

    def truth(self, counterfactual: bool, coupling: Callable | None = None) -> dict[str, np.ndarray]:
        """(scenarios, C) exact laws of each outcome; `coupling` replaces the true ones."""
        facts = {name: column.to_numpy() for name, column in self.rows.items()}
        index = np.arange(len(self.scenarios))
        laws = {name: np.zeros((len(index), len(e.levels))) for name, e in self.equations.items()}
        for path in product(*(equation.levels for equation in self.equations.values())):
            outcomes = dict(zip(self.equations, path, strict=True))
            chance = np.ones(len(index))
            for name, equation in self.equations.items():
                law = equation.law(facts | self.do | outcomes)
                if counterfactual:
                    joint = (coupling or equation.coupling)(equation.law(facts), law).numpy()
                    law = joint[index, facts[name]] / joint[index, facts[name]].sum(-1, keepdims=True)
                chance *= law[:, outcomes[name]]
            for name, level in outcomes.items():
                laws[name][:, level] += chance
        return laws


CUTPOINTS = (-0.5, 0.5)

WORLDS = {
    "binary": World(
        ("x",),
        3.0,
        {"y": Equation(("x",), lambda x: 0.8 * sin(x) + 0.25 * x, (0.0,))},
        [
            (-2.0, 0, 0.0), (-1.0, 0, 1.0), (-0.5, 0, 0.5), (0.0, 0, 2.0),
            (0.0, 1, -1.5), (0.5, 1, -0.5), (1.5, 1, 0.0), (2.5, 1, -2.0),
        ],
    ),
    "single-parent": World(
        ("x",),
        3.0,
        {"y": Equation(("x",), lambda x: [1.2 * cos(x), -0.8 * x, 0.6 * x + 0.5 * sin(x)])},
        [
            (0.5, 0, 2.5), (0.0, 0, -1.5), (-1.0, 0, 1.0), (-2.0, 1, 0.0),
            (-1.0, 1, 1.5), (0.0, 1, 0.8), (2.0, 2, 0.0), (1.0, 2, -2.0),
        ],
    ),
    "interaction": World(
        ("x1", "x2"),
        2.0,
        {"y": Equation(("x1", "x2"), lambda x1, x2: 0.5 * x1 * x2 + 0.6 * sin(x1) + 0.2 * x2, CUTPOINTS)},
        [
            (-1.0, 1.0, 0, 0.5), (-1.5, 0.5, 0, 1.0), (0.0, -1.5, 0, -1.5), (0.0, 0.5, 1, 1.0),
            (0.5, 0.0, 1, -1.0), (-0.5, 1.5, 1, 0.5), (1.0, 1.0, 2, -0.5), (1.5, 0.0, 2, 0.0),
        ],
    ),
    "chain": World(
        ("x",),
        2.0,
        {
            "m": Equation(("x",), lambda x: 0.7 * x + 0.3 * sin(2 * x), CUTPOINTS),
            "y": Equation(("x", "m"), lambda x, m: [1.0 - m, 0.8 * (m == 1) + 0.5 * sin(x), m - 1.0 - 0.3 * x]),
        },
        [
            (-1.5, 0, 0, 0.0), (-1.0, 0, 0, 1.0), (-0.5, 0, 1, 0.5), (0.0, 1, 1, 1.0),
            (0.5, 1, 1, -1.0), (-0.5, 1, 2, 0.3), (1.0, 2, 2, -0.5), (1.5, 2, 1, 0.0),
        ],
    ),
}  # fmt: skip
