"""Writes traces into one .pt2, which has each weight once. docs/exporter.md has the format."""

import copy
import io
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from torchrig.snapshot import same_values
from torchrig.tracing import Trace

VERSION = 1


def _graph_of(program: ExportedProgram) -> Any:
    """As torch.export.save writes it."""
    hollow = copy.copy(program)
    hollow._example_inputs = None
    hollow._state_dict = {
        name: nn.Parameter(t.detach().to("meta"), t.requires_grad)
        if isinstance(t, nn.Parameter)
        else t.to("meta")
        for name, t in program.state_dict.items()
    }
    torch.export.save(hollow, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        [record] = (name for name in archive.namelist() if name.endswith("models/model.json"))
        return json.loads(archive.read(record))


def _share_constant(name: str, value: Any, shared: dict[str, Any]) -> str:
    """Its name among the main program's constants, which get it if they have not."""
    # These are numbered anew in each trace, and never written to.
    is_literal = name.rpartition(".")[2].startswith("lifted_tensor_")
    literals = [key for key in shared if is_literal and "lifted_tensor_" in key]
    for key in [name, *literals]:
        if key in shared and (shared[key] is value or same_values(shared[key], value)):
            return key
    while name in shared:
        name += f"_{len(shared)}"
    shared[name] = value
    return name


def write(path: Path, main: ExportedProgram, traces: list[Trace], in_eval: list[str]) -> None:
    """`main` is what torch.export.load will open. It may be a trace's program."""
    extras, entries = {}, []
    for number, trace in enumerate(traces):
        record = "" if trace.program is main else f"torchrig/{number}.json"
        entries.append(
            {
                "method": trace.method,
                "record": record and f"extra/{record}",
                "modes": trace.modes,
                "read_from_outside": sorted(trace.read_from_outside & set(trace.modes)),
            }
        )
        if not record:
            continue
        graph, constants = _graph_of(trace.program), trace.program.constants
        for spec in graph["graph_module"]["signature"]["input_specs"]:
            if constant := spec.get("tensor_constant"):
                name = constant["tensor_constant_name"]
                constant["tensor_constant_name"] = _share_constant(
                    name, constants[name], main.constants
                )
            elif (name := spec.get("buffer", {}).get("buffer_name")) in constants:
                main.constants.setdefault(name, constants[name])
        extras[record] = json.dumps(graph, separators=(",", ":"))
    manifest = {"version": VERSION, "traces": entries, "in_eval": in_eval}
    extras["torchrig/manifest.json"] = json.dumps(manifest)
    # A server may be reading the old file.
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            torch.export.save(main, file, extra_files=extras)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
