"""Makes Triton's interpreter refuse what it would forgive and a GPU would not.

Every access must be aligned, and inside a tensor that the kernel was given. Two accesses to one address, one of them a
store, must not race: a program's threads need a barrier after a store, and programs need an atomic that orders them.
Stores of one value may race. Fresh tensors hold NaN or large numbers, so a result that is not written is wrong.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
from triton._C.libtriton import ir
from triton.runtime import interpreter

NOBODY, SEVERAL = -1, -2


def _extents(value):
    if isinstance(value, tuple):
        return [extent for each in value for extent in _extents(each)]
    if not isinstance(value, torch.Tensor) or not value.numel():
        return []
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return [(value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize)]


class Memory:
    """Who has read and written each address of one launch's tensors."""

    def __init__(self, arguments):
        merged = []
        for start, end in sorted(_extents(arguments)):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        self.starts, self.ends = np.array(merged, np.int64).T
        self.before = np.cumsum(self.ends - self.starts) - (self.ends - self.starts)
        self.reader, self.writer, self.written_in = np.full((3, (self.ends - self.starts).sum()), NOBODY, np.int32)
        self.program, self.phase, self.ordered = NOBODY, 0, False

    def places(self, pointers, mask):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data[mask].astype(np.int64)
        tensor = np.searchsorted(self.starts, addresses, "right") - 1
        assert ((tensor >= 0) & (addresses + size <= self.ends[tensor])).all(), "an access is out of bounds"
        assert not (addresses % size).any(), "an access is not aligned"
        return addresses - self.starts[tensor] + self.before[tensor]

    def by_others(self, programs):
        return (programs != NOBODY) & (programs != self.program) & (not self.ordered)

    def unsettled(self, places):
        return (self.written_in[places] == self.phase) | self.by_others(self.writer[places])

    def read(self, places):
        assert not self.unsettled(places).any(), "a load races with a store"
        self.reader[places] = np.where(np.isin(self.reader[places], (NOBODY, self.program)), self.program, SEVERAL)

    def write(self, places, changed):
        assert not (self.unsettled(places) & changed).any(), "two stores race"
        assert not (self.by_others(self.reader[places]) & changed).any(), "a store races with another program's load"
        self.writer[places], self.written_in[places] = self.program, self.phase


def _poisoned(allocate):
    def poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 0x55)

    return poisoned


@contextmanager
def strict():
    builder, memory = interpreter.interpreter_builder, None
    run, start_program = interpreter.GridExecutor.__call__, builder.set_grid_idx
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw
    patch_language, patched = interpreter._patch_lang, set()

    def checked_run(self, *arguments, **named):
        nonlocal memory
        memory = Memory((*arguments, *named.values()))
        patched.clear()
        return run(self, *arguments, **named)

    def patch_once(function):
        """The interpreter redefines Triton's language for each call of a device function, which is slow."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def next_program(*index):
        memory.program, memory.phase = memory.program + 1, memory.phase + 1
        start_program(*index)

    def barrier(*_):
        memory.phase += 1

    def checked_load(pointers, mask, *rest):
        memory.read(memory.places(pointers, mask.data.astype(bool)))
        return load(pointers, mask, *rest)

    def checked_store(pointers, values, mask, *rest):
        def differing():
            held, new = (each.data[active] for each in (load(pointers, mask, None, None, None, False), values))
            return (held != new) & ((held == held) | (new == new))

        active = mask.data.astype(bool)
        memory.write(memory.places(pointers, active), differing())
        store(pointers, values, mask, *rest)
        assert not differing().any(), "one store puts different values in one place"

    def checked_atomic(operation, pointers, values, mask, semantics, scope):
        assert not memory.unsettled(memory.places(pointers, mask.data.astype(bool))).any(), "an atomic races"
        memory.ordered |= semantics != ir.MEM_SEMANTIC.RELAXED
        return atomic(operation, pointers, values, mask, semantics, scope)

    with ExitStack() as patches:
        for owner, name, replacement in [
            (interpreter.GridExecutor, "__call__", checked_run),
            (interpreter, "_patch_lang", patch_once),
            (builder, "set_grid_idx", next_program),
            (builder, "create_barrier", barrier),
            (builder, "create_masked_load", checked_load),
            (builder, "create_masked_store", checked_store),
            (builder, "create_atomic_rmw", checked_atomic),
            (torch, "empty", _poisoned(torch.empty)),
            (torch, "empty_strided", _poisoned(torch.empty_strided)),
            (torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty)),
        ]:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield


def pytest_configure(config):
    """As a pytest plugin, it holds for the whole run."""
    patches = ExitStack()
    patches.enter_context(strict())
    config.add_cleanup(patches.close)
