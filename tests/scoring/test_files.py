"""A command removes or replaces only what cwtorch wrote, and notices when a run's own files have changed."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import cwtorch as cw
from cwtorch.scoring import Pairs, export_csv, read_results, results, score, summarize, write_report

OLD = Path(__file__).with_name("results-v1")


@pytest.fixture
def out(folders, auditor, tmp_path):
    """A finished run of six pairs in three parts."""
    score(Pairs(*folders()), auditor, tmp_path / "out", part_size=2)
    return tmp_path / "out"


@pytest.fixture
def again(cli, tmp_path):
    inputs = (tmp_path / "sources", tmp_path / "edits", "--grid", 2, "--threshold", 0.02, "--worst", 0)
    return lambda *more, out=tmp_path / "out": cli("audit", *inputs, "--out", out, *more)


def put(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def test_a_restart_removes_the_old_run_and_nothing_else(out, again, snapshot, tmp_path):
    write_report(out, worst=1)
    drawn, before = set((out / "pictures").iterdir()), snapshot(out)
    names = "pictures/0-1.jpg pictures/2024-01.txt pictures/a/b.png parts/notes.txt parts/part-000009.parquet .a.tmp"
    for name in names.split():
        put(out / name)
    (out / "pictures/link").symlink_to(tmp_path / "sources")
    mine = {path: held for path, held in snapshot(tmp_path).items() if path not in before}
    assert len(drawn) == 2 and again("--restart", "--no-report")[0] == 0
    assert snapshot(tmp_path).items() >= mine.items() and len(read_results(out)) == 6
    assert not any(path.exists() for path in (*drawn, out / "report.html", out / "parts/part-000002.parquet"))


@pytest.mark.parametrize("name", ["run.json", "report.html", "run-auditor.safetensors", "parts/part-000000.parquet"])
@pytest.mark.parametrize("kind", ["text", "link", "table", "auditor"])
def test_a_users_file_under_one_of_our_names_stops_a_new_run_and_a_restart(
    out, auditor, snapshot, tmp_path, name, kind
):
    write_report(out, worst=0)
    ours = shutil.move(out / name, tmp_path / "moved")
    for folder in (out, tmp_path / "new"):
        path = put(folder / name, b'{"mine": 1}')
        if kind == "link":
            path.unlink()
            path.symlink_to(ours)
        elif kind == "table":
            pd.DataFrame({"id": [1]}).to_parquet(path)
        elif kind == "auditor":
            path.unlink()
            cw.Auditor(cw.atlas.identity(), cw.grid(3)).save(path)
        before = snapshot(tmp_path)
        with pytest.raises(cw.InputError, match="not from an audit"):
            score(Pairs(tmp_path / "sources", tmp_path / "edits"), auditor, folder, restart=True)
        assert snapshot(tmp_path) == before


def test_a_restart_does_not_reach_into_another_run_through_a_link(out, again, snapshot, tmp_path):
    assert again(out=tmp_path / "other")[0] == 0
    shutil.rmtree(tmp_path / "other/parts")
    (tmp_path / "other/parts").symlink_to(out / "parts")
    before = snapshot(out)
    assert again("--restart", out=tmp_path / "other")[0] == 2 and snapshot(out) == before


def test_a_bad_argument_is_refused_before_a_restart_discards_anything(out, again, snapshot):
    before = snapshot(out)
    for more in (("--workers", -1), ("--device", "abacus"), ("--csv", out / "no/rows.csv"), ("--atlas", "stored")):
        assert again("--restart", *more)[0] == 2 and snapshot(out) == before


def test_inputs_inside_the_result_folder_outlive_every_command(folders, cli, snapshot, tmp_path):
    sources, edits = folders()
    sources, edits = sources.rename(tmp_path / "pictures"), edits.rename(tmp_path / "parts")
    before, options = snapshot(tmp_path), ("--out", tmp_path, "--threshold", 0.02, "--worst", 1)
    for more in ((), (), ("--restart",)):
        code, text, _ = cli("audit", sources, edits, *options, *more)
        assert code == 0 and text.startswith("6 pairs: 0 with errors") and "Skipped" not in text
    assert (
        cli(
            "audit",
            sources,
            edits,
            *options[:2],
            "--auditor",
            tmp_path / "run-auditor.safetensors",
            "--restart",
            "--no-report",
        )[0]
        == 0
    )
    assert snapshot(tmp_path).items() >= before.items() and (tmp_path / "run-auditor.safetensors").exists()


def test_no_output_lands_on_another_file(out, again, cli, snapshot, tmp_path):
    write_report(out, worst=0)
    noted = put(tmp_path / "noted.html", (out / "report.html").read_bytes().replace(b"</h1>", b"</h1>My notes"))
    export_csv(out, sheet := tmp_path / "sheet.csv")
    sheet.write_bytes(sheet.read_bytes().replace(b"\r\n", b",notes\r\n"))
    (tmp_path / "link").symlink_to(out / "run.json")
    targets = [noted, sheet, put(tmp_path / "mine"), tmp_path / "link", tmp_path / "edits/0001.png", out / "run.json"]
    targets += [out / "run-auditor.safetensors", out / "parts/part-000001.parquet", out / "parts/part-000003.parquet"]
    before, coherent = snapshot(tmp_path), ("--coherent", tmp_path / "sources", tmp_path / "edits", "--coverage", 0.5)
    for target in targets:
        for write in (export_csv, lambda folder, path: write_report(folder, out=path)):
            with pytest.raises(cw.InputError, match=r"left alone|of a result folder"):
                write(out, target)
        assert again("--restart", "--csv", target)[0] == cli("calibrate", *coherent, "--out", target)[0] == 2
        assert cli("report", out, "--csv", target)[0] == cli("report", out, "--out", target)[0] == 2
    assert cli("report", out, "--out", tmp_path / "both", "--csv", tmp_path / "both")[0] == 2
    assert again("--csv", tmp_path / "new/report.html", out=tmp_path / "new")[0] == 2
    assert snapshot(tmp_path) == before

    shutil.copyfile(noted, out / "report.html")
    assert again()[0] == cli("report", out)[0] == 2 and (out / "report.html").read_bytes() == noted.read_bytes()


def test_each_output_replaces_its_earlier_self(out, cli, tmp_path):
    coherent = ("--coherent", tmp_path / "sources", tmp_path / "edits", "--coverage", 0.5)
    for _ in range(2):
        assert cli("report", out, "--out", tmp_path / "page", "--csv", out / "rows.csv", "--worst", 0)[0] == 0
        assert cli("report", out, "--out", out / "report.html", "--worst", 0)[0] == 0
        assert cli("calibrate", *coherent, "--out", tmp_path / "saved")[0] == 0


def test_any_edit_of_run_json_is_noticed_and_a_restart_mends_it(out, again):
    text = (out / "run.json").read_text()
    entries = json.loads(text)
    changes = [{name: 4} for name in entries.keys() - {"cwtorch_results"}] + [{"cwtorch_results": 1}, {"count": 10**30}]
    edits = [json.dumps(entries | change) for change in changes]
    edits += [json.dumps({key: value for key, value in entries.items() if key != name}) for name in entries]
    for edited in (*edits, "", "[]", text[:90]):
        (out / "run.json").write_text(edited)
        with pytest.raises(cw.InputError, match=r"run\.json is damaged"):
            summarize(out, partial=True)
    code, _, error = again()
    assert code == 2 and "--restart" in error and again("--restart")[0] == 0

    reformatted = json.dumps(json.loads((out / "run.json").read_text()), indent=4, sort_keys=True)
    (out / "run.json").write_text(reformatted, encoding="utf-8-sig", newline="\r\n")
    assert len(read_results(out)) == 6


@pytest.mark.parametrize(
    "change",
    [{"count": count} for count in (2, 4, 10**15, -3, "3")]
    + [{"part_size": 2}, {"part_size": 0}, {"threshold": 0.5}, {"input": "x"}, {"grid": [0, 2]}]
    + [{"cwtorch_results": 2}],
)
def test_edits_of_format_1_are_noticed_too(tmp_path, change):
    file = shutil.copytree(OLD, tmp_path / "old") / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    for partial in (False, True):
        with pytest.raises(cw.InputError, match=r"edited|another run"):
            summarize(file.parent, partial=partial)


def test_a_part_that_is_damaged_swapped_or_foreign_is_refused(out, again, auditor, tmp_path):
    part = out / "parts/part-000001.parquet"
    whole, table = part.read_bytes(), pq.read_table(part)
    shutil.copytree(tmp_path / "sources", tmp_path / "other-edits")  # another editor on the same benchmark
    score(Pairs(tmp_path / "sources", tmp_path / "other-edits"), auditor, tmp_path / "other", part_size=2)
    pq.write_table(table.set_column(1, "accepted", [[True, True]]), tmp_path / "flattered")
    cases = {
        (tmp_path / "other/parts" / part.name).read_bytes(): "another run",
        (out / "parts/part-000000.parquet").read_bytes(): "does not hold pairs 2 to 3",
        (tmp_path / "flattered").read_bytes(): "is damaged",
        **{whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :]: "is damaged" for k in range(0, len(whole), 199)},
        **{whole[:k]: "is damaged" for k in (0, 4, len(whole) // 2)},
    }
    for content, message in cases.items():
        part.write_bytes(content)
        with pytest.raises(cw.InputError, match=f"{part.name} .*{message}"):
            read_results(out)
    assert again()[0] == 2 and again("--restart")[0] == 0
    part.write_bytes(whole)
    with pytest.raises(cw.InputError, match="past the count"):
        read_results(out)


def test_a_format_1_folder_is_not_resumed_but_can_be_restarted(folders, again, snapshot, tmp_path):
    folders()
    out = shutil.copytree(OLD, tmp_path / "out")
    stamp = read_results(out).stamp[1]
    drawn, mine = put(out / f"pictures/1-{stamp}.jpg"), put(out / f"pictures/1-{stamp + 1}.jpg")
    put(
        out / "report.html",
        "<footer>cwtorch 0.1.0 · auditor ec · input 18</footer>\n</main>\n</body>\n</html>".encode(),
    )
    before = snapshot(out)
    code, _, error = again()
    assert code == 2 and "not resumed" in error and snapshot(out) == before
    assert again("--restart")[0] == 0 and mine.exists() and not drawn.exists() and len(read_results(out)) == 6


def test_an_interrupt_at_any_write_or_removal_leaves_a_run_to_resume(out, again, monkeypatch):
    expected, stops = read_results(out), 0
    while True:
        calls = iter(range(1000))

        def interrupted(function, calls=calls, stop=stops):
            def call(*arguments, **options):
                if next(calls) == stop:
                    raise KeyboardInterrupt
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for owner, name in ((Path, "unlink"), (Path, "replace"), (results.pq, "write_table")):
                patch.setattr(owner, name, interrupted(getattr(owner, name)))
            code, _, error = again("--restart", "--no-report")
        if code == 0:
            break
        assert code == 130 and "without --restart" in error and again("--no-report")[0] == 0
        pd.testing.assert_frame_equal(read_results(out), expected)
        stops += 1
    assert stops >= 5
