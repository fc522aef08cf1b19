"""The examples in C, Fortran and Rust, built against the installed package, against Python."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import processes
import pytest
import torch
from installed import ROOT, build_example, run, skip_under_sanitizers
from torch import nn

pytestmark = skip_under_sanitizers


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture
def export(tmp_path, monkeypatch):
    def export(language):
        """Writes model.pt2, and returns the model."""
        (script,) = (ROOT / "examples" / language).glob("*.py")
        monkeypatch.setattr(sys, "argv", [script.name, str(tmp_path / "model.pt2")])
        return runpy.run_path(str(script))["model"]

    return export


def numbers_in(text):
    return [float(word) for word in re.findall(r"-?\d\.\d+(?:E[-+]\d+)?", text)]


def test_c_gives_pythons_scores_with_no_header_but_its_own(prefix, tmp_path, export):
    model = export("c").eval()
    flags = "-DCMAKE_C_FLAGS=-std=c99 -pedantic-errors -Wall -Wextra -Wstrict-prototypes -Werror"
    build = build_example("c", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}", flags)
    expected = model(torch.tensor([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])).flatten().tolist()
    assert numbers_in(run(build / "infer", tmp_path / "model.pt2")) == pytest.approx(
        expected, abs=2e-6
    )
    included = re.findall("#include (.*)", (prefix / "include/torchrig/c_api.h").read_text())
    assert included == ["<stddef.h>", "<stdint.h>"]


@needs("cargo")
def test_rust_gives_pythons_energy_and_forces(prefix, tmp_path, export):
    model = export("rust")
    shutil.copytree(
        ROOT / "examples" / "rust", tmp_path / "source", ignore=shutil.ignore_patterns("target")
    )
    path = f"{prefix / 'bin'}:{os.environ['PATH']}"
    run("cargo", "build", "--offline", cwd=tmp_path / "source", PATH=path, RUSTFLAGS="-Dwarnings")
    forces = tmp_path / "source" / "target" / "debug" / "forces"
    atoms = [[0, 0, 0], [1.1, 0, 0], [0.2, 0.9, 0], [0.4, 0.3, 0.8]]
    positions = torch.tensor(atoms, dtype=torch.float64, requires_grad=True)
    energy = model(positions)
    expected = [energy.item(), *(-torch.autograd.grad(energy, positions)[0]).flatten().tolist()]
    assert numbers_in(run(forces, tmp_path / "model.pt2")) == pytest.approx(expected, abs=1e-11)
    assert "missing.pt2" in processes.run([forces, tmp_path / "missing.pt2"], status=1).err


def solve_and_train(model, ranks, nx=24, ny=16):
    """heat.f90 in one process, on the whole plate. Returns the numbers that it prints."""
    i, j = (torch.arange(1, n + 1, dtype=torch.float64) for n in (nx, ranks * ny))
    u = nn.functional.pad((0.3 * i).sin()[:, None] * (0.2 * j).cos(), (1, 1, 1, 1))
    adam, printed = torch.optim.Adam(model.parameters(), lr=0.01), []
    for round in range(1, 201):
        before = u.clone()
        for _ in range(10):
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            u[1:-1, 1:-1] += 0.02 * (around - 4 * u[1:-1, 1:-1])
        loss = nn.functional.mse_loss(model(before), (u - before)[1:-1, 1:-1])
        adam.zero_grad()
        loss.backward()
        adam.step()
        printed += [loss.item()] if round == 1 or round % 50 == 0 else []
    return [*printed, (u[3, 5] + model(u)[2, 4]).item()]


@needs("gfortran", "mpif90.mpich", "mpirun.mpich")
def test_fortran_trains_on_its_own_ranks_as_python_does_on_the_whole_plate(
    prefix, tmp_path, export
):
    model = export("fortran")
    options = [
        f"-DMPI_Fortran_COMPILER={shutil.which('mpif90.mpich')}",
        "-DCMAKE_BUILD_TYPE=Release",
    ]
    build = build_example(
        "fortran", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}", *options, FC="gfortran"
    )
    printed = run("mpirun.mpich", "-n", 3, build / "heat", "model.pt2", "trained.pt2", cwd=tmp_path)
    expected = solve_and_train(model, ranks=3)
    assert numbers_in(printed) == pytest.approx(expected, rel=1e-6)
    assert expected[-2] < expected[0] / 100
    trained = torch.export.load(tmp_path / "trained.pt2").state_dict
    torch.testing.assert_close(dict(trained), model.state_dict(), rtol=1e-6, atol=1e-8)


@needs("gfortran")
def test_the_fortran_module_takes_any_section_and_has_the_other_calls(prefix, tmp_path, export):
    model = export("c").eval()
    sources = [
        prefix / "share/torchrig/fortran" / name for name in ("torchrig_c.f90", "torchrig.f90")
    ]
    flags = [
        "-std=f2018",
        "-O2",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Wno-compare-reals",
        "-fcheck=bounds",
    ]
    linking = [f"-L{prefix / 'lib'}", "-ltorchrig", f"-Wl,-rpath,{prefix / 'lib'}"]
    run(
        "gfortran",
        *flags,
        *sources,
        Path(__file__).with_name("module_test.f90"),
        *linking,
        cwd=tmp_path,
    )
    ended = processes.run([tmp_path / "a.out"], status=1, cwd=tmp_path)
    assert 'no method "missing"' in ended.err
    x = (torch.arange(1.0, 9) / 8).view(4, 2).T.requires_grad_()
    slopes = torch.autograd.grad(model(x).sum(), [x, model[3].bias])
    expected = [*slopes[0].T.flatten().tolist(), *slopes[1].tolist()]
    assert numbers_in(ended.out) == pytest.approx(expected, abs=1e-6)
