"""Keeps what torch.export drops of a backward pass, or says that it cannot.

A Function's forward() is traced on detached inputs. Its backward() is traced right after it,
between two marks, and torchrig moves those nodes into a graph of their own as it reads the file.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torchrig.errors import ExportError

_marks = torch.library.Library("torchrig", "FRAGMENT")
_marks.define("output_gradients(Tensor[] results) -> Tensor[]")
_marks.define("with_backward(Tensor[] results, Tensor[] inputs, Tensor?[] gradients) -> Tensor[]")
for _name in ("output_gradients", "with_backward"):
    _marks.impl(
        _name, lambda results, *_: [t.clone() for t in results], "CompositeExplicitAutograd"
    )
    torch.library.register_fake(
        f"torchrig::{_name}", lambda results, *_: [torch.empty_like(t) for t in results], lib=_marks
    )

_HOOK_CURE = "A file cannot keep it. Write it as a torch.autograd.Function, or remove it."


class _Context:
    """Stands in for a Function's `ctx`."""

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self._name = name
        self.needs_input_grad = tuple(map(_is_differentiable, args))
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor) -> None:
        """Only jvp() would use them."""

    def set_materialize_grads(self, value: bool) -> None:
        """A gradient of zeros has the effect of None."""

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise ExportError(f"{self._name} changes an input in place. Have it return a new tensor.")


def _is_differentiable(value: Any) -> bool:
    return bool(torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()))


def _is_pytorchs_own(function: type) -> bool:
    return function.__module__.startswith(("torch._", "torch.library"))


def _backward_of(function: Any, context: _Context, gradients: list[Tensor | None]) -> list[Any]:
    name = function.__name__
    backward = (
        function.vjp if function.vjp is not torch.autograd.Function.vjp else function.backward
    )
    try:
        result = backward(context, *gradients)
    except NotImplementedError:
        torch._assert_async(torch.zeros((), dtype=torch.bool), f"{name} has no backward().")
        return []
    except Exception as error:
        raise ExportError(
            f"{name}.backward() cannot be traced. Write it with tensor operators, and with no "
            f"branch on their values. PyTorch says: {error}"
        ) from error
    return list(result) if isinstance(result, tuple | list) else [result]


def _trace_function(function: Any, args: tuple[Any, ...], with_marks: bool) -> Any:
    context = _Context(function.__name__, args)
    detached = [x.detach() if with_marks and _is_differentiable(x) else x for x in args]
    if function.setup_context is torch.autograd.Function.setup_context:
        returned = function.forward(context, *detached)
    else:
        returned = function.forward(*detached)
        function.setup_context(context, tuple(detached), returned)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    inputs = [i for i, x in enumerate(args) if _is_differentiable(x)]
    results = [
        i
        for i, x in enumerate(outputs)
        if _is_differentiable(x) and not any(x is t for t in context.non_differentiable)
    ]
    if not (with_marks and inputs and results and torch.is_grad_enabled()):
        return returned

    # A gradient of the gradient flows through the saved inputs.
    originals = {id(copy): x for copy, x in zip(detached, args, strict=True)}
    context.saved_tensors = tuple(originals.get(id(t), t) for t in context.saved_tensors)
    vars(context).update(
        {
            k: originals[id(v)]
            for k, v in vars(context).items()
            if torch.is_tensor(v) and id(v) in originals
        }
    )
    with_gradient = [outputs[i] for i in results]
    marked = torch.ops.torchrig.output_gradients(with_gradient)
    given = dict(zip(results, marked, strict=True))
    gradients = [
        given[i] if i in given else torch.zeros_like(x) if torch.is_tensor(x) else None
        for i, x in enumerate(outputs)
    ]
    by_input = dict(enumerate(_backward_of(function, context, gradients)))
    attached = torch.ops.torchrig.with_backward(
        with_gradient, [args[i] for i in inputs], [by_input.get(i) for i in inputs]
    )
    for i, result in zip(results, attached, strict=True):
        outputs[i] = result
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


@contextlib.contextmanager
def keeping_gradients(traced: set[type], with_marks: bool) -> Iterator[None]:
    """For the time that torch.export runs the model. Adds each Function to `traced`."""
    numbers = itertools.count(1)

    def checkpointed(*_: Any, **__: Any) -> Iterator[None]:
        mode, custom = get_proxy_mode(), {"torchrig_checkpoint": next(numbers)}
        nodes: Any = mode.tracer.graph.nodes if mode else [None]
        last = next(reversed(nodes))
        yield
        # An outer block ends later, and so takes over the nodes of those inside it.
        for node in itertools.takewhile(lambda node: node is not last, reversed(nodes)):
            node.meta["custom"] = node.meta.get("custom", {}) | custom

    # apply() is native, and `gelu = Gelu.apply` holds it for good. But it makes the `ctx` just
    # before it turns gradients off and looks forward() up.
    def before_forward(ctx: Any) -> None:
        function, has_gradients = type(ctx)._forward_cls, torch.is_grad_enabled()
        # An operator's own Function runs beneath the tracer.
        if get_proxy_mode() is None or _is_pytorchs_own(function):
            return

        def forward(*args: Any) -> Any:
            replaced.close()
            # A no_grad in there must end in the mode that the tracer knows of.
            with torch._C.DisableTorchFunction():
                torch._C._set_grad_enabled(has_gradients)
            if function is torch.utils.checkpoint.CheckpointFunction:
                with contextlib.contextmanager(checkpointed)():
                    return args[1](*args[3:])
            traced.add(function)
            return _trace_function(
                function, args[1:] if args and args[0] is ctx else args, with_marks
            )

        replaced = patches.enter_context(contextlib.ExitStack())
        replaced.enter_context(mock.patch.object(function, "forward", staticmethod(forward)))

    def refuse_hook(tensor: Tensor, hook: Any) -> None:
        name = getattr(hook, "__qualname__", hook)
        raise ExportError(f"The model puts the hook {name} on an activation. {_HOOK_CURE}")

    # The tracer does not see inference mode.
    def enter_no_grad(scope: Any) -> None:
        scope.stand_in = torch.no_grad() if scope.mode else contextlib.nullcontext()
        scope.stand_in.__enter__()

    def leave_no_grad(scope: Any, *error: Any) -> None:
        scope.stand_in.__exit__(*error)

    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.multiple(
                torch.inference_mode, __enter__=enter_no_grad, __exit__=leave_no_grad
            )
        )
        patches.enter_context(mock.patch.object(BackwardCFunction, "__init__", before_forward))
        patches.enter_context(mock.patch.object(Tensor, "register_hook", refuse_hook))
        for name in vars(torch.utils.checkpoint).copy():
            if name.startswith("_checkpoint_without_reentrant_generator"):
                patches.enter_context(mock.patch.object(torch.utils.checkpoint, name, checkpointed))
        yield


@contextlib.contextmanager
def noting_functions(called: set[type]) -> Iterator[None]:
    """For a call of the model itself."""

    def before_forward(ctx: Any) -> None:
        function = type(ctx)._forward_cls
        if not _is_pytorchs_own(function) and function.__module__ != "torch.utils.checkpoint":
            called.add(function)

    with mock.patch.object(BackwardCFunction, "__init__", before_forward):
        yield


def require_no_backward_hooks(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise ExportError(f"The module {name or 'itself'!r} has a backward hook. {_HOOK_CURE}")
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise ExportError(f"The parameter {name!r} has a hook. {_HOOK_CURE}")


def remove_backwards(module: torch.fx.GraphModule) -> None:
    """Leaves the marks, with nothing between them but what later nodes use."""
    for inner in module.modules():
        if not isinstance(inner, torch.fx.GraphModule):
            continue
        depth = 0
        for node in reversed(list(inner.graph.nodes)):
            if node.target is torch.ops.torchrig.with_backward.default:
                node.update_arg(2, [])
                depth += 1
            elif node.target is torch.ops.torchrig.output_gradients.default:
                depth -= 1
            elif depth > 0 and not node.users:
                inner.graph.erase_node(node)
        inner.recompile()
