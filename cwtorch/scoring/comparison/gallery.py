"""The same source under each editor, with the regions of its certificate outlined."""

import base64
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from cwtorch.audit import Auditor
from cwtorch.checks import whole_number
from cwtorch.errors import InputError
from cwtorch.scoring.comparison.joining import Joined
from cwtorch.scoring.comparison.scores import Scores
from cwtorch.scoring.feed import Feed
from cwtorch.scoring.reopening import explained, reopened, scored
from cwtorch.scoring.results import Folder, Row
from cwtorch.scoring.summary import UNRECORDED
from cwtorch.wording import first_few

MOST_EXAMPLES, SIDE = 20, 320
OUTLINE = (255, 230, 0)


class Edit(NamedTuple):
    editor: str
    row: Row
    picture: str
    """A JPEG file in base 64, or nothing."""
    why_not: str = ""


class Example(NamedTuple):
    id: str
    chosen_for: str
    source: str
    source_title: str
    edits: list[Edit]


def chosen_pairs(scores: Scores, count: int) -> dict[int, str]:
    """Half are those on which the editors differ most. The others are spread evenly from easy to hard."""
    results = scores.valid.sum(0)
    if not results.any():
        return {}
    pairs = np.flatnonzero(results > 0)
    if (complete := np.flatnonzero(results == results.max())).size >= count:
        pairs = complete
    grades = np.ma.masked_invalid(scores.grades[:, pairs])
    spreads, means = grades.std(0).filled(0), grades.mean(0).filled(np.inf)
    disputed = [each for each in np.argsort(-spreads, kind="stable")[: count // 2] if spreads[each] > 0]
    others = np.argsort(means, kind="stable")
    others = others[~np.isin(others, disputed)]
    chosen = {}
    for step in range(steps := min(count - len(disputed), len(others))):
        each = others[int((step + 0.5) / steps * len(others))]
        chosen[int(pairs[each])] = f"harder than {(means < means[each]).mean():.0%} of the pairs"
    return chosen | {int(pairs[each]): "among those where the editors differ most" for each in disputed}


def _jpeg(image: NDArray[Any], outlined: list[NDArray[np.bool_]], keep: NDArray[np.bool_] | None = None) -> str:
    """Pixels outside `keep` are hatched."""
    from scipy.ndimage import binary_erosion

    size = [max(round(side * SIDE / max(image.shape[:2])), 1) for side in image.shape[1::-1]]
    smooth = Image.Resampling.BICUBIC if max(image.shape[:2]) > SIDE / 2 else Image.Resampling.NEAREST
    pixels = np.array(Image.fromarray((image * 255).round().astype(np.uint8)).resize((size[0], size[1]), smooth))

    def resized(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray(Image.fromarray(flags).resize((size[0], size[1]), Image.Resampling.NEAREST))

    if keep is not None:
        stripes = ~resized(keep) & (np.indices(pixels.shape[:2]).sum(0) % 12 < 4)
        pixels[stripes] = pixels[stripes] // 3 + 150
    for inside in map(resized, outlined):
        pixels[inside & ~binary_erosion(inside, iterations=7)] = 0
        pixels[inside & ~binary_erosion(inside, iterations=5)] = OUTLINE
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()


def _drawn(folder: Folder, feed: Feed | str, row: Row) -> tuple[str, str, str]:
    """The edit, its source and the source's title."""
    if not row["valid"]:
        raise InputError(row["error"] or row["reason"] or UNRECORDED)
    if isinstance(feed, str):
        raise InputError(f"No picture: {feed}")
    try:
        scene = explained(feed, row, folder.run).scene
    except InputError as error:
        raise InputError(f"No picture: {error}") from error
    from cwtorch.audit.explain.plot import Canvas  # loads Matplotlib

    assert scene is not None
    canvas = Canvas(scene)
    edit = _jpeg(canvas.edited, [canvas.inside(role) for role in row["certificate"] or ()])
    return edit, _jpeg(canvas.source, [], canvas.keep), scene.source_title


def examples(
    joined: Joined,
    scores: Scores,
    ranking: pd.DataFrame,
    count: int,
    datasets: Mapping[str, Any],
    auditor: Auditor | None,
) -> list[Example]:
    if whole_number("examples", count, 0) > MOST_EXAMPLES:
        raise InputError(f"examples was {count}. Pass at most {MOST_EXAMPLES}.")
    if not isinstance(datasets, Mapping) or not datasets.keys() <= joined.folders.keys():
        raise InputError(f"datasets must be a dict of pairs by editor. The editors are {first_few(scores.names)}.")
    if auditor is not None and not (isinstance(auditor, Auditor) and scored(auditor, joined.folders[scores.names[0]])):
        raise InputError("auditor is not the one that scored these runs. Pass that one, or none.")
    chosen = chosen_pairs(scores, count)
    edits: dict[int, list[Edit]] = {pair: [] for pair in chosen}
    sources: dict[int, tuple[str, str]] = {}
    for editor in ranking["editor"] if chosen else ():
        folder, table = joined.folders[editor], joined.tables[scores.names.index(editor)]
        feed = reopened(folder, datasets.get(editor), auditor)
        auditor = auditor if isinstance(feed, str) else feed.auditor  # loaded once, since it may hold a backbone
        for pair in chosen:
            part, place = divmod(table["position"][pair].as_py(), folder.run.part_size)
            [row] = folder.read(part).slice(place, 1).to_pylist()
            if row["accepted"]:  # its row holds the roles that came closest to failing
                row["certificate"] = []
            try:
                picture, source, title = _drawn(folder, feed, row)
            except InputError as error:
                edits[pair].append(Edit(editor, row, "", str(error)))
            else:
                edits[pair].append(Edit(editor, row, picture))
                sources.setdefault(pair, (source, title))
    return [Example(joined.id(pair), why, *sources.get(pair, ("", "")), edits[pair]) for pair, why in chosen.items()]
