"""Runs the file commands, and compares tensors bit for bit."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import processes
import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]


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


def weights() -> Tensors:
    generator = torch.Generator().manual_seed(0)
    return {
        "fc.weight": torch.randn(3, 4, generator=generator),
        "fc.bias": torch.randn(3, generator=generator),
        "steps": torch.tensor(7),
    }


def bits(tensor: torch.Tensor) -> tuple[torch.dtype, tuple[int, ...], bytes]:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    data = plain.view(-1).view(torch.uint8).numpy().tobytes() if plain.numel() else b""
    return tensor.dtype, tuple(tensor.shape), data


def assert_same(found: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
    assert sorted(found) == sorted(expected)
    assert [name for name in expected if bits(found[name]) != bits(expected[name])] == []


def read_header(path: Path) -> tuple[Any, int]:
    """The header of a safetensors file, and where its data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length
