"""Chunks, empty batches, saved files and bad input."""

import copy
import dataclasses
import inspect
import pickle
from pathlib import Path

import pytest
import torch

import cwtorch as cw
from cwtorch.audit.settings import OPTIONS, PARTS, Settings
from cwtorch.io import storage
from tests.verdicts import assert_same

TRANSFORMS = {"same": lambda x: x, "dim": lambda x: x / 2}
SOURCE, EDITED = torch.rand(2, 5, 3, 12, 16, generator=torch.Generator().manual_seed(0))
AUDITOR = cw.Auditor(cw.atlas.shifts(1), cw.grid(2, 2), threshold=0.4)


def test_a_large_batch_is_chunked_with_its_roles_masks_and_actions(monkeypatch):
    sizes = []
    atlas = cw.atlas.from_transforms({**TRANSFORMS, "spy": lambda x: sizes.append(len(x)) or x.flip(3)})
    auditor = cw.Auditor(atlas, cw.grid(2, 2), threshold=0.4)
    roles = cw.Roles.from_labels(torch.randint(0, 3, (5, 12, 16)))
    options = {"roles": roles, "free": torch.rand(5, 12, 16) < 0.3, "action": [0, 1, 2, 1, 0]}
    whole = auditor(SOURCE, EDITED, **options)
    monkeypatch.setitem(cw.audit.evaluate.base.CHUNK_VALUES, "cpu", 2 * 3 * 12 * 16)
    assert_same(copy.deepcopy(auditor)(SOURCE, EDITED, **options), whole)
    assert sizes == [5, 2, 2, 1]


@pytest.mark.parametrize(
    "atlas", [cw.atlas.rotations([5]), cw.atlas.stored(), cw.atlas.from_transforms(TRANSFORMS)], ids=repr
)
@pytest.mark.parametrize("labelled", [False, True])
def test_an_empty_batch_gives_an_empty_verdict(atlas, labelled, device):
    edited = EDITED[:0].to(device)
    source = edited[:, None] if atlas.kind == "stored" else edited
    roles = cw.Roles.from_labels(edited[:, 0].long(), count=4) if labelled else None
    verdict = cw.Auditor(atlas, cw.grid(2, 2), threshold=0.1)(source, edited, free=edited[:, 0], action=[], roles=roles)
    assert (len(verdict), verdict.certificate.shape, verdict.audited.shape, verdict.repair.shape) == (
        0,
        (0, 4),
        (0,),
        (0,),
    )


def test_the_identity_takes_a_single_row_and_labels_with_no_role_are_invalid():
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(1, 2), threshold=0.1)
    assert auditor(SOURCE[:, :, :1], SOURCE[:, :, :1]).grade.tolist() == [0] * 5
    assert not auditor(SOURCE, SOURCE, roles=cw.Roles.from_labels(torch.full((12, 16), -1))).valid.any()


def test_without_diagnostics_the_rest_is_the_same():
    verdict = AUDITOR(SOURCE, EDITED)
    assert_same(
        AUDITOR(SOURCE, EDITED, diagnostics=False), dataclasses.replace(verdict, local=None, repair=None, blocked=None)
    )
    assert verdict.requested is None
    with pytest.raises(TypeError, match="accepted"):
        bool(verdict)


def test_without_syncs_an_unknown_action_index_is_invalid():
    verdict = AUDITOR(SOURCE, EDITED, action=torch.tensor([0, 9, 8, -1, 2]), sync=False)
    assert verdict.valid.tolist() == [True, False, True, False, True]


def test_without_syncs_nothing_is_read_on_the_host():
    """Tensors on the meta device hold no values, so any read would raise."""
    source, edited = SOURCE.to("meta"), EDITED.to("meta")
    roles = cw.Roles.from_labels(edited[:, 0].long(), count=3, sync=False)
    verdict = AUDITOR(source, edited, action=edited[:, 0, 0, 0].long(), free=edited[:, 0] > 0, roles=roles, sync=False)
    assert verdict.certificate.shape == (5, 3)


def test_certify_takes_100_000_roles_and_requested_witnesses(device):
    costs = torch.rand(2, 3, 100_000, device=device)
    grades = costs.sort(descending=True).values[..., 500]
    verdict = cw.certify(costs, 0.5, 500, action=torch.tensor([2, 0]))
    assert torch.equal(verdict.grade, grades.amin(1))
    assert verdict.requested.tolist() == [grades[0, 2], grades[1, 0]]
    assert verdict.repair.tolist() == [(costs[0, 2] > 0.5).sum(), (costs[1, 0] > 0.5).sum()]
    assert verdict.certificate.sum(1).tolist() == [501, 501]


def saved_kinds():
    masks = cw.Roles.from_masks(torch.rand(2, 12, 16), ["a", "b"])
    labels = cw.Roles.from_labels(torch.randint(-1, 3, (12, 16)))
    return [
        (cw.Auditor(cw.atlas.rotations([0, 9], ["z", "a"]), masks, "mae", 1, None, (-1, 1), 0.5, 2), SOURCE, None),
        (cw.Auditor(cw.atlas.stored(), labels), torch.stack([SOURCE, SOURCE / 2], 1), None),
        (cw.Auditor(cw.atlas.from_transforms(TRANSFORMS), cw.grid(2, 3)), SOURCE, dict(reversed(TRANSFORMS.items()))),
    ]


@pytest.mark.parametrize("kind", range(3))
def test_a_saved_auditor_gives_the_same_verdicts(kind, tmp_path):
    auditor, source, transforms = saved_kinds()[kind]
    auditor.calibrate(source, EDITED, coverage=0.5, action=[0, 1, 0, 1, 0])
    auditor.save(tmp_path / "auditor")
    free = torch.rand(5, 12, 16) < 0.01
    twins = [cw.Auditor.load(tmp_path / "auditor", transforms), copy.deepcopy(auditor)]
    for twin in twins if transforms else [*twins, pickle.loads(pickle.dumps(auditor))]:
        assert_same(twin(source, EDITED, action=1, free=free), auditor(source, EDITED, action=1, free=free))
        assert twin.fingerprint() == auditor.fingerprint()
    auditor.threshold = 2
    assert twins[0].fingerprint() != auditor.fingerprint()


def test_a_format_1_file_opens_whole():
    auditor = cw.Auditor.load(Path(__file__).with_name("auditor-format-1.safetensors"))
    assert (auditor.atlas.names, auditor.atlas.border) == (("no shift", "right 1"), "fill")
    assert (auditor.roles.names, auditor.action_thresholds) == (("left", "right"), {"stay": 0.25, "move": 0.5})
    settings = (
        auditor.loss,
        auditor.exceptions,
        auditor.threshold,
        auditor.value_range,
        auditor.min_support,
        auditor.free_margin,
    )
    assert settings == ("mae", 1, 1.0, (-1, 1), 0.5, 2)
    assert auditor.min_audited == AUDITOR.min_audited
    source = torch.tensor([[[[1.0, 0, 0, 0], [1, 0, 0, 0]]]])
    assert auditor.costs(source, source).tolist() == [[[0, 0], [1.5, 0]]]


def test_every_setting_is_a_keyword_with_the_same_default():
    assert set(inspect.signature(cw.Auditor).parameters) == {*PARTS, *OPTIONS, "threshold"}
    assert AUDITOR.settings == Settings(*AUDITOR.settings[: -len(Settings._field_defaults)])


def test_a_format_2_file_opens_whole():
    auditor = cw.Auditor.load(Path(__file__).with_name("auditor-format-2.safetensors"))
    assert (auditor.threshold, auditor.min_audited, auditor.max_free, auditor.roles.cells) == (
        0.75,
        0.125,
        0.25,
        (2, 3),
    )
    assert (auditor.loss, auditor.loss.scales, auditor.loss.served) == ("adaptive", (1, 2, 3, 4, 5, 6), (64, 32, True))
    assert auditor.atlas.state()[0] == {"kind": "aligned", "max_drift": 0.05, "max_tone": 0.1}


def test_damaged_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "auditor"
    AUDITOR.save(path)
    good = path.read_bytes()
    for damaged in (b"", good[:-9], good[:-1] + b"\x01", good.replace(b"0.4", b"0.9"), b"threshold = 3\n"):
        path.write_bytes(damaged)
        with pytest.raises(cw.InputError, match=r"auditor is damaged.*restore"):
            cw.Auditor.load(path)
    for kind, version, message in [("model", 1, "holds a saved model"), ("auditor", 3, "version 3.*Upgrade")]:
        storage.save(path, storage.Format(kind, [None] * (version - 1)), {}, {})
        with pytest.raises(cw.InputError, match=message):
            cw.Auditor.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    AUDITOR.save(tmp_path / "auditor")

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        saved_kinds()[0][0].save(tmp_path / "auditor")
    assert [path.name for path in tmp_path.iterdir()] == ["auditor"]
    assert cw.Auditor.load(tmp_path / "auditor").fingerprint() == AUDITOR.fingerprint()


def test_load_checks_the_names_of_transforms(tmp_path):
    saved_kinds()[2][0].save(tmp_path / "auditor")
    for transforms in (None, {"same": abs, "dark": abs}):
        with pytest.raises(cw.InputError, match=r"saved with \['same', 'dim'\]"):
            cw.Auditor.load(tmp_path / "auditor", transforms)


BAD_INPUT = {
    r"source was a float32 tensor of shape \(3, 12, 16\).*\(B,C,H,W\)": lambda: AUDITOR(SOURCE[0], EDITED),
    "edited was a str": lambda: AUDITOR(SOURCE, "edit.png"),
    "edited was a sparse": lambda: AUDITOR(SOURCE, EDITED.to_sparse()),
    "65,025 witnesses and 16,384 roles": lambda: cw.Auditor(cw.atlas.shifts(127), cw.grid(128), threshold=1)(
        *torch.rand(2, 1, 1, 256, 256)
    ),
    "edited was a bool": lambda: AUDITOR(SOURCE, EDITED > 0),
    r"source has shape \(5, 3, 12, 16\) and edited has \(4,": lambda: AUDITOR(SOURCE, EDITED[:4]),
    "source is on meta and edited is on cpu": lambda: AUDITOR(SOURCE.to("meta"), EDITED),
    "free is on meta": lambda: AUDITOR(SOURCE, EDITED, free=SOURCE[:, 0].to("meta")),
    r"free was .*\(5, 3, 12, 16\)": lambda: AUDITOR(SOURCE, EDITED, free=SOURCE),
    "action 'up 2' is unknown. Pass one of 'no shift'": lambda: AUDITOR(SOURCE, EDITED, action="up 2"),
    "action -1 is unknown": lambda: AUDITOR(SOURCE, EDITED, action=torch.tensor([0, 0, -1, 0, 0])),
    "action has 2 entries": lambda: AUDITOR(SOURCE, EDITED, action=[0, 1]),
    "roles are for 2×2 images": lambda: AUDITOR(SOURCE, EDITED, roles=cw.Roles.from_labels([[0, 1], [1, 1]])),
    "roles are for 2 images": lambda: AUDITOR(SOURCE, EDITED, roles=cw.Roles.from_masks(SOURCE[:2])),
    "roles was a tuple": lambda: cw.Auditor(cw.atlas.identity(), (4, 4)),
    "atlas was a function": lambda: cw.Auditor(cw.atlas.identity, cw.grid(2, 2)),
    "exceptions was 4.*at most 3": lambda: cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), exceptions=4),
    "exceptions was 0.5": lambda: cw.certify(SOURCE[0], 0.1, 0.5),
    r"threshold was tensor\(\[": lambda: cw.certify(SOURCE[0], torch.ones(3)),
    "threshold was nan": lambda: cw.certify(SOURCE[0], float("nan")),
    r"costs\[0, 1, 0\] is negative": lambda: cw.certify(torch.tensor([[[0.0], [-2.0]]]), 0.1),
    "active was a float32": lambda: cw.certify(SOURCE[0], 0.1, active=SOURCE[0, :, 0]),
    "loss was 'l2'": lambda: cw.regional_costs(EDITED, SOURCE[:, None], cw.grid(2, 2), "l2"),
    r"value_range was \(1, 0\)": lambda: cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), value_range=(1, 0)),
    "coverage was 97.5": lambda: AUDITOR.calibrate(SOURCE, EDITED, 97.5),
    "coherent is missing": lambda: AUDITOR.calibrate(SOURCE),
    "unit has 2 entries for 5 pairs": lambda: AUDITOR.calibrate(SOURCE, EDITED, unit=[1, 2]),
    "rows was 0": lambda: cw.grid(0, 3),
    "makes 100,000,000 roles": lambda: cw.grid(10_000, 10_000),
    "labels run from -2 to 1": lambda: cw.Roles.from_labels([[-2, 1]]),
    "labels was a float32": lambda: cw.Roles.from_labels(SOURCE[0]),
    "masks has weights from nan": lambda: cw.Roles.from_masks(SOURCE[0] * torch.nan),
    "names has 1 entries": lambda: cw.Roles.from_masks(SOURCE[0], ["a"]),
    "angles has 'rotate 5' more than once": lambda: cw.atlas.rotations([5, 5.0]),
    "warp 1 is singular": lambda: cw.atlas.affine([{}, {"scale": 0}]),
    "offsets was 1000": lambda: cw.atlas.shifts(1000),
    "border was 'wrap'": lambda: cw.atlas.shifts(1, border="wrap"),
    "witnesses has 1 images per pair": lambda: cw.Auditor(cw.atlas.stored(["a", "b"]), cw.grid(2, 2), threshold=1)(
        SOURCE[:, None], EDITED
    ),
    "the transform 'crop' returned": lambda: cw.Auditor(
        cw.atlas.from_transforms({"crop": lambda x: x[..., 1:]}), cw.grid(2, 2), threshold=1
    )(SOURCE, EDITED),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    with pytest.raises(cw.InputError, match=message):
        BAD_INPUT[message]()
