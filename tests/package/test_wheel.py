"""The wheel, in a new virtual environment, when the checkout that built it has gone."""

import json
import os
import re
import shutil
import signal
import zipfile
from dataclasses import dataclass
from pathlib import Path

import processes
import pytest
import torch
from installed import (
    ROOT,
    assert_trains,
    build_example,
    run,
    search_path_of,
    skip_under_sanitizers,
    slow,
)
from published import REPOSITORIES, import_without_torchvision

import torchrig

pytestmark = [skip_under_sanitizers, slow]

# What ./dev has set, and a user has not.
OF_DEV = [
    "PYTHONPATH",
    "CMAKE_PREFIX_PATH",
    "CC",
    "CXX",
    "LD_LIBRARY_PATH",
    "TORCHRIG_TOOLCHAIN",
    "CMAKE_CXX_COMPILER_LAUNCHER",
    "CCACHE_BASEDIR",
]
CLIENT = """
import json, openai, sys
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none")
print(json.dumps(client.embeddings.create(model=sys.argv[2], input=sys.argv[3]).data[0].embedding))
"""
TEXT = "The wheel needs no compiler."


@pytest.fixture(scope="module", autouse=True)
def outside_dev():
    with pytest.MonkeyPatch.context() as patch:
        for name in OF_DEV:
            patch.delenv(name, raising=False)
        own = [p for p in os.environ["PATH"].split(":") if not Path(p).is_relative_to(ROOT)]
        patch.setenv("PATH", ":".join(own))
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@dataclass
class Built:
    wheel: Path
    checkout: Path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    checkout = folder / "checkout"
    run("git", "clone", "--quiet", ROOT, checkout)
    wheel = Path(run(checkout / "dev", "--with", "pip", "package", "wheel").splitlines()[-1])
    kept = Path(shutil.move(wheel, folder))
    shutil.rmtree(checkout)
    return Built(kept, checkout)


class Environment:
    def __init__(self, folder, *packages):
        self.folder, self.bin = folder, folder / "bin"
        run("python3", "-m", "venv", folder)
        if packages:
            self.pip("install", *packages)
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def pip(self, *words):
        run(self.bin / "pip", "--quiet", *words)

    def alone(self, *words):
        """The command, with nothing on the PATH but this environment, and so with no compiler."""
        return ["env", f"PATH={self.bin}", *words]


@pytest.fixture(scope="module")
def venv(built, tmp_path_factory):
    made = Environment(
        tmp_path_factory.mktemp("user") / "venv", f"{built.wheel}[text]", "openai", "cmake", "ninja"
    )
    yield made
    shutil.rmtree(made.folder)


def test_its_name_has_the_version_and_the_tag_that_it_has_earned(built):
    assert re.fullmatch(
        rf"torchrig-{torchrig.__version__}-py3-none-manylinux_2_\d+_\w+\.whl", built.wheel.name
    )


def test_nothing_in_it_names_the_folders_of_its_build(built, venv):
    with zipfile.ZipFile(built.wheel) as wheel:
        assert [n for n in wheel.namelist() if bytes(built.checkout) in wheel.read(n)] == []
    package = venv.packages / "torchrig"
    for file in (package / "bin" / "torchrig", *(package / "lib").glob("*.so")):
        assert all(entry.startswith("$ORIGIN") for entry in search_path_of(file)), file


def test_only_its_cuda_module_needs_cuda_and_none_of_it_needs_python(venv):
    package = venv.packages / "torchrig"
    for file in (package / "bin" / "torchrig", package / "lib" / "libtorchrig.so"):
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "-d", file))
        assert "libtorch_cpu.so" in needed
        assert [name for name in needed if re.search("cuda|nccl|python", name)] == []
    report = run(*venv.alone("torchrig", "doctor"))
    assert f"{venv.packages}/torch/lib/libtorch_cpu.so" in report
    assert "Gloo, NCCL" in report


def test_it_exports_quantizes_and_serves_with_no_compiler(venv, tmp_path):
    run(*venv.alone("torchrig", "export", REPOSITORIES["minilm"], "models/exact"), cwd=tmp_path)
    run(
        *venv.alone("python", "-m", "torchrig", "quantize", "models/exact", "models/small"),
        cwd=tmp_path,
    )
    with processes.Process(
        venv.alone("torchrig", "serve", tmp_path / "models", "--port", 0)
    ) as server:
        (url,) = server.wait_for(r"at (http://[\d.:]+)")
        exact, small = (
            torch.tensor(json.loads(run(*venv.alone("python", "-c", CLIENT, url, name, TEXT))))
            for name in ("exact", "small")
        )
        assert Path(f"/proc/{server.pid}/exe").resolve() == venv.packages / "torchrig/bin/torchrig"
        server.send(signal.SIGTERM)
        assert server.finish().status == 0

    import_without_torchvision("transformers")
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(REPOSITORIES["minilm"], device="cpu").encode(
        TEXT, convert_to_tensor=True
    )
    torch.testing.assert_close(exact, expected)
    assert 0.995 < small @ expected < 1 - 1e-6


def test_a_program_under_it_ignores_no_signal_that_python_does(venv):
    status = run(
        *venv.alone("torchrig", "run", "-n", 1, "--", shutil.which("cat"), "/proc/self/status")
    )
    ignored = int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16)
    assert [n for n in (signal.SIGPIPE, signal.SIGXFSZ) if ignored >> (n - 1) & 1] == []


def test_the_quickstart_builds_against_it_and_trains_on_two_ranks(venv, tmp_path):
    package = run(venv.bin / "torchrig", "cmake-dir").strip()
    path = f"{venv.bin}:{os.environ['PATH']}"
    assert_trains(tmp_path, venv.bin / "torchrig", f"-Dtorchrig_DIR={package}", PATH=path)


def test_another_torch_is_named_by_the_command_and_by_a_program(built, venv, tmp_path):
    other = Environment(tmp_path / "other", "torch==2.11.*")
    other.pip("install", "--no-deps", built.wheel)
    refused = processes.run(other.alone("torchrig", "--version"), status=2)
    assert re.search(r"needs torch 2\.\d+, but 2\.11.* is installed.*pip install", refused.err)

    path = f"{venv.bin}:{os.environ['PATH']}"
    package = run(venv.bin / "torchrig", "cmake-dir").strip()
    build = build_example("c", tmp_path, f"-Dtorchrig_DIR={package}", PATH=path)
    refused = processes.run(
        [build / "infer"], {"LD_LIBRARY_PATH": other.packages / "torchrig" / "lib"}, status=127
    )
    assert re.search(r"needs LibTorch 2\.\d+, but the one that was loaded is 2\.11", refused.err)
    shutil.rmtree(other.folder)


def test_pip_installs_from_a_git_url(tmp_path):
    venv = Environment(tmp_path / "venv", f"git+{ROOT.as_uri()}")
    assert "Gloo, NCCL" in run(*venv.alone("torchrig", "doctor"))
    shutil.rmtree(venv.folder)
