"""The usual measures of how far an edit lies from its source, taken in the same pass as the audit.

docs/metrics.md defines them. None reads a value on the host, and several threads may measure at once.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.scoring.metrics import networks, pixels
from cwtorch.scoring.metrics.pixels import Images

NAMES = ("psnr", "mse", "ssim", "pie_psnr", "pie_mse", "pie_ssim", "pie_lpips", "pie_structure")


def checked_names(metrics: str | Iterable[str] | None) -> list[str]:
    """In a fixed order, so that the same metrics always resume a run. One text may list several.

    >>> checked_names("SSIM, psnr"), checked_names(["mse", "mse"])
    (['psnr', 'ssim'], ['mse'])
    """
    given = [] if metrics is None else [metrics] if isinstance(metrics, str) else metrics
    given = list(given) if isinstance(given, Iterable) else [given]
    for each in given:
        if not isinstance(each, str):
            raise InputError(f"a metric was {described(each)}. Pass names, from {', '.join(NAMES)}.")
    names = " ".join(given).replace(",", " ").lower().split()
    if unknown := [name for name in names if name not in NAMES]:
        raise InputError(f"there is no metric {unknown[0]!r}. Choose from {', '.join(NAMES)}.")
    return [name for name in NAMES if name in names]


class Metrics:
    """The named metrics, with any networks that they need loaded onto `device`.

    Raises:
        InputError: a name is unknown, or a network's package or weights cannot be had.
    """

    def __init__(self, names: str | Iterable[str] | None, device: torch.device) -> None:
        self.names = checked_names(names)
        with torch.random.fork_rng([]):  # building a network draws its first weights
            self._structure = networks.Structure(device) if "pie_structure" in self.names else None
            self._lpips = networks.Lpips(device) if "pie_lpips" in self.names else None

    def __call__(self, images: Images) -> dict[str, Tensor]:
        """One value (B,) of each metric, or NaN where it has none."""
        names, found = set(self.names), {}
        bordered = images.with_free_border() if any(name.startswith("pie_") for name in names) else images
        with torch.autocast(images.edited.device.type, enabled=False):
            if names & {"mse", "psnr"}:
                found["mse"] = pixels.mse(images)
                found["psnr"] = pixels.psnr(found["mse"])
            if "ssim" in names:
                found["ssim"] = pixels.ssim(images)
            if names & {"pie_mse", "pie_psnr"}:
                found["pie_mse"] = pixels.pie_mse(bordered)
                found["pie_psnr"] = pixels.psnr(found["pie_mse"])
            if "pie_ssim" in names:
                found["pie_ssim"] = pixels.pie_ssim(bordered)
            if self._lpips is not None:
                found["pie_lpips"] = self._lpips(bordered)
            if self._structure is not None:
                found["pie_structure"] = self._structure(images)
        return {name: found[name] for name in self.names}
