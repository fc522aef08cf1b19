"""Exports models, and compares what the C++ module does with what the Python model does."""

import copy
import json
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from files import call as run_command
from processes import scenario, torchrig_run
from torch import nn
from torch.utils import _pytree


class Net(nn.Module):
    """Runs `function(self, *inputs)`, with some of each kind of state."""

    def __init__(self, function, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.fc = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("scratch", torch.ones(4), persistent=False)
        self.constant = torch.arange(4.0)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def rows(count, shift=0.0):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(count)) + shift


def export(model, path, args=(), kwargs=None, shapes=None, decompose=False, strict=False):
    args, kwargs = copy.deepcopy((args, kwargs))
    program = torch.export.export(
        copy.deepcopy(model), args, kwargs, dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


def rewritten(path, to, change):
    """A copy of the archive, after change(program's JSON)."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(to, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("models/model.json"):
                change(program := json.loads(content))
                content = json.dumps(program)
            new.writestr(name, content)
    return to


def call(*args, infer=False, precision="fp32", method="forward", by_input=False, **kwargs):
    """A step: forward, and unless `infer`, backward from loss_of().

    With `by_input`, the output is replaced by the gradient of its sum by the first input.
    """
    matrices = [(i, x) for i, x in enumerate(args) if torch.is_tensor(x) and x.dim() == 2]
    return {
        "do": "call",
        "args": args,
        "kwargs": kwargs,
        "infer": infer,
        "precision": precision,
        "method": method,
        "by_input": by_input,
        "by_column": [i for i, x in matrices if x.t().is_contiguous() and not x.is_contiguous()],
    }


def do(action, text="", **more):
    """Any other step of tests/scenario/exported.cpp."""
    return {"do": action, "text": str(text), **more}


def case(path, *steps, load_weights=True, program="", trust=False, **options):
    """`options` are the other ExportedOptions that differ from their defaults.

    It runs on LibTorch's kernels alone, unless one of them is `compiled`.
    """
    steps = [copy.deepcopy(step) for step in steps]
    return {
        "path": str(path),
        "steps": steps,
        "load_weights": load_weights,
        "program": program,
        "trust": trust,
        **options,
    }


@dataclass
class Outcome:
    steps: list | dict
    warnings: list[str]

    @property
    def load_error(self):
        return self.steps["error"]


def run_on_ranks(*cases_of_ranks):
    with tempfile.TemporaryDirectory() as folder:
        for rank, cases in enumerate(cases_of_ranks):
            torch.save(list(cases), Path(folder, f"in{rank}.pt"))
        ranks = len(cases_of_ranks)
        rank = "RANK" if ranks > 1 else "0"
        command = scenario(
            "exported",
            in_=f"{folder}/in{rank}.pt",
            out=f"{folder}/out{rank}.pt",
            ranks=int(ranks > 1),
        )
        run_command(*(torchrig_run(ranks, command) if ranks > 1 else command))
        files = (Path(folder, f"out{rank}.pt") for rank in range(ranks))
        return [[Outcome(**each) for each in torch.load(file)] for file in files]


def run_cases(*cases):
    return run_on_ranks(cases)[0]


def run(path, *steps, **options):
    return run_cases(case(path, *steps, **options))[0]


def loss_of(output):
    leaves = [leaf for leaf in _pytree.tree_leaves(output) if torch.is_tensor(leaf)]
    losses = [leaf.float().sin().sum() for leaf in leaves if leaf.requires_grad]
    return torch.stack(losses).sum() if losses else None


def plain(value):
    """With dicts for Hugging Face's outputs, and tuples for named ones."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return value.detach() if torch.is_tensor(value) else value


def in_python(model, step):
    """What a step should give."""
    if step["do"] in ("train", "eval"):
        model.get_submodule(step["text"]).train(step["do"] == "train")
    if step["do"] == "double":
        model.double()
    if step["do"] == "to":
        model.to(step["text"])
    if step["do"] == "sgd":
        torch.optim.SGD(model.parameters(), 0.01).step()
    if step["do"] != "call":
        return None
    args, kwargs = copy.deepcopy((step["args"], step["kwargs"]))
    device = next(model.parameters(), torch.empty(0)).device
    args, kwargs = _pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
    torch.manual_seed(1)
    model.zero_grad()
    with (
        torch.set_grad_enabled(not step["infer"]),
        torch.autocast(device.type, torch.bfloat16, enabled=step["precision"] == "bf16"),
    ):
        if step["by_input"]:
            args[0].requires_grad_()
        output = (model if step["method"] == "forward" else getattr(model, step["method"]))(
            *args, **kwargs
        )
    if step["by_input"]:
        [output] = torch.autograd.grad(output.sum(), args[0], create_graph=True)
    if not step["infer"] and (loss := loss_of(output)) is not None:
        loss.backward()
    parameters = model.named_parameters(remove_duplicate=False)
    return {
        "output": plain(output),
        "args": plain(args),
        "gradients": {name: p.grad.clone() for name, p in parameters if p.grad is not None},
        "buffers": {name: b.clone() for name, b in model.named_buffers(remove_duplicate=False)},
    }


def assert_steps(found, expected, tolerance=0.0):
    assert isinstance(found, list), found["error"]
    for mine, theirs in zip(found, expected, strict=True):
        assert "error" not in (mine or {}), mine["error"]
        mine, theirs = (
            _pytree.tree_flatten_with_path(sorted_dicts(each))[0] for each in (mine, theirs)
        )
        assert [path for path, _ in mine] == [path for path, _ in theirs]
        for (path, a), (_, b) in zip(mine, theirs, strict=True):
            if isinstance(b, str):
                assert a == b
                continue
            scale = (
                tolerance * float(b.to_dense().nan_to_num(0, 0, 0).abs().max())
                if torch.is_tensor(b) and b.is_floating_point() and b.numel()
                else 0
            )
            torch.testing.assert_close(
                a,
                b,
                rtol=tolerance,
                atol=max(scale, tolerance),
                equal_nan=True,
                check_device=False,
                msg=lambda text, path=path: f"{_pytree.keystr(path)}: {text}",
            )


def sorted_dicts(step):
    return step and step | {
        key: dict(sorted(step[key].items())) for key in ("gradients", "buffers") if key in step
    }


def assert_like_python(model, path, *steps, tolerance=0.0, warnings=(), **options):
    """Bit for bit, or to a tolerance that is relative to each tensor's largest value.

    With fused operators, which round differently, the tolerance is at least 1e-4.
    """
    ways = options, options | {"compiled": True}
    outcome, compiled = run_cases(*(case(path, *steps, **way) for way in ways))
    model = copy.deepcopy(model)
    expected = [in_python(model, step) for step in steps]
    assert_steps(outcome.steps, expected, tolerance)
    assert_steps(compiled.steps, expected, max(tolerance, 1e-4))
    # Whether a precision is slow depends on the machine, not on the program.
    said = [text for text in outcome.warnings if not text.startswith("This processor has no")]
    assert len(said) == len(warnings), said
    assert all(part in text for part, text in zip(warnings, said, strict=True)), said
