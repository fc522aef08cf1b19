"""Jobs under a real SLURM and a real MPICH."""

import re
import shutil
import signal
from pathlib import Path

import pytest
from problems import Problem, common_weights
from processes import Process, finish_all, run, scenario, together, wait_until
from slurm import start_slurm

SBATCH_SCRIPT = Path(__file__).parents[2] / "examples/cluster/train.sbatch"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with start_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def mpiexec():
    if not shutil.which("mpiexec.hydra"):
        pytest.skip("needs MPICH's mpiexec.hydra")
    return [
        "mpiexec.hydra",
        "-launcher",
        "fork",
        "-hosts",
        "127.0.0.1",
        "-genv",
        "OMP_NUM_THREADS",
        "1",
    ]


@pytest.fixture(params=["slurm", "mpiexec"])
def launch(request):
    """Starts a command on some ranks."""
    launcher = request.getfixturevalue(request.param)
    if request.param == "slurm":
        return lambda size, command: launcher.start("srun", "-n", size, *command)
    return lambda size, command: Process([*launcher, "-n", size, *command])


def resumable(folder, name, **options):
    out = folder / f"{name}.safetensors"
    return scenario("job", dir=folder / name, out=out, every=1000, **options)


def assert_same_result(folder):
    run(["torchrig", "diff", folder / "unbroken.safetensors", folder / "broken.safetensors"])


def test_training_matches_one_process(launch, tmp_path):
    problem = Problem("batch_norm")
    with launch(2, problem.command(tmp_path)) as job:
        finish_all([job])
    assert "transport=shared memory" in job.out
    problem.assert_close(common_weights(tmp_path, 2), problem.train_in_python())


def test_two_jobs_on_one_host_stay_apart(launch):
    with together(launch(2, scenario("fault", steps=40, delay_ms=50)) for _ in range(2)) as jobs:
        finish_all(jobs)
    assert [job.out.count("finished") for job in jobs] == [1, 1]


def test_a_killed_rank_ends_the_job(launch):
    with launch(3, scenario("fault", kind="die", rank=2)) as job:
        job.finish(30)
    assert job.status != 0
    assert job.out.count("ready") == 3
    assert "finished" not in job.out


def test_under_slurm_the_others_name_a_killed_rank(slurm):
    job = slurm.run("srun", "-n", 3, *scenario("fault", kind="die", rank=2), status=None)
    assert len(re.findall(r"rank 2\b.*has died", job.err)) == 2


@pytest.mark.parametrize(
    "stop",
    [["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]],
    ids=["preempted", "near the time limit"],
)
def test_a_requeued_job_resumes_exactly(slurm, tmp_path, stop):
    slurm.run("sbatch", "--wait", SBATCH_SCRIPT, *resumable(tmp_path, "unbroken"))
    log = tmp_path / "log"
    log.touch()
    command = resumable(tmp_path, "broken", delay_ms=200, verbose=1)
    job = slurm.run("sbatch", "--parsable", f"--output={log}", SBATCH_SCRIPT, *command).out.strip()
    wait_until(lambda: log.read_text().count("seen") >= 6, "three steps")
    slurm.run(*stop, job)
    wait_until(lambda: "finished" in log.read_text(), "the second run")
    stopped_at = re.search(r"terminated step=(\d+)", log.read_text())[1]
    assert re.findall(r"started step=(\d+)", log.read_text()) == ["0", stopped_at]
    assert_same_result(tmp_path)


def test_a_job_under_mpich_resumes_exactly_after_sigterm(mpiexec, tmp_path):
    run([*mpiexec, "-n", 2, *resumable(tmp_path, "unbroken")])
    command = [*mpiexec, "-n", 2, *resumable(tmp_path, "broken", delay_ms=100, verbose=1)]
    with Process(command) as job:
        job.wait_for("seen", 6)
        job.send(signal.SIGTERM)
        job.finish(30)
    stopped_at = re.search(r"terminated step=(\d+)", job.out)[1]
    assert f"started step={stopped_at}\n" in run(command).out
    assert_same_result(tmp_path)
