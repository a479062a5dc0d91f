import numpy as np
import pandas as pd
import pytest

from cwtorch import scm


@pytest.fixture(scope="session")
def clinic():
    """Rows from a model with a node of each type, under the user's own labels."""
    rng, n = np.random.default_rng(0), 300
    dose, site = rng.uniform(0, 3, n), rng.integers(3, size=n)
    blood = 100 + 20 * dose + 10 * (site == 1) + 5 * rng.normal(size=n)
    grade = np.digitize((blood - 130) / 20 + rng.normal(size=n), [-0.5, 0.5])
    kind = (np.stack([1.0 - grade, np.sin(dose), grade - 1.0], 1) + rng.gumbel(size=(n, 3))).argmax(1)
    return pd.DataFrame(
        {
            "dose": dose,
            "site": np.array(["east", "north", "west"])[site],
            "blood": blood,
            "grade": np.array(["None", "mid", "high"])[grade],
            "kind": np.array(["a", "b", "c"])[kind],
            "cured": 1.5 * (kind == 1) + grade - 1.5 + rng.logistic(size=n) > 0,
        },
        index=pd.RangeIndex(100, 100 + n),
    )


@pytest.fixture(scope="session")
def model(clinic, device):
    nodes = {
        "cured": scm.Binary(["kind", "grade"]),
        "kind": scm.Nominal(["dose", "grade"]),
        "grade": scm.Ordinal(["blood"], levels=["None", "mid", "high"]),
        "blood": scm.Continuous(["dose", "site"]),
        "site": scm.Root(),
        "dose": scm.Root(),
    }
    return scm.CausalModel(nodes, device).fit(clinic)
