"""torchrig serve --device, whose workers share the weights through CUDA's IPC."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from files import call as command
from serving import OVERRUN, Lambda, Served, assert_gives, mlp, output_in, put, put_faulty
from torch import nn

WIDTH = 500
MODEL_BYTES = 4 * WIDTH * WIDTH


def embedder():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 32)).eval()


def deep():
    torch.manual_seed(0)
    hidden = (nn.Linear(WIDTH, WIDTH) for _ in range(8))
    return nn.Sequential(nn.Linear(4, WIDTH), *hidden, nn.Linear(WIDTH, 3)).eval()


def counting(net, x):
    net.total.add_(1)
    return x * 0 + net.total


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, input):
        return input * 0 + self.total.add_(1)


@pytest.fixture(scope="module")
def serve(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("models")
    for seed in range(5):
        put(mlp(seed, WIDTH), folder / f"m{seed}.pt2")
    put(deep(), folder / "deep.pt2")
    put(embedder(), folder / "embedder.pt2", (torch.arange(5),))
    command("torchrig", "quantize", folder / "embedder.pt2", folder / "int8.pt2")
    put(Lambda(counting), folder / "counter.pt2")
    (folder / "counter.json").write_text('{"shared_state": true}')
    put(Lambda(counting), folder / "own.pt2")
    torch.jit.script(Counting()).save(folder / "own_script.pt")
    torch.jit.script(embedder()).save(folder / "script.pt")
    options = [*put_faulty(folder), "--device", device, "--capacity", 3 * MODEL_BYTES]
    return lambda workers: Served(folder, *options, "--workers", workers)


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_models_that_evict_each_other_or_stream_answer_as_in_python(serve, workers):
    models = {f"m{seed}": mlp(seed, WIDTH) for seed in range(5)} | {"deep": deep()}
    with serve(workers) as server, ThreadPoolExecutor(8) as clients:
        names = list(models) * 40
        list(clients.map(lambda name: assert_gives(server, name, models[name]), names))
        assert server.metric("evictions_total") > 10
        counts = [output_in(server.infer("counter", torch.ones(1, 4)))[0, 0] for _ in range(3)]
        assert counts == [1, 2, 3]
        for name in ["own", "own_script"]:
            steps = [
                server.step(name, each, torch.ones(1, 4), start=i < 2)
                for i, each in enumerate([1, 2, 1, 1, 2])
            ]
            assert [output_in(each)[0, 0] for each in steps] == [1, 1, 2, 3, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_token_is_a_400_and_costs_no_worker(serve, workers):
    good = torch.tensor([0, 49])
    with serve(workers) as server:
        for name in ["embedder", "int8", "script"]:
            for bad in (50, -1):
                status, answer = server.infer(name, torch.tensor([3, bad]))
                assert status == 400, answer
            found = output_in(server.infer(name, good))
            tolerance = 0.05 if name == "int8" else 1e-5
            torch.testing.assert_close(found, embedder()(good), atol=tolerance, rtol=0)
        assert server.metric("worker_restarts_total") == 0


def test_a_killed_worker_is_replaced(serve):
    with serve(1) as server:
        for count in (1, 2):
            assert_gives(server, "m0", mlp(0, WIDTH))
            for pid in server.workers()[:count]:
                os.kill(pid, signal.SIGKILL)
        assert_gives(server, "m0", mlp(0, WIDTH))
        server.send(signal.SIGTERM)
        assert server.finish().status == 0


def test_a_worker_whose_device_has_failed_is_replaced(serve):
    with serve(1) as server:
        assert server.infer("faulty", OVERRUN)[0] != 200
        assert_gives(server, "m0", mlp(0, WIDTH))
        assert server.ask("/v2/health/live")[0] == 200


def test_a_server_whose_own_device_has_failed_is_not_live(serve, device):
    if device == "cpu":
        pytest.skip("the CPU does not fail")
    with serve(0) as server:
        assert server.ask("/v2/health/live")[0] == 200
        assert server.infer("faulty", OVERRUN)[0] == 500
        assert server.ask("/v2/health/live")[0] == 503
