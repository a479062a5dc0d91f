"""Sources with no edits, which a codec turns into coherent pairs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cwtorch.audit import Auditor
from cwtorch.audit.codecs import CodecLike, RoundTrips
from cwtorch.scoring import listing
from cwtorch.scoring.feed import Feed, Pair
from cwtorch.scoring.pairs import Pairs


class Sources(Pairs):
    """`Pairs` for a folder of sources alone, or a manifest that needs no edits. Each source stands for its edit."""

    def _listed(self, paths: dict[str, Path], columns: Mapping[str, str] | None) -> listing.Listing:
        if "edits" in paths:
            return super()._listed(paths, columns)
        if paths["pairs"].is_dir() and not columns and not listing.has_shards(paths["pairs"]):
            return listing.from_sources(paths["pairs"], masks=paths.get("masks"), labels=paths.get("labels"))
        columns = dict(columns or {})
        return super()._listed(paths, columns | {"edited": columns.get("source", "source")})


class _AsOwnEdits:
    """A Dataset of images, of tuples that start with one, or of dicts with `source`."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self._items[index]
        if not isinstance(item, Mapping):
            item = {"source": item[0] if isinstance(item, tuple | list) else item}
        return {**item, "edited": item.get("source")}


class RoundTripFeed(Feed):
    """Each pair's edit is its source's round trip through `codec`, on `device`. Any edit that it has is not used."""

    def __init__(self, sources: Any, auditor: Auditor, codec: CodecLike, device: torch.device) -> None:
        is_path = isinstance(sources, str) or hasattr(sources, "__fspath__")
        super().__init__(Sources(sources) if is_path else sources, auditor, version="")
        self.items = _AsOwnEdits(self.items) if self.files is None else self.items
        self._round_trips, self._device = RoundTrips(codec, auditor.settings), device

    def read(self, position: int, encoded: bool = False) -> Pair:
        pair = super().read(position)
        if pair.arrays:
            source = torch.from_numpy(pair.arrays["source"].copy()).to(self._device)
            coherent = self._round_trips(source[None])[0]
            pair.arrays["edited"] = (coherent.float() if coherent.is_floating_point() else coherent).numpy(force=True)
        return pair
