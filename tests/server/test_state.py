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


EXPORTED = {
    "buffer": Lambda(lambda net, x: x * 0 + net.total.add_(1)),
    "constant": with_constant(),
}
SCRIPTED = {"attribute": Assigning(), "list": Appending()}


@pytest.fixture(scope="module", params=[0, 2])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    put(mlp(0), folder / "mlp.pt2")
    for kind, description in {
        "plain": "",
        "stateful": "stateful",
        "shared": "shared_state",
    }.items():
        for name, model in EXPORTED.items():
            put(model, folder / f"{kind}_{name}.pt2")
        for name, model in SCRIPTED.items():
            torch.jit.script(model).save(folder / f"{kind}_{name}.pt")
        for name in (EXPORTED | SCRIPTED) if description else ():
            (folder / f"{kind}_{name}.json").write_text(f'{{"{description}": true}}')
    with Served(folder, "--workers", request.param) as server:
        yield server


@pytest.mark.parametrize("name", EXPORTED | SCRIPTED)
@pytest.mark.parametrize("kind", ["plain", "stateful"])
def test_a_model_that_changes_itself_is_refused(server, kind, name):
    for _ in range(2):
        status, answer = server.infer(f"{kind}_{name}", ROW)
        assert status == 503 and '"shared_state": true' in answer["error"]


@pytest.mark.parametrize("name", EXPORTED | SCRIPTED)
def test_state_that_is_shared_on_purpose_is_one_for_all_workers(server, name):
    waiting = [server.start_infer(f"shared_{name}", ROW) for _ in range(12)]
    assert sorted(output_in(answer_on(each))[0, 0] for each in waiting) == list(range(1, 13))


def test_a_sequence_is_refused_since_none_is_kept_apart(server):
    for sequence in (7, "chat"):
        status, answer = server.infer("mlp", ROW, parameters={"sequence_id": sequence})
        assert status == 400 and "sequence_id" in answer["error"]
    for none in (0, ""):
        assert server.infer("mlp", ROW, parameters={"sequence_id": none})[0] == 200
    assert_gives(server, "mlp", mlp(0))
