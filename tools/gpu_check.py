"""Builds torchrig on this Python's torch, tests and times it on the GPUs, and writes a report."""

import argparse
import contextlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# ./dev gpu-check libraries fills this.
LIBRARIES = ROOT / ".dev" / "libraries"
TARGETS = [
    "torchrig_cli",
    "unit_tests",
    "device_rank_tests",
    "scenario",
    "faulty_operators",
    "bench",
]
# What a stage may take on 16 cores or more. Fewer get more in proportion.
STAGE_SECONDS = 570
MOST_LINES = 200
Command = list[object]

DESCRIBE_TORCH = """
import torch
print("PyTorch", torch.__version__, "with CUDA", torch.version.cuda)
if torch.cuda.is_available():
    print("cuDNN", torch.backends.cudnn.version(), "and NCCL", torch.cuda.nccl.version())
for index in range(torch.cuda.device_count()):
    gpu = torch.cuda.get_device_properties(index)
    print(f"GPU {index}: {gpu.name}, {gpu.total_memory >> 20} MiB")
"""


@dataclass
class Stage:
    commands: list[Command]
    # The output of a build is of use only if it fails.
    is_quiet: bool = False


def make_stages(args: argparse.Namespace, cores: int) -> dict[str, Stage]:
    configure: Command = ["cmake", "-S", ROOT, "-B", args.build, "--preset", "default"]
    configure += ["-DTORCHRIG_BUILD_TESTS=ON", "-DTORCHRIG_BUILD_EXAMPLES=OFF"]
    configure += ["-DFETCHCONTENT_FULLY_DISCONNECTED=ON", "--log-level=WARNING"]
    if LIBRARIES.is_dir():
        configure += [f"-DCMAKE_PREFIX_PATH={LIBRARIES}"]
        configure += [f"-DFETCHCONTENT_SOURCE_DIR_GTEST={LIBRARIES / 'src' / 'googletest'}"]
    # A compiler takes up to 3 GiB for one of our units.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = max(1, min(cores, 16, memory // (3 << 30)))
    build: Command = ["cmake", "--build", args.build, "--parallel", jobs, "--target", *TARGETS]
    tests: Command = ["ctest", "--test-dir", args.build, "--output-on-failure", "--no-tests=error"]

    def benchmark(name: str, *words: object) -> Stage:
        script = ROOT / "benchmarks" / f"bench_{name}.py"
        return Stage([[sys.executable, script, "--rounds", args.rounds, *words]])

    return {
        "build": Stage([configure, build], is_quiet=True),
        "machine": Stage(
            [
                [sys.executable, "-c", DESCRIBE_TORCH],
                ["sh", "-c", "cat /proc/driver/nvidia/version; nvcc --version; true"],
                [os.environ.get("CXX", "c++"), "--version"],
                ["env", "-u", "TORCHRIG_TEST_DEVICE", "torchrig", "doctor"],
            ]
        ),
        "tests": Stage([[*tests, "--parallel", 3, "-R", f"^{args.device}_"]]),
        "small-models": benchmark("train", "--no-compile", "mlp", "wide", "transformer"),
        "large-models": benchmark("train", "--no-compile", "resnet18", "gpt2"),
        "switching": benchmark("switch", "--generated"),
    }


def run(command: Command, variables: dict[str, str], seconds: float) -> tuple[int, list[str]]:
    """Shows the output as it comes, and returns it. A command that is overdue is killed."""
    words = list(map(str, command))
    if not shutil.which(words[0], path=variables["PATH"]):
        return 127, [f"{words[0]} was not found. Install it, or run the stage 'build'.\n"]
    lines = []
    with subprocess.Popen(
        words,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, kill)
        timer.start()
        try:
            for line in process.stdout or []:
                print(line, end="", flush=True)
                lines.append(line)
            return process.wait(), lines
        finally:
            timer.cancel()
            kill()


def run_stage(stage: Stage, variables: dict[str, str], seconds: float) -> tuple[bool, str]:
    """Whether it passed, and the text of its part of the report."""
    start = time.monotonic()
    lines: list[str] = []
    for command in stage.commands:
        status, more = run(command, variables, seconds - (time.monotonic() - start))
        lines += more
        if status != 0:
            break
    taken = time.monotonic() - start
    outcome = "Passed" if status == 0 else "FAILED: out of time" if taken >= seconds else "FAILED"
    if status == 0 and any("(Skipped)" in line or "is left out" in line for line in lines):
        outcome = "Passed, but a part was left out"
    if status == 0 and stage.is_quiet:
        lines = []
    if len(lines) > 2 * MOST_LINES:
        lines[MOST_LINES:-MOST_LINES] = [f"[{len(lines) - 2 * MOST_LINES} lines left out]\n"]
    # Indented, no line can end the block. A user's name is often in their paths.
    text = "".join(f"    {line}" for line in lines).replace(str(ROOT), ".")
    if len(Path.home().parts) > 1:
        text = text.replace(f"{Path.home()}/", "~/")
    now = time.strftime("%Y-%m-%d %H:%M", time.gmtime())
    return status == 0, f"{outcome}, after {taken:.0f} s, at {now} UTC.\n\n{text}\n"


def write_report(args: argparse.Namespace, parts: Path, names: list[str]) -> None:
    text = f"# torchrig on {args.device}\n\n{platform.platform()}\n\n"
    if args.device == "simulated":
        text += "Our side ran on the simulated device, and Python's on the CPU. "
        text += "The times mean nothing.\n\n"
    for name in names:
        part = parts / name
        text += f"## {name}\n\n" + (part.read_text() if part.exists() else "Not run.\n\n")
    args.report.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    parser.add_argument("stages", nargs="*", help="by default all; the report keeps earlier ones")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--device", choices=["cuda", "simulated"], default="cuda")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--report", type=Path, default=ROOT / ".dev" / "gpu-report.md")
    args = parser.parse_args()
    cores = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    stages = make_stages(args, cores)
    if unknown := set(args.stages) - stages.keys():
        parser.error(f"unknown stage '{unknown.pop()}'. Choose from {', '.join(stages)}")
    chosen = [name for name in stages if name in args.stages or not args.stages]
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if args.device == "cuda" and chosen != ["build"] and subprocess.call(probe) != 0:
        sys.exit("This Python's torch sees no GPU. To try this without one, add --device simulated")

    variables = os.environ | {
        "PATH": f"{args.build / 'bin'}:{os.environ['PATH']}",
        "TORCHRIG_TEST_DEVICE": args.device,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    parts = args.build / "report" / args.device
    parts.mkdir(parents=True, exist_ok=True)
    args.report.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in chosen:
        print(f"\n== {name}", flush=True)
        # The later stages' results were those of the build before.
        for stale in stages if name == "build" else [name]:
            (parts / stale).unlink(missing_ok=True)
        passed, text = run_stage(stages[name], variables, STAGE_SECONDS * max(1, 16 / cores))
        (parts / name).write_text(text)
        write_report(args, parts, list(stages))
        if not passed:
            failed.append(name)
            if name == "build":
                break
    print(f"\nThe report is {args.report}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
