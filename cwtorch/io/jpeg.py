"""JPEG files that a GPU decodes: which ones, and the call that does it."""

import io
import re
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

import torch
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile, get_sampling
from torch import Tensor

from cwtorch.io.images import MAX_PIXELS

Shape = tuple[int, int, int]
_START, _BASELINE, _END = b"\xff\xd8\xff", b"\xff\xc0", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
"""Any marker but a restart. Within coded data, 0xFF is followed by 0."""


def plain_shape(data: bytearray) -> Shape | None:
    """(C,H,W) of a whole, upright, baseline JPEG in grey or YCbCr. None for any other file.

    Only on those do nvJPEG and the host's decoder agree. nvJPEG ignores orientation in some libraries, and may make
    a picture of a truncated file, which the host reports.
    """
    if not data.startswith(_START):
        return None
    stream = io.BytesIO(data)
    try:
        header = JpegImageFile(stream)
        scan = stream.tell()
        upright = header.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except (SyntaxError, OSError, ValueError):
        return None
    in_rgb = header.info.get("adobe_transform") == 0 or bytes(layer[0] for layer in header.layer) == b"RGB"
    usual_colour = header.mode == "L" or (header.mode == "RGB" and not in_rgb and get_sampling(header) != -1)
    if not upright or not usual_colour or header.width * header.height > MAX_PIXELS:
        return None
    after_scan = _MARKER.search(data, scan)
    if data.find(_BASELINE, 0, scan) < 0 or after_scan is None or after_scan[0] != _END:
        return None
    return header.layers, header.height, header.width


class Decoder(NamedTuple):
    """torchcodec's or torchvision's `decode_jpeg`, known to work on `device`."""

    decode_jpeg: Callable[..., list[Tensor]]
    device: torch.device

    def __call__(self, files: Sequence[Tensor], shape: Shape) -> Tensor:
        """(N,C,H,W) from the bytes of N files of that `shape`. Raises RuntimeError if any one is refused."""
        if self.device.type == "cuda":
            # The decoder does not wait for this stream, and may be given memory that queued kernels still read.
            torch.cuda.current_stream(self.device).synchronize()
        images = torch.stack(self.decode_jpeg(list(files), mode="RGB" if shape[0] == 3 else "GRAY", device=self.device))
        if images.shape[1:] != shape:
            raise RuntimeError(f"the decoder gave {tuple(images.shape[1:])} for files of {shape}.")
        return images


def decoder_for(device: torch.device) -> Decoder | None:
    """The first library that decodes a sample on `device`. torchvision is handing its decoders over to torchcodec."""
    if device.type != "cpu" and not _has_jpeg_engine(device):
        return None
    Image.new("RGB", (64, 64)).save(sample := io.BytesIO(), "JPEG")
    for library in ("torchcodec.decoders", "torchvision.io"):
        try:
            decoder = Decoder(import_module(library).decode_jpeg, device)
            decoder([torch.frombuffer(bytearray(sample.getvalue()), dtype=torch.uint8)], (3, 64, 64))
        except (ImportError, AttributeError, RuntimeError):  # it is missing, or was built without nvJPEG
            continue
        return decoder
    return None


def _has_jpeg_engine(device: torch.device) -> bool:
    """A100, A30, and Ada or later. On other GPUs nvJPEG takes one file at a time, with much of the work on one core."""
    if device.type != "cuda" or torch.version.hip:
        return False
    capability = torch.cuda.get_device_capability(device)
    return capability == (8, 0) or capability >= (8, 9)
