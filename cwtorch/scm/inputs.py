"""A node's encoded parents in the factual world and the intervened one, and the random numbers of its draws."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cwtorch.scm import draws as sampling
from cwtorch.scm.gp.functions import WholeFunctions
from cwtorch.scm.graph import FittedGraph, Question

STRATA = 16


class Inputs:
    """The K configurations of a node's parents, for N rows.

    Args:
        values: each parent's (...,N,S or 1) values in the intervened world. The leading axes broadcast.
        facts: for a counterfactual, every node's (N,) values.

    Attributes:
        axes: the shape that the K configurations come from.
        values: each parent's (K,N,S or 1) values.
        x: (N,S or 1,J,D) encoded. In a counterfactual the factual parents come first, so J = K + 1.
        same: (K,N,S or 1) in a counterfactual, where the parents stay as they were.
    """

    def __init__(
        self, model: FittedGraph, name: str, values: Sequence[Tensor], facts: Mapping[str, Tensor] | None
    ) -> None:
        parents, values = model.nodes[name].parents, torch.broadcast_tensors(*values)
        *self.axes, rows, varied = values[0].shape
        self.values = points = [value.reshape(-1, rows, varied) for value in values]
        if facts is not None:
            factual = [facts[parent][None, :, None].expand(1, rows, varied) for parent in parents]
            self.same = torch.stack([x == fact for x, fact in zip(points, factual, strict=True)]).all(0)
            points = [torch.cat(pair) for pair in zip(factual, points, strict=True)]
        encoded = [model.columns[parent].features(x) for parent, x in zip(parents, points, strict=True)]
        self.x = torch.cat(encoded, -1).permute(1, 2, 0, 3)


class Sampler:
    """A query's mechanisms and their random numbers, which are the same for every row.

    Args:
        whole_functions: whether a draw must be one function for all rows. Otherwise it is joint within a row
            only, which needs so few normals that Sobol points can cover them well.
    """

    def __init__(self, model: FittedGraph, question: Question, whole_functions: bool) -> None:
        self.seed, self.whole_functions, self.mechanisms = question.seed, whole_functions, dict(model.mechanisms)
        self.draws = -(-question.draws // sampling.REPLICATES) * sampling.REPLICATES
        for name, mechanism in model.mechanisms.items() if whole_functions else ():
            self.mechanisms[name] = replace(mechanism, posteriors=[*map(WholeFunctions.like, mechanism.posteriors)])
        self._random: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}

    def random(self, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
        """(Z,S) normals for a node's latent draws at the inputs `x`, and (STRATA,1,S) uniforms."""
        count = sum(self.mechanisms[name].normals(x.shape[2]))
        if (name, count) not in self._random:
            generator = sampling.stream(self.seed, list(self.mechanisms).index(name))
            normals = (sampling.mirrored if self.whole_functions else sampling.normals)(count, self.draws, generator)
            uniforms = sampling.strata(STRATA, self.draws, generator)[:, None]
            self._random[name, count] = normals.to(x.device), uniforms.to(x.device)
        return self._random[name, count]
