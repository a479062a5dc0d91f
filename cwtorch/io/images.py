"""From the bytes of a file to an image or a label map.

torchcodec decodes the formats that it knows, since it is faster and keeps 16-bit colour. Pillow decodes the rest.
"""

import io
import os
import re
import stat
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.io.depth import looks_narrower

try:
    from torchcodec import decoders
    from torchcodec.decoders import get_image_metadata
except (ImportError, RuntimeError):  # as on a GPU host where nothing can be installed
    get_image_metadata = None

MAX_PIXELS = 1 << 27
MAX_FILE_BYTES = 1 << 31
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
"""Without O_NONBLOCK, opening a named pipe would wait for ever."""
_NOT_PICTURES = frozenset(("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"))
"""Pillow recognises these, but cannot decode them by itself. For EPS it would run Ghostscript."""
_LOSSY = frozenset(("jpeg", "mpo", "tiff_jpeg", "webp", "avif", "heic"))


class Decoded(NamedTuple):
    colour: Tensor
    """Upright grey or RGB (C,H,W): uint8 or uint16, or else int32 or float32, which have no fixed white."""
    alpha: Tensor | None
    """(H,W)."""
    lossy: bool


@cache
def pillow_suffixes() -> dict[str, str]:
    """The formats that Pillow decodes, by suffix without its dot."""
    known = Image.registered_extensions() | {".mpo": "JPEG"}
    return {suffix[1:]: name for suffix, name in known.items() if name in Image.OPEN and name not in _NOT_PICTURES}


def read_file(path: str) -> bytearray:
    descriptor = os.open(path, _READING)
    try:
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise InputError("it is not a regular file.")
        if found.st_size > MAX_FILE_BYTES:
            raise InputError(f"it has {found.st_size:,} bytes, and the limit is {MAX_FILE_BYTES:,}.")
        data = bytearray()
        while len(data) < found.st_size and (more := os.read(descriptor, found.st_size - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def decode(data: bytearray) -> Decoded:
    """The pixels of a still image. Limits are checked on its header, before any pixel is allocated."""
    if not data:
        raise InputError("it is empty.")
    try:
        header = get_image_metadata and get_image_metadata(data)
    except ValueError:  # none of torchcodec's formats
        header = None
    if header is None:
        picture = _opened(data)
        pixels, lossy = _shown(picture, data), _is_lossy(_compression(picture), data)
    else:
        _check_size(header.width, header.height, header.num_frames)
        mode = "UNCHANGED"
        if header.format == "jpeg" and header.num_channels == 4:  # the fourth is black ink, not alpha
            mode = "RGB"
        elif header.format == "png" and data.find(b"tRNS", 0, data.find(b"IDAT")) > 0:  # one colour may be transparent
            mode = "GRAY_ALPHA" if header.num_channels < 3 else "RGB_ALPHA"
        decoder = getattr(decoders, f"decode_{header.format}")  # `decode_image` would work out the format again
        pixels = decoder(torch.frombuffer(data, dtype=torch.uint8), mode=mode, output_dtype="auto")
        lossy = _is_lossy(header.format, data)
    return _with_alpha_apart(pixels, lossy)


def from_pillow(picture: Image.Image) -> Decoded:
    """The pixels of an image in memory, as they lie: it is not turned upright, since no editor would have done so."""
    return _with_alpha_apart(torch.from_numpy(_planes(picture)), lossy=picture.format == "JPEG")


def _with_alpha_apart(pixels: Tensor, lossy: bool) -> Decoded:
    return Decoded(pixels[:-1], pixels[-1], lossy) if pixels.shape[0] in (2, 4) else Decoded(pixels, None, lossy)


def is_opaque(alpha: Tensor | None) -> bool:
    return alpha is None or bool(alpha.numpy().min() == torch.iinfo(alpha.dtype).max)


def image(data: bytearray | Image.Image) -> Tensor:
    """Grey or RGB (C,H,W), from a file's bytes or an image in memory.

    Transparency is shown over mid-grey: colours that nobody can see then cost nothing, while an edit that
    erases something black or white still does.
    """
    colour, alpha, _ = from_pillow(data) if isinstance(data, Image.Image) else decode(data)
    if alpha is None or is_opaque(alpha):
        return colour
    full = torch.iinfo(colour.dtype).max
    return torch.tensor((full + 1) / 2).lerp(colour.float(), alpha.float() / full).round().to(colour.dtype)


def labels(data: bytearray) -> Tensor:
    """Role numbers (H,W): grey values, or palette indices, which only Pillow leaves as they are."""
    picture = _opened(data)
    if _is_lossy(_compression(picture), data):
        raise InputError("its compression is lossy. Save label maps as PNG, which keeps their numbers.")
    values = np.asarray(ImageOps.exif_transpose(picture))
    if values.ndim == 3:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise InputError("it is in colour. Save label maps as grey or palette images, with one value per role.")
        values = values[..., 0]
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise InputError("it holds fractions. Save label maps with one whole number per role.")
    return torch.from_numpy(values.astype(np.int32))


def palette_indices(data: bytearray | Image.Image) -> NDArray[np.uint8] | None:
    """(H,W), if the file has a palette."""
    if isinstance(data, Image.Image):
        return np.asarray(data) if data.mode == "P" else None
    try:
        picture = _opened(data)
    except InputError:  # a format that only torchcodec reads
        return None
    return np.asarray(ImageOps.exif_transpose(picture)) if picture.mode == "P" else None


def _check_size(width: int, height: int, frames: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"it is {width}×{height}, and the limit is {MAX_PIXELS:,} pixels. Shrink it.")
    if frames != 1:
        raise InputError(f"it has {frames} frames. Save one frame as a still image.")


def _is_lossy(compression: str, data: bytearray) -> bool:
    return compression in _LOSSY and not (compression == "webp" and b"VP8L" in data)  # the chunk of lossless WebP


def _compression(picture: Image.Image) -> str:
    return str(picture.info.get("compression") if picture.format == "TIFF" else picture.format).lower()


def _opened(data: bytearray) -> ImageFile.ImageFile:
    allowed = set(pillow_suffixes().values())
    try:
        picture = Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name in allowed])
    except UnidentifiedImageError:
        raise InputError("it is damaged, or in no format that can be read. Save it as PNG.") from None
    except Image.DecompressionBombError:
        raise InputError(f"it is too large: the limit is {MAX_PIXELS:,} pixels. Shrink it.") from None
    # Photoshop's further frames are the layers of the first, and a camera's are previews.
    _check_size(*picture.size, 1 if picture.format in ("PSD", "MPO") else getattr(picture, "n_frames", 1))
    return picture


def _shown(picture: ImageFile.ImageFile, data: bytearray) -> Tensor:
    """Upright (C,H,W), with alpha last if there is any."""
    drops_bits = _drops_bits(picture, data)  # before loading, which forgets how the file is packed
    ImageOps.exif_transpose(picture, in_place=True)
    values = _planes(picture)
    if drops_bits and looks_narrower(values[:3].astype(np.uint16) << 8):
        raise InputError(
            f"it is 16-bit colour {picture.format}, of which only the top 8 bits can be read, and those are nearly "
            "black, as with 12- or 14-bit data. Save it as 16-bit PNG."
        )
    return torch.from_numpy(values)


def _planes(picture: Image.Image) -> NDArray[Any]:
    """(C,H,W), with alpha last if there is any."""
    values: Any
    if picture.mode.startswith("I"):
        values = np.asarray(picture)
        values = values.astype(np.uint16 if values.min() >= 0 and values.max() < 1 << 16 else np.int32)
    elif picture.mode in ("L", "LA", "RGB", "RGBA", "F") and "transparency" not in picture.info:
        values = np.array(picture)
    else:
        in_colour = "RGBA" if picture.has_transparency_data else "RGB"
        values = np.array(picture.convert("L" if picture.mode == "1" else in_colour))
    return np.atleast_3d(values).transpose(2, 0, 1)


def _drops_bits(picture: ImageFile.ImageFile, data: bytearray) -> bool:
    """Whether Pillow will read 16-bit samples as 8-bit, since it has no wider mode for several channels."""
    if picture.mode not in ("LA", "RGB", "RGBA", "CMYK"):
        return False
    if picture.format == "JPEG2000":  # byte 42 of the codestream is the first channel's depth, less one
        return data[data.find(b"\xff\x4f\xff\x51") + 42] & 127 == 15
    return any(re.search(r";16[BLN]|'RGB', 65535", str(tile[3])) for tile in picture.tile)
