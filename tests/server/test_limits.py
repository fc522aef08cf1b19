"""Limits, deadlines, tokens, and the end of a server."""

import contextlib
import json
import os
import resource
import signal
import time

import pytest
import torch
from processes import Process, is_alive, run, wait_until
from serving import (
    Served,
    answer_on,
    assert_gives,
    body_of,
    mlp,
    output_in,
    put,
    put_faulty,
    sleeping,
    status_in,
)

POST = b"POST /v2/models/mlp/infer HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
BODY = json.dumps(body_of(input=torch.ones(1, 4))).encode()


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    put(mlp(0), folder / "mlp.pt2")
    library = put_faulty(folder)
    return lambda *options, **more: Served(folder, *library, *options, **more)


def occupy(server, milliseconds):
    """Starts a slow request, and returns once its model has been loaded for it."""
    slow = server.start_infer("faulty", sleeping(milliseconds))
    wait_until(lambda: server.metric("loads_total", model="faulty"), "the slow request")
    return slow


def test_what_is_too_large_or_no_http_is_refused_before_it_is_read(serve):
    with serve("--max-body", "1MiB", "--workers", 0) as server:
        chunk = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n"
        cases = [
            (POST + b"Content-Length: 1048577\r\n\r\n", 413),
            (POST + b"Content-Length: 2000000\r\n\r\n" + bytes(2_000_000), 413),
            (POST + chunk % 2**21, 413),
            (POST + b"X: " + b"x" * 20_000 + b"\r\n\r\n", 431),
            (POST + b"Content-Length: -1\r\n\r\n", 400),
            (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03\r\n\r\n", 400),
            (POST + b"Content-Encoding: br\r\nContent-Length: 1\r\n\r\nx", 415),
            (b"DELETE /v2 HTTP/1.1\r\n\r\n", 405),
            (POST + chunk % len(BODY) + BODY + b"\r\n0\r\n\r\n", 200),
        ]
        assert [status_in(server.raw(text)) for text, _ in cases] == [status for _, status in cases]
        waiting = server.raw(
            POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(BODY) + BODY
        )
        assert waiting.startswith("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200")
        assert (
            server.raw(b"GET /v2 HTTP/1.1\r\n\r\n" * 2 + b"GET /v2 HTTP/1.0\r\n\r\n").count(
                " 200 OK"
            )
            == 3
        )

        with contextlib.ExitStack() as stack:
            for _ in range(8):
                connection = stack.enter_context(server.connect())
                connection.sendall(POST + b"Content-Length: 1048576\r\n\r\n" + bytes(2**20 - 1))
            time.sleep(0.5)  # Or the next request could take the room of one of those.
            large = POST + b"Content-Length: 100000\r\n\r\n" + bytes(100_000)
            wait_until(lambda: status_in(server.raw(large)) == 503, "the room for bodies to fill")
            assert status_in(server.raw(cases[-1][0])) == 200
            assert_gives(server, "mlp", mlp(0))
        wait_until(
            lambda: server.infer("mlp", torch.rand(5000, 4))[0] == 200, "room for a large body"
        )


def test_idle_connections_block_no_one_and_have_limits(serve):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with (
        serve("--max-connections", 1001, "--workers", 0) as server,
        contextlib.ExitStack() as stack,
    ):
        for i in range(1000):
            stack.enter_context(server.connect()).sendall(POST[: i % 2 * 30])
        assert_gives(server, "mlp", mlp(0))
        stack.enter_context(server.connect())
        assert "limit of 1001 connections" in server.raw(b"GET /v2 HTTP/1.0\r\n\r\n")
    with serve("--idle-timeout", 0.2, "--workers", 0) as server:
        assert [server.raw(text) for text in (b"", POST, POST + b"Content-Length: 5\r\n\r\nx")] == [
            ""
        ] * 3


def test_overload_and_deadlines_are_answered_while_the_model_is_busy(serve):
    with serve("--max-queue", 3) as server:
        slow = occupy(server, 3000)
        x = torch.ones(1, 4)
        status, late = server.infer("mlp", x, parameters={"timeout": 50_000})
        assert status == 503 and "deadline" in late["error"]
        gone = server.start_infer("mlp", x)
        gone.close()
        time.sleep(0.1)
        waiting = [server.start_infer("mlp", x) for _ in range(5)]
        wait_until(
            lambda: server.metric("requests_total", model="mlp", code="429") == 2, "two refusals"
        )
        assert server.statistics("faulty")["execution_count"] == 0
        assert sorted(answer_on(each)[0] for each in waiting) == [200, 200, 200, 429, 429]
        assert answer_on(slow)[0] == 200
        assert server.statistics("mlp")["inference_stats"]["success"]["count"] == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_finishes_what_was_accepted(serve, workers):
    with (
        serve("--workers", workers) as server,
        server.connect() as idle,
        server.connect() as sending,
    ):
        children = server.workers()
        sending.sendall(POST + b"Content-Length: %d\r\n\r\n" % len(BODY))
        slow = occupy(server, 500)
        for pid in [server.pid, *children]:
            os.kill(pid, signal.SIGTERM)
        assert idle.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        sending.sendall(BODY)
        assert status_in(sending.makefile().read()) == 200
        assert torch.equal(output_in(answer_on(slow)), sleeping(500))
        assert server.finish().status == 0
        assert not any(map(is_alive, children))


def test_a_model_that_hangs_in_the_one_process_keeps_neither_its_client_nor_the_end_waiting(serve):
    with serve("--workers", 0, "--timeout", 1) as server:
        assert answer_on(occupy(server, 1_000_000))[0] == 503
        server.send(signal.SIGTERM)
        assert server.finish().status == 0


def test_a_token_guards_all_but_health(serve):
    with serve("--workers", 0, env={"TORCHRIG_TOKEN": "s3cret"}) as server:
        tries = [
            {},
            *(
                {"Authorization": text}
                for text in ["Bearer s3creT", "Bearer s3cret2", "s3cret", "bearer s3cret"]
            ),
        ]
        assert [server.ask("/v2/models/mlp/infer", BODY, headers)[0] for headers in tries] == [
            401
        ] * 4 + [200]
        assert [
            server.ask(path)[0] for path in ("/metrics", "/v2/models/other", "/v2/health/ready")
        ] == [401, 401, 200]
        assert "s3cret" not in server.out and "$TORCHRIG_TOKEN" in server.out


def test_it_listens_on_loopback_and_on_any_other_address_only_with_a_token(serve, tmp_path):
    with serve("--workers", 0) as server:
        assert "at http://127.0.0.1:" in server.out and "WARNING" not in server.err
        taken = run(
            ["torchrig", "serve", tmp_path, "--port", server.port, "--workers", 0], status=2
        )
        assert "Choose a free port" in taken.err
    alone = ["unshare", "--map-root-user", "--net"]
    if run([*alone, "true"], status=None).status != 0:
        pytest.skip("cannot make a network namespace")
    command = [*alone, "torchrig", "serve", tmp_path, "--host", "0.0.0.0", "--workers", 0]
    refused = run(command, {"TORCHRIG_TOKEN": ""}, status=2, timeout=20)
    assert "TORCHRIG_TOKEN" in refused.err and "--allow-no-token" in refused.err
    for token, flags in (("", ["--allow-no-token"]), ("s3cret", [])):
        with Process([*command, *flags], {"TORCHRIG_TOKEN": token}) as server:
            server.wait_for("Try:")
            assert "WARNING" not in server.err
