"""Fitted structural equations. Given a draw of the latent function, each integrates its noise out exactly.

Tensors put classes first and draws last, (C,J,N,S) for J inputs, N rows and S draws, so that a sum over a few
classes runs along whole rows of memory.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cwtorch.scm.columns import Numbers
from cwtorch.scm.couplings import race
from cwtorch.scm.gp.likelihoods import Probit, contrasts
from cwtorch.scm.gp.posterior import Belief, Posterior
from cwtorch.scm.noise import into_lower_tail


@dataclass(frozen=True)
class Mechanism:
    """`posteriors` holds one process, or one for each class that is fitted against the rest."""

    posteriors: list[Posterior]

    def normals(self, points: int) -> list[int]:
        """How many standard normals each process takes for one joint draw at this many inputs."""
        return [posterior.normals(points) for posterior in self.posteriors]

    def latents(self, x: Tensor, normals: Tensor) -> Tensor:
        """(L,J,N,S) for inputs (N,S or 1,J,D) and normals (Z,S)."""
        sizes = [len(process.weights) for process in self.posteriors]
        f = x.new_empty(sum(sizes), x.shape[2], len(x), normals.shape[1])
        shares = normals.split(self.normals(x.shape[2]))
        for process, own, out in zip(self.posteriors, shares, f.split(sizes), strict=True):
            process.draw(x, own, out)
        return f


@dataclass(frozen=True)
class Additive(Mechanism):
    """y = f(x) + normal noise."""

    column: Numbers

    @property
    def noise(self) -> float:
        """The standard deviation of the noise, in the column's units."""
        return self.column.scale * math.exp(self.posteriors[0].parameters.item() / 2)

    def means(self, x: Tensor, normals: Tensor) -> Tensor:
        """(J,N,S) draws of E[y | x]."""
        return self.column.centre + self.column.scale * self.latents(x, normals)[0]

    def transition(self, x: Tensor, normals: Tensor, observed: Tensor) -> Tensor:
        """(J−1,N,S) draws of y + f(x′) − f(x), with f conditioned on y at the first input, x."""
        (process,) = self.posteriors
        mean, loadings = process.belief(x.flatten(0, 1))
        # The factual value loads on the first normal alone, so observing it updates only that one.
        first, noise = loadings[..., 0], process.parameters.exp()
        total = first[:, :1].square() + noise
        misfit = self.column.features(observed).repeat_interleave(x.shape[1], 0)[..., None] - mean[:, :1]
        mean = mean + first * first[:, :1] * misfit / total
        first *= (noise / total).sqrt()
        f = Belief(mean, loadings).draw(normals, x.new_empty(1, x.shape[2], len(x), normals.shape[1]))[0]
        return observed[:, None] + self.column.scale * (f[1:] - f[:1])


class Discrete(Mechanism, ABC):
    @abstractmethod
    def scores(self, x: Tensor, normals: Tensor) -> Tensor:
        """(·,J,N,S) whatever `law` and `transition` need to know of each draw."""

    @abstractmethod
    def law(self, scores: Tensor) -> Tensor:
        """(C,J,N,S) class probabilities."""

    @abstractmethod
    def transition(self, scores: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """The (N,S) log chance of `observed` at the first input, and given it, (C,J−1,N,S) the others' laws."""


@dataclass(frozen=True)
class Threshold(Discrete):
    """The class is the number of cutpoints below f(x) + noise. Scores are the cutpoints less f."""

    likelihood: Probit
    logistic: bool

    @property
    def cutpoints(self) -> Tensor:
        """(C−1,) as given, or at their posterior mode where every encoded parent is 0."""
        return self.likelihood.cutpoints(self.posteriors[0].parameters)

    def scores(self, x: Tensor, normals: Tensor) -> Tensor:
        (process,) = self.posteriors
        loadings = process.parameter_loadings
        parameters = process.parameters[:, None] + loadings @ normals[len(normals) - loadings.shape[1] :]
        return self.likelihood.cutpoints_at(parameters, x) - self.latents(x, normals)

    def law(self, scores: Tensor) -> Tensor:
        # Past the median, the CDF is held as 1 less its tail, and the two parts are differenced apart.
        sign = torch.ones_like(scores).copysign_(scores)
        tails = _steps(self._cdf(scores.abs().neg_()).mul_(sign), 0)
        return _steps(sign.clamp_min_(0), 1).sub_(tails)

    def transition(self, scores: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        rows, last = torch.arange(len(observed), device=observed.device), len(scores)
        lower = scores[(observed - 1).clamp_min(0), 0, rows].masked_fill_(observed[:, None] == 0, -math.inf)
        upper = scores[observed.clamp_max(last - 1), 0, rows].masked_fill_(observed[:, None] == last, math.inf)
        sign, start, stop = into_lower_tail(lower, upper)
        top = self._log_cdf(stop)
        floor = self._log_cdf(start).sub_(top).clamp_max_(-1e-300).expm1_()
        reached = self._log_cdf((sign * scores[:, 1:]).clamp_(start, stop)).sub_(top).expm1_()
        # reached / floor is the share of the factual interval between a cutpoint and the interval's `stop`.
        below = reached.div_(floor).mul_(sign).neg_().add_(sign.clamp_min_(0))
        return top.add_(floor.neg_().log_()), _steps(below, 1).clamp_min_(0)

    def _cdf(self, z: Tensor) -> Tensor:
        return z.sigmoid() if self.logistic else (z / -math.sqrt(2)).erfc_().div_(2)

    def _log_cdf(self, z: Tensor) -> Tensor:
        result: Tensor = logsigmoid(z) if self.logistic else torch.special.log_ndtr(z)
        return result


@dataclass(frozen=True)
class GumbelMax(Discrete):
    """The class is argmax log p(x) + Gumbel noise. Scores are p, from a softmax or from a process per class.

    `widening` multiplies the posterior deviations of the processes.
    """

    widening: float

    def scores(self, x: Tensor, normals: Tensor) -> Tensor:
        f = self.latents(x, normals * self.widening)
        p = f.sigmoid_() if len(self.posteriors) > 1 else torch.tensordot(contrasts(f), f, 1).softmax(0)
        return p.clamp_min_(1e-280).div_(p.sum(0))

    def law(self, scores: Tensor) -> Tensor:
        return scores

    def transition(self, scores: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        p, q = scores[:, :1], scores[:, 1:]
        stay, reach, _ = race(p.expand_as(q), q)
        at = observed, slice(None), torch.arange(len(observed), device=observed.device)
        law = reach.sub_(reach[at].transpose(0, 1)).clamp_min_(0).mul_(q)
        law[at] = stay[at]
        return p[at][:, 0].log(), law


def _steps(cdf: Tensor, last: float) -> Tensor:
    """(C,...) differences of (C−1,...) values that start from 0 and end at `last`."""
    steps = torch.cat([cdf, last - cdf[-1:]])
    steps[1:-1] -= cdf[:-1]
    return steps
