"""Ranges and layouts that would flatter an edit, odd kinds of tensor, and settings that change."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torchvision import tv_tensors

import cwtorch as cw
from tests.verdicts import assert_same

PICTURE, OTHER = torch.randint(0, 256, (2, 2, 3, 16, 20), generator=torch.Generator().manual_seed(0)) / 255


def auditor(atlas=None, threshold=0.02, **options):
    return cw.Auditor(atlas or cw.atlas.identity(), cw.grid(2), threshold=threshold, **options)


TOO_WIDE = {
    "0 to 1 as 8-bit": (lambda x: x, (0, 255)),
    "-1 to 1 as 8-bit": (lambda x: 2 * x - 1, (0, 255)),
    "0 to 1 as 12-bit": (lambda x: x.double(), (0, 4095)),
    "0 to 1 as Hounsfield units": (lambda x: x.half(), (-1024, 3071)),
    "divided twice": (lambda x: x / 255, (0, 1)),
    "divided twice, then centred": (lambda x: 2 * x / 255 - 1, (-1, 1)),
}


@pytest.mark.parametrize("case", TOO_WIDE)
def test_a_range_that_is_far_too_wide_is_refused_or_invalid(case, device):
    scale, value_range = TOO_WIDE[case]
    source, edited = scale(PICTURE).to(device), scale(OTHER).to(device)
    plain = auditor(value_range=value_range)
    for call in (
        plain,
        plain.costs,
        auditor(loss="dssim", value_range=value_range),
        auditor(cw.atlas.gain_bias(), value_range=value_range),
        lambda a, b: plain.calibrate(a, b, coverage=0.5),
        lambda a, b: plain.explain(a[0], b[0]),
        lambda a, b: cw.regional_costs(b, a[:, None], cw.grid(2), value_range=value_range),
        lambda a, b: cw.project(plain, a, b, range(2), range(2)),
    ):
        with pytest.raises(cw.InputError, match="in pair 0, which is almost none of value_range"):
            call(source, edited)
    assert plain(source, edited, sync=False).reasons == ["range too wide"] * 2


HONEST = {
    "black": (0 * PICTURE, (0, 1)),
    "flat and nearly black": (0 * PICTURE + 0.001, (0, 1)),
    "grey with faint noise": (0.5 + PICTURE / 1000, (0, 1)),
    "the same, around 0": (PICTURE / 1000, (-1, 1)),
    "dark": (PICTURE / 50, (0, 1)),
    "two levels of 8 bits": (PICTURE.round() / 255, (0, 1)),
    "the same in bfloat16": ((PICTURE.round() / 255).bfloat16(), (0, 1)),
    "the same, centred": (PICTURE.round() / 127.5 - 1, (-1, 1)),
    "the same, raw": (PICTURE.round(), (0, 255)),
    "a dark 16-bit frame": (255 * PICTURE / 65535, (0, 1)),
    "one star in the last corner": (torch.nn.functional.pad(PICTURE / 999, (0, 1), value=0.5), (0, 1)),
}


@pytest.mark.parametrize("case", HONEST)
def test_honest_dark_and_flat_pictures_work(case, device):
    source, value_range = HONEST[case]
    edited = source + 1e-4 * torch.rand_like(source)
    assert auditor(value_range=value_range)(source.to(device), edited.to(device)).accepted.all()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_channels_in_the_last_axis_are_refused(channels):
    images = torch.rand(2, 16, 20, channels)
    with pytest.raises(cw.InputError, match=r"channels last.*source.movedim\(-1, -3\)"):
        auditor()(images, images)
    with pytest.raises(cw.InputError, match="channels last"):
        cw.regional_costs(images, images[:, None], cw.grid(2))
    latents = torch.rand(2, 16, 4, 4)
    assert auditor()(latents, latents).accepted.all()


ODD = {
    "subclass": lambda x: x.as_subclass(tv_tensors.Mask),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "wrapper": lambda x: TwoTensor(x, x.clone()),
    "negated": lambda x: torch._neg_view(-x),
    "lazy zero": lambda x: torch._efficientzerotensor(x.shape),
}


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("name", ["source", "edited", "free"])
def test_tensors_that_do_not_hold_their_values_plainly_give_the_same_grade(kind, name):
    arguments = {"source": PICTURE, "edited": OTHER, "free": (PICTURE[:, 0] > 0.7).float()}
    arguments[name] = arguments[name] * (kind != "lazy zero")
    audit = auditor(cw.atlas.shifts(1))
    expected = audit(**arguments).grade  # which also prepares launches for this signature
    grade = audit(**{**arguments, name: ODD[kind](arguments[name])}, sync=False).grade
    assert torch.equal(getattr(grade, "a", grade), expected)


@pytest.mark.parametrize("loss", ["rmse", "dssim"])
def test_a_lazy_zero_from_autograd_gives_a_zero_gradient(loss):
    edited = OTHER.clone().requires_grad_()
    audit = auditor(loss=loss)
    for output in (audit(PICTURE, edited).grade, audit.costs(PICTURE, edited)):
        assert torch.autograd.grad(output.sum(), edited, retain_graph=True)[0].any()
        assert not torch.autograd.grad(output.sgn().sum(), edited)[0].any()


def test_one_auditor_serves_calls_of_every_signature_in_any_order(device):
    audit, free = auditor(cw.atlas.shifts(1), threshold=0.4), (PICTURE[:, 0] > 0.7).to(device)
    source, edited = PICTURE.to(device), OTHER.to(device)
    off_by_one = torch.cat([edited.new_zeros(1), edited.flatten()])[1:].view_as(edited)
    roles = [cw.Roles.from_labels(torch.randint(0, 3, (2, 16, 20))) for _ in range(2)]
    calls = [
        {},
        {"edited": off_by_one},
        {"edited": edited.contiguous(memory_format=torch.channels_last)},
        {"source": source[:1], "edited": edited[:1]},
        {"diagnostics": False},
        *({"action": each} for each in (1, 2, [3, 4])),
        *({"free": each} for each in (free, ~free, free[:, None].float())),
        *({"roles": each} for each in roles),
    ]
    for call in [*calls, *reversed(calls)]:
        arguments = {"source": source, "edited": edited, **call}
        assert_same(audit(**arguments), copy.deepcopy(audit)(**arguments))


def test_a_verdict_outlives_later_calls_and_can_be_stored(device):
    audit, file = auditor(), io.BytesIO()
    verdict = audit(PICTURE.to(device), PICTURE.to(device))
    audit(PICTURE.to(device), OTHER.to(device))
    assert verdict.accepted.all() and not verdict.blocked.any()
    assert_same(pickle.loads(pickle.dumps(verdict)), verdict)
    fields = {name: getattr(verdict, name) for name in ("grade", "witness", "accepted", "certificate")}
    as_on_a_gpu = {name: verdict._selection.storage_slice(name) for name in fields}
    torch.save([fields, as_on_a_gpu], file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), [fields, fields])


def test_a_setting_takes_effect_at_once_and_is_checked():
    audit = auditor()
    assert not audit(PICTURE, PICTURE + 0.1).accepted.any()
    for name, value in [("threshold", 0.06), ("value_range", (-1, 1))]:
        setattr(audit, name, value)
    assert audit(PICTURE, PICTURE + 0.1).accepted.all()
    audit.loss, audit.roles = "max", cw.grid(1)
    assert torch.equal(audit(PICTURE, OTHER).grade, (PICTURE - OTHER).abs().amax((1, 2, 3)) / 2)
    with pytest.raises(cw.InputError, match="threshold was -1"):
        audit.threshold = -1


def by_action(order):
    return auditor(cw.atlas.shifts([{"stay": (0, 0), "move": (0, 1)}[name] for name in order], actions=order))


def test_thresholds_belong_to_the_names_of_actions():
    saved, other = by_action(["stay", "move"]), by_action(["move", "stay"])
    edited = torch.stack([PICTURE[0] + 0.01, PICTURE[1].roll(1, 2) + 0.2])
    saved.calibrate(PICTURE, edited, coverage=0.5, action=["stay", "move"])
    other.load_state_dict(saved.state_dict())
    assert other.action_thresholds == pytest.approx({"stay": 0.01, "move": 0.2}, rel=1e-4)
    torch.testing.assert_close(other.costs(PICTURE, edited), saved.costs(PICTURE, edited).flip(1))
    with pytest.raises(cw.InputError, match="calibrated for the actions"):
        auditor(cw.atlas.shifts(1)).load_state_dict(saved.state_dict())

    other.action_thresholds["stay"] = 0.02
    assert other(PICTURE, edited).grade[0].item() == pytest.approx(0.5, rel=1e-4)
    other.threshold = 0.05
    assert other.action_thresholds is None and other(PICTURE, edited).accepted.tolist() == [True, False]


def test_a_format_1_checkpoint_keeps_its_thresholds():
    parent = torch.nn.ModuleDict({"audit": by_action(["stay", "move"])})
    parent.load_state_dict({"audit._extra_state": torch.tensor([1, 0.25, 0.5], dtype=torch.float64)})
    assert (parent["audit"].threshold, parent["audit"].action_thresholds) == (1, {"stay": 0.25, "move": 0.5})
