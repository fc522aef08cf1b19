"""Python's side of bench_server.py: server.py prepare|direct|kserve|litserve FOLDER NAME [PORT].

KServe has two processes of one thread, and no logs of requests. LitServe has one model process of
two threads, which batches what is waiting. Both listen on loopback.
"""

import json
import logging
import statistics
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import torch
from published import download, import_without_torchvision
from safetensors.torch import load_file, save_file
from torch import nn

WAY, FOLDER, NAME = sys.argv[1], Path(sys.argv[2]), sys.argv[3]


class Embedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        model_class = import_without_torchvision("transformers").BertModel
        self.bert = model_class.from_pretrained(download(NAME), add_pooling_layer=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.bert(input).last_hidden_state.mean(1)


@cache
def net() -> nn.Module:
    torch.manual_seed(0)
    if NAME != "mlp":
        return Embedder().eval()
    return nn.Sequential(
        nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    ).eval()


@torch.inference_mode()
def predict(rows: torch.Tensor) -> torch.Tensor:
    return net()(rows)


def prepare() -> None:
    model = net()
    rows = torch.rand(2, 32) if NAME == "mlp" else torch.randint(1000, 30_000, (2, 16))
    program = torch.export.export(model, (rows,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, FOLDER / f"{NAME}.pt2")
    save_file({"input": rows[:1]}, FOLDER / f"{NAME}.safetensors")
    datatype = "FP32" if NAME == "mlp" else "INT64"
    tensor = {
        "name": "input",
        "datatype": datatype,
        "shape": [1, rows.size(1)],
        "data": rows[0].tolist(),
    }
    (FOLDER / f"{NAME}.body").write_text(json.dumps({"inputs": [tensor]}))
    print(json.dumps({"mean": predict(rows[:1]).abs().mean().item()}))


def direct() -> None:
    torch.set_num_threads(1)
    rows, times = load_file(FOLDER / f"{NAME}.safetensors")["input"], []
    for _ in range(2000):
        start = time.perf_counter()
        predict(rows)
        times.append(1000 * (time.perf_counter() - start))
    print(json.dumps({"ms": statistics.median(times)}))


# Both servers import this file again in the processes that they start.
if WAY == "kserve":
    import kserve
    import uvicorn

    class Predictor(kserve.Model):
        async def predict(
            self, request: Any, headers: Any = None, response_headers: Any = None
        ) -> Any:
            output = predict(torch.from_numpy(request.inputs[0].as_numpy())).numpy()
            tensor = kserve.InferOutput(
                "output", list(output.shape), "FP32", output.ravel().tolist()
            )
            return kserve.InferResponse(request.id or "0", self.name, [tensor])

    class LoopbackConfig(uvicorn.Config):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"host": "127.0.0.1", "access_log": False})

    uvicorn.Config = LoopbackConfig
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
elif WAY == "litserve":
    import litserve

    class Api(litserve.LitAPI):
        def setup(self, device: str) -> None:
            torch.set_num_threads(1 if NAME == "mlp" else 2)
            net()

        def decode_request(self, request: dict[str, Any]) -> torch.Tensor:
            return torch.tensor(request["inputs"][0]["data"])

        def predict(self, rows: torch.Tensor) -> torch.Tensor:
            return predict(rows)

        def encode_response(self, row: torch.Tensor) -> dict[str, Any]:
            return {
                "outputs": [
                    {
                        "name": "output",
                        "datatype": "FP32",
                        "shape": [1, len(row)],
                        "data": row.tolist(),
                    }
                ]
            }


def main() -> None:
    if WAY == "kserve":
        predictor = Predictor(NAME)
        predictor.ready = True
        kserve.ModelServer(
            int(sys.argv[4]), workers=2, enable_grpc=False, enable_latency_logging=False
        ).start([predictor])
    elif WAY == "litserve":
        api = Api(max_batch_size=32, api_path=f"/v2/models/{NAME}/infer")
        litserve.LitServer(api, accelerator="cpu").run(
            "127.0.0.1", sys.argv[4], log_level="error", generate_client_file=False
        )
    else:
        {"prepare": prepare, "direct": direct}[WAY]()


if __name__ == "__main__":
    main()
