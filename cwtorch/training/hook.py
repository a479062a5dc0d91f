"""Audits a module's outputs as it runs, without changing them."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.utils.hooks import RemovableHandle

from cwtorch.audit import Auditor
from cwtorch.checks import described, whole_number
from cwtorch.errors import InputError
from cwtorch.training import hidden_hooks, methods
from cwtorch.training.arguments import extracted
from cwtorch.training.metric import AuditMetric
from cwtorch_kernels import internals

Extract = Callable[[tuple[Any, ...], dict[str, Any], Any], Any]
_uncompiled: Callable[[Callable[..., None]], Callable[..., None]] = torch.compiler.disable


@contextmanager
def unchanged_random_state() -> Iterator[None]:
    """Restores the generators of Python, NumPy, and torch on the CPU and on the current GPU."""
    gpu = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if gpu else [], device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else internals.map_tensors(_copied, value)


def _is_real_call(inputs: list[Any]) -> bool:
    """Whether the module runs on values, and not for a tracer or a transform, or again for activation checkpointing."""
    return not (
        internals.in_backward_pass()
        or internals.jit_tracing()
        or internals.func_transform_active()
        or internals.tracing_mode_active()
        or any(isinstance(each, Proxy) or (isinstance(each, Tensor) and each.is_meta) for each in inputs)
    )


class Hook:
    """What `attach` returns. `metric` holds the statistics; leaving a `with` block removes the hook.

    A copy or pickle of the editor has no hook, unless this object is copied with it.
    """

    def __init__(self, editor: Callable[..., Any], metric: AuditMetric, every: int, extract: Extract | None) -> None:
        self.metric, self.every, self.calls = metric, every, 0
        self._extract = extract
        self._inputs: Any = None
        self._handles: list[RemovableHandle] = []
        self._method = None if isinstance(editor, torch.nn.Module) else methods.follow(editor, self)
        if isinstance(editor, torch.nn.Module):
            self._handles.append(editor.register_forward_pre_hook(self.before, with_kwargs=True, prepend=True))
            self._handles.append(editor.register_forward_hook(self.after, with_kwargs=True))
        for handle in self._handles:
            hidden_hooks.hide(handle)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._method is not None:
            self._method.hooks.append(self)
        if self._handles:
            hidden_hooks.restore(self._handles[0], self.before, first=True)
            hidden_hooks.restore(self._handles[1], self.after, first=False)

    def before(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not internals.exporting():  # asked out here, because a strict export cannot break its graph
            self._remember_inputs(args, kwargs)

    def after(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not internals.exporting():
            self._audit(output)

    @_uncompiled
    def _remember_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs = None
        if not _is_real_call([*args, *kwargs.values()]):
            return
        if self.calls % self.every == 0:
            # An editor that works in place would otherwise be compared with its own output.
            self._inputs = tuple(map(_copied, args)), {name: _copied(each) for name, each in kwargs.items()}
        self.calls += 1

    @_uncompiled
    def _audit(self, output: Any) -> None:
        if self._inputs is None:
            return
        (args, kwargs), self._inputs = self._inputs, None
        with torch.no_grad(), ExitStack() as guards:
            if self._extract is not None or self.metric.auditor.runs_user_code:  # the user's code may draw numbers
                guards.enter_context(unchanged_random_state())
            found = (
                _plain(args, kwargs, output) if self._extract is None else self._extract(args, kwargs, _copied(output))
            )
            if found is not None:
                self.metric.update(**extracted(found))

    def compute(self) -> dict[str, Tensor]:
        return self.metric.compute()

    def reset(self) -> None:
        self.metric.reset()

    def remove(self) -> None:
        if self._method is not None:
            self._method.remove(self)
            self._method = None
        while self._handles:
            hidden_hooks.remove(self._handles.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _plain(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> tuple[Tensor, Tensor]:
    source = next(iter([*args, *kwargs.values()]), None)
    if not (isinstance(source, Tensor) and isinstance(output, Tensor) and source.shape[-3:] == output.shape[-3:]):
        raise InputError(
            f"the editor took {described(source)} and returned {described(output)}. Pass "
            "extract=lambda args, kwargs, output: {'source': ..., 'edited': ...} to say which images to audit."
        )
    return source, output


def attach(
    editor: Callable[..., Any], auditor: Auditor | AuditMetric, every: int = 1, extract: Extract | None = None
) -> Hook:
    """Audit the first call of `editor` and every `every`-th after it. Outputs, gradients and random state are kept.

    Args:
        editor: a module, or one of its methods, such as `vae.decode`.
        auditor: an auditor, or the metric to update.
        extract: `extract(args, kwargs, output)` returns the arguments of `AuditMetric.update` as a dict, or None to
            skip the call. It gets copies of the tensors, runs without gradients, and may decode latents. By default
            the first argument is the source and the output is the edit.

    >>> import cwtorch as cw
    >>> editor = torch.nn.Identity()
    >>> with attach(editor, cw.Auditor(cw.atlas.identity(), cw.grid(2), threshold=0.01), every=2) as hook:
    ...     outputs = [editor(torch.rand(8, 1, 4, 4)) for _ in range(4)]
    >>> int(hook.compute()["count"])
    16
    """
    if extract is not None and not callable(extract):
        raise InputError(f"extract was {described(extract)}. Pass a function of (args, kwargs, output).")
    metric = auditor if isinstance(auditor, AuditMetric) else AuditMetric(auditor)
    return Hook(editor, metric, whole_number("every", every, 1), extract)
