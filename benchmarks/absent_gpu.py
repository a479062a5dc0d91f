"""A stand-in for Triton's GPU driver, to compile, count and time the CUDA route where there is no GPU.

Everything above the driver runs as it is, on CPU tensors: the launchers, Triton's JIT and its specialisation. No kernel
runs, so results hold whatever their memory held.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 64 * 1024),
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
"""With the bytes of shared memory that a program may have."""
_devices = itertools.count(1000)


class Launch(NamedTuple):
    kernel: object
    """Triton's `CompiledKernel`. If nothing is compiled, it has only `name` and `src`."""
    grid: tuple[int, int, int]
    stream: int
    arguments: tuple


class AbsentGPU:
    """`launches` lists what would have been launched, if `record` is set."""

    def __init__(self, target: str, *, compiling: bool, record: bool) -> None:
        self.target, shared = TARGETS[target]
        self.compiling, self.record, self.launches, self.stream = compiling, record, [], 0
        self.device = next(_devices)  # Triton keeps compiled kernels by device
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared},
            load_binary=lambda *_: (None, 0, 0, 0, 1024),
        )
        self._compile, self._kernels = triton.compiler.compile, {}

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            if self.record:
                self.launches.append(Launch(self._kernels[source], (x, y, z), stream, arguments))

        return launch

    def compile(self, source, **options):
        if self.compiling:
            kernel = self._compile(source, **options)
        else:
            kernel = SimpleNamespace(name=source.name, src=source, function=0, packed_metadata=())
            kernel.run, kernel.launch_metadata = self.launcher_cls(source, None), lambda *_: None
        self._kernels[source] = kernel
        return kernel


@contextmanager
def absent_gpu(target: str = "sm_90", *, compiling: bool = False, record: bool = True) -> Iterator[AbsentGPU]:
    """Within this, Triton launches go to the stand-in. A launch that was prepared here must not be used elsewhere."""
    gpu = AbsentGPU(target, compiling=compiling, record=record)
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(triton.runtime.driver, "_active", gpu))
        patches.enter_context(mock.patch.object(triton.compiler, "compile", gpu.compile))
        yield gpu
