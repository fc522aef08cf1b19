"""Compares a traced program with the model, on other sizes than those of its example."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torchrig.errors import ExportError
from torchrig.examples import Example, NewSizes
from torchrig.gradients import noting_functions, remove_backwards
from torchrig.snapshot import Snapshot
from torchrig.tracing import Trace


def input_sizes(program: ExportedProgram) -> dict[int, tuple[Any, ...]]:
    """For each tensor among the leaves of the inputs, its numbers and SymInts."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    users = [n for n, spec in zip(nodes, specs, strict=True) if spec.kind.name == "USER_INPUT"]
    values = enumerate(node.meta.get("val") for node in users)
    return {place: tuple(value.shape) for place, value in values if torch.is_tensor(value)}


def has_room_for(program: ExportedProgram, example: Example) -> bool:
    """Whether no size is fixed at another number than the example's."""
    leaves = example.leaves()
    return all(
        _is_free(size) or int(size) == given
        for place, sizes in input_sizes(program).items()
        for size, given in zip(sizes, leaves[place].shape, strict=True)
    )


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _other_sizes(program: ExportedProgram) -> Iterator[NewSizes]:
    free = {
        (place, dim): size.node
        for place, sizes in input_sizes(program).items()
        for dim, size in enumerate(sizes)
        if _is_free(size)
    }
    hints = {node.expr: node.hint for node in free.values() if node.expr.is_Symbol}
    firsts = {node.expr for (_, dim), node in free.items() if dim == 0}
    choices = [
        {symbol: hint + 1 for symbol, hint in hints.items()},
        {symbol: hint * 2 for symbol, hint in hints.items()},
        {symbol: 1 if symbol in firsts else hint for symbol, hint in hints.items()},
        dict.fromkeys(hints, 1),
    ]
    for i, choice in enumerate(choices):
        values = {key: node.expr.subs(choice) for key, node in free.items()}
        if choice in [hints, *choices[:i]] or not all(v.is_Integer for v in values.values()):
            continue
        limits = [(program.range_constraints.get(free[key].expr), v) for key, v in values.items()]
        # As in PyTorch, a size that is at least 2 may be 1 too.
        if all(r is None or ((r.lower <= 2 or r.lower <= v) and v <= r.upper) for r, v in limits):
            sizes: dict[int, dict[int, int]] = {}
            for (place, dim), value in values.items():
                sizes.setdefault(place, {})[dim] = int(value)
            yield sizes


@dataclass
class _Outcome:
    # The outputs and the inputs after each call.
    leaves: list[Any]
    changes: dict[str, torch.Tensor]
    # By the names of the parameters. None if they were not taken.
    gradients: dict[str, torch.Tensor] | None
    generator: torch.Tensor


def _gradients(
    outputs: list[Any], sources: dict[str, nn.Parameter]
) -> dict[str, torch.Tensor] | None:
    sources = {name: x for name, x in sources.items() if x.requires_grad and not x.is_meta}
    losses = [x.abs().sum() for x in outputs if torch.is_tensor(x) and x.requires_grad]
    if not losses or not sources:
        return {}
    try:
        found = torch.autograd.grad(losses, list(sources.values()), allow_unused=True)
    except Exception:
        return None
    return {name: x.to_dense() for name, x in zip(sources, found, strict=True) if x is not None}


def _require_close(found: Any, right: Any, with_values: bool) -> None:
    if not torch.is_tensor(right) or not torch.is_tensor(found):
        if with_values and found != right and right == right:
            raise ValueError(f"{found} is not {right}.")
        return
    if found.shape != right.shape:
        raise ValueError(f"A shape is {list(found.shape)}, not {list(right.shape)}.")
    if not with_values or right.is_meta or right.numel() == 0:
        return
    # A model may choose other kernels while it is traced.
    share = 0 if not right.is_floating_point() else 1e-3 if right.itemsize > 2 else 5e-2
    scale = float(right.to_dense().double().nan_to_num(0, 0, 0).abs().median()) if share else 0
    limits = {} if right.is_complex() else {"rtol": share, "atol": share * max(scale, 1e-3)}
    torch.testing.assert_close(found, right, equal_nan=True, **limits)


def _require_close_gradients(found: _Outcome, right: _Outcome) -> None:
    if found.gradients is None or right.gradients is None:
        return
    both = found.gradients | right.gradients
    largest = max(
        (float(x.abs().nan_to_num(0, 0, 0).max()) for x in both.values() if x.numel()), default=0
    )
    for name in both:
        difference = found.gradients.get(name, 0) - right.gradients.get(name, 0)
        if (abs(difference) > 0.02 * both[name].abs().norm() + 1e-3 * largest).any():
            raise ValueError(f"The gradient of {name} differs.")


def _has_no_grad_in_a_branch(program: ExportedProgram) -> bool:
    """Such a branch is traced by Dynamo, which leaves only that of a Function."""
    modules = dict(program.graph_module.named_modules())
    return any(
        "wrap_with_set_grad_enabled" in str(node.target)
        for name, module in modules.items()
        if "_graph_" in name
        for node in module.graph.nodes
    )


@dataclass
class Check:
    """Of one trace. `restore` puts the model back into the trace's modes, with its first values."""

    trace: Trace
    model: nn.Module
    method: Callable[..., Any]
    snapshot: Snapshot
    restore: Callable[[], None]
    what: str

    def run(self, given: Example, traced: Example) -> None:
        module = self.trace.program.module()
        remove_backwards(module)
        python_draws, called = random.getstate(), set[type]()
        with noting_functions(called):
            right = self._outcome(self.model, self.method, given, thorough=True)
        if random.getstate() != python_draws:
            raise ExportError(f"{self.what} uses `random`. Draw with torch's generator.")
        if lost := {f.__name__ for f in called} - {f.__name__ for f in self.trace.functions}:
            raise ExportError(
                f"The model calls {min(lost)} in {self.what}, but not while it is exported, so its "
                "backward() would be lost. Take that branch out."
            )
        if _has_no_grad_in_a_branch(self.trace.program):
            raise ExportError(
                f"{self.what} has a Function or no_grad inside torch.cond or its kin, where a "
                "backward() is lost. Move the Function out, or use detach()."
            )
        try:
            self._compare(self._outcome(module, module, given, thorough=True), right)
        except Exception as error:
            cure = (
                "Keep what it remembers in buffers, and write to them with copy_(), not `.data =`. "
                "Stop gradients with detach() or no_grad, and draw with torch's generator."
            )
            raise self._difference(given, cure, error) from error
        for sizes in _other_sizes(self.trace.program):
            self._try_size(module, traced.resized(sizes))

    def _try_size(self, module: nn.Module, example: Example) -> None:
        try:
            right = self._outcome(self.model, self.method, example, thorough=False)
        except Exception:
            return
        try:
            self._compare(self._outcome(module, module, example, thorough=False), right)
        except Exception as error:
            # torchrig refuses such sizes too.
            if not str(error).startswith("Guard failed"):
                cure = (
                    "Take its branch on that size out, leave the size out with dynamic_shapes and "
                    "Dim(min=3), or fix all sizes with dynamic_shapes=False."
                )
                raise self._difference(example, cure, error) from error

    def _outcome(
        self, owner: nn.Module, function: Callable[..., Any], example: Example, thorough: bool
    ) -> _Outcome:
        """If `thorough`, with gradients, and with a second call that shows hidden state."""
        self.restore()
        torch.manual_seed(0)
        leaves, gradients = [], None
        for call in range(1 + thorough):
            own = example.resized({})
            outputs = pytree.tree_leaves(function(*own.args, **own.kwargs))
            leaves += [
                x.detach().clone() if torch.is_tensor(x) else x for x in outputs + own.leaves()
            ]
            # Only torchrig can run a backward() that is in the trace.
            if thorough and call == 0 and not self.trace.functions:
                gradients = _gradients(outputs, dict(self.model.named_parameters()))
        return _Outcome(leaves, self.snapshot.changes_in(owner), gradients, torch.get_rng_state())

    def _compare(self, found: _Outcome, right: _Outcome) -> None:
        # A model may draw more often when it is not traced, and then has other values.
        with_values = torch.equal(found.generator, right.generator)
        for a, b in zip(found.leaves, right.leaves, strict=True):
            _require_close(a, b, with_values)
        for name in found.changes | right.changes:
            a, b = (each.changes.get(name, self.snapshot.state[name]) for each in (found, right))
            try:
                _require_close(a, b, with_values)
            except Exception as error:
                raise ValueError(f"It leaves other values in {name}.") from error
        if with_values:
            _require_close_gradients(found, right)

    def _difference(self, example: Example, cure: str, error: Exception) -> ExportError:
        shapes = [list(x.shape) for x in example.leaves() if torch.is_tensor(x)]
        return ExportError(
            f"The trace of {self.what} differs from the model for inputs of the shapes {shapes}. "
            f"{cure}\n{error}"
        )
