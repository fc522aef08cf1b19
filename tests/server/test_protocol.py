"""The Open Inference Protocol, with Triton's own client, and what a bad request is told."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from processes import run
from serving import Lambda, Served, body_of, mlp, output_in, put
from torch import nn
from torch.export import Dim
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ODD_NAME = 'a "b"\n\\ é\'%20'
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.float32,
    torch.float64,
]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(10, 3)

    def forward(self, batch, repeats, scale=2):
        states = self.embed(batch["tokens"]) * batch["mask"][..., None] * scale
        return {"states": states.repeat(repeats, 1, 1), "table": self.embed.weight, "none": None}


class Echo(nn.Module):
    def forward(self, *values):
        return tuple(value.clone() for value in values)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    outside = tmp_path_factory.mktemp("served")
    folder = outside / "models"
    shutil.copy(put(mlp(0), folder / "mlp.pt2"), folder / f"{ODD_NAME}.pt2")
    shutil.copy(folder / "mlp.pt2", outside / "secret.pt2")
    for version in (2, 10):
        put(mlp(version), folder / "versioned" / str(version) / "model.pt2")
    shape = {0: Dim("rows", max=8), 1: Dim("length", max=20)}
    batch = {"tokens": torch.ones(2, 5).long(), "mask": torch.ones(2, 5)}
    put(
        Tagger(),
        folder / "tagger.pt2",
        (batch, 3, 2),
        ({"tokens": shape, "mask": shape}, Dim.DYNAMIC, None),
    )
    put(Echo(), folder / "echo.pt2", tuple(torch.ones(4).to(dtype) for dtype in DTYPES), None)
    put(Lambda(lambda net, x: x.log()), folder / "log.pt2")
    return folder


@pytest.fixture(scope="module", params=[0, 1], ids=["in process", "in a worker"])
def server(request, folder):
    with Served(folder, "--workers", request.param) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def given(binary=True, **arrays):
    return [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


def test_health_metadata_and_the_index(client):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    ready = [
        client.is_model_ready(*model)
        for model in [("mlp",), ("versioned", "2"), ("versioned", "3"), ("other",)]
    ]
    assert ready == [True, True, False, False]
    assert client.get_model_metadata("tagger") == {
        "name": "tagger",
        "versions": ["1"],
        "platform": "pytorch_export",
        "inputs": [
            {"name": "batch.tokens", "datatype": "INT64", "shape": [-1, -1]},
            {"name": "batch.mask", "datatype": "FP32", "shape": [-1, -1]},
            {"name": "repeats", "datatype": "INT64", "shape": [1]},
        ],
        "outputs": [
            {"name": "states", "datatype": "FP32", "shape": [-1, -1, 3]},
            {"name": "table", "datatype": "FP32", "shape": [10, 3]},
        ],
    }
    assert client.get_model_metadata("versioned")["versions"] == ["2", "10"]
    config = client.get_model_config("mlp")
    assert config["input"] == [{"name": "input", "data_type": "TYPE_FP32", "dims": [4]}]
    assert (config["max_batch_size"], client.get_model_config("echo")["max_batch_size"]) == (64, 0)
    index = [
        (entry["name"], entry["version"], entry["state"])
        for entry in client.get_model_repository_index()
    ]
    assert len(index) == 7 and index[-2:] == [
        ("versioned", "2", "READY"),
        ("versioned", "10", "READY"),
    ]


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
def test_each_datatype_comes_back_as_it_went(client, binary_in, binary_out):
    def extremes(dtype):
        if dtype == torch.bool:
            return torch.tensor([True, False, False, True])
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return torch.tensor(
            [info.min, info.max, 0, info.tiny / 4 if dtype.is_floating_point else 1], dtype=dtype
        )

    arrays = {f"values_{i}": extremes(dtype).numpy() for i, dtype in enumerate(DTYPES)}
    wanted = [triton.InferRequestedOutput(f"output.{i}", binary_out) for i in range(len(DTYPES))]
    result = client.infer("echo", given(binary_in, **arrays), outputs=wanted[::-1])
    for i, array in enumerate(arrays.values()):
        np.testing.assert_array_equal(result.as_numpy(f"output.{i}"), array, strict=True)


def test_nested_inputs_numbers_versions_and_statistics(client):
    batch = {"tokens": torch.tensor([[1, 9, 3]]), "mask": torch.tensor([[1.0, 0, 1]])}
    arrays = {f"batch.{key}": value.numpy() for key, value in batch.items()}
    result = client.infer("tagger", given(**arrays, repeats=np.array([4])), request_id='"\n')
    assert result.get_response()["id"] == '"\n'
    for name in ("states", "table"):
        np.testing.assert_array_equal(result.as_numpy(name), Tagger()(batch, 4)[name].detach())
    x = torch.rand(3, 4)
    for asked, version in ("", 10), ("2", 2):
        result = client.infer("versioned", given(input=x.numpy()), model_version=asked)
        assert result.get_response()["model_version"] == str(version)
        np.testing.assert_allclose(result.as_numpy("output"), mlp(version)(x).detach(), atol=1e-6)
    with pytest.raises(InferenceServerException, match="lacks the input"):
        client.infer("versioned", [])
    newest = client.get_inference_statistics("versioned", "10")["model_stats"][0]
    counts = [newest["inference_stats"][stage]["count"] for stage in ("success", "fail", "queue")]
    assert (newest["inference_count"], newest["execution_count"], counts) == (3, 1, [1, 1, 1])
    assert len(client.get_inference_statistics()["model_stats"]) == 7


def test_data_may_be_nested_come_first_and_be_no_finite_number(server):
    text = '\ufeff{"inputs": [{"data": [[1, 0.0, -1, Infinity], [NaN, 1e-60, -Infinity, 1E0]], '
    text += '"shape": [2, 4], "name": "input", "datatype": "FP32"}]}\r\n'
    found = output_in(server.ask("/v2/models/log/infer?x=1", text.encode()))
    expected = torch.tensor([[1, 0, -1, math.inf], [math.nan, 0, -math.inf, 1]]).log()
    torch.testing.assert_close(found, expected, equal_nan=True)


def changed(**fields):
    return {"inputs": [body_of(input=torch.ones(1, 4))["inputs"][0] | fields]}


def tagger_body(tokens, mask):
    return body_of(**{"batch.tokens": tokens, "batch.mask": mask}, repeats=torch.tensor([2]))


def test_a_bad_request_gets_a_400_that_says_what_was_expected(server):
    good = changed()
    bad = [
        ("", "not JSON"),
        (json.dumps(good)[:-2], "not JSON"),
        (json.dumps(good) + "\0{}", "more after its JSON"),
        (b'{"id": "\xff", "inputs": []}', "not JSON"),
        ([], "must be a JSON object"),
        ({}, 'needs "inputs"'),
        ("[" * 1_000_000, "limit of 20 levels"),
        ({"inputs": [0] * 30_000}, "20000 values"),
        ('{"inputs": [], "inputs": []}', '"inputs" twice'),
        (changed(name="x"), 'unknown input "x". The model takes "input" as FP32 [-1, 4]'),
        ({"inputs": good["inputs"] * 2}, '"input" twice'),
        (changed(datatype="FP64"), "is FP64 [1, 4], but the model takes FP32 [-1, 4]"),
        (changed(datatype="TEXT"), "is not one of BOOL"),
        (changed(datatype="BYTES"), "is BYTES, so its"),
        (changed(shape=[2, 2]), "is FP32 [2, 2], but"),
        (changed(shape=[2, 4]), "has 4 values, but its shape [2, 4] needs 8"),
        (changed(shape=[-1, 4]), "whole numbers from 0"),
        (changed(shape=[2**32, 2**32]), "product of at most"),
        (changed(shape=[2**64 + 1, 4]), "product of at most"),
        (changed(shape=[2**40, 0], data=[]), "product of at most"),
        (changed(data=[1, 2, 3, "4"]), "no number"),
        (changed(data=[1, 2, 3, 1e39]), '"1e+39" where a value of FP32'),
        (changed(data=[[1, 2], [3, 4]]), "nested as its shape"),
        (changed(data=[1, [2, 3, 4]]), "nested as its shape"),
        (changed(datatype="INT8", data=[1, 2, 3, 128]), '"128" where'),
        (changed(datatype="INT64", data=[1, 2, 3, 0.5]), '"0.5" where'),
        (changed(data=None), 'needs "data"'),
        (changed(parameters={"binary_data_size": 16}), "both"),
        (good | {"outputs": [{"name": "y"}]}, 'no output "y". It has "output"'),
    ]
    for body, message in bad:
        status, answer = server.ask("/v2/models/mlp/infer", body)
        assert status == 400 and message in answer["error"], (message, answer)
    for tokens, mask, message in [
        (torch.ones(9, 2).long(), torch.ones(9, 2), "(0 to 8)"),
        (torch.ones(1, 2).long(), torch.ones(1, 3), 'is 2 in "batch.tokens"'),
        (torch.full((1, 2), 10), torch.ones(1, 2), "index out of range"),
    ]:
        status, answer = server.ask("/v2/models/tagger/infer", tagger_body(tokens, mask))
        assert status == 400 and message in answer["error"], (message, answer)


def test_binary_data_must_agree_with_its_sizes(server):
    def ask(size, data, length=None):
        tensor = {
            "name": "input",
            "datatype": "FP32",
            "shape": [1, 4],
            "parameters": {"binary_data_size": size},
        }
        text = json.dumps({"inputs": [tensor]}).encode()
        return server.ask(
            "/v2/models/mlp/infer",
            text + bytes(data),
            {"Inference-Header-Content-Length": length or len(text)},
        )

    assert ask(16, 16)[0] == 200
    for answer, message in [
        (ask(12, 12), "needs 16"),
        (ask(16, 12), "12 are left"),
        (ask(16, 20), "4 bytes of binary"),
        (ask(16, 16, 999), "must be the length"),
        (ask(16, 16, "-1"), "must be the length"),
    ]:
        assert answer[0] == 400 and message in answer[1]["error"]


def test_a_name_stays_text_and_stays_in_the_folder(server, folder):
    assert server.infer(ODD_NAME, torch.ones(1, 4))[1]["model_name"] == ODD_NAME
    assert server.metric("requests_total", model=ODD_NAME, code="200") == 1
    assert server.metric("request_seconds_bucket", model=ODD_NAME, le="+Inf") == 1
    assert server.metric("loads_total", model=ODD_NAME) == 1
    assert 'a "b"\n' not in server.out
    outside = str(folder.parent / "secret").replace("/", "%2F")
    for name in [
        "..%2Fsecret",
        "../secret",
        outside,
        "mlp.pt2%00",
        "%2E%2E",
        "%ff",
        "versioned/versions/..%2F2",
        "x" * 5000,
    ]:
        assert server.ask(f"/v2/models/{name}/infer", changed())[0] == 404
    assert [server.ask(path)[0] for path in ["/v1", "/v2/models/%zz", "/v2/models/mlp/infer"]] == [
        404,
        400,
        405,
    ]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_line_that_it_prints_works(server):
    command = re.search(r"^curl .*infer.*", server.out, re.M)[0]
    assert json.loads(run(["sh", "-c", command], {"no_proxy": "*"}).out)["model_name"] == ODD_NAME
