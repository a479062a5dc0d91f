"""Comparing editors: the figures, which pairs they cover, and what is refused."""

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import cwtorch as cw
from cwtorch.scoring import Pairs, compare, score, summarize

OLD, NAN = Path(__file__).with_name("results-v1"), math.nan
FAILED = {"valid": False, "accepted": False, "grade": math.inf, "reason": "not finite"}
NOTHING = FAILED | {"reason": "nothing to audit"}


def means(both, group="all"):
    return both.table[both.table.group == group].pivot(index="editor", columns="metric", values="mean")


def test_the_tables_equal_a_join_in_pandas(stored):
    random, count = np.random.default_rng(0), 60
    tags = {"id": [f"{k:03d}" for k in range(count)], "unit": [str(k // 3) for k in range(count)]}
    tags |= {"group": ["9", "10"] * 30, "prompt": ["cat", "all", None] * 20}
    frames = {
        name: pd.DataFrame(tags | {"grade": scale * random.random(count), "psnr": random.normal(30, 2, count)})
        for name, scale in (("ours", 0.03), ("theirs", 0.2), ("third", 0.04))
    }
    folders = {name: stored(**frame.sample(frac=1, random_state=len(name))) for name, frame in frames.items()}
    both = compare(folders)
    assert list(both.table) == ["editor", "group", "metric", "mean", "lower", "upper", "count"]
    assert list(both.pairs) == ["first", "second", "metric", "difference", "lower", "upper", "p_value"]
    assert list(both.table.group.unique()) == ["all", "9", "10"] and (len(both.table), len(both.pairs)) == (27, 9)
    frames = {name: frame.assign(acceptance=frame.grade <= 0.02) for name, frame in frames.items()}
    for editor, group, metric, mean, lower, upper, count in both.table.itertuples(index=False):
        values = frames[editor][metric][(frames[editor].group == group) | (group == "all")]
        assert (mean, count) == (pytest.approx(values.mean()), len(values)) and lower <= mean <= upper
    for first, second, metric, difference, lower, upper, p_value in both.pairs.itertuples(index=False):
        assert difference == pytest.approx(frames[first][metric].mean() - frames[second][metric].mean())
        assert (lower > 0 or upper < 0) == (p_value < 0.05)
    assert list(both.pairs.query("p_value < 0.05 and second == 'theirs'").metric) == ["acceptance", "grade"]
    assert tuple(both.table.iloc[0][["mean", "lower", "upper"]]) == summarize(folders["ours"]).acceptance[1:]
    assert list(both.ranking.editor) == ["ours", "third", "theirs"]
    assert list(compare(folders, by="prompt").table.group.unique()) == ["all", "prompt=all", "cat", "(none)"]
    assert set(compare(folders, by=None).table.group) == {"all"}


def test_differences_are_paired_and_corrected(stored):
    hardness = np.random.default_rng(0).random(40)
    folders = {"a": stored(grade=hardness + 1), "b": stored(grade=1.02 * hardness + 1.01)}
    table, pairs = compare(folders).table.set_index(["editor", "metric"]), compare(folders).pairs.set_index("metric")
    assert table.upper["a", "grade"] > table.lower["b", "grade"] and pairs.upper["grade"] < 0
    rates = {name: stored(grade=[0.0] * hits + [1.0] * (20 - hits)) for name, hits in (("a", 15), ("b", 5), ("c", 5))}
    assert compare(rates).pairs.p_value[0] == pytest.approx(6 * stats.binomtest(10, 10).pvalue)


def test_copies_within_a_unit_add_no_certainty(stored):
    grades = dict(zip("ab", 0.04 * np.random.default_rng(0).random((2, 12)), strict=True))
    once = compare({name: stored(grade=each) for name, each in grades.items()})
    units = [str(k // 10) for k in range(120)]
    copied = compare({name: stored(grade=each.repeat(10), unit=units) for name, each in grades.items()})
    pd.testing.assert_frame_equal(once.pairs, copied.pairs)
    pd.testing.assert_frame_equal(
        *(each.table.query("metric == 'grade'").drop(columns="count") for each in (once, copied))
    )


def test_failures_never_flatter(stored):
    columns = {"grade": [0.01, 0.01, 0.3, 0.5], "psnr": [40, 30, 20, 10], "mse": [0.1, 0.2, 0.3, 0.4]}
    lost = {"psnr": NAN, "mse": None}
    changes = {2: FAILED | lost, 3: FAILED | lost | {"grade": None, "reason": "unreadable", "error": "no file"}}
    both = compare(
        {"whole": stored(**columns), "failing": stored(changes, **columns), "nan": stored({0: lost}, **columns)}
    )
    assert means(both).loc["failing"].to_dict() == pytest.approx(
        {"acceptance": 0.5, "grade": 0.255, "mse": 0.275, "psnr": 22.5}
    )
    assert means(both).psnr["nan"] == 17.5 and set(both.table["count"]) == {4}
    assert "A missing grade counts as the worst of any editor, 0.5: 2 from 'failing'." in both.notes
    assert both.ranking[["rank", "editor", "no_result"]].values.tolist() == [
        [1, "whole", 0],
        [1, "nan", 0],
        [3, "failing", 2],
    ]
    assert means(compare({"a": stored({1: FAILED}, grade=[0.0, 0.0])})).grade["a"] == 0.01  # at least the threshold


def test_perfect_copies_undefined_metrics_and_whole_masks(stored):
    changes = {2: NOTHING, 3: FAILED | {"reason": None, "audited": 0.0}}  # the second as in format 1
    folders = {
        name: stored(changes, grade=[0.0] * 5, psnr=[top, 20, NAN, 30, NAN])
        for name, top in (("a", math.inf), ("b", 40))
    }
    table = (both := compare(folders)).table.set_index(["editor", "metric"])
    assert table.loc["a", ["mean", "count"]].values.tolist() == [[1, 3], [0, 3], [50, 3]]
    assert np.isfinite(both.pairs.iloc[:, 3:]).all(axis=None) and "psnr counts as 100" in str(both)


def test_the_requested_grade_is_compared(stored):
    assert means(compare({"a": stored(grade=[0.0, 0.1], requested=[0.3, None])})).grade["a"] == pytest.approx(0.2)


@pytest.mark.parametrize("rows", [[{}], [FAILED], [NOTHING], [NOTHING, FAILED], [{"grade": 0.0}] * 3], ids=str)
def test_next_to_nothing_can_be_compared_and_written(stored, tmp_path, rows):
    both = compare(
        {name: stored(dict(enumerate(rows)), grade=[0.5] * len(rows), psnr=[NAN] * len(rows)) for name in "ab"}
    )
    assert not (both.pairs.p_value < 1).any() and "n/a" in str(both)
    both.write(**{kind: tmp_path / kind for kind in ("csv", "pairs_csv", "markdown", "latex", "json", "html")})


def test_with_nothing_accepted_the_text_still_ranks(stored):
    grades = np.linspace(0.1, 0.2, 9)
    text = str(compare({"worse": stored(grade=2 * grades), "better": stored(grade=grades)}))
    best = next(line for line in text.splitlines() if line.startswith("better  "))
    assert text.index("better") < text.index("worse") and "0.1500 (0.1" in best and best.endswith("0.1500")
    assert "No edit is accepted" in text and "better − worse" in text


def test_other_pairs_are_refused_or_joined_aloud(stored):
    ours = stored(id=list("abcd"), grade=[0.1, 0.2, 0.3, 0.4], source_checksum=[1, 2, 3, 4], action=list("xxxx"))
    for other, refusal, mean in (
        ({"id": list("dcbe")}, "only one of them has 'a', 'e'", 0.3),
        ({"id": list("dcba"), "source_checksum": [9, 3, 2, None]}, "1 of 4 ids have another source image.*'d'", 0.2),
        ({"id": list("dcba"), "action": list("yxxx")}, "another requested action", 0.2),
    ):
        folders = {"ours": ours, "theirs": stored(grade=[0.0] * 4, **other)}
        with pytest.raises(cw.InputError, match=f"{refusal}.*shared=True"):
            compare(folders)
        both = compare(folders, shared=True)
        assert means(both).grade["ours"] == pytest.approx(mean) and "Joined on the 3 pairs" in str(both)
    copies = {"ours": ours, "theirs": stored(id=list("abcd"), grade=[0.0] * 4, source_checksum=[5, 6, 7, 8])}
    with pytest.raises(cw.InputError, match=r"No pair is left.*trust_ids=True"):
        compare(copies, shared=True)
    assert set(compare(copies, trust_ids=True).table["count"]) == {4}
    with pytest.raises(cw.InputError, match="share no id"):
        compare({"ours": ours, "theirs": stored(grade=[0.0])}, shared=True)


def test_sources_are_told_apart_in_real_runs(folders, save, noise, auditor, tmp_path):
    sources, edits = folders(4)
    shutil.copytree(sources, tmp_path / "copies")
    save("copies/0002.png", noise())
    images = torch.rand(3, 3, 8, 8)
    runs = {"a": Pairs(sources, edits), "b": Pairs(tmp_path / "copies", edits)}
    runs |= {"c": [(each, each) for each in images], "d": [(each, each) for each in images[[0, 2, 1]]]}
    for name, pairs in runs.items():
        score(pairs, auditor, tmp_path / name)
    with pytest.raises(cw.InputError, match="2 of 3 ids have another source image"):
        compare({name: tmp_path / name for name in "cd"})
    for forgetful in "baa":  # runs of format 1 have no checksums: first neither, then one, then both
        with pytest.raises(cw.InputError, match=r"1 of 4 ids have another source file.*'0002'"):
            compare({name: tmp_path / name for name in "ab"})
        folder = cw.scoring.results.Folder(tmp_path / forgetful)
        folder.write(0, [row | {"source_checksum": None} for row in folder.read(0).to_pylist()])
    shutil.rmtree(tmp_path / "copies")
    assert "of 'b' could not be checked" in compare({name: tmp_path / name for name in "ab"}).notes[0]


def test_format_1_manifests_that_name_the_same_sources_need_no_reading(folders, auditor, tmp_path, monkeypatch):
    folders(1)
    for name, up in (("a.csv", ""), ("edits/b.csv", "../")):
        (tmp_path / name).write_text(f"id,source,edited\nx,{up}sources/0000.png,{up}edits/0000.png\n")
        score(tmp_path / name, auditor, out := tmp_path / name[-5])
        folder = cw.scoring.results.Folder(out)
        folder.write(0, [row | {"source_checksum": None} for row in folder.read(0).to_pylist()])
    monkeypatch.delattr(Pairs, "source_checksum")
    assert "could not be checked" not in str(compare({name: tmp_path / name for name in "ab"}))


def test_labels_must_agree_and_unlike_tests_are_called_out(stored):
    ours = stored(grade=[0.1, 0.2], unit=["u", "v"], group=["x", "y"], psnr=[1, 2])
    for column in ("unit", "group"):
        with pytest.raises(cw.InputError, match=f"the {column} of pair '0' is"):
            compare({"ours": ours, "theirs": stored(grade=[0.1, 0.2], **{column: ["w", None]})})
    both = compare({"theirs": stored(grade=[0.1, 0.2]), "ours": ours})
    assert (
        set(both.table.group) == {"all", "x", "y"} and "only some runs have them: the metrics 'psnr'" in both.notes[0]
    )
    for changes, warning in (({0: NOTHING}, "Only some runs had nothing"), ({0: {"audited": 0.5}}, "75% for 'theirs'")):
        with pytest.warns(UserWarning, match=warning):
            both = compare({"ours": ours, "theirs": stored(changes, grade=[0.1, 0.2])})
        assert warning in both.notes[0]


def test_a_failure_stays_in_though_its_action_is_spelled_otherwise(stored):
    columns = {"grade": [0.0, 0.0], "action": ["thin", "thin"]}
    both = compare({"a": stored(**columns), "b": stored({1: FAILED | {"action": "0"}}, **columns)}, by="action")
    assert means(both, "thin").acceptance.tolist() == [1, 0.5]


def test_an_unfinished_run_needs_partial(stored):
    folders = {name: stored(grade=[0.1] * 20) for name in "ab"}
    (folders["b"] / "parts/part-000000.parquet").unlink()
    with pytest.raises(cw.InputError, match="holds 4 of 20"):
        compare(folders)
    assert set((both := compare(folders, partial=True)).table["count"]) == {4} and "'b' is unfinished" in str(both)


def test_format_1_is_compared_under_the_same_auditor_only(stored, tmp_path):
    both = compare({"a": OLD, "b": OLD})
    assert means(both).loc["a"].tolist() == pytest.approx([1 / 3, 0.4 / 3])
    both.write(html=tmp_path / "page.html")
    assert "row 0, column 1" in (tmp_path / "page.html").read_text("utf-8")

    def new(**settings):
        auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), **{"threshold": 0.02} | settings)
        return stored(auditor=auditor, id=["007", "008", "009"], grade=[0.0] * 3)

    with pytest.warns(UserWarning, match="'old' have format 1"):
        assert compare({"old": OLD, "new": new()}).pairs.difference[0] == pytest.approx(-2 / 3)
    with pytest.raises(cw.InputError, match=r"different auditors \(threshold: 0.03 against 0.02\)"):
        compare({"old": OLD, "new": new(threshold=0.03)})
    with pytest.raises(cw.InputError, match="min_audited"):
        compare({"old": OLD, "new": new(), "other": new(min_audited=0.5)})


def test_bad_arguments_are_named(stored, tmp_path):
    folder = stored(grade=[0.1], prompt=["cat"])
    for results, options, message in (
        ([folder], {}, "a list"),
        ({}, {}, "no named folder"),
        ({1: folder}, {}, "name was 1"),
        ({"a": None}, {}, "results of 'a'"),
        ({"a": tmp_path}, {}, "has no run.json"),
        ({"a": folder}, {"by": "grade"}, "one of 'group', 'action', 'unit', 'prompt'"),
        ({"a": folder}, {"by": ["group"]}, "by was"),
        (dict.fromkeys(map(str, range(201)), folder), {}, "at most 200"),
    ):
        with pytest.raises(cw.InputError, match=message):
            compare(results, **options)
