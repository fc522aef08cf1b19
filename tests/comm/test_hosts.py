"""Jobs on two hosts, which are network namespaces joined by one cable and nothing else."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from problems import CLIP, Problem, common_weights
from processes import (
    Process,
    as_mpi_user,
    finish_all,
    mpi_folder,
    mpirun,
    rank_variables,
    run,
    scenario,
    state_and_parent,
    together,
    torchrun,
    wait_until,
)

ADDRESSES = ["10.213.0.1", "10.213.0.2"]
PORT = 29500
TWO_LEVELS = "shared memory within hosts, Gloo between them"
TIMEOUT_SECONDS = 3
NOTICE_SECONDS = 10


class Hosts:
    def __init__(self):
        self.names = [f"torchrig-test-{os.getpid()}-{host}" for host in range(2)]

    def ip(self, host, *words):
        run(["ip", "-n", self.names[host], *words])

    def set_link(self, state):
        self.ip(1, "link", "set", "cable", state)
        if state == "up":
            for host in range(2):
                self.ip(host, "neighbour", "flush", "dev", "cable")

    def start(self, host, command, env=None, **options):
        return Process(["ip", "netns", "exec", self.names[host], *command], env, **options)

    def processes(self):
        return [
            pid for name in self.names for pid in run(["ip", "netns", "pids", name]).out.split()
        ]

    def start_torchrun(self, sizes, command, env=None):
        """One torchrun on each host."""

        def agent(host, size):
            nodes = ["--nnodes=2", f"--node-rank={host}"]
            words = torchrun(size, command, *nodes, address=ADDRESSES[0], port=PORT)
            return self.start(host, words, {"OMP_NUM_THREADS": 1} | (env or {}))

        return together(agent(host, size) for host, size in enumerate(sizes))

    def torchrun(self, sizes, command):
        """Returns the output of the first host."""
        with self.start_torchrun(sizes, command) as agents:
            finish_all(agents)
        return agents[0].out

    def start_ranks(self, command, env=None, ranks=range(4)):
        """Two ranks on each host, with no launcher."""

        def start(rank):
            place = {"MASTER_ADDR": ADDRESSES[0], "LOCAL_RANK": rank % 2}
            return self.start(
                rank // 2, command, rank_variables(rank, 4, PORT) | place | (env or {})
            )

        return together(map(start, ranks))


@pytest.fixture(scope="module")
def hosts():
    if not shutil.which("ip"):
        pytest.skip("needs the ip command, from iproute2")

    def set_up_or_skip(*command):
        if (result := run(command, status=None)).status != 0:
            pytest.skip(f"cannot make network namespaces with a veth pair: {result.err.strip()}")

    hosts = Hosts()
    with contextlib.ExitStack() as stack:
        for name in hosts.names:
            set_up_or_skip("ip", "netns", "add", name)
            stack.callback(run, ["ip", "netns", "delete", name])
        ends = [["name", "cable", "netns", name] for name in hosts.names]
        set_up_or_skip("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for host, address in enumerate(ADDRESSES):
            hosts.ip(host, "address", "add", f"{address}/30", "dev", "cable")
            for device in "lo", "cable":
                hosts.ip(host, "link", "set", device, "up")
        yield hosts


@pytest.mark.parametrize(
    ("sizes", "kind", "options"),
    [
        ((2, 2), "batch_norm", {}),
        ((2, 1), "wide", {}),
        ((2, 2), "wider", {"sharded": 1, "clip": CLIP}),
        ((2, 1), "wide", {"sharded": 1, "teams": 1}),
        ((2, 1), "wider", {"fully": 1, "clip": CLIP}),
        ((2, 2), "batch_norm", {"fully": 1}),
        ((2, 2), "wide", {"fully": 1, "replicas": 2, "clip": CLIP}),
    ],
    ids=[
        *("2+2 BatchNorm", "2+1", "2+2 sharded", "2+1 sharded in a team"),
        *("2+1 fully sharded", "2+2 fully sharded", "fully sharded within each host"),
    ],
)
def test_training_under_torchrun_matches_one_process(hosts, sizes, kind, options, tmp_path):
    problem = Problem(kind)
    output = hosts.torchrun(sizes, problem.command(tmp_path, **options))
    assert output == f"transport={TWO_LEVELS}\n"
    expected = problem.train_in_python(options.get("clip", 0))
    problem.assert_close(common_weights(tmp_path, sum(sizes)), expected)


def test_without_local_ranks_the_ranks_of_each_host_count_from_zero(hosts):
    """As Kubernetes' operators start them."""
    place = {"MASTER_ADDR": ADDRESSES[0]}
    with together(
        hosts.start(host, scenario("info"), rank_variables(rank, 4, PORT) | place)
        for rank, host in enumerate([0, 1, 0, 0])
    ) as ranks:
        finish_all(ranks)
    assert [re.search(r"local_rank=(\d)", rank.out)[1] for rank in ranks] == list("0012")


def test_training_under_mpirun_matches_one_process(hosts):
    user, problem = as_mpi_user(), Problem("batch_norm")
    with mpi_folder() as folder:
        # In place of ssh, mpirun's agent hands its command to a shell on the second host.
        os.mkfifo(folder / "commands")
        (folder / "agent").write_text('#!/bin/sh\nshift\necho "$*" >commands\n')
        command = problem.command(folder)
        for path in folder.iterdir():
            path.chmod(0o777)
        renamed = ["unshare", "--uts", "sh", "-c", 'hostname second && exec "$@"', "-"]
        options = ["--mca", "plm_ssh_agent", folder / "agent", "-x", f"MASTER_ADDR={ADDRESSES[0]}"]
        job = mpirun(",".join(f"{address}:2" for address in ADDRESSES), command, *options)
        env = {"HOME": folder, "OMP_NUM_THREADS": 1}
        with (
            hosts.start(1, [*renamed, *user, "sh", "commands"], env, cwd=folder),
            hosts.start(0, [*user, *job], env, cwd=folder) as launcher,
        ):
            finish_all([launcher])
        assert f"transport={TWO_LEVELS}\n" in launcher.out
        problem.assert_close(common_weights(folder, 4), problem.train_in_python())


@pytest.mark.parametrize(
    "mode", [{}, {"sharded": 1}, {"fully": 1, "replicas": 2}], ids=["DDP", "sharded", "fully"]
)
@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_compressed_gradients_give_close_but_not_equal_weights(hosts, transport, mode, tmp_path):
    problem = Problem("plain")
    command = problem.command(tmp_path, compress=1, **mode)
    with hosts.start_ranks(command, {"TORCHRIG_TRANSPORT": transport}) as ranks:
        finish_all(ranks)
    expected = problem.train_in_python()

    def distance(weights):
        return torch.cat([(weights[name] - expected[name]).flatten() for name in expected]).norm()

    error = distance(common_weights(tmp_path, 4)) / distance(problem.model().state_dict())
    assert 1e-4 < error < 0.05


def job(folder, **options):
    return scenario("job", dir=folder / "checkpoints", out=folder / "out.safetensors", **options)


@pytest.fixture(scope="module")
def unbroken(hosts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with hosts.start_ranks(job(folder, epochs=6)) as ranks:
        finish_all(ranks)
    return (folder / "out.safetensors").read_bytes()


@pytest.fixture
def fault_env(tmp_path):
    (tmp_path / "shm").mkdir()
    return {"TORCHRIG_TIMEOUT": TIMEOUT_SECONDS, "TORCHRIG_SHM_DIR": tmp_path / "shm"}


def wait_for_a_checkpoint(folder):
    wait_until(lambda: any(folder.glob("checkpoints/checkpoint-*")), "a checkpoint")


def assert_named(ranks, cause):
    for rank in ranks:
        assert re.search(cause, rank.err), "\n".join(map(repr, ranks))


def assert_clean_and_resumes(hosts, folder, unbroken):
    wait_until(lambda: not hosts.processes(), "the job's processes to end", NOTICE_SECONDS)
    assert list((folder / "shm").iterdir()) == []
    with hosts.start_ranks(job(folder, epochs=6)) as resumed:
        finish_all(resumed)
    assert re.match("started step=[1-9]", resumed[0].out)
    assert (folder / "out.safetensors").read_bytes() == unbroken
    left = [path.name for path in (folder / "checkpoints").iterdir() if path.is_dir()]
    assert [bool(re.fullmatch(r"checkpoint-\d+", name)) for name in left] == [True, True]


@pytest.mark.parametrize(
    ("victim", "fault", "cause"),
    [
        (None, None, "link.* is cut|cut off"),
        (0, signal.SIGKILL, r"rank 0\b.*(has died|has ended)"),
        (3, signal.SIGKILL, r"rank 3\b.*(has died|has ended)"),
        (3, signal.SIGSTOP, r"rank 3 did not arrive.*stopped|a rank was stopped"),
    ],
    ids=["link cut", "rank 0 killed", "rank 3 killed", "rank 3 stopped"],
)
def test_a_fault_is_named_in_time_and_the_job_resumes(
    hosts, unbroken, victim, fault, cause, fault_env, tmp_path
):
    with hosts.start_ranks(job(tmp_path, epochs=6, delay_ms=100), fault_env) as ranks:
        ranks[0].wait_for("started")
        wait_for_a_checkpoint(tmp_path)
        try:
            if victim is None:
                hosts.set_link("down")
            else:
                ranks.pop(victim).send(fault)
            finish_all(ranks, status=1, timeout=TIMEOUT_SECONDS + NOTICE_SECONDS)
        finally:
            hosts.set_link("up")
    assert_named(ranks, cause)
    assert_clean_and_resumes(hosts, tmp_path, unbroken)


def test_a_stray_collective_and_failed_starts_are_named_and_the_job_resumes(
    hosts, unbroken, fault_env, tmp_path
):
    with hosts.start_ranks(job(tmp_path, epochs=6, stray_at=9), fault_env) as ranks:
        finish_all(ranks, status=1)
    assert_named(ranks, "different collectives.*rank 3 is in barrier")

    with hosts.start_ranks(job(tmp_path, epochs=6), fault_env, ranks=range(3)) as ranks:
        finish_all(ranks, status=1)
    assert_named(ranks, "rank 3 did not join")

    listen = (
        f"import socket; s = socket.create_server(('', {PORT})); print('up', flush=True); input()"
    )
    with hosts.start(0, [sys.executable, "-c", listen], stdin=subprocess.PIPE) as other_program:
        other_program.wait_for("up")
        with hosts.start_ranks(job(tmp_path, epochs=6), fault_env) as ranks:
            finish_all(ranks, status=1)
    assert_named(ranks, "Address already in use|another program uses that MASTER_PORT")
    assert_clean_and_resumes(hosts, tmp_path, unbroken)


def test_a_death_under_torchrun_ends_both_hosts_and_the_job_resumes(
    hosts, unbroken, fault_env, tmp_path
):
    env = fault_env | {"TORCHRIG_TIMEOUT": 60}
    with hosts.start_torchrun((2, 2), job(tmp_path, epochs=6, crash_at=9), env) as agents:
        finish_all(agents, status=1)
    assert re.search(r"ranks? (2, )?3 has died", agents[0].err), repr(agents[0])
    assert_clean_and_resumes(hosts, tmp_path, unbroken)


def test_a_host_name_may_resolve_late_and_need_not_resolve_later(hosts, tmp_path):
    names = tmp_path / "hosts"
    names.write_text("")
    own_names = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" /etc/hosts && exec "$@"',
        names,
    ]
    command = [*own_names, *scenario("fault", kind="stop", rank=3, delay_ms=500)]
    env = {"MASTER_ADDR": "first.test", "TORCHRIG_TIMEOUT": 20}
    with hosts.start_ranks(command, env) as ranks:
        wait_until(lambda: 'cannot resolve "first.test"' in ranks[3].err, "a notice")
        names.write_text(f"{ADDRESSES[0]} first.test\n")
        for rank in ranks:
            rank.wait_for("ready")
        names.write_text("")
        wait_until(lambda: state_and_parent(ranks[3].pid)[0] == "T", "rank 3 to stop")
        time.sleep(3)  # Long enough for the others to ask the store who is missing.
        ranks[3].send(signal.SIGCONT)
        finish_all(ranks)
