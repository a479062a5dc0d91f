"""From the bytes of a file to an image, a mask or a label map."""

import io
import os
import stat

import numpy as np
import torch
from torch import Tensor
from torchcodec import decoders
from torchcodec.decoders import ImageMetadata

from cwtorch.errors import InputError

MAX_PIXELS = 1 << 27
MAX_FILE_BYTES = 1 << 31
MARKS = ("white", "black", "alpha")
_LOSSLESS = ("png", "gif")


def read_file(path: str) -> bytearray:
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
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


def _header(data: bytearray) -> ImageMetadata:
    """What the file says of itself. Limits are checked here, before any pixel is allocated."""
    if not data:
        raise InputError("it is empty.")
    header = decoders.get_image_metadata(data)
    if header.width * header.height > MAX_PIXELS:
        raise InputError(f"it is {header.width}×{header.height}, and the limit is {MAX_PIXELS:,} pixels. Shrink it.")
    if header.num_frames != 1:
        raise InputError(f"it has {header.num_frames} frames. Save one frame as a still image.")
    return header


def _pixels(data: bytearray, header: ImageMetadata) -> tuple[Tensor, Tensor | None]:
    """Upright grey or RGB (C,H,W), and alpha (H,W) if there is one."""
    # The fourth channel of a JPEG is black ink, not alpha.
    cmyk = header.format == "jpeg" and header.num_channels == 4
    encoded = torch.frombuffer(data, dtype=torch.uint8)
    decode = getattr(decoders, f"decode_{header.format}")  # `decode_image` would work out the format again
    pixels = decode(encoded, mode="RGB" if cmyk else "UNCHANGED", output_dtype="auto")
    return (pixels[:-1], pixels[-1]) if pixels.shape[0] in (2, 4) else (pixels, None)


def image(data: bytearray) -> Tensor:
    """Grey or RGB (C,H,W), uint8 or uint16.

    Transparency is shown over mid-grey: colours that nobody can see then cost nothing, while an edit that
    erases something black or white still does.
    """
    colour, alpha = _pixels(data, _header(data))
    full = torch.iinfo(colour.dtype).max
    if alpha is None or alpha.numpy().min() == full:
        return colour
    return torch.tensor((full + 1) / 2).lerp(colour.float(), alpha.float() / full).round().to(colour.dtype)


def mask(data: bytearray, marks: str) -> Tensor:
    """Flags (H,W) on the edited area, which has the colour `marks`.

    A feathered edge is part of the area, since the edit reaches into it. Lossy formats ring at edges, so they
    are cut at half.
    """
    header = _header(data)
    colour, alpha = _pixels(data, header)
    full = torch.iinfo(colour.dtype).max
    if marks == "alpha":
        if alpha is None:
            raise InputError("it has no alpha channel. Say --mask-marks white or black.")
        return torch.from_numpy(alpha.numpy() != full)
    values = np.ascontiguousarray(colour.numpy()).max(0)
    if header.format not in _LOSSLESS:
        return torch.from_numpy((values > full // 2) == (marks == "white"))
    if marks == "white":
        return torch.from_numpy(values > 0)
    return torch.from_numpy(values < (1 if values.max() == 1 else full))  # arrays of flags are saved as 0 and 1


def labels(data: bytearray) -> Tensor:
    """Role numbers (H,W): grey values, or palette indices, which only Pillow leaves as they are."""
    from PIL import Image, ImageOps

    if _header(data).format != "png":
        raise InputError("it is not a PNG. Save label maps as PNG, which keeps their numbers.")
    with Image.open(io.BytesIO(data)) as picture:
        values = np.asarray(ImageOps.exif_transpose(picture)).astype(np.int32)
    if values.ndim == 3:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise InputError("it is in colour. Save label maps as grey or palette images, with one value per role.")
        values = values[..., 0]
    return torch.from_numpy(values)


def resized(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """An image (C,H,W), a mask or a label map (H,W) at another size."""
    interpolate = torch.nn.functional.interpolate
    if pixels.dtype == torch.bool:  # free wherever a free pixel contributes
        return interpolate(pixels[None, None].float(), size, mode="area")[0, 0] > 0
    if pixels.dim() == 2:
        return interpolate(pixels[None, None].float(), size, mode="nearest-exact")[0, 0].to(pixels.dtype)
    if pixels.dtype == torch.uint8:
        return interpolate(pixels[None], size, mode="bicubic", antialias=True)[0]
    smooth = interpolate(pixels[None].float(), size, mode="bicubic", antialias=True)[0]
    return smooth.round().clamp(0, 65535).to(pixels.dtype)
