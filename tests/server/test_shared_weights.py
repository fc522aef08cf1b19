"""Equal weights are held once, whatever files they came from, and no answer shows it."""

import pytest
import torch
from serving import Lambda, Served, assert_gives, output_in, put
from torch import nn

both_ways = pytest.mark.parametrize("workers", [1, 0])
WIDTH = 256
# A model has 278 KiB, of which 16 are its head's.
CAPACITY = "380KiB"


class Tuned(nn.Module):
    """All have one backbone, and each seed gives another head."""

    def __init__(self, seed, backbone=0):
        super().__init__()
        torch.manual_seed(backbone)
        self.backbone = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        torch.manual_seed(100 + seed)
        self.head = nn.Linear(WIDTH, 16)

    def forward(self, input):
        return self.head(self.backbone(input).tanh())


def room_for(tensor):
    return -(-tensor.nbytes // 512) * 512


def share_of(model, sharers):
    """Its head, and its part of each tensor of the backbone."""
    own = sum(map(room_for, model.head.parameters()))
    return own + sum(room_for(x) // sharers for x in model.backbone.parameters())


def put_all(folder, count):
    models = {f"m{seed}": Tuned(seed) for seed in range(count)}
    for name, model in models.items():
        put(model, folder / f"{name}.pt2")
    return models


def assert_all_give(server, models):
    for name in [*models] * 2:
        assert_gives(server, name, models[name])


def assert_held_once(server, models):
    for name, model in models.items():
        assert server.metric("resident_bytes", model=name) == share_of(model, len(models))


def unload(server, name):
    assert server.ask(f"/v2/repository/models/{name}/unload", "")[0] == 200


@both_ways
def test_whole_exports_with_one_backbone_fit_where_one_does(tmp_path, workers):
    models = put_all(tmp_path, 5)
    with Served(tmp_path, "--capacity", CAPACITY, "--workers", workers) as server:
        assert_all_give(server, models)
        assert_held_once(server, models)
        assert (server.metric("loads_total"), server.metric("evictions_total")) == (5, 0)

        unload(server, "m0")
        others = {name: model for name, model in models.items() if name != "m0"}
        assert_held_once(server, others)
        assert_all_give(server, others)
        assert server.metric("loads_total") == 5
        for name in others:
            unload(server, name)
        assert server.metric("resident_bytes") == 0
        assert_all_give(server, models)


@both_ways
def test_an_exported_program_and_torchscript_share_a_backbone(tmp_path, workers):
    models = put_all(tmp_path, 1) | {"script": Tuned(1)}
    torch.jit.script(models["script"]).save(tmp_path / "script.pt")
    with Served(tmp_path, "--capacity", CAPACITY, "--workers", workers) as server:
        assert_all_give(server, models)
        assert_held_once(server, models)
        assert server.metric("evictions_total") == 0


def test_tensors_that_differ_in_one_late_element_are_not_shared(tmp_path):
    models = {"original": Tuned(0)}
    for place in WIDTH * WIDTH - 1, WIDTH * WIDTH - 4321:
        models[f"at{place}"] = model = Tuned(0)
        model.backbone[2].weight.detach().view(-1)[place] += 5
        x = torch.rand(2, 4)
        assert (model(x) - models["original"](x)).abs().max() > 1e-3
    for name, model in models.items():
        put(model, tmp_path / f"{name}.pt2")
    with Served(tmp_path) as server:
        assert_all_give(server, models)
        own = model.backbone[2].weight.nbytes
        shared = sum(room_for(x) // 3 for x in model.parameters() if x.nbytes != own)
        assert [server.metric("resident_bytes", model=name) for name in models] == [
            own + shared
        ] * 3


@both_ways
def test_shared_weights_outlive_the_file_that_they_came_from(tmp_path, workers):
    models = put_all(tmp_path, 5)
    stranger = put(Tuned(0, backbone=1), tmp_path / ".aside/stranger.pt2")
    with Served(tmp_path, "--capacity", CAPACITY, "--workers", workers) as server:

        def assert_the_rest_are_right():
            """Those that are resident, and once their weights must be read again."""
            assert_all_give(server, models)
            for name in models:
                unload(server, name)
            assert_all_give(server, models)

        assert_all_give(server, models)
        (tmp_path / "m0.pt2").unlink()
        del models["m0"]
        assert server.infer("m0", torch.ones(1, 4))[0] == 404
        assert_the_rest_are_right()

        # In place, so that not even an open descriptor still has the old weights.
        (tmp_path / "m1.pt2").write_bytes(stranger.read_bytes())
        del models["m1"]
        assert_the_rest_are_right()
        assert_gives(server, "m1", Tuned(0, backbone=1))
        assert_all_give(server, models)

        models["m2"] = Tuned(9, backbone=2)
        put(models["m2"], tmp_path / "m2.pt2")
        assert_the_rest_are_right()


class Tally(nn.Module):
    """Its buffer is as large as a weight, and starts equal to its own parameter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.start = nn.Parameter(torch.randint(100, (WIDTH, WIDTH)).float())
        self.register_buffer("total", self.start.detach().clone())

    def forward(self, input):
        self.total.add_(input.sum())
        return input * 0 + (self.total - self.start).mean()


@both_ways
def test_equal_buffers_that_are_written_to_are_not_shared(tmp_path, workers):
    for name in "ab":
        put(Tally(), tmp_path / f"{name}.pt2")
    torch.jit.script(Tally()).save(tmp_path / "c.pt")
    for name in "abc":
        (tmp_path / f"{name}.json").write_text('{"shared_state": true}')
    reader = Lambda(lambda net, x: x + net.inner.total[-1, -4:], inner=Tally())
    put(reader, tmp_path / "reader.pt2")
    with Served(tmp_path, "--workers", workers) as server:
        for turn in 1, 2, 3:
            for name, step in {"a": 1.0, "b": 10.0, "c": 100.0}.items():
                assert_gives(server, "reader", reader)
                found = output_in(server.infer(name, torch.full((1, 4), step)))
                assert found[0, 0] == 4 * step * turn
