"""What a model writes to itself reaches another client only if its description says so."""

import pytest
import torch
from serving import Lambda, Served, answer_on, assert_gives, mlp, output_in, put
from torch import nn

ROW = torch.ones(1, 4)


def with_constant():
    model = Lambda(lambda net, x: x * 0 + net.count.add_(1))
    model.count = torch.zeros(1)
    return model


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, input):
        self.count += 1
        return input * 0 + self.count


def append_one(items: list[int]) -> int:
    items.append(1)
    return len(items) - 1


class Appending(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = [0]

    def forward(self, input):
        return input * 0 + append_one(self.items)


class Forking(Appending):
    def forward(self, input):
        return input * 0 + torch.jit.wait(torch.jit.fork(append_one, self.items))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = torch.ones(4).to_sparse()

    def forward(self, input):
        return input * 0 + self.count.mul_(2).to_dense().log2()


class Stateless(nn.Module):
    """It changes only lists of its own making, of the types that its layers keep."""

    def __init__(self):
        super().__init__()
        self.rnn, self.conv, self.scale = nn.LSTM(4, 4), nn.Conv1d(1, 1, 1), 1.0
        self.sizes = [1]

    @torch.jit.export
    def set_scale(self, scale: float):
        self.scale = scale

    def forward(self, input):
        outputs, shape = [], self.sizes[:]
        for _ in range(2):
            outputs += [self.rnn(self.conv(input))[0] * self.scale]
        shape += [8]
        return torch.cat(outputs).view(shape)


# An export runs the model, and so changes a constant.
EXPORTED = {
    "buffer": lambda: Lambda(lambda net, x: x * 0 + net.total.add_(1)),
    "constant": with_constant,
}
SCRIPTED = {"attribute": Assigning(), "list": Appending(), "fork": Forking(), "sparse": Sparse()}


@pytest.fixture(scope="module", params=[0, 2])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    put(mlp(0), folder / "mlp.pt2")
    for kind, description in {
        "plain": "",
        "stateful": "stateful",
        "shared": "shared_state",
    }.items():
        for name, make in EXPORTED.items():
            put(make(), folder / f"{kind}_{name}.pt2")
        for name, model in SCRIPTED.items():
            torch.jit.script(model).save(folder / f"{kind}_{name}.pt")
        for name in (EXPORTED | SCRIPTED) if description else ():
            (folder / f"{kind}_{name}.json").write_text(f'{{"{description}": true}}')
    with Served(folder, "--workers", request.param) as server:
        yield server


@pytest.mark.parametrize("name", EXPORTED | SCRIPTED)
@pytest.mark.parametrize("kind", ["plain", "stateful"])
def test_a_model_that_changes_itself_is_refused_outside_a_sequence(server, kind, name):
    for _ in range(2):
        status, answer = server.infer(f"{kind}_{name}", ROW)
        assert status == {"plain": 400, "stateful": 503}[kind]
        assert '"shared_state": true' in answer["error"]


@pytest.mark.parametrize("name", EXPORTED | SCRIPTED)
def test_state_that_is_shared_on_purpose_is_one_for_all_workers(server, name):
    waiting = [server.start_infer(f"shared_{name}", ROW) for _ in range(12)]
    counts = sorted(output_in(answer_on(each))[0, 0].item() for each in waiting)
    assert counts == [counts[0] + i for i in range(12)]


def test_a_script_that_changes_only_its_own_lists_is_served(tmp_path):
    model = Stateless()
    torch.jit.script(model).save(tmp_path / "model.pt")
    with Served(tmp_path, "--workers", 0) as server:
        torch.testing.assert_close(output_in(server.infer("model", ROW)), model(ROW))


@pytest.mark.parametrize("name", [*EXPORTED, "attribute", "list", "fork"])
def test_each_sequence_has_its_own_state_which_starts_from_the_files(server, name):
    def count(sequence, **flags):
        return output_in(server.step(f"plain_{name}", sequence, ROW, **flags))[0, 0].item()

    first = count(1, start=True)
    counts = [
        count(1),
        count("1", start=True),
        count(1, end=True),
        count("1"),
        count(1, start=True),
    ]
    assert [each - first for each in counts] == [1, 0, 2, 1, 0]
    assert "sequence_id" in server.infer(f"plain_{name}", ROW)[1]["error"]


def test_a_sparse_state_is_refused(server):
    status, answer = server.step("plain_sparse", 1, ROW, start=True)
    assert status == 503 and "sparse" in answer["error"]


def test_a_sequence_id_changes_nothing_for_a_model_without_state(server):
    for sequence in (7, "chat", 0, ""):
        torch.testing.assert_close(output_in(server.step("mlp", sequence, ROW)), mlp(0)(ROW))
    assert_gives(server, "mlp", mlp(0))
