"""Pairs as people hold them in memory give the verdicts that tensors give."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cwtorch as cw
from tests.verdicts import assert_same

AUDITOR = cw.Auditor(cw.atlas.shifts(1), cw.grid(2), threshold=0.4)


def last(image):
    return image.movedim(-3, -1).contiguous().numpy()


def pillow(image):
    return Image.fromarray(last(image))


IMAGE_FORMS = {
    "tensor": lambda image: image,
    "array": lambda image: image.numpy(),
    "channels last": last,
    "reversed and read-only": lambda image: np.broadcast_to(last(image.flip(0))[..., ::-1], last(image).shape),
    "PIL": pillow,
    "PIL with alpha": lambda image: pillow(image).convert("RGBA"),
}
MASK_FORMS = {
    "tensor": lambda mask: mask,
    "array": lambda mask: mask.numpy()[..., None].astype(">f4"),
    "PIL": lambda mask: Image.fromarray(mask.numpy()).convert("RGB"),
}


def some_pairs(sizes):
    sources, edits = ([torch.randint(0, 256, (3, *size), dtype=torch.uint8) for size in sizes] for _ in range(2))
    return sources, edits, [torch.rand(size) < 0.2 for size in sizes]


@given(
    sizes=st.lists(st.sampled_from([(12, 40), (9, 36)]), min_size=1, max_size=4),
    forms=st.tuples(*[st.sampled_from(sorted(each)) for each in (IMAGE_FORMS, MASK_FORMS)]),
    mixed=st.booleans(),
)
def test_lists_of_any_form_and_size_and_single_images(sizes, forms, mixed):
    pairs, actions = some_pairs(sizes), torch.randint(9, (len(sizes),)).tolist()
    expected = [AUDITOR(s[None], e[None], free=f[None], action=a) for s, e, f, a in zip(*pairs, actions, strict=True)]
    converters = IMAGE_FORMS["tensor" if mixed else forms[0]], IMAGE_FORMS[forms[0]], MASK_FORMS[forms[1]]
    sources, edits, masks = (list(map(convert, each)) for convert, each in zip(converters, pairs, strict=True))
    assert_same(AUDITOR(sources, edits, free=masks, action=actions), cw.Verdict.cat(expected))
    assert_same(AUDITOR(sources[0], edits[0], free=masks[0], action=actions[0]), expected[0])
    assert AUDITOR.explain(sources[0], edits[0], free=masks[0], action=actions[0]).grade == expected[0].requested


def test_batches_of_arrays_grey_pictures_and_one_source_for_all(device):
    source, edited, free = (torch.stack(each).to(device) for each in some_pairs([(12, 16)] * 3))
    expected, host = AUDITOR(source, edited, free=free), source.cpu()
    assert_same(AUDITOR(last(host), edited, free=free.cpu().numpy()[..., None]), expected)
    assert_same(AUDITOR(list(map(pillow, host)), edited, free=free), expected)
    grey, mask = pillow(host[0]).convert("L"), MASK_FORMS["PIL"](free[0].cpu())
    shared = torch.from_numpy(np.array(grey)).to(device).expand_as(edited)
    assert_same(AUDITOR(grey, edited, free=mask), AUDITOR(shared, edited, free=free[:1].expand_as(free)))
    assert AUDITOR(np.array(grey), np.array(grey)).grade.tolist() == [0]


def test_every_other_call_takes_them_too(tmp_path):
    tensors = some_pairs([(12, 16)] * 3 + [(9, 20)] * 2)
    sources, edits = (list(map(pillow, each)) for each in tensors[:2])
    grades = AUDITOR(*tensors[:2]).grade
    first = [torch.stack(each[:3]) for each in tensors[:2]]
    assert torch.equal(AUDITOR.costs(sources, edits).amax(2).amin(1), grades)
    assert torch.equal(AUDITOR.slack(sources[:3]), torch.zeros(3))
    calibrated = copy.deepcopy(AUDITOR).calibrate(sources, edits, coverage=0.6, unit=["a", "b", "b", "b", "a"])
    assert calibrated.threshold == grades.max()
    assert torch.equal(cw.training.WitnessLoss(AUDITOR, reduction="none")(sources, edits), grades)
    metric = cw.training.AuditMetric(AUDITOR)
    metric.update(sources, edits, keep=torch.arange(5) > 1)
    assert metric.compute()["mean_grade"] == pytest.approx(grades[2:].mean())
    cw.scoring.score(list(zip(sources, edits, strict=True)), AUDITOR, tmp_path)
    assert cw.scoring.read_results(tmp_path).grade.tolist() == pytest.approx(grades.tolist())
    relations = (cw.project(AUDITOR, *each, range(3), range(3)) for each in (first, (sources[:3], last(first[1]))))
    assert torch.equal(*(each.mask for each in relations))
    stored = cw.Auditor(cw.atlas.stored(), cw.grid(2), threshold=0.01)
    assert stored(sources[:3], sources[1]).witness == 1
    assert cw.regional_costs(edits[0], [sources[0], edits[0]], cw.grid(1))[0, 1] == 0


def test_lists_that_do_not_fit_are_named():
    sources, edits, masks = some_pairs([(12, 16), (9, 20), (9, 20)])
    wild = [edits[0], edits[1] / 1, edits[2] / 1]
    for message, call in {
        "source has 2 entries, but there are 3 pairs": lambda: AUDITOR(sources[:2], edits),
        "free has 1 entries": lambda: AUDITOR(sources, edits, free=masks[:1]),
        "action has 4 entries": lambda: AUDITOR(sources, edits, action=[0] * 4),
        "same batch size, channels, height and width": lambda: AUDITOR(sources, edits[::-1]),
        r"edited\[1\] was a str": lambda: AUDITOR(sources, [edits[0], "b.png", edits[2]]),
        "counting pairs from number 1 of the list: edited has values": lambda: AUDITOR(sources, wild),
        "may be a batch of grey images": lambda: AUDITOR(*np.zeros((2, 8, 12, 16), np.uint8)),
        "edited is empty": lambda: AUDITOR([], []),
        "must all be alike": lambda: cw.project(AUDITOR, sources, edits, range(3), range(3)),
        "one pair at a time": lambda: AUDITOR.explain(sources[1:], edits[1:]),
    }.items():
        with pytest.raises(cw.InputError, match=message):
            call()


class Codec(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1

    def decode(self, images):
        return self.gain * images


def test_a_hook_follows_a_method_and_leaves_no_trace():
    codec, images = Codec(), torch.rand(2, 3, 12, 16)
    with cw.training.attach(codec.decode, AUDITOR) as first:
        with cw.training.attach(codec.decode, AUDITOR, every=2) as second:
            assert all(torch.equal(codec.decode(images), images) for _ in range(3))
        for twin in (copy.deepcopy(codec), pickle.loads(pickle.dumps(codec))):
            twin.gain = 0
            assert not twin.decode(images).any()
        codec.decode(images)
    assert (first.compute()["count"], second.compute()["count"], first.compute()["acceptance"]) == (8, 4, 1)
    assert "decode" not in vars(codec)
    with pytest.raises(cw.InputError, match=r"a method such as vae\.decode"):
        cw.training.attach(abs, AUDITOR)


def test_the_diffusers_example_on_a_tiny_untrained_pipeline(capsys):
    diffusers = pytest.importorskip("diffusers")
    from examples import diffusers_pipeline as example

    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    pipe = diffusers.StableDiffusionInpaintPipeline(
        vae=diffusers.AutoencoderKL(**sizes),
        unet=diffusers.UNet2DConditionModel(16, cross_attention_dim=8, attention_head_dim=2, **sizes, **blocks),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor")),
        requires_safety_checker=False,
    )
    (source,), _, (free,) = some_pairs([(16, 24)])
    photo, mask = pillow(source), MASK_FORMS["PIL"](free)
    auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=0.05)
    options = {"prompt_embeds": torch.rand(2, 3, 8), "guidance_scale": 1, "num_inference_steps": 1}
    with example.watch(pipe, auditor, photo, mask) as hook:
        verdict = example.audit_edits(pipe, auditor, photo, mask, **options)
    assert verdict.accepted.tolist() == [False, False] and capsys.readouterr().out.count("Rejected") == 2
    assert verdict.audited.tolist() == pytest.approx([1 - free.float().mean().item()] * 2)
    assert hook.compute()["mean_grade"] == pytest.approx(verdict.grade.mean().item(), abs=2e-3)
