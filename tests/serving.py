"""Starts `torchrig serve` on a folder, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import socket
from pathlib import Path
from urllib.parse import quote

import torch
from processes import Process, descendants, is_alive
from prometheus_client.parser import text_string_to_metric_families
from torch import nn
from torch.export import Dim

DATATYPES = {torch.float32: "FP32", torch.int64: "INT64", torch.float64: "FP64"}


def mlp(seed, width=64):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    ).eval()


class Lambda(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("total", torch.zeros(()))
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, input):
        return self.function(self, input)


def put(model, path, sample=None, shapes=({0: Dim.DYNAMIC},)):
    """Exports it beside `path`, and renames it, as a careful user does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sample = sample or (torch.rand(5, 4),)
    torch.export.save(
        torch.export.export(model, sample, dynamic_shapes=shapes), path.parent / ".new.pt2"
    )
    return (path.parent / ".new.pt2").rename(path)


def body_of(**inputs):
    return {
        "inputs": [
            {
                "name": name,
                "datatype": DATATYPES[x.dtype],
                "shape": list(x.shape),
                "data": x.flatten().tolist(),
            }
            for name, x in inputs.items()
        ]
    }


def output_in(answer):
    status, body = answer
    assert status == 200, body
    return torch.tensor(body["outputs"][0]["data"], dtype=torch.float32).view(
        body["outputs"][0]["shape"]
    )


def answer_on(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        body = response.read()
    return response.status, json.loads(body) if "json" in response.headers["Content-Type"] else body


class Served(Process):
    def __init__(self, folder, *options, env=None, **more):
        super().__init__(["torchrig", "serve", folder, "--port", 0, *options], env, **more)
        try:
            self.port = int(self.wait_for(r"at http://\S+:(\d+)")[0])
        except BaseException:
            self.__exit__()
            raise

    def start(self, path, body=None, headers=None, method=None):
        """Sends a request. answer_on() takes the result."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        return connection

    def ask(self, *request, **options):
        return answer_on(self.start(*request, **options))

    def start_infer(self, model, x, **more):
        return self.start(f"/v2/models/{quote(model)}/infer", body_of(input=x) | more)

    def infer(self, model, x, **more):
        return answer_on(self.start_infer(model, x, **more))

    def start_step(self, model, sequence, inputs, start=False, end=False):
        """`inputs` is a tensor for "input", or a dict of tensors."""
        flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
        body = body_of(**inputs if isinstance(inputs, dict) else {"input": inputs})
        return self.start(f"/v2/models/{quote(model)}/infer", body | {"parameters": flags})

    def step(self, *request, **flags):
        return answer_on(self.start_step(*request, **flags))

    def index(self):
        return self.ask("/v2/repository/index", "")[1]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 60)

    def raw(self, text):
        """All that the server says to these bytes, until it closes the connection."""
        with self.connect() as connection:
            connection.sendall(text)
            return connection.makefile("rb").read().decode()

    def workers(self):
        """The oldest first, so the standby is last."""
        return sorted(filter(is_alive, descendants(self.pid)), key=start_of)

    def statistics(self, model):
        return self.ask(f"/v2/models/{model}/stats")[1]["model_stats"][0]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value
            for s in samples
            if s.name == f"torchrig_{name}" and labels.items() <= s.labels.items()
        )


def start_of(pid):
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]), pid
    return 0, pid


def assert_gives(server, name, model, rows=2):
    x = torch.rand(rows, 4)
    torch.testing.assert_close(output_in(server.infer(name, x)), model(x))


# The same operator as in tests/server/faulty_operators.cpp.
@torch.library.custom_op("faulty::obey", mutates_args=())
def obey(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.clone()


obey.register_fake(lambda x, weight: torch.empty_like(x))
CRASH, WRITE, THROW, OVERRUN = (torch.full((1, 4), order) for order in (-1.0, -2.0, -3.0, -4.0))


def sleeping(milliseconds):
    return torch.full((1, 4), -float(milliseconds))


def put_faulty(folder):
    """The model "faulty". Returns the options that serve it."""
    put(Lambda(lambda net, x: obey(x, net.weight)), folder / "faulty.pt2")
    return "--library", Path(os.environ["TORCHRIG_BUILD_DIR"], "tests", "libfaulty_operators.so")


def status_in(text):
    return int(re.match(r"HTTP/1\.\d (\d+)", text)[1])
