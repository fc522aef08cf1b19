"""Runs the file commands, and compares tensors bit for bit."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import processes
import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]
LEGACY = {"_use_new_zipfile_serialization": False}


def call(*command: object, status: int = 0) -> processes.Process:
    return processes.run(command, status=status, timeout=300)


def scenario(which: str, status: int = 0, **args: object) -> processes.Process:
    return call(*processes.scenario(which, **args), status=status)


def inspect(path: Path) -> Any:
    return json.loads(call("torchrig", "inspect", "--json", path).out)


def save(value: Any, path: Path, **options: Any) -> Path:
    if path.suffix == ".safetensors":
        safetensors.torch.save_file(value, path, **options)
    else:
        torch.save(value, path, **options)
    return path


def load(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, weights_only=True)


def convert(path: Path, *options: str, to: str = ".pt") -> Any:
    """What Python reads from the file that `torchrig convert` makes of `path`."""
    out = path.with_name("converted" + to)
    call("torchrig", "convert", path, out, *options)
    return load(out)


@dataclass
class Loaded:
    tensors: Tensors
    notes: list[str]
    error: str

    def assert_is(self, expected: Mapping[str, torch.Tensor]) -> None:
        assert not self.error, self.error
        assert_same(self.tensors, expected)


def case(
    *paths: Path,
    key: str = "",
    like: Tensors | None = None,
    strict: bool = True,
    save_to: Path | None = None,
) -> dict[str, Any]:
    """Reads a file, or loads the files in turn into a module of zeros `like` these tensors."""
    return {
        "paths": list(map(str, paths)),
        "key": key,
        "module": like and {name: torch.zeros_like(tensor) for name, tensor in like.items()},
        "strict": strict,
        "save_to": save_to and str(save_to),
    }


def load_cases(*cases: Path | dict[str, Any]) -> list[Loaded]:
    """Runs many cases in one C++ process. A path stands for case(path)."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "cases.pt"), Path(folder, "results.pt")
        save([case(each) if isinstance(each, Path) else each for each in cases], source)
        scenario("load_files", in_=source, out=out)
        return [Loaded(**result) for result in load(out)]


class Reduced:
    """Pickles as the call and the state given, as another version or device would write it."""

    def __init__(self, *reduction: Any) -> None:
        self.reduction = reduction

    def __reduce__(self) -> Any:
        return self.reduction


def from_xla(tensor: torch.Tensor) -> Reduced:
    # NumPy has no bfloat16, so that travels as float32.
    array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    rebuild = torch._utils._rebuild_device_tensor_from_numpy
    return Reduced(rebuild, (array, tensor.dtype, "cpu", False))


def weights() -> Tensors:
    generator = torch.Generator().manual_seed(0)
    return {
        "fc.weight": torch.randn(3, 4, generator=generator),
        "fc.bias": torch.randn(3, generator=generator),
        "steps": torch.tensor(7),
    }


def bits(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return tensor.layout, tuple(tensor.shape), bits(entries.indices()), bits(entries.values())
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    data = plain.view(-1).view(torch.uint8).numpy().tobytes() if plain.numel() else b""
    return tensor.dtype, tuple(tensor.shape), data


def assert_same(found: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
    assert sorted(found) == sorted(expected), f"only in one: {sorted({*found} ^ {*expected})}"
    different = [name for name in expected if bits(found[name]) != bits(expected[name])]
    assert not different, different


def read_header(path: Path) -> tuple[Any, int]:
    """The header of a safetensors file, and where its data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length
