"""Numba's kernels on other processors, and with damaged caches."""

import os
import signal
import subprocess
import sys

import numba
import pytest
import torch
from numba.core import codegen

from cwtorch_kernels.buffers import buffer, fetch, spec, store, view
from cwtorch_kernels.jit import inlined, kernel
from cwtorch_kernels.simd import LANES


def convert(values, dtype):
    reads, writes = spec(values.dtype, torch.float32), spec(dtype, torch.float32)

    @numba.njit
    def copy(source, target):
        for at in range(0, source[1], LANES):
            store(buffer(target, writes), at, fetch(buffer(source, reads), at), source[1] - at)

    out = torch.empty(len(values), dtype=dtype)
    copy(view(values), view(out))
    return out


def test_float16_is_converted_as_torch_does():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    torch.testing.assert_close(convert(halves, torch.float32), halves.float(), rtol=0, atol=0, equal_nan=True)
    ties = (halves[1:].float() + halves[:-1].float()) / 2
    beside = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    singles = torch.cat([halves.float(), ties, *beside, torch.tensor([65519.9, 65520, 1e5, -3e38, 1e-40])])
    torch.testing.assert_close(convert(singles, torch.float16), singles.half(), rtol=0, atol=0, equal_nan=True)


def test_float16_needs_no_f16c():
    code = f"import runpy; runpy.run_path({__file__!r})['test_float16_is_converted_as_torch_does']()"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "NUMBA_CPU_NAME": "generic"}, check=True)


def triple(value):
    return 3 * value


def flipped(stored):
    return stored[:900] + bytes(byte ^ 1 for byte in stored[900:1100]) + stored[1100:]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("damage", [lambda _: b"", lambda stored: stored[: len(stored) // 2], flipped])
def test_a_damaged_cache_heals(folder, damage):
    kernel(triple)(1)
    (file,) = (path for path in folder.rglob("*") if path.is_file())
    file.write_bytes(damage(file.read_bytes()))
    for hits in (0, 1):
        again = kernel(triple)
        assert again(5) == 15
        assert again.stats.cache_hits.total() == hits


def test_a_kernel_built_around_a_piece_is_found_in_the_cache(folder):
    def build():
        piece = inlined(triple)
        return kernel(lambda value: piece(value))

    build()(1)
    again = build()
    assert (again(5), again.stats.cache_hits.total()) == (15, 1)


def test_a_piece_is_compiled_once_whatever_constants_it_is_given(folder):
    piece = inlined(triple)
    assert kernel(lambda value: piece(1) + piece(2) + piece(value))(4) == 21
    assert len(piece.signatures) == 1


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    kernel(triple)(1)
    (file,) = folder.rglob("*.nbc")
    file.unlink()
    file.mkdir()
    assert kernel(triple)(5) == 15


def test_ctrl_c_inside_llvm_is_not_dropped(folder, monkeypatch):
    def hook(library, value):  # LLVM sets this from a ctypes callback
        if value:
            signal.raise_signal(signal.SIGINT)
        library.__dict__["_compiled"] = value

    before, tripled = signal.signal(signal.SIGINT, signal.default_int_handler), kernel(triple)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        flag = property(lambda library: library.__dict__["_compiled"], hook)
        patch.setattr(codegen.JITCodeLibrary, "_compiled", flag, raising=False)
        tripled(1)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert tripled(5) == 15
