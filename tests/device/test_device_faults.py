"""A collective that never ends on a device ends the job, though the host is not in it."""

import re
import signal

import pytest
from processes import Process, finish_all, free_port, rank_variables, scenario, together

SIMULATED = {"TORCHRIG_TEST_DEVICE": "simulated"}


def start(command, **env):
    port = free_port()
    return together(
        Process(command, rank_variables(rank, 2, port) | SIMULATED | {"LOCAL_RANK": rank} | env)
        for rank in range(2)
    )


@pytest.mark.parametrize("batch_norm", [0, 1])
def test_a_healthy_job_ends_cleanly(batch_norm):
    with start(scenario("fault", bn=batch_norm, device=1)) as ranks:
        finish_all(ranks)
    assert "finished on simulated:0" in ranks[0].out
    assert [rank.err for rank in ranks] == ["", ""]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("batch_norm", [0, 1])
def test_a_killed_rank_is_named(victim, batch_norm):
    with start(scenario("fault", steps=10**6, bn=batch_norm, device=1)) as ranks:
        for rank in ranks:
            rank.wait_for("ready")
        ranks.pop(victim).send(signal.SIGKILL)
        finish_all(ranks, status=1, timeout=15)
    assert re.search(rf"rank {victim}\b.*(has died|has ended)", ranks[0].err)


@pytest.mark.parametrize(("kind", "victim"), [("stuck", 1), ("stop", 0)])
def test_a_rank_that_misses_batch_norm_is_named_at_the_time_out(kind, victim):
    command = scenario("fault", kind=kind, rank=victim, bn=1, device=1)
    with start(command, TORCHRIG_TIMEOUT=2) as ranks:
        survivor = ranks[1 - victim]
        survivor.wait_for("ready")
        finish_all([survivor], status=1, timeout=12)
    assert re.search(rf"after 2 s in BatchNorm's forward pass.*: rank {victim}\b", survivor.err)


def test_a_rank_that_throws_does_not_wait_for_the_others():
    with start(scenario("fault", kind="throw", rank=1, bn=1, device=1)) as ranks:
        finish_all(ranks, status=1, timeout=30)
    assert "the user's own failure" in ranks[1].err
    assert "rank 1 has died" in ranks[0].err


def test_ranks_on_devices_without_a_backend_do_not_train_on_the_cpu_unasked(tmp_path):
    with start(scenario("fault", device=1), TORCHRIG_TEST_WITHOUT_BACKEND=1) as ranks:
        finish_all(ranks, status=1)
    assert any("several ranks on them need NCCL" in rank.err for rank in ranks)
    asks_for_the_cpu = scenario("job", dir=tmp_path, stop_after=1)
    with start(asks_for_the_cpu, TORCHRIG_TEST_WITHOUT_BACKEND=1) as ranks:
        finish_all(ranks)
