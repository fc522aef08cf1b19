"""Runs the sides of a benchmark in turn, and prints what they measured."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Result = dict[str, Any]


def peer(name: str) -> list[object]:
    """The command for a script in peers/, which may import the modules of this folder."""
    folder = ROOT / "benchmarks"
    return ["env", f"PYTHONPATH={folder}", sys.executable, folder / "peers" / f"{name}.py"]


def run(command: Sequence[object], ranks: int = 0, **variables: str) -> Result:
    """Runs one side, whose last line of output is JSON."""
    launcher = ["torchrig", "run", "-n", str(ranks), "--"] if ranks else []
    words = [*launcher, *map(str, command)]
    done = subprocess.run(
        words, env=os.environ | variables, capture_output=True, text=True, timeout=3600
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    result: Result = json.loads(done.stdout.splitlines()[-1])
    return result


class Rounds:
    """Each round runs every side once, so that a drift in the machine's speed hits them alike."""

    def __init__(self, sides: Mapping[str, Callable[[], Result]], rounds: int) -> None:
        self.results: dict[str, list[Result]] = {name: [] for name in sides}
        for _ in range(rounds):
            for name, side in sides.items():
                self.results[name].append(side())

    def values(self, side: str, figure: str = "ms") -> list[float]:
        return [result[figure] for result in self.results[side]]

    def median(self, side: str, figure: str = "ms") -> float:
        return statistics.median(self.values(side, figure))

    def spread(self, side: str, figure: str = "ms") -> str:
        values = self.values(side, figure)
        digits = 2 if max(values) < 10 else 1 if max(values) < 100 else 0
        low, middle, high = min(values), statistics.median(values), max(values)
        return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"

    def speedup(self, side: str, over: str, figure: str = "ms") -> float:
        """The median of the ratios within rounds."""
        pairs = zip(self.values(side, figure), self.values(over, figure), strict=True)
        return statistics.median(other / own for own, other in pairs)

    def require_agreement(self, side: str, other: str, figure: str, tolerance: float) -> None:
        own, theirs = self.median(side, figure), self.median(other, figure)
        if not abs(own - theirs) <= tolerance * max(1, abs(theirs)):
            sys.exit(f"The {figure} of '{side}' is {own}, but that of '{other}' is {theirs}.")


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}\n")
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print("| " + " | ".join(cells) + " |", flush=True)
