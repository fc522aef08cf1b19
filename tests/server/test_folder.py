"""What is served from a folder, as its files come, go and break."""

import json
import re
import resource
import shutil
from pathlib import Path

import pytest
import torch
from serving import Lambda, Served, assert_gives, body_of, mlp, output_in, put
from torch import nn

both_ways = pytest.mark.parametrize("workers", [0, 2])


def problem_of(server, name):
    status, answer = server.infer(name, torch.ones(1, 4))
    assert status == 503
    [entry] = [each for each in server.ask("/v2/repository/index", "")[1] if each["name"] == name]
    assert (entry["state"], server.metric("ready", model=name)) == ("UNAVAILABLE", 0)
    return answer["error"]


@both_ways
def test_files_come_change_break_and_go_without_a_restart(tmp_path, workers):
    with Served(tmp_path, "--workers", workers) as server:
        assert "no models yet" in server.out
        for seed in (0, 1):
            put(mlp(seed, 8 + seed), tmp_path / "a.pt2")
            assert_gives(server, "a", mlp(seed, 8 + seed))
        first = put(mlp(2), tmp_path / "b/1/model.pt2")
        (tmp_path / "b/2").mkdir()
        (tmp_path / "b/2/model.pt2").write_bytes(first.read_bytes()[:5000])
        assert_gives(server, "b", mlp(2))
        shutil.copyfile(tmp_path / "a.pt2", tmp_path / "b/2/model.pt2")
        assert_gives(server, "b", mlp(1, 9))

        (tmp_path / "a.pt2").write_bytes(first.read_bytes()[:5000])
        torch.save(mlp(0).state_dict(), tmp_path / "weights.pt")
        assert "a.pt2" in problem_of(server, "a") and str(tmp_path) not in problem_of(server, "a")
        assert "weights alone cannot be served" in problem_of(server, "weights")
        shutil.copyfile(first, tmp_path / "a.pt2")
        assert_gives(server, "a", mlp(2))
        assert server.metric("loads_total", model="a") == 3
        (tmp_path / "a.pt2").unlink()
        assert server.infer("a", torch.ones(1, 4))[0] == 404
        assert_gives(server, "b", mlp(1, 9))


@both_ways
def test_models_are_evicted_and_streamed_within_the_capacity(tmp_path, workers):
    torch.manual_seed(0)
    models = {f"m{seed}": mlp(seed, 200) for seed in range(3)}
    models["deep"] = nn.Sequential(nn.Linear(4, 200), *(nn.Linear(200, 200) for _ in range(6)))
    models["table"] = Lambda(
        lambda net, x: net.embed((x[:, :1] * 9999).long()), embed=nn.Embedding(12_000, 4)
    )
    for name, model in models.items():
        put(model, tmp_path / f"{name}.pt2")
    put(mlp(0, 400), tmp_path / "wide.pt2")
    with Served(tmp_path, "--capacity", "400KiB", "--workers", workers) as server:
        for name in [*models] * 4:
            assert_gives(server, name, models[name])
            assert server.metric("resident_bytes") <= 400 << 10
        assert server.metric("evictions_total", model="m0") >= 3
        assert re.search("but the whole pool has 409600.*--capacity", problem_of(server, "wide"))


def test_more_models_than_descriptors(tmp_path):
    put(mlp(0, 4), tmp_path / "0.pt2")
    for i in range(1, 400):
        shutil.copyfile(tmp_path / "0.pt2", tmp_path / f"{i}.pt2")
    with Served(
        tmp_path,
        "--capacity",
        "100KiB",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    ) as server:
        for i in [*range(400), 0, 1]:
            assert_gives(server, str(i), mlp(0, 4))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, input, times: int, shift: float = 0.5):
        self.calls += 1
        return input * times * self.calls + shift, self.calls


@both_ways
def test_torchscript_with_and_without_its_signature(tmp_path, workers):
    torch.jit.script(mlp(0)).save(tmp_path / "plain.pt")
    torch.jit.script(Counter()).save(tmp_path / "counter.pt")
    (tmp_path / "counter.json").write_text('{"shared_state": true}')
    torch.jit.freeze(torch.jit.script(mlp(0))).save(tmp_path / "frozen.pt")
    int8 = torch.ao.quantization.quantize_dynamic(mlp(0))
    torch.jit.script(int8).save(tmp_path / "int8.pt")
    with Served(tmp_path, "--workers", workers) as server:
        assert "as after quantizing" in problem_of(server, "int8")
        assert_gives(server, "plain", mlp(0))
        status, answer = server.infer("plain", torch.ones(1, 5))
        assert status == 500 and "1x5" in answer["error"] and "def forward" not in answer["error"]
        body = body_of(input=torch.ones(1), times=torch.tensor([2]))
        assert [
            output_in(server.ask("/v2/models/counter/infer", body)).item() for _ in range(6)
        ] == [2.5, 4.5, 6.5, 8.5, 10.5, 12.5]
        assert "as after freezing" in problem_of(server, "frozen")

        signature = {
            "inputs": [{"name": "input", "datatype": "FP32", "shape": [-1, 4]}],
            "outputs": [{"name": "scores", "datatype": "FP32", "shape": [-1, 3]}],
        }
        (tmp_path / "plain.json").write_text(json.dumps(signature | {"max_batch": 8}), "utf-8-sig")
        assert signature.items() <= server.ask("/v2/models/plain")[1].items()
        assert server.infer("plain", torch.ones(1, 4))[1]["outputs"][0]["name"] == "scores"
        assert server.infer("plain", torch.ones(1, 5))[0] == 400
        for text, message in [
            ('{"max_batch_size": 8}', 'the key "max_batch_size"'),
            ('{"inputs": [1]}', "must be a list of such as"),
            ("{", "plain.json"),
        ]:
            (tmp_path / "plain.json").write_text(text)
            assert message in problem_of(server, "plain")


def test_native_code_needs_a_flag_and_a_signature(tmp_path):
    program = torch.export.export(mlp(0), (torch.ones(2, 4),))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "native.pt2"))
    with Served(tmp_path) as server:
        assert "--trust-native-code" in problem_of(server, "native")
    with Served(tmp_path, "--trust-native-code") as server:
        assert "does not name its inputs" in problem_of(server, "native")
        signature = {
            key: [{"name": key[:-1], "datatype": "FP32", "shape": [2, width]}]
            for key, width in {"inputs": 4, "outputs": 3}.items()
        }
        (tmp_path / "native.json").write_text(json.dumps(signature))
        assert_gives(server, "native", mlp(0))
        assert (
            "no state apart" in server.step("native", 1, torch.ones(2, 4), start=True)[1]["error"]
        )
        # A worker that is killed could not remove its unpacked copy.
        mapped = Path(f"/proc/{server.workers()[0]}/maps").read_text().splitlines()
        copies = [line for line in mapped if "aotinductor" in line]
        assert copies and all(line.endswith("(deleted)") for line in copies)


@both_ways
def test_a_copy_that_keeps_the_size_and_the_time_is_the_new_model(tmp_path, workers):
    def model(seed, function):
        return Lambda(lambda net, x: function(net.inner(x)), inner=mlp(seed))

    old, new = model(0, torch.sin), model(1, torch.cos)
    served, other = put(old, tmp_path / "models/a.pt2"), put(new, tmp_path / "a.pt2")
    assert served.stat().st_size == other.stat().st_size
    shutil.copystat(served, other)
    with Served(served.parent, "--workers", workers) as server:
        assert_gives(server, "a", old)
        shutil.copy2(other, served)
        assert_gives(server, "a", new)
