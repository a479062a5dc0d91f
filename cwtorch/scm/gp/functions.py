"""Draws of a whole latent function, which agree from row to row, as an average over rows needs."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from cwtorch.scm.gp.factor import blocks, power
from cwtorch.scm.gp.kernels import covariance
from cwtorch.scm.gp.posterior import Posterior


@dataclass(frozen=True)
class WholeFunctions(Posterior):
    """The same posterior, drawn as weights on the pivots.

    What the pivots do not explain matters only away from the training rows. All rows share its normals, which
    overstates its share in an average.
    """

    @classmethod
    def like(cls, posterior: Posterior) -> "WholeFunctions":
        return cls(*(getattr(posterior, field.name) for field in fields(posterior)))

    @cached_property
    @torch.no_grad()
    def _parts(self) -> tuple[Tensor, Posterior]:
        """(L,m,Lm+Q) how normals move the weights, and the process that the pivots leave unexplained."""
        among, (latents, rank) = covariance(self.kernel, self.pivots, self.pivots), self.weights.shape
        root, whiten = (power(among, exponent, 1e-13 * among.trace()) for exponent in (0.5, -0.5))
        explained = (self.projection @ root).transpose(0, 1).flatten(1)
        eye = torch.eye(latents * rank, dtype=root.dtype, device=root.device)
        spread = power(eye - explained.T @ explained, 0.5, 0.0).view(latents, rank, -1)
        rest = replace(
            Posterior(*(getattr(self, field.name) for field in fields(self))),
            weights=torch.zeros_like(self.weights),
            weight_loadings=self.weight_loadings[:, :0],
            projection=eye.view(-1, latents, rank).transpose(0, 1) @ whiten,
        )
        return torch.cat([whiten @ spread, self.weight_loadings.mT], -1), rest

    def normals(self, points: int) -> int:
        return super().normals(points) + self.weights.numel()

    def draw(self, x: Tensor, normals: Tensor, out: Tensor) -> Tensor:
        loadings, rest = self._parts
        for_rest, for_weights = normals.tensor_split([rest.normals(x.shape[2])])
        weights = self.weights[..., None] + loadings @ for_weights  # (L,m,S)
        # Below a continuous mediator each draw has its own input. The first stands for all in this small part.
        rest.draw(x[:, :1], for_rest, out)
        varies = (x != x[:, :1]).any(-1).any(1).any(0)
        for points, inputs in (~varies, x[:, :1, ~varies]), (varies, x[:, :, varies]):
            draws, count = inputs.shape[1:3]
            for rows in blocks(len(x), draws * count * len(self.pivots)) if count else ():
                cross = covariance(self.kernel, inputs[rows].permute(1, 2, 0, 3).flatten(0, 2), self.pivots)
                cross = cross.view(draws, count, -1, len(self.pivots))
                out[:, points, rows] += torch.einsum("sjnm,lms->ljns", cross, weights)
        return out
