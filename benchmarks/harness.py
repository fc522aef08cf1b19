"""Runs the sides of a benchmark in turn, and prints what they measured."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Result = dict[str, Any]
# Where our side works. Python has no simulated device, and then stays on the CPU.
DEVICE = os.environ.get("TORCHRIG_TEST_DEVICE", "cpu")
PEER_DEVICE = "cuda" if DEVICE == "cuda" else "cpu"
if DEVICE != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def peer(name: str) -> list[object]:
    """The command for a script in peers/, which may import the modules of this folder."""
    folder = ROOT / "benchmarks"
    return ["env", f"PYTHONPATH={folder}", sys.executable, folder / "peers" / f"{name}.py"]


def run(command: Sequence[object], ranks: int = 0, **variables: str) -> Result:
    """Runs one side, whose output ends in a line of JSON, but for any logs of NCCL's."""
    launcher = ["torchrig", "run", "-n", str(ranks), "--"] if ranks else []
    words = [*launcher, *map(str, command)]
    done = subprocess.run(
        words, env=os.environ | variables, capture_output=True, text=True, timeout=3600
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    lines = [line for line in done.stdout.splitlines() if line.startswith(("{", "null"))]
    result: Result = json.loads(lines[-1])
    return result


def first_output(command: Sequence[object], **variables: str) -> Result:
    """The time from the start of a process to its line of JSON."""
    words = list(map(str, command))
    start = time.perf_counter()
    with subprocess.Popen(
        words,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        for line in process.stdout or []:
            if line.startswith("{"):
                return {"ms": 1000 * (time.perf_counter() - start), **json.loads(line)}
    sys.exit(f"{' '.join(words)} failed.")


def has_lost(own: Sequence[Result], other: Sequence[Result]) -> bool:
    if "ms" not in own[0]:
        return False
    ratios: list[float] = [a["ms"] / b["ms"] for a, b in zip(own, other, strict=True)]
    return min(ratios) > (1.2 if len(ratios) == 1 else 1)


@dataclass
class Peer:
    """A side in Python, which takes environment variables as keywords."""

    measure: Callable[..., Result]

    def allocators(self) -> dict[str, Callable[[], Result]]:
        if DEVICE != "cpu":
            return {"": self.measure}
        library = os.environ.get("TORCHRIG_TCMALLOC", "")
        if not Path(library).is_file():
            sys.exit("TORCHRIG_TCMALLOC names no file. Unset it, and run this through ./dev bench.")
        return {"tcmalloc": partial(self.measure, LD_PRELOAD=library), "malloc": self.measure}


Side = Callable[[], Result] | Peer


class Rounds:
    """Each round runs every side once, so that a drift in the machine's speed hits them alike.

    A peer runs with and without tcmalloc, and counts with whichever is faster. The run without it
    drops out once it has lost two rounds out of two, or the first by a fifth.
    """

    def __init__(self, sides: Mapping[str, Side], rounds: int) -> None:
        ways = {
            name: side.allocators() if isinstance(side, Peer) else {"": side}
            for name, side in sides.items()
        }
        self.results: dict[str, dict[str, list[Result]]] = {
            name: {way: [] for way in ways[name]} for name in sides
        }
        for _ in range(rounds):
            for name, results in self.results.items():
                for way, series in results.items():
                    series.append(ways[name][way]())
                if "malloc" in results and has_lost(results["malloc"], results["tcmalloc"]):
                    del results["malloc"]

    def allocator(self, side: str, figure: str = "ms") -> str:
        def typical(way: str) -> float:
            times: list[float] = [r.get("ms") or r[figure] for r in self.results[side][way]]
            return statistics.median(times)

        return min(self.results[side], key=typical)

    def values(self, side: str, figure: str = "ms") -> list[float]:
        return [result[figure] for result in self.results[side][self.allocator(side, figure)]]

    def median(self, side: str, figure: str = "ms") -> float:
        return statistics.median(self.values(side, figure))

    def spread(self, side: str, figure: str = "ms") -> str:
        values = self.values(side, figure)
        digits = (
            4 if max(values) < 0.1 else 2 if max(values) < 10 else 1 if max(values) < 100 else 0
        )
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


def tolerance(model: str) -> float:
    """On a GPU, convolutions round to TF32, by algorithms that cuDNN chooses."""
    return 3e-3 if DEVICE == "cuda" and model.startswith(("cnn", "resnet")) else 1e-4


@cache
def count_gpus() -> int:
    """Without NCCL, a job can use only one."""
    count = int(subprocess.check_output(["torchrig", "doctor", "--count-gpus"]))
    report = subprocess.run(["torchrig", "doctor"], capture_output=True, text=True).stdout
    return count if "Gloo, NCCL" in report else min(count, 1)


def has_packages(title: str, *names: str) -> bool:
    missing = [name for name in names if not importlib.util.find_spec(name)]
    if missing:
        print(f"\n{title} is left out: Python has no {' and no '.join(missing)}.")
    return not missing


def print_processor() -> None:
    lines = subprocess.check_output(["lscpu"], text=True, env=os.environ | {"LC_ALL": "C"})
    fields = {k.strip(): v.strip() for k, _, v in (x.partition(":") for x in lines.splitlines())}
    facts = (f"{key} {fields[key]}" for key in ("CPU family", "Model", "CPU(s)") if key in fields)
    print(f"Processor: {fields.get('Model name')} ({', '.join(facts)})")


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}\n")
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print("| " + " | ".join(cells) + " |", flush=True)
