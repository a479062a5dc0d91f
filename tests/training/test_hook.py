import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import cwtorch as cw
from cwtorch.training import attach


@pytest.fixture
def auditor():
    return cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=0.02)


def test_training_is_bit_for_bit_the_same(auditor, device):
    def careless(args, kwargs, output):
        noise = torch.rand_like(output) * random.random() * np.random.rand()
        return {"source": args[0].clamp_(0, 1), "edited": output.add_(noise).clamp_(0, 1)}

    def train(hooked):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        editor = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Dropout(), nn.Sigmoid()).to(device)
        hook, outputs = attach(editor, auditor, extract=careless) if hooked else None, []
        for _ in range(3):
            outputs.append(editor(torch.randn(4, 3, 8, 8, device=device)))
            outputs[-1].square().sum().backward()
        assert not hooked or hook.compute()["count"] == 12
        return outputs, editor[0].weight.grad, torch.rand(1, device=device), random.random(), np.random.rand()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_an_editor_that_works_in_place_is_held_to_its_input(auditor):
    editor = nn.Threshold(0.5, 1.0, inplace=True)
    with attach(editor, auditor) as hook:
        editor(torch.full((2, 3, 8, 8), 0.25))
    assert hook.compute()["mean_grade"] == 0.75


def test_every_skips_and_removal(auditor):
    class Denoiser(nn.Module):
        def forward(self, latents, *, step):
            return {"latents": latents + step / 10}

    def extract(args, kwargs, output):
        if kwargs["step"] != 3:
            source, edited = (nn.functional.pixel_shuffle(each, 2) for each in (args[0], output["latents"]))
            return {"source": source, "edited": edited}
        return None

    editor = Denoiser()
    with attach(editor, auditor, every=3, extract=extract) as hook:
        for step in range(8):
            editor(torch.zeros(1, 12, 4, 4), step=step)
    for _ in range(3):
        editor(torch.zeros(1, 12, 4, 4), step=1)
    assert hook.compute()["count"] == 2 and hook.compute()["mean_grade"].item() == pytest.approx(0.3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_copies_do_not_count_twice(auditor, reentrant):
    editor, source = nn.Sigmoid(), torch.rand(2, 3, 8, 8, requires_grad=True)
    hook = attach(editor, auditor)
    checkpoint(editor, source, use_reentrant=reentrant).sum().backward()
    copy.deepcopy(editor)(source)
    assert hook.compute()["count"] == 2


def test_a_compiled_editor(auditor):
    editor, source = nn.Sequential(nn.Sigmoid()), torch.rand(2, 3, 8, 8)
    hook, compiled = attach(editor, auditor, every=2), torch.compile(editor, backend="eager")
    assert all(compiled(source).equal(source.sigmoid()) for _ in range(4)) and hook.compute()["count"] == 4


def test_what_cannot_be_audited_is_said(auditor):
    editor, source = nn.Flatten(), torch.rand(2, 3, 8, 8)
    with attach(editor, auditor), pytest.raises(cw.InputError, match="Pass extract="):
        editor(source)
    wrong = {"source": source, "edited": source, "mask": source[:, 0]}
    with attach(editor, auditor, extract=lambda *_: wrong), pytest.raises(cw.InputError, match="'free'"):
        editor(source)


class Editor(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Sigmoid())

    def forward(self, source):
        return self.inner(source)


CAPTURES = {
    "trace": lambda editor, source: torch.jit.trace(editor, source, check_trace=False),
    "script": lambda editor, source: torch.jit.script(editor),
    "export": lambda editor, source: torch.export.export(editor, (source,)).module(),
    "strict export": lambda editor, source: torch.export.export(editor, (source,), strict=True).module(),
    "fx": lambda editor, source: torch.fx.symbolic_trace(editor),
    "make_fx": lambda editor, source: make_fx(editor)(source),
    "vmap": lambda editor, source: torch.vmap(editor),
}


@pytest.mark.filterwarnings("ignore:.*(torch.jit|LeafSpec)")
@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_the_hook_stands_aside_for_tracers(auditor, capture):
    editor, source = Editor(), torch.rand(2, 3, 8, 8)
    hooks = [attach(editor, auditor), attach(editor.inner, auditor)]
    captured = capture(editor, source)
    assert captured(source).equal(source.sigmoid())
    assert "clone" not in str(getattr(captured, "inlined_graph", getattr(captured, "graph", "")))
    editor(source)
    assert [(hook.calls, hook.compute()["count"]) for hook in hooks] == [(1, 2), (1, 2)]


def test_copies_have_no_hook_and_the_users_hooks_are_untouched(auditor):
    editor, source, seen = Editor(), torch.rand(2, 3, 8, 8), []
    own = editor.register_forward_hook(lambda *_: seen.append(1))
    first, second = (attach(editor, auditor, extract=lambda args, _, output: (args[0], output)) for _ in range(2))
    twin = copy.deepcopy(editor)
    twin(source)
    assert seen == [1] and not twin._forward_pre_hooks and not twin._forward_hooks_with_kwargs
    own.remove(), first.remove(), first.remove()
    assert b"cwtorch" not in pickle.dumps(editor)
    editor(source)
    assert (seen, first.calls, second.calls) == ([1], 0, 1)
    second.remove()
    assert not editor._forward_hooks and not vars(editor._forward_hooks)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_hook_that_is_copied_along_audits_the_copy(auditor, duplicate):
    editor, source = Editor(), torch.rand(2, 3, 8, 8)
    editor.hook = attach(editor, auditor)
    twin = duplicate(editor)
    twin(source)
    twin.hook.remove()
    twin(source)
    assert (twin.hook.compute()["count"], editor.hook.calls) == (2, 0)
