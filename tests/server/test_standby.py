"""Workers that crash, hang or are killed, and a server that is."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import is_alive, wait_until
from serving import (
    CRASH,
    WRITE,
    Lambda,
    Served,
    answer_on,
    assert_gives,
    mlp,
    output_in,
    put,
    put_faulty,
    sleeping,
)
from storm import Storm


def counting(net, x):
    net.total.add_(1)
    return x * 0 + net.total


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed in (0, 1):
        put(mlp(seed), folder / f"m{seed}.pt2")
    put(Lambda(counting), folder / "counter.pt2")
    (folder / "counter.json").write_text('{"shared_state": true}')
    return folder


@pytest.fixture(scope="module")
def serve(folder):
    library = put_faulty(folder)
    return lambda *options: Served(folder, *library, *options)


def test_a_crash_fails_only_its_own_request_and_a_new_standby_is_started(serve):
    with serve("--workers", 2) as server:
        before = server.workers()
        slow = server.start_infer("faulty", sleeping(1000))
        wait_until(lambda: server.metric("loads_total", model="faulty"), "the slow request")
        status, answer = server.infer("faulty", CRASH)
        assert status == 500 and "crashed (Segmentation fault)" in answer["error"]
        assert_gives(server, "m0", mlp(0))
        assert answer_on(slow)[0] == 200
        wait_until(lambda: len(set(server.workers()) - set(before)) == 1, "a new standby")
        assert (len(before), len(server.workers())) == (3, 3)
        assert (
            server.metric("restarts_total", model="faulty"),
            server.metric("worker_restarts_total"),
        ) == (1, 1)


def test_the_death_of_idle_workers_fails_no_request(serve):
    with serve() as server:
        for count in (1, 2, 1, 2):
            assert_gives(server, "m0", mlp(0))
            for pid in server.workers()[:count]:
                os.kill(pid, signal.SIGKILL)
        assert_gives(server, "m0", mlp(0))


def test_a_runner_without_a_worker_leaves_its_requests_to_the_others(serve):
    with serve("--workers", 2) as server:
        kept, *killed = server.workers()
        for pid in killed:
            os.kill(pid, signal.SIGKILL)
        starting = wait_until(lambda: set(server.workers()) - {kept, *killed}, "a new worker")
        os.kill(starting.pop(), signal.SIGSTOP)
        for _ in range(6):
            assert_gives(server, "m0", mlp(0))


def test_a_worker_that_hangs_is_ended(serve):
    with serve("--call-timeout", 1) as server:
        worker = server.workers()[0]
        assert server.infer("faulty", sleeping(1_000_000))[0] == 500
        assert_gives(server, "m0", mlp(0))
        wait_until(lambda: not is_alive(worker), "the worker's end")
        assert 'ERROR "faulty": A worker ran past the time limit' in server.err


def test_only_kills_in_a_row_open_the_circuit_breaker(serve):
    with serve("--call-timeout", 4) as server, ThreadPoolExecutor(1) as thread:

        def kill_in_calls(count):
            for _ in range(count):
                # Its answer shows that a worker is ready.
                assert_gives(server, "m0", mlp(0))
                call = thread.submit(server.infer, "faulty", sleeping(1_000_000))
                time.sleep(1)
                os.kill(worker := server.workers()[0], signal.SIGKILL)
                assert "was killed in a call" in call.result()[1]["error"]
                wait_until(lambda worker=worker: not is_alive(worker), "the worker's end")

        kill_in_calls(4)
        assert "time limit" in server.infer("faulty", sleeping(1_000_000))[1]["error"]
        kill_in_calls(5)
        assert "circuit breaker is open" in server.infer("faulty", torch.ones(1, 4))[1]["error"]


def test_workers_cannot_write_to_the_weights_and_repeated_tries_open_the_circuit_breaker(
    serve, folder
):
    with serve() as server:
        for _ in range(3):
            assert server.infer("faulty", torch.ones(1, 4))[0] == 200
            assert server.infer("faulty", WRITE)[0] == 500
        status, answer = server.infer("faulty", torch.ones(1, 4))
        assert status == 503 and "circuit breaker is open" in answer["error"]
        assert "circuit breaker is open" in server.err
        assert server.ask("/v2/models/faulty/ready")[0] == 503
        assert_gives(server, "m0", mlp(0))
        Path(shutil.copy(folder / "faulty.pt2", folder / ".new")).rename(folder / "faulty.pt2")
        assert server.infer("faulty", torch.ones(1, 4))[0] == 200


@pytest.mark.parametrize("workers", [0, 2])
def test_a_model_that_writes_to_itself_keeps_one_state_through_evictions(serve, workers):
    with (
        serve("--workers", workers, "--capacity", "20KiB") as server,
        ThreadPoolExecutor(8) as pool,
    ):

        def count(i):
            assert server.infer(f"m{i % 2}", torch.ones(1, 4))[0] == 200
            return output_in(server.infer("counter", torch.ones(1, 4)))[0, 0].item()

        assert sorted(pool.map(count, range(60))) == list(range(1, 61))
        assert server.metric("evictions_total", model="counter") > 0


def test_nothing_outlives_a_server_that_is_killed(serve):
    segments = set(os.listdir("/dev/shm"))
    with serve("--workers", 2) as server:
        slow = server.start_infer("faulty", sleeping(1_000_000))
        wait_until(lambda: server.metric("loads_total", model="faulty"), "the slow request")
        workers = server.workers()
        server.send(signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, workers)), "the workers' end")
        slow.close()
    assert {
        name
        for name in set(os.listdir("/dev/shm")) - segments
        if any(str(pid) in name for pid in [server.pid, *workers])
    } == set()


def test_no_answer_is_wrong_while_workers_are_killed_and_files_replaced(tmp_path):
    with Storm(tmp_path) as storm:
        for _ in range(6):
            storm.replace_files()
            storm.replace_files()
            storm.kill_a_worker()
    assert storm.faults() == []
    assert storm.right > 1000 and storm.kills > 3 and storm.evictions > 100
    assert storm.steps > 100
