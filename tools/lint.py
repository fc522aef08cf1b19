"""Checks format, style, types and the order of the rooms. ./dev lint runs this."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A room includes only itself and those before it.
TRAINING = ["comm", "parallel", "sharding", "optim", "data", "report", "checkpoint"]
ROOMS = [
    "core",
    "cpu",
    "io",
    "module",
    "graph",
    "inference",
    "variants",
    "exported",
    "text",
    *TRAINING,
    "pool",
    "server",
    "c_api",
]
# Serving needs nothing of training.
SHUNNED = {"pool": TRAINING, "server": TRAINING}
# Likewise for the folders of the server.
SERVER = ["scheduling", "backends", "workers", "models", "http"]
EXPORTS = "#pragma GCC visibility push(default)"
C_HEADER = Path("torchrig/c_api.h")
FOLDERS = ["benchmarks", "cli", "examples", "python", "tests", "tools", "torchrig"]


def sources(*suffixes: str) -> list[Path]:
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path.relative_to(ROOT) for path in paths if path.suffix in suffixes)


def passes(*command: object) -> bool:
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def includes(path: Path) -> list[Path]:
    pattern = rf'#include ["<]((?:{"|".join(FOLDERS)})/[^">]+)'
    return list(map(Path, re.findall(pattern, (ROOT / path).read_text())))


def fault_of_include(path: Path, included: Path) -> str:
    if included == C_HEADER:
        included = C_HEADER.with_suffix("") / C_HEADER.name
    if included.parent in path.parent.parents:
        return "from a folder above its own"
    if path.parts[0] != "torchrig" or len(path.parts) == 2:
        return ""
    room, other = path.parts[1], included.parts[1]
    if room == other == "server" and len(path.parts) > 3:
        own, used = path.parts[2], included.parts[2]
        is_later = SERVER.index(used) > SERVER.index(own)
        return f"though {own} may not depend on {used}" if is_later else ""
    allowed = set(ROOMS[: ROOMS.index(room) + 1]) - set(SHUNNED.get(room, []))
    return "" if other in allowed else f"though {room} may not depend on {other}"


def public_headers() -> list[Path]:
    found = [C_HEADER, *includes(Path("torchrig/torchrig.h"))]
    for header in found:
        found += [path for path in includes(header) if path not in found]
    return found


def rooms_are_in_order() -> bool:
    faults = [
        f"{path} includes {included}, {fault}"
        for path in sources(".h", ".cpp")
        for included in includes(path)
        if (fault := fault_of_include(path, included))
    ]
    public = public_headers()
    faults += [
        f"{path} must have `{EXPORTS}` if it is public, and only then"
        for path in sources(".h")
        if (EXPORTS in (ROOT / path).read_text()) != (path in public)
    ]
    print(*faults, sep="\n", end="\n" if faults else "")
    return not faults


def tidy_passes(build: Path) -> bool:
    """Runs on the build's units, in which each source is an included file."""
    units = json.loads((build / "compile_commands.json").read_text())
    units = [u for u in units if "_deps" not in u["file"] and "public_headers" not in u["command"]]

    def check(unit: dict[str, str]) -> bool:
        compiler, *flags = shlex.split(unit["command"])
        flags = [
            flag
            for flag in flags
            if re.match("-[DI]|-isystem|-std|/", flag) and flag != unit["file"]
        ]
        version = subprocess.check_output([compiler, "-print-libgcc-file-name"], text=True)
        flags.append(f"--gcc-install-dir={Path(version.strip()).parent}")
        sysroot = subprocess.check_output([compiler, "-print-sysroot"], text=True).strip()
        flags += [f"--sysroot={sysroot}"] if sysroot else []
        # conda's compiler searches its environment unasked.
        flags += ["-idirafter", str(Path(compiler).parents[1] / "include")]
        own_files = f"--header-filter=^{re.escape(str(ROOT))}/({'|'.join(FOLDERS)})/"
        start = time.monotonic()
        passed = passes(
            "clang-tidy",
            "--quiet",
            f"--config-file={ROOT / '.clang-tidy'}",
            own_files,
            unit["file"],
            "--",
            *flags,
        )
        print(
            f"clang-tidy: {Path(unit['file']).name} took {time.monotonic() - start:.0f} s",
            flush=True,
        )
        return passed

    # clang-tidy otherwise spends much of its time in page faults.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(check, units)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--fix", action="store_true", help="reformat, and skip clang-tidy")
    args = parser.parse_args()
    cpp, python = sources(".h", ".c", ".cpp"), sources(".py")
    results = {
        "rooms": rooms_are_in_order(),
        "clang-format": passes("clang-format", *(["-i"] if args.fix else ["-n", "-Werror"]), *cpp),
        "ruff format": passes("ruff", "format", *([] if args.fix else ["--diff"]), *python),
        "ruff": passes("ruff", "check", *(["--fix"] if args.fix else []), *python),
        "mypy": passes("mypy", *(path for path in python if path.parts[0] != "tests")),
    }
    if not args.fix:
        results["clang-tidy"] = tidy_passes(args.build)
        results["clang-tidy on C"] = passes(
            "clang-tidy", "--quiet", *sources(".c"), "--", "-std=c99", f"-I{ROOT}"
        )
    for name, passed in results.items():
        print(f"{name}: {'ok' if passed else 'FAILED'}")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
