"""Inference with exported programs on two threads, against ONNX Runtime and OpenVINO."""

import argparse
import json
import os
import statistics
import subprocess
from functools import partial
from pathlib import Path

from harness import (
    ROOT,
    Peer,
    Result,
    Rounds,
    Side,
    first_output,
    peer,
    print_processor,
    print_table,
    run,
)
from page_cache import set_cached

FOLDER = ROOT / ".dev" / "exported-models"
MAIN = ["minilm-1x16", "minilm-16x64", "bert-1x128", "resnet50", "mobilenetv3", "mlp"]
FAMILIES = ["vit-small", "convnext-tiny", "unet", "whisper-tiny"]
INT8 = ["minilm-1x16", "minilm-16x64", "bert-1x16", "bert-1x128"]
ENGINES = {"ONNX Runtime": "onnx", "OpenVINO": "openvino"}
SECONDS = 1


def prepare(names: list[str]) -> None:
    if missing := [FOLDER / name for name in names if not (FOLDER / name / "work.json").exists()]:
        run([*peer("exported"), "prepare", *missing])


def engine(way: str, name: str) -> Side:
    """The engines have arenas of their own, so they run without tcmalloc."""
    return partial(run, [*peer("exported"), way, FOLDER / name, SECONDS])


def ours(way: str, path: Path) -> Side:
    return partial(run, ["bench", "exported", way, path, SECONDS])


def quantized(name: str) -> Path:
    command = ["torchrig", "quantize", FOLDER / name / "model.pt2", FOLDER / name / "int8.pt2"]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return FOLDER / name / "int8.pt2"


def compare_float32(names: list[str], rounds: int) -> None:
    prepare(names)
    roof = run(["bench", "exported", "roofline"])
    rows = [["ms", *ENGINES, "frozen", "speed", "not frozen", "speed", "of roofline"]]
    speeds: dict[str, list[float]] = {"frozen": [], "unfrozen": []}
    for name in names:
        sides = {title: engine(way, name) for title, way in ENGINES.items()}
        sides |= {way: ours(way, FOLDER / name / "model.pt2") for way in speeds}
        measured = Rounds(sides, rounds)
        for side in sides:
            if not (error := measured.median(side, "error")) < 1e-3:
                raise SystemExit(f"On {name}, {side} is off by {error} of Python's largest output.")
        rows.append([name, *map(measured.spread, ENGINES)])
        for way, series in speeds.items():
            series.append(measured.speedup(way, min(ENGINES, key=measured.median)))
            rows[-1] += [measured.spread(way), f"{series[-1]:.2f}x"]
        work = json.loads((FOLDER / name / "work.json").read_text())
        least = max(work["flops"] / roof["flops_a_ms"], work["bytes"] / roof["bytes_a_ms"])
        rows[-1].append(f"{least / measured.median('frozen'):.0%}")
    frozen, unfrozen = (f"{statistics.geometric_mean(each):.2f}x" for each in speeds.values())
    rows.append(["geometric mean", "", "", "", frozen, "", unfrozen, ""])
    peaks = f"{roof['flops_a_ms'] / 1e6:.0f} GFLOP/s and {roof['bytes_a_ms'] / 1e6:.0f} GB/s"
    print_table(f"float32, against the faster engine. The roofline has {peaks}", rows)


def compare_int8(rounds: int) -> None:
    prepare(INT8)
    rows = [["ms", "ONNX Runtime, int8", "float32", "int8", "speed", "against float32", "size"]]
    for name in INT8:
        large, small = FOLDER / name / "model.pt2", quantized(name)
        sides = {
            "onnx": engine("onnx-int8", name),
            "float32": ours("frozen", large),
            "int8": ours("frozen", small),
        }
        measured = Rounds(sides, rounds)
        speeds = [f"{measured.speedup('int8', other):.2f}x" for other in ("onnx", "float32")]
        size = small.stat().st_size / large.stat().st_size
        rows.append([name, *map(measured.spread, sides), *speeds, f"{size:.3f}"])
    print_table("int8, against ONNX Runtime's dynamic int8", rows)
    for name in "minilm-1x16", "bert-1x16":
        run([*peer("text"), "sentences", FOLDER / name])
        cosine = run(["bench", "exported", "cosine", FOLDER / name])["cosine"]
        print(f"\n{name}: the least cosine with float32 on 100 sentences is {cosine:.4f}.")


def compare_decoding(rounds: int) -> None:
    folder = FOLDER / "smollm2"
    if not (folder / "text.safetensors").exists():
        run([*peer("text"), "decoder", folder])
    sides: dict[str, Side] = {
        "transformers": Peer(partial(run, [*peer("text"), "generate", folder]))
    }
    for title, path in ("float32", folder / "model.pt2"), ("int8", quantized("smollm2")):
        sides[f"torchrig, {title}"] = partial(run, ["bench", "exported", "generate", path])
    measured = Rounds(sides, rounds)
    rows = [[s, measured.spread(s), f"{measured.speedup(s, 'transformers'):.2f}x"] for s in sides]
    print_table("SmolLM2-135M: 64 tokens after 16", [["", "ms a token", "speed"], *rows])
    divergence = run(["bench", "exported", "divergence", folder])["divergence"]
    print(f"\nThe mean KL divergence of int8 from float32 is {divergence:.4f}.")


def compare_starts(rounds: int) -> None:
    prepare(["bert-1x16"])
    folder = FOLDER / "bert-1x16"

    def start(command: list[object], path: Path) -> Result:
        set_cached(path, False)
        return first_output(command)

    sides: dict[str, Side] = {
        title: partial(start, [*peer("exported"), way, folder, 0], folder / file)
        for title, way, file in [
            ("torch.export.load", "python", "model.pt2"),
            ("ONNX Runtime", "onnx", "model.onnx"),
        ]
    }
    for title, path in (
        ("torchrig", folder / "model.pt2"),
        ("torchrig, int8", quantized("bert-1x16")),
    ):
        sides[title] = partial(start, ["bench", "exported", "frozen", path, 0], path)
    measured = Rounds(sides, rounds)
    rows = [[s, measured.spread(s), f"{measured.speedup(s, 'ONNX Runtime'):.2f}x"] for s in sides]
    title = "From the start of the process to BERT's first output, with the file out of the cache"
    print_table(title, [["", "ms", "speed"], *rows])

    def switch(path: Path) -> Result:
        set_cached(path, False)
        return run(["bench", "exported", "switch", path])

    files = {"float32": "model.pt2", "int8": "int8.pt2"}
    measured = Rounds({side: partial(switch, folder / f) for side, f in files.items()}, rounds)
    rows = [[s, measured.spread(s), f"{measured.speedup(s, 'float32'):.2f}x"] for s in files]
    print_table("Its first call in a pool, from the same state", [["", "ms", "speed"], *rows])


def main() -> None:
    parts = {
        "main": partial(compare_float32, MAIN),
        "families": partial(compare_float32, FAMILIES),
        "int8": compare_int8,
        "decoding": compare_decoding,
        "start": compare_starts,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    os.environ["OMP_NUM_THREADS"] = "2"
    print_processor()
    for name in args.parts or parts:
        parts[name](args.rounds)  # type: ignore[operator]


if __name__ == "__main__":
    main()
