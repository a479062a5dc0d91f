"""Hooks on a method other than `forward`, such as an autoencoder's `decode`, for which torch has none."""

from collections.abc import Callable
from typing import Any

import torch

from cwtorch.checks import described
from cwtorch.errors import InputError


class FollowedMethod:
    """Stands in for a method on one module while it has hooks, whose `before` and `after` are called around it."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.hooks: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            hook.before(self.module, args, kwargs)
        output = getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        for hook in self.hooks:
            hook.after(self.module, args, kwargs, output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return FollowedMethod, (self.module, self.name)  # a copy of the module has no hooks

    def remove(self, hook: Any) -> None:
        self.hooks = [each for each in self.hooks if each is not hook]
        if not self.hooks and vars(self.module).get(self.name) is self:
            del vars(self.module)[self.name]


def follow(method: Callable[..., Any], hook: Any) -> FollowedMethod:
    """Add `hook` to a module's bound method."""
    if not isinstance(method, FollowedMethod):
        module, function = getattr(method, "__self__", None), getattr(method, "__func__", None)
        # A decorator may have changed the function's own name.
        names = [name for kind in type(module).__mro__ for name, each in vars(kind).items() if each is function]
        if not isinstance(module, torch.nn.Module) or not names or names[0].startswith("__"):
            raise InputError(f"editor was {described(method)}. Pass a torch.nn.Module, or a method such as vae.decode.")
        method = vars(module).setdefault(names[0], FollowedMethod(module, names[0]))
    if not isinstance(method, FollowedMethod):
        raise InputError(f"the method was replaced by {described(method)}. Attach before it is wrapped.")
    method.hooks.append(hook)
    return method
