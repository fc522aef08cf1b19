"""Real text for bench_exported.py: text.py sentences|decoder|generate FOLDER."""

import json
import re
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from published import download, import_without_torchvision
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

transformers = import_without_torchvision("transformers")
PROMPT, NEW_TOKENS = 16, 64


def sentences() -> list[str]:
    """A hundred, from the reference of the Python language."""
    text = " ".join(" ".join(topics.values()).split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z][a-zA-Z ,;-]{30,200}\.", text)))
    return found[:: len(found) // 100][:100]


def tokenizer(name: str) -> Any:
    file = str(download(name) / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file).backend_tokenizer


def write_sentences(folder: Path) -> None:
    encoder = tokenizer(folder.name.split("-")[0])
    encoder.no_padding()
    rows = {str(i): torch.tensor([encoder.encode(s).ids]) for i, s in enumerate(sentences())}
    save_file(rows, folder / "sentences.safetensors")


class Decoder(nn.Module):
    """Each method gives the last token's logits, and the cache."""

    def __init__(self) -> None:
        super().__init__()
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(download("smollm2"), dtype=torch.float32)

    def start(self, tokens: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.step(tokens, [])

    def step(self, tokens: Tensor, kept: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        cache = transformers.DynamicCache()
        for i in range(len(kept) // 2):
            cache.layers.append(layer := transformers.DynamicLayer())
            layer.keys, layer.values = kept[2 * i : 2 * i + 2]
            layer.is_initialized = True
        logits = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits[0, -1], [x for layer in cache.layers for x in (layer.keys, layer.values)]


def write_decoder(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "python"))
    import torchrig

    folder.mkdir(parents=True, exist_ok=True)
    tokens = torch.tensor([tokenizer("smollm2").encode(" ".join(sentences())).ids[:256]])
    model, free = Decoder().eval(), torch.export.Dim.DYNAMIC
    with torch.no_grad():
        kept = [x.contiguous() for x in model.start(tokens[:, :7])[1]]
    torchrig.export(
        model,
        folder / "model.pt2",
        {"start": (tokens[:, :7].clone(),), "step": (tokens[:, :1].clone(), kept)},
        {"start": ({1: free},), "step": (None, [{2: free}] * len(kept))},
        modes=["eval"],
    )
    save_file({"tokens": tokens}, folder / "text.safetensors")


def generate(folder: Path) -> dict[str, float]:
    model = Decoder().eval().model
    prompt = load_file(folder / "text.safetensors")["tokens"][:, :PROMPT]
    for count in 4, NEW_TOKENS:
        start = time.perf_counter()
        with torch.inference_mode():
            model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return {"ms": 1000 * (time.perf_counter() - start) / NEW_TOKENS}


if __name__ == "__main__":
    action = {"sentences": write_sentences, "decoder": write_decoder, "generate": generate}
    print(json.dumps(action[sys.argv[1]](Path(sys.argv[2]))))
