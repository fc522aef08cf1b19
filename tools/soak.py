"""Runs training with saves and restarts, and model switching, and checks that both stay flat."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESTARTS = 4


def family(pid: int) -> list[int]:
    """The process and its descendants, youngest last."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(member for child in children for member in family(int(child)))]


def usage(pid: int) -> tuple[float, int]:
    """The MiB and the descriptors of a process and its descendants."""
    members = family(pid)
    pages = sum(int(Path(f"/proc/{member}/statm").read_text().split()[1]) for member in members)
    descriptors = sum(len(os.listdir(f"/proc/{member}/fd")) for member in members)
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, descriptors


def is_flat(name: str, samples: list[tuple[float, int]]) -> bool:
    fifth = len(samples) // 5
    (memory, descriptors), (later_memory, later_descriptors) = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    print(
        f"{name}: {memory:.0f} to {later_memory:.0f} MiB, "
        f"{descriptors:.0f} to {later_descriptors:.0f} descriptors"
    )
    return bool(later_memory <= 1.02 * memory and later_descriptors <= descriptors + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, default=20)
    seconds = max(60, int(60 * parser.parse_args().minutes))
    with tempfile.TemporaryDirectory() as folder:
        job = [
            "scenario",
            "job",
            f"dir={folder}",
            "epochs=1000000",
            "every=20",
            "background=1",
            "delay_ms=50",
        ]
        launcher = ["torchrig", "run", "-n", "2", "--max-restarts", str(RESTARTS), "--"]
        with (
            subprocess.Popen([*launcher, *job]) as training,
            subprocess.Popen(["soak"], stdin=subprocess.PIPE) as switching,
        ):
            samples: dict[int, list[tuple[float, int]]] = {training.pid: [], switching.pid: []}
            try:
                for second in range(1, seconds):
                    time.sleep(1)
                    if training.poll() is not None or switching.poll() is not None:
                        sys.exit("A process ended early.")
                    # The restarts come early, so that the last process is also a long-lived one.
                    if second <= 10 * RESTARTS and second % 10 == 0:
                        os.kill(family(training.pid)[-1], signal.SIGKILL)
                    for pid, series in samples.items():
                        try:
                            series.append(usage(pid))
                        except OSError:
                            continue  # A rank was ending.
            finally:
                training.terminate()
    flat = [
        is_flat("training", samples[training.pid]),
        is_flat("switching", samples[switching.pid]),
    ]
    sys.exit(0 if all(flat) and training.returncode == switching.returncode == 0 else 1)


if __name__ == "__main__":
    main()
