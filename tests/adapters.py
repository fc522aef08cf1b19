"""Tiny models, fine-tunes of them as peft saves them, and what peft answers for those."""

import contextlib
import copy
import functools
import importlib
import io
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from published import import_without_torchvision
from safetensors.torch import save
from serving import answer_on, body_of, output_in
from torch import nn
from torch.export import Dim

transformers = import_without_torchvision("transformers")
peft = importlib.import_module("peft")  # It imports transformers, so it comes second.

CONFIG, WEIGHTS, REPLACED = "adapter_config.json", "adapter_model.safetensors", "model.safetensors"
VOCABULARY, WIDTH, LABELS = 99, 32, 3
TOLERANCE = 2e-4

SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | WORDS | {"max_position_embeddings": 16, "use_cache": False}
INNER = {"intermediate_size": 48}
ARCHITECTURES = {
    "bert": ("BertForSequenceClassification", TEXT | INNER | {"num_labels": LABELS}),
    "gpt2": ("GPT2LMHeadModel", TEXT),
    "llama": ("LlamaForCausalLM", TEXT | INNER | {"num_key_value_heads": 2}),
    "vit": (
        "ViTForImageClassification",
        SIZES | INNER | {"num_labels": LABELS, "image_size": 8, "patch_size": 4},
    ),
}


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@torch.no_grad()
def shake(parameters, spread):
    for parameter in parameters:
        parameter.add_(spread * torch.randn_like(parameter))


def build(kind, seed=0):
    """No bias is left at 0 and no norm at 1, where it would hide a mistake."""
    name, config = ARCHITECTURES[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**config))
    shake(model.parameters(), 0.15)
    return model.eval()


def inputs_for(kind, rows=2, length=7, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if kind == "vit":
        return {"pixel_values": torch.randn(rows, 3, 8, 8, generator=generator)}
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    mask = torch.ones_like(tokens)
    mask[0, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask}


@torch.no_grad()
def logits_of(model, inputs):
    return model(**inputs).logits


class Wrapper(nn.Module):
    """Its tensors have the names of a text model's, after "net."."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask).logits


@functools.cache
def exported(kind, seed=0, wrapped=False, rows=2):
    """The bytes of a .pt2 whose batch and length are free."""
    model, inputs = build(kind, seed), inputs_for(kind, rows)
    free = dict.fromkeys([0] if kind == "vit" else [0, 1], Dim.DYNAMIC)
    program = torch.export.export(
        Wrapper(model).eval() if wrapped else model,
        (),
        inputs,
        dynamic_shapes=dict.fromkeys(inputs, free),
    )
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def publish(path, content):
    """Writes bytes, or a dict as JSON, beside `path`, and renames it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(".new")
    new.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return new.rename(path)


def describe(folder, base, **more):
    publish(folder / "model.json", {"base": base} | more)


def with_labels(model, labels):
    model = copy.deepcopy(model)
    if labels:
        model.classifier = nn.Linear(WIDTH, labels)
    return model


def save_lora(folder, model, seed=0, labels=None, safe_serialization=True, **options):
    """Saves an adapter in which all that peft would train has moved. Returns load_lora() of it."""
    torch.manual_seed(1000 + seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)
    with quietly():
        tuned = peft.get_peft_model(with_labels(model, labels), config)
        shake([each for each in tuned.parameters() if each.requires_grad], 0.15)
        tuned.save_pretrained(folder, safe_serialization=safe_serialization)
    return load_lora(folder, model, labels)


def load_lora(folder, model, labels=None):
    """What peft makes of the folder, on a copy of `model`."""
    with quietly():
        return peft.PeftModel.from_pretrained(with_labels(model, labels), folder).eval()


def save_replaced(folder, model, prefixes, seed=0, labels=None):
    """Saves other values for the tensors whose names start so. Returns a model that has them."""
    torch.manual_seed(1000 + seed)
    tuned = with_labels(model, labels)
    tensors = {name: x for name, x in tuned.state_dict().items() if name.startswith(prefixes)}
    shake(tensors.values(), 0.15)
    publish(folder / REPLACED, save(tensors))
    return tuned


@dataclass
class Tuning:
    """A fine-tune of an architecture, with the options of the function that saves it."""

    kind: str
    saver: Callable
    options: dict

    def put(self, folder, seed=0, base=None, **description):
        """Makes a variant of `base`, or of the model named as the kind. Returns its oracle."""
        oracle = self.saver(folder, build(self.kind), seed=seed, **self.options)
        describe(folder, base or self.kind, **description)
        return oracle


def lora(kind, target_modules, **options):
    return Tuning(kind, save_lora, options | {"target_modules": target_modules})


def replaced(kind, *prefixes, labels=None):
    return Tuning(kind, save_replaced, {"prefixes": prefixes, "labels": labels})


def start_call(server, name, inputs):
    """`name` may end in /versions/VERSION."""
    return server.start(f"/v2/models/{name}/infer", body_of(**inputs))


def call(server, name, inputs):
    return answer_on(start_call(server, name, inputs))


def assert_close(answer, expected):
    torch.testing.assert_close(output_in(answer), expected, rtol=0, atol=TOLERANCE)


def are_apart(a, b):
    """So far that no answer can pass for both."""
    return a.shape != b.shape or (a - b).abs().max() > 50 * TOLERANCE


def assert_answers(server, name, oracle, inputs=None, unlike=None):
    """The inputs are BERT's by default. `unlike` is the model that a mistake would answer as."""
    inputs = inputs or inputs_for("bert")
    expected = logits_of(oracle, inputs)
    assert unlike is None or are_apart(expected, logits_of(unlike, inputs))
    assert_close(call(server, name, inputs), expected)
