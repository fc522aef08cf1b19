"""Python's side of bench_exported.py: exported.py WAY FOLDER [RUNS], or prepare FOLDER MODEL.

Each way imports only what it needs, since the time to the first output counts that.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

NAMES = ("input_ids", "attention_mask")


def encoder(folder: Path) -> Any:
    from published import import_without_torchvision

    model_class = import_without_torchvision("transformers").BertModel
    return model_class.from_pretrained(folder, add_pooling_layer=False, return_dict=False).eval()


def prepare(folder: Path, name: str) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from published import download
    from safetensors.torch import save_file

    for path in download(name).iterdir():
        (folder / path.name).symlink_to(path)
    torch.manual_seed(0)
    inputs = torch.randint(1000, 30_000, (1, 16)), torch.ones(1, 16, dtype=torch.long)
    save_file(dict(zip(NAMES, inputs, strict=True)), folder / "input.safetensors")
    shapes = [{1: torch.export.Dim.AUTO}] * 2
    program = torch.export.export(encoder(folder), inputs, dynamic_shapes=shapes)
    torch.export.save(program, folder / "model.pt2")
    if name == "minilm":
        (folder / "model.onnx").symlink_to(
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        )
        with torch.no_grad():
            torch._inductor.aoti_compile_and_package(
                program,
                package_path=str(folder / "native.pt2"),
                inductor_configs={"freezing": True},
            )


def load(way: str, folder: Path) -> Callable[[], Any]:
    if way == "onnx":
        import onnxruntime
        from safetensors.numpy import load_file as load_arrays

        arrays = load_arrays(folder / "input.safetensors")
        arrays["token_type_ids"] = 0 * arrays["input_ids"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        return lambda: session.run(None, arrays)[0]

    import torch
    from safetensors.torch import load_file

    inputs = [load_file(folder / "input.safetensors")[name] for name in NAMES]
    if way == "eager":
        net = encoder(folder)
    elif way == "exported":
        net = torch.export.load(folder / "model.pt2").module()
    else:
        net = torch._inductor.aoti_load_package(str(folder / "native.pt2"))
    return torch.inference_mode()(lambda: net(*inputs)[0])  # type: ignore[no-any-return]


def measure(call: Callable[[], Any], runs: int) -> dict[str, float]:
    result = {"mean": float(abs(call()).mean())}
    times = []
    for _ in range(runs + runs // 5):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return result | ({"ms": statistics.median(times[-runs:])} if runs else {})


if __name__ == "__main__":
    way, folder = sys.argv[1], Path(sys.argv[2])
    if way == "prepare":
        prepare(folder, sys.argv[3])
        print("null")
    else:
        print(json.dumps(measure(load(way, folder), int(sys.argv[3]))), flush=True)
