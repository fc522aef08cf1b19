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


def with_the_last_row_first(net, x):
    y = x.clone()
    y[:1] = x[-1:]
    return y


def with_each_row_one_later(net, x):
    y = torch.zeros_like(x)
    y[1:] = x[:-1]
    return y


def in_region(net, x):
    with torch.no_grad():
        return x.flip(0)


def written_through_one_row(net, x):
    return x + torch.zeros(1, 4).expand_as(x).masked_fill_(x > 1000, -7)


def with_the_batchs_statistics(net, x):
    pairs = x.repeat(1, 2).view(-1, 4, 2)
    return torch.batch_norm(pairs, None, None, None, None, True, 0.1, 1, False)[..., 0]


def filled_by_column(net, x):
    y = x.new_zeros(x.shape[0], 6)
    y[:, 1:5] = x
    return y


def rarely(mix):
    """Mixes rows only for rare values."""
    return Lambda(lambda net, x: torch.where(x > 1000, mix(net, x), x))


def ids_of(x):
    return x.long() * 0


torch.manual_seed(0)
ROW_WISE = {
    "columns": Lambda(filled_by_column),
    "einsum": Lambda(lambda net, x: torch.einsum("...i,...j->...ij", x, x.cos()).flatten(1)),
    "lookups": Lambda(
        lambda net, x: net.weight[(3 * x.sin().abs()).long()] + x.gather(1, ids_of(x))
    ),
    "lstm": Lambda(lambda net, x: net.rnn(x.t()[..., None].sin())[1][0][0], rnn=nn.LSTM(1, 3)),
    "cell": Lambda(lambda net, x: net.cell(x, x.cos()), cell=nn.GRUCell(4, 4)),
    "larger": Lambda(lambda net, x: torch.max(x, x.cos())),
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
    "assigned": rarely(with_the_last_row_first),
    "scattered": rarely(lambda net, x: x.slice_scatter(x.new_zeros(1, 4), 0, 0, 1)),
    "contracted": rarely(lambda net, x: torch.einsum("bi,cj->bi", x, x)),
    "embedded": rarely(lambda net, x: nn.functional.embedding(ids_of(x[:, 0]), x)),
    "indexed": rarely(lambda net, x: x[ids_of(x[:, 0])]),
    "selected": rarely(lambda net, x: x.index_select(0, ids_of(x[:, 0]))),
    "gathered": rarely(lambda net, x: torch.arange(400.0).view(100, 4).gather(1, ids_of(x))),
    "scrambled": rarely(lambda net, x: x.t().flatten().view_as(x)),
    "tiled": rarely(lambda net, x: x.repeat(2, 1).view(-1, 8)[:, :4]),
    "product": rarely(lambda net, x: x @ (x.t() @ x)),
    "statistics": rarely(with_the_batchs_statistics),
    "expanded": Lambda(written_through_one_row),
    "region": rarely(in_region),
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
    put(rarely(with_each_row_one_later), folder / "shifted.pt2")
    put(Lambda(remembering), folder / "remembering.pt2")
    for name, most in {"declined": 1, "remembering": 8, "faulty": 4}.items():
        description = {"max_batch": most, "shared_state": name == "remembering"}
        (folder / f"{name}.json").write_text(json.dumps(description), "utf-16")
    # The time that a batch may take follows this.
    with Served(folder, *put_faulty(folder), "--call-timeout", 10_000) as server:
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
    inputs = [torch.rand(1 + i % 3, 4) for i in range(8)] + [2000 + torch.rand(2, 4)]
    for x, answer in zip(inputs, all_waiting(server, name, inputs), strict=True):
        torch.testing.assert_close(output_in(answer), model(x), rtol=1e-4, atol=1e-4)
    executions = server.statistics(name)["execution_count"]
    assert executions < 5 if name in ROW_WISE else executions == 9


def test_a_slice_assignment_gives_no_client_anothers_row(server):
    usual = [torch.rand(3, 4) for _ in range(4)]
    all_waiting(server, "shifted", usual)
    answer = all_waiting(server, "shifted", [usual[0], torch.full((3, 4), 2000.0)])[-1]
    assert output_in(answer)[:, 0].tolist() == [0, 2000, 2000]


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


class Running(nn.Module):
    def forward(self, input, total):
        return input + total, input + total


def test_the_steps_of_different_sequences_are_batched(tmp_path):
    rows = {0: torch.export.Dim("rows")}
    put(Running(), tmp_path / "sum.pt2", (torch.ones(2, 4), torch.ones(2, 4)), (rows, rows))
    (tmp_path / "sum.json").write_text('{"state": [{"input": "total", "output": "output.1"}]}')
    with Served(tmp_path, *put_faulty(tmp_path), "--call-timeout", 10_000) as server:
        for count in (1, 2, 3):
            slow = server.start_infer("faulty", sleeping(200))
            rows = [torch.full((1 + i % 2, 4), float(i)) for i in range(8)]
            steps = [
                server.start_step("sum", i + 1, x, start=count == 1) for i, x in enumerate(rows)
            ]
            for x, step in zip(rows, steps, strict=True):
                assert torch.equal(output_in(answer_on(step)), count * x)
            assert answer_on(slow)[0] == 200
        assert server.statistics("sum")["execution_count"] < 12
