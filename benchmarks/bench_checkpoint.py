"""How saving and resuming grow with a run's size, and what a save of an adapter costs."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from harness import ROOT, Result, Rounds, Side, print_processor, print_table, run

MATRIX_BYTES = 4 * 2048 * 2048
GROWING = {
    "tensors": ("parameters with AdamW's state", 1_000),
    "values": ("tracked values", 10_000),
    "numbers": ("numbers in one tracked vector", 500_000),
    "checkpoints": ("saves that are all kept", 100),
}


def measure(mode: str, count: int, disk: Path) -> Result:
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        return run(["bench", "checkpoint", mode, folder, count])


def compare_sizes(disk: Path, rounds: int) -> None:
    rows = [["1x", "", "1x, ms", "10x, ms", "ratio"]]
    for mode, (title, count) in GROWING.items():
        sides: dict[str, Side] = {
            f"{factor}x": partial(measure, mode, factor * count, disk) for factor in (1, 10)
        }
        measured = Rounds(sides, rounds)
        for figure in "save", "resume":
            times = [measured.spread(side, figure) for side in sides]
            ratio = measured.speedup("1x", "10x", figure)
            rows.append([f"{count:,} {title}", figure, *times, f"{ratio:.1f}"])
    print_table("Saving and resuming at ten times the size", rows)


def compare_sharing(megabytes: int, disk: Path, rounds: int) -> None:
    matrices = max(1, round(megabytes * 1e6 / MATRIX_BYTES))
    sides: dict[str, Side] = {
        mode: partial(measure, mode, matrices, disk) for mode in ("whole", "shared")
    }
    measured = Rounds(sides, rounds)
    rows = [["", "by default", "share_unchanged"]]
    for figure, title in ("first", "first save"), ("later", "later save"):
        sizes = (measured.median(side, f"{figure}_mb") for side in sides)
        rows.append([f"{title}, new MB", *(f"{size:.1f}" for size in sizes)])
        rows.append([f"{title}, ms", *(measured.spread(side, figure) for side in sides)])
    rows.append(["resume, ms", *(measured.spread(side, "resume") for side in sides)])
    adapter, base = measured.median("whole", "adapter_mb"), matrices * MATRIX_BYTES / 1e6
    print_table(f"A {adapter:.1f} MB adapter with AdamW, on a frozen base of {base:.0f} MB", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="?", type=int, default=500, help="of the frozen base")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=ROOT / ".dev", help="on the disk to test")
    args = parser.parse_args()
    print_processor()
    compare_sizes(args.folder, args.rounds)
    compare_sharing(args.megabytes, args.folder, args.rounds)


if __name__ == "__main__":
    main()
