"""Metrics in the pass of an audit, against scikit-image, torchmetrics and plain statements of PIE-Bench's formulas."""

import copy
import json
import sys

import numpy as np
import pytest
import torch
import torchvision
from scipy import ndimage
from skimage import data, metrics
from torch._subclasses import FakeTensorMode
from torchmetrics.functional import image as torchmetrics
from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

import cwtorch as cw
from cwtorch.scoring.metrics import NAMES, Metrics, pixels
from cwtorch_kernels import dispatch

PLAIN, PIE = ["psnr", "mse", "ssim"], ["pie_psnr", "pie_mse", "pie_ssim"]
WANG = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}


def items(height=37, width=45, channels=3):
    """A photograph with noise in its edit: under no mask, a box, the right half, nothing, stripes and everything."""
    random = np.random.default_rng(0)
    source = data.astronaut()[: 4 * height : 4, 150 : 150 + 4 * width : 4, :channels].transpose(2, 0, 1)
    y, x = np.mgrid[:height, :width]
    masks = [None, (abs(y - 9) < 4) & (abs(x - 30) < 6), x >= 20, x < 0, x % 8 == 0, x >= 0]
    edits = (source + random.normal(0, 12, (len(masks), *source.shape))).clip(0, 255).astype(np.uint8)
    return [{"source": source, "edited": edited, "free": free} for edited, free in zip(edits, masks, strict=True)]


def over_protected_pixels(source, edited, free):
    source, edited = source / 255, edited / 255
    free = np.zeros(source.shape[1:], bool) if free is None else free
    if free.all():
        return [np.nan] * 3
    windows = ndimage.binary_erosion(~free, np.ones((11, 11)))
    similarities = metrics.structural_similarity(source, edited, full=True, **WANG)[1][:, windows]
    return [
        metrics.peak_signal_noise_ratio(source[:, ~free], edited[:, ~free], data_range=1),
        metrics.mean_squared_error(source[:, ~free], edited[:, ~free]),
        similarities.mean() if windows.any() else np.nan,
    ]


def zeroed(source, edited, free):
    """Both images (1,C,H,W) from 0 to 1, black in the mask and on the border. NaN if that leaves nothing."""
    keep = np.ones(source.shape[1:]) if free is None else np.pad(~free[1:-1, 1:-1], 1)
    return [torch.tensor(each / 255 * (keep if keep.any() else np.nan))[None] for each in (source, edited)]


def as_pie_bench(source, edited, free):
    source, edited = zeroed(source, edited, free)
    return [
        float(torchmetrics.peak_signal_noise_ratio(source, edited, data_range=1.0)),
        float((source - edited).square().mean()),
        float(torchmetrics.structural_similarity_index_measure(source, edited, data_range=1.0)),
    ]


@pytest.fixture
def untrained(monkeypatch):
    """Stands in for both downloads, and gives the small vision transformer that takes DINO's place."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    weights = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *args, **options: weights)
    model = timm.models.VisionTransformer(patch_size=32, embed_dim=24, depth=3, num_heads=2, num_classes=0).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: copy.deepcopy(model))
    return model


def test_pixel_metrics_on_both_routes(both, auditor, monkeypatch):
    monkeypatch.setitem(pixels.PART_PIXELS, "cpu", 2 * 37 * 45)
    pairs = items()
    expected = [over_protected_pixels(**pair) + as_pie_bench(**pair) for pair in pairs]
    for rows in both(pairs, auditor, PLAIN + PIE):
        np.testing.assert_allclose(rows[PLAIN + PIE], expected, rtol=1e-5)
        assert rows.reason.iloc[-1] == "nothing to audit"
        whole, left = (
            [pairs[k][name][..., :width] / 255 for name in ("source", "edited")] for k, width in [(0, None), (2, 20)]
        )
        assert rows.ssim[0] == pytest.approx(metrics.structural_similarity(*whole, **WANG), rel=1e-5)
        assert rows.ssim[2] == pytest.approx(metrics.structural_similarity(*left, **WANG), rel=1e-5)


def test_free_pixels_and_the_range_make_no_difference(tmp_path):
    pair = items()[1]
    source, edited = (pair[name].astype(np.float32) / 127.5 - 1 for name in ("source", "edited"))
    edited[:, pair["free"]] = np.nan
    pairs = [pair | {"source": source, "edited": edited, "free": pair["free"] * 0.5}, pair | {"edited": edited}]
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=0.1, value_range=(-1, 1), free_margin=2)
    summary = cw.scoring.score([*pairs, (source, source), (source, edited)], auditor, tmp_path, metrics=PLAIN + PIE)
    values = cw.scoring.read_results(tmp_path)[PLAIN + PIE].to_numpy()
    np.testing.assert_allclose(values[:2], [over_protected_pixels(**pair) + as_pie_bench(**pair)] * 2, rtol=1e-5)
    assert values[2].tolist() == [np.inf, 0, 1] * 2 and np.isnan(values[3]).all()
    assert summary.metrics["mse"].count == 3


def test_networks_on_both_routes(both, auditor, untrained):
    pairs, keys = [*items()[:2], items()[-1], items(channels=1)[2]], []
    lpips = LearnedPerceptualImagePatchSimilarity(net_type="squeeze")
    oracle = copy.deepcopy(untrained).requires_grad_(False)
    oracle.blocks[-1].attn.qkv.register_forward_hook(lambda module, inputs, output: keys.append(output[0, :, 24:48]))
    resize = torchvision.transforms.Resize((224, 224))
    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    def similarities(image):
        oracle(normalize(resize(torch.tensor(image).float().expand(1, 3, -1, -1))))
        return torch.cosine_similarity(keys[-1][:, None], keys[-1], dim=2)

    expected = []
    for pair in pairs:
        images = [each.float().expand(1, 3, -1, -1) for each in zeroed(**pair)]
        structure = (similarities(pair["source"]) - similarities(pair["edited"])).square().mean()
        expected.append(
            [np.nan if images[0].isnan().any() else float(lpips(*(2 * each - 1 for each in images))), float(structure)]
        )
    state = torch.get_rng_state()
    for rows in both(pairs, auditor, ["pie_lpips", "pie_structure"], workers=2):
        np.testing.assert_allclose(
            rows[["pie_lpips", "pie_structure"]], expected, rtol=1e-3 if torch.cuda.is_available() else 1e-4
        )
    assert torch.get_rng_state().equal(state)


def test_a_pair_that_a_metric_cannot_take_is_still_audited(auditor, untrained, tmp_path):
    shapes = [(3, 5, 30), (3, 6, 30), (3, 11, 30), (3, 16, 30), (3, 17, 17), (2, 17, 17)]
    summary = cw.scoring.score([[torch.rand(shape)] * 2 for shape in shapes], auditor, tmp_path, metrics=NAMES)
    rows = cw.scoring.read_results(tmp_path)
    assert summary.acceptance.hits == 6
    missing = {name: np.flatnonzero(rows[name].isna()).tolist() for name in NAMES if rows[name].hasnans}
    assert missing == {"ssim": [0, 1], "pie_ssim": [0], "pie_lpips": [0, 1, 2, 3, 5], "pie_structure": [5]}


def test_no_metric_reads_a_value_on_the_host(untrained):
    measure = Metrics(NAMES, torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():  # whose tensors have no values to read
        assert not dispatch.eager()
        source, free = torch.empty(5, 3, 20, 24, dtype=torch.uint8), torch.empty(5, 20, 24, dtype=torch.bool)
        found = measure(pixels.Images(source, source, free, (0.0, 1.0)))
    assert {name: values.shape for name, values in found.items()} == dict.fromkeys(NAMES, (5,))


def test_refusals_leave_earlier_results_alone(auditor, untrained, tmp_path, monkeypatch, snapshot):
    def offline(*args, **options):
        raise OSError("no route to the hub")

    def refused(message, names, pairs=None, auditor=auditor):
        with pytest.raises(cw.InputError, match=message):
            cw.scoring.score(pairs or items(), auditor, tmp_path, metrics=names, restart=True)

    cw.scoring.score(items(), auditor, tmp_path, metrics=["mse", "psnr"])
    before = snapshot(tmp_path)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", offline)
    monkeypatch.setattr("timm.create_model", offline)
    refused("pie_lpips needs .* SqueezeNet .*no route", ["pie_lpips"])
    refused("timm/vit_base_patch8_224.dino.*no route", "pie_structure")
    monkeypatch.setitem(sys.modules, "timm", None)
    refused(r"cwtorch\[backbones\]", "pie_structure")
    refused("no metric 'lpips'. Choose from psnr", ["psnr", "lpips"])
    refused("Pass names", [len])
    stored = cw.Auditor(cw.atlas.stored(), cw.grid(2), threshold=0.1)
    refused("only witnesses", "psnr", [(torch.rand(2, 3, 8, 8), torch.rand(3, 8, 8))], stored)
    cw.scoring.score(items(), auditor, tmp_path, metrics="PSNR,mse")  # the same run
    assert snapshot(tmp_path) == before


def test_stored_witnesses_leave_the_source_as_the_reference(tmp_path):
    pair = items()[1]
    auditor = cw.Auditor(cw.atlas.stored(), cw.grid(2), threshold=0.01)
    cw.scoring.score([pair | {"witnesses": pair["edited"][None]}], auditor, tmp_path, metrics=PLAIN)
    [row] = cw.scoring.read_results(tmp_path)[["grade", *PLAIN]].to_numpy()
    np.testing.assert_allclose(row, [0, *over_protected_pixels(**pair)], rtol=1e-5)


def test_pie_bench_from_the_command_line(save, audit, tmp_path):
    source, free = data.astronaut(), np.zeros((512, 512), bool)
    free[100:300, 200:400] = True
    perfect = np.where(np.pad(~free[1:-1, 1:-1], 1)[..., None], source, 255 - source)
    careless, box = np.roll(perfect, 1, 0), [n for y in range(100, 300) for n in (512 * y + 200, 200)]
    cases = {
        "strip": (np.hstack([source // 2, source, source, perfect]), box),
        "square": (careless, box),
        "grid": (np.pad(careless, [(40, 0), (100, 0), (0, 0)]), box),
        "style": (careless, [0, 512**2]),
        "small": (np.hstack([careless[::2, ::2]] * 4), box),
    }
    save("annotation_images/a.bmp", source)
    for name, (output, _) in cases.items():
        save(f"edits/{name}.bmp", output)
    mapping = {
        name: {"image_path": "a.bmp", "mask": runs, "editing_type_id": str(len(name)), "editing_prompt": f"a [{name}]"}
        for name, (_, runs) in cases.items()
    }
    (tmp_path / "mapping_file.json").write_text(json.dumps(mapping))
    rows = audit(
        tmp_path / "mapping_file.json", tmp_path / "edits", "--metrics", "pie_psnr,pie_mse", "--metrics", "pie_ssim"
    )
    assert rows.accepted.tolist() == [True, False, False, False, False] and rows.grade["strip"] == 0
    assert rows.loc["strip", PIE].tolist() == [np.inf, 0, 1]
    expected = as_pie_bench(*(each.transpose(2, 0, 1) for each in (source, careless)), free)
    np.testing.assert_allclose(rows[PIE][1:4], [expected, expected, [np.nan] * 3], rtol=1e-5)
    assert rows.reason["style"] == "nothing to audit" and cw.scoring.summarize(tmp_path / "out").rated == 4
    assert "edited is 256×256. Pass --resize" in rows.error["small"]
    assert rows.group.tolist() == list("56455") and rows.editing_prompt["grid"] == "a [grid]"
