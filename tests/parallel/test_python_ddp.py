"""Training on several ranks, against Python's DDP and against one process on the joined batch."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from problems import CLIP, Problem, common_weights
from processes import (
    TRANSPORTS,
    as_mpi_user,
    finish_all,
    mpi_folder,
    mpirun,
    run,
    start_ranks,
    torchrig_run,
    torchrun,
)

SIZES = [2, 3, 4]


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


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_teams_have_the_bits_of_two_separate_jobs(transport, tmp_path):
    env = {"TORCHRIG_TRANSPORT": transport, "OMP_NUM_THREADS": 1}
    folders = [tmp_path / "0", tmp_path / "1"]
    separate = []
    for folder, kind in zip(folders, ["batch_norm", "wide"], strict=True):
        folder.mkdir()
        run(torchrig_run(2, Problem(kind).command(folder, sharded=1, clip=CLIP)), env)
        separate.append(common_weights(folder, 2))
        for file in folder.glob("rank*"):
            file.unlink()
    command = [
        str(word).replace(str(folders[1]), f"{tmp_path}/COLOR")
        for word in Problem("wide").command(folders[1], sharded=1, clip=CLIP, teams=2)
    ]
    run(torchrig_run(4, command), env)
    torch.testing.assert_close([common_weights(f, 2) for f in folders], separate, rtol=0, atol=0)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_module_that_python_scripted_is_loaded_into_and_trained(transport, tmp_path):
    problem = Problem("batch_norm")
    blank = problem.model()
    for parameter in blank.parameters():
        parameter.detach().zero_()
    torch.jit.script(blank).save(script := tmp_path / "script.pt")
    command = problem.command(tmp_path, "train_script", script=script)
    run(torchrig_run(2, command), {"TORCHRIG_TRANSPORT": transport})
    problem.assert_close(common_weights(tmp_path, 2), problem.train_in_python())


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
