"""Wrote int8-1.pt2, a quantized program of version 1. Never run it for that file again."""

import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
from exported.test_quantize import Reader, in_int8, rounded, tokens
from torch._export.serde.serialize import GraphModuleSerializer

HERE = Path(__file__).parent
model = Reader().eval()
program = torch.export.export(model, (tokens(2),), dynamic_shapes=[{0: torch.export.Dim("n")}])
# Stack traces have the paths of this machine.
with (
    mock.patch.object(GraphModuleSerializer, "serialize_metadata", lambda *_: {}),
    tempfile.TemporaryDirectory() as folder,
):
    torch.export.save(program, f"{folder}/model.pt2")
    subprocess.run(["torchrig", "quantize", f"{folder}/model.pt2", HERE / "int8-1.pt2"], check=True)
torch.save(rounded(model, in_int8)(tokens(3)).detach(), HERE / "int8-1.outputs.pt")
