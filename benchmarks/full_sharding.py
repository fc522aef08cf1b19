"""The speed and memory of fully_shard(), beside make_ddp(), the sharded step and Python's FSDP2."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from finetuning import finetune, write_text
from harness import ROOT, Peer, Result, Rounds, Side, peer, print_table, run

FSDP2 = "Python FSDP2"
# For each of our sides: its mode in bench_train, its side in finetune(), and its transport.
OURS = {
    "make_ddp": ("ddp", "ours", "auto"),
    "sharded step": ("sharded", "sharded", "auto"),
    "fully_shard": ("fully", "fully", "auto"),
    "fully_shard on Gloo": ("fully", "fully", "gloo"),
}


@dataclass
class Job:
    title: str
    weights_mib: float
    block_mib: float

    def target_mib(self, ranks: int, of_ddp: float) -> float:
        """A quarter more than the weights, gradients and two moments, and what each rank adds.

        The activations are all that make_ddp() has besides its copies of those.
        """
        one_copy = 4 * self.weights_mib
        activations = of_ddp - ranks * one_copy
        return 1.25 * one_copy + activations + 2 * ranks * self.block_mib


JOBS = {
    "fully-blocks": Job("8 blocks of 1024-4096-1024, batch 64", 256.2, 32),
    # The largest block is the embedding.
    "fully-finetune": Job("Fine-tuning distilgpt2, 2 passes of 64 tokens", 312.5, 147.2),
}


def summed_pss_mib(process: int) -> float:
    """Of its descendants. A page that several have counts once in all."""
    total = 0.0
    for task in Path(f"/proc/{process}/task").glob("*/children"):
        for child in map(int, task.read_text().split()):
            text = Path(f"/proc/{child}/smaps_rollup").read_text()
            total += int(text.partition("Pss:")[2].split()[0]) / 1024 + summed_pss_mib(child)
    return total


def peak_pss_mib(side: Callable[[], Result]) -> float:
    """Reading the figure slows a process down, so this run is not timed."""
    samples, is_done = [0.0], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.01):
            with contextlib.suppress(OSError, IndexError):  # A process has ended meanwhile.
                samples.append(summed_pss_mib(os.getpid()))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        side()
    finally:
        is_done.set()
        sampler.join()
    return max(samples)


def sides_of(part: str, ranks: int, steps: int, folder: Path) -> dict[str, Side]:
    def measure(mode: str, side: str, **variables: str) -> Result:
        if part == "fully-finetune":
            text = folder / "text.txt"
            return finetune(side, text, steps, 64, None, ranks, "distilgpt2", **variables)
        program = peer("train") if mode == "fsdp2" else ["bench", "train"]
        return run([*program, "blocks", mode, steps], ranks, OMP_NUM_THREADS="1", **variables)

    sides: dict[str, Side] = {FSDP2: Peer(partial(measure, "fsdp2", "fsdp2"))}
    for name, (mode, side, transport) in OURS.items():
        sides[name] = partial(measure, mode, side, TORCHRIG_TRANSPORT=transport)
    return sides


def memory_above_idle(sides: dict[str, Side], ranks: int, allocator: str) -> dict[str, float]:
    def idle(program: list[object]) -> float:
        return peak_pss_mib(partial(run, [*program, "idle", "", 0], ranks, OMP_NUM_THREADS="1"))

    of_python, of_ours = idle(peer("train")), idle(["bench", "train"])
    return {
        name: peak_pss_mib(side.allocators()[allocator]) - of_python
        if isinstance(side, Peer)
        else peak_pss_mib(side) - of_ours
        for name, side in sides.items()
    }


def full_sharding(part: str, rounds: int) -> None:
    job = JOBS[part]
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as name:
        folder = Path(name)
        if part == "fully-finetune":
            write_text(folder)
        measured = Rounds(sides_of(part, 2, 5, folder), rounds)
        allocator = measured.allocator(FSDP2)
        memory = {
            ranks: memory_above_idle(sides_of(part, ranks, 3, folder), ranks, allocator)
            for ranks in (2, 4)
        }
    rows = [["", "ms a step, 2 ranks", "speed", "MiB in all, 2 ranks", "4 ranks"]]
    for side in measured.results:
        measured.require_agreement(side, FSDP2, "loss", 1e-3)
        rows.append(
            [
                f"{side}, {allocator}" if side == FSDP2 else side,
                measured.spread(side),
                f"{measured.speedup(side, FSDP2):.2f}x",
                *(f"{each[side]:.0f}" for each in memory.values()),
            ]
        )
    targets = (job.target_mib(ranks, each["make_ddp"]) for ranks, each in memory.items())
    rows.append(["target", "", "", *(f"{target:.0f}" for target in targets)])
    print_table(f"{job.title}: peak PSS of all ranks, above idle", rows)
    speed = measured.speedup("fully_shard", "make_ddp")
    print(f"\nfully_shard has {speed:.2f} times the speed of make_ddp.")
