"""What the exports of all tasks share: writing the files, and comparing them with the original."""

import contextlib
import io
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from torchrig.errors import ExportError, summary_of
from torchrig.exporter import export_traces
from torchrig.gradients import remove_backwards
from torchrig.text.source import BY_HAND

TEXTS = (
    "Yes",
    "The ferry LEAVES at 9:40, doesn't it?",
    "  Grüße aus São Paulo,\tПривет 東京 🙂\n",
    "Rain had fallen all night, so the path along the river was closed until the afternoon.",
)
# The longest input that is run. Beyond it, attention takes too much memory for a check.
MAX_CHECKED_LENGTH = 512
# Relative to the largest value of an output, if that is above 1.
TOLERANCE = 1e-4


def write_tokenizer(original: Any, folder: Path) -> Tokenizer:
    """Returns what the file holds."""
    tokenizer = Tokenizer.from_str(original.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.save(path := str(folder / "tokenizer.json"), pretty=False)
    return Tokenizer.from_file(path)


def write_program(
    model: nn.Module,
    folder: Path,
    inputs: dict[str, tuple[Tensor, ...]],
    shapes: dict[str, Any],
    modes: Collection[Literal["eval", "train"]],
) -> dict[str, nn.Module]:
    """Returns each method's trace in eval mode."""
    try:
        # PyTorch prints the partial graph of a trace that fails.
        with contextlib.redirect_stderr(io.StringIO()):
            traces = export_traces(model, folder / "model.pt2", inputs, shapes, {}, modes)
    except ExportError as error:
        raise ExportError(
            f"{type(model).__name__} cannot be exported with a free batch and length: "
            f"{summary_of(error.__cause__ or error)} {BY_HAND}"
        ) from error
    methods: dict[str, nn.Module] = {}
    for trace in traces:
        if trace.method not in methods:
            remove_backwards(module := trace.program.module())
            methods[trace.method] = module
    return methods


def run_traced(method: nn.Module, *inputs: Tensor) -> Any:
    try:
        with torch.no_grad():
            return method(*inputs)
    except Exception as error:
        raise ExportError(
            f"The program fails on ids of the shape {list(inputs[0].shape)}: {summary_of(error)} "
            f"{BY_HAND}"
        ) from error


def require_same_ids(found: list[int], right: list[int], given: object) -> None:
    if found != right:
        raise ExportError(
            f"tokenizer.json gives other ids than the original for {given!r:.60}. Save the model "
            "with a tokenizer that does all its work in tokenizer.json."
        )


def is_close(found: Tensor, right: Tensor) -> bool:
    limit = TOLERANCE * max(1.0, float(right.abs().max()))
    return found.shape == right.shape and bool((found - right).abs().max() <= limit)


def require_close(found: Tensor, right: Tensor, given: object) -> None:
    if not is_close(found, right):
        raise ExportError(
            f"The program's output differs from the original's for {given!r:.60}. {BY_HAND}"
        )
