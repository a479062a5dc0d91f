"""Which files make up each pair: from two folders, a manifest, or PIE-Bench's mapping file."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa

from cwtorch.errors import InputError
from cwtorch.io import tables
from cwtorch.io.images import pillow_suffixes
from cwtorch.io.run_files import PICTURES, is_run_file
from cwtorch.scoring.embedded import Embedded

IMAGES = ("source", "edited", "mask", "labels")
TAGS = ("id", "action", "unit", "group")
WITNESS = "witness_"
_USUAL = frozenset(("png", "jpg", "jpeg", "jfif", "webp", "gif", "avif", "heic", "heif", "bmp", "tif", "tiff"))
_UNREADABLE = frozenset(("jxl", "exr", "dcm"))
"""Pictures with no decoder. They are listed, so that they count against a gate as errors."""
_LITTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini", re.IGNORECASE)
"""What macOS and Windows leave in any folder."""
_PARQUET = (".parquet", ".pq")
_PIE_PROMPTS = ("original_prompt", "editing_prompt", "editing_instruction", "blended_word")


@dataclass
class Listing:
    """Columns of text, one row per pair. They are Arrow arrays, which forked workers share without copying.

    A path is relative to its field's root. It is `""` where a file is missing, and None where none is needed.
    """

    cells: dict[str, pa.Array]
    roots: dict[str, str]
    embedded: Embedded | None = None
    runs: bool = False
    """Whether `mask` holds PIE-Bench's starts and lengths, not paths."""
    ignored: list[str] = field(default_factory=list)
    """Columns of the manifest that an audit does not use."""
    extras: dict[str, pa.Array] = field(default_factory=dict)
    """Those of them that hold text or numbers, by label."""
    skipped: list[str] = field(default_factory=list)
    """Absolute paths of the files in the folders that were not taken."""


def _arrays(cells: Mapping[str, Iterable[str | None]]) -> dict[str, pa.Array]:
    return {name: pa.array(list(values), pa.large_string()) for name, values in cells.items()}


def _stem(path: str) -> str:
    return unicodedata.normalize("NFC", path.rpartition(".")[0])  # macOS decomposes accents in file names


def _suffix(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return suffix.lower() if dot else ""


def _printable(path: str) -> str:
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def _files_in(folder: Path) -> Iterator[tuple[str, str]]:
    """The relative paths at any depth, and their suffixes. A hidden file has none; a hidden folder is one such file."""
    pending: list[tuple[str, tuple[Path, ...]]] = [("", (folder.resolve(),))]
    while pending:
        prefix, ancestors = pending.pop()
        may_be_drawn = os.path.basename(os.path.abspath(folder / prefix)) == PICTURES  # by a run, for its report
        with os.scandir(folder / prefix) as entries:
            for entry in entries:
                name = entry.name
                hidden = name.startswith(".")
                if not hidden and entry.is_dir():
                    if (real := Path(entry.path).resolve()) not in ancestors:
                        pending.append((f"{prefix}{name}/", (*ancestors, real)))
                    continue
                suffix = "" if hidden else _suffix(name)
                if (suffix in _USUAL and not may_be_drawn) or not (_LITTER.fullmatch(name) or is_run_file(entry.path)):
                    yield _printable(prefix + name), suffix


def _images_in(folder: Path, skipped: list[str]) -> dict[str, str]:
    """Image files by their path without its suffix. The other files are added to `skipped`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Pass two folders of images, or one manifest.")
    usual: dict[str, str] = {}
    rare: list[str] = []
    others: list[str] = []

    def add(found: dict[str, str], path: str) -> None:
        if (other := found.setdefault(stem := _stem(path), path)) != path:
            raise InputError(f"{other!r} and {path!r} in {folder} share the id {stem!r}. Rename one.")

    for path, suffix in _files_in(folder):
        if suffix in _USUAL:
            add(usual, path)
        else:
            (rare if suffix in _UNREADABLE or suffix in pillow_suffixes() else others).append(path)
    found = dict(usual)
    for path in rare:
        if _stem(path) in usual:  # such as the PSD or DICOM file that a PNG was exported from
            others.append(path)
        else:
            add(found, path)
    if not found:
        raise InputError(f"{folder} holds no images. Pass a folder of PNG, JPEG, TIFF or other image files.")
    skipped += [os.path.join(_printable(os.path.abspath(folder)), path) for path in sorted(others)]
    return found


def from_folders(folders: Mapping[str, Path]) -> Listing:
    """Match files by stem. A source or an edit with no partner is listed too."""
    if folders["source"].resolve() == folders["edited"].resolve():
        raise InputError(f"the sources and the edits are both {folders['source']}. Pass two different folders.")
    skipped: list[str] = []
    files = {name: _images_in(folder, skipped) for name, folder in folders.items()}
    if not files["source"].keys() & files["edited"].keys():
        first, second = (min(files[name].values()) for name in ("source", "edited"))
        raise InputError(
            f"no file in {folders['source']} (such as {first!r}) has the stem of one in {folders['edited']} "
            f"(such as {second!r}). Give partners the same name, or list them in a manifest."
        )
    return _matched(files, folders, skipped)


def _matched(files: Mapping[str, dict[str, str]], folders: Mapping[str, Path], skipped: list[str]) -> Listing:
    ids = sorted(files["source"].keys() | files["edited"].keys())
    cells = {"id": ids} | {name: [found.get(each, "") for each in ids] for name, found in files.items()}
    roots = {name: os.path.abspath(folder) for name, folder in folders.items()}
    return Listing(_arrays(cells), roots, skipped=skipped)


def from_sources(folder: Path, *, masks: Path | None, labels: Path | None) -> Listing:
    """Each source is listed as its own edit."""
    skipped: list[str] = []
    folders = {name: each for name, each in (("source", folder), ("mask", masks), ("labels", labels)) if each}
    files = {name: _images_in(each, skipped) for name, each in folders.items()}
    files["edited"], folders["edited"] = files["source"], folder
    return _matched(files, folders, skipped)


def has_shards(folder: Path) -> bool:
    return any(file.suffix.lower() in _PARQUET and not is_run_file(file) for file in folder.glob("[!.]*"))


def from_pie_bench(mapping: Path, edits: Path) -> Listing:
    """Sources lie in `annotation_images` beside the mapping. Edits have their paths, or are named by id."""
    remedy = "A .json file must be PIE-Bench's mapping_file.json; save other manifests as JSON Lines (.jsonl)."

    names: list[str] = []

    def noted(members: list[tuple[str, object]]) -> dict[str, object]:
        names[:] = [name for name, _ in members]  # the outermost object comes last
        return dict(members)

    try:
        entries = json.loads(mapping.read_text(encoding="utf-8-sig"), object_pairs_hook=noted)
        sources = [str(entry["image_path"]) for entry in entries.values()]
        masks = [entry["mask"] for entry in entries.values()]
        runs = [each if isinstance(each, str) else " ".join(map(str, each)) for each in masks]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{mapping} cannot be read ({type(error).__name__}: {error}). {remedy}") from error
    if not entries:
        raise InputError(f"{mapping} lists no pairs. {remedy}")
    _refuse_duplicates(pd.Series(names, range(1, len(names) + 1)), mapping)
    skipped: list[str] = []
    files = _images_in(edits, skipped)
    cells = {
        "id": list(entries),
        "source": sources,
        "edited": [files.get(_stem(path)) or files.get(name, "") for name, path in zip(entries, sources, strict=True)],
        "mask": runs,
        "group": [str(entry.get("editing_type_id", "")) for entry in entries.values()],
    }
    roots = {"source": os.path.abspath(mapping.parent / "annotation_images"), "edited": os.path.abspath(edits)}
    prompts = {name: [str(entry.get(name) or "") for entry in entries.values()] for name in _PIE_PROMPTS}
    extras = _arrays({name: texts for name, texts in prompts.items() if any(texts)})
    return Listing(_arrays(cells), roots, runs=True, extras=extras, skipped=skipped)


def _refuse_duplicates(ids: "pd.Series[str]", where: object) -> None:
    if not ids.is_unique:
        repeated = ids[ids == ids[ids.duplicated()].iloc[0]]
        raise InputError(f"{where} has a duplicate id, in {tables.some_rows(repeated)}. Give each pair its own id.")


def _one_spelling(texts: "pd.Series[str]") -> "pd.Series[str]":
    """Each label as it was first typed, since one unit that is written as 12 and as 12.0 would count as two.

    These are identifiers, so they match less freely than `labels.spelling`: `a` and `A`, or 007 and 7, stay apart.
    """
    texts = texts.str.normalize("NFC").str.replace("[\\s\u00a0]+", " ", regex=True)
    keys = texts.str.normalize("NFKC").str.replace(r"^([0-9]+)\.0$", r"\1", regex=True)
    return texts.groupby(keys).transform("first")


def _chosen(table: pd.DataFrame, columns: Mapping[str, str]) -> dict[str, str]:
    """The label of the column behind each field. A column that is mapped to one field is not guessed for another."""
    chosen = {name: str(tables.column(table, label).name) for name, label in columns.items()}
    taken = set(chosen.values())
    for name in (*IMAGES, *TAGS):
        label = None if name in chosen else tables.find_column(table, name)
        if label is not None and (label not in taken or name in ("source", "edited", "id")):
            chosen[name] = label
    for label in table.columns:
        if label not in taken and (match := re.fullmatch(r"(?i)witness[\s_:-]*(\d+|(?<=[\s_:-]).+)", label)):
            tables.column(table, label)  # refuses a label that stands twice
            chosen.setdefault(WITNESS + match[1], label)
    return chosen


def _extras(table: pd.DataFrame, labels: Iterable[str]) -> dict[str, pa.Array]:
    """The columns of these labels. One that stands twice gets a number, as in pandas: `note`, `note.1`."""
    wanted, extras = set(filter(None, labels)), {}
    for place, label in enumerate(table.columns):
        if label in wanted:
            name, repeats = label, 0
            while name in extras or (repeats and name in table.columns):
                repeats += 1
                name = f"{label}.{repeats}"
            extras[name] = pa.array(table.iloc[:, place].to_numpy(object), pa.large_string())
    return extras


def _table(files: Sequence[Path], columns: Mapping[str, str]) -> tuple[pd.DataFrame, list[int]]:
    """The rows of all `files`, and how many each has."""
    required = [columns.get(name, name) for name in ("source", "edited")]
    try:
        parts = [tables.read_table(file, required) for file in files]
    except tables.MissingColumnError as error:
        raise InputError(f'{error} Map a column, as in columns={{"edited": "NAME"}}.') from error
    for file, part in zip(files, parts, strict=True):
        if list(part.columns) != list(parts[0].columns):
            raise InputError(f"{file} and {files[0]} have different columns. Keep one data set in a folder.")
    table = parts[0]
    if len(parts) > 1:
        table = pd.concat(parts).set_axis(range(1, sum(map(len, parts)) + 1))
        table.attrs = parts[0].attrs
    return table, [len(part) for part in parts]


def from_manifest(path: Path, columns: Mapping[str, str]) -> Listing:
    """A table, or a folder of Parquet shards. `columns` maps fields to the table's own names for them."""
    for name in columns:
        if name not in (*IMAGES, *TAGS) and not name.startswith(WITNESS):
            raise InputError(f"columns maps {name!r}. Map any of {', '.join((*IMAGES, *TAGS))} or {WITNESS}NAME.")
    files, skipped = [path], []
    if path.is_dir():
        own = sorted(file for file in path.glob("[!.]*") if file.is_file() and not is_run_file(file))
        files = [file for file in own if file.suffix.lower() in _PARQUET]
        skipped = [_printable(os.path.abspath(file)) for file in own if file.suffix.lower() not in _PARQUET]
        if not files:
            raise InputError(f"{path} is one folder. Pass the folder of edits after it, or pass a manifest.")
    table, lengths = _table(files, columns)
    chosen, binary = _chosen(table, columns), table.attrs.get("binary", ())
    embedded = {name: label for name, label in chosen.items() if label in binary and name not in TAGS}
    cells: dict[str, pa.Array] = {}
    for name, label in chosen.items():
        texts = table[label]
        if name not in TAGS:
            texts = texts.str.replace("\\", "/")  # as Windows writes paths
        elif name in ("unit", "group"):
            texts = _one_spelling(texts.mask(tables.missing(texts), "") if name == "unit" else texts)
        absent = tables.missing(texts) if name == "mask" else None
        cells[name] = pa.array(texts.to_numpy(object), pa.large_string(), mask=absent)

    numbers = pd.Series(range(len(table)), table.index).astype(str)
    ids = table[chosen["id"]] if "id" in chosen else numbers if "edited" in embedded else table[chosen["edited"]]
    if "id" not in chosen:
        ids = ids.str.replace("\\", "/").where(ids != "", numbers)
    elif (ids == "").any():
        raise InputError(f"{path} has no id in {tables.some_rows(ids[ids == ''])}. Give each pair its own id.")
    _refuse_duplicates(ids, path)
    cells["id"] = pa.array(ids.to_numpy(object), pa.large_string())
    ignored = [label for label in table.columns if label not in chosen.values()]
    return Listing(
        cells,
        dict.fromkeys(cells.keys() - TAGS, os.path.abspath(files[0].parent)),
        Embedded(files, lengths, embedded) if embedded else None,
        ignored=ignored,
        extras=_extras(table, (label for label in ignored if label not in binary)),
        skipped=skipped,
    )
