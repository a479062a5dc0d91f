"""A comparison's files, its command, and its page in a browser."""

import base64
import io
import json
import re
from contextlib import redirect_stdout
from html import unescape

import numpy as np
import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

import cwtorch as cw
from cwtorch.scoring import Pairs, compare, score

NAME = '=<img src=x onerror="document.title=1">&amp;{{7*7}}|**[a](b)** `c` $\\input{x}_%#~^'
KINDS = ("csv", "pairs_csv", "markdown", "latex", "json", "html")


@pytest.fixture
def both(stored):
    grades = np.linspace(0.01, 0.05, 8)
    return compare(
        {name: stored(grade=grades * k, group=[NAME, "b\n\x1b[2J"] * 4) for k, name in ((1, NAME), (2, "[b]"))}
    )


def test_names_stay_text_and_numbers_stay_whole(both, tmp_path):
    both.write(**{kind: tmp_path / kind for kind in KINDS})
    texts = {kind: (tmp_path / kind).read_text("utf-8") for kind in KINDS}
    for kind, name, frame in (("csv", "table", both.table), ("pairs_csv", "pairs", both.pairs)):
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / kind), frame.replace(NAME, f"'{NAME}"))
        pd.testing.assert_frame_equal(pd.DataFrame(json.loads(texts["json"])[name]), frame)
    page = MarkdownIt().enable("table").render(texts["markdown"])
    cells = [unescape(cell) for cell in re.findall("<td>(.*)</td>", page)]
    assert cells[:2] == [NAME, "<strong>25.0%</strong> (3.2% to 65.1%)"] and f"{NAME} − [b]" in cells
    assert "<img" not in page and "<a " not in page and "\x1b" not in str(both) + page + texts["latex"]
    escaped = r"\$\textbackslash{}input\{x\}\_\%\#\textasciitilde{}\textasciicircum{} & "
    assert escaped in texts["latex"] and "\n{[}b{]} & " in texts["latex"] and r"\input" not in texts["latex"]
    assert texts["latex"].isascii() and "<img src=x" not in texts["html"]


@pytest.mark.parametrize("kind", KINDS)
def test_only_an_earlier_output_of_its_kind_is_replaced(both, tmp_path, kind):
    target, other = tmp_path / "target", KINDS[KINDS.index(kind) - 1]
    for _ in range(2):
        both.write(**{kind: target})
    with pytest.raises(cw.InputError, match="left alone"):
        both.write(**{other: target})
    target.write_bytes(edited := b"mine" + target.read_bytes())
    with pytest.raises(cw.InputError, match="left alone"):
        both.write(**{other: tmp_path / "first", kind: target})
    assert target.read_bytes() == edited and not (tmp_path / "first").exists()


def test_the_command(stored, cli, tmp_path):
    ours, theirs = stored(grade=[0.01] * 3), stored(grade=[0.5] * 2).rename(tmp_path / "cfg=2")
    named = (f"lr=0.1={ours}", theirs)
    code, text, _ = cli(
        "compare", *named, "--shared", *(f"--{kind.replace('_', '-')}={tmp_path / kind}" for kind in KINDS)
    )
    assert code == 0 and "lr=0.1 − cfg=2" in text and "Joined on the 2 pairs" in text
    assert all((tmp_path / kind).stat().st_size for kind in KINDS)
    for arguments, message in (
        (named, "pass --shared"),
        ((ours, ours), "two editors are named"),
        ((f"={ours}",), "lacks a name"),
        ((f"a={tmp_path / 'none'}",), "none has no run.json"),
        ((ours, "--by", "colour"), "'colour'"),
        ((ours, "--html", ours / "report.html"), "file of a result folder"),
        ((ours, "--csv", tmp_path / "x", "--json", tmp_path / "x"), "another output"),
    ):
        code, _, error = cli("compare", *arguments)
        assert code == 2 and message in error


def test_the_command_prints_in_a_narrow_encoding(stored, cli):
    with redirect_stdout(out := io.TextIOWrapper(io.BytesIO(), "cp1252")):
        assert cli("compare", f"猫={stored(grade=[0.0])}", f"b={stored(grade=[1.0])}")[0] == 0
    assert rb"\u732b - b" in out.buffer.getvalue()


def outlined(page):
    """For each picture, whether the middle of the top edge of its left and of its right half is yellow."""
    pictures = [Image.open(io.BytesIO(base64.b64decode(each))) for each in re.findall('base64,([^"]+)', page)]
    return [[bool(np.subtract(*each.getpixel((x, 2))[1:]) > 180) for x in (80, 240)] for each in pictures]


def test_pictures_come_from_the_runs_own_files(save, noise, auditor, tmp_path):
    save("sources/a.png", source := noise(16, 16, 3))
    for name, columns in (("kept", slice(0)), ("left", slice(8))):
        edited = source.copy()
        edited[:8, columns] += 50
        save(f"{name}/a.png", edited)
        score(Pairs(tmp_path / "sources", tmp_path / name), auditor, tmp_path / "results" / name)
    both, page = compare({name: tmp_path / "results" / name for name in ("left", "kept")}), tmp_path / "page.html"
    both.write(html=page)
    assert outlined(page.read_text("utf-8")) == [[False, False], [False, False], [True, False]]
    save("left/a.png", source)
    both.write(html=page)
    assert len(outlined(text := page.read_text("utf-8"))) == 2 and "has changed since it was audited" in text


LOOK = """{
  sections: all("section").map(each => each.id),
  outside: all("script, link, [href], [src]:not([src^='data:'])").length,
  ranking: all("#ranking th.name").map(each => each.textContent),
  bars: all("#ranking .fill").map(each => each.offsetWidth / each.parentNode.offsetWidth),
  crossings: all("polyline").reverse().map(each => {
    const at = (box(".line").left - box(".plot > svg").left) / box(".plot > svg").width;
    return 1 - [...each.points].filter(point => point.x <= at).pop().y;
  }),
  maps: all(".map").map(each => [...each.children].map(cell => cell.textContent).join()),
  images: all("img").map(each => each.naturalWidth),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
}"""


def test_the_page_in_chromium(auditor, look, tmp_path):
    datasets = {}
    for name, corner, levels in ((NAME, (0, 1), [0.01, 0.5, 0.25, 9]), ("ours", (1, 0), [0.01, 0.005, 0.01, 0.1])):
        edited = torch.zeros(4, 3, 2, 2)
        edited[:, :, *corner] = torch.tensor(levels)[:, None]
        datasets[name] = [{"source": 0 * each, "edited": each, "group": NAME} for each in edited]
        score(datasets[name], auditor, tmp_path / str(len(name)))
    both = compare({name: tmp_path / str(len(name)) for name in datasets})
    both.write(html=tmp_path / "page.html", datasets=datasets, examples=1)
    assert look(tmp_path / "page.html", LOOK) == {
        "sections": ["ranking", "notes", "curves", "differences", "groups", "damage", "examples"],
        "outside": 0,
        "ranking": ["ours", NAME],
        "bars": pytest.approx([0.75, 0.25], abs=0.01),
        "crossings": pytest.approx([0.75, 0.25]),
        "maps": [",,25,", ",,25,", ",67,,", ",67,,"],
        "images": [320] * 3,
        "overflow": 0,
    }
