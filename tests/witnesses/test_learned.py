"""The learned witness, the official file formats, and the paired study."""

import gzip
import struct
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import cwtorch as cw
from benchmarks import mnist
from experiments import digits, paired, panels


def responses(source):
    return {"blur": (source + source.roll(1, 3)) / 2, "square": source.square()}


@pytest.mark.parametrize(("count", "exact"), [(200, 4096), (20, 4096), (200, 8)])
def test_pca_ridge_equals_scikit_learn(device, monkeypatch, count, exact):
    monkeypatch.setattr(cw.atlas.learned, "EXACT_SIDE", exact)
    source, new = (torch.rand(size, 2, 4, 4) * 0.8 ** torch.arange(32).view(2, 4, 4) for size in (count, 5))
    atlas = cw.atlas.PCARidge.fit(source.to(device), responses(source.to(device)), components=6, ridge=0.1)
    flat = source.flatten(1).double().numpy()
    encoder = PCA(6, svd_solver="full").fit(flat)
    scores = encoder.transform(flat)
    for index, response in enumerate(responses(source).values()):
        changes = response.flatten(1).double().numpy() - flat
        decoder = PCA(6, svd_solver="full").fit(changes)
        ridge = Ridge(0.1 * np.square(scores).sum(0).mean()).fit(scores, decoder.transform(changes))
        change = decoder.inverse_transform(ridge.predict(encoder.transform(new.flatten(1).double().numpy())))
        ours = atlas.render(new.to(device))[:, index].flatten(1).cpu().numpy()
        assert ours == pytest.approx((new.flatten(1).numpy() + change).clip(0, 1), abs=1e-5)


def test_it_is_saved_with_the_auditor_and_follows_the_range(tmp_path):
    source = torch.rand(60, 1, 4, 4)
    atlas = cw.atlas.PCARidge.fit(source[:40], responses(source[:40]), components=16)
    edited, auditor = responses(source[40:])["blur"], cw.Auditor(atlas, cw.grid(2), threshold=0.01)
    auditor.save(tmp_path / "a")
    verdict = cw.Auditor.load(tmp_path / "a")(source[40:], edited, action="blur")
    assert verdict.accepted.all() and torch.equal(verdict.grade, auditor(source[40:], edited).grade)
    assert not auditor(source[40:], edited, action="square").accepted.any()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(atlas.render(2 * source - 1, (-1, 1)), 2 * atlas.render(source) - 1)


def test_sources_that_do_not_vary_are_ordinary():
    source = torch.full((5, 1, 4, 4), 0.5)
    atlas = cw.atlas.PCARidge.fit(source, {"dim": source / 2}, components=3)
    torch.testing.assert_close(atlas.render(source)[:, 0], source / 2)


def test_bad_input():
    source, fit = torch.rand(10, 1, 4, 4), cw.atlas.PCARidge.fit
    for call, message in [
        (lambda: fit(source, {"a": source}), "at least 17"),
        (lambda: fit(source, {"a": source}, 2, unit=[7] * 10), "at least 2 units"),
        (lambda: fit(source, {"a": source[:9]}, 2), "one response for each"),
        (lambda: fit(source, {"a": 255 * source}, 2), "value_range"),
        (lambda: fit(source, source, 2), "dict"),
        (lambda: cw.atlas.PCARidge(64), "PCARidge.fit"),
        (lambda: fit(source, {"a": source}, 2).suited_to(torch.rand(1, 1, 5, 5)), "fitted on"),
    ]:
        with pytest.raises(cw.InputError, match=message):
            call()


def test_morpho_mnist_files(tmp_path):
    images = torch.randint(256, (3, 5, 28, 28), dtype=torch.uint8)
    for version, each in zip(("plain", "thin", "thic"), images, strict=True):
        (tmp_path / version).mkdir()
        raw = struct.pack(">4I", 0x803, 5, 28, 28) + each.numpy().tobytes()
        (tmp_path / version / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(raw))
    panel = panels.morpho_mnist(tmp_path, "test")
    assert torch.equal(torch.stack([panel.source, panel.responses["thin"], panel.responses["thick"]])[:, :, 0], images)


def write_norb(folder, split, instances, rng):
    """Shuffled views. Their first pixels hold object, pose, lighting and camera; the others follow the lighting."""
    rows = rng.permutation(np.array(list(product(range(5), instances, range(2), range(0, 16, 2), range(6))), "<i4"))
    images = (rng.integers(40, size=(len(rows), 2, 8, 8)) + 40 * rows[:, 4, None, None, None]).astype("u1")
    images[:, :, 0, :5], images[:, 1, 0, 5], images[:, 0, 0, 5] = rows[:, None], 1, 0
    for part, magic, array in (
        ("dat", 0x1E3D4C55, images),
        ("cat", 0x1E3D4C54, rows[:, 0]),
        ("info", 0x1E3D4C54, rows[:, 1:]),
    ):
        sizes = [*array.shape, 1, 1][: max(array.ndim, 3)]
        raw = struct.pack(f"<{2 + len(sizes)}i", magic, array.ndim, *sizes) + array.tobytes()
        path = folder / f"smallnorb-5x{''.join(map(str, instances))}x9x18x6x2x96x96-{split}ing-{part}.mat"
        path.write_bytes(raw) if split == "test" else path.with_suffix(".mat.gz").write_bytes(gzip.compress(raw, 1))


def test_small_norb_files_and_their_study(tmp_path):
    write_norb(tmp_path, "train", (4, 6, 7, 8, 9), np.random.default_rng(0))
    write_norb(tmp_path, "test", (0, 1, 2, 3, 5), np.random.default_rng(1))
    train, test = (panels.small_norb(tmp_path, split) for split in ("train", "test"))
    tags = test.source[:, 0, 0, :6].long()
    assert (
        test.source.shape == (400, 1, 8, 8)
        and not tags[:, 4:].any()
        and torch.equal(test.unit, 10 * tags[:, 0] + tags[:, 1])
    )
    for lighting in (1, 3, 5):
        assert torch.equal(
            test.responses[f"lighting {lighting}"][:, 0, 0, :6].long(), tags + lighting * torch.eye(6)[4].long()
        )
    table = paired.norb_study(train, test)
    assert table["unit"].nunique() == 10 and table["coherent"].mean() > 0.85 and not table["patch global"].any()
    with pytest.raises(ValueError, match="share a unit"):
        paired.learned(train, test, test, 4)
    damaged = next(tmp_path.glob("*testing-dat.mat"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    with pytest.raises(ValueError, match="header promises"):
        panels.small_norb(tmp_path, "test")


def test_auroc_counts_ties_half():
    true, false = np.random.default_rng(0).integers(5, size=(2, 30, 2)) + np.array([0, 1])[:, None, None]
    assert paired.auroc(true, false) == pytest.approx(
        roc_auc_score([0] * 60 + [1] * 60, np.r_[true.ravel(), false.ravel()])
    )


def test_derived_digits_have_the_published_thickness(data):
    made, published = digits.derive(mnist.load("test")[0][:300]), digits.published_thickness()[:300]
    assert (
        np.corrcoef(made["thickness"], published)[0, 1] > 0.99
        and np.abs(made["thickness"].numpy() - published).mean() < 0.07
    )
    thick = digits.derive(made["thick"][:50])["thickness"] / made["thickness"][:50]
    assert 1.7 < thick.mean() < 2.1 and 0.3 < made["thin"].sum() / made["plain"].sum() < 0.6
