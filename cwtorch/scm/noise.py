"""Abduction: exact draws of a mechanism's noise, given the class that it produced.

Each sampler returns `draws` samples along a new first axis, in the precision of its first argument.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import log_ndtr

from cwtorch import devices, states
from cwtorch.checks import whole_number
from cwtorch.errors import InputError
from cwtorch.scm import arguments


@arguments.needs_float64
def abduct_uniform(p: Any, observed: Any, draws: int = 1, generator: torch.Generator | None = None) -> Tensor:
    """Uniform noise U given Y = 1[U < p]: uniform on [0, p) for Y = 1, and on [p, 1) for Y = 0.

    Args:
        p: (...) the probability of class 1.
        observed: (...) 0 or 1.

    >>> bool((abduct_uniform(0.3, 1, draws=100) < 0.3).all())
    True

    Raises:
        InputError: `p` is no probability, or the observed class has none.
    """
    p, observed = states.same_rows({"p": p, "observed": observed})
    p = arguments.tensor("p", p, like=observed)
    p = p.to(torch.promote_types(p.dtype, torch.float32))
    if not ((p >= 0) & (p <= 1)).all():
        raise InputError("p has entries outside [0, 1]. Pass the probability of class 1.")
    _, observed = _possible(torch.stack([1 - p, p], -1), observed)
    lower, upper = torch.where(observed == 1, 0, p), torch.where(observed == 1, p, 1)
    noise = torch.lerp(lower, upper, _uniform(draws, lower, generator).to(p.dtype))
    return torch.minimum(noise, _just_below(upper))


@arguments.needs_float64
def abduct_gumbel(p: Any, observed: Any, draws: int = 1, generator: torch.Generator | None = None) -> Tensor:
    """Gumbel noise G, (draws,...,C), given Y = argmax log p + G, drawn from the top down.

    The winning score is a standard Gumbel T, and each other is a Gumbel truncated at T, which gives
    Gₖ = −logaddexp(log pₖ − T, −Gumbel). A class of probability 0 keeps its prior noise.

    Args:
        p: (...,C) probabilities.
        observed: (...) class numbers.

    >>> p = torch.tensor([0.7, 0.3, 1e-30])
    >>> (p.log() + abduct_gumbel(p, 2, draws=100)).argmax(-1).unique().tolist()
    [2]

    Raises:
        InputError: `p` is not probabilities, or the observed class has none.
    """
    if getattr(p, "ndim", 1) == 2:
        p, observed = states.same_rows({"p": p, "observed": observed})
    (p,) = states.laws({"p": p})
    p, observed = _possible(arguments.law("p", p, like=observed), observed)
    won = observed[..., None] == torch.arange(p.shape[-1], device=p.device)
    log_p = torch.where(p > 0, torch.where(p > 0, p, 1).double().log(), -math.inf)
    fresh = -_uniform(draws, p, generator).log().neg().log()
    top = (fresh * won).sum(-1, keepdim=True)
    # The margin keeps the winner ahead after the caller's own rounding of log p + G.
    margin = 4 * torch.finfo(p.dtype).eps * (1 + top.abs() - torch.where(won, log_p, 0).sum(-1, keepdim=True))
    noise = torch.where(won, top - log_p + margin, -torch.logaddexp(log_p - top, -fresh))
    return noise.to(p.dtype)


@arguments.needs_float64
def abduct_normal(
    score: Any, cutpoints: Any, observed: Any, draws: int = 1, generator: torch.Generator | None = None
) -> Tensor:
    """Standard normal noise ε given that `observed` of the cutpoints lie below score + ε.

    The truncated normal is inverted in logarithms, so it stays exact thousands of deviations out.

    Args:
        score: (...) the latent score.
        cutpoints: (...,C−1) increasing. For class probabilities p, pass `ndtri(p.cumsum(-1)[..., :-1])`
            and a score of 0.
        observed: (...) class numbers.

    >>> noise = abduct_normal(-100.0, [-0.5, 0.5], 2, draws=100)
    >>> bool(((noise > 100.5) & (noise < 100.7)).all())
    True

    Raises:
        InputError: a score is not finite, the cutpoints decrease, or the observed class is empty.
    """
    score, observed = states.same_rows({"score": score, "observed": observed})
    if getattr(cutpoints, "ndim", 1) == 2:
        states.same_rows({"score": score, "observed": observed, "cutpoints": cutpoints}, align=False)
    score = arguments.tensor("score", score, like=cutpoints)
    dtype = torch.promote_types(score.dtype, torch.float32)
    cuts = torch.atleast_1d(arguments.tensor("cutpoints", cutpoints, like=score))
    if not score.isfinite().all() or cuts.isnan().any() or (cuts.diff(dim=-1) < 0).any():
        raise InputError("score is not finite, or cutpoints are not in order. Pass increasing numbers.")
    observed = arguments.classes("observed", observed, cuts.shape[-1] + 1, score)
    shape = arguments.broadcast(score=score.shape, cutpoints=cuts.shape[:-1], observed=observed.shape)
    edges = pad(pad(cuts.double() - score[..., None], (1, 0), value=-math.inf), (0, 1), value=math.inf)
    edges = edges.expand(*shape, -1)
    lower, upper = (edges.gather(-1, observed.expand(shape)[..., None] + k)[..., 0] for k in (0, 1))
    if (lower == upper).any():
        raise InputError("observed names a class between equal cutpoints. Pass a class that can occur.")

    sign, start, stop = into_lower_tail(lower, upper)
    u = _uniform(draws, lower, generator)
    target = torch.logaddexp(log_ndtr(start) + (-u).log1p(), log_ndtr(stop) + u.log())
    noise = sign * _normal_quantile(target)
    return noise.to(dtype).clamp(-_just_below(-lower.to(dtype)), _just_below(upper.to(dtype)))


def into_lower_tail(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sign, and the interval times that sign, which lies where a symmetric law's CDF keeps its digits."""
    stop = torch.minimum(upper, -lower)
    return torch.ones_like(stop).copysign_((stop - upper).detach()), torch.minimum(lower, -upper), stop


def log_normal_mass(lower: Tensor, upper: Tensor) -> Tensor:
    """log(Φ(upper) − Φ(lower)), in either tail."""
    _, start, stop = into_lower_tail(lower, upper)
    top: Tensor = log_ndtr(stop)
    return top + torch.expm1(log_ndtr(start) - top).neg().log()


def _normal_quantile(log_p: Tensor) -> Tensor:
    """Φ⁻¹(exp(log_p)). Where exp would underflow, Newton's method on log Φ takes over."""
    near = torch.special.ndtri(log_p.clamp(-700, -1e-16).exp())
    far_p = log_p.clamp_max(-700)
    far = -(-2 * far_p).sqrt()
    for _ in range(4):
        slope = math.sqrt(2 / math.pi) / torch.special.erfcx(-far / math.sqrt(2))
        far = far - (log_ndtr(far) - far_p) / slope
    return torch.where(log_p > -700, near, far)


def _possible(p: Tensor, observed: Any) -> tuple[Tensor, Tensor]:
    observed = arguments.classes("observed", observed, p.shape[-1], p)
    shape = arguments.broadcast(p=p.shape[:-1], observed=observed.shape)
    p, observed = p.expand(*shape, -1), observed.expand(shape)
    if (p.gather(-1, observed[..., None]) == 0).any():
        raise InputError("observed names a class of probability 0 under p. Pass a class that can occur.")
    return p, observed


def _uniform(draws: int, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """(draws, *like.shape) on (0, 1), in 64 bits."""
    shape = (whole_number("draws", draws, 1), *like.shape)
    if generator and devices.float64_device(generator.device) != generator.device:
        seed = torch.randint(2**31, (), device=generator.device, generator=generator)
        generator = torch.Generator().manual_seed(int(seed))
    device = generator.device if generator else like.device
    uniform = torch.rand(shape, dtype=torch.float64, device=device, generator=generator)
    return uniform.to(like.device).clamp_min(2.0**-54)


def _just_below(x: Tensor) -> Tensor:
    return x.detach().nextafter(x.new_tensor(-math.inf))
