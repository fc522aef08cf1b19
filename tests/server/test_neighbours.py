"""No client and no model takes the server from the others."""

import json
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from processes import wait_until
from serving import (
    Lambda,
    Served,
    answer_on,
    assert_gives,
    body_of,
    mlp,
    put,
    put_faulty,
    sleeping,
    status_in,
)
from torch import nn
from torch.export import Dim

ROW = torch.ones(1, 4)


class CrashesWorkers(nn.Module):
    """It crashes each process that loads it, but for the server's front."""

    def forward(self, input):
        return input

    @torch.jit.export
    def __getstate__(self):
        return torch.ones(1), self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.training = bool(torch.ops.faulty.obey(state[0] * -5, state[0]) > 0)


@pytest.fixture
def serve(tmp_path):
    put(mlp(0), tmp_path / "mlp.pt2")
    library = put_faulty(tmp_path)
    return lambda *options: Served(tmp_path, *library, *options)


def figure(pid, name):
    return int(re.search(name + r":\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_slow_requests_fail_only_themselves(serve):
    with serve("--call-timeout", 0.3) as server:
        for _ in range(6):
            assert server.infer("faulty", sleeping(1_000_000))[0] == 500
        assert server.infer("faulty", ROW)[0] == 200


def test_waiting_for_a_slow_disk_is_not_the_models_time(tmp_path):
    put(mlp(0, 500), tmp_path / "wide.pt2")
    slow = {"LD_PRELOAD": Path(os.environ["TORCHRIG_BUILD_DIR"], "tests", "libslow_disk.so")}
    with Served(tmp_path, "--call-timeout", 0.8, env=slow) as server:
        assert_gives(server, "wide", mlp(0, 500))
        assert server.statistics("wide")["inference_stats"]["compute_infer"]["ns"] > 1e9
        assert server.metric("worker_restarts_total") == 0


def test_a_timeout_limits_only_the_wait(serve):
    with serve() as server:
        assert server.infer("faulty", ROW)[0] == 200
        assert server.infer("faulty", sleeping(1500), parameters={"timeout": 1_000_000})[0] == 200


def test_a_quick_model_does_not_wait_for_all_of_a_slow_ones_requests(serve, tmp_path):
    (tmp_path / "faulty.json").write_text('{"max_batch": 64}')
    with serve() as server:
        assert_gives(server, "mlp", mlp(0))
        slow = [server.start_infer("faulty", sleeping(100)) for _ in range(40)]
        for _ in range(5):
            assert_gives(server, "mlp", mlp(0))
        assert server.metric("queued_requests", model="faulty") > 10
        assert {answer_on(each)[0] for each in slow} == {200}


@pytest.mark.parametrize("which", [0, 1], ids=["worker", "standby"])
def test_a_stopped_process_is_replaced(serve, which):
    with serve("--timeout", 30) as server:
        stopped = server.workers()[which]
        os.kill(stopped, signal.SIGSTOP)
        assert_gives(server, "mlp", mlp(0))
        wait_until(lambda: stopped not in server.workers(), "its end", timeout=15)


def test_a_model_that_ends_workers_as_it_loads_is_set_aside(serve, tmp_path):
    torch.jit.script(CrashesWorkers()).save(tmp_path / "loader.pt")
    with serve() as server:
        assert server.infer("loader", ROW)[0] in (500, 503)
        assert server.ask("/v2/models/loader/ready")[0] == 503
        assert server.metric("restarts_total", model="loader") == 3
        assert re.search(
            '"loader": A worker crashed.* while it loaded.*circuit breaker', server.err
        )
        assert_gives(server, "mlp", mlp(0))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_huge_answer_is_refused_and_an_error_shows_no_internals(serve, tmp_path, workers):
    free = ({0: Dim.AUTO, 1: Dim.AUTO},)
    put(Lambda(lambda net, x: x.mean(1)), tmp_path / "mean.pt2", shapes=free)
    put(Lambda(lambda net, x: x.new_ones(x.shape[0], 2**50).sum(1)), tmp_path / "greedy.pt2")
    with serve("--max-body", "1MiB", "--workers", workers) as server:
        assert server.infer("mean", torch.ones(1000, 0))[0] == 200
        before = figure(server.pid, "VmHWM")
        for rows in 1_000_000, 50_000_000 if workers else 3_000_000:
            status, answer = server.infer("mean", torch.ones(rows, 0))
            assert status == 413 and "past the limit of 4.0 MiB" in answer["error"]
        assert figure(server.pid, "VmHWM") - before < 50 << 20
        error = server.infer("greedy", ROW)[1]["error"]
        assert "allocate" in error and not re.search(r"frame #|\.cpp|\.so|0x", error)


def test_a_declared_length_reserves_nothing(serve):
    with serve("--workers", 0) as server:
        assert_gives(server, "mlp", mlp(0))
        before = figure(server.pid, "VmSize")
        connections = [server.connect() for _ in range(40)]
        for each in connections:
            each.sendall(b"POST /v2/models/mlp/infer HTTP/1.1\r\nContent-Length: 60000000\r\n\r\n[")
        assert_gives(server, "mlp", mlp(0))
        assert figure(server.pid, "VmSize") - before < 600 << 20
        for each in connections:
            each.close()


def test_a_client_that_has_shut_its_own_side_is_answered(serve):
    with serve() as server:
        slow = server.start_infer("faulty", sleeping(300))
        for model, x in ("mlp", ROW), ("faulty", sleeping(100)):
            waiting = server.start_infer(model, x)
            waiting.sock.shutdown(socket.SHUT_WR)
            assert answer_on(waiting)[0] == 200
        assert answer_on(slow)[0] == 200


def test_a_request_has_its_own_time_after_the_connections_idling(serve):
    body = json.dumps(body_of(input=ROW)).encode()
    with serve("--idle-timeout", 2, "--workers", 0) as server, server.connect() as connection:
        time.sleep(1.2)
        connection.sendall(
            b"POST /v2/models/mlp/infer HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
        )
        time.sleep(1.2)
        connection.sendall(body)
        assert status_in(connection.makefile().read()) == 200


def test_listing_reads_no_graph_and_few_programs_are_kept(serve, tmp_path):
    for i in range(2000):
        os.link(tmp_path / "mlp.pt2", tmp_path / f"m{i}.pt2")
    shutil.copy(tmp_path / "mlp.pt2", tmp_path / "pinned.pt2")
    with serve("--max-programs", 5, "--pin", "pinned") as server:
        wait_until(lambda: server.ask("/v2/health/ready")[0] == 200, "the pin")
        assert len(server.index()) == 2003
        assert server.err.count("is loaded") <= 3
        for i in [*range(20), 0]:
            assert_gives(server, f"m{i}", mlp(0))
        assert {each["name"] for each in server.index() if each["resident"]} == {
            "pinned",
            "m0",
            "m17",
            "m18",
            "m19",
        }
        assert server.metric("loads_total", model="m0") == 2
