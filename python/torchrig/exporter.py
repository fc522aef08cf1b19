"""Chooses the traces that a model needs, and has them checked and written."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.export import ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torchrig import archive
from torchrig.checking import Check, has_room_for
from torchrig.errors import ExportError
from torchrig.examples import Attempt, Example, attempts_with_free_batch, attempts_with_shapes
from torchrig.gradients import require_no_backward_hooks
from torchrig.snapshot import Snapshot
from torchrig.tracing import Trace, as_forward, method_of, trace_method

Mode = Literal["eval", "train", "own"]


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    inputs: tuple[Any, ...] | Mapping[str, tuple[Any, ...]],
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    modes: Collection[Literal["eval", "train"]] = ("eval", "train"),
) -> None:
    """Writes a .pt2 with the model's methods, in both modes and with its own gradients.

    `inputs` is a tuple for forward(), or a dict of tuples by method. With a dict, `dynamic_shapes`
    and `kwargs` are dicts by method too.

    `dynamic_shapes` is as for torch.export.export. By default the tensors' first size is one free
    batch, where the model allows. False fixes all sizes.

    Raises ExportError for what a file cannot keep. The model is left as it was.
    """
    export_traces(model, Path(path), inputs, dynamic_shapes, kwargs or {}, modes)


def export_traces(
    model: nn.Module,
    path: Path,
    inputs: tuple[Any, ...] | Mapping[str, tuple[Any, ...]],
    dynamic_shapes: Any,
    kwargs: Mapping[str, Any],
    modes: Collection[Literal["eval", "train"]],
) -> list[Trace]:
    """As export(). Returns what it wrote, with each method's trace in eval mode first."""
    examples, shapes = _by_method(model, inputs, dynamic_shapes, kwargs)
    if not modes or not set(modes) <= {"eval", "train"}:
        raise ValueError(f'modes is {modes!r}, but must list "eval", "train" or both.')
    require_no_backward_hooks(model)
    with _isolated():
        recorder = _Recorder(model, modes)
        try:
            methods = [recorder.record(name, examples[name], shapes[name]) for name in examples]
            main = recorder.program_for_python(methods[0])
        finally:
            recorder.snapshot.restore()
        traces = [trace for method in methods for trace, _, _ in method]
        in_eval = [name for name, training in recorder.flags["own"].items() if not training]
        archive.write(path, main, traces, in_eval)
    return traces


def _by_method(
    model: nn.Module, inputs: Any, shapes: Any, kwargs: Mapping[str, Any]
) -> tuple[dict[str, Example], dict[str, Any]]:
    if not isinstance(inputs, Mapping):
        inputs, shapes, kwargs = {"forward": inputs}, {"forward": shapes}, {"forward": kwargs}
    if shapes is None or shapes is False:
        shapes = dict.fromkeys(inputs, shapes)
    if not inputs or not isinstance(shapes, Mapping) or not {*shapes, *kwargs} <= set(inputs):
        raise ValueError(f"dynamic_shapes and kwargs must be dicts by the methods {list(inputs)}.")
    for name, args in inputs.items():
        if not isinstance(args, tuple):
            raise TypeError(
                f"The inputs of {name!r} must be a tuple, such as (x,). A dict of inputs is one by "
                "method, and keyword inputs go in kwargs."
            )
        method_of(model, name)
    names = sorted(inputs, key=lambda name: name != "forward")
    examples = {name: Example(inputs[name], dict(kwargs.get(name, {}))) for name in names}
    return examples, {name: shapes.get(name) for name in names}


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Under the caller's no_grad, export would drop the model's own regions of no_grad."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _settings_of(module: nn.Module) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(module).items()
        if key != "training" and isinstance(value, bool | int | float | str | None)
    }


Recorded = tuple[Trace, Mode, Attempt]


class _Recorder:
    def __init__(self, model: nn.Module, modes: Collection[Literal["eval", "train"]]) -> None:
        self.model = model
        self.modes: list[Mode] = sorted(set(modes))
        self.snapshot = Snapshot(model)
        self.flags: dict[Mode, dict[str, bool]] = {"own": self._flags()}
        settings = []
        try:
            for mode in self.modes:
                self._enter(mode)
                if not self.snapshot.has_same_values():
                    raise ExportError(
                        f"The model's {mode}() changes its weights, and a file has one set. "
                        f'Call {mode}() first, and export with modes=["{mode}"].'
                    )
                self.flags[mode] = self._flags()
                settings.append({name: _settings_of(m) for name, m in model.named_modules()})
        finally:
            self.snapshot.restore()
        # An override of train() keeps these as they are, as a frozen BatchNorm.
        self.pinned = {
            name: flag
            for mode in self.modes
            for name, flag in self.flags[mode].items()
            if flag != (mode == "train")
        }
        # An override of train() may also keep the mode in an attribute of its own.
        self.configured = [name for name in settings[0] if settings[0][name] != settings[-1][name]]
        if len(self.modes) == 1:
            self.flags["own"] = self.flags[self.modes[0]]

    def _flags(self) -> dict[str, bool]:
        return {name: m.training for name, m in self.model.named_modules(remove_duplicate=False)}

    def _enter(self, mode: Mode) -> None:
        self.snapshot.restore()
        if mode != "own":
            self.model.train(mode == "train")
            return
        for name in self.configured:
            self.model.get_submodule(name).train(self.flags["own"][name])
        for name, flag in (self.flags["own"] | self.pinned).items():
            self.model.get_submodule(name).training = flag

    def _serves_own_modes(self, trace: Trace) -> bool:
        return all(self.flags["own"][name] == flag for name, flag in trace.modes.items())

    def record(self, name: str, example: Example, shapes: Any) -> list[Recorded]:
        """The traces of one method, that of eval mode first."""
        attempts = self._attempts(name, example, shapes)
        recorded: list[Recorded] = []
        for mode in [*self.modes, "own"]:
            is_needed = all(
                not self._serves_own_modes(trace) if mode == "own" else trace.modes
                for trace, _, _ in recorded
            )
            if is_needed:
                recorded.append(self._record_in(mode, name, example, attempts))
        return recorded

    def _call_of(self, name: str) -> Callable[..., Any]:
        return self.model if name == "forward" else method_of(self.model, name)

    def _accepts(self, mode: Mode, name: str, example: Example) -> bool:
        self._enter(mode)
        own = example.resized({})
        try:
            self._call_of(name)(*own.args, **own.kwargs)
        except Exception:
            return False
        return True

    def _attempts(self, name: str, example: Example, shapes: Any) -> list[Attempt]:
        accepts = functools.partial(self._accepts, self.modes[0], name)
        if shapes is None:
            return attempts_with_free_batch(example, accepts)
        if shapes is False:
            return [(example.resized({}), None)]
        if isinstance(shapes, ShapesCollection | torch.export.AdditionalInputs):
            with as_forward(self.model, name, contextlib.nullcontext):
                shapes = shapes.dynamic_shapes(self.model, example.args, example.kwargs)
        return attempts_with_shapes(example, shapes, method_of(self.model, name), accepts)

    def _record_in(
        self, mode: Mode, name: str, example: Example, attempts: list[Attempt]
    ) -> Recorded:
        what = f"{name}() in {'its own modes' if mode == 'own' else f'{mode} mode'}"
        for attempt in attempts:
            self._enter(mode)
            try:
                trace = trace_method(self.model, name, attempt)
            except ExportError:
                raise
            except Exception as error:
                if attempt is not attempts[-1]:
                    continue
                cure = ' To go without that mode, give modes=["eval"].' if mode == "train" else ""
                if isinstance(error, GuardOnDataDependentSymNode):
                    cure = (
                        " Its Python code depends on a tensor's values, as in `if x.sum() > 0`."
                        f" Use torch.cond, torch.where or torch.while_loop there.{cure}"
                    )
                raise ExportError(f"PyTorch cannot trace {what}.{cure}\n{error}") from error
            if has_room_for(trace.program, example):
                break
        trace.modes |= {key: self.flags[mode][key] for key in self.configured}
        trace.read_from_outside.update(self.configured)
        trace.modes = {key: flag for key, flag in trace.modes.items() if key not in self.pinned}
        # BatchNorm cannot train on an example of one row.
        first = example if self._accepts(mode, name, example) else attempt[0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            restore = functools.partial(self._enter, mode)
            check = Check(trace, self.model, self._call_of(name), self.snapshot, restore, what)
            check.run(first, attempt[0])
        return trace, mode, attempt

    def program_for_python(self, recorded: list[Recorded]) -> torch.export.ExportedProgram:
        """A method in the model's own modes, without the operators that only torchrig knows."""
        trace, mode, attempt = next(each for each in recorded if self._serves_own_modes(each[0]))
        if not trace.functions:
            return trace.program
        self._enter(mode)
        return trace_method(self.model, trace.method, attempt, with_marks=False).program
