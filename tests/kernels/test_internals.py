"""With torch's and Numba's private interfaces gone, the public routes give the same answers."""

import importlib.util
import pkgutil
from collections import namedtuple
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from cwtorch_kernels import internals, jit
from tests.kernels.test_threads import FAIL, FINISH, run


@pytest.fixture
def bare():
    """A second copy of the module, which finds nothing that it looks up."""
    module = importlib.util.module_from_spec(internals.__spec__)
    with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
        internals.__spec__.loader.exec_module(module)
    module._find = lambda name, otherwise=None: otherwise
    return module


def test_both_routes_see_what_torch_is_doing(bare):
    for module in (internals, bare):
        seen = []

        def look(x, module=module, seen=seen):
            questions = ("func_transform_active", "forward_mode_active", "tracing_mode_active", "in_backward_pass")
            seen.append([name for name in questions if getattr(module, name)()])
            return x

        look(x := torch.ones(2, requires_grad=True))
        torch.func.vmap(look)(x)
        with forward_ad.dual_level():
            look(x)
        with FakeTensorMode():
            look(x)
        make_fx(lambda x: look(x))(x)
        x.register_hook(look)
        x.sum().backward()
        tracing = ["tracing_mode_active"]
        assert seen == [[], ["func_transform_active"], ["forward_mode_active"], tracing, tracing, ["in_backward_pass"]]
        assert [module.is_lazy_zero(each) for each in (torch._efficientzerotensor(2), x, x[:0])] == [True, False, False]
        pair = namedtuple("pair", "first second")
        assert module.map_tensors(len, {"a": [x, (x, "x")], "b": pair(x, 0)}) == {"a": [2, (2, "x")], "b": pair(2, 0)}


def test_kernels_run_serially_and_uncached_without_numbas_internals(bare, monkeypatch):
    monkeypatch.setattr(jit, "internals", bare)
    with pytest.warns(UserWarning, match="one thread"):
        assert run(FINISH, np.zeros(10, int), chunk=3).tolist() == [1] * 10
    with pytest.raises(ValueError, match="the last row"):
        run(FAIL, np.zeros(10, int))
    bare.keep_on_disk(function := numba.njit(lambda: 1), None)
    assert function.stats.cache_path is None
    assert (bare.type_key()(1.0), bare.target()[1], bare.numba_options(_nrt=False)) == (numba.float64, "", {})


def test_the_installed_versions_have_every_fast_route():
    assert internals.can_use_threads()
    assert internals.type_key() is not numba.typeof
    assert internals.numba_options(_nrt=False) == {"_nrt": False}
    assert jit._work.stats.cache_path is not None
