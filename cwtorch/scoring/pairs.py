"""Pairs of image files as a Dataset."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from cwtorch.atlas.base import Range
from cwtorch.audit.images import checked_range
from cwtorch.errors import InputError
from cwtorch.scoring import decoding, listing
from cwtorch.scoring.listing import TAGS, WITNESS
from cwtorch.storage import PathLike

PIE_SIDE = 512
LOCATIONS = ("pairs", "edits", "masks", "labels")
"""The arguments of `Pairs` that are paths."""


class Pairs(Dataset[dict[str, Any]]):
    """Image files on disk. An item has `id`, `source` and `edited` (C,H,W), as uint8 or uint16.

    Where the listing has them, it also has `free`, `labels`, `witnesses`, `action`, `unit` and `group`.

    Args:
        pairs: a folder of sources; a CSV, JSONL or Parquet manifest, or a folder of Parquet shards; or PIE-Bench's
            `mapping_file.json`.
        edits: the folder of edits, after a folder of sources or a mapping file.
        masks, labels: more folders, matched by stem like the first two.
        columns: a manifest's own names for fields, such as `{"edited": "target_img"}`.
        mask_marks: the colour of the edited area in masks: "white", "black" or "alpha". Masks need it.
        resize: whether to resize a pair's other files to the size of its edit, rather than refuse the pair.
        value_range: black and white in 16-bit files, such as (0, 4095).

    Raises:
        InputError: the listing cannot be used. A file that cannot be read raises it when its item is read.
    """

    def __init__(
        self,
        pairs: PathLike,
        edits: PathLike | None = None,
        *,
        masks: PathLike | None = None,
        labels: PathLike | None = None,
        columns: Mapping[str, str] | None = None,
        mask_marks: str | None = None,
        resize: bool = False,
        value_range: Range | None = None,
    ) -> None:
        paths = dict(zip(LOCATIONS, (pairs, edits, masks, labels), strict=True))
        self.locations = {name: os.path.abspath(path) for name, path in paths.items() if path is not None}
        self.columns, self.mask_marks, self.resize = dict(columns or {}), mask_marks, bool(resize)
        self.value_range = None if value_range is None else checked_range(value_range)
        self._listing = found = _list({name: Path(path) for name, path in paths.items() if path is not None}, columns)
        self._files = [name for name in found.cells if name not in TAGS]
        self._tags = [name for name in TAGS if name in found.cells]
        self.witness_names = tuple(name.removeprefix(WITNESS) for name in self._files if name.startswith(WITNESS))
        self.ignored_columns, self.has_labels = tuple(found.ignored), "labels" in found.cells
        self._check_marks()

    def _check_marks(self) -> None:
        found, marks = self._listing, self.mask_marks
        if marks not in (None, *decoding.MARKS):
            raise InputError(f"mask_marks was {marks!r}. Pass the colour of the edited area: white, black or alpha.")
        if found.runs:
            if marks not in (None, "white"):
                raise InputError("PIE-Bench's runs mark the edit themselves. Leave out --mask-marks.")
        elif marks is None and "mask" in found.cells:
            raise InputError(
                "these pairs have masks, and masks come in both polarities. Give the colour of the edited area "
                "with --mask-marks white, black or alpha (mask_marks= in Python)."
            )
        elif marks is not None and "mask" not in found.cells:
            others = f" Unused columns: {', '.join(map(repr, found.ignored[:30]))}." if found.ignored else ""
            raise InputError(
                f"--mask-marks is {marks}, but there are no masks. Pass --masks FOLDER, or map a manifest's "
                f"column with --column mask=NAME.{others}"
            )

    def __len__(self) -> int:
        return len(self._listing.cells["id"])

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that are not paths."""
        return {name: getattr(self, name) for name in ("columns", "mask_marks", "resize", "value_range")}

    def fingerprint(self) -> str:
        """A hash of the listing and of how files are read. It does not change when the folders move."""
        digest = hashlib.sha256(json.dumps([self.mask_marks, self.resize, self.value_range]).encode())
        for name, cells in sorted(self._listing.cells.items()):
            for start in range(0, len(cells), 4096):
                digest.update(json.dumps([name, cells[start : start + 4096].to_pylist()]).encode())
        return digest.hexdigest()

    def distinct(self, tag: str) -> list[str]:
        """The values that `action`, `unit` or `group` takes."""
        return self._listing.cells[tag].unique().to_pylist() if tag in self._tags else []

    def tags(self, index: int) -> dict[str, str | None]:
        """The text of a pair, which needs no file: `id`, and any of `action`, `unit` and `group`."""
        return {name: self._listing.cells[name][index].as_py() or None for name in self._tags}

    def stamp(self, index: int) -> int:
        """A checksum of the size and modification time of a pair's files, or of its embedded bytes."""
        checksum = 0
        for name in self._files:
            try:
                cell = self._cell(name, index)
                if isinstance(cell, str) and name in self._listing.roots:
                    found = os.stat(self._path(name, cell))
                    cell = b"%d %d" % (found.st_size, found.st_mtime_ns)
            except (OSError, ValueError):
                cell = None
            checksum = zlib.crc32(cell if isinstance(cell, bytes) else b"-", checksum)
        return checksum

    def _cell(self, name: str, index: int) -> bytes | str | None:
        embedded = self._listing.embedded
        if embedded is not None and name in embedded.columns:
            return embedded.cell(name, index)
        path: str | None = self._listing.cells[name][index].as_py()
        return path

    def _path(self, name: str, cell: str) -> str:
        return cell if os.path.isabs(cell) else f"{self._listing.roots[name]}{os.sep}{cell}"

    def _decode(self, name: str, cell: bytes | str | None) -> Tensor:
        if name == "mask" and self._listing.runs:
            return _from_runs(str(cell))
        if not cell:
            raise InputError(f"this pair has no {name} file.")
        try:
            data = bytearray(cell) if isinstance(cell, bytes) else decoding.read_file(self._path(name, cell))
            if name == "mask":
                return decoding.mask(data, str(self.mask_marks))
            return decoding.labels(data) if name == "labels" else decoding.image(data)
        except (OSError, ValueError, RuntimeError) as error:
            # The decoder's messages start with a place in its own source code.
            cause = getattr(error, "strerror", None) or re.sub(r"^\w+, \S+:\d+, ", "", str(error))
            raise InputError(f"cannot read {name}{f' {cell!r}' * isinstance(cell, str)}: {cause}") from error

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        files = {}
        for name in self._files:
            if (cell := self._cell(name, index)) is not None or name != "mask":
                files[name] = self._decode(name, cell)
        shape = files["edited"].shape
        if any(pixels.shape != shape and pixels.shape != shape[1:] for pixels in files.values()):
            self._align(files)
        if "mask" in files:
            files["free"] = files.pop("mask")
        if witnesses := [files.pop(WITNESS + name) for name in self.witness_names]:
            if len({each.dtype for each in witnesses}) > 1:
                raise InputError("its witnesses mix 8-bit and 16-bit files. Save them alike.")
            files["witnesses"] = torch.stack(witnesses)
        return {**self.tags(index), **files}

    def _align(self, files: dict[str, Tensor]) -> None:
        """Bring a pair's files to the edit's size, and to RGB if any has colour."""
        height, width = files["edited"].shape[1:]
        colour = any(pixels.dim() == 3 and pixels.shape[0] == 3 for pixels in files.values())
        for name, pixels in files.items():
            if pixels.shape[-2:] != (height, width):
                if not self.resize:
                    raise InputError(
                        f"{name} is {pixels.shape[-1]}×{pixels.shape[-2]} and edited is {width}×{height}. "
                        "Pass --resize to bring everything to the edit's size."
                    )
                files[name] = pixels = decoding.resized(pixels, (height, width))
            if colour and pixels.dim() == 3 and pixels.shape[0] == 1:
                files[name] = pixels.expand(3, -1, -1)


def _list(paths: dict[str, Path], columns: Mapping[str, str] | None) -> listing.Listing:
    first, extras = paths["pairs"], paths.keys() & {"masks", "labels"}
    if not first.exists():
        raise FileNotFoundError(f"there is no file or folder {first}.")
    folders, mapping = first.is_dir() and "edits" in paths, first.is_file() and first.suffix.lower() == ".json"
    if extras and not folders:
        raise InputError(f"--{min(extras)} goes with two folders. A manifest names such files in a column.")
    if columns and (folders or mapping):
        raise InputError("--column maps the columns of a manifest, and these pairs have none. Leave it out.")
    if folders:
        fields = dict(zip(LOCATIONS, listing.IMAGES, strict=True))
        return listing.from_folders({fields[name]: path for name, path in paths.items()})
    if mapping != ("edits" in paths):
        raise InputError(
            f"{first} was given with{'out' * mapping} a folder of edits. Pass two folders, or PIE-Bench's "
            "mapping_file.json and a folder, or one CSV, JSONL or Parquet manifest."
        )
    return listing.from_pie_bench(first, paths["edits"]) if mapping else listing.from_manifest(first, columns or {})


def _from_runs(text: str) -> Tensor:
    """PIE-Bench's mask: pairs of start and length, from 0, in reading order."""
    numbers = text.split()
    if len(numbers) % 2 or not all(map(str.isdecimal, numbers)):
        raise InputError("its mask is not a list of starts and lengths.")
    flags = np.zeros(PIE_SIDE * PIE_SIDE, bool)
    for start, length in zip(map(int, numbers[::2]), map(int, numbers[1::2]), strict=True):
        flags[start : start + length] = True
    return torch.from_numpy(flags.reshape(PIE_SIDE, PIE_SIDE))
