"""Gradients, steps, files and worlds through the C interface, against Python."""

import ctypes as c
import json
import sys
from pathlib import Path

import processes
import pytest
import torch
from c_binding import (
    CONSTANTS,
    RECORD,
    Failure,
    call,
    get,
    gradients,
    infer,
    load,
    make,
    read,
    train_step,
    view,
    weights,
)
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

LOSSES = {
    "mse": nn.functional.mse_loss,
    "l1": nn.functional.l1_loss,
    "cross_entropy": nn.functional.cross_entropy,
}


def batch(seed, rows=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 4, generator=generator), torch.randn(rows, 3, generator=generator)


def step_in_python(net, optimizer, x, y, loss="mse", max_norm=None):
    optimizer.zero_grad()
    value = LOSSES[loss](net(x), y)
    value.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(net.parameters(), max_norm)
    optimizer.step()
    return value.item()


@pytest.mark.parametrize(
    ("name", "options", "loss"),
    [
        ("SGD", {}, "mse"),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, "l1"),
        ("SGD", {"lr": 0.1, "momentum": 0.5, "dampening": 0.2, "max_grad_norm": 0.1}, "mse"),
        ("Adam", {"lr": 0.01, "betas": [0.5, 0.6], "eps": 0.01, "amsgrad": True}, "cross_entropy"),
        ("AdamW", {"lr": 0.1}, "mse"),
    ],
)
def test_training_gives_pythons_losses_and_weights(net, path, name, options, loss):
    model = load(path)
    ours = make("optimizer_create", model, name, json.dumps(options))
    own = {key: value for key, value in options.items() if key != "max_grad_norm"}
    theirs = getattr(torch.optim, name)(net.parameters(), **own)
    for step in range(6):
        x, y = batch(step)
        y = y.argmax(1) if loss == "cross_entropy" else y
        expected = step_in_python(net, theirs, x, y, loss, options.get("max_grad_norm"))
        classes = y.int() if loss == "cross_entropy" else y
        assert train_step(model, ours, x, classes, loss) == pytest.approx(expected, rel=1e-5)
        if step == 3:
            call("optimizer_set_lr", ours, 0.02)
            theirs.param_groups[0]["lr"] = 0.02
    assert_close(weights(model), net.state_dict())


def test_the_caller_may_overwrite_its_arrays_before_the_backward_pass(net, path):
    model, (x, y) = load(path), batch(0)
    expected = x.clone().requires_grad_()
    nn.functional.mse_loss(net(expected), y.clone()).backward()
    given = view(x)
    call("tensor_set_requires_grad", given, 1)
    loss = make("loss", "mse", infer(model, given, flags=RECORD)[0], view(y))
    assert make("tensor_grad", given) is None
    x.zero_(), y.zero_()
    call("backward", [loss], None, 1)
    assert_close(read(make("tensor_grad", given)), expected.grad)
    call("tensor_set_requires_grad", given, 1)
    assert make("tensor_grad", given) is None
    assert_close(
        read(make("tensor_grad", make("model_weight", model, "0.weight"))), net[0].weight.grad
    )


def test_a_gradient_of_the_callers_own_loss_gives_pythons(net, path):
    model, (x, slope) = load(path), batch(0)
    output, bias = infer(model, x, flags=RECORD)[0], make("model_weight", model, "1.bias")
    (expected,) = torch.autograd.grad(net(x), net[1].bias, slope)
    assert_close(read(gradients(output, [bias], slope)[0]), expected)
    assert make("tensor_grad", bias) is None
    call("backward", [output], [view(slope)], 1)
    assert_close(read(make("tensor_grad", bias)), expected)


def test_a_loss_on_forces_trains_the_weights(net, path):
    model, (x, _), measured = load(path), batch(0), torch.randn(6, 4)
    ones, positions = torch.ones(6, 3), view(x.clone())
    call("tensor_set_requires_grad", positions, 1)
    (forces,) = gradients(infer(model, positions, flags=RECORD)[0], [positions], ones, RECORD)
    call("backward", [make("loss", "mse", forces, view(measured))], None, 1)
    (expected,) = torch.autograd.grad(net(x.requires_grad_()), x, ones, create_graph=True)
    nn.functional.mse_loss(expected, measured).backward()
    assert_close(
        read(make("tensor_grad", make("model_weight", model, "0.weight"))), net[0].weight.grad
    )


def test_a_weight_can_be_set_and_left_out_of_training(net, path):
    model = load(path)
    first = make("model_weight", model, "0.weight")
    call("tensor_copy", first, view(torch.eye(8, 4)))
    call("tensor_set_requires_grad", first, 0)
    train_step(model, make("optimizer_create", model, "adamw", None), *batch(0))
    nn.init.eye_(net[0].weight).requires_grad_(False)
    step_in_python(net, torch.optim.AdamW(net.parameters()), *batch(0))
    assert_close(weights(model), net.state_dict())


READERS = {
    "pt2": lambda file: torch.export.load(file).state_dict,
    "safetensors": load_file,
    "pt": torch.load,
}


@pytest.mark.parametrize("extension", READERS)
def test_saved_weights_open_in_python_and_here(path, tmp_path, extension):
    model, other, file = load(path), load(path), tmp_path / f"trained.{extension}"
    train_step(model, make("optimizer_create", model, "adam", None), *batch(0))
    call("model_save", model, file)
    call("model_load_weights", other, file)
    assert_close(dict(READERS[extension](file)), weights(model), rtol=0, atol=0)
    assert_close(weights(other), weights(model), rtol=0, atol=0)


@pytest.mark.parametrize("options", [None, '{"share_unchanged": true, "keep": 1}'])
def test_a_run_resumes_with_its_field_and_its_noise_bit_for_bit(export, tmp_path, options):
    path = export(nn.Sequential(nn.Linear(4, 3), nn.Dropout()), batch(0)[:1])

    def run(folder, last, seed):
        call("manual_seed", seed)
        model, field = load(path), torch.ones(4, 8).T[1:-1]
        optimizer = make("optimizer_create", model, "adam", None)
        checkpoints = make("checkpoints_open", tmp_path / folder, model, optimizer, options)
        call("checkpoints_track", checkpoints, "field", view(field))
        first = get(c.c_int64, "checkpoints_resume", checkpoints).value
        for step in range(first, last):
            field += batch(step)[0]
            train_step(model, optimizer, field, batch(step)[1])
            call("checkpoints_save", checkpoints, step + 1)
        checkpoints.free()
        return first, weights(model) | {"field": field}

    _, unbroken = run("unbroken", 5, seed=1)
    assert run("broken", 2, seed=1)[0] == 0
    first, resumed = run("broken", 5, seed=2)
    assert first == 2
    assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_field_of_other_sizes_is_refused_and_nothing_changes(path, tmp_path):
    def opened(field):
        checkpoints = make("checkpoints_open", tmp_path, model, None, None)
        call("checkpoints_track", checkpoints, "field", view(field))
        return checkpoints

    model, saved, field = load(path), torch.ones(1), torch.zeros(3)
    call("checkpoints_save", opened(saved), 1)
    call("tensor_copy", make("model_weight", model, "3.bias"), view(torch.ones(3)))
    with pytest.raises(Failure, match=r'"field" is not float32 \[3\]'):
        get(c.c_int64, "checkpoints_resume", opened(field))
    assert (field.tolist(), weights(model)["3.bias"].tolist()) == ([0, 0, 0], [1, 1, 1])


RANK = """
import ctypes as c, sys
from c_binding import *
from test_c_training import batch
path, out = sys.argv[1:]
world = make("world_create", None)
rank, size = c.c_int32(), c.c_int32()
call("world_rank", world, c.byref(rank), c.byref(size))
model = load(path)
call("model_distribute", model, world, None)
optimizer = make("optimizer_create", model, "sgd", '{"lr": 0.1}')
for step in range(3):
    train_step(model, optimizer, *(half.chunk(size.value)[rank.value] for half in batch(step)))
call("model_save", model, f"{out}/{rank.value}.pt")
checkpoints = make("checkpoints_open", f"{out}/run", model, None, None)
field = view(torch.full((2,), rank.value))
call("checkpoints_track", checkpoints, "field", field)
call("checkpoints_save", checkpoints, 3)
"""
HERE = Path(__file__).parent
RANK_VARIABLES = {"PYTHONPATH": f"{HERE}:{HERE.parent}", "OMP_NUM_THREADS": 1}


def test_two_ranks_of_a_launcher_train_as_one_process_does_on_all_rows(net, path, tmp_path):
    processes.run(
        processes.torchrig_run(2, [sys.executable, "-c", RANK, path, tmp_path]), RANK_VARIABLES
    )
    sgd = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(3):
        step_in_python(net, sgd, *batch(step))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_close(first, net.state_dict())
    assert_close(first, second, rtol=0, atol=0)

    model, field = load(path), view(torch.tensor([7, 7]))
    tracking = make("checkpoints_open", tmp_path / "run", model, None, None)
    call("checkpoints_track", tracking, "field", field)
    with pytest.raises(Failure, match="saved by 2 ranks, not 1.*without tracking it"):
        get(c.c_int64, "checkpoints_resume", tracking)
    tracking.free()
    plain = make("checkpoints_open", tmp_path / "run", model, None, None)
    assert get(c.c_int64, "checkpoints_resume", plain).value == 3
    assert_close(weights(model), first, rtol=0, atol=0)


def test_a_rank_of_a_larger_job_can_keep_checkpoints_on_its_own(path, tmp_path, monkeypatch):
    for name, value in processes.rank_variables(1, 2, port=1).items():
        monkeypatch.setenv(name, str(value))
    model = load(path)
    with pytest.raises(Failure, match="create or join a world"):
        make("checkpoints_open", tmp_path, model, None, None)
    world = make("world_join", "", 0, 1, None)
    call("checkpoints_save", make("checkpoints_open", tmp_path, model, None, None), 1)
    world.free()
    assert (tmp_path / "checkpoint-000001").is_dir()


def test_a_rank_that_never_joins_is_an_error_that_leaves_no_more_sockets_each_time():
    address, open_files = c.create_string_buffer(CONSTANTS["ADDRESS_SIZE"]), []
    for _ in range(3):
        call("world_listen", None, address, len(address))
        assert address.value.startswith(b"127.0.0.1:")
        with pytest.raises(Failure, match="rank 1 did not join within 0.2 s") as failure:
            make("world_join", address.value.decode(), 0, 2, '{"timeout": 0.2}')
        assert failure.value.status == "ERROR_COMMUNICATION"
        open_files.append(len(list(Path("/proc/self/fd").iterdir())))
    assert open_files[2] <= open_files[0]
