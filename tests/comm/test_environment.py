"""How a rank reads its launcher's variables, and when it falls back to Gloo."""

import os
import re

import pytest
from processes import (
    Process,
    finish_all,
    free_port,
    on_tmpfs,
    rank_variables,
    run,
    scenario,
    together,
    torchrig_run,
)

INFO = scenario("info")
TORCHRUN = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29400"
SLURM = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=77 SLURM_STEP_ID=0"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"


def variables(text):
    return dict(word.split("=") for word in text.split())


def job_seen_by_doctor(text, status=0):
    """The doctor only prints the address. Its self-test meets on loopback."""
    report = run(["torchrig", "doctor"], variables(text), status).out
    assert re.search("self-test: +passed", report)
    return re.search("job: +(.*)", report)[1]


def assert_one_job(environments):
    with together(Process(INFO, env) for env in environments) as ranks:
        finish_all(ranks)
    for rank, process in enumerate(ranks):
        expected = (
            rf"rank={rank} size=2 local_rank={rank} threads=\d+ sum=3 transport=shared memory"
        )
        assert re.match(expected, process.out)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "RANK=0 WORLD_SIZE=1",
        "RANK= WORLD_SIZE=",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 ENVIRONMENT=BATCH",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_STEP_ID=4294967290",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1",
        "PALS_RANKID=3 RANK=0 WORLD_SIZE=1",
    ],
    ids=["nothing", "one rank", "empty", "sbatch script", "salloc shell", "one task", "apart"],
)
def test_outside_a_job_the_world_is_of_one(text):
    assert re.match("rank=0 size=1 .* sum=1 transport=none", run(INFO, variables(text)).out)


def test_mpich_on_several_hosts_of_a_slurm_job_meets_on_the_first():
    job = job_seen_by_doctor(f"{SLURM} {MPICH} SLURM_STEP_NODELIST=127.0.0.[1-2]")
    assert "MPICH, rank 3 of 4, local rank 1, meeting at 127.0.0.1:" in job


def test_ranks_meet_by_slurms_variables():
    common = f"SLURM_NTASKS=2 SLURM_JOB_ID={os.getpid()} SLURM_STEP_ID=0"
    hosts = "SLURM_STEP_NODELIST=127.0.0.[1-2]"
    assert_one_job(
        variables(f"{common} {hosts} SLURM_PROCID={rank} SLURM_LOCALID={rank}") for rank in (0, 1)
    )


def test_ranks_meet_by_open_mpis_variables():
    common = f"OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=job{os.getpid()}"
    assert_one_job(
        variables(f"{common} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_LOCAL_RANK={rank}")
        for rank in (0, 1)
    )


def test_torchruns_variables_win_inside_a_slurm_job():
    port = free_port()
    outer = variables(f"{SLURM} SLURM_NODELIST=localhost MASTER_ADDR=localhost")
    assert_one_job(rank_variables(rank, 2, port) | outer for rank in (0, 1))


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("node[01-04,07]", "node01"),
        ("login,node[1-3]", "login"),
        ("rack[2-3]-n[009,011].ib,other", "rack2-n009.ib"),
    ],
)
def test_slurm_ranks_meet_on_the_steps_first_host(hosts, first):
    job = job_seen_by_doctor(f"{SLURM} SLURM_JOB_NODELIST=wider SLURM_STEP_NODELIST={hosts}")
    assert f"SLURM, rank 5 of 8, local rank 1, meeting at {first}:" in job


def test_slurm_steps_have_their_own_sizes_and_ports():
    pattern = r"rank 5 of (\d+), .*:(\d+)"
    job = f"{SLURM} SLURM_NODELIST=localhost"
    first = re.search(pattern, job_seen_by_doctor(job))
    second = re.search(pattern, job_seen_by_doctor(f"{job} SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=6"))
    assert (first[1], second[1]) == ("8", "6")
    assert first[2] != second[2]


@pytest.mark.parametrize(
    ("text", "job"),
    [
        (f"{SLURM} WORLD_SIZE=8", "SLURM, rank 5 of 8"),
        (f"{OPEN_MPI} WORLD_SIZE=4", "MPI, rank 3 of 4"),
        (f"{MPICH} WORLD_SIZE=4 I_MPI_HYDRA_UUID=7", "MPICH, rank 3 of 4, local rank 1"),
        (f"{SLURM} PMI_RANK=5 PMI_SIZE=8", "SLURM, rank 5 of 8"),
        (f"{SLURM} {MPICH} MASTER_PORT=1234", "MPICH, rank 3 of 4"),
    ],
)
def test_a_script_may_export_the_size_and_leave_the_rank_to_its_launcher(text, job):
    assert job in job_seen_by_doctor(f"{text} MASTER_ADDR=127.0.0.1")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SLURM_STEP_ID=0 SLURM_NTASKS=3 SLURM_PROCID=2", "device=simulated:0"),
        ("SLURM_STEP_ID=0 SLURM_NTASKS=1 SLURM_PROCID=0", "is 2, but this host has 2 devices"),
    ],
    ids=["srun made the ranks", "torchrun within srun"],
)
def test_under_srun_a_rank_may_see_fewer_devices_than_its_host_has(text, expected):
    """The local rank of the last of three ranks is past the simulated device's two indices."""
    port = free_port()
    common = variables(f"{text} TORCHRIG_TEST_DEVICE=simulated")
    environments = [
        rank_variables(rank, 3, port) | common | {"LOCAL_RANK": rank} for rank in range(3)
    ]
    with together(Process(INFO, env) for env in environments) as ranks:
        last = ranks[2].finish(30)
    assert expected in last.out + last.err


def test_master_variables_give_open_mpi_its_meeting_place():
    job = job_seen_by_doctor(f"{OPEN_MPI} MASTER_ADDR=127.0.0.9 MASTER_PORT=1234")
    assert "Open MPI, rank 3 of 4, local rank 1, meeting at 127.0.0.9:1234" in job


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "from Flux"),
        (f"{SLURM} SLURM_NODELIST=node[01-04", 'SLURM_NODELIST is "node[01-04"'),
    ],
)
def test_doctor_reports_bad_variables(text, complaint):
    assert complaint in job_seen_by_doctor(text, status=1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("RANK=0", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        (f"{TORCHRUN} MASTER_ADDR= LOCAL_RANK=1", "MASTER_ADDR is not set"),
        (f"{TORCHRUN} MASTER_PORT=", "MASTER_PORT is not set"),
        (f"{TORCHRUN} MASTER_PORT=65536", 'MASTER_PORT is "65536"'),
        (f"{TORCHRUN} RANK=1x", 'RANK is "1x"'),
        (f"{TORCHRUN} RANK=-1", 'RANK is "-1"'),
        (f"{TORCHRUN} WORLD_SIZE={10**30}", f'WORLD_SIZE is "{10**30}"'),
        (f"{TORCHRUN} RANK=2", "RANK is 2, which contradicts WORLD_SIZE=2"),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=1", "LOCAL_RANK is 1, which contradicts LOCAL_WORLD_SIZE=1"),
        (f"{TORCHRUN} TORCHRIG_TRANSPORT=shm", 'TORCHRIG_TRANSPORT is "shm"'),
        (f"{TORCHRUN} TORCHRIG_TIMEOUT=soon", 'TORCHRIG_TIMEOUT is "soon"'),
        (f"{SLURM} SLURM_NTASKS=4", "SLURM_PROCID is 5, which contradicts SLURM_NTASKS=4"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2", "MASTER_ADDR is not set"),
        (f"{MPICH} MASTER_ADDR=127.0.0.1", "MASTER_PORT is not set"),
        ("PMI_RANK=1", "PMI_SIZE is not set"),
        ("PALS_RANKID=1", "Cray PALS (PALS_RANKID=1), which torchrig cannot join"),
        ("MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=0", "RANK=$MV2_COMM_WORLD_RANK"),
    ],
    ids=lambda text: text.split()[-1],
)
def test_a_bad_variable_is_named(text, complaint):
    port = {"MASTER_PORT": free_port()} if text.count("MASTER_PORT") == 1 else {}
    assert complaint in run(INFO, variables(text) | port, status=1, timeout=30).err


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"WORLD_SIZE": 3}, r"WORLD_SIZE is \d on rank \d, but \d on rank \d"),
        ({"TORCHRIG_TRANSPORT": "gloo"}, "rank 1 uses cpu without shared memory"),
    ],
)
def test_ranks_that_contradict_each_other_all_say_so(change, complaint):
    port = free_port()
    environments = [rank_variables(0, 2, port), rank_variables(1, 2, port) | change]
    with together(Process(scenario("fault"), env) for env in environments) as ranks:
        finish_all(ranks, status=1, timeout=30)
    for rank in ranks:
        assert re.search(complaint, rank.err)


def test_missing_shared_memory_falls_back_to_gloo_and_says_so_once(tmp_path):
    job = run(torchrig_run(3, INFO), {"TORCHRIG_SHM_DIR": tmp_path / "missing"})
    assert job.out.count("sum=6 transport=Gloo") == 3
    assert job.err.count("Falling back from shared memory to Gloo") == 1
    assert str(tmp_path / "missing") in job.err


def test_asking_for_gloo_silences_the_fallback(tmp_path):
    env = {"TORCHRIG_SHM_DIR": tmp_path / "missing", "TORCHRIG_TRANSPORT": "gloo"}
    assert "Falling back" not in run(torchrig_run(2, INFO), env).err


@pytest.mark.parametrize(("space", "fallbacks"), [("64k", 1), ("64m", 0)])
def test_training_works_in_any_amount_of_shared_memory(space, fallbacks, tmp_path):
    command = on_tmpfs(tmp_path, space, torchrig_run(4, scenario("fault", bn=1)))
    job = run(command, {"TORCHRIG_SHM_DIR": tmp_path})
    assert "finished" in job.out
    assert job.err.count("Falling back from shared memory to Gloo") == fallbacks
