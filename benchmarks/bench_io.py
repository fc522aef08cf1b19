"""Loading and saving weights, against Python's safetensors and torch.load."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import ROOT, Peer, Result, Rounds, Side, peer, print_processor, print_table, run
from page_cache import set_cached
from safetensors.torch import save_file

MATRIX_BYTES = 4 * 2048 * 2048


def load(
    program: list[object], mode: str, path: Path, matrices: int, warm: bool, **variables: str
) -> Result:
    set_cached(path, warm)
    return run([*program, mode, path, matrices], 0, **variables)


def compare(megabytes: int, folder: Path, rounds: int) -> None:
    matrices = max(1, round(megabytes * 1e6 / MATRIX_BYTES))
    base = torch.randn(2048, 2048)
    tensors = {f"{i}.weight": base + i for i in range(matrices)}
    files = {"safetensors": folder / "weights.safetensors", "torch.save": folder / "weights.pt"}
    save_file(tensors, files["safetensors"])
    torch.save(tensors, files["torch.save"])
    del tensors

    rows = [["file", "into", "cache", "torchrig, ms", "Python, ms", "speed", "extra MiB"]]
    cases = [(f, m, w) for f in files for m in ("tensors", "module") for w in (False, True)]
    for name, mode, warm in cases:
        case = (mode, files[name], matrices, warm)
        sides: dict[str, Side] = {
            "ours": partial(load, ["bench", "io"], *case),
            "python": Peer(partial(load, peer("load"), *case)),
        }
        measured = Rounds(sides, rounds)
        measured.require_agreement("ours", "python", "sum", 1e-6)
        rows.append([name, mode, "warm" if warm else "cold", *map(measured.spread, sides)])
        rows[-1].append(f"{measured.speedup('ours', 'python'):.2f}x")
        rows[-1].append(f"{measured.median('ours', 'extra_mib'):.0f}" if mode == "module" else "")
    print_table(f"Loading {megabytes} MB, with every byte touched", rows)

    for path in files.values():
        path.unlink()
    measured = Rounds({"save": partial(run, ["bench", "io", "save", folder, matrices])}, rounds)
    figures = ["synced", "background first", "background"]
    header = ["synced", "background, first save", "background, later saves"]
    print_table(
        f"How long a save of {megabytes} MB stalls training, ms",
        [header, [measured.spread("save", figure) for figure in figures]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[500, 5000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=ROOT / ".dev", help="on the disk to test")
    args = parser.parse_args()
    print_processor()
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            compare(megabytes, Path(folder), args.rounds)


if __name__ == "__main__":
    main()
