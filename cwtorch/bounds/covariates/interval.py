"""`covariate_bounds`: a confidence interval for the sharp bounds at each value of the covariates, averaged."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from cwtorch.bounds import inputs
from cwtorch.bounds.covariates.ends import end_limits, least_deficiency
from cwtorch.bounds.covariates.models import Learner
from cwtorch.bounds.covariates.overlap import Overlap, OverlapWarning
from cwtorch.bounds.covariates.sample import declared_states, read_sample
from cwtorch.bounds.covariates.study import CrossFitted, Sequential, Study
from cwtorch.bounds.query import Assumptions, BoundsQuery
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import Ends
from cwtorch.checks import whole_number
from cwtorch.errors import InputError
from cwtorch_kernels.dispatch import uncompiled

LEAST_CLASSIFIER_ROWS = 100
"""The first blocks of a finite-sample interval train on fewer rows than this, which many classifiers refuse."""


@dataclass(frozen=True, eq=False)
class CovariateBounds(Assumptions):
    """A confidence interval that covers both ends of the bounds. Tensors hold one float64 or boolean.

    Attributes:
        lower, upper: the interval, within the payoff's range.
        estimate: the two estimated ends, in order and within the interval. A poor model moves them outward.
        standard_error: of each estimated end.
        level: 1 − α − β, as for `confidence_bounds`.
        asymptotic: True if `level` holds as the number of clusters grows, and False if it holds at any size.
        compatible: False where the data reject the relation and the budget at level α.
        vacuous: True where the interval is just the payoff's range, because of that or because its ends crossed.
        deficiency: a 1 − α lower confidence limit for the mass that must lie outside the relation.
        overlap: the spread of the propensities. If it is poor, `caveat` says so.
    """

    lower: Tensor
    upper: Tensor
    estimate: Ends[Tensor]
    standard_error: Ends[Tensor]
    level: float
    asymptotic: bool
    compatible: Tensor
    vacuous: Tensor
    deficiency: Tensor
    overlap: Overlap


@uncompiled
def covariate_bounds(
    treatment: Any,
    outcome: Any,
    covariates: Any,
    payoff: Any,
    relation: Relation | None = None,
    propensity: Any = None,
    clusters: Any = None,
    weights: Any = None,
    model: Any = None,
    alpha: float = 0.05,
    seed: int = 0,
    *,
    budget: Any = 0.0,
    given: Any = None,
    states: int | None = None,
    finite_sample: bool = False,
    propensity_model: Any = None,
    encode: bool = True,
) -> CovariateBounds:
    """Bound E h(Y₀, Y₁) from one row for each unit, using covariates that the treatment cannot change.

    The better they predict the outcome, the narrower the bounds. With known propensities, a wrong model costs width
    and never coverage. With estimated ones, the covariates must hold every common cause of treatment and outcome.

    Args:
        treatment: (N,) 0 or 1.
        outcome: (N,) states from 0, or an ordered Categorical.
        covariates: (N,D), a DataFrame, which may hold text, categories, dates and missing values, or None.
        payoff: h, as (K,K), a function of two index tensors, or a name such as "improvement".
        relation: the admissible pairs of states; None for all.
        propensity: the chance of treatment, as one number or (N,); None to estimate it.
        clusters: (N,) labels. Units that share one may depend on each other.
        weights: (N,) sampling weights. Only their ratios matter.
        model: a classifier with `fit` and `predict_proba`, of which copies are fitted; None for the default model.
        seed: of the folds and the models. Fix it before seeing any result.
        budget: the mass allowed outside the relation: a number, or a calibrated `Budget`.
        given: condition on Y₀ being one of these states, as for `sharp_bounds`.
        states: K, if the relation, the payoff or the outcome's dtype does not give it. By default the highest
            state seen is the last.
        finite_sample: give a wider interval that holds at any sample size. It needs `propensity`, and K.
        propensity_model: as `model`, for the treatment.
        encode: False hands a classifier the covariates as they were passed, and not as a matrix of numbers.

    Warns:
        OverlapWarning: some units had almost no chance of being in one of the arms.

    >>> rng = np.random.default_rng(0)
    >>> x, treated = rng.normal(size=2000), rng.integers(2, size=2000)
    >>> y = np.digitize(x + 0.5 * treated + 0.3 * rng.normal(size=2000), [-1, 0, 1])
    >>> b = covariate_bounds(treated, y, x, "improvement", propensity=0.5)
    >>> round(b.lower.item(), 1), round(b.upper.item(), 1), b.asymptotic
    (0.4, 0.5, True)
    """
    alpha, seed = inputs.probability("alpha", alpha, closed=False), whole_number("seed", seed, least=0)
    shape = declared_states(outcome, payoff, relation, states)
    if finite_sample and (propensity is None or shape is None):
        needed = "propensity, the known chance of treatment" if shape else "states, since a rare one may be unseen"
        raise InputError(f"finite_sample=True needs {needed}. Pass it.")
    sample = read_sample(
        shape,
        treatment=treatment,
        outcome=outcome,
        covariates=covariates,
        propensity=propensity,
        clusters=clusters,
        weights=weights,
    )
    k0, k1 = shape or (max(int(sample.outcome.max()) + 1, 2),) * 2
    device = inputs.device_of(treatment, outcome, covariates, payoff)
    query = BoundsQuery({"control": (k0,), "treated": (k1,)}, payoff, relation, budget, device, given)
    _refuse_unsupported(query, finite_sample)
    level = query.level(alpha, budget)

    rng, arm_learner = np.random.default_rng(seed), Learner("propensity_model", propensity_model, encode)
    study: Study
    if finite_sample:
        study = Sequential(sample, max(k0, k1), Learner("model", model, encode, LEAST_CLASSIFIER_ROWS), rng)
    else:
        study = CrossFitted(sample, max(k0, k1), Learner("model", model, encode), arm_learner, rng)
    low, high = end_limits(study, query, alpha / 2)
    deficiency = least_deficiency(study, query, alpha)

    values = query.payoff.detach().numpy()[0]
    ends = np.clip([low.lower, -high.lower], values.min(), values.max())
    estimate = np.array([low.estimate, -high.estimate])
    if estimate[0] > estimate[1]:
        estimate[:] = estimate.mean()
    compatible = deficiency <= query.budgets[0]
    if vacuous := not compatible or ends[0] > ends[1]:
        ends = estimate = query.payoff_range(payoff)[0]
    overlap = Overlap.of(study.chances[:, 1], sample.weights)
    if overlap.caveat:
        warnings.warn(overlap.caveat, OverlapWarning, stacklevel=3)

    def tensor(value: Any) -> Tensor:
        return query.shaped(np.array([value]))

    return CovariateBounds(
        *query.assumptions()[:-1],
        caveat=" ".join(filter(None, (query.relation.caveat, overlap.caveat))) or None,
        lower=tensor(ends[0]),
        upper=tensor(ends[1]),
        estimate=Ends(*map(tensor, estimate.clip(*ends))),
        standard_error=Ends(tensor(low.standard_error), tensor(high.standard_error)),
        level=level,
        asymptotic=not finite_sample,
        compatible=tensor(compatible),
        vacuous=tensor(vacuous),
        deficiency=tensor(deficiency),
        overlap=overlap,
    )


def _refuse_unsupported(query: BoundsQuery, finite_sample: bool) -> None:
    if query.batch:
        raise InputError(f"payoff, budget and given have the batch shape {query.batch}. Pass one of each.")
    if not len(query.relation):
        raise InputError("relation allows no pair of states. Pass one that allows some, or None.")
    if query.counted is not None and not query.counted.any():
        raise InputError("the relation allows no pair with a state in given. Condition on states that can occur.")
    if query.counted is not None and finite_sample:
        raise InputError("finite_sample=True takes no given or conditional query. Use confidence_bounds for one.")
