"""What the tests of an installed torchrig share. Their fixtures are in package/conftest.py."""

import os
import re
import shutil
from pathlib import Path

import processes
import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("TORCHRIG_BUILD_DIR", ROOT / "build"))

skip_under_sanitizers = pytest.mark.skipif(
    BUILD.name.startswith("build-"), reason="a sanitizer's build"
)
# For tests that compile the library anew, and take minutes each.
slow = pytest.mark.skipif(
    not os.environ.get("TORCHRIG_SLOW_TESTS"), reason="set TORCHRIG_SLOW_TESTS=1"
)


def run(*words, cwd=None, **variables):
    """Returns a command's stdout. It has no LD_LIBRARY_PATH, which a user must not need."""
    command = ["env", "-u", "LD_LIBRARY_PATH", *words]
    return processes.run(command, variables, timeout=1400, cwd=cwd).out


def assert_trains(folder, tool, *options, **variables):
    """Builds the quickstart in a folder of its own, and runs it on two ranks."""
    build = build_example("quickstart", folder, *options, **variables)
    assert "trained on 2 ranks" in run(tool, "run", "-n", 2, "--", build / "quickstart", cwd=folder)


def build_example(name, folder, *options, **variables):
    shutil.copytree(ROOT / "examples" / name, folder / "source")
    run(
        "cmake",
        "-S",
        folder / "source",
        "-B",
        folder / "build",
        "-G",
        "Ninja",
        *options,
        **variables,
    )
    run("cmake", "--build", folder / "build", "--parallel", os.cpu_count(), **variables)
    return folder / "build"


def search_path_of(file):
    return re.search(r"\(R(?:UN)?PATH\).*\[(.*)\]", run("readelf", "-d", file))[1].split(":")
