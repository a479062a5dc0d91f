"""Pairs of image files as a Dataset."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import torch
from torch import Tensor
from torch.utils.data import Dataset

from cwtorch.atlas.base import Range
from cwtorch.audit.images import checked_range
from cwtorch.errors import InputError
from cwtorch.io import images, jpeg, masks, sizes
from cwtorch.io.outputs import PathLike
from cwtorch.scoring import listing
from cwtorch.scoring.listing import TAGS, WITNESS
from cwtorch.wording import first_few

LOCATIONS = ("pairs", "edits", "masks", "labels")
"""The arguments of `Pairs` that are paths."""


class JpegPair(NamedTuple):
    """A source and an edit of one `shape`, left for the device to decode."""

    source: bytearray
    edited: bytearray
    shape: jpeg.Shape


class Pairs(Dataset[dict[str, Any]]):
    """Image files on disk. An item has `id`, `source` and `edited` (C,H,W), in the numbers that the files store.

    Where the listing has them, it also has `free`, `labels`, `witnesses`, `action`, `unit` and `group`. With `resize`,
    it has `resize`, the name of the stretch or crop ("" if none was needed), and `kept`, the share of the source left.

    Args:
        pairs: a folder of sources; a CSV, JSONL or Parquet manifest, or a folder of Parquet shards; or PIE-Bench's
            `mapping_file.json`.
        edits: the folder of edits, after a folder of sources or a mapping file.
        masks, labels: more folders, matched by stem like the first two.
        columns: a manifest's own names for fields, such as `{"edited": "target_img"}`.
        mask_marks: the colour of the edited area in masks: "white", "black" or "alpha". Masks need it.
        resize: whether to stretch or crop a pair's other files to the size of its edit, rather than refuse the pair.
        value_range: black and white in files of more than 8 bits, such as (0, 4095).

    Attributes:
        extra_columns: the labels of the manifest's other columns, whose text a run keeps in its rows.
        skipped: the absolute paths of the files in the folders that were not taken as images.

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
        self._listing = found = self._listed(
            {name: Path(path) for name, path in paths.items() if path is not None}, columns
        )
        self._files = [name for name in found.cells if name not in TAGS]
        self._tags = [name for name in TAGS if name in found.cells]
        self.witness_names = tuple(name.removeprefix(WITNESS) for name in self._files if name.startswith(WITNESS))
        self.ignored_columns, self.has_labels = tuple(found.ignored), "labels" in found.cells
        self.has_masks = "mask" in found.cells
        self.skipped, self.extra_columns = tuple(found.skipped), tuple(found.extras)
        self._last_source: tuple[int, int] | None = None
        self._last_row: tuple[int | None, dict[str, str | None]] = None, {}
        self._check_marks()

    def _listed(self, paths: dict[str, Path], columns: Mapping[str, str] | None) -> listing.Listing:
        return _list(paths, columns)

    def _check_marks(self) -> None:
        found, marks = self._listing, self.mask_marks
        if marks not in (None, *masks.MARKS):
            raise InputError(f"mask_marks= was {marks!r}. Pass the colour of the edited area: white, black or alpha.")
        if found.runs:
            if marks not in (None, "white"):
                raise InputError("PIE-Bench's runs mark the edit themselves. Leave out mask_marks=.")
        elif marks is None and "mask" in found.cells:
            raise InputError(
                "these pairs have masks, and masks come in both polarities. Give the colour of the edited area "
                "with mask_marks= white, black or alpha."
            )
        elif marks is not None and "mask" not in found.cells:
            others = f" Unused columns: {first_few(found.ignored, 30)}." if found.ignored else ""
            raise InputError(
                f"mask_marks= was {marks}, but there are no masks. Pass masks=FOLDER, or map a manifest's "
                f'column with columns={{"mask": "NAME"}}.{others}'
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
        for name, cells in (*sorted(self._listing.cells.items()), *self._listing.extras.items()):
            for start in range(0, len(cells), 4096):
                digest.update(json.dumps([name, cells[start : start + 4096].to_pylist()]).encode())
        return digest.hexdigest()

    def distinct(self, tag: str) -> list[str]:
        """The values that `action`, `unit` or `group` takes."""
        return self._listing.cells[tag].unique().to_pylist() if tag in self._tags else []

    def tags(self, index: int) -> dict[str, str | None]:
        """The text of a pair, which needs no file: `id`, and any of `action`, `unit` and `group`."""
        row = self._row(index)
        return {name: row[name] or None for name in self._tags}

    def extras(self, index: int) -> dict[str, str | None]:
        """The text of a pair in each of `extra_columns`."""
        return {label: cells[index].as_py() or None for label, cells in self._listing.extras.items()}

    def source_paths(self) -> list[str | None]:
        """The absolute path of each pair's source. None where it has none, or its bytes are embedded."""
        cells, embedded = self._listing.cells, self._listing.embedded
        if "source" not in cells or (embedded is not None and "source" in embedded.columns):
            return [None] * len(self)
        return [os.path.normpath(self._path("source", cell)) if cell else None for cell in cells["source"].to_pylist()]

    def source_checksum(self, index: int) -> int | None:
        """The CRC-32 of the source's file or embedded bytes, or None if they cannot be read.

        Straight after the pair was read, it is of the bytes that were decoded, and the file is not opened again.
        """
        last, self._last_source = self._last_source, None
        if last is not None and last[0] == index:
            return last[1]
        try:
            return zlib.crc32(self._stored_bytes("source", cell)) if (cell := self._cell("source", index)) else None
        except (OSError, ValueError):
            return None

    def _row(self, index: int) -> dict[str, str | None]:
        """The last row is kept: a pair's tags, stamp and files are read in turn, and Arrow is slow to give one cell."""
        if (last := self._last_row)[0] != index:
            self._last_row = last = index, {name: cells[index].as_py() for name, cells in self._listing.cells.items()}
        return last[1]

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
        return self._row(index)[name]

    def _path(self, name: str, cell: str) -> str:
        root = (
            ""
            if cell.startswith("/") or (os.name == "nt" and os.path.isabs(cell))
            else f"{self._listing.roots[name]}{os.sep}"
        )
        if cell.isascii():
            return root + cell
        # macOS decomposes accents, so a manifest and its files may spell a name differently.
        spellings = (root + each for each in (cell, normalize("NFC", cell), normalize("NFD", cell)))
        return next(filter(os.path.exists, spellings), root + cell)

    def _stored_bytes(self, name: str, cell: bytes | str) -> bytearray:
        return bytearray(cell) if isinstance(cell, bytes) else images.read_file(self._path(name, cell))

    def _bytes(self, name: str, cell: bytes | str, index: int) -> bytearray:
        data = self._stored_bytes(name, cell)
        if name == "source":
            self._last_source = index, zlib.crc32(data)
        return data

    def _decode(self, name: str, cell: bytes | str | None, index: int) -> Tensor:
        if name == "mask" and self._listing.runs:
            return masks.from_runs(str(cell))
        if not cell:
            raise InputError(f"this pair has no {name} file.")
        try:
            data = self._bytes(name, cell, index)
            if name == "mask":
                return masks.mask(data, str(self.mask_marks))
            return images.labels(data) if name == "labels" else images.image(data)
        except MemoryError:
            raise
        except Exception as error:  # on a damaged file, Pillow's plugins raise all kinds
            # torchcodec's messages start with a place in its own source code.
            cause = getattr(error, "strerror", None) or re.sub(r"^\w+, \S+:\d+, ", "", str(error))
            file = f"{name} {cell!r}" if isinstance(cell, str) else name
            raise InputError(f"cannot read {file}: {cause}") from error

    def _decoded(self, names: Iterable[str], index: int) -> dict[str, Tensor]:
        files = {}
        for name in names:
            if (cell := self._cell(name, index)) is not None or name != "mask":
                files[name] = self._decode(name, cell, index)
        return files

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        files = self._decoded(self._files, index)
        if self._listing.runs:
            files["edited"] = sizes.last_panel(files["edited"])
        shape, geometry = files["edited"].shape, None
        if {pixels.shape for pixels in files.values()} - {shape, shape[1:]}:
            geometry = self._align(files)
        if "mask" in files:
            files["free"] = files.pop("mask")
        if witnesses := [files.pop(WITNESS + name) for name in self.witness_names]:
            if len({each.dtype for each in witnesses}) > 1:
                raise InputError("its witnesses mix 8-bit and 16-bit files. Save them alike.")
            files["witnesses"] = torch.stack(witnesses)
        item: dict[str, Any] = {**self.tags(index), **files}
        if self.resize:
            item["resize"], item["kept"] = ("", 1.0) if geometry is None else (geometry.name, geometry.kept)
        return item

    def encoded(self, index: int) -> dict[str, Any] | None:
        """An item with a `JpegPair` under `jpegs` in place of its images. None if the host must decode the pair.

        Source and edit go the same way, so that the difference between two decoders is never taken for an edit.
        """
        if type(self).__getitem__ is not Pairs.__getitem__:  # a subclass may change the pixels
            return None
        if self.witness_names or not (edited := self._jpeg("edited", index)):
            return None
        if not (source := self._jpeg("source", index)) or (shape := source[1]) != edited[1]:
            return None
        maps = self._decoded((name for name in self._files if name in ("mask", "labels")), index)
        if any(each.shape != shape[1:] for each in maps.values()):
            return None
        jpegs = JpegPair(source[0], edited[0], shape)
        return {**self.tags(index), "jpegs": jpegs, "free": maps.get("mask"), "labels": maps.get("labels")}

    def _jpeg(self, name: str, index: int) -> tuple[bytearray, jpeg.Shape] | None:
        try:
            data = self._bytes(name, cell, index) if (cell := self._cell(name, index)) else bytearray()
        except (OSError, ValueError):  # decoding on the host will give the cause
            return None
        return (data, shape) if (shape := jpeg.plain_shape(data)) else None

    def _align(self, files: dict[str, Tensor]) -> sizes.Geometry | None:
        """Bring a pair's files to the edit's size, and to RGB if any has colour."""
        size, geometry = sizes.size_of(files["edited"]), None
        if others := {name: pixels for name, pixels in files.items() if sizes.size_of(pixels) != size}:
            if not self.resize:
                name, pixels = next(iter(others.items()))
                raise InputError(
                    f"{name} is {pixels.shape[-1]}×{pixels.shape[-2]} and edited is {size[1]}×{size[0]}. "
                    "Pass resize=True to bring everything to the edit's size."
                )
            geometry = sizes.stretch(size)
            if pictures := [pixels for pixels in others.values() if pixels.dim() == 3]:
                for picture in pictures:
                    sizes.check_not_thumbnail(sizes.size_of(picture), size)
                alike = [each for each in pictures if sizes.size_of(each) == sizes.size_of(pictures[0])]
                geometry = sizes.best_geometry(alike, files["edited"], files.get("mask"))
            files |= {name: geometry.applied(pixels) for name, pixels in others.items()}
        if any(pixels.dim() == 3 and pixels.shape[0] == 3 for pixels in files.values()):
            files |= {name: pixels.expand(3, -1, -1) for name, pixels in files.items() if pixels.dim() == 3}
        return geometry


def _list(paths: dict[str, Path], columns: Mapping[str, str] | None) -> listing.Listing:
    first, extras = paths["pairs"], paths.keys() & {"masks", "labels"}
    if not first.exists():
        raise FileNotFoundError(f"there is no file or folder {first}.")
    folders, mapping = first.is_dir() and "edits" in paths, first.is_file() and first.suffix.lower() == ".json"
    if extras and not folders:
        raise InputError(f"{min(extras)}=FOLDER goes with two folders. A manifest names such files in a column.")
    if columns and (folders or mapping):
        raise InputError("columns= maps the columns of a manifest, and these pairs have none. Leave it out.")
    if folders:
        fields = dict(zip(LOCATIONS, listing.IMAGES, strict=True))
        return listing.from_folders({fields[name]: path for name, path in paths.items()})
    if mapping != ("edits" in paths):
        raise InputError(
            f"{first} was given {'without' if mapping else 'with'} a folder of edits. Pass two folders, or PIE-Bench's "
            "mapping_file.json and a folder, or one CSV, JSONL or Parquet manifest."
        )
    return listing.from_pie_bench(first, paths["edits"]) if mapping else listing.from_manifest(first, columns or {})
