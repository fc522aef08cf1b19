"""Prints what KServe's client gets from a server: kserve_client.py URL ROWS.

KServe has an environment of its own, so test_clients.py runs this as a program.
"""

import asyncio
import gzip
import json
import sys

import httpx
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

URL = sys.argv[1]


def request_for(model, rows, binary=False, **more):
    tensor = InferInput("input", [len(rows), len(rows[0])], "FP32")
    tensor.set_data_from_numpy(np.array(rows, np.float32), binary_data=binary)
    outputs = [RequestedOutput("output", {"binary_data": True})] if binary else None
    return InferRequest(model, [tensor], "mine", request_outputs=outputs, **more)


async def infer(client, model, request, headers=None):
    received = {}
    try:
        answer = await client.infer(URL, request, model, headers, received)
    except httpx.HTTPStatusError as error:
        return {"status": error.response.status_code, "error": str(error)}
    return {
        "names": [answer.id, answer.model_name],
        "binary": "inference-header-content-length" in received,
        "output": answer.get_output_by_name("output").as_numpy().tolist(),
    }


def compressed(request):
    """The client compresses nothing itself, but sends the bytes that it is given."""
    body, json_bytes = request.to_rest()
    if not json_bytes:
        return gzip.compress(json.dumps(body).encode()), {"Content-Encoding": "gzip"}
    headers = {"Content-Encoding": "gzip", "Inference-Header-Content-Length": str(json_bytes)}
    return gzip.compress(body), headers


async def main():
    rows = json.loads(sys.argv[2])
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    found = {
        "health": [await client.is_server_live(URL), await client.is_server_ready(URL)],
        "ready": [await client.is_model_ready(URL, name) for name in ("mlp", "absent")],
        "absent": await infer(client, "absent", request_for("absent", rows)),
        "misfit": await infer(client, "mlp", request_for("mlp", [[1, 2]])),
        "steps": [],
    }
    for form in ("json", "binary"):
        for count in (1, len(rows)):
            request = request_for("mlp", rows[:count], form == "binary")
            found[f"{form} {count} plain"] = await infer(client, "mlp", request)
            found[f"{form} {count} gzip"] = await infer(client, "mlp", *compressed(request))
    for step in range(3):
        flags = {"sequence_id": "chat", "sequence_start": step == 0, "sequence_end": step == 2}
        request = request_for("counter", rows[:1], parameters=flags)
        found["steps"].append(await infer(client, "counter", request))
    await client.close()
    print(json.dumps(found))


asyncio.run(main())
