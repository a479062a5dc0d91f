"""Networks from timm and transformers, as modules that give feature maps at any image size."""

import inspect
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from cwtorch.errors import InputError
from cwtorch.io import storage

Layers = Sequence[str | int] | None
Normalisation = tuple[Sequence[float], Sequence[float]]


def load_backbone(name: str) -> tuple[torch.nn.Module, Normalisation | None]:
    """The pretrained network, and the mean and deviation that it was trained with, if its files say.

    "timm/NAME", or a bare name, is timm's. Any other, or a folder, is for transformers. No code from a hub is run.
    """
    from_timm = name.startswith("timm/") or not ("/" in name or Path(name).is_dir())
    try:
        library = import_module("timm" if from_timm else "transformers")
    except ImportError as error:
        raise InputError(f"the backbone {name!r} needs {error.name}. Install cwtorch's `backbones` extra.") from error
    try:
        with torch.random.fork_rng(devices=[]):  # layers draw initial weights before theirs are loaded
            if from_timm:
                return library.create_model(name.removeprefix("timm/"), pretrained=True), None
            network, found = library.AutoModel.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
        processor = library.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except Exception as error:  # the hub's client, and each library, raise kinds of their own
        raise InputError(
            f"the backbone {name!r} cannot be loaded ({str(error)[:300]}). Pass a name such as "
            "'timm/resnet18.a1_in1k' or 'facebook/dinov2-small', a folder of transformers', or a module."
        ) from error
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key.split(".")):
        raise InputError(f"the backbone {name!r} has no weights for {missing[0]}. Pass a complete model.")
    normalised = processor.get("do_normalize", True) and "image_mean" in processor
    return network, (processor["image_mean"], processor["image_std"]) if normalised else None


def adapted(network: torch.nn.Module, layers: Layers, *, by_name: bool) -> "TimmMaps | TransformersMaps | None":
    """`network` as a module that gives maps. None if it is of neither library, or gives those maps by itself."""
    by_module = layers is not None and all(isinstance(each, str) for each in layers)
    if hasattr(network, "forward_intermediates") and hasattr(network, "feature_info"):
        gives_maps = not hasattr(network, "num_prefix_tokens") if by_module else False
        if gives_maps or (layers is None and not by_name and _gives_maps(network)):
            return None
        return TimmMaps(network, layers)
    if hasattr(network, "config") and hasattr(network, "base_model"):
        network = getattr(network, "vision_model", network)
        if layers is None and not by_name and _gives_maps(network):
            return None
        return TransformersMaps(network, layers)
    return None


def weights_hash(adapter: torch.nn.Module) -> str:
    """It leaves out the tensors' names, which change between releases, and a pooler, which may be drawn at random."""
    used = (each for name, each in adapter.state_dict().items() if "pooler." not in name)
    return storage.fingerprint({"tensors": sorted(storage.fingerprint({}, {"": each}) for each in used)}, {})


def _first_convolution(network: torch.nn.Module) -> torch.nn.Conv2d:
    first = next((each for each in network.modules() if isinstance(each, torch.nn.Conv2d)), None)
    if first is None:
        raise InputError(f"the backbone, a {type(network).__name__}, does not take images. Pass a vision model.")
    return first


def _blank(network: torch.nn.Module) -> Tensor:
    """An image of a size that the network takes."""
    configured: Any = getattr(getattr(network, "config", None), "image_size", 224)
    size = _fixed_size(network) or configured
    weight = _first_convolution(network).weight
    return weight.new_zeros(1, weight.shape[1], *(size if isinstance(size, Sequence) else (size, size)))


def _fixed_size(network: Any) -> Sequence[int] | None:
    """The one size that a timm model takes, if it is so."""
    if getattr(network, "dynamic_img_size", False):
        return None
    trained = getattr(network, "pretrained_cfg", {})
    fixed = trained["input_size"][1:] if trained.get("fixed_input_size") else None
    return getattr(getattr(network, "patch_embed", None), "img_size", fixed)


@torch.no_grad()
def _gives_maps(network: torch.nn.Module) -> bool:
    output = network(_blank(network))
    return all(isinstance(each, Tensor) and each.dim() == 4 for each in as_list(output))


def as_list(output: Any) -> list[Any]:
    """A network's output, which may be one value, a list or a dict."""
    return list(
        output.values() if isinstance(output, Mapping) else output if isinstance(output, Sequence) else [output]
    )


def _indices(layers: Layers, names: Sequence[str], defaults: Sequence[int]) -> list[int]:
    """The places of `layers` among the network's stages, which may have `names`."""
    found = set()
    for layer in defaults if layers is None else layers:
        if isinstance(layer, int) and -len(names) <= layer < len(names):
            found.add(layer % len(names))
        elif layer in names:
            found.add(names.index(layer))
        else:
            raise InputError(
                f"layers has {layer!r}. Pass numbers from 0 to {len(names) - 1}, or some of {list(names)}."
            )
    return sorted(found)


def _early_stages(strides: Sequence[float]) -> list[int]:
    """Early maps say where a change is: the two finest from a stride of 4 on, or a quarter and half of equal blocks."""
    if len(set(strides)) == 1:
        return [max(len(strides) // 4 - 1, 0), max(len(strides) // 2 - 1, 0)]
    last_of_each = {stride: index for index, stride in enumerate(strides) if stride >= min(4, max(strides))}
    return list(last_of_each.values())[:2]


def _resized(images: Tensor, size: Sequence[int]) -> Tensor:
    return (
        images if images.shape[2:] == tuple(size) else interpolate(images, tuple(size), mode="bilinear", antialias=True)
    )


def _in_whole_patches(images: Tensor, patch: int) -> Tensor:
    return _resized(images, [max(round(side / patch), 1) * patch for side in images.shape[2:]])


class TimmMaps(torch.nn.Module):
    """Some stages of a timm model. Later ones are not run."""

    def __init__(self, network: Any, layers: Layers) -> None:
        super().__init__()
        stages = list(network.feature_info)
        defaults = _early_stages([stage["reduction"] for stage in stages])
        self.network, self.indices = network, _indices(layers, [stage["module"] for stage in stages], defaults)
        self.size, self.patch = _fixed_size(network), stages[0]["reduction"] if hasattr(network, "patch_embed") else 1

    def forward(self, images: Tensor) -> list[Tensor]:
        images = _in_whole_patches(images, self.patch) if self.size is None else _resized(images, self.size)
        options = {"indices": self.indices, "stop_early": True, "output_fmt": "NCHW", "intermediates_only": True}
        return list(self.network.forward_intermediates(images, **options))


class TransformersMaps(torch.nn.Module):
    """Some hidden states of a transformers model, after its embedding. Tokens are laid out as their patches are."""

    def __init__(self, network: Any, layers: Layers) -> None:
        super().__init__()
        self.network, self.patch = network, int(_first_convolution(network).stride[0])
        takes = inspect.signature(network.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        with torch.no_grad():
            strides = [1024 / each.shape[3] for each in self._stages(_blank(network))]
        blocks = [name for name, _ in network.named_modules() if name.rpartition(".")[0].endswith(("layer", "layers"))]
        names = (
            blocks if len(blocks) == len(strides) else [f"hidden state {index + 1}" for index in range(len(strides))]
        )
        self.indices = _indices(layers, names, _early_stages(strides))

    def __getstate__(self) -> dict[str, Any]:
        """Once it has run, the network holds hooks that cannot be pickled, so it travels as its weights."""
        return {**vars(self), "_modules": (type(self.network), self.network.config, self.network.state_dict())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind, config, weights = state["_modules"]
        with torch.random.fork_rng(devices=[]):
            network = kind(config)
        network.load_state_dict(weights, assign=True)
        vars(self).update(state, _modules={"network": network})

    def _stages(self, images: Tensor) -> list[Tensor]:
        images = _in_whole_patches(images, self.patch)
        output = self.network(pixel_values=images, output_hidden_states=True, **self.options)
        states = output.get("reshaped_hidden_states") or output["hidden_states"]
        rows, columns = (side // self.patch for side in images.shape[2:])
        # Class and register tokens come first.
        return [
            each if each.dim() == 4 else each[:, -rows * columns :].mT.unflatten(2, (rows, columns))
            for each in states[1:]
        ]

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = self._stages(images)
        return [stages[index] for index in self.indices]
