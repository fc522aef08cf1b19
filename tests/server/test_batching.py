"""Which requests run together, and that this changes no answer."""

import json

import pytest
import torch
from architectures import IN_CI
from processes import wait_until
from serving import (
    CRASH,
    THROW,
    Lambda,
    Served,
    answer_on,
    mlp,
    output_in,
    put,
    put_faulty,
    sleeping,
)
from torch import nn


def remembering(net, x):
    net.total.add_(1)
    return x * 0 + net.total


torch.manual_seed(0)
ROW_WISE = {
    "mlp": mlp(0),
    "bert": Lambda(
        lambda net, x: net.bert(x.sin().abs().mul(50).long(), x > -1)[0].mean(1),
        bert=IN_CI["BERT"].build().bert,
    ).eval(),
    "resnet": Lambda(
        lambda net, x: net.net(x.sin().view(-1, 1, 1, 4).expand(-1, 3, 4, 4)),
        net=IN_CI["ResNet"].build(),
    ).eval(),
    "norms": Lambda(
        lambda net, x: net.norm(x).softmax(1) - x.mean(1, keepdim=True), norm=nn.BatchNorm1d(4)
    ).eval(),
    "attention": Lambda(
        lambda net, x: net.layer(torch.stack([x, x.cos()], 1)).flatten(1),
        layer=nn.TransformerEncoderLayer(4, 2, 4, batch_first=True),
    ).eval(),
}
MIXING = {
    "mean": Lambda(lambda net, x: x - x.mean(0)),
    "rarely": Lambda(lambda net, x: x * (x.max() < 1000)),
    "softmax": Lambda(lambda net, x: x.softmax(0)),
    "table": Lambda(lambda net, x: x + torch.arange(99.0).clamp_min(3)[: x.shape[0], None]),
    "count": Lambda(lambda net, x: x / x.shape[0]),
    "position": Lambda(lambda net, x: x + torch.arange(x.shape[0])[:, None] // 4),
    "sequence": Lambda(
        lambda net, x: net.layer(x[:, None])[:, 0], layer=nn.TransformerEncoderLayer(4, 1, 4)
    ).eval(),
    "smoothed": Lambda(
        lambda net, x: torch.conv1d(x.t()[:, None], torch.ones(1, 1, 3), padding=2, dilation=2)[
            :, 0
        ].t()
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in (ROW_WISE | MIXING).items():
        put(model, folder / f"{name}.pt2")
    put(mlp(0), folder / "declined.pt2")
    put(Lambda(remembering), folder / "remembering.pt2")
    for name, most in {"declined": 1, "remembering": 8, "faulty": 4}.items():
        (folder / f"{name}.json").write_text(json.dumps({"max_batch": most}), "utf-16")
    with Served(folder, *put_faulty(folder)) as server:
        yield server


def all_waiting(server, name, inputs):
    """The answers to requests that were sent while the worker was busy."""
    slow = server.start_infer("faulty", sleeping(200).expand(4, 4))
    waiting = [server.start_infer(name, x) for x in inputs]
    assert answer_on(slow)[0] == 200
    return [answer_on(each) for each in waiting]


@pytest.mark.parametrize("name", [*ROW_WISE, *MIXING, "declined"])
def test_only_independent_rows_are_batched(server, name):
    model = (ROW_WISE | MIXING).get(name, mlp(0))
    inputs = [torch.rand(1 + i % 3, 4) for i in range(8)] + [torch.full((2, 4), 2000.0)]
    for x, answer in zip(inputs, all_waiting(server, name, inputs), strict=True):
        torch.testing.assert_close(output_in(answer), model(x), rtol=1e-4, atol=1e-4)
    executions = server.statistics(name)["execution_count"]
    assert executions < 5 if name in ROW_WISE else executions == 9


def test_a_model_that_writes_to_itself_is_never_batched(server):
    answers = all_waiting(server, "remembering", [torch.ones(1, 4)] * 6)
    assert sorted(output_in(answer)[0, 0].item() for answer in answers) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("bad", "status"),
    [(THROW, 500), (CRASH, 500), (torch.ones(1, 3), 400), (torch.ones(1, 4).double(), 400)],
)
def test_one_bad_request_fails_none_of_its_batch(server, bad, status):
    wait_until(lambda: len(server.workers()) == 2, "a standby")
    inputs = [torch.rand(1, 4), bad, *torch.rand(5, 1, 4)]
    answers = all_waiting(server, "faulty", inputs)
    assert answers.pop(1)[0] == status
    assert torch.equal(
        torch.cat([output_in(answer) for answer in answers]), torch.cat([inputs[0], *inputs[2:]])
    )
    assert max(batch["batch_size"] for batch in server.statistics("faulty")["batch_stats"]) == 4


def test_a_request_that_hangs_fails_none_of_its_batch(tmp_path):
    (tmp_path / "faulty.json").write_text('{"max_batch": 4}')
    with Served(tmp_path, *put_faulty(tmp_path), "--call-timeout", 1) as server:
        inputs = [torch.ones(1, 4), sleeping(1_000_000), torch.ones(1, 4)]
        assert [status for status, _ in all_waiting(server, "faulty", inputs)] == [200, 500, 200]
