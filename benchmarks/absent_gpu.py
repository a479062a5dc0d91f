"""A stand-in for Triton's GPU driver, to compile, count and time the CUDA route where there is no GPU.

Everything above the driver runs as it is, on CPU tensors: the launchers, Triton's JIT and its specialisation. No kernel
runs, so results hold whatever their memory held. Only a selection is cleared, which makes every pair valid.
"""

import ctypes
import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from cwtorch_kernels import dispatch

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
    """`launches` lists what would have been launched, if `record` is set.

    `compiling` says whether kernels are compiled for `target`; a function decides that from each kernel's source.
    """

    def __init__(self, target: str = "sm_90", *, compiling=False, record: bool = True) -> None:
        self.target, shared = TARGETS[target]
        self.compiling, self.record, self.launches, self.stream = compiling, record, [], 0
        self.device = next(_devices)  # Triton keeps compiled kernels by device
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared},
            load_binary=lambda *_: (None, 0, 0, 0, 1024),
        )
        self._compile, self._kernels = triton.compiler.compile, {}
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("cwtorch_kernels.")]
        self._prepared = {op: {} for module in modules for op in vars(module).values() if isinstance(op, dispatch.Op)}

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        selection = source.fn.arg_names.index("block") if source.name == "decide_pairs" else None

        def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            if selection is not None:
                ctypes.memset(arguments[selection].data_ptr(), 0, arguments[selection].nbytes)
            if self.record:
                self.launches.append(Launch(self._kernels[source], (x, y, z), stream, arguments))

        return launch

    def compile(self, source, **options):
        if self.compiling(source) if callable(self.compiling) else self.compiling:
            kernel = self._compile(source, **options)
        else:
            kernel = mock.NonCallableMock(["src", "name"], src=source, function=0, packed_metadata=())
            kernel.name, kernel.run = source.name, self.launcher_cls(source, None)
            kernel.launch_metadata = lambda *_: None
        self._kernels[source] = kernel
        return kernel

    @contextmanager
    def as_driver(self) -> Iterator["AbsentGPU"]:
        """Within this, Triton launches come here. A launch that was prepared here must not be used elsewhere."""
        with (
            mock.patch.object(triton.runtime.driver, "_active", self),
            mock.patch.object(triton.compiler, "compile", self.compile),
        ):
            yield self

    @contextmanager
    def as_backend(self) -> Iterator["AbsentGPU"]:
        """Within this, CPU tensors take the CUDA route. The ops imported by then keep their launches apart."""
        with self.as_driver(), mock.patch.object(dispatch, "backend_of", lambda device: "cuda"), ExitStack() as patches:
            for op, launches in self._prepared.items():
                patches.enter_context(mock.patch.object(op, "_launches", launches))
            yield self


def absent_gpu(target: str = "sm_90", *, compiling=False, record: bool = True):
    return AbsentGPU(target, compiling=compiling, record=record).as_driver()
