"""Runs the fine-tuning examples and their peer in Accelerate on the same job."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from harness import ROOT, Result, peer
from published import download


def write_text(folder: Path) -> Path:
    """The project's own licence, repeated."""
    (folder / "text.txt").write_text(16 * " ".join((ROOT / "LICENSE").read_text().split()))
    return folder / "text.txt"


def export_model(folder: Path, model: str = "distilgpt2") -> None:
    """Writes FOLDER/exported, with no dropout."""
    for name in "model.safetensors", "tokenizer.json":
        (folder / name).symlink_to(download(model) / name)
    config = json.loads((download(model) / "config.json").read_text())
    config |= {key: 0.0 for key in config if key.endswith("pdrop")}
    (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "torchrig", "export", str(folder), str(folder / "exported")]
    subprocess.run(command, check=True)


def peak_mib(process: int) -> float:
    """Of the largest among a process and its descendants."""
    folder = Path(f"/proc/{process}")
    own = int((folder / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    children = " ".join(path.read_text() for path in folder.glob("task/*/children")).split()
    return max([own, *(peak_mib(int(child)) for child in children)])


def finetune(
    side: str,
    text: Path,
    steps: int,
    context: int,
    out: Path | None = None,
    ranks: int = 2,
    model: str = "distilgpt2",
    **variables: str,
) -> Result:
    """The losses, the median time between steps, and a rank's peak memory, on two threads in all.

    `side` is ours, sharded, fully, recomputed, exported, python, compiled or fsdp2; exported needs
    export_model() beside `text`. Without `out` the job is ended after `steps`, which spares the
    save that only our side would make.
    """
    job = [download(model), text, "--steps", steps if out else max(steps, 10) + 1]
    job += ["--warmup", 5, "--context", context, "--batch-size", 1, "--accumulate", 2]
    with tempfile.TemporaryDirectory(dir=text.parent) as scratch:
        ours = ["finetune", *job, out or scratch, "--precision=fp32", "--dropout=0", "--in-order"]
        python = [*peer("finetune"), *job]
        sides = {"ours": ours, "sharded": [*ours, "--sharded"]}
        sides |= {"recomputed": [*ours, "--recompute"], "fully": [*ours, "--fully-shard"]}
        exported = text.parent / "exported"
        sides["exported"] = ["finetune_exported", exported, *job[1:], out or scratch, "--in-order"]
        sides |= {"python": python, "compiled": [*python, "--compile"]}
        sides["fsdp2"] = [*python, "--fsdp2"]
        command = ["torchrig", "run", "-n", str(ranks), "--", *map(str, sides[side])]
        variables = os.environ | variables | {"OMP_NUM_THREADS": str(max(1, 2 // ranks))}
        losses: list[float] = []
        moments, peak = [], 0.0
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True, env=variables
            ) as launcher,
        ):
            for line in launcher.stdout or []:
                if (match := re.match(r"step \d+ train/loss (\S+)", line)) and len(losses) < steps:
                    losses.append(float(match[1]))
                    moments.append(time.perf_counter())
                    if len(losses) == steps and not out:
                        peak = peak_mib(launcher.pid)
                        launcher.kill()
            if (launcher.wait() != 0 and out) or len(losses) != steps:
                errors.seek(0)
                sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    # The second step still finds memory to fault in, and code to compile.
    gaps = [later - earlier for earlier, later in pairwise(moments[1:])]
    time_ms = 1000 * statistics.median(gaps)
    return {"losses": losses, "loss": losses[-1], "ms": time_ms, "peak_mib": peak}
