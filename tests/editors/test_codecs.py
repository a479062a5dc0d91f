import sys

import pytest
import torch
from torchvision.transforms.v2.functional import to_pil_image

import cwtorch as cw
from cwtorch.audit.codecs import RoundTrips
from tests.editors import pictures


def plain(**settings):
    return cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), **settings)


@pytest.fixture(scope="module")
def source():
    return (255 * pictures.crops(30, 64)).round().byte()


@pytest.fixture
def folder(source, tmp_path):
    (tmp_path / "sources").mkdir()
    for index, image in enumerate(source):
        to_pil_image(image).save(tmp_path / "sources" / f"{index:02d}.png")
    return tmp_path / "sources"


@pytest.fixture(scope="module")
def network():
    """Untrained, with a stride of 4."""
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=[4] * 3, norm_num_groups=2).eval()


def test_every_form_of_sources_calibrates_as_their_pairs_do(source, folder):
    expected = plain().calibrate(source, pictures.compressed(source / 255, 70), 0.9).threshold
    images = [to_pil_image(each) for each in source]
    (manifest := folder.with_name("m.csv")).write_text("\n".join(["source", *map(str, folder.iterdir())]))
    for auditor in (
        *(plain().calibrate(each, coverage=0.9, codec="jpeg:70") for each in (source, images, [{"source": source}])),
        plain(value_range=(-1, 1)).calibrate(source / 127.5 - 1, coverage=0.9, codec="jpeg:70"),
        plain().calibrate(source, coverage=0.9, codec=lambda batch: pictures.compressed(batch, 70)),
        *(
            cw.scoring.calibrate(each, plain(), 0.9, codec="jpeg:70")
            for each in (folder, manifest, images, [(image, 3) for image in images])
        ),
    ):
        assert auditor.threshold == pytest.approx(expected, rel=1e-4)


def test_a_function_gets_a_copy_in_the_value_range(source):
    floats = source / 127.5 - 1
    auditor = plain(value_range=(-1, 1)).calibrate(floats, coverage=0.9, codec=lambda images: images.sub_(0.1))
    assert auditor.threshold == pytest.approx(0.05, rel=1e-4) and torch.equal(floats, source / 127.5 - 1)


def test_the_command_defaults_to_what_suits_latent_editors(cli, source, folder, tmp_path):
    code, text, _ = cli("calibrate", folder, "--codec", "jpeg:60", "--out", tmp_path / "a")
    assert code == 0 and "30 round trips through jpeg:60 at coverage 0.95" in text
    found, expected = cw.Auditor.load(tmp_path / "a"), cw.Auditor.preset("latent")
    expected.calibrate(source, pictures.compressed(source / 255, 60), 0.95)
    assert found.loss.scales == pytest.approx(expected.loss.scales, rel=1e-3)
    assert all(found.state()[0][part] == expected.state()[0][part] for part in ("atlas", "roles"))
    for arguments, message in [
        ((folder,), "nothing to calibrate on"),
        (("--coherent", folder, "--codec", "jpeg:60"), "do not go together"),
        ((folder, "--codec", "jpeg:0"), "from 1 to 100"),
    ]:
        code, _, error = cli("calibrate", *arguments, "--out", tmp_path / "b")
        assert code == 2 and message in error


@torch.no_grad()
def test_autoencoders_by_folder_pipeline_or_module(network, source, tmp_path):
    network.save_pretrained(tmp_path / "vae")
    decoded = network(source[:2] / 127.5 - 1).sample.clamp(-1, 1) / 2 + 0.5
    for codec in (tmp_path / "vae", str(tmp_path), network):
        round_trips = RoundTrips(codec, plain().settings)
        torch.testing.assert_close(round_trips(source[:2]), decoded, atol=0.51 / 255, rtol=0)
    assert round_trips(source[:1, :1, :37, :30]).shape == (1, 1, 37, 30)


def test_codecs_that_cannot_be_loaded(network, source, tmp_path, monkeypatch):
    with pytest.raises(cw.InputError, match=r"cannot be loaded.*jpeg:QUALITY"):
        plain().calibrate(source, codec=tmp_path)
    with pytest.raises(cw.InputError, match="neither a folder nor a model's name"):
        plain().calibrate(source, codec=tmp_path / "absent")
    (tmp_path / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    with pytest.raises(cw.InputError, match="UNet2DModel, and not an autoencoder"):
        plain().calibrate(source, codec=tmp_path)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(cw.InputError, match="`codecs` extra"):
        plain().calibrate(source, codec=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": lambda images: images[..., :32]}, r"returned the shape \(\d+, 3, 64, 32\)"),
        ({"codec": lambda images: None}, "did not return images"),
        ({"codec": 75}, "codec was"),
    ],
)
def test_bad_codecs_leave_the_auditor_unchanged(source, options, message):
    auditor = plain(threshold=0.5)
    with pytest.raises(cw.InputError, match=message):
        auditor.calibrate(source, coverage=0.9, **options)
    with pytest.raises(cw.InputError, match=message):
        cw.scoring.calibrate(list(source), auditor, 0.9, **options)
    with pytest.raises(cw.InputError, match="one or the other"):
        auditor.calibrate(source, source, codec="jpeg:75")
    assert auditor.threshold == 0.5
