"""The models of bench_exported.py, with their inputs. Unpublished ones have random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from published import download, import_without_torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

# The model, its inputs, and the dimensions of those that are free.
Subject = tuple[nn.Module, tuple[Tensor, ...], tuple[int, ...]]


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


class Encoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        bert = import_without_torchvision("transformers").BertModel
        self.model = bert.from_pretrained(download(name), add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids, attention_mask)[0]


def two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Sequential()
    for channels in inputs, outputs:
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
    return layers


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        pairs = list(zip(widths[1:], widths, strict=False))[::-1]
        self.down = nn.ModuleList(map(two_convolutions, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairs)
        self.up = nn.ModuleList(two_convolutions(a, b) for a, b in pairs)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Any:
        skipped: list[Tensor] = []
        for block in self.down:
            skipped.append(x := block(torch.max_pool2d(x, 2) if skipped else x))
        for grow, block, skip in zip(self.grow, self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)


def text(name: str, rows: int, length: int) -> Subject:
    tokens = torch.randint(1000, 30_000, (rows, length))
    return Encoder(name), (tokens, torch.ones_like(tokens)), (0, 1)


def images(model: nn.Module, side: int = 224) -> Subject:
    # Statistics that fit the random weights keep the activations near 1.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(2, 3, side, side))
    return model, (torch.randn(1, 3, side, side),), (0,)


def from_timm(name: str, **options: object) -> Subject:
    return images(import_without_torchvision("timm").create_model(name, **options))


def resnet50() -> Subject:
    model = import_without_torchvision("timm").create_model("resnet50")
    model.load_state_dict(load_file(download("resnet50") / "model.safetensors"))
    return model, (torch.randn(1, 3, 224, 224),), (0,)


def mlp() -> Subject:
    layers = nn.Linear(48, 256), nn.ELU(), nn.Linear(256, 128), nn.ELU(), nn.Linear(128, 12)
    return nn.Sequential(*layers), (torch.randn(1, 48),), (0,)


def whisper() -> Subject:
    transformers = import_without_torchvision("transformers")
    encoder = transformers.WhisperModel(transformers.WhisperConfig()).encoder
    return FirstOutput(encoder), (torch.randn(1, 80, 3000),), (0,)


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "minilm-1x16": partial(text, "minilm", 1, 16),
    "minilm-16x64": partial(text, "minilm", 16, 64),
    "bert-1x16": partial(text, "bert", 1, 16),
    "bert-1x128": partial(text, "bert", 1, 128),
    "resnet50": resnet50,
    "mobilenetv3": partial(from_timm, "mobilenetv3_large_100"),
    "mlp": mlp,
    "vit-small": partial(from_timm, "vit_small_patch16_224"),
    "convnext-tiny": partial(from_timm, "convnext_tiny", ls_init_value=0.1),
    "unet": lambda: images(UNet(), 256),
    "whisper-tiny": whisper,
}
