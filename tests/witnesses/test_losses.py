"""The structural and feature losses, and the kernels behind the new ops."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torchvision
from skimage.metrics import structural_similarity
from torch.nn.functional import avg_pool2d, normalize

import cwtorch as cw
from cwtorch_kernels.features.op import FEATURE_DISTANCE
from cwtorch_kernels.gram.op import GRAM
from cwtorch_kernels.ssim.op import DISSIMILARITY, DISSIMILARITY_BACKWARD


def small_network():
    layers = torch.nn.Conv2d(3, 6, 3, padding=1), torch.nn.BatchNorm2d(6), torch.nn.Tanh(), torch.nn.Dropout(0.5)
    return torch.nn.Sequential(*layers, torch.nn.AvgPool2d(2))


LOSSES = {"dssim": lambda: "dssim", "features": lambda: cw.FeatureDistance(small_network())}


def test_dssim_equals_scikit_image_away_from_the_border(device):
    edited = torch.rand(2, 3, 27, 35)
    witnesses = (edited[:, None] + torch.tensor([0.02, 0.3])[:, None, None, None] * torch.randn(2, 2, 3, 27, 35)).clamp(
        0, 1
    )
    masks = torch.zeros(2, 27, 35)
    masks[0, 5:-5, 5:17], masks[1, 5:-5, 17:-5] = 1, 1
    roles = cw.Roles.from_masks(torch.cat([masks, torch.ones(1, 27, 35)]))
    costs = cw.regional_costs(edited.to(device), witnesses.to(device), roles, "dssim").detach().cpu()
    options = {
        "gaussian_weights": True,
        "use_sample_covariance": False,
        "data_range": 1,
        "channel_axis": 0,
        "full": True,
    }
    for b, q in np.ndindex(2, 2):
        truth = structural_similarity(edited[b].detach().double().numpy(), witnesses[b, q].double().numpy(), **options)[
            1
        ]
        assert costs[b, q, :2].tolist() == pytest.approx(
            [(1 - truth[:, mask > 0].mean()) / 2 for mask in masks], rel=1e-4
        )


def test_dssim_of_flat_images_has_no_border_effect():
    for size in (1, 3), (20, 13):
        costs = cw.regional_costs(
            torch.full((1, 1, *size), 0.6), torch.full((1, 1, 1, *size), 0.3), cw.grid(1, 3), "dssim"
        )
        assert costs.flatten().tolist() == pytest.approx([(1 - (0.36 + 1e-4) / (0.45 + 1e-4)) / 2] * 3, abs=1e-4)


@pytest.mark.parametrize("learning", [False, True])
def test_features_of_a_resnet_equal_the_formula(device, learning):
    net, images = torchvision.models.resnet18().eval(), torch.rand(2, 3, 3, 32, 32)
    loss = cw.FeatureDistance(net, ["layer1", "layer2"])
    edited, witnesses = images[:, 0].to(device).requires_grad_(learning), images[:, 1:].to(device)
    costs = cw.regional_costs(edited, witnesses, cw.grid(2), loss).detach().cpu()
    scaled = torchvision.transforms.functional.normalize(images.flatten(0, 1), loss.mean, loss.std)
    first = net.layer1(net.maxpool(net.relu(net.bn1(net.conv1(scaled)))))
    units = [normalize(each, dim=1).unflatten(0, (2, 3)) for each in (first, net.layer2(first))]
    means = [avg_pool2d((each[:, 1:] - each[:, :1]).square().sum(2), each.shape[3] // 2) for each in units]
    torch.testing.assert_close(costs, (sum(means) / 2).sqrt().flatten(2) / 2, rtol=1e-3, atol=1e-5)


def test_under_warps_a_witness_shows_the_edit_where_only_others_are_judged(device):
    source, edited = torch.rand(2, 2, 3, 20, 24, device=device)
    loss, roles = cw.FeatureDistance(small_network()), cw.grid(2)
    auditor = cw.Auditor(cw.atlas.shifts([(0, 2), (3, 2), (0, 99)]), roles, loss, threshold=1)
    edited[..., :2] = 0.5  # no shift knows these columns
    free = torch.zeros(2, 20, 24, dtype=torch.bool, device=device)
    free[..., :2] = True
    lower = torch.cat([edited[..., :3, :], source.roll((3, 2), (2, 3))[..., 3:, :]], 2)
    expected = cw.regional_costs(edited, torch.stack([source.roll(2, 3), lower], 1), roles, loss, free)
    edited[..., :2] = torch.nan
    for _ in range(2):
        costs = auditor.costs(source, edited)
        torch.testing.assert_close(costs[:, 0], expected[:, 0])
        torch.testing.assert_close(costs[:, 1, 2:], expected[:, 1, 2:])  # the roles that it knows all rows of


@pytest.mark.parametrize("name", LOSSES)
def test_a_free_mask_leaks_nothing_and_the_shift_is_found(device, name):
    source = torch.rand(2, 3, 20, 24, device=device)
    edited, free = source.roll(1, 3), torch.zeros(2, 20, 24, dtype=torch.bool, device=device)
    edited[0, :, 5:9, 5:9], edited[1, :, 5:9, 5:9], free[:, 5:9, 5:9] = 0, torch.nan, True
    auditor = cw.Auditor(cw.atlas.shifts(1), cw.grid(2), LOSSES[name](), threshold=1e-3)
    verdict = auditor(source, edited, free=free)
    assert not verdict.grade.any() and [auditor.atlas.names[each] for each in verdict.witness] == ["right 1"] * 2
    for learning in (False, True):
        verdict = auditor(source, edited.requires_grad_(learning))
        assert verdict.valid.tolist() == [True, False] and not verdict.accepted.any() and verdict.blocked[0, 0]
    assert torch.autograd.grad(verdict.grade[0], edited)[0].isfinite().all()
    assert auditor.explain(source[0], edited[0]).certificate == [0] and len(auditor(source[:0], edited[:0])) == 0
    with pytest.raises(cw.InputError, match="value_range"):
        auditor(source, 255 * source)


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_ranges_autocast_and_compilation(device, name):
    source, edited = torch.rand(2, 2, 3, 12, 14, device=device)
    loss, atlas = LOSSES[name](), cw.atlas.rotations([0, 5], border="fill")
    auditor = cw.Auditor(atlas, cw.grid(2), loss, threshold=0.1)
    costs = auditor.costs(source, edited)
    signed = cw.Auditor(atlas, cw.grid(2), loss, threshold=0.1, value_range=(-1, 1))
    torch.testing.assert_close(signed.costs(2 * source - 1, 2 * edited - 1), costs)
    torch.testing.assert_close(cw.regional_costs(edited, atlas.render(source), cw.grid(2), loss), costs)
    compiled = torch.compile(lambda a, b: auditor(a, b).grade, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(source, edited), costs.amax(2).amin(1))
    with torch.autocast(device.type, torch.bfloat16):
        learning = auditor.costs(source.requires_grad_(), edited.requires_grad_())
    torch.testing.assert_close(learning, costs)
    slopes = torch.autograd.grad(learning.sum(), (source, edited))
    steps = [2e-3 * each / each.abs().max() for each in slopes]
    with torch.no_grad():
        ahead, behind = (auditor.costs(source + sign * steps[0], edited + sign * steps[1]).sum() for sign in (1, -1))
    assert (ahead - behind).item() / 2 == pytest.approx(
        sum((a * b).sum().item() for a, b in zip(slopes, steps, strict=True)), rel=0.01
    )


def test_a_module_for_grey_images_gets_them_as_they_are():
    net, (edited, witness) = torch.nn.Conv2d(1, 4, 1), torch.rand(2, 1, 1, 6, 6)
    truth = (normalize(net(edited), dim=1) - normalize(net(witness), dim=1)).square().sum(1).mean().sqrt() / 2
    assert cw.regional_costs(edited, witness[None], cw.grid(1), cw.FeatureDistance(net)).item() == pytest.approx(
        truth.item(), rel=1e-5
    )


def test_the_backbone_is_frozen_and_checked_on_load(tmp_path):
    net, (source, edited) = small_network(), torch.rand(2, 2, 1, 8, 8)
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), cw.FeatureDistance(net), threshold=0.1)
    before = auditor(source, edited).grade
    auditor.save(tmp_path / "a")
    assert torch.equal(cw.Auditor.load(tmp_path / "a", backbone=net)(source, edited).grade, before)
    parent = torch.nn.ModuleList([auditor, net]).half().train()
    assert torch.equal(auditor(source, edited).grade, before) and not before.requires_grad
    assert len(list(parent.parameters())) == len(list(net.parameters()))
    for backbone, message in (None, "missing"), (small_network(), "other weights"):
        with pytest.raises(cw.InputError, match=message):
            cw.Auditor.load(tmp_path / "a", backbone=backbone)
    with pytest.raises(cw.InputError, match="layers"):
        cw.FeatureDistance(net, ["absent"])
    with pytest.raises(cw.InputError, match="layers="):
        cw.regional_costs(edited, source[:, None], cw.grid(2), cw.FeatureDistance(torch.nn.Flatten()))


@pytest.mark.parametrize("route", ["copy", "pickle", "another device"])
def test_a_backbone_stays_frozen_wherever_it_goes(route):
    loss = cw.FeatureDistance(small_network().train(), layers=["3"])  # after batch normalisation and dropout
    edited, witnesses = torch.rand(4, 3, 8, 8), torch.rand(4, 1, 3, 8, 8)
    expected = cw.regional_costs(edited, witnesses, cw.grid(2), loss)
    if route == "another device":
        loss._modules = {torch.device("meta"): loss._modules[edited.device]}  # so that the CPU needs a copy
    else:
        loss = copy.deepcopy(loss) if route == "copy" else pickle.loads(pickle.dumps(loss))
    assert torch.equal(cw.regional_costs(edited, witnesses, cw.grid(2), loss), expected)
    assert not any(each.training for each in loss._modules[edited.device].modules())


class Permuted(torch.nn.Module):
    def __init__(self, net, only_height=None):
        super().__init__()
        self.net, self.only_height = net, only_height

    def forward(self, images):
        assert self.only_height in (None, images.shape[2])
        return [self.net(images).permute(0, 2, 3, 1).contiguous(), self.net(images)]


@pytest.mark.parametrize(("size", "fixed"), [((12, 12), False), ((12, 20), False), ((16, 16), True), ((12, 20), True)])
def test_feature_maps_may_have_their_channels_last(size, fixed):
    net, edited, witnesses = small_network(), torch.rand(2, 3, *size), torch.rand(2, 1, 3, *size)
    losses = cw.FeatureDistance(Permuted(net, size[0] if fixed else None)), cw.FeatureDistance(net)
    torch.testing.assert_close(*(cw.regional_costs(edited, witnesses, cw.grid(2), loss) for loss in losses))


def test_the_reference_gradient_of_dssim_is_that_of_autograd():
    edited, witnesses = (
        torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 2, 7, 13), (1, 2, 2, 7, 13))
    )
    norms, slopes = (torch.rand(1, 7, 13) < 0.8).double(), torch.randn(1, 2, 7, 13, dtype=torch.float64)
    truth = torch.autograd.grad(
        DISSIMILARITY.reference(edited, witnesses, norms, [0, 2, -1, 3]), (edited, witnesses), slopes
    )
    torch.testing.assert_close(
        DISSIMILARITY_BACKWARD.reference(slopes, edited, witnesses, norms, [0, 2, -1, 3], True), truth
    )


def kernel_problems():
    edited, basis = torch.rand(2, 3, 41, 37), torch.rand(2, 4, 3, 41, 37)
    keep, labels = torch.rand(2, 41, 37) < 0.8, cw.Roles.from_labels(torch.randint(-1, 3, (2, 41, 37)), count=4)
    members, boxes, *_ = labels.layout(41, 37, edited.device)
    maps = torch.randn(2, 2, 7, 35, 33).relu() * (torch.rand(2, 2, 1, 35, 33) < 0.8)  # some vectors are silent
    yield GRAM, (edited, basis, members, boxes, None, False, [0, 1, -1, 2]), 1e-10
    yield GRAM, (edited, basis[:, 1:2], members, boxes, keep, True, [0, 2, 0, 1]), 1e-10
    yield DISSIMILARITY, (edited, basis, keep * (1 + 0.1 * torch.rand(2, 41, 37)), [0, 1, -1, 2]), 1e-3
    slopes, basis[1, 1, 0, 3, 3] = torch.randn(2, 4, 41, 37) * torch.tensor([1, 1, 0, 1])[:, None, None], torch.nan
    yield DISSIMILARITY_BACKWARD, (slopes, edited, basis, keep.float(), [0, 1, -1, 2], True), 1e-4
    yield FEATURE_DISTANCE, tuple(maps), 1e-6


@pytest.mark.parametrize("index", range(5))
def test_kernels_equal_their_references(device, index):
    op, arguments, tolerance = list(kernel_problems())[index]
    moved = [each.to(device) if isinstance(each, torch.Tensor) else each for each in arguments]
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True, "check_device": False}
    torch.testing.assert_close(op.custom(*moved), op.reference(*arguments), **options)
    torch.library.opcheck(op.custom, moved, test_utils=("test_schema", "test_faketensor"))


def test_a_hole_in_one_image_spoils_only_the_feature_costs_that_it_lies_in():
    loss, roles = cw.FeatureDistance(torch.nn.Conv2d(3, 4, 1)), cw.grid(1, 2)
    edited, witnesses = torch.rand(2, 3, 8, 8), torch.rand(2, 2, 3, 8, 8)
    expected = cw.regional_costs(edited, witnesses, roles, loss)
    witnesses[0, 1, 2, 3, 7], expected[0, 1, 1] = torch.inf, torch.nan
    torch.testing.assert_close(cw.regional_costs(edited, witnesses, roles, loss), expected, equal_nan=True)
    edited[1, 0, 0, 0], expected[1, :, 0] = torch.nan, torch.nan
    torch.testing.assert_close(cw.regional_costs(edited, witnesses, roles, loss), expected, equal_nan=True)
