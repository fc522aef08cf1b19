"""A tensor in a file is read, or the call fails and names it."""

import argparse
import types
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
from files import (
    LEGACY,
    Tensors,
    assert_same,
    call,
    case,
    convert,
    from_xla,
    inspect,
    load,
    load_cases,
    save,
    weights,
)
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*([Ss]parse|quantize|nested|TypedStorage)")


def sparse(value: float = 1) -> Tensors:
    corners = torch.tensor([[0, 999_999], [999_999, 0]])
    return {
        "coo": (value * torch.eye(3)).to_sparse(),
        "csr": (value * torch.eye(3, 4).double()).to_sparse_csr(),
        "rows": (value * torch.eye(3)).to_sparse(1),
        "repeats": torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, value], (4,)),
        "terabytes": torch.sparse_coo_tensor(corners, [1.0, value], (10**6, 10**6)),
    }


def test_diff_sees_a_change_in_every_kind_of_tensor(tmp_path: Path) -> None:
    def file(name: str, value: float) -> Path:
        tensor = torch.tensor([0.0, value])
        others = {
            "quantized": torch.quantize_per_tensor(tensor, 0.5, 0, torch.qint8),
            "xla": from_xla(tensor),
            "array": tensor.numpy(),
            "obj": types.SimpleNamespace(attr=tensor),
        }
        return save(weights() | sparse(value) | others, tmp_path / name)

    names = [*sparse(), "quantized", "xla", "array", "obj.attr"]
    first = file("first.pt", 1)
    assert call("torchrig", "diff", first, file("other.pt", 3), status=1).out.splitlines() == [
        *(f"{name}: values differ by up to 2" for name in names),
        f"tensors that differ: {len(names)}",
    ]
    equal = call("torchrig", "diff", first, file("same.pt", 1)).out
    assert f"all {len(weights()) + len(names)} tensors" in equal


def test_sparse_tensors_stay_sparse_through_both_formats(tmp_path: Path) -> None:
    tensors = weights() | sparse() | {"none": torch.zeros(2, 2).to_sparse()}
    parts = convert(save(tensors, tmp_path / "in.pt", **LEGACY), to=".safetensors")
    assert len(parts) > len(tensors)
    assert_same(convert(tmp_path / "converted.safetensors"), tensors)


def test_module_with_sparse_buffers_is_loaded_and_saved(tmp_path: Path) -> None:
    tensors = weights() | sparse()
    path = save(tensors, tmp_path / "in.pt")
    for found in load_cases(
        case(path, like=tensors, save_to=tmp_path / "out.pt"),
        case(path, like=tensors, save_to=tmp_path / "out.safetensors"),
        case(tmp_path / "out.safetensors", like=tensors),
    ):
        found.assert_is(tensors)
    assert_same(load(tmp_path / "out.pt"), tensors)


def test_quantized_tensors_are_read_as_float32_with_a_note(tmp_path: Path) -> None:
    values = weights()["fc.weight"]
    scales, zeros = 2.0 ** -torch.arange(2, 6), torch.arange(4)
    tensors = {
        "qint8": torch.quantize_per_tensor(values, 0.125, -3, torch.qint8),
        "quint8": torch.quantize_per_tensor(values, 0.125, 128, torch.quint8),
        "qint32": torch.quantize_per_tensor(values, 2**-12, 0, torch.qint32),
        "view": torch.quantize_per_tensor(values, 0.125, 1, torch.qint8).t()[1:],
        "rows": torch.quantize_per_channel(values, scales[:3], zeros[:3], 0, torch.qint8),
        "columns": torch.quantize_per_channel(values, scales, zeros + 100, 1, torch.quint8),
    }
    paths = save(tensors, tmp_path / "zip.pt"), save(tensors, tmp_path / "legacy.pt", **LEGACY)
    for found in load_cases(*paths):
        found.assert_is({name: t.dequantize() for name, t in load(paths[0]).items()})
        assert "quantized" in "".join(found.notes)


def test_strict_load_takes_or_passes_over_what_may_be_no_weight(tmp_path: Path) -> None:
    others = {"mean": numpy.ones(3), "obj": types.SimpleNamespace(attr=torch.ones(2))}
    path = save(weights() | others, tmp_path / "in.pt")
    everything = weights() | {"mean": torch.ones(3).double(), "obj.attr": torch.ones(2)}
    from_device = weights() | {"extra": from_xla(torch.ones(1))}
    lacks, has, refused = load_cases(
        case(path, like=weights()),
        case(path, like=everything),
        case(save(from_device, tmp_path / "xla.pt"), like=weights()),
    )
    lacks.assert_is(weights())
    has.assert_is(everything)
    assert '"extra" is unexpected' in refused.error


class Scaled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.plain = torch.randn(3)
        self.listed = [torch.randn(3)]
        self.register_buffer("cache", torch.randn(3), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc(x) * self.plain + self.listed[0] * x[0] + self.cache


def test_torchscript_attributes_are_read_but_a_load_does_not_need_them(tmp_path: Path) -> None:
    model = Scaled()
    script, trace = tmp_path / "script.pt", tmp_path / "trace.pt"
    torch.jit.script(model).save(str(script))
    torch.jit.trace(model, torch.ones(4)).save(str(trace))
    state = model.state_dict()
    scripted, traced, *loaded, refused = load_cases(
        script,
        trace,
        case(script, like=state),
        case(trace, like=state),
        case(script, like={"fc.weight": state["fc.weight"]}),
    )
    held = state | {"cache": model.cache}
    scripted.assert_is(held | {"plain": model.plain, "listed.0": model.listed[0]})
    traced.assert_is(held | {"CONSTANTS.c0": model.plain, "CONSTANTS.c1": model.listed[0]})
    for found in loaded:
        found.assert_is(state)
    assert '"fc.bias" is unexpected' in refused.error


def test_constants_of_a_frozen_module_are_converted_and_compared(tmp_path: Path) -> None:
    paths = tmp_path / "a.pt", tmp_path / "b.pt"
    for path in paths:
        torch.jit.freeze(torch.jit.script(nn.Linear(4, 3).eval())).save(str(path))
    constants = torch.jit.load(paths[0]).code_with_constants[1].const_mapping
    assert_same(convert(paths[0]), {f"CONSTANTS.{name}": constants[name] for name in ["c0", "c1"]})
    assert "CONSTANTS.c0: values differ" in call("torchrig", "diff", *paths, status=1).out


class Wrapper(torch.Tensor):
    """Keeps its values in attributes, as the tensors of quantization libraries do."""

    def __new__(cls, inner: torch.Tensor) -> "Wrapper":
        wrapper = cls._make_wrapper_subclass(cls, inner.shape)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def unreadable() -> dict[str, Any]:
    return {
        "on_meta": torch.ones(2, device="meta"),
        "meta_parameter": nn.Parameter(torch.ones(2, device="meta")),
        "ragged": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "wrapped": Wrapper(torch.ones(2)),
        "ema": nn.Linear(2, 2),
    }


def test_inspect_names_what_cannot_be_read(tmp_path: Path) -> None:
    path = save(weights() | unreadable(), tmp_path / "in.pt")
    assert list(torch.load(path, weights_only=False)) == [*weights(), *unreadable()]
    report = inspect(path)
    assert [tensor["name"] for tensor in report["tensors"]] == list(weights())
    assert [name for name in unreadable() if f'"{name}"' not in "".join(report["notes"])] == []
    alone = save({"on_meta": unreadable()["on_meta"]}, tmp_path / "alone.pt")
    assert '"on_meta"' in call("torchrig", "inspect", alone, status=2).err


def test_what_cannot_be_read_is_an_error_only_in_the_chosen_section(tmp_path: Path) -> None:
    paths = {
        name: save({"model": weights(), "other": weights() | {name: value}}, tmp_path / f"{i}.pt")
        for i, (name, value) in enumerate(unreadable().items())
    }
    found = load_cases(*paths.values(), *(case(path, key="other") for path in paths.values()))
    for name, outside, inside in zip(paths, found[: len(paths)], found[len(paths) :], strict=True):
        outside.assert_is(weights())
        assert f'{name}"' in inside.error


def beside_an_optimizer(entry: str) -> dict[str, Any]:
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return {entry: model, "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("command", ["convert", "diff", "pack"])
@pytest.mark.parametrize("kind", ["meta", "model", "arguments"])
def test_commands_exit_with_2_and_name_what_they_would_leave_out(
    tmp_path: Path, command: str, kind: str
) -> None:
    value, words = {
        "meta": (weights() | {"head": torch.ones(2, device="meta")}, ['"head"', "meta"]),
        "model": (beside_an_optimizer("ema"), ['"ema"', "whole pickled model"]),
        "arguments": (argparse.Namespace(lr=0.1), ["no tensors"]),
    }[kind]
    path = save(value, tmp_path / "in.bin")
    second = path if command == "diff" else tmp_path / "out.safetensors"
    message = call("torchrig", command, path, second, status=2).err
    assert all(word in message.replace(str(path), "") for word in words), message
    assert list(tmp_path.iterdir()) == [path]


def test_optimizer_beside_a_pickled_model_is_converted_only_on_request(tmp_path: Path) -> None:
    checkpoint = beside_an_optimizer("model")
    path = save(checkpoint, tmp_path / "in.pt")
    refusal = call("torchrig", "convert", path, tmp_path / "out.pt", status=2).err
    assert "whole pickled model" in refusal
    state = checkpoint["optimizer"]["state"]
    expected = {f"state.{i}.momentum_buffer": state[i]["momentum_buffer"] for i in state}
    assert_same(convert(path, "--key", "optimizer"), expected)


class MadeByKeyword:
    def __getnewargs_ex__(self) -> Any:
        return (), {"weight": torch.ones(2)}


def test_an_object_is_read_under_each_name_and_with_its_keywords(tmp_path: Path) -> None:
    thing = types.SimpleNamespace(**dict.fromkeys("ab", {"w": torch.ones(2)}))
    twice = save({"best": thing, "last": thing}, tmp_path / "twice.pt")
    keyword = save({"made": MadeByKeyword()}, tmp_path / "keyword.pt", pickle_protocol=4)
    assert [list(found.tensors) for found in load_cases(twice, keyword)] == [
        ["best.a.w", "best.b.w", "last.a.w", "last.b.w"],
        ["made.1.weight"],
    ]


def test_two_tensors_with_one_path_spoil_only_their_own_entry(tmp_path):
    state = {"weight": torch.rand(2)}
    path = tmp_path / "in.pt"
    torch.save({"net": state, "other": {1: torch.ones(1), "1": torch.zeros(1)}}, path)
    call("torchrig", "convert", path, tmp_path / "out.pt", "--key", "net")
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), state)
    for key in ([], ["--key", "other"]):
        error = call("torchrig", "convert", path, tmp_path / "out.pt", *key, status=2).err
        assert '1" is the path of two tensors' in error
