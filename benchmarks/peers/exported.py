"""Python's side of bench_exported.py: exported.py WAY FOLDER SECONDS, or prepare FOLDER...

Each way imports only what it needs, since the time to the first output counts that.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

THREADS = 2


def prepare(folder: Path) -> None:
    """All sides start from one export. The folder has the name of a subject."""
    import torch
    from inference_models import SUBJECTS
    from safetensors.torch import save_file
    from torch.utils.flop_counter import FlopCounterMode

    torch.manual_seed(0)
    model, inputs, free = SUBJECTS[folder.name]()
    model.eval()
    folder.mkdir(parents=True, exist_ok=True)
    examples = tuple(torch.cat([x, x]) for x in inputs)
    shapes = [{d: torch.export.Dim(f"size{d}") for d in free}] * len(inputs)
    if len(free) > 1:
        shapes = [dict.fromkeys(free, torch.export.Dim.AUTO)] * len(inputs)
    program = torch.export.export(model, examples, dynamic_shapes=shapes)
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, f=folder / "model.onnx", external_data=False, verbose=False)
    if folder.name.startswith(("minilm", "bert")):
        quantize_for_onnx_runtime(folder)
    # The counter knows no fused attention on a CPU.
    unfused = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with torch.no_grad(), unfused, FlopCounterMode(display=False) as counter:
        expected = model(*inputs)
    save_file({str(i): x for i, x in enumerate(inputs)}, folder / "inputs.safetensors")
    save_file({"output": expected.contiguous()}, folder / "expected.safetensors")
    read = [m for m in model.modules() if not isinstance(m, torch.nn.Embedding)]
    size = sum(p.nbytes for m in read for p in m.parameters(recurse=False))
    (folder / "work.json").write_text(
        json.dumps({"flops": counter.get_total_flops(), "bytes": size})
    )


def quantize_for_onnx_runtime(folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(folder / "model.onnx")
    del model.graph.value_info[:]  # The quantizer transposes weights, and leaves their shapes.
    quantize_dynamic(model, folder / "int8.onnx")


def load(way: str, folder: Path) -> Callable[[], Any]:
    arrays = [array for _, array in sorted(load_file(folder / "inputs.safetensors").items())]
    if way in ("onnx", "onnx-int8"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        name = "model.onnx" if way == "onnx" else "int8.onnx"
        session = onnxruntime.InferenceSession(folder / name, options)
        feed = {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)}
        return lambda: session.run(None, feed)[0]
    if way == "openvino":
        import openvino

        settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(folder / "model.onnx", "CPU", settings)
        request = compiled.create_infer_request()
        return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    import torch

    net = torch.export.load(folder / "model.pt2").module()
    return lambda: torch.inference_mode()(net)(*map(torch.from_numpy, arrays)).numpy()


def measure(call: Callable[[], Any], folder: Path, seconds: float) -> dict[str, float]:
    expected = load_file(folder / "expected.safetensors")["output"]
    result = {"error": float(abs(call() - expected).max() / abs(expected).max())}
    times: list[float] = []
    end = time.perf_counter() + seconds
    while seconds and (time.perf_counter() < end or len(times) < 5):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return result | ({"ms": statistics.median(times[len(times) // 5 :])} if times else {})


if __name__ == "__main__":
    way, folder = sys.argv[1], Path(sys.argv[2])
    if way == "prepare":
        for each in sys.argv[2:]:
            prepare(Path(each))
        print("null")
    else:
        print(json.dumps(measure(load(way, folder), folder, float(sys.argv[3]))), flush=True)
