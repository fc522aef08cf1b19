"""Whatever torch.load opens gives the same tensors and values here, wherever it keeps them."""

import argparse
import builtins
import collections
import dataclasses
import datetime
import pickle
import struct
import types
from pathlib import Path, PurePosixPath
from typing import Any

import numpy
import pytest
import torch
from files import (
    LEGACY,
    Reduced,
    Tensors,
    assert_same,
    from_xla,
    inspect,
    load,
    load_cases,
    save,
    scenario,
    weights,
)
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage")

# Python writes tensors at protocol 0, but cannot read them back.
PROTOCOLS = range(1, 6)
Pair = collections.namedtuple("Pair", "first second")


class OwnDict(dict): ...


class OwnOrderedDict(collections.OrderedDict): ...


class OwnCounter(collections.Counter): ...


class OwnList(list): ...


class OwnTuple(tuple): ...


class OwnSet(set): ...


class OwnDeque(collections.deque): ...


class OwnTensor(torch.Tensor): ...


@dataclasses.dataclass
class Holder:
    attr: Any


@dataclasses.dataclass(slots=True)
class Slotted:
    attr: Any


def python_load(path: Path) -> Any:
    return torch.load(path, weights_only=False, encoding="latin1")


def in_every_form(value: Any, folder: Path, protocols: range = PROTOCOLS) -> list[Path]:
    """One file for each protocol and container. Python opens them all."""
    paths = [
        save(value, folder / f"{name}{protocol}.pt", pickle_protocol=protocol, **container)
        for protocol in protocols
        for name, container in [("zip", {}), ("legacy", LEGACY)]
    ]
    for path in paths:
        python_load(path)
    return paths


def assert_all_give(paths: list[Path], expected: Tensors) -> None:
    for path, found in zip(paths, load_cases(*paths), strict=True):
        print(path.name)  # The last one printed is the one that failed.
        found.assert_is(expected)


def from_array(array: Any) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def test_tensors_in_containers_are_named_by_their_path(tmp_path: Path) -> None:
    holders = {
        "dict.w": lambda t: {"w": t},
        "numbered.7": lambda t: {7: t},
        "ordered.w": lambda t: collections.OrderedDict(w=t),
        "default.w": lambda t: collections.defaultdict(list, w=t),
        "counter.w": lambda t: collections.Counter({"w": t}),
        "own_dict.w": lambda t: OwnDict(w=t),
        "own_ordered.w": lambda t: OwnOrderedDict(w=t),
        "list.1": lambda t: [None, t],
        "own_list.1": lambda t: OwnList([None, t]),
        "tuple.1": lambda t: (None, t),
        "pair.0": lambda t: Pair(t, None),
        "set.0": lambda t: {t},
        "frozen.0": lambda t: frozenset([t]),
        "deque.1": lambda t: collections.deque([None, t], maxlen=5),
        "own_deque.1": lambda t: OwnDeque([None, t]),
        "obj.attr": Holder,
        "namespace.attr": lambda t: argparse.Namespace(attr=t),
        "deep.0.attr.w.1": lambda t: [Holder({"w": Pair(None, t)})],
    }
    expected = {name: torch.full((2,), float(i)) for i, name in enumerate(holders)}
    value = {name.split(".")[0]: hold(expected[name]) for name, hold in holders.items()}
    value["beside"] = [True, None, -(2**70), 0.5, "é\n\\🙂", b"\xff", bytearray(b"a")]
    assert_all_give(in_every_form(value, tmp_path), expected)


def test_tensors_that_a_class_passes_to_its_own_constructor_are_found(tmp_path: Path) -> None:
    # A pickle does not say what kind such a class is, so only the start of the name is certain.
    holders = {
        "tuple": lambda t: OwnTuple([t]),
        "set": lambda t: OwnSet([t]),
        "counter": lambda t: OwnCounter({"w": t}),
        "result": lambda t: torch.return_types.max([t, None]),
        "slotted": Slotted,
    }
    expected = {name: torch.full((2,), float(i)) for i, name in enumerate(holders)}
    value = {name: hold(expected[name]) for name, hold in holders.items()}
    for found in load_cases(*in_every_form(value, tmp_path, range(2, 6))):
        assert (found.error, len(found.tensors)) == ("", len(expected))
        assert_same({name.split(".")[0]: t for name, t in found.tensors.items()}, expected)


def test_old_and_foreign_forms_of_a_tensor_are_read(tmp_path: Path) -> None:
    tensor = weights()["fc.weight"].t()
    rebuild, arguments = tensor.__reduce_ex__(2)
    marked = tensor.as_subclass(OwnTensor)
    marked.unit = "metre"
    value = {
        "first_rebuild": Reduced(torch._utils._rebuild_tensor, arguments[:4]),
        "parameter": Reduced(nn.Parameter, (tensor, True)),
        "parameter_with_state": Reduced(nn.Parameter, (tensor,), (True, False, None)),
        "parameter_as_state": Reduced(nn.Parameter, (), (tensor, None, None, True, False)),
        "variable": Reduced(torch.autograd.Variable, (tensor,), (False, False, None)),
        "subclass": marked,
        "first_subclass": Reduced(
            torch._tensor._rebuild_from_type, (rebuild, OwnTensor, arguments, {})
        ),
        "xla": from_xla(tensor),
        "xla_bfloat16": from_xla(tensor.bfloat16()),
        "xla_scalar": from_xla(torch.tensor(7)),
        "device": Reduced(
            torch._utils._rebuild_device_tensor_from_cpu_tensor,
            (tensor, tensor.dtype, "cpu", False),
        ),
    }
    paths = in_every_form(value, tmp_path)
    assert_all_give(paths, python_load(paths[0]))


def test_bare_storage_is_a_vector_of_its_elements(tmp_path: Path) -> None:
    expected = {"typed": torch.arange(5.0), "untyped": torch.arange(3, dtype=torch.uint8)}
    value = {"typed": expected["typed"].storage(), "untyped": expected["untyped"].untyped_storage()}
    # Python cannot read an untyped storage back from the legacy format.
    paths = [
        save(value, tmp_path / "zip.pt"),
        save({"typed": value["typed"]}, tmp_path / "legacy.pt", **LEGACY),
    ]
    for path, found in zip(paths, load_cases(*paths), strict=True):
        found.assert_is({name: expected[name] for name in python_load(path)})


def test_numpy_arrays_are_tensors_in_any_order_of_axes_and_bytes(tmp_path: Path) -> None:
    cube = numpy.arange(-12, 12).reshape(2, 3, 4) * 11
    codes = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
    arrays = {
        f"{end}{code} {order}": cube.astype(end + code, order=order)
        for code in codes
        for end in "<>"
        for order in "CF"
    }
    arrays |= {
        "permuted": cube.transpose(1, 0, 2),
        "strided": cube[:, ::2, ::-1],
        "no dimensions": numpy.array(0.5),
        "empty": numpy.zeros((0, 3), numpy.float32),
    }
    expected = {name: from_array(array) for name, array in arrays.items()}
    assert_all_give(in_every_form(arrays, tmp_path, range(6)), expected)


def test_array_of_objects_gives_its_tensors_and_one_of_text_does_no_harm(tmp_path: Path) -> None:
    objects = numpy.empty(1, object)
    objects[0] = torch.ones(2)
    value = {"objects": objects, "labels": numpy.array(["cat", "dog"])}
    (found,) = load_cases(save(value, tmp_path / "in.pt"))
    assert found.error == ""
    assert [tensor.tolist() for tensor in found.tensors.values()] == [[1, 1]]


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as `str`, integers as `long`, and an OrderedDict as a list of pairs."""

    def save_string(self, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        if not self.bin:
            self.write(pickle.STRING + repr(data)[1:].encode() + b"\n")
        elif len(data) < 256:
            self.write(pickle.SHORT_BINSTRING + bytes([len(data)]) + data)
        else:
            self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    def save_integer(self, value: int) -> None:
        if 2**31 <= value < 2**63:  # Such as an id(), which was an `int`.
            self.write(pickle.INT + b"%d\n" % value)
        elif self.proto < 2:
            self.write(pickle.LONG + b"%dL\n" % value)
        else:
            data = pickle.encode_long(value)
            self.write(pickle.LONG1 + bytes([len(data)]) + data)

    def save_ordered(self, value: dict[str, Any]) -> None:
        self.save_reduce(collections.OrderedDict, ([list(item) for item in value.items()],))

    dispatch = pickle._Pickler.dispatch | {
        str: save_string,
        bytes: save_string,
        int: save_integer,
        collections.OrderedDict: save_ordered,
    }


def save_as_python_2(value: Any, path: Path, protocol: int) -> Path:
    module = types.SimpleNamespace(
        __name__="cPickle",
        Pickler=Python2Pickler,
        dump=lambda value, file, protocol: Python2Pickler(file, protocol).dump(value),
    )
    save(value, path, pickle_module=module, pickle_protocol=protocol, **LEGACY)
    path.write_bytes(path.read_bytes().replace(b"cnumpy._core.", b"cnumpy.core."))
    return path


@pytest.mark.filterwarnings("ignore:numpy.core")
def test_python_2_strings_longs_and_ordered_dicts_are_read(tmp_path: Path) -> None:
    every_byte = numpy.arange(256, dtype=numpy.uint8).repeat(2)
    paths, expected = [], []
    for protocol in range(3):
        state = collections.OrderedDict(weights() if protocol > 0 else {}, table=every_byte)
        value = {"state_dict": state, "ids": {140037660819040: 2**70}, "best": numpy.float64(-0.3)}
        paths.append(save_as_python_2(value, tmp_path / f"{protocol}.pth.tar", protocol))
        state = python_load(paths[-1])["state_dict"]
        assert state["table"].tolist() == every_byte.tolist()
        expected.append({name: torch.as_tensor(item) for name, item in state.items()})
    for found, tensors in zip(load_cases(*paths), expected, strict=True):
        found.assert_is(tensors)


def test_long_history_of_numpy_scalars_makes_no_notes(tmp_path: Path) -> None:
    history = list(numpy.arange(150_000, dtype=numpy.float32))
    report = inspect(save({"state_dict": weights(), "losses": history}, tmp_path / "in.pt"))
    assert [t["name"] for t in report["tensors"]] == [f"state_dict.{name}" for name in weights()]
    assert report["notes"] == []


def test_unknown_classes_make_one_note_each_and_few_in_all(tmp_path: Path) -> None:
    times = [kind(i) for i in range(1, 1000) for kind in (datetime.timedelta, ValueError)]
    errors = [getattr(builtins, name) for name in dir(builtins) if name.endswith("Error")]
    errors = [kind() for kind in errors if not issubclass(kind, UnicodeError)]
    assert len(errors) > 30
    two, many = load_cases(
        save(weights() | {"times": times}, tmp_path / "two.pt"),
        save(weights() | {"errors": errors}, tmp_path / "many.pt"),
    )
    two.assert_is(weights())
    many.assert_is(weights())
    assert len(two.notes) == 2 and "datetime.timedelta" in "".join(two.notes)
    assert 0 < len(many.notes) <= 12


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_load_object_gives_the_nearest_value(tmp_path: Path, protocol: int) -> None:
    nearest = [
        (torch.Size([2, 3]), (2, 3)),
        ({4}, [4]),
        (frozenset(["a"]), ["a"]),
        (collections.deque([1, 2], maxlen=3), [1, 2]),
        (range(7, 0, -3), [7, 4, 1]),
        (collections.Counter("aa"), {"a": 2}),
        (collections.defaultdict(int, a=1), {"a": 1}),
        (b"abc", "abc"),
        (b"", ""),
        (torch.float32, "torch.float32"),
        (torch.device("cuda:1"), "cuda:1"),
        (torch.device("cpu"), "cpu"),
        (numpy.float64(0.1), 0.1),
        (numpy.float32(0.1), float(numpy.float32(0.1))),
        (numpy.float16(-1.5), -1.5),
        (numpy.int8(-3), -3),
        (numpy.uint32(2**32 - 1), 2**32 - 1),
        (numpy.int64(-(2**63)), -(2**63)),
        (numpy.bool_(True), True),
        (1 - 2j, 1 - 2j),
        (Path("/data/é"), "/data/é"),
        (Reduced(PurePosixPath, ("/", "data", "train")), "/data/train"),  # Before Python 3.12.
        (argparse.Namespace(lr=0.1, sizes=[1]), {"lr": 0.1, "sizes": [1]}),
    ]
    path = save([value for value, _ in nearest], tmp_path / "in.pt", pickle_protocol=protocol)
    python_load(path)
    assert scenario("copy_object", in_=path, out=tmp_path / "out.pt").err == ""
    assert list(map(repr, load(tmp_path / "out.pt"))) == [repr(value) for _, value in nearest]


@pytest.mark.parametrize(
    ("value", "kind"), [(datetime.timedelta(1), "datetime.timedelta"), ({(1, 2): 3}, "key")]
)
def test_what_load_object_cannot_read_is_not_saved_over(tmp_path, value, kind):
    path = save({"epoch": 3, "odd": value}, tmp_path / "in.pt")
    before = path.read_bytes()
    error = scenario("copy_object", status=1, in_=path, out=path).err.splitlines()[-1]
    assert error.startswith('error: "odd"') and kind in error
    assert path.read_bytes() == before


def test_integers_past_64_bits_survive_a_load_and_a_save(tmp_path):
    value = [numpy.random.default_rng(0).bit_generator.state, 2**63, -(2**63) - 1, -(7**400)]
    path = save(value, tmp_path / "in.pt")
    assert scenario("copy_object", in_=path, out=path).err == ""
    assert load(path) == value
