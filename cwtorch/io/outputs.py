"""Writing files: whole or not at all, and never over one that cwtorch did not write."""

import hashlib
import mmap
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from cwtorch.errors import InputError
from cwtorch.io.run_files import is_run_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]
Recogniser = Callable[[Path], bool]
"""Says whether an existing file is an earlier output of the kind that is about to be written."""

SEAL_NAME, BLANK_SEAL = "cwtorch-sha256:", "cwtorch-sha256:" + "0" * 64
_FIGURE_MARK = "Drawn by cwtorch"


@contextmanager
def atomic(path: PathLike, replace: bool = True) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write; it becomes `path` only once it is whole and on disk.

    Without `replace`, the first of several processes that write `path` wins.
    """
    target = Path(path)
    _check_folder(target)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if not replace:
            with suppress(OSError):  # the target exists, or the file system has no hard links
                os.link(draft, target)
        if replace or not target.exists():
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _check_folder(target: Path) -> None:
    if not target.parent.is_dir():
        raise InputError(f"cannot write {target}: the folder {target.parent} does not exist. Create it first.")


def check_replaceable(path: Path, is_ours: Recogniser) -> None:
    """Refuse `path` unless it is free, an empty file, or a file that `is_ours`."""
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise InputError(
            f"{path} exists, and is not an earlier output of this kind as cwtorch wrote it, so it is left alone. "
            "Move or delete it, or write elsewhere."
        )


def check_output(
    path: PathLike, is_ours: Recogniser, *, inputs: Iterable[PathLike | None] = (), planned: Path | None = None
) -> Path:
    """Refuse an output that cannot be written or would cost a file. Call it before the work.

    Args:
        inputs: files that the command reads, and its other outputs.
        planned: a result folder that will be made before the output is written.

    Returns:
        The file to write, which is the target if `path` is a link.
    """
    given, real = Path(path), Path(os.path.realpath(path))
    if any(other is not None and Path(os.path.realpath(other)) == real for other in inputs):
        raise InputError(f"{given} is also an input, or another output. Choose another name.")
    if is_run_file(given, planned) or is_run_file(real, planned):
        raise InputError(f"{given} is a file of a result folder. Choose another name.")
    if planned is not None and Path(os.path.realpath(planned)).is_relative_to(real):
        raise InputError(f"{given} is needed as a folder for the results. Choose another name.")
    check_replaceable(given, is_ours)
    target = real if given.is_symlink() else given
    if planned is None or not Path(os.path.realpath(planned)).is_relative_to(real.parent):
        _check_folder(target)
    return target


@contextmanager
def replacing(path: PathLike, is_ours: Recogniser) -> Iterator[Path]:
    """`atomic`, after `check_output`."""
    with atomic(check_output(path, is_ours)) as draft:
        yield draft


def starts_with(*heads: bytes) -> Recogniser:
    """Recognises files that begin with one of `heads`, such as the header of a table."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(max(map(len, heads))).startswith(heads)

    return is_ours


def contains(mark: bytes) -> Recogniser:
    """Recognises files that hold `mark`, as in their metadata."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(mark) >= 0

    return is_ours


def saved(kind: str) -> Recogniser:
    """Recognises what `storage.save` wrote for a `kind` of object, such as "auditor"."""
    mark = rb'"cwtorch":"{\"kind\": \"%s\"' % kind.encode()

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")  # of a safetensors header
            return length < path.stat().st_size and mark in file.read(length)

    return is_ours


def is_figure(path: Path) -> bool:
    """Recognises what `save_figure` wrote. Drawing programs keep the metadata of SVG and PDF, so those are sealed."""
    return contains(_FIGURE_MARK.encode())(path) and (starts_with(b"\x89PNG")(path) or is_sealed(path.read_bytes()))


def save_figure(figure: "Figure", path: PathLike, dpi: float | None = None) -> None:
    """Write a PNG, SVG or PDF file, by the suffix of `path`, that `is_figure` recognises."""
    kind = Path(path).suffix[1:].lower()
    with replacing(path, is_figure) as draft:
        if kind == "png":
            figure.savefig(draft, format=kind, dpi=dpi, metadata={"Software": _FIGURE_MARK})
        else:
            figure.savefig(draft, format=kind, dpi=dpi, metadata={"Creator": f"{_FIGURE_MARK}, {BLANK_SEAL}"})
            draft.write_bytes(sealed(draft.read_bytes()))


def sealed(content: bytes) -> bytes:
    """`content` with its own checksum in its last seal, which was written as `BLANK_SEAL`.

    A file is as it was written if sealing it again changes nothing.

    >>> page = sealed(f"<p>text</p><!-- {BLANK_SEAL} -->".encode())
    >>> is_sealed(page), is_sealed(page.replace(b"text", b"note")), is_sealed(b"<p>text</p>")
    (True, False, False)
    """
    before, name, after = content.rpartition(SEAL_NAME.encode())
    return before + name + hashlib.sha256(before + after[64:]).hexdigest().encode() + after[64:]


def is_sealed(content: bytes) -> bool:
    return sealed(content) == content
