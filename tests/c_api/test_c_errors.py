"""Each bad argument to the C interface gives a status and a message."""

import ctypes as c

import pytest
import torch
from c_binding import (
    PROTOTYPES,
    RECORD,
    Failure,
    Handle,
    as_handles,
    call,
    get,
    infer,
    load,
    make,
    view,
    weights,
)

MAY_BE_NULL = {"options", "method", "strides", "host", "output_gradient", "output_gradients"}
SLOTS = "a place for results"


@pytest.fixture
def arguments(path, tmp_path):
    """Good arguments for each function, but for the results."""
    model, fresh, world = load(path), load(path), make("world_create", None)
    optimizer = make("optimizer_create", model, "sgd", None)
    run = make("checkpoints_open", tmp_path / "run", model, optimizer, None)
    x, one = view(torch.randn(5, 4)), view(torch.ones(()))
    call("tensor_set_requires_grad", x, 1)
    (output,) = infer(model, x, flags=RECORD)
    ones = view(torch.ones(5, 3))
    shared = get(c.c_void_p, "tensor_to_dlpack", one)
    yield {
        "version": [SLOTS],
        "set_num_threads": [torch.get_num_threads()],
        "manual_seed": [0],
        "tensor_from_memory": [c.c_void_p(x.memory.data_ptr()), 1, 2, [5, 4], [4, 1], SLOTS],
        "tensor_from_dlpack": [shared, SLOTS],
        "tensor_to_dlpack": [x, SLOTS],
        "tensor_describe": [x, SLOTS],
        "tensor_item": [one, SLOTS],
        "tensor_copy": [ones, output],
        "model_load": [path, None, SLOTS],
        "model_describe": [model, SLOTS],
        "model_signature": [model, None, SLOTS],
        "model_set_training": [model, 1],
        "model_freeze": [model],
        "model_call": [model, None, [x], 1, SLOTS, 1, 0],
        "model_weight": [model, "0.weight", SLOTS],
        "model_save": [model, tmp_path / "saved.pt2"],
        "model_load_weights": [model, path],
        "tensor_set_requires_grad": [x, 1],
        "tensor_grad": [x, SLOTS],
        "loss": ["mse", output, ones, SLOTS],
        "backward": [[output], [ones], 1],
        "gradients": [output, ones, [x], SLOTS, 1, 0],
        "optimizer_create": [model, "adam", None, SLOTS],
        "optimizer_zero_grad": [optimizer],
        "optimizer_step": [optimizer],
        "optimizer_set_lr": [optimizer, 0.1],
        "checkpoints_open": [tmp_path / "other", model, optimizer, None, SLOTS],
        "checkpoints_track": [run, "x", x],
        "checkpoints_save": [run, 1],
        "checkpoints_resume": [run, SLOTS],
        "world_create": [None, SLOTS],
        "world_listen": [None, SLOTS, 64],
        "world_join": ["127.0.0.1:1", 0, 1, None, SLOTS],
        "world_rank": [world, SLOTS, SLOTS],
        "model_distribute": [fresh, world, None],
    }
    # Tracebacks would keep these, and a process is in one world at a time.
    for handle in (run, optimizer, model, fresh, world):
        handle.free()


def attempt(name, given, /, **changes):
    values = dict(zip(PROTOTYPES[name], given, strict=True)) | changes
    call(name, *((c.c_void_p * 8)() if value is SLOTS else value for value in values.values()))


@pytest.mark.parametrize("name", [name for name in PROTOTYPES if not name.endswith("_free")])
def test_a_null_or_a_handle_of_another_type_is_named(arguments, name):
    given = arguments[name]
    tensor, model = arguments["tensor_item"][0], arguments["model_freeze"][0]
    for (parameter, kind), good in zip(PROTOTYPES[name].items(), given, strict=True):
        wrong = []
        if (
            "*" in kind
            and parameter not in MAY_BE_NULL
            and (name, parameter) != ("checkpoints_open", "optimizer")
        ):
            wrong.append(None)
        if isinstance(good, Handle):
            wrong.append(model if good.kind == "tensor" else tensor)
        if isinstance(good, list) and "tensor" in kind:
            wrong += [[model]] if parameter in MAY_BE_NULL else [[model], [None]]
        for value in wrong:
            with pytest.raises(
                Failure, match=rf"^torchrig_{name}: `{parameter}(\[0\])?` is n"
            ) as failure:
                attempt(name, given, **{parameter: value})
            assert failure.value.status == "ERROR_USAGE"


@pytest.mark.parametrize("name", [name for name in PROTOTYPES if name.endswith("_free")])
def test_freeing_takes_null_and_no_other_type(path, name):
    call(name, None)
    with pytest.raises(Failure, match=f"is no torchrig_{name.removesuffix('_free')}"):
        call(name, load(path) if name == "tensor_free" else view(torch.ones(1)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("set_num_threads", {"count": 0}, "Give 1 to"),
        ("tensor_from_memory", {"dtype": 13}, "TORCHRIG_FLOAT32"),
        ("tensor_from_memory", {"ndim": -1}, "0 to 64"),
        ("tensor_from_memory", {"sizes": [5, -4]}, r"`sizes\[1\]` is -4"),
        ("tensor_from_memory", {"strides": [-4, 1]}, "reversed"),
        ("tensor_from_memory", {"sizes": [2**62, 4]}, "overflow"),
        ("tensor_from_memory", {"data": c.c_void_p(6)}, "multiple of 4"),
        ("tensor_item", {"tensor": torch.ones(2)}, "not one element"),
        ("tensor_copy", {"to": torch.ones(3)}, r"\[3\], but `from` has \[5, 3\]"),
        ("tensor_copy", {"to": torch.ones(5, 3).long()}, "cannot hold the float32"),
        ("model_load", {"options": "device=cpu"}, "JSON object"),
        ("model_load", {"options": '{"devise": "cpu"}'}, 'no option "devise". Use device, program'),
        ("model_load", {"options": '{"device": "cuda:63"}'}, "no device"),
        ("model_load", {"options": '{"same_in_eval": 1}'}, "true or false"),
        ("model_call", {"method": "act"}, 'no method "act", but forward'),
        ("model_call", {"input_count": 0}, "must be 1 and 1"),
        ("model_call", {"output_count": 2}, "must be 1 and 1"),
        ("model_call", {"inputs": [torch.ones(5, 4).double()]}, "exported as float32"),
        ("model_call", {"inputs": [torch.ones(4, 5)]}, r"is float32 \[4, 5\]"),
        ("model_call", {"flags": 2}, "TORCHRIG_RECORD"),
        ("model_weight", {"name": "1.gain"}, "torchrig_model_describe"),
        ("loss", {"target": torch.ones(5, 1)}, r"`target` is float32 \[5, 1\]"),
        ("loss", {"name": "huber"}, "mse, l1 or cross_entropy"),
        ("tensor_grad", {"tensor": torch.ones(2)}, "torchrig_tensor_set_requires_grad"),
        ("backward", {"outputs": [torch.ones(5, 3)]}, "TORCHRIG_RECORD"),
        ("backward", {"output_gradients": None}, "torchrig_loss"),
        ("backward", {"output_gradients": [torch.ones(3)]}, "Make them the same"),
        ("gradients", {"inputs": [torch.ones(5, 4)]}, "torchrig_tensor_set_requires_grad"),
        ("optimizer_create", {"name": "lion"}, "sgd, adam or adamw"),
        ("optimizer_create", {"options": '{"momentum": 0.9}'}, 'no option "momentum"'),
        ("optimizer_create", {"options": '{"lr": -1}'}, "a number from 0"),
        ("optimizer_create", {"options": '{"betas": [0.9, 1]}'}, "beta"),
        ("optimizer_set_lr", {"lr": float("nan")}, "a number from 0"),
        ("checkpoints_open", {"options": '{"keep": 1.5}'}, "whole number"),
        ("checkpoints_track", {"name": "step"}, "step"),
        ("world_listen", {"address_size": 8}, "TORCHRIG_ADDRESS_SIZE"),
        ("world_join", {"address": "localhost", "size": 2}, "HOST:PORT"),
        ("world_join", {"rank": 1}, "below it"),
        ("world_join", {}, "in a world already"),
    ],
)
def test_a_mismatch_names_its_cure(arguments, name, changes, message):
    def converted(value):
        return as_handles(value) if isinstance(value, list) else as_handles([value])[0]

    with pytest.raises(Failure, match=message) as failure:
        attempt(name, arguments[name], **{key: converted(value) for key, value in changes.items()})
    assert failure.value.status == "ERROR_USAGE"


def test_a_status_tells_a_missing_file_from_a_damaged_one(path, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(path.read_bytes()[:1000])
    for name, status in [("missing.pt2", "ERROR_SYSTEM"), ("cut.pt2", "ERROR_FILE")]:
        model = c.c_void_p(1)
        with pytest.raises(Failure, match=name) as failure:
            call("model_load", tmp_path / name, None, c.byref(model))
        assert (failure.value.status, model.value) == (status, None)


def test_a_frozen_model_refuses_every_change(arguments):
    model = arguments["model_freeze"][0]
    call("model_freeze", model)
    before, weight = weights(model), make("model_weight", model, "3.bias")
    for name, changes in [
        ("model_set_training", {}),
        ("model_call", {"flags": RECORD}),
        ("model_load_weights", {}),
        ("optimizer_create", {}),
        ("optimizer_step", {}),
        ("checkpoints_resume", {}),
        ("tensor_copy", {"to": weight, "from": view(torch.ones(3))}),
    ]:
        with pytest.raises(Failure, match="frozen"):
            attempt(name, arguments[name], **changes)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


def test_a_model_is_distributed_once_and_before_its_optimizer(arguments):
    fresh, world, _ = arguments["model_distribute"]
    call("model_distribute", fresh, world, None)
    with pytest.raises(Failure, match="once"):
        call("model_distribute", fresh, world, None)
    with pytest.raises(Failure, match="before torchrig_optimizer_create"):
        call("model_distribute", arguments["model_freeze"][0], world, None)


def test_an_output_in_the_place_of_an_input_is_refused_before_that_is_lost(path):
    x = view(torch.ones(5, 4))
    both = (c.c_void_p * 1)(x._as_parameter_)
    with pytest.raises(Failure, match="`outputs` overlaps `inputs`"):
        call("model_call", load(path), None, both, 1, both, 1, 0)
    assert both[0] == x._as_parameter_.value
