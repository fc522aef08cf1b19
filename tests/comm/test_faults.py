"""Each fault ends the job in time, and every surviving rank names the cause."""

import re
import signal
import socket
import time
from pathlib import Path

import pytest
from processes import (
    TRANSPORTS,
    Process,
    finish_all,
    free_port,
    rank_variables,
    run,
    scenario,
    start_ranks,
    together,
    wait_until,
)

NOTICE_SECONDS = 10
TIMEOUT_SECONDS = 2
IMPATIENT = {"TORCHRIG_TIMEOUT": TIMEOUT_SECONDS}


@pytest.fixture(params=TRANSPORTS)
def transport(request, monkeypatch):
    monkeypatch.setenv("TORCHRIG_TRANSPORT", request.param)


on_both_transports = pytest.mark.usefixtures("transport")


def wait_until_training(ranks):
    for rank in ranks:
        rank.wait_for("ready")


def assert_all_fail(ranks, *causes, within=NOTICE_SECONDS):
    finish_all(ranks, status=1, timeout=within)
    for rank in ranks:
        for cause in causes:
            assert re.search(cause, rank.err), repr(rank)


@on_both_transports
@pytest.mark.parametrize(("victim", "batch_norm"), [(0, 0), (2, 1)])
def test_a_killed_rank_fails_its_peers_within_ten_seconds(victim, batch_norm):
    with start_ranks(3, scenario("fault", steps=10**6, bn=batch_norm)) as ranks:
        wait_until_training(ranks)
        ranks.pop(victim).send(signal.SIGKILL)
        assert_all_fail(ranks, rf"rank {victim}\b.*(has died|has ended)")


def test_only_gloos_threads_are_safe_from_a_broken_pipe():
    """Whether a write meets a dead rank's socket is a matter of chance, so this reads the masks."""
    with start_ranks(2, scenario("fault", steps=10**6), {"TORCHRIG_TRANSPORT": "gloo"}) as ranks:
        wait_until_training(ranks)
        threads = [path.read_text() for path in Path(f"/proc/{ranks[1].pid}/task").glob("*/status")]

    def blocking(name):
        masks = [re.search(r"SigBlk:\s*(\w+)", text)[1] for text in threads if re.match(name, text)]
        return {bool(int(mask, 16) >> (signal.SIGPIPE - 1) & 1) for mask in masks}

    assert blocking("Name:.*gloo") == {True}
    assert False in blocking("Name:.*scenario")


@on_both_transports
@pytest.mark.parametrize(("kind", "victim"), [("stop", 0), ("stop", 1), ("stuck", 2)])
def test_a_stopped_or_stuck_rank_is_named_at_the_time_out(kind, victim):
    with start_ranks(3, scenario("fault", kind=kind, rank=victim), IMPATIENT) as ranks:
        wait_until_training(ranks)
        del ranks[victim]
        cause = rf": rank {victim}\b.*{'stuck' if kind == 'stuck' else 'stopped'}"
        assert_all_fail(ranks, cause, within=TIMEOUT_SECONDS + NOTICE_SECONDS)


@on_both_transports
def test_a_rank_that_finishes_early_is_named_long_before_the_time_out():
    with start_ranks(3, scenario("fault", kind="early", rank=1)) as ranks:
        wait_until_training(ranks)
        del ranks[1]
        assert_all_fail(ranks, r"rank 1\b.*ran out of batches")


@on_both_transports
@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("barrier", ["rank 1 is in barrier", "gradient"]),
        ("all_reduce", [r"rank 1 is in all_reduce \(sum\) of 3 float32", "gradient"]),
        ("size", [r"rank 1 is in all_reduce \(sum\) of 7 float32", "of 3 float32"]),
    ],
)
def test_ranks_in_different_collectives_name_both(kind, calls):
    with start_ranks(3, scenario("fault", kind=kind, rank=1)) as ranks:
        wait_until_training(ranks)
        assert_all_fail(ranks, "different collectives", *calls)


@on_both_transports
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("die", r"rank 3\b.*has died"),
        ("stuck", r": rank 3\b.*stuck"),
        ("barrier", "rank 3 is in barrier"),
    ],
)
def test_a_team_names_its_fault_in_the_worlds_numbers_and_the_other_team_finishes(kind, cause):
    command = scenario("fault", kind=kind, rank=3, teams=2)
    with start_ranks(4, command, {"TORCHRIG_TIMEOUT": 5} if kind == "stuck" else {}) as ranks:
        wait_until_training(ranks)
        assert_all_fail([ranks[1]], cause, within=5 + NOTICE_SECONDS)
        finish_all([ranks[0], ranks[2]])


def test_a_message_that_never_comes_names_the_sender():
    with start_ranks(2, scenario("fault", kind="receive", rank=1), IMPATIENT) as ranks:
        wait_until_training(ranks)
        cause = "in receive of 3 float32 values: rank 0 "
        assert_all_fail([ranks[1]], cause, within=TIMEOUT_SECONDS + NOTICE_SECONDS)


@on_both_transports
def test_different_models_name_the_first_differing_parameter():
    with start_ranks(3, scenario("fault", kind="model", rank=2)) as ranks:
        cause = r'models differ: .*"1.weight" \[4, 4\].*rank 2 has .*"1.weight" \[5, 4\]'
        assert_all_fail(ranks, cause, within=30)


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_starter_is_waited_for(late):
    port = free_port()
    with Process(scenario("fault"), rank_variables(1 - late, 2, port)) as early:
        time.sleep(2)
        run(scenario("fault"), rank_variables(late, 2, port))
        finish_all([early])


def test_a_long_wait_at_the_start_says_what_it_is_for():
    with Process(scenario("fault"), rank_variables(0, 3, free_port())) as alone:
        wait_until(
            lambda: "is waiting for ranks 1, 2. It gives up within 600 s" in alone.err, "a notice"
        )
        assert alone.status is None


@pytest.mark.parametrize(
    ("present", "cause"),
    [([0, 2], "ranks 1, 3 did not join within 2 s"), ([1], "could not reach rank 0 at 127.0.0.1")],
)
def test_ranks_that_never_start_are_named(present, cause):
    port = free_port()
    environments = [rank_variables(rank, 4, port) | IMPATIENT for rank in present]
    with together(Process(scenario("fault"), env) for env in environments) as ranks:
        assert_all_fail(ranks, cause, within=TIMEOUT_SECONDS + NOTICE_SECONDS)


@pytest.mark.parametrize(
    ("rank", "cause"), [(0, "Address already in use"), (1, "another program uses that MASTER_PORT")]
)
def test_a_port_in_use_is_named(rank, cause):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        port = other_program.getsockname()[1]
        with Process(scenario("fault"), rank_variables(rank, 2, port) | IMPATIENT) as process:
            assert_all_fail([process], cause, str(port), within=TIMEOUT_SECONDS + NOTICE_SECONDS)
