"""`Auditor.explain`: its text, its picture, and its display in a notebook."""

import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb

import cwtorch as cw
from cwtorch.audit.explain import plot

NAMES = ["<script>alert(1)</script>", r"$\frac{a$", "_hidden", "a & b"]


def patchwork(device):
    source = torch.rand(3, 16, 16, device=device)
    return source, torch.cat([source[..., :8], source.roll(1, 2)[..., 8:]], 2)


def test_a_patchwork_is_explained_by_name(device):
    auditor, (source, edited) = cw.Auditor(cw.atlas.shifts(1), cw.grid(1, 4), threshold=0.01), patchwork(device)
    edited[..., 8:12] = source[..., 8:12]
    why, verdict = auditor.explain(source, edited), auditor(source[None], edited[None])
    assert (why.grade, why.local, why.audited) == (verdict.grade.item(), 0, verdict.audited.item())
    assert len(why.certificate) == 2 and why.certificate[1] == 3 and why.repair == [3]
    assert why.favourites == ["no shift"] * 3 + ["right 1"]
    assert "patchwork" in why.text and '"row 0, column 3" fits "right 1"' in why.text
    assert 'Giving up 1 of 4 roles ("row 0, column 3") lets "no shift" explain the rest.' in str(why)
    free = torch.arange(16, device=device).expand(16, 16) >= 12
    assert auditor.explain(source, edited, free=free).text.startswith("Accepted")
    assert auditor.explain(source, source, action="right 1").blockers == {3: [0, 1, 2, 3]}


def test_the_picture_marks_the_right_pixels(device):
    source, edited = patchwork(device)
    why = cw.Auditor(cw.atlas.shifts(1), cw.grid(2, 2), threshold=0.01).explain(source, edited)
    first, second, best, proof = (np.asarray(axes.images[0].get_array()) for axes in why.figure().axes)
    assert np.allclose(first, source.permute(1, 2, 0).cpu()) and np.allclose(second, edited.permute(1, 2, 0).cpu())
    tint = (best - 0.4 * second.mean(2, keepdims=True)) / 0.6
    assert np.allclose(tint[1:-1, 1:8], to_rgb(plot.COLOURS[0]), atol=1e-6)
    assert np.allclose(tint[1:-1, 8:-1], to_rgb(plot.COLOURS[1]), atol=1e-6)
    assert why.witness_names[why.witness] == "right 1"  # which does not know the first column
    assert np.allclose(tint[:, 0], to_rgb(plot.UNSEEN), atol=1e-6)
    undimmed = (proof == second).all(2)[4::8, 4::8]
    assert np.flatnonzero(undimmed).tolist() == why.certificate


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_notebooks_and_pictures():
    witnesses, masks = torch.rand(4, 1, 8, 8), cw.grid(2, 2).masks(8, 8)[0]
    edited = (witnesses * masks[:, None]).sum(0)
    auditor = cw.Auditor(cw.atlas.stored(NAMES), cw.Roles.from_masks(masks, NAMES), threshold=0.01)
    why = auditor.explain(witnesses, edited)
    page = Page(why._repr_html_())  # drawing would fail on the broken TeX
    assert page.tags == ["div", "p", "img"] and page.text == why.text and any(name in page.text for name in NAMES)
    assert [text.get_text() for text in why.figure().axes[2].get_legend().get_texts()] == NAMES
    cw.explain(why.costs, 0.01, role_names=NAMES, witness_names=NAMES).figure().savefig(io.BytesIO())


def test_invalid_pairs_say_why_and_still_draw():
    auditor, (source, edited) = cw.Auditor(cw.atlas.shifts(1), cw.grid(2, 2), threshold=0.01), patchwork("cpu")
    empty = auditor.explain(source, edited, free=torch.ones(16, 16))
    assert not empty.valid and "audited pixels" in empty.text
    edited[0, 12, 3] = torch.nan
    broken = auditor.explain(source, edited)
    assert broken.certificate == [2] and 'NaN or infinite, in "row 1, column 0"' in broken.text
    assert empty.figure().get_suptitle() == broken.figure().get_suptitle() == "No result"


def test_bad_input():
    source, edited = patchwork("cpu")
    auditor = cw.Auditor(cw.atlas.shifts(1), cw.grid(2, 2), threshold=0.01)
    with pytest.raises(cw.InputError, match="one pair at a time"):
        auditor.explain(source.expand(2, -1, -1, -1), edited.expand(2, -1, -1, -1))
    with pytest.raises(cw.InputError, match="value_range"):
        auditor.explain(source, 255 * edited)
    with pytest.raises(cw.InputError, match="no threshold"):
        cw.Auditor(cw.atlas.identity(), cw.grid(2)).explain(source, edited)


def test_audits_load_no_coupling_solver_and_pictures_no_pyplot():
    script = """
import sys, torch, cwtorch as cw
image = torch.rand(1, 8, 8)
why = cw.Auditor(cw.atlas.gain_bias(), cw.grid(2), threshold=0.01).explain(image, image.flip(2))
assert "highspy" not in sys.modules  # Only the polytope below needs it.
cw.affine_minimax([[1.0]], [0.0], domain=cw.atlas.polytope([[1], [-1]], [1, 1]))
assert why.certificate and "matplotlib" not in sys.modules
why.figure()
assert not {"cvxpy", "ot", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
