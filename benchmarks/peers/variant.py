"""Python's side of variants.py: variant.py adapters|exports|peft FOLDER NAME COUNT BODY.

adapters writes COUNT variants of the model into FOLDER, and exports writes COUNT whole models. Both
print what some of them answer to the request in BODY. peft times the way that each line of its
input names, so that it starts only once for all rounds.
"""

import copy
import gc
import json
import os
import random
import shutil
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import torch
from published import import_without_torchvision
from safetensors.torch import load_file, save_file
from server import FOLDER, NAME, WAY, net
from torch import nn

import_without_torchvision("transformers")
peft = __import__("peft")

COUNT = int(sys.argv[4])
ROW = torch.tensor([json.loads(Path(sys.argv[5]).read_text())["inputs"][0]["data"]])
NAMES = [f"variant-{number}" for number in range(COUNT)]
WEIGHTS = "adapter_model.safetensors"
BATCH = 32


@torch.inference_mode()
def embed(model: nn.Module, rows: torch.Tensor, **options: object) -> torch.Tensor:
    return model(rows, **options).last_hidden_state.mean(1)


def loaded(name: str) -> Any:
    return peft.PeftModel.from_pretrained(copy.deepcopy(net().bert), FOLDER / name, name).eval()


def adapters() -> None:
    """They adapt the model inside the exported wrapper, so their names lack its prefix."""
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
    first = FOLDER / NAMES[0]
    peft.get_peft_model(copy.deepcopy(net().bert), config).save_pretrained(first)
    (first / "README.md").unlink()
    tensors = {key: tensor.clone() for key, tensor in load_file(first / WEIGHTS).items()}
    for name in NAMES:
        folder = FOLDER / name
        if folder != first:
            folder.mkdir()
            shutil.copy(first / "adapter_config.json", folder)
        for tensor in tensors.values():
            tensor.normal_(std=0.02)
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        (folder / "model.json").write_text(json.dumps({"base": NAME}))
    models = {NAME: net().bert}
    models |= {name: loaded(name) for name in (*NAMES[:2], NAMES[COUNT // 2], NAMES[-1])}
    answers = {name: embed(model, ROW)[0].tolist() for name, model in models.items()}
    own_bytes = sum(tensor.nbytes for tensor in tensors.values())
    print(json.dumps({"own_bytes": own_bytes, "answers": answers}))


def exports() -> None:
    answers = {}
    for number in range(COUNT):
        name, backbone = f"whole-{number}", net()
        head = nn.Linear(backbone.bert.config.hidden_size, 8)
        model = nn.Sequential(backbone, head).eval()
        program = torch.export.export(
            model, (ROW.repeat(2, 1),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        )
        torch.export.save(program, FOLDER / f"{name}.pt2")
        answers[name] = model(ROW)[0].tolist()
    own_bytes = sum(tensor.nbytes for tensor in head.parameters())
    print(json.dumps({"own_bytes": own_bytes, "answers": answers}))


@cache
def holding(count: int) -> Any:
    """load_adapter walks all adapters for each one that it adds. This fills in what it would."""
    first, *others = NAMES[:count]
    model = loaded(first)
    layers = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    for name in others:
        model.peft_config[name] = model.peft_config[first]
        tensors = load_file(FOLDER / name / WEIGHTS)
        for path, layer in layers.items():
            for table in vars(layer).values():
                if isinstance(table, dict) and first in table:
                    table[name] = table[first]
            layer.lora_dropout[name] = nn.Identity()
            for factor in ("lora_A", "lora_B"):
                linear = copy.deepcopy(getattr(layer, factor)[first])
                linear.weight.copy_(tensors[f"{path}.{factor}.weight"])
                getattr(layer, factor)[name] = linear
    last = NAMES[count - 1]
    expected = embed(loaded(last), ROW)
    torch.testing.assert_close(embed(model.eval(), ROW, adapter_names=[last]), expected)
    model.set_adapter(last, inference_mode=True)
    torch.testing.assert_close(embed(model, ROW), expected)
    # Python's collector would otherwise walk all these modules again and again.
    gc.freeze()
    return model


def switch(held: int) -> int:
    model = holding(held)
    model.set_adapter(random.choice(NAMES[:held]), inference_mode=True)
    return len(embed(model, ROW))


def mix(held: int) -> int:
    """However few adapters it holds, a batch has as many different ones as if it held all."""
    names = random.choices(NAMES, k=BATCH)
    if held < COUNT:
        different = list(set(names))
        names = [NAMES[different.index(name)] for name in names]
    return len(embed(holding(held), ROW.repeat(BATCH, 1), adapter_names=names))


def time_peft() -> None:
    # As many as the server's worker has.
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0)))))
    for line in sys.stdin:
        way, held = line.split()
        step = {"switch": switch, "mix": mix}[way]
        step(int(held))
        start, requests = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 1:
            requests += step(int(held))
        result = {"ms": 1000 * seconds / requests, "per_second": requests / seconds}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    {"adapters": adapters, "exports": exports, "peft": time_peft}[WAY]()
