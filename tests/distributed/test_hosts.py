"""Jobs on two hosts, which are network namespaces joined by one cable and nothing else."""

import contextlib
import os
import re
import shutil
import signal

import pytest
import torch
from processes import (
    Process,
    finish_all,
    rank_variables,
    run,
    scenario,
    together,
    torchrun,
    wait_until,
)
from test_python_ddp import CLIP, Problem, common_weights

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

    def start(self, host, command, env):
        return Process(["ip", "netns", "exec", self.names[host], *command], env)

    def torchrun(self, sizes, command):
        """Runs one torchrun on each host, and returns the output of the first."""

        def agent(host, size):
            nodes = ["--nnodes=2", f"--node-rank={host}"]
            words = torchrun(size, command, *nodes, address=ADDRESSES[0], port=PORT)
            return self.start(host, words, {"OMP_NUM_THREADS": 1})

        with together(agent(host, size) for host, size in enumerate(sizes)) as agents:
            finish_all(agents)
        return agents[0].out

    def start_ranks(self, command, env=None):
        """Two ranks on each host, with no launcher."""

        def start(rank):
            place = {"MASTER_ADDR": ADDRESSES[0], "LOCAL_RANK": rank % 2}
            return self.start(
                rank // 2, command, rank_variables(rank, 4, PORT) | place | (env or {})
            )

        return together(map(start, range(4)))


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
        ((2, 2), "wide", {"sharded": 1, "clip": CLIP}),
    ],
    ids=["2+2 BatchNorm", "2+1", "2+2 sharded"],
)
def test_training_under_torchrun_matches_one_process(hosts, sizes, kind, options, tmp_path):
    problem = Problem(kind)
    output = hosts.torchrun(sizes, problem.command(tmp_path, **options))
    assert output == f"transport={TWO_LEVELS}\n"
    expected = problem.train_in_python(options.get("clip", 0))
    problem.assert_close(common_weights(tmp_path, sum(sizes)), expected)


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_compressed_gradients_give_close_but_not_equal_weights(hosts, transport, tmp_path):
    problem = Problem("plain")
    command = problem.command(tmp_path, compress=1)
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


@pytest.mark.parametrize(
    ("victim", "fault", "cause"),
    [
        (None, None, "link.* is cut|cut off"),
        (0, signal.SIGKILL, r"rank 0\b.*(has died|has ended)"),
        (3, signal.SIGSTOP, r"rank 3 did not arrive.*stopped|a rank was stopped"),
    ],
    ids=["link cut", "rank 0 killed", "rank 3 stopped"],
)
def test_a_fault_is_named_in_time_and_the_job_resumes(
    hosts, unbroken, victim, fault, cause, tmp_path
):
    command = job(tmp_path, epochs=6, delay_ms=100)
    with hosts.start_ranks(command, {"TORCHRIG_TIMEOUT": TIMEOUT_SECONDS}) as ranks:
        ranks[0].wait_for("started")
        wait_until(lambda: any(tmp_path.glob("checkpoints/checkpoint-*")), "a checkpoint")
        try:
            if victim is None:
                hosts.set_link("down")
            else:
                ranks.pop(victim).send(fault)
            finish_all(ranks, status=1, timeout=TIMEOUT_SECONDS + NOTICE_SECONDS)
        finally:
            hosts.set_link("up")
    with hosts.start_ranks(job(tmp_path, epochs=6)) as resumed:
        finish_all(resumed)
    assert re.match("started step=[1-9]", resumed[0].out)
    assert (tmp_path / "out.safetensors").read_bytes() == unbroken
    for rank in ranks:
        assert re.search(cause, rank.err), "\n".join(map(repr, ranks))
