"""Readiness, warm models, logs, and what a folder passes over."""

import json
import os
import re
import signal
from datetime import UTC, datetime

import torch
from processes import run, wait_until
from serving import Served, assert_gives, mlp, output_in, put

ROW = torch.ones(1, 4)


def is_ready(server):
    return server.ask("/v2/health/ready")[0] == 200


def resident(server):
    return {(each["name"], each["version"]) for each in server.index() if each.get("resident")}


def test_it_is_ready_while_it_has_a_worker_and_a_model_that_works(tmp_path):
    (tmp_path / "a.pt2").write_bytes(b"half a download")
    with Served(tmp_path) as server:
        assert "are broken" in server.ask("/v2/health/ready")[1]["error"]
        assert server.ask("/v2/health/live")[0] == 200
        put(mlp(0), tmp_path / "b/model.pt2")
        wait_until(lambda: is_ready(server), "the new model")
        assert_gives(server, "b", mlp(0))

        def has_none():
            for pid in server.workers():
                os.kill(pid, signal.SIGSTOP)
            return "no worker" in server.ask("/v2/health/ready")[1].get("error", "")

        wait_until(has_none, "the workers' end")
        wait_until(lambda: is_ready(server), "a new worker")


def test_preloaded_models_are_warm_once_it_is_ready_and_pins_stay(tmp_path):
    for seed, name in enumerate(["cold", "other", "described", "preloaded"]):
        put(mlp(seed, 200), tmp_path / f"{name}.pt2")
    (tmp_path / "described.json").write_text('{"pin": true}')
    with Served(tmp_path, "--preload", "preloaded", "--capacity", "400KiB") as server:
        wait_until(lambda: is_ready(server), "the preloading")
        assert resident(server) == {("described", "1"), ("preloaded", "1")}
        for name in ["cold", "other"] * 2:
            assert server.infer(name, ROW)[0] == 200
        assert server.metric("evictions_total", model="described") == 0
        (tmp_path / "described.json").unlink()

        def is_evicted():
            assert [server.infer(name, ROW)[0] for name in ("cold", "other")] == [200, 200]
            return server.metric("evictions_total", model="described")

        wait_until(is_evicted, "the pin's end")
    assert (
        'no model "absent"'
        in run(["torchrig", "serve", tmp_path, "--preload", "absent"], status=2).err
    )
    with Served(tmp_path, "--pin", "cold", "--pin", "other", "--capacity", "200KiB") as server:
        wait_until(lambda: "cannot be warmed" in server.err, "the second pin")
        assert not is_ready(server)


def test_a_warm_models_new_version_takes_traffic_once_it_is_warm(tmp_path):
    put(mlp(1, 200), tmp_path / "m/1/model.pt2")
    with Served(tmp_path, "--pin", "m", "--capacity", "400KiB") as server:
        wait_until(lambda: is_ready(server), "the preloading")
        for seed, version in (2, "2"), (3, "2"), (4, "3"):
            before, after = output_in(server.infer("m", ROW)), mlp(seed, 200)(ROW)
            put(mlp(seed, 200), tmp_path / f"m/{version}/model.pt2")

            def has_changed(before=before, after=after):
                answer = server.infer("m", ROW)
                found = output_in(answer)
                assert found.allclose(before) or found.allclose(after, atol=1e-5)
                return not found.allclose(before) and answer[1]["model_version"]

            assert wait_until(has_changed, "the new version") == version
            assert server.err.count("is warm") == seed
        assert server.metric("loads_total", model="m") == 4 and is_ready(server)


def test_a_warm_version_answers_while_its_successor_is_broken(tmp_path):
    put(mlp(1), tmp_path / "m/1/model.pt2")
    (tmp_path / "m/config.pbtxt").write_text("model_warmup {}")
    with Served(tmp_path) as server:
        wait_until(lambda: "is warm" in server.err, "the warming")
        (tmp_path / "m/2").mkdir()
        (tmp_path / "m/2/model.pt2").write_text("half")
        wait_until(lambda: "Version 2 cannot be served" in server.err, "the try")
        assert_gives(server, "m", mlp(1))
        assert is_ready(server)
        put(mlp(2), tmp_path / "m/2/model.pt2")
        wait_until(lambda: server.infer("m", ROW)[1]["model_version"] == "2", "the successor")
        (tmp_path / "m/2/model.pt2").unlink()
        (tmp_path / "m/1/model.pt2").unlink()
        wait_until(lambda: server.infer("m", ROW)[0] == 404, "the model's end")


def test_what_looks_like_a_model_and_is_passed_over_is_named(tmp_path):
    put(mlp(0), tmp_path / "a.pt2")
    reasons = {
        "a.pt": "has the same name",
        "b.onnx": "only exported programs",
        "c/01/model.pt2": "no zero in front",
        "d/1/model.onnx": "has no model.pt2",
        "e/weights.safetensors": "serves only its model.pt2",
    }
    for path in [*reasons, "notes.txt"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("")
    (tmp_path / "f.pt2").symlink_to("nowhere")
    with Served(tmp_path, "--workers", 0) as server:
        found = {each["name"]: each["reason"] for each in server.index() if "reason" in each}
    assert sorted(found) == ["a.pt", "b.onnx", "c/01", "d/1", "e/weights.safetensors", "f.pt2"]
    for name, reason in zip(sorted(found), [*reasons.values(), "leads to none"], strict=True):
        assert (
            reason in found[name] and server.err.count(f'WARNING "{name}": It is not served') == 1
        )


def test_the_log_tells_of_versions_moves_and_workers(tmp_path):
    odd = 'a\n"b'
    put(mlp(0, 200), tmp_path / f"{odd}.pt2")
    put(torch.nn.Sequential(mlp(1, 200), torch.nn.Softmax(0)), tmp_path / "mixing.pt2")
    with Served(tmp_path, "--capacity", "200KiB", "--log-format", "json") as server:
        assert [server.infer(name, ROW)[0] for name in (odd, "mixing")] == [200, 200]
        os.kill(server.workers()[0], signal.SIGKILL)
        wait_until(lambda: '"eviction"' in server.err and "worker_lost" in server.err, "the log")
    lines = [json.loads(line) for line in server.err.splitlines()]
    said = {(line["event"], line.get("model")): line["message"] for line in lines}
    assert "is batched, up to 64" in said["version", odd]
    assert re.search("is not batched: .*softmax", said["version", "mixing"])
    assert {("load", odd), ("eviction", odd), ("worker_lost", None)} <= said.keys()
    assert abs((datetime.now(UTC) - datetime.fromisoformat(lines[0]["time"])).total_seconds()) < 600
    with Served(tmp_path, "--workers", 0) as server:
        assert re.fullmatch(r'\S+Z INFO "a\\n\\"b": Version 1 is loaded.*\n', server.err)
    with Served(tmp_path, "--workers", 0, "--log-level", "warning") as server:
        assert server.err == ""
        (tmp_path / "mixing.json").write_text('{"a\\nb": 1}')
        assert server.infer("mixing", ROW)[0] == 503
        wait_until(lambda: "ERROR" in server.err, "the log")
        assert '"a\\nb"' in server.err and server.err.count("\n") == 1
