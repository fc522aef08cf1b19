"""A project outside the checkout, built on torchrig in each way that it is shipped."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import processes
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TORCHRIG_BUILD_DIR", ROOT / "build"))
# These compile the library anew, and take minutes each.
slow = pytest.mark.skipif(
    not os.environ.get("TORCHRIG_SLOW_TESTS"), reason="set TORCHRIG_SLOW_TESTS=1"
)
pytestmark = pytest.mark.skipif(BUILD.name.startswith("build-"), reason="a sanitizer's build")


def run(*words, cwd=None, **variables):
    command = ["env", "-u", "LD_LIBRARY_PATH", *words]
    return processes.run(command, variables, timeout=1400, cwd=cwd).out


def assert_trains(folder, tool, *options, **variables):
    shutil.copytree(ROOT / "examples" / "quickstart", folder / "source")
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
    assert "trained on 2 ranks" in run(
        tool, "run", "-n", 2, "--", folder / "build" / "quickstart", cwd=folder
    )


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    run("cpack", "-B", folder, cwd=BUILD)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "unpacked elsewhere", filter="tar")
    return next((folder / "unpacked elsewhere").iterdir())


def test_find_package_on_an_unpacked_archive(tmp_path, prefix):
    assert_trains(tmp_path, prefix / "bin" / "torchrig", f"-DCMAKE_PREFIX_PATH={prefix}")


def test_the_library_exports_only_what_its_headers_declare(prefix):
    headers = "".join(path.read_text() for path in (prefix / "include").rglob("*.h"))
    declared = set(re.findall(r"\w+", re.sub(r"//.*|(class|struct) \w+;", "", headers)))
    symbols = run("nm", "-Dj", "--defined-only", prefix / "lib" / "libtorchrig.so").split()

    def outermost_name(symbol):
        """A mangled name follows its length. `ls` is the operator <<."""
        match = re.match(r"_Z(?:T[ISV])?NK?8torchrig(?:6detail)?(\d+|ls)(.*)", symbol)
        return (
            symbol if not match else "operator" if match[1] == "ls" else match[2][: int(match[1])]
        )

    names = set(map(outermost_name, symbols))
    assert {"World", "Error", "make_replica"} <= names
    assert names - declared == set()


def test_the_code_in_the_docs_is_code_that_is_compiled():
    def squeezed(text):
        return " ".join(text.split())

    sources = [
        *ROOT.glob("examples/**/*.cpp"),
        *ROOT.glob("examples/**/*.h"),
        *ROOT.glob("tests/**/*.cpp"),
    ]
    compiled = [squeezed(path.read_text()) for path in sources]
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [b for page in pages for b in re.findall(r"```cpp\n(.*?)```", page.read_text(), re.S)]
    assert blocks
    assert [b for b in blocks if not any(squeezed(b) in source for source in compiled)] == []


@slow
def test_each_public_header_compiles_alone_without_warnings():
    run("cmake", "--build", BUILD, "--parallel", os.cpu_count(), "--target", "public_headers")


@slow
def test_fetch_content_from_a_git_url(tmp_path):
    tool = tmp_path / "build" / "_deps" / "torchrig-build" / "cli" / "torchrig"
    assert_trains(tmp_path, tool, f"-DTORCHRIG_GIT={ROOT.as_uri()}")


@slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_a_conda_package_from_the_recipe(tmp_path):
    channel = Path(run(ROOT / "dev", "package", "conda").strip()).parents[1]
    env = tmp_path / "env"
    run(
        "micromamba",
        "create",
        "-yqp",
        env,
        "-c",
        channel.as_uri(),
        "-c",
        "conda-forge",
        "torchrig",
        "libtorch=*=cpu_*",
        "gxx=15",
    )
    compilers = {"CC": str(env / "bin" / "gcc"), "CXX": str(env / "bin" / "g++")}
    assert_trains(tmp_path, env / "bin" / "torchrig", CMAKE_PREFIX_PATH=str(env), **compilers)
