"""A project outside the checkout, built on torchrig in each way that it is shipped."""

import os
import re
import shutil
from pathlib import Path

import processes
import pytest
from installed import BUILD, ROOT, assert_trains, run, search_path_of, skip_under_sanitizers, slow

import torchrig

pytestmark = skip_under_sanitizers


def test_find_package_on_an_unpacked_archive(tmp_path, prefix):
    assert_trains(tmp_path, prefix / "bin" / "torchrig", f"-DCMAKE_PREFIX_PATH={prefix}")


def test_nothing_installed_points_into_the_checkout_or_at_no_folder(prefix):
    for file in (prefix / "bin" / "torchrig", *(prefix / "lib").glob("*.so")):
        absolute = [
            Path(entry) for entry in search_path_of(file) if not entry.startswith("$ORIGIN")
        ]
        assert [f for f in absolute if f.is_relative_to(ROOT / ".dev") or not f.is_dir()] == []
    for file in (prefix / "lib" / "cmake" / "torchrig").iterdir():
        assert str(ROOT / ".dev") not in file.read_text(), file


def test_another_minor_version_of_libtorch_is_named_before_any_harm(prefix, tmp_path):
    (tmp_path / "later.c").write_text(
        "long long aoti_torch_abi_version(void) { return 0x0263LL << 48; }"
    )
    run(os.environ.get("CC", "cc"), "-shared", "-o", "later.so", "later.c", cwd=tmp_path)
    ended = processes.run(
        [prefix / "bin" / "torchrig", "--version"], {"LD_PRELOAD": tmp_path / "later.so"}, status=2
    )
    assert re.fullmatch(
        r"torchrig: .* needs LibTorch 2\.\d+, but .* is 2\.99\. Install .*\n", ended.err
    )


def test_the_command_prints_its_folders(prefix):
    assert run(prefix / "bin" / "torchrig", "prefix") == f"{prefix}\n"
    assert run(prefix / "bin" / "torchrig", "cmake-dir") == f"{prefix}/lib/cmake/torchrig\n"


def test_the_version_stands_in_one_place(prefix):
    version = torchrig.__version__
    assert run(prefix / "bin" / "torchrig", "--version").startswith(f"torchrig {version} (")
    assert run(ROOT / "dev", "--version") == f"torchrig {version}\n"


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
    assert {"World", "Error", "make_replica", "torchrig_model_call"} <= names
    assert names - declared == set()


def test_the_code_in_the_docs_is_code_that_is_compiled():
    def squeezed(text):
        return " ".join(text.split())

    def blocks_to_find(page):
        """test_walkthroughs.py compiles the blocks of its pages that name their file."""
        blocks = re.findall(r"```(?:cpp|c|fortran|rust)\n(.*?)```", page.read_text(), re.S)
        is_walkthrough = page.stem in ("train", "torchscript")
        return [b for b in blocks if not (is_walkthrough and re.match(r"// \w+\.cpp\n", b))]

    sources = [
        *(p for kind in ("cpp", "h", "c", "f90", "rs") for p in ROOT.glob(f"examples/**/*.{kind}")),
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
