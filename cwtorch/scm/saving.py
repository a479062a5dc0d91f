"""The file of a fitted causal model. docs/counterfactuals.md describes the format."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import asdict, fields
from typing import Any

import torch
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.io import storage
from cwtorch.io.outputs import PathLike
from cwtorch.scm.columns import Column, Levels, Numbers
from cwtorch.scm.diagnostics import ParentOverlap, Shares
from cwtorch.scm.gp import kernels
from cwtorch.scm.gp.posterior import Posterior
from cwtorch.scm.graph import FittedGraph
from cwtorch.scm.mechanisms import GumbelMax
from cwtorch.scm.nodes import KINDS, Node, Root


def _from_format_1(config: dict[str, Any], tensors: dict[str, Tensor]) -> storage.State:
    """Format 1 had named kernels with no trend, cutpoints that all rows shared, and no widening of nominal draws."""
    for entry in config["nodes"]:
        if isinstance(entry["options"].get("kernel"), str):
            entry["trend"] = 0.0
        if entry["type"] == "nominal":
            entry["widening"] = 1.0
    processes = [name.removesuffix(".pivots") for name in tensors if name.endswith(".posterior.pivots")]
    return config, tensors | {f"{name}.gap_terms": torch.zeros(0, 4, dtype=torch.float64) for name in processes}


FORMAT = storage.Format("causal model", [_from_format_1])


def save(path: PathLike, model: FittedGraph) -> None:
    entries = []
    tensors: dict[str, Tensor] = {}
    for k, (name, node) in enumerate(model.nodes.items()):
        options = {field.name: getattr(node, field.name) for field in fields(node)}
        column = asdict(model.columns[name])
        for holder, key in (options, "levels"), (column, "labels"):
            if holder.get(key):
                holder[key] = [_plain(label) for label in holder[key]]
        entry: dict[str, Any] = {
            "name": name,
            "type": type(node).__name__.lower(),
            "options": options,
            "column": column,
        }
        if not isinstance(node, Root):
            if isinstance(node.kernel, str):
                entry["trend"] = model.mechanisms[name].posteriors[0].kernel.trend
            else:
                options["kernel"] = kernels.describe(node.kernel)
                tensors |= _under(f"{k}.kernel", node.kernel.state_dict())
            for j, process in enumerate(model.mechanisms[name].posteriors):
                tensors |= _under(
                    f"{k}.{j}.posterior", process.tensors() | {"probe": _probe(process.kernel, process.pivots)}
                )
                tensors |= _under(f"{k}.{j}.kernel", process.kernel.state_dict())
        if isinstance(mechanism := model.mechanisms.get(name), GumbelMax):
            entry["widening"] = mechanism.widening
        for p, parent in enumerate(node.parents):
            for part, records in ("overlap", model.overlap), ("shares", model.shares):
                if record := records.get((name, parent)):
                    tensors |= _under(f"{k}.{part}.{p}", vars(record))
        entries.append(entry)
    storage.save(path, FORMAT, {"nodes": entries}, tensors)


def load(path: PathLike, device: torch.device, given: Mapping[str, Any]) -> FittedGraph:
    config, tensors = storage.load(path, FORMAT)
    nodes: dict[str, Node] = {}
    columns: dict[str, Column] = {}
    mechanisms, overlap, shares = {}, {}, {}
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    for k, entry in enumerate(config["nodes"]):
        name, options, saved = entry["name"], entry["options"], entry["column"]
        column = columns[name] = (
            Levels(tuple(saved["labels"]), saved["ordered"], tuple(saved["counts"]))
            if "labels" in saved
            else Numbers(**saved)
        )
        mismatch = InputError(
            f"node {name!r} of {path} needs the kernel that it was declared with: that has custom code, priors "
            f"or settings, which a file cannot hold. Pass a new one like it, as kernels={{{name!r}: kernel}}."
        )
        if not isinstance(recipe := options.get("kernel", ""), str):
            template = copy.deepcopy(given.get(name)) if name in given or not recipe else kernels.build(recipe)
            options["kernel"] = _restored(template, _part(tensors, f"{k}.kernel"), mismatch)
        node = nodes[name] = KINDS[entry["type"]](**options)
        if isinstance(node, Root):
            continue
        posteriors = []
        for j in range(len(node.fits(column))):
            state = _part(tensors, f"{k}.{j}.posterior")
            pivots, probe = state["pivots"], state.pop("probe")
            blank = (
                kernels.named(recipe, pivots.shape[1], 1, entry["trend"]) if isinstance(recipe, str) else node.kernel
            )
            kernel = _restored(copy.deepcopy(blank), _part(tensors, f"{k}.{j}.kernel"), mismatch).to(device)
            # Equal parameters do not make equal kernels: Matérn's ν, for one, is not among them.
            if not torch.allclose(_probe(kernel.eval(), pivots), probe, atol=1e-6 * probe.abs().max().item()):
                raise mismatch
            posteriors.append(Posterior(kernel, **state))
        mechanisms[name] = node.mechanism(column, posteriors)  # type: ignore[arg-type]
        if "widening" in entry:
            mechanisms[name] = GumbelMax(posteriors, entry["widening"])
        for p, parent in enumerate(node.parents):
            if state := _part(tensors, f"{k}.overlap.{p}"):
                overlap[name, parent] = ParentOverlap(**state)
            if state := _part(tensors, f"{k}.shares.{p}"):
                shares[name, parent] = Shares(**state)
    return FittedGraph(nodes, columns, mechanisms, overlap, shares)


def _restored(kernel: Any, state: dict[str, Tensor], mismatch: InputError) -> kernels.Kernel:
    if not kernels.is_kernel(kernel):
        raise mismatch
    try:
        kernel.double().load_state_dict(state)
    except RuntimeError as error:
        raise mismatch from error
    return kernel  # type: ignore[no-any-return]


@torch.no_grad()
def _probe(kernel: kernels.Kernel, pivots: Tensor) -> Tensor:
    return kernels.covariance(kernel, pivots[:4], pivots)


def _plain(label: Hashable) -> Hashable:
    """A label that JSON can hold. Any other, such as an interval, is kept as the text that it still matches."""
    return label if isinstance(label, str | int | float) else str(label)


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _part(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}
