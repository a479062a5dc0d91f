"""Files that users keep: written whole or not at all, versioned, checksummed, and never pickled."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.io.outputs import PathLike, atomic

State = tuple[dict[str, Any], dict[str, Tensor]]
"""What a file holds: a JSON configuration, and named tensors."""
Migration = Callable[[dict[str, Any], dict[str, Tensor]], State]
"""From the state of one format version to that of the next."""


@dataclass(frozen=True)
class Format:
    """The files of one kind of object. To change what they hold, append the step that updates the older ones.

    Attributes:
        kind: the object's name, in the file and in messages.
        migrations: the steps from version 1 to 2, from 2 to 3, and so on.
    """

    kind: str
    migrations: Sequence[Migration] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1


def fingerprint(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of a JSON configuration and its tensors; the same on every device."""
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        digest.update(f"{name}:{tensor.dtype}:{tuple(tensor.shape)}".encode())
        digest.update(_packed(tensor).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save(path: PathLike, form: Format, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file whose `cwtorch` metadata entry holds kind, version, config and checksum."""
    import safetensors.torch

    # The checksum must cover the configuration as it will be read back: lists for tuples, text for keys.
    config = json.loads(json.dumps(config))
    header = {"kind": form.kind, "version": form.version, "config": config, "sha256": fingerprint(config, tensors)}
    packed = {name: _packed(tensor.detach().cpu()) for name, tensor in tensors.items()}
    with atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(packed, {"cwtorch": json.dumps(header)}))


def load(path: PathLike, form: Format) -> State:
    """Read what `save` wrote, on the CPU, and bring it up to the current version.

    Raises:
        InputError: the file is damaged, holds another kind of object, or has a newer format.
    """
    import safetensors

    kind, version = form.kind, form.version
    remedy = f"Pass a file that was saved from a cwtorch {kind}, or restore this one from a copy."
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}. {remedy}")
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            header = json.loads((file.metadata() or {})["cwtorch"])
            # Cloned, so that nothing stays mapped to a file that may later be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        found, written, config, checksum = (header[key] for key in ("kind", "version", "config", "sha256"))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or not a cwtorch file ({error}). {remedy}") from error
    if found != kind:
        raise InputError(f"{path} holds a saved {found}. {remedy}")
    if type(written) is not int or written < 1:
        raise InputError(f"{path} is damaged: its format version is {written!r}. {remedy}")
    if written > version:
        raise InputError(f"{path} has format version {written}, and this is {version}. Upgrade cwtorch.")
    if checksum != fingerprint(config, tensors):
        raise InputError(f"{path} is damaged: its contents do not match their checksum. {remedy}")
    for migrate in form.migrations[written - 1 :]:
        config, tensors = migrate(config, tensors)
    return config, tensors


def _packed(tensor: Tensor) -> Tensor:
    """A row-major copy that shares no memory, as safetensors requires."""
    return tensor.clone(memory_format=torch.contiguous_format)
