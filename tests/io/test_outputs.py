"""An output replaces only an earlier one of its kind."""

import os
import tarfile

import pytest
from matplotlib.figure import Figure

import cwtorch as cw
from cwtorch.io import outputs
from cwtorch.io.run_files import is_run_file

TABLE = outputs.starts_with(b"a,b\n")


def write(path):
    with outputs.replacing(path, TABLE) as draft:
        draft.write_bytes(b"a,b\nnew")


@pytest.mark.parametrize("before", [None, b"", b"a,b\nold"])
@pytest.mark.parametrize("linked", [False, True])
def test_a_free_empty_or_own_file_is_written_and_a_link_stays_a_link(tmp_path, before, linked):
    path = file = tmp_path / "file"
    if before is not None:
        file.write_bytes(before)
    if linked:
        (path := tmp_path / "link").symlink_to(file)
    write(path)
    assert file.read_bytes() == b"a,b\nnew" and path.is_symlink() == linked


def test_anything_else_is_left_alone(tmp_path):
    (tmp_path / "mine").write_bytes(b"a,b,notes\n")
    (tmp_path / "link").symlink_to(tmp_path / "mine")
    (tmp_path / "folder").mkdir()
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
    for path in (before := sorted(tmp_path.iterdir())):
        with pytest.raises(cw.InputError, match="left alone"):
            write(path)
    assert sorted(tmp_path.iterdir()) == before and (tmp_path / "link").read_bytes() == b"a,b,notes\n"


def test_inputs_and_the_files_of_a_run_are_refused_under_any_name(tmp_path):
    (tmp_path / "run/parts").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text('{"cwtorch_results": 1}')
    (tmp_path / "alias").symlink_to(tmp_path / "run")
    (tmp_path / "latest").symlink_to(tmp_path / "run/run-auditor.safetensors")
    for name in ("run/run.json", "alias/report.html", "alias/parts/part-000007.parquet", "latest", "new/run.json"):
        with pytest.raises(cw.InputError, match="file of a result folder"):
            outputs.check_output(tmp_path / name, lambda _: True, planned=tmp_path / "new")
    with pytest.raises(cw.InputError, match="also an input"):
        outputs.check_output(tmp_path / "alias/a.csv", TABLE, inputs=[None, tmp_path / "run/parts/../a.csv"])
    with pytest.raises(cw.InputError, match="does not exist"):
        outputs.check_output(tmp_path / "other/a.csv", TABLE, planned=tmp_path / "new")
    for name in ("run/rows.csv", "report.html", "new/rows.csv"):
        assert outputs.check_output(tmp_path / name, TABLE, planned=tmp_path / "new") == tmp_path / name


def test_a_users_picture_in_an_old_result_folder_is_not_taken_for_ours(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "run.json").write_text('{"cwtorch_results": 1}')
    for name in ("3-77.jpg", "3-77.txt", "2024-01.jpg"):
        (tmp_path / "pictures" / name).touch()
    assert {path.name for path in (tmp_path / "pictures").iterdir() if is_run_file(path)} == {"3-77.jpg", "3-77.txt"}


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_figure_replaces_only_our_own(tmp_path, suffix):
    figure, path = Figure((1, 1)), tmp_path / f"plot.{suffix}"
    outputs.save_figure(figure, path)
    outputs.save_figure(figure, path)
    if suffix == "png":
        figure.savefig(path)
    else:  # as after a drawing program, which keeps the metadata
        path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(cw.InputError, match="left alone"):
        outputs.save_figure(figure, path)


def test_saved_objects_are_told_by_their_kind(tmp_path):
    cw.Auditor(cw.atlas.identity(), cw.grid(2)).save(tmp_path / "a")
    assert outputs.saved("auditor")(tmp_path / "a") and not outputs.saved("model")(tmp_path / "a")
    with tarfile.open(tmp_path / "backup", "w") as archive:
        archive.add(tmp_path / "a")
    assert not outputs.saved("auditor")(tmp_path / "backup")
