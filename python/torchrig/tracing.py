"""Traces one method of a model in one set of modes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torchrig.examples import Attempt
from torchrig.gradients import keeping_gradients


@dataclass
class Trace:
    method: str
    program: ExportedProgram = field(init=False)
    # By name, the modules whose `training` was read, with its value.
    modes: dict[str, bool] = field(default_factory=dict)
    read_from_outside: set[str] = field(default_factory=set)
    # The Functions whose backward() it has, with operators that only torchrig knows.
    functions: set[type] = field(default_factory=set)


def method_of(model: nn.Module, name: str) -> Callable[..., Any]:
    """The forward() of a submodule stands for the submodule, which may be named too."""
    method: Callable[..., Any] = functools.reduce(getattr, name.split("."), model)
    if not isinstance(method, nn.Module):
        return method
    return functools.wraps(method.forward)(lambda *args, **kwargs: method(*args, **kwargs))


@contextlib.contextmanager
def as_forward(
    model: nn.Module, name: str, around: Callable[[], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """Has a call of the model run that method, within `around()`, with the model as it is."""
    method = method_of(model, name)
    own = {key: vars(model).get(key) for key in ("forward", "_forward_hooks", "_forward_pre_hooks")}

    def install(attributes: dict[str, Any]) -> None:
        vars(model).pop("forward", None)
        vars(model).update({key: value for key, value in attributes.items() if value is not None})

    @functools.wraps(method)
    def forward(*args: Any, **kwargs: Any) -> Any:
        install(own)
        try:
            with around():
                has_hooks = own["_forward_hooks"] or own["_forward_pre_hooks"]
                return (model if name == "forward" and has_hooks else method)(*args, **kwargs)
        finally:
            install(outer)

    outer = {"forward": forward, "_forward_hooks": {}, "_forward_pre_hooks": {}}
    install(outer)
    try:
        yield
    finally:
        install(own)


def _running_module() -> str:
    """The tracer's name for the innermost module that is being called."""
    stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
    return next((path for path, _ in reversed(stack.values())), "")


@contextlib.contextmanager
def _noting_modes(model: nn.Module, trace: Trace) -> Iterator[None]:
    # The tracer puts proxies in the place of a module that has several names. They share its dict.
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(id(vars(module)), []).append(name)

    set_by_the_call: set[int] = set()
    root = _running_module()

    def read(module: nn.Module) -> bool:
        training: bool = vars(module)["training"]
        own = [] if id(vars(module)) in set_by_the_call else names.get(id(vars(module)), [])
        trace.modes.update(dict.fromkeys(own, training))
        # The nodes that follow from it are known to be the module's only within its own call.
        if _running_module().removeprefix(root).lstrip(".") not in own:
            trace.read_from_outside.update(own)
        return training

    def write(module: nn.Module, training: bool) -> None:
        set_by_the_call.add(id(vars(module)))
        vars(module)["training"] = training

    with mock.patch.object(nn.Module, "training", property(read, write), create=True):
        yield


def trace_method(
    model: nn.Module, name: str, attempt: Attempt, *, with_marks: bool = True
) -> Trace:
    """Without marks, a Function has the gradient of its forward()."""
    trace = Trace(name)
    example, shapes = attempt

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        with _noting_modes(model, trace), keeping_gradients(trace.functions, with_marks):
            yield

    with as_forward(model, name, around):
        trace.program = torch.export.export(
            model, example.args, example.kwargs, dynamic_shapes=shapes, strict=False
        )
    return trace
