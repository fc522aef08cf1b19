"""Tensors and calls through the C interface, against the same model in Python."""

import ctypes as c
import types
import weakref

import numpy as np
import pytest
import torch
from c_binding import (
    DTYPES,
    RECORD,
    Failure,
    ModelInfo,
    call,
    describe,
    get,
    infer,
    library,
    load,
    make,
    read,
    signature,
    view,
    weights,
)
from torch import nn
from torch.testing import assert_close


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.function(self, x)


LAYOUTS = {
    "C": lambda x: x,
    "Fortran": lambda x: x.T.contiguous().T,
    "with a border": lambda x: nn.functional.pad(x, (1, 1, 1, 1))[1:-1, 1:-1],
    "one row repeated": lambda x: x[:1].expand_as(x),
    "no rows": lambda x: x[:0],
}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_pythons_output(net, path, layout, is_frozen):
    model, x = load(path), layout(torch.randn(6, 4))
    call("model_freeze", model) if is_frozen else call("model_set_training", model, 0)
    assert_close(read(infer(model, x)[0]), net.eval()(x))


def test_a_tensor_is_the_callers_memory(net, path):
    model, x = load(path), torch.randn(4, 6).T
    handle = view(x)
    assert (describe(handle).data, describe(handle).strides[:2]) == (x.data_ptr(), [1, 6])
    x += 1
    assert_close(read(infer(model, handle)[0]), net(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_keeps_its_values(dtype):
    assert len(DTYPES) == 12
    values = torch.tensor([[0, 1], [1, 1]]).to(dtype)
    assert_close(read(view(values)), values)


@pytest.mark.parametrize("flags", [0, RECORD])
def test_an_output_is_in_cs_order_and_never_on_the_callers_memory(export, flags):
    x = torch.randn(5, 4)
    model = load(export(Function(lambda m, x: (x, x[1:], (m.scale * x).T)), (x,)))
    expected = [x.clone(), x[1:].clone(), 2 * x.T]
    outputs = infer(model, x, flags=flags)
    x.zero_()
    assert_close([read(output) for output in outputs], expected)
    assert describe(outputs[2]).strides[:2] == [5, 1]


@pytest.mark.parametrize("flags", [0, RECORD])
def test_a_write_to_an_input_reaches_the_caller(export, flags):
    model = load(export(Function(lambda m, x: m.scale * x.add_(1)), (torch.zeros(5, 4),)))
    x = torch.zeros(5, 4)
    assert_close(read(infer(model, x, flags=flags)[0]), torch.full((5, 4), 2.0))
    assert_close(x, torch.ones(5, 4))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.b.weight = self.a.weight
        self.register_buffer("offset", torch.ones(4))

    def act(self, seen, is_greedy, repeats):
        scores = self.a(seen["x"]) + seen["y"] * repeats
        return {"best": scores.argmax(1), "none": None, "rows": scores.shape[0] * is_greedy}

    def value(self, x):
        return self.b(x) + self.offset


def test_signatures_flatten_nests_and_leave_fixed_inputs_out(export):
    agent, x, y = Agent(), torch.randn(5, 4), torch.randn(4)
    free = torch.export.Dim.DYNAMIC
    path = export(
        agent,
        {"act": ({"x": x, "y": y}, True, 3), "value": (x,)},
        dynamic_shapes={"act": ({"x": {0: free}, "y": None}, None, free), "value": ({0: free},)},
    )
    model = load(path)
    info = get(c.POINTER(ModelInfo), "model_describe", model).contents
    assert info.methods[: info.method_count] == [b"act", b"value"]
    assert info.parameters[: info.parameter_count] == [
        n.encode() for n, _ in agent.named_parameters()
    ]
    assert info.buffers[: info.buffer_count] == [b"offset"]

    def listed(values, count):
        return [(v[0].name, v[0].dtype, v[0].sizes[: v[0].ndim]) for v in values[:count]]

    act, single, long = signature(model, "act"), DTYPES[torch.float32], DTYPES[torch.int64]
    call("model_freeze", model)
    assert listed(act.inputs, act.input_count) == [
        (b"seen.x", single, [-1, 4]),
        (b"seen.y", single, [4]),
        (b"repeats", long, []),
    ]
    assert listed(act.outputs, act.output_count) == [
        (b"best", long, [-1]),
        (b"none", 0, []),
        (b"rows", long, []),
    ]
    assert b"seen.x: float32" in act.text

    x = torch.randn(7, 4)
    best, none, rows = infer(model, x, y, torch.tensor(-2, dtype=torch.int32), method="act")
    assert_close(read(best), agent.act({"x": x, "y": y}, True, -2)["best"])
    assert (none, read(rows).item()) == (None, 7)
    assert_close(read(infer(model, x, method="value")[0]), agent.value(x))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total += x.sum()
        return self.total, self.total[1:], self.weight, self.weight.detach()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_output_is_never_the_models_own_memory(export, is_frozen):
    model = load(export(Counter(), (torch.ones(3),)))
    if is_frozen:
        call("model_freeze", model)
    first = infer(model, torch.ones(3))
    infer(model, torch.ones(3))
    assert [read(output).tolist() for output in first] == [[3, 3], [3], [1, 1], [1, 1]]
    for output in first:
        to_numpy(output).fill(-1)
    assert {k: v.tolist() for k, v in weights(model).items()} == {"weight": [1, 1], "total": [6, 6]}


def test_the_programs_own_openmp_regions_keep_their_threads(export):
    model = load(export(Function(lambda m, x: m.scale * x), (torch.ones(3),)))
    before = library.omp_get_max_threads()
    library.omp_set_num_threads(5)
    call("set_num_threads", 1)
    infer(model, torch.ones(3))
    assert library.omp_get_max_threads() == 5
    call("set_num_threads", before)
    library.omp_set_num_threads(before)


def test_a_copy_converts_and_may_overlap():
    x = torch.arange(6.0)
    call("tensor_copy", view(x[1:]), view(x[:-1]))
    wide = torch.zeros(6).double()
    call("tensor_copy", view(wide), view(x))
    assert wide.tolist() == [0, 0, 1, 2, 3, 4]


CAPSULE, USED_CAPSULE = b"dltensor_versioned", b"used_dltensor_versioned"
c.pythonapi.PyCapsule_GetPointer.restype = c.c_void_p
c.pythonapi.PyCapsule_New.restype = c.py_object


def from_dlpack(array):
    capsule = c.py_object(array.__dlpack__(max_version=(1, 0)))
    handle = make(
        "tensor_from_dlpack", c.c_void_p(c.pythonapi.PyCapsule_GetPointer(capsule, CAPSULE))
    )
    c.pythonapi.PyCapsule_SetName(capsule, USED_CAPSULE)
    return handle


def to_numpy(handle):
    capsule = c.pythonapi.PyCapsule_New(get(c.c_void_p, "tensor_to_dlpack", handle), CAPSULE, None)
    return np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))


def test_dlpack_shares_memory_both_ways_until_its_last_owner_has_gone():
    array = np.arange(12.0).reshape(3, 4).T[1:].copy(order="F")
    expected, alive = array.copy(), weakref.ref(array)
    handle = from_dlpack(array)
    back = to_numpy(handle)
    assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)
    del array, handle
    assert alive() is not None and (back == expected).all()
    del back
    assert alive() is None


def test_dlpack_respects_what_is_read_only(path):
    array = np.ones(3)
    array.flags.writeable = False
    call("tensor_copy", from_dlpack(array), view(torch.zeros(3).double()))
    assert array.tolist() == [1, 1, 1]
    assert not to_numpy(make("model_weight", load(path), "0.weight")).flags.writeable


def test_a_refused_dlpack_tensor_stays_its_callers():
    array = np.arange(4.0)[::-1]
    alive = weakref.ref(array)
    with pytest.raises(Failure, match="negative"):
        from_dlpack(array)
    del array
    assert alive() is None


def test_an_earlier_output_may_be_overwritten_before_the_backward_pass(export):
    model = load(export(Function(lambda m, x: m.scale * x), (torch.ones(3),)))
    (doubled,) = infer(model, torch.ones(3))
    (output,) = infer(model, doubled, flags=RECORD)
    to_numpy(doubled).fill(0)
    call("backward", [output], [view(torch.ones(3))], 1)
    assert read(make("tensor_grad", make("model_weight", model, "scale"))) == 6
