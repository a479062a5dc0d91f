"""Coherent pairs from sources alone: a round trip through the editor's codec changes nothing but adds its error."""

import io
import os
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from cwtorch.atlas.rendering import shares
from cwtorch.audit.pairs import as_batch
from cwtorch.audit.settings import Settings
from cwtorch.checks import described
from cwtorch.errors import InputError

CodecLike = str | os.PathLike[str] | Callable[[Tensor], Any]
"""An autoencoder's name or folder, "jpeg:QUALITY", an autoencoder of diffusers, or a function of (B,C,H,W) images."""
FORMS = "Pass an autoencoder's name or folder, such as 'stabilityai/sd-vae-ft-mse', or 'jpeg:QUALITY'."
TILE_SIDE = 1536
"""An autoencoder takes larger images in tiles, which bounds its memory."""


class Codec:
    """A round trip of one grey or RGB picture at a time, which ends in 8 bits as an editor's output does."""

    def picture(self, image: Tensor) -> Tensor:
        """(3,H,W) in [0, 1], there and back."""
        raise NotImplementedError

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """(B,C,H,W) in [0, 1]."""
        if (channels := images.shape[1]) not in (1, 3):
            raise InputError(f"the images have {channels} channels, and this codec takes 1 or 3. Pass a function.")
        decoded = torch.stack([self.picture(image.expand(3, -1, -1)).to(image) for image in images]).clamp(0, 1)
        return (255 * (decoded if channels == 3 else decoded.mean(1, keepdim=True))).round() / 255


class Jpeg(Codec):
    def __init__(self, quality: int) -> None:
        self.quality = quality

    def picture(self, image: Tensor) -> Tensor:
        file, pixels = io.BytesIO(), (255 * image.clamp(0, 1)).round().byte().movedim(0, 2)
        Image.fromarray(pixels.numpy(force=True)).save(file, "JPEG", quality=self.quality)
        return torch.from_numpy(np.array(Image.open(file))).movedim(2, 0) / 255


class Autoencoder(Codec):
    """One of diffusers' image autoencoders, on its own device and in its own dtype. It takes the posterior's mode."""

    def __init__(self, network: Any) -> None:
        self.network, self.stride = network, _stride(network)

    def picture(self, image: Tensor) -> Tensor:
        height, width = image.shape[1:]
        padded = pad(image[None], (0, -width % self.stride, 0, -height % self.stride), mode="replicate")
        decoded: Tensor = self.network.decode(self.latents(2 * padded - 1), return_dict=False)[0]
        return decoded[0, :, :height, :width].float() / 2 + 0.5

    def latents(self, images: Tensor) -> Tensor:
        encoded = self.network.encode(images.to(self.network.device, self.network.dtype), return_dict=False)[0]
        latents: Tensor = encoded if isinstance(encoded, Tensor) else encoded.mode()
        return latents


def _stride(network: Any) -> int:
    """Every block of the encoder but the last halves the picture."""
    blocks = network.config.get("block_out_channels") or network.config.get("encoder_block_out_channels")
    return int(2 ** (len(blocks) - 1)) if blocks else 64


def load_autoencoder(name: str) -> Any:
    """The autoencoder with this name or in this folder, or that of such a pipeline. No code from a hub is run."""
    try:
        diffusers = import_module("diffusers")
    except ImportError as error:
        raise InputError(f"the codec {name!r} needs {error.name}. Install cwtorch's `codecs` extra.") from error
    if not (os.path.isdir(name) or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) or os.path.isfile(name):
        raise InputError(f"the codec {name!r} is neither a folder nor a model's name. {FORMS}")
    causes = []
    for subfolder in (None, "vae"):
        try:
            kind = str(diffusers.AutoencoderKL.load_config(name, subfolder=subfolder).get("_class_name"))
            if not (kind.startswith("Autoencoder") or kind == "VQModel"):
                raise ValueError(f"its model is {kind}, and not an autoencoder")
            with torch.random.fork_rng(devices=[]):  # layers draw initial weights before theirs are loaded
                network, found = getattr(diffusers, kind).from_pretrained(
                    name, subfolder=subfolder, output_loading_info=True, low_cpu_mem_usage=False
                )
            if found["missing_keys"]:
                raise ValueError(f"it has no weights for {min(found['missing_keys'])}")
            if any(isinstance(layer, torch.nn.Conv3d) for layer in network.modules()):
                raise ValueError(f"{kind} takes videos; in Python, pass a function that gives it one frame")
        except Exception as error:  # the hub's client, and diffusers, raise kinds of their own
            causes.append(error)
            continue
        if hasattr(network, "tile_latent_min_size"):
            network.tile_sample_min_size, network.tile_latent_min_size = TILE_SIDE, TILE_SIDE // _stride(network)
            network.enable_tiling()
        return network
    cause = next((each for each in causes if not isinstance(each, OSError)), causes[0])
    raise InputError(f"the codec {name!r} cannot be loaded ({str(cause)[:300]}). {FORMS}") from cause


class RoundTrips:
    """Turns sources into their coherent edits. An autoencoder that is named runs on the sources' device."""

    def __init__(self, codec: CodecLike, settings: Settings) -> None:
        if settings.atlas.source_dims != 4:
            raise InputError(
                "a codec makes an edit from a source, but this atlas takes witnesses. Pass coherent pairs."
            )
        self.value_range, self.function = settings.value_range, _function(codec)
        self._is_ours = isinstance(codec, str | os.PathLike)

    @torch.no_grad()
    def __call__(self, source: Tensor) -> Tensor:
        if source.dim() != 4:
            raise InputError(f"source was {described(source)}. Pass images (B,C,H,W).")
        low, high = self.value_range
        images = shares(source, self.value_range, torch.float32)
        if self._is_ours and isinstance(self.function, Autoencoder):
            self.function.network.to(source.device)
        if isinstance(self.function, Codec):
            return self.function(images) * (high - low) + low
        result = self.function(images * (high - low) + low)  # a copy, which the function may change
        try:
            coherent = as_batch("the codec's result", result)
        except InputError as error:
            raise InputError(f"codec did not return images: {error}") from error
        if coherent.shape != source.shape:
            raise InputError(
                f"codec returned the shape {tuple(coherent.shape)} for images of {tuple(source.shape)}. "
                "Make it return them in the shape that they came in."
            )
        return coherent.to(source.device)


def _function(codec: Any) -> Callable[[Tensor], Any]:
    if isinstance(codec, str) and re.match(r"jpe?g(:|$)", codec, re.IGNORECASE):
        if not re.fullmatch(r"[1-9]\d?|100", quality := codec.partition(":")[2].strip()):
            raise InputError(f"codec was {codec!r}. Give a quality from 1 to 100, as in 'jpeg:75'.")
        return Jpeg(int(quality))
    if isinstance(codec, str | os.PathLike):
        return Autoencoder(load_autoencoder(os.fspath(codec)))
    network = getattr(codec, "vae", codec)
    if all(hasattr(network, name) for name in ("encode", "decode", "config")):
        return Autoencoder(network)
    if not callable(codec):
        raise InputError(f"codec was {described(codec)}. {FORMS} A function of images will do too.")
    function: Callable[[Tensor], Any] = codec
    return function
