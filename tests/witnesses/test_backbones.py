"""Backbones from timm and transformers: tiny and untrained, so that nothing is downloaded."""

import pickle
import sys

import pytest
import torch
from torch.nn.functional import normalize

import cwtorch as cw

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
SMALL = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16, "image_size": 32}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 4, "num_heads": 2}
NETWORKS = {
    "timm resnet": lambda: timm.create_model("test_resnet"),
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", reg_tokens=2, **VIT),
    "timm vit of any size": lambda: timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **VIT),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(patch_size=7, **SMALL)),
    "vit classifier": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(patch_size=8, **SMALL)),
    "swin": lambda: transformers.SwinModel(
        transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2)
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_damage_is_found_where_it_is_at_any_size(name, device):
    loss, source = cw.FeatureDistance(NETWORKS[name]()), torch.rand(1, 3, 61, 90, device=device)
    edited = source.clone()
    edited[..., :15, 68:] = torch.tensor([1.0, 0, 0], device=device)[:, None, None]
    costs = cw.regional_costs(edited.requires_grad_(), source[:, None], cw.grid(4), loss)
    assert costs.argmax() == 3 and torch.autograd.grad(costs.sum(), edited)[0].any()
    assert torch.equal(cw.regional_costs(edited, source[:, None], cw.grid(4), pickle.loads(pickle.dumps(loss))), costs)


def test_a_transformers_costs_are_those_of_its_patch_tokens():
    network, images = NETWORKS["dinov2"]().eval(), torch.rand(2, 3, 14, 21)
    tokens = network(pixel_values=images, output_hidden_states=True).hidden_states[3][:, 1:]
    expected = (normalize(tokens[0], dim=1) - normalize(tokens[1], dim=1)).norm(dim=1) / 2
    for layers in ([2], [-2], ["encoder.layer.2"]):
        loss = cw.FeatureDistance(network, layers, mean=[0], std=[1])
        torch.testing.assert_close(cw.regional_costs(images[:1], images[None, 1:], cw.grid(2, 3), loss)[0, 0], expected)
    with pytest.raises(cw.InputError, match=r"layers has 9\. Pass numbers from 0 to 3"):
        cw.FeatureDistance(network, [9])


def test_a_saved_auditor_remembers_the_name_and_checks_the_weights(tmp_path):
    folder, (source, edited) = tmp_path / "model", torch.rand(2, 2, 3, 28, 28)
    NETWORKS["vit classifier"]().save_pretrained(folder)  # which has no weights for the bare model's pooler
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.25, 0.25, 0.25]}')
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), f"features:{folder}", threshold=0.1)
    assert auditor.loss.std == (0.25,) * 3
    auditor.save(tmp_path / "a")
    assert torch.equal(cw.Auditor.load(tmp_path / "a")(source, edited).grade, auditor(source, edited).grade)
    NETWORKS["vit classifier"]().save_pretrained(folder)
    with pytest.raises(cw.InputError, match="other weights"):
        cw.Auditor.load(tmp_path / "a")


def test_a_timm_name_asks_for_pretrained_weights_and_a_wrong_one_is_named(monkeypatch):
    with pytest.raises(cw.InputError, match="'timm/no_such_net' cannot be loaded"):
        cw.FeatureDistance("timm/no_such_net")
    asked, network = [], NETWORKS["timm vit"]()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: asked.append((name, pretrained)) or network)
    loss = cw.FeatureDistance("timm/some_vit.tag", ["blocks.1"])
    assert asked == [("some_vit.tag", True)] and loss.mean == tuple(network.pretrained_cfg["mean"])
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(cw.InputError, match="`backbones` extra"):
        cw.FeatureDistance("resnet18")
