"""Repositories and requests as Triton's users have them."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from serving import Served, assert_gives, body_of, mlp, output_in, put, status_in
from torch import Tensor, nn
from tritonclient.utils import InferenceServerException

ROW = torch.ones(1, 4)


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b, a.sum(1)


class Flexible(nn.Module):
    def forward(
        self, features: dict[str, Tensor], more: list[Tensor] | None = None, times: int = 2
    ):
        total = features["a"] - features["b"]
        if more is not None:
            total = total + torch.cat(more).sum()
        return total * times


class Accumulator(nn.Module):
    def forward(self, input, start, id, total):
        total = torch.where(start > 0, input, total + input)
        return total + id, total


class Scaled(nn.Module):
    def forward(self, input, by):
        return input * by


def tensor(side, name, dims="[4]", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} {more} }}\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    # No other model has these weights, so all their bytes count as its own.
    put(mlp(7), folder / "mlp.pt2")
    put(mlp(1), folder / "pinned.pt2")
    put(Scaled(), folder / "scaled.pt2", (torch.ones(2, 4), torch.tensor(2.0)), None)
    torch.jit.script(Flexible()).save(folder / "flexible.pt")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Served(folder, "--max-body", "1MiB", "--pin", "pinned") as server:
        yield server


@pytest.fixture
def add(folder, request):
    """Makes a model's folder, and returns the model's name."""

    def add(config, *models, file="model.pt", encoding="utf-8"):
        place = folder / "".join(filter(str.isalnum, request.node.name))[-200:]
        for version, model in enumerate(models, 1):
            (place / str(version)).mkdir(parents=True, exist_ok=True)
            torch.jit.script(model).save(place / str(version) / file)
        (place / "config.pbtxt").write_text(config, encoding)
        return place.name

    return add


def infer(server, model, **inputs):
    return server.ask(f"/v2/models/{model}/infer", body_of(**inputs))


@pytest.mark.parametrize("names", [("b", "a"), ("IN__1", "IN__0"), ("b", "IN__0")])
def test_inputs_bind_by_name_or_index_before_position(server, add, names):
    outputs = tensor("output", "SUM__1", "[1]", "reshape { shape: [] }") + tensor(
        "output", "OUT__0"
    )
    config = "max_batch_size: 2\n" + "".join(tensor("input", name) for name in names) + outputs
    model, (a, b) = add(config, Difference()), torch.rand(2, 2, 4)
    status, answer = infer(server, model, **dict(zip(names, (b, a), strict=True)))
    assert [each["name"] for each in answer["outputs"]] == ["SUM__1", "OUT__0"]
    torch.testing.assert_close(output_in((status, answer)), a.sum(1, keepdim=True))
    assert answer["outputs"][1]["data"] == pytest.approx((a - b).flatten().tolist())
    status, answer = infer(server, model, **dict.fromkeys(names, torch.ones(3, 4)))
    assert status == 400 and "max_batch_size of 2" in answer["error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_may_be_written_in_each_of_protobufs_ways(server, add, encoding):
    config = """# A comment, with an unclosed " and é
        platform: 'pytorch' "_libtorch"; default_model_filename: "tr\\141ced.bin",
        max_batch_size : 0x8 dynamic_batching: <> instance_group [{count: 2, kind: KIND_GPU}]
        parameters: { key: "INFERENCE_MODE" value: { string_value: "true" } }
        input [ { name: "x#" data_type: TYPE_FP32 dims: 2 dims: [2,] reshape: {shape: 4} } ]
    """.replace("\n", "\r\n")
    model = add(config, mlp(0), file="traced.bin", encoding=encoding)
    x = torch.rand(3, 2, 2)
    torch.testing.assert_close(output_in(infer(server, model, **{"x#": x})), mlp(0)(x.flatten(1)))
    found = server.ask(f"/v2/models/{model}/config")[1]
    assert (found["max_batch_size"], found["input"][0]["dims"]) == (8, [2, 2])
    assert "dynamic_batching" in found


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", ["3"]),
        ("version_policy { all {} }", ["1", "2", "3"]),
        ("version_policy { latest { num_versions: 2 } }", ["2", "3"]),
        ("version_policy { specific { versions: [1, 2] } }", ["1", "2"]),
    ],
)
def test_the_version_policy_is_followed(server, add, policy, versions):
    model = add(policy, mlp(1), mlp(2), mlp(3))
    assert server.ask(f"/v2/models/{model}")[1]["versions"] == versions
    assert_gives(server, model, mlp(int(versions[-1])))
    left_out = [each["name"] for each in server.index() if each["name"].startswith(f"{model}/")]
    assert left_out == [f"{model}/{each}" for each in "123" if each not in versions]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('backend: "onnxruntime"', '"backend" in line 1 is "onnxruntime"'),
        ("\nensemble_scheduling {}", '"ensemble_scheduling" in line 2 could change answers'),
        ("model_transaction_policy { decoupled: true }", '"decoupled"'),
        (tensor("input", "x", more="allow_ragged_batch: true"), '"allow_ragged_batch"'),
        (tensor("input", "x", more="reshape { shape: [5] }"), "as many elements"),
        (tensor("input", "x") + tensor("input", "y"), 'the described "y" has no place'),
        (tensor("input", "input") + tensor("input", "X__0"), "two of its described inputs"),
        ('input { name: "x" data_type: TYPE_STRING dims: 1 }', "a type of numbers"),
        (tensor("output", "b__1") + tensor("output", "a"), "with __N, or none"),
        (tensor("input", "ARGS[0]"), "Use INPUT__N"),
        ('parameters { key: "OTHER" }', '"OTHER"'),
        ("max_batch_size: eight", "must be a whole number"),
        ("input [ {", "the end of the file"),
        ("a {" * 1000, "limit of 32 levels"),
    ],
    ids=range(14),
)
def test_what_is_not_followed_refuses_the_model_by_name(server, add, config, message):
    status, answer = server.infer(add(config, mlp(0)), ROW)
    assert status == 503 and message in answer["error"]


@pytest.mark.parametrize(("comment", "encoding"), [("café", "cp1252"), ("\0", "utf-8")])
def test_a_configuration_is_never_read_in_part(server, add, comment, encoding):
    model = add(f"\n# {comment}\nmax_batch_size: 1\n", mlp(0), encoding=encoding)
    status, answer = server.infer(model, ROW)
    assert status == 503 and "line 2 has a zero, or a character that is not" in answer["error"]


def test_what_triton_would_read_otherwise_is_followed_or_refused(server, add, folder):
    model = add(tensor("input", "b") + tensor("input", "first"), Difference())
    assert "point to different arguments" in infer(server, model, b=ROW, first=ROW)[1]["error"]
    add('platform: "pytorch_libtorch"', mlp(0))
    put(mlp(1), folder / model / "1/model.pt2")
    assert_gives(server, model, mlp(0))
    shutil.rmtree(folder / model)
    add('default_model_filename: "net.pt" batch_input {}', mlp(0), file="net.pt")
    assert [
        "batch_input" in each["reason"] for each in server.index() if each["name"] == model
    ] == [True]


def test_sequences_with_controls_and_implicit_state(server, add):
    config = f"""max_batch_size: 4 {tensor("input", "INPUT__0")} {tensor("output", "OUTPUT__0")}
        sequence_batching {{
          max_sequence_idle_microseconds: 60000000 oldest {{}}
          control_input [
            {{ name: "START__1"
               control [{{ kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] }}] }},
            {{ name: "ID__2" control [{{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 }}] }}
          ]
          state {{ input_name: "IN__3" output_name: "OUT__1" data_type: TYPE_FP32 dims: 4 }}
        }}"""
    model = add(config, Accumulator())
    answers = [
        server.step(model, sequence, {"INPUT__0": ROW}, start=i < 2)
        for i, sequence in enumerate([100, 200, 100, 100, 200])
    ]
    assert [output_in(each)[0, 0] for each in answers] == [101, 201, 102, 103, 202]
    assert len(answers[0][1]["outputs"]) == 1
    assert server.step(model, "text", {"INPUT__0": ROW}, start=True)[0] == 400


def test_torchscript_takes_dicts_lists_and_defaults(server):
    a, b = torch.rand(2, 2, 4)
    for inputs in {"a": a, "b": b}, {"features.b": b, "features.a": a}:
        torch.testing.assert_close(output_in(infer(server, "flexible", **inputs)), 2 * (a - b))
    more = {"more.0": ROW, "more.1": ROW, "times": torch.tensor([3])}
    found = output_in(infer(server, "flexible", **inputs, **more))
    torch.testing.assert_close(found, 3 * (a - b + 8))
    assert (
        'unknown input "more.1"'
        in infer(server, "flexible", **inputs, **{"more.1": ROW})[1]["error"]
    )
    assert (
        'lacks the input "features"' in infer(server, "flexible", times=more["times"])[1]["error"]
    )


def test_a_scalar_may_have_the_shape_of_one(server):
    for by in torch.tensor(3.0), torch.tensor([3.0]):
        assert output_in(infer(server, "scaled", input=torch.ones(2, 4), by=by)).sum() == 24


def test_a_raw_request_gets_its_shape_from_its_length(server):
    x, raw = torch.rand(3, 4), {"Inference-Header-Content-Length": "0"}
    status, answer = server.ask("/v2/models/mlp/infer", x.numpy().tobytes(), raw)
    assert status == 200
    np.testing.assert_allclose(
        np.frombuffer(answer[-36:], np.float32), mlp(7)(x).detach().flatten(), atol=1e-6
    )
    assert (
        "do not make one FP32 [-1, 4]"
        in server.ask("/v2/models/mlp/infer", bytes(20), raw)[1]["error"]
    )
    assert "one input" in server.ask("/v2/models/scaled/infer", bytes(32), raw)[1]["error"]


def test_compressed_requests_stay_within_the_limit(server):
    given = triton.InferInput("input", [1, 4], "FP32").set_data_from_numpy(ROW.numpy())
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        for way in "gzip", "deflate":
            found = client.infer("mlp", [given], request_compression_algorithm=way).as_numpy(
                "output"
            )
            np.testing.assert_allclose(found, mlp(7)(ROW).detach(), atol=1e-6)
    text = json.dumps(body_of(input=ROW)).encode()
    bodies = [
        gzip.compress(text[:9]) + gzip.compress(text[9:]),
        gzip.compress(text + b" " * 2**20),
        gzip.compress(text)[:-3],
        text,
    ]
    statuses = [
        server.ask("/v2/models/mlp/infer", each, {"Content-Encoding": "gzip"})[0] for each in bodies
    ]
    assert statuses == [200, 413, 400, 400]


def test_head_has_gets_status_and_length_and_no_body(server):
    head, whole = (server.raw(b"%s /v2 HTTP/1.0\r\n\r\n" % verb) for verb in (b"HEAD", b"GET"))
    assert status_in(head) == 200 and head == whole.partition("{")[0]


def test_load_only_warms_and_unload_spares_pins(server):
    def resident():
        return {each["name"] for each in server.index() if each.get("resident")} & {"mlp", "pinned"}

    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        for name in "mlp", "pinned":
            client.load_model(name)
        assert resident() == {"mlp", "pinned"}
        for name in "mlp", "pinned":
            client.unload_model(name)
        assert resident() == {"pinned"}
        assert_gives(server, "mlp", mlp(7))
        for more in {"config": "{}"}, {"config": "{}", "files": {"file:1/model.pt": bytes(5000)}}:
            with pytest.raises(InferenceServerException, match="only what is in its folder"):
                client.load_model("mlp", **more)
        with pytest.raises(InferenceServerException, match="no model"):
            client.load_model("other")
    statistics = server.statistics("mlp")
    assert statistics["memory_usage"][0]["byte_size"] > 4 * 64 * 64
    assert all(
        statistics["inference_stats"][f"compute_{each}"]["ns"] > 0
        for each in ("input", "infer", "output")
    )
