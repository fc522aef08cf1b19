"""A project outside the checkout, built on torchrig in each way that it is shipped."""

import os
import re
import shutil
from pathlib import Path

import pytest
from installed import BUILD, ROOT, run, skip_under_sanitizers

# These compile the library anew, and take minutes each.
slow = pytest.mark.skipif(
    not os.environ.get("TORCHRIG_SLOW_TESTS"), reason="set TORCHRIG_SLOW_TESTS=1"
)
pytestmark = skip_under_sanitizers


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

    def blocks_to_find(page):
        """test_walkthroughs.py compiles the blocks of its pages that name their file."""
        blocks = re.findall(r"```cpp\n(.*?)```", page.read_text(), re.S)
        is_walkthrough = page.stem in ("train", "torchscript")
        return [b for b in blocks if not (is_walkthrough and re.match(r"// \w+\.cpp\n", b))]

    sources = [
        *ROOT.glob("examples/**/*.cpp"),
        *ROOT.glob("examples/**/*.h"),
        *ROOT.glob("tests/**/*.cpp"),
    ]
    compiled = [squeezed(path.read_text()) for path in sources]
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [b for page in pages for b in blocks_to_find(page)]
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
