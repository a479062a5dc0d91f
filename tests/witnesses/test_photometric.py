"""Gain and bias, and mixtures, as users meet them."""

import pytest
import torch

import cwtorch as cw
from experiments import exposure, panels


def auditor_of(atlas, **options):
    return cw.Auditor(atlas, cw.grid(2, 2), **{"threshold": 0.01, **options})


def test_an_exact_fit_has_no_grade_and_finds_its_shift(device):
    source = 0.5 * torch.rand(2, 3, 64, 64, device=device)
    gains = torch.tensor([1.5, 1.0, 0.7], device=device)
    edited = (gains[:, None, None] * source.roll(1, 3) + 0.05).requires_grad_()
    auditor = auditor_of(cw.atlas.gain_bias(cw.atlas.shifts(1)), threshold=0)
    verdict = auditor(source, edited)
    assert (
        not verdict.grade.any() and not verdict.local.any() and verdict.accepted.all() and (verdict.audited < 1).all()
    )
    assert [auditor.atlas.names[each] for each in verdict.witness] == ["right 1"] * 2
    assert verdict.parameters[0].tolist() == pytest.approx([1.5, 1, 0.7, 0.05, 0.05, 0.05], abs=1e-5)
    assert not torch.autograd.grad(verdict.grade.sum(), edited)[0].any()
    assert None not in auditor.explain(source[0], edited[0]).favourites
    requested = auditor(source, edited, action=["no shift", "right 1"])
    assert requested.accepted.tolist() == [False, True] and requested.repair.tolist() == [4, 0]
    assert requested.lower[0] > 0.1 and requested.requested[0] == requested.upper[0].float()


def test_the_repair_of_two_halves_is_proved_on_a_fine_grid():
    source = 0.2 + 0.4 * torch.rand(2, 3, 32, 32)
    edited = source * torch.where(torch.arange(32) < 12, 1.3, 0.8)
    verdict = cw.Auditor(cw.atlas.gain_bias(), cw.grid(8), threshold=0.01)(source, edited)
    assert verdict.repair.tolist() == verdict.repair_lower.tolist() == [24, 24]


def test_the_gradient_follows_the_requested_action():
    source, edited = 0.5 * torch.rand(2, 2, 3, 8, 8)
    auditor, step = (
        auditor_of(cw.atlas.gain_bias(cw.atlas.shifts(1)), value_range=(-1, 1)),
        1e-3 * torch.randn_like(edited),
    )
    requested = auditor(source, edited.requires_grad_(), action="up 1").requested
    ahead, behind = (auditor(source, edited + sign * step, action="up 1").upper for sign in (1, -1))
    predicted = (torch.autograd.grad(requested.sum(), edited)[0] * step).sum((1, 2, 3))
    torch.testing.assert_close(predicted.double(), (ahead - behind) / 2, rtol=0.02, atol=1e-7)


def test_the_default_box_explains_no_blank_image():
    source = torch.rand(1, 1, 16, 16)
    for level in (0, 0.1, 0.5, 1):
        assert not auditor_of(cw.atlas.gain_bias())(source, torch.full_like(source, level)).accepted
    assert auditor_of(cw.atlas.gain_bias(gain=(0, 2)))(source, torch.zeros_like(source)).accepted


def test_ranges_give_one_verdict():
    source, edited = (255 * torch.rand(2, 3, 3, 12, 12)).byte()
    atlas = cw.atlas.gain_bias(cw.atlas.rotations([0, 7]))
    plain = auditor_of(atlas)(source / 255, edited / 255)
    for other in (
        auditor_of(atlas)(source, edited),
        auditor_of(atlas, value_range=(-1, 1))(source / 127.5 - 1, edited / 127.5 - 1),
    ):
        torch.testing.assert_close(other.upper, plain.upper, rtol=0, atol=1e-6)


def test_nan_empty_and_stray_pairs(device):
    source = torch.rand(3, 1, 8, 8, device=device)
    edited, auditor = source.clone(), auditor_of(cw.atlas.gain_bias(), exceptions=1)
    edited[1, 0, 6, 6] = torch.nan
    verdict = auditor(source, edited.requires_grad_())
    assert verdict.valid.tolist() == verdict.accepted.tolist() == [True, False, True]
    assert verdict.certificate[1].tolist() == [False, False, False, True] and verdict.repair.tolist() == [0, 4, 0]
    assert verdict.parameters[1].isnan().all() and verdict.lower[1] == verdict.local[1] == torch.inf
    assert torch.autograd.grad(verdict.grade[verdict.valid].sum(), edited)[0].isfinite().all()
    assert "NaN" in auditor.explain(source[1], edited[1]).text
    assert not auditor(source, source, free=torch.ones_like(source)).valid.any()
    assert "audited pixels" in auditor.explain(source[0], source[0], free=torch.ones_like(source[0])).text
    assert len(auditor(source[:0], source[:0]).parameters) == 0
    assert not auditor(source, 255 * source, sync=False).valid.any()
    with pytest.raises(cw.InputError, match="value_range"):
        auditor_of(cw.atlas.gain_bias(ignore_saturated=True))(source, 255 * source)


def shading(source):
    ramp = torch.linspace(0, 1, source.shape[3], device=source.device)
    return torch.stack([source * ramp, source * (1 - ramp)], 1)


def test_strata_calibrate_by_action_save_and_load(tmp_path, monkeypatch):
    bases = {"shade": shading, "dim": lambda source: source[:, None]}
    domains = {"shade": cw.atlas.polytope([[-1, 0], [0, -1], [1, 1]], [0, 0, 1]), "dim": cw.atlas.box(0.2, 0.9)}
    auditor, source = cw.Auditor(cw.atlas.mixtures(domains, bases), cw.grid(2, 2)), torch.rand(20, 1, 8, 8)
    noise = torch.randn_like(source)
    coherent = torch.cat([shading(source)[:10, 0] + 0.01 * noise[:10], 0.8 * source[10:] + 0.03 * noise[10:]])
    actions = ["shade"] * 10 + ["dim"] * 10
    auditor.calibrate(source, coherent, coverage=0.9, action=actions)
    assert 0.01 < auditor.action_thresholds["shade"] < 0.02 and 0.03 < auditor.action_thresholds["dim"] < 0.06
    verdict = auditor(source, coherent, action=actions)
    assert (
        verdict.accepted.all()
        and not verdict.repair.any()
        and not auditor(source, coherent, action=actions[::-1]).accepted.any()
    )
    assert verdict.parameters[-1].tolist() == pytest.approx([0.8, 0], abs=0.05)
    auditor.save(tmp_path / "a")
    with pytest.raises(cw.InputError, match="transforms"):
        cw.Auditor.load(tmp_path / "a")
    monkeypatch.setitem(cw.audit.evaluate.base.CHUNK_VALUES, "cpu", 7 * 64)
    loaded = cw.Auditor.load(tmp_path / "a", bases)
    assert torch.equal(loaded(source, coherent, action=actions).parameters, verdict.parameters)
    assert loaded.fingerprint() == auditor.fingerprint()


@pytest.mark.parametrize("base", [None, cw.atlas.shifts(1), cw.atlas.stored()])
def test_gain_and_bias_is_saved_over_any_atlas(tmp_path, base):
    auditor = auditor_of(cw.atlas.gain_bias(base, (0.9, 1.2), (0, 0), ignore_saturated=True))
    edited = torch.rand(2, 1, 8, 8)
    source = torch.rand(2, 3, 1, 8, 8) if auditor.atlas.source_dims == 5 else torch.rand(2, 1, 8, 8)
    auditor.save(tmp_path / "a")
    loaded = cw.Auditor.load(tmp_path / "a")
    assert torch.equal(loaded(source, edited).upper, auditor(source, edited).upper)
    assert loaded.explain(source[0], edited[0]).grade == auditor(source, edited).grade[0]


def test_a_compiled_caller_gets_the_same_verdict():
    (source, edited), auditor = torch.rand(2, 2, 1, 8, 8), auditor_of(cw.atlas.gain_bias())
    compiled = torch.compile(lambda a, b: auditor(a, b).grade * 2, backend="eager")
    assert torch.equal(compiled(source, edited), auditor(source, edited).grade * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cw.atlas.box(1, 0), "empty"),
        (lambda: cw.atlas.box(0, float("inf")), "unbounded"),
        (lambda: cw.atlas.box([0, 0], [1, 1, 1]), "3 of each"),
        (lambda: cw.atlas.simplex(0), "at least 1"),
        (lambda: cw.atlas.polytope([[1], [-1]], [0, -1]), "empty"),
        (lambda: cw.atlas.polytope([[1, 0], [-1, 0]], [1, 1]), "unbounded"),
        (lambda: cw.atlas.gain_bias(gain=(2, 1)), "gain"),
        (lambda: cw.atlas.gain_bias(cw.atlas.gain_bias()), "finite atlas"),
        (lambda: cw.atlas.mixtures(129), "at most 128"),
        (lambda: auditor_of(cw.atlas.gain_bias(), loss="dssim"), "not convex"),
        (lambda: auditor_of(cw.atlas.gain_bias(), loss="mae"), "'rmse'"),
        (lambda: auditor_of(cw.atlas.mixtures(3))(torch.rand(1, 2, 1, 8, 8), torch.rand(1, 1, 8, 8)), "3 basis"),
        (lambda: auditor_of(cw.atlas.mixtures(3, shading))(*torch.rand(2, 1, 1, 8, 8)), "returned"),
        (
            lambda: cw.Auditor(cw.atlas.gain_bias(), cw.grid(8), exceptions=6, threshold=1)(*torch.rand(2, 1, 3, 8, 8)),
            "at most 5",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(cw.InputError, match=message):
        call()


@pytest.fixture(scope="module")
def photographs(data):
    return [image[..., ::2, ::2].contiguous() for image in exposure.photographs()]


@pytest.mark.parametrize("change", ["one stop down", "warmer and darker"])
def test_one_change_of_a_photograph_is_accepted(photographs, change):
    assert exposure.outcomes(photographs, change, False)["accepted"].all()


@pytest.mark.parametrize("change", ["halves: one stop down, a third down", "halves: warmer, cooler"])
def test_two_changes_pass_locally_and_are_rejected_with_roles_in_both_halves(photographs, change):
    found = exposure.outcomes(photographs, change, False)
    assert found["local"].all() and not found["accepted"].any() and found["both halves"].all()


def test_clipped_highlights_need_ignore_saturated_which_hides_no_patchwork(photographs):
    plain, lenient = (exposure.outcomes(photographs, "one stop up, which clips", ignore) for ignore in (False, True))
    assert plain["accepted"].float().mean() < 0.2 and (plain["audited"] == 1).all()
    assert lenient["accepted"].all() and (lenient["audited"][~plain["accepted"]] < 1).all()
    assert not exposure.outcomes(photographs, "halves: one stop up, a third up", True)["accepted"].any()
    white, auditor = torch.full_like(photographs[0], 255), auditor_of(cw.atlas.gain_bias(ignore_saturated=True))
    assert not auditor(photographs[0], white).valid


def test_a_real_lighting_is_a_mixture_of_the_others_and_two_are_not(data):
    photos = torch.nn.functional.avg_pool2d(panels.photographs("cat", range(12)), 4)
    auditor = cw.Auditor(cw.atlas.mixtures(cw.atlas.box(-2, 2, 10)), cw.grid(4), threshold=0.04)
    basis, halves = photos[[1, 2, 3, 5, 6, 7, 8, 9, 10, 11]], torch.cat([photos[0, ..., :64], photos[4, ..., 64:]], 2)
    verdict = auditor(basis.expand(3, -1, -1, -1, -1), torch.stack([photos[0], photos[4], halves]))
    assert verdict.accepted.tolist() == [True, True, False] and verdict.patchwork[2]
