"""Many clients decode from one language model, whose cache is transformers' static one."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch
import tritonclient.http as triton
from published import download, import_without_torchvision
from serving import Served
from test_sequences import Policy, put_policy
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

transformers = import_without_torchvision("transformers")
CLIENTS, PROMPT, NEW = 24, 3, 4


def export_with_static_cache(model, path):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    wrapped = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)
    length = torch.export.Dim("length", max=15)
    inputs = {"input_ids": torch.ones(1, PROMPT).long(), "cache_position": torch.arange(PROMPT)}
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    with torch.no_grad():
        torch.export.save(torch.export.export(wrapped, (), inputs, dynamic_shapes=shapes), path)


def step(client, model, sequence, is_first, **inputs):
    """A step that a killed worker fails has not happened, so it is sent again."""
    given = [
        triton.InferInput(
            name, list(x.shape), np_to_triton_dtype(x.numpy().dtype)
        ).set_data_from_numpy(x.numpy())
        for name, x in inputs.items()
    ]
    for _ in range(3):
        try:
            result = client.infer(model, given, sequence_id=sequence, sequence_start=is_first)
            return result.as_numpy(result.get_response()["outputs"][0]["name"])
        except InferenceServerException as error:
            assert "was killed" in error.message()
    raise AssertionError("one step was killed three times")


def test_each_client_gets_what_it_would_alone_while_models_are_evicted_and_workers_killed(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        download("smollm2"), dtype=torch.float32
    ).eval()
    tokens = torch.randint(
        100, 5000, (CLIENTS, PROMPT + NEW), generator=torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        logits = model(tokens, use_cache=False).logits
    export_with_static_cache(model, tmp_path / "lm.pt2")
    put_policy(tmp_path / "policy.pt2")
    policy = Policy()
    # The two models do not fit together.
    capacity = sum(4 * each.numel() for each in model.parameters()) + 20_000

    def connect():
        return triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=300)

    def decode(number):
        with connect() as client:
            for place in [
                slice(0, PROMPT),
                *(slice(i, i + 1) for i in range(PROMPT, PROMPT + NEW)),
            ]:
                inputs = {
                    "input_ids": tokens[number, None, place],
                    "cache_position": torch.arange(16)[place],
                }
                found = step(client, "lm", number + 1, place.start == 0, **inputs)
                np.testing.assert_allclose(found[0], logits[number, place], atol=2e-3)

    def act(number):
        inputs = torch.randn(6, 1, 4)
        with connect() as client:
            for i, expected in enumerate(policy.alone(inputs)):
                found = step(client, "policy", number + 1, i == 0, input=inputs[i])
                np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
                wait(decoders, 0.5)

    options = ["--capacity", capacity, "--timeout", 240]
    with Served(tmp_path, *options) as server, ThreadPoolExecutor(CLIENTS + 4) as clients:
        decoders = [clients.submit(decode, number) for number in range(CLIENTS)]
        actors = [clients.submit(act, number) for number in range(4)]
        for successes in (10, 50):
            while (
                wait(decoders, 0.1).not_done
                and server.metric("requests_total", model="lm", code="200") < successes
            ):
                continue
            os.kill(server.workers()[0], signal.SIGKILL)
        for each in decoders + actors:
            each.result()
        assert server.metric("evictions_total", model="lm") > 0
        assert server.metric("worker_restarts_total") == 2
        assert server.metric("sequences", model="lm") == CLIENTS
    (tmp_path / "lm.pt2").unlink()
