"""`project` against the auditor, pair by pair."""

import pytest
import torch

import cwtorch as cw

N0, N1 = 7, 300


def panels(atlas, device):
    """Candidates are noisy witnesses of the sources, some with a damaged corner or a NaN."""
    sources = torch.rand(N0, *([3] if atlas.kind == "stored" else []), 3, 12, 14)
    witnesses = sources[:, None] if atlas.convex else atlas.render(sources)
    candidates = witnesses[torch.randint(N0, (N1,)), torch.randint(witnesses.shape[1], (N1,))]
    candidates = candidates + 0.04 * torch.rand(N1, 1, 1, 1) * torch.randn_like(candidates)
    candidates[::3, :, :6, :7], candidates[5, 0, 7, 7] = 0.5, torch.nan
    return sources.to(device), candidates.to(device)


def every_pair(auditor, sources, candidates, **by_source):
    i, j = torch.cartesian_prod(torch.arange(len(sources)), torch.arange(len(candidates))).T
    return auditor(sources[i], candidates[j], **{name: value[i] for name, value in by_source.items()})


CASES = {
    "rotations": (cw.atlas.rotations([-10, 0, 10]), "rmse", "grid"),
    "stored": (cw.atlas.stored(), "rmse", "weights"),
    "transforms": (
        cw.atlas.from_transforms({"a": lambda x: x, "b": lambda x: x / 2, "c": torch.sqrt}),
        "max",
        "labels",
    ),
    "shifts": (cw.atlas.shifts([(0, 0), (0, 13), (5, -6)]), "mae", "labels"),
    "rotations by source": (cw.atlas.rotations([-30, 0, 90]), "rmse", "weights"),
    "structural": (cw.atlas.stored(), "dssim", "grid"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("asked", [False, True])
def test_agrees_with_the_auditor_even_at_the_threshold(case, asked, device, monkeypatch):
    monkeypatch.setattr("cwtorch.audit.projection.TILE_VALUES", 5000)
    monkeypatch.setattr("cwtorch.audit.projection.FEW_CODES", 20)
    atlas, loss, kind = CASES[case]
    sources, candidates = panels(atlas, device)
    auditor = cw.Auditor(atlas, cw.grid(2, 2), loss, exceptions=1, threshold=0)
    options = {}
    if kind != "grid":
        labels, masks = torch.randint(-1, 4, (N0, 12, 14)), torch.rand(N0, 4, 12, 14)
        options["roles"] = cw.Roles.from_labels(labels) if kind == "labels" else cw.Roles.from_masks(masks)
    if asked:
        options |= {"action": torch.randint(3, (N0,)), "free": torch.rand(N0, 12, 14, device=device) < 0.2}
        options["free"][0] = True
    by_action = dict(zip(atlas.actions or "012", [1.0, 0.5, 2.0], strict=True)) if asked else None
    auditor.action_thresholds = by_action
    verdict = every_pair(auditor, sources, candidates, **options)
    grades = (verdict.requested if asked else verdict.grade).view(N0, N1).cpu()
    edge = grades.flatten().sort().values[40]
    for threshold in (edge, edge.nextafter(torch.tensor(0.0))):
        auditor.threshold, auditor.action_thresholds = float(threshold), by_action
        relation = cw.project(auditor, sources, candidates, range(N0), range(N1), states=(N0, N1), **options)
        assert torch.equal(relation.mask, grades <= threshold)


@pytest.mark.parametrize("atlas", [cw.atlas.shifts(1), cw.atlas.gain_bias()], ids=repr)
def test_features_are_related_if_any_of_their_images_are_and_the_result_says_where_it_came_from(atlas):
    sources, candidates = ((255 * each.nan_to_num().clamp(0, 1)).round().byte() for each in panels(atlas, "cpu"))
    candidates, auditor = candidates[:30], cw.Auditor(atlas, cw.grid(2, 2), threshold=0.02)
    features0, features1 = torch.randint(4, (N0,)), torch.arange(30) % 6
    i, j = every_pair(auditor, sources, candidates).accepted.view(N0, 30).nonzero().T
    expected = torch.zeros(6, 6, dtype=torch.bool).index_put_((features0[i], features1[j]), torch.tensor(True))
    relation = cw.project(auditor, sources, candidates, features0.numpy(), features1.tolist())
    assert 0 < expected.sum() < 24
    assert torch.equal(relation.mask, expected)
    assert "too narrow" in relation.caveat


def test_warps_that_fill_and_sources_with_nan_agree_with_the_auditor():
    atlas = cw.atlas.affine([{}, {"angle": 20}, {"translate": (2.5, -1), "scale": 0.8}], border="fill")
    sources = 2 * torch.rand(6, 3, 12, 14) - 1
    candidates, free = atlas.render(sources, (-1, 1)).flatten(0, 1), torch.zeros(6, 12, 14, dtype=torch.bool)
    sources[:2, 0, 5, 5], free[1, 5, 5], free[0, 2:9, 2:10] = torch.nan, True, True
    auditor = cw.Auditor(atlas, cw.grid(2), threshold=0.001, value_range=(-1, 1))
    expected = every_pair(auditor, sources, candidates, free=free).accepted.view(6, 18)
    assert expected.sum(1)[[0, 2, 3, 4, 5]].tolist() == [3] * 5
    relation = cw.project(auditor, sources, candidates, range(6), range(18), states=(6, 18), free=free)
    assert torch.equal(relation.mask, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features0": [0.5, 1]}, "features0 was a float32"),
        ({"features1": [0, -1]}, "features1 .*negative"),
        ({"features1": ["a", "b"]}, "features1 was a list"),
        ({"candidates": torch.zeros(2, 3, 4, 5)}, "same channels, height and width"),
        ({"candidates": torch.full((2, 3, 4, 4), 255.0)}, "candidates has values from 255"),
        ({"sources": torch.zeros(0, 3, 4, 4)}, "0×2 pairs"),
        ({"states": 1}, "rows"),
    ],
)
def test_bad_panels_are_named(change, message):
    panel = torch.zeros(2, 3, 4, 4)
    arguments = {"sources": panel, "candidates": panel, "features0": [0, 1], "features1": [0, 1], **change}
    with pytest.raises(cw.InputError, match=message):
        cw.project(cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.1), **arguments)
