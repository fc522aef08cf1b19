"""Each sequence has its own state, and each method of a file is served."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import tritonclient.http as triton
from processes import is_alive, wait_until
from serving import Served, answer_on, assert_gives, body_of, mlp, output_in, put
from torch import nn
from torch.export import Dim

import torchrig

ROW = torch.ones(1, 4)
PAIR = {"state": [{"input": "hidden", "output": "output.1"}]}


class Policy(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.cell, self.head = nn.GRUCell(4, 64), nn.Linear(64, 3)

    def forward(self, input, hidden):
        hidden = self.cell(input, hidden)
        return self.head(hidden), hidden

    def alone(self, inputs):
        hidden, outputs = torch.zeros(len(inputs[0]), 64), []
        for x in inputs:
            output, hidden = self(x, hidden)
            outputs.append(output)
        return outputs


class Memory(nn.Module):
    """Its state starts from values of its own, and is written through a view."""

    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.arange(8.0).view(2, 4).clone())
        self.scale = nn.Parameter(torch.full((4,), 2.0))

    def write(self, input):
        self.slots[1] += input[0] * self.scale
        return self.slots.sum(0)

    def read(self, input):
        return self.slots[1] * input

    def forward(self, input):
        return input * self.scale


class ScriptMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.arange(8.0).view(2, 4))
        self.newest = self.slots[1]
        self.rnn = nn.LSTM(4, 4)

    def forward(self, input):
        self.newest.add_(input[0])
        return self.slots.sum(0) + self.rnn(input)[0]


class Growing(nn.Module):
    def forward(self, input, past: dict[str, torch.Tensor]):
        keys = torch.cat([past["keys"], input[:, None]], 1)
        return {"sum": keys.sum(1), "present": {"keys": keys}}


def put_policy(path, description=PAIR, seed=0):
    rows = {0: Dim("rows")}
    put(Policy(seed), path, (torch.ones(2, 4), torch.ones(2, 64)), (rows, rows))
    path.with_suffix(".json").write_text(json.dumps(description))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    put_policy(folder / "policy.pt2")
    put_policy(folder / "brief.pt2", PAIR | {"sequence_idle_seconds": 0.2})
    torchrig.export(
        Memory(), folder / "memory.pt2", dict.fromkeys(["forward", "write", "read"], (ROW,))
    )
    torch.manual_seed(0)
    torch.jit.script(ScriptMemory()).save(folder / "script.pt")
    shapes = ({0: Dim.AUTO}, {"keys": {0: Dim.AUTO, 1: Dim.AUTO}})
    put(
        Growing(), folder / "growing.pt2", (torch.ones(2, 4), {"keys": torch.ones(2, 3, 4)}), shapes
    )
    (folder / "growing.json").write_text('{"state": [{"input": "past", "output": "present"}]}')
    put(mlp(0, 120), folder / "a:b.pt2")
    return folder


@pytest.fixture(scope="module", params=[0, 2])
def server(request, folder):
    # The policy and "a:b" evict each other.
    with Served(folder, "--workers", request.param, "--capacity", "80KiB") as server:
        yield server


def test_sequences_get_what_they_would_alone_through_evictions(server):
    policy, other = Policy(), mlp(0, 120)

    def client(number):
        inputs = torch.randn(12, 1 + number % 2, 4)
        for i, (x, expected) in enumerate(zip(inputs, policy.alone(inputs), strict=True)):
            answer = server.step("policy", number + 2**63, x, start=i == 0, end=i == 11)
            assert len(answer[1]["outputs"]) == 1
            torch.testing.assert_close(output_in(answer), expected)
            if number == 0:
                assert_gives(server, "a:b", other)

    with ThreadPoolExecutor(12) as clients:
        list(clients.map(client, range(12)))
    assert server.metric("evictions_total", model="policy") > 0
    assert (
        server.metric("sequences", model="policy")
        == server.metric("state_bytes", model="policy")
        == 0
    )
    assert [each["name"] for each in server.ask("/v2/models/policy")[1]["inputs"]] == ["input"]


def test_a_sequence_must_be_started_once_and_a_refused_step_changes_nothing(server):
    inputs = torch.randn(3, 1, 4)
    expected = Policy().alone(inputs)
    assert "sequence_start" in server.step("policy", "s", ROW)[1]["error"]
    assert "sequence_id" in server.infer("policy", ROW)[1]["error"]
    assert server.step("policy", 0, ROW, start=True)[0] == 400
    torch.testing.assert_close(
        output_in(server.step("policy", "s", inputs[0], start=True)), expected[0]
    )
    assert server.step("policy", "s", ROW, start=True)[0] == 409
    assert server.step("policy", "s", torch.ones(1, 5))[0] == 400
    assert server.step("policy", "s", {"input": ROW, "hidden": torch.ones(1, 64)})[0] == 400
    unknown = {"parameters": {"sequence_id": "s"}, "outputs": [{"name": "output.1"}]}
    assert server.infer("policy", ROW, **unknown)[0] == 400
    torch.testing.assert_close(
        output_in(server.step("policy", "s", inputs[1], end=True)), expected[1]
    )
    assert server.step("policy", "s", inputs[2])[0] == 400


def test_an_idle_sequence_ends_and_never_starts_afresh(server):
    assert server.step("brief", 1, ROW, start=True)[0] == 200
    wait_until(lambda: server.metric("sequences", model="brief") == 0, "the sequence's end")
    status, answer = server.step("brief", 1, ROW)
    assert status == 400 and "idle" in answer["error"]


def test_methods_share_the_weights_and_a_sequence(server):
    model = Memory()
    assert_gives(server, "memory", model, rows=1)
    assert server.ask("/v2/models/memory")[1]["methods"] == ["forward", "write", "read"]
    assert server.infer("memory:write", ROW)[0] == 400
    assert "NAME:METHOD" in server.infer("memory:other", ROW)[1]["error"]
    for i, method in enumerate(["read", "write", "write", "read", "forward"]):
        answer = server.step(f"memory:{method}", 1, ROW, start=i == 0)
        torch.testing.assert_close(output_in(answer), getattr(model, method)(ROW))
        assert answer[1]["model_name"] == f"memory:{method}"
    torch.testing.assert_close(output_in(server.infer("memory:read", ROW)), Memory().read(ROW))


def test_torchscripts_state_keeps_its_views(server):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(ScriptMemory())
    for i, which in enumerate([0, 1, 0, 0, 1]):
        x = torch.rand(1, 4)
        found = output_in(server.step("script", f"s{which}", x, start=i < 2))
        torch.testing.assert_close(found, models[which](x))
    assert server.infer("script", ROW)[0] == 400


def test_a_nested_state_may_grow_with_tritons_client(server):
    given = triton.InferInput("input", [1, 4], "FP32").set_data_from_numpy(ROW.numpy())
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        sums = [
            client.infer("growing", [given], sequence_id=sequence, sequence_start=i < 2).as_numpy(
                "sum"
            )[0, 0]
            for i, sequence in enumerate([5, "five", 5, 5, "five"])
        ]
    assert sums == [1, 1, 2, 3, 2]


def test_a_large_step_is_not_passed_by_a_small_one(server):
    padded = json.dumps(body_of(input=ROW) | {"parameters": {"sequence_id": 9}}) + " " * 30_000_000
    assert server.step("growing", 9, ROW, start=True)[0] == 200
    large = server.start("/v2/models/growing/infer", padded)
    # Once it has all been read, the server decodes it for much longer than this takes.
    wait_until(lambda: not unread_bytes(server.port), "the large step's arrival")
    small = server.step("growing", 9, ROW, end=True)
    assert [output_in(each)[0, 0] for each in (answer_on(large), small)] == [2, 3]


def unread_bytes(port):
    """In the system's queues, on both sides of the loopback connections to that port."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    mine = [row for row in rows if f":{port:04X}" in (row[1][-5:], row[2][-5:])]
    return sum(int(count, 16) for row in mine for count in row[4].split(":"))


def test_a_state_for_many_rows_is_refused_before_it_is_made(folder):
    with Served(folder, "--workers", 0, "--max-state", "1MiB") as server:
        status, answer = server.step("policy", 1, torch.ones(2000, 4), start=True)
        assert status == 413 and "--max-state" in answer["error"]


def test_state_outlives_workers_and_has_a_limit(folder):
    inputs = torch.randn(3, 1, 4)
    with Served(folder, "--max-state", "2KiB") as server:
        for i, expected in enumerate(Policy().alone(inputs)):
            torch.testing.assert_close(
                output_in(server.step("policy", 1, inputs[i], start=i == 0)), expected
            )
            os.kill(worker := server.workers()[0], signal.SIGKILL)
            wait_until(lambda worker=worker: not is_alive(worker), "the worker's end")
        wait_until(lambda: server.metric("worker_restarts_total") == 3, "the count of them")
        status, answer = server.step("policy", 2, ROW, start=True)
        assert status == 503 and "--max-state" in answer["error"]
        assert server.step("policy", 1, ROW, end=True)[0] == 200
        assert server.step("policy", 2, ROW, start=True)[0] == 200


def test_a_sequence_ends_on_its_version_or_fails(tmp_path):
    inputs = torch.randn(2, 1, 4)
    put_policy(tmp_path / "m/1/model.pt2")
    with Served(tmp_path, "--workers", 0) as server:
        assert [server.step("m", each, inputs[0], start=True)[0] for each in (1, 2)] == [200, 200]
        put_policy(tmp_path / "m/2/model.pt2", seed=2)
        torch.testing.assert_close(
            output_in(server.step("m", 1, inputs[1])), Policy().alone(inputs)[1]
        )
        assert server.step("m", 3, ROW, start=True)[1]["model_version"] == "2"
        asked = body_of(input=ROW) | {"parameters": {"sequence_id": 1}}
        assert (
            "began on version 1" in server.ask("/v2/models/m/versions/2/infer", asked)[1]["error"]
        )
        put_policy(tmp_path / "m/1/model.pt2", seed=1)
        assert "has been replaced" in server.step("m", 1, ROW)[1]["error"]
        (tmp_path / "m/1/model.pt2").unlink()
        assert [server.step("m", each, ROW)[0] for each in (2, 1, 2)] == [404, 400, 400]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ({"input": "hiden", "output": "output.1"}, 'input "hiden", but no method has that'),
        ({"input": "hidden", "output": "output.2"}, 'output "output.2", but no method has that'),
        ({"input": "hidden", "output": "output"}, 'no output becomes the state "hidden"'),
        ({"input": "hidden"}, "must be a list of such as"),
    ],
)
def test_a_pair_that_does_not_fit_refuses_the_model(server, folder, pair, message):
    put_policy(folder / "wrong.pt2", {"state": [pair]})
    status, answer = server.step("wrong", 1, ROW, start=True)
    assert status == 503 and message in answer["error"]
