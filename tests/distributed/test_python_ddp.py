"""Training on several ranks, against Python's DDP and against one process on the joined batch."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import (
    TRANSPORTS,
    as_mpi_user,
    finish_all,
    mpi_folder,
    mpirun,
    run,
    scenario,
    start_ranks,
    torchrig_run,
    torchrun,
)
from safetensors.torch import load, save_file
from torch import nn

SIZES = [2, 3, 4]
CLIP = 0.5


class Problem:
    """A model and its data: "plain", "batch_norm", or "wide".

    The wide one has a gradient larger than a shared-memory buffer. It is in float64, where even a
    wrongly scaled gradient shows through AdamW.
    """

    def __init__(self, kind):
        self.kind = kind
        self.dtype = torch.float64 if kind == "wide" else torch.float32
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(6, 12, 7, generator=generator, dtype=self.dtype)
        self.y = torch.randn(6, 12, 3, generator=generator, dtype=self.dtype)

    def model(self):
        torch.manual_seed(0)
        width = 401 if self.kind == "wide" else 19
        return nn.Sequential(
            # Before a BatchNorm a bias gets only rounding noise, which AdamW would magnify.
            nn.Linear(7, width, bias=self.kind != "batch_norm"),
            nn.BatchNorm1d(width) if self.kind == "batch_norm" else nn.Identity(),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 3),
        ).to(self.dtype)

    def train_in_python(self, clip=0, group=None):
        net = self.model()
        model = nn.parallel.DistributedDataParallel(net, process_group=group) if group else net
        rows = slice(group.rank(), None, group.size()) if group else slice(None)
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        for x, y in zip(self.x, self.y, strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), clip)
            optimizer.step()
        return dict(net.state_dict())

    def command(self, folder, **options):
        model, data = folder / "model.safetensors", folder / "data.safetensors"
        save_file(self.model().state_dict(), model)
        save_file({"x": self.x, "y": self.y}, data)
        return scenario("train", model=model, data=data, out=folder / "rank", **options)

    def assert_close(self, weights, expected):
        tolerance = 1e-9 if self.dtype == torch.float64 else 2e-5
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


def common_weights(folder, size):
    """The weights that the ranks saved, which must be the same to the bit."""
    files = [folder / f"rank{rank}.safetensors" for rank in range(size)]
    first, *others = [load(file.read_bytes()) for file in files]
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=0)
    return first


def train(problem, folder, size, transport="auto", launcher=torchrig_run, **options):
    command = launcher(size, problem.command(folder, **options))
    job = run(command, {"TORCHRIG_TRANSPORT": transport})
    assert job.out == f"transport={TRANSPORTS[transport]}\n"
    return common_weights(folder, size)


def python_ddp_rank(folder):
    """Four processes play the jobs of all sizes, since starting Python is slow."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=max(SIZES))
    results = {}
    for size in SIZES:
        group = dist.new_group(list(range(size)))
        for kind in ["plain", "batch_norm"] if rank < size else []:
            results[kind, size] = Problem(kind).train_in_python(group=group)
    if rank == 0:
        torch.save(results, folder / "results.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def python_ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python_ddp")
    env = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    with start_ranks(max(SIZES), [sys.executable, __file__, folder], env) as ranks:
        finish_all(ranks)
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("size", SIZES)
def test_training_matches_python_ddp_and_one_process(size, transport, python_ddp, tmp_path):
    problem = Problem("plain")
    weights = train(problem, tmp_path, size, transport)
    problem.assert_close(weights, python_ddp["plain", size])
    problem.assert_close(weights, problem.train_in_python())


@pytest.mark.parametrize(("size", "transport"), [(2, "auto"), (3, "gloo")])
def test_unsynchronised_batch_norm_matches_python_ddp(size, transport, python_ddp, tmp_path):
    problem = Problem("batch_norm")
    weights = train(problem, tmp_path, size, transport, local_bn=1)
    problem.assert_close(weights, python_ddp["batch_norm", size])


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("size", SIZES)
def test_batch_norm_matches_one_process_on_the_joined_batch(size, transport, tmp_path):
    problem = Problem("batch_norm")
    problem.assert_close(train(problem, tmp_path, size, transport), problem.train_in_python())


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("size", "kind", "sharded", "clip"),
    [(2, "wide", 0, CLIP), (3, "wide", 1, CLIP), (4, "plain", 1, 0)],
)
def test_sharded_and_clipped_steps_match_one_process(
    size, kind, sharded, clip, transport, tmp_path
):
    problem = Problem(kind)
    weights = train(problem, tmp_path, size, transport, sharded=sharded, clip=clip)
    problem.assert_close(weights, problem.train_in_python(clip))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_runs_are_bit_identical_under_our_launcher_and_torchrun(transport, tmp_path):
    problem = Problem("wide")
    runs = []
    for launcher in torchrig_run, torchrun:
        (folder := tmp_path / launcher.__name__).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            runs.append(train(problem, folder, 3, transport, launcher))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_without_a_launcher_the_same_program_trains_alone(tmp_path):
    problem = Problem("wide")
    assert run(problem.command(tmp_path, sharded=1, clip=CLIP)).out == "transport=none\n"
    problem.assert_close(common_weights(tmp_path, 1), problem.train_in_python(CLIP))


def test_training_under_mpirun_matches_one_process():
    user, problem = as_mpi_user(), Problem("plain")
    with mpi_folder() as folder:
        command = problem.command(folder)
        for path in folder.iterdir():
            path.chmod(0o644)
        env = {"HOME": folder, "OMP_NUM_THREADS": 1}
        job = run([*user, *mpirun("localhost:3", command)], env, cwd=folder)
        assert "transport=shared memory\n" in job.out
        problem.assert_close(common_weights(folder, 3), problem.train_in_python())


if __name__ == "__main__":
    python_ddp_rank(Path(sys.argv[1]))
