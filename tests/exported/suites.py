"""PyTorch's own ExportDB, module_db and op_db, as programs for ./dev sweep.

A program counts if PyTorch exports it and saves it, and its own module gives eager's results.
"""

import contextlib
import copy
import functools
import itertools
import logging

import torch
from programs import assert_steps, call, case, in_python, plain, run_cases
from torch import nn
from torch.utils import _pytree

# Their results are whatever the memory held.
UNDEFINED = ("empty", "new_empty", "resize")


class Calling(nn.Module):
    """Calls a function on `given`, in which the tensors are replaced by the inputs."""

    def __init__(self, function, given):
        super().__init__()
        self.function = function
        leaves, self.structure = _pytree.tree_flatten(given)
        self.others = {i: x for i, x in enumerate(leaves) if not torch.is_tensor(x)}

    def forward(self, *tensors):
        rest = iter(tensors)
        count = len(tensors) + len(self.others)
        leaves = [self.others[i] if i in self.others else next(rest) for i in range(count)]
        args, kwargs = _pytree.tree_unflatten(leaves, self.structure)
        return self.function(*args, **kwargs)


def calling(function, args, kwargs):
    tensors = filter(torch.is_tensor, _pytree.tree_leaves((args, kwargs)))
    return Calling(function, (args, kwargs)), tuple(t.detach().clone() for t in tensors), {}, None


def exportdb():
    from torch._export.db.examples import all_examples

    for name, e in all_examples().items():
        yield name, lambda e=e: (e.model, e.example_args, e.example_kwargs, e.dynamic_shapes)


def module_db():
    from torch.testing._internal.common_modules import module_db

    def make(info, sample, training):
        built, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*built.args, **built.kwargs).train(training)
        if info.is_lazy:
            module(*given.args, **given.kwargs)
        return calling(module, given.args, given.kwargs)

    for info, training in itertools.product(module_db, (False, True)):
        if training and not info.train_and_eval_differ:
            continue
        samples = info.module_inputs_func(info, "cpu", torch.float32, False, training)
        for i, sample in enumerate(itertools.islice(samples, 3)):
            name = f"{info.name} {i}{' training' * training}"
            yield name, functools.partial(make, info, sample, training)


def op_db():
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(UNDEFINED):
            continue
        for i, sample in enumerate(itertools.islice(op.sample_inputs("cpu", torch.float32), 3)):
            function = getattr(op.op, "__wrapped__", op.op)
            args = (sample.input, *sample.args)
            yield f"{op.full_name} {i}", functools.partial(calling, function, args, sample.kwargs)


SUITES = {"ExportDB": exportdb, "module_db": module_db, "op_db": op_db}


def prepare(make, path, decompose):
    """The case, and what it should give. Raises if the program does not count."""
    model, args, kwargs, shapes = make()
    step = call(*args, **kwargs) | {"by_column": []}
    program = torch.export.export(copy.deepcopy(model), args, kwargs, dynamic_shapes=shapes)
    program = program.run_decompositions() if decompose else program
    torch.export.save(program, path)
    right = in_python(copy.deepcopy(model), step)
    pythons = in_python(program.module(), step)
    assert_steps([{"output": pythons["output"]}], [{"output": right["output"]}], 1e-4)
    return case(path, step), right


def verdict_on(outcome, right):
    try:
        assert_steps(plain(outcome.steps), [right], 1e-4)
    except Exception as error:
        return " ".join(str(error).split())[:200] or "it has other outputs or gradients"
    return ""


def run_all(cases):
    """Apart, if one of them ends the process."""
    try:
        return run_cases(*cases)
    except Exception:
        if len(cases) == 1:
            return [None]
        return run_all(cases[: len(cases) // 2]) + run_all(cases[len(cases) // 2 :])


def sweep_suite(suite, folder, decompose):
    """For each program that counts, whether it matches."""
    logging.disable(logging.CRITICAL)
    matches, programs = [], SUITES[suite]()
    suite += " decomposed" * decompose
    while some := list(itertools.islice(programs, 100)):
        prepared = {}
        for i, (name, make) in enumerate(some):
            with contextlib.suppress(Exception):
                prepared[name] = prepare(make, folder / f"{i}.pt2", decompose)
        outcomes = run_all([each for each, _ in prepared.values()]) if prepared else []
        for (name, (_, right)), outcome in zip(prepared.items(), outcomes, strict=True):
            fault = verdict_on(outcome, right) if outcome else "the test program failed"
            matches.append(not fault)
            if fault:
                print(f"{suite} {name}: {fault}", flush=True)
    print(f"{suite}: {sum(matches)} of {len(matches)} match", flush=True)
    return matches
