"""examples/cluster/nginx.conf before two servers."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from processes import Process, free_port, together, wait_until
from serving import (
    Lambda,
    Served,
    answer_on,
    body_of,
    output_in,
    put,
    put_faulty,
    sleeping,
    status_in,
)

pytestmark = pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")

CONFIGURATION = Path(__file__).parents[2] / "examples/cluster/nginx.conf"
# The hash depends on the ports. With this many names, each server all but surely gets some.
NAMES = [f"counter{i}" for i in range(32)]
ROW = torch.ones(1, 4)


class Proxy(Served):
    """nginx, to which a test talks as to a server."""

    def __init__(self, folder, servers):
        self.port = free_port()
        kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
        paths = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
        text = CONFIGURATION.read_text()
        for theirs, ours in {
            "192.0.2.1:8000": f"127.0.0.1:{servers[0].port}",
            "192.0.2.2:8000": f"127.0.0.1:{servers[1].port}",
            "listen 8080": f"listen 127.0.0.1:{self.port}",
            "http {": f"http {{ {paths} access_log {folder / 'access.log'};",
        }.items():
            assert text.count(theirs) == 1
            text = text.replace(theirs, ours)
        (folder / "nginx.conf").write_text(text)
        settings = f"daemon off; pid {folder / 'pid'}; error_log stderr;"
        if os.geteuid() == 0:
            settings += "user root;"  # Its workers could not otherwise reach the folder.
        Process.__init__(
            self, ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", settings]
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    counter = put(Lambda(lambda net, x: x * 0 + net.total.add_(1)), models / f"{NAMES[0]}.pt2")
    for name in NAMES[1:]:
        shutil.copy(counter, models / f"{name}.pt2")
    library = put_faulty(models)

    @contextlib.contextmanager
    def start(env=None):
        folder = tmp_path_factory.mktemp("nginx")
        with (
            together(Served(models, *library, "--workers", 0, env=env) for _ in "ab") as servers,
            Proxy(folder, servers) as proxy,
        ):
            wait_until(lambda: (folder / "pid").exists() or proxy.status is not None, "nginx")
            assert proxy.status is None, proxy
            yield proxy, servers

    return start


def count(server, name, sequence, **flags):
    return output_in(server.step(name, sequence, ROW, **flags))[0, 0].item()


def answers_by(server, name):
    return server.statistics(name)["inference_stats"]["success"]["count"]


def owner_of(name, servers):
    owners = [server for server in servers if answers_by(server, name)]
    assert len(owners) == 1, f"{len(owners)} servers have answered for {name}"
    return owners[0]


def is_resident(server, name):
    return next(each["resident"] for each in server.index() if each["name"] == name)


def test_every_path_of_a_model_leads_to_one_server(cluster):
    with cluster() as (proxy, servers):
        owners = set()
        for name in NAMES:
            first = count(proxy, name, 7, start=True)
            owner = owner_of(name, servers)
            owners.add(owner)
            forms = [name, f"{name}:forward", f"{name}%3Aforward", f"{name}%3aforward"]
            forms += [f"{name}/versions/1", f"{name}:forward/versions/1", f"%63{name[1:]}"]
            step = body_of(input=ROW) | {"parameters": {"sequence_id": 7}}
            for steps, form in enumerate(forms, 1):
                answer = proxy.ask(f"/v2/models/{form}/infer", step)
                assert output_in(answer)[0, 0] == first + steps
            assert count(proxy, name, 7, end=True) == first + len(forms) + 1
            assert answers_by(proxy, name) == answers_by(owner, name) == len(forms) + 2

            for action in ("unload", "load"):
                assert proxy.ask(f"/v2/repository/models/{name}/{action}", "")[0] == 200
                holders = [server for server in servers if is_resident(server, name)]
                assert holders == [owner] * (action == "load")
        assert owners == set(servers)


def test_a_lost_server_takes_only_its_own_sequences_and_no_post_is_sent_twice(cluster):
    with cluster() as (proxy, servers):
        (first,) = {count(proxy, name, "old", start=True) for name in NAMES}
        owners = {name: owner_of(name, servers) for name in NAMES}
        assert set(owners.values()) == set(servers)

        running = proxy.start_infer("faulty", sleeping(10_000))
        (lost,) = wait_until(
            lambda: [each for each in servers if each.metric("loads_total", model="faulty")],
            "the slow request",
        )
        (survivor,) = set(servers) - {lost}
        lost.send(signal.SIGKILL)
        lost.finish()
        assert answer_on(running)[0] == 502
        assert survivor.metric("loads_total", model="faulty") == 0

        for name in NAMES:
            if owners[name] is survivor:
                assert count(proxy, name, "old") == first + 1
                continue
            for _ in range(2):
                status, answer = proxy.step(name, "old", ROW)
                assert status == 400 and "sequence_start" in answer["error"]
            assert count(proxy, name, "new", start=True) == first
            assert count(proxy, name, "new") == first + 1
            assert answers_by(survivor, name) == 2


def connections_to(server):
    """The ports from which connections to it are open."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[2].endswith(f":{server.port:04X}") and row[3] == "01"}


def test_the_token_and_the_largest_body_get_through_on_a_connection_that_is_kept(cluster):
    with cluster({"TORCHRIG_TOKEN": "s3cret"}) as (proxy, servers):
        path, token = "/v2/models/faulty/infer", {"Authorization": "Bearer s3cret"}
        body = json.dumps(body_of(input=ROW))
        with contextlib.closing(proxy.start(path, body, token)) as client:
            seen = []
            for padded in (body, body.ljust(64 << 20), None):
                response = client.getresponse()
                assert torch.equal(output_in((response.status, json.load(response))), ROW)
                seen.append(connections_to(servers[0]) | connections_to(servers[1]))
                if padded:
                    client.request("POST", path, padded, token)
        assert len(seen[0]) == 1 and seen == [seen[0]] * 3

        assert proxy.ask(path, body)[0] == 401
        too_large = f"POST {path} HTTP/1.0\r\nContent-Length: {(64 << 20) + 1}\r\n\r\n"
        assert status_in(proxy.raw(too_large.encode())) == 413
