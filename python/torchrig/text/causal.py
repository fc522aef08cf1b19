"""Exports a causal language model: forward() to train it, and decode() to continue a text."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torchrig.errors import ExportError, summary_of
from torchrig.text import program
from torchrig.text.description import Description
from torchrig.text.source import BY_HAND, Source, max_length_of

CHECKED_STEPS = 4


def export_causal(source: Source, folder: Path) -> Description:
    model = source.load_model(transformers.AutoModelForCausalLM)
    has_positions = getattr(model.config, "max_position_embeddings", None)
    max_length = max_length_of(model, None if has_positions else source.tokenizer.model_max_length)
    description = Description("generate", max_length, stop_ids=_stop_ids(model, source.tokenizer))
    model.config.to_json_file(folder / "config.json")
    model.config.use_cache = False

    tokenizer = program.write_tokenizer(source.tokenizer, folder)
    rows = [tokenizer.encode(text).ids for text in program.TEXTS]
    for text, ids in zip(program.TEXTS, rows, strict=True):
        program.require_same_ids(ids, source.tokenizer(text)["input_ids"], text)

    try:
        cache = _cache_sizes(model)
        methods = _write(model, folder, cache)
        _check_decode(model, methods["decode"], cache, rows[-1][: min(8, max_length // 2)])
        description.cache = cache
    except ExportError as error:
        methods = _write(model, folder, None)
        reason = summary_of(error.__cause__ or error).removesuffix(f" {BY_HAND}")
        description.notes.append(f"The program has no decode(). {reason}")

    longest = (rows[-1] * max_length)[: min(max_length, program.MAX_CHECKED_LENGTH)]
    for ids in [rows[0][:1], *rows, longest]:
        row = torch.tensor([ids[:max_length]])
        with torch.no_grad():
            right = model(row).logits
        found = program.run_traced(methods["forward"], row)["logits"]
        program.require_close(found, right, tokenizer.decode(ids))
    return description


def _stop_ids(model: Any, tokenizer: Any) -> list[int]:
    stated: list[Any] = [model.generation_config.eos_token_id, tokenizer.eos_token_id, []]
    ids = next(each for each in stated if each is not None)
    return [ids] if isinstance(ids, int) else list(ids)


def _cache_name(model: Any) -> str:
    """Releases of transformers 5 differ in it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _cache_sizes(model: Any) -> list[int]:
    """The layers, the heads of keys and values, and a head's width."""
    with torch.no_grad():
        output = model(torch.zeros(1, 2, dtype=torch.long), use_cache=True)
    cache = output.get(_cache_name(model))
    layers = cache.layers if type(cache) is DynamicCache else []
    shapes = {
        tuple(x.shape)
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and x is not None
        else ()
        for layer in layers
        for x in (getattr(layer, "keys", None), getattr(layer, "values", None))
    }
    if len(shapes) != 1 or len(shape := shapes.pop()) != 4:
        raise ExportError("The model's cache is not keys and values of one shape for all layers.")
    return [len(layers), shape[1], shape[3]]


def _add_decode(model: Any) -> None:
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": 1} if can_skip else {}
    cache_name = _cache_name(model)

    def decode(input_ids: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        # A layer with a sliding window keeps all positions too. Its mask hides the old ones.
        past = DynamicCache()
        for keys, values in cache:
            past.layers.append(layer := DynamicLayer())
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        # A method that sets its own mode needs one trace, which then runs in either mode.
        was_training = vars(model)["training"]
        model.eval()
        try:
            output = model.forward(input_ids, use_cache=True, **options, **{cache_name: past})
        finally:
            model.train(was_training)
        grown = torch.stack([x for layer in past.layers for x in (layer.keys, layer.values)])
        return output.logits[:, -1], grown.unflatten(0, (-1, 2))

    model.decode = decode


def _cache_of(sizes: list[int], batch: int, past: int) -> Tensor:
    layers, heads, width = sizes
    return torch.zeros(layers, 2, batch, heads, past, width)


def _write(model: Any, folder: Path, cache: list[int] | None) -> dict[str, nn.Module]:
    inputs: dict[str, tuple[Tensor, ...]] = {"forward": (torch.zeros(2, 8, dtype=torch.long),)}
    shapes: dict[str, Any] = {"forward": [{0: Dim.AUTO, 1: Dim.AUTO}]}
    if cache:
        _add_decode(model)
        inputs["decode"] = (torch.arange(6).view(2, 3), _cache_of(cache, 2, 5))
        shapes["decode"] = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {2: Dim.DYNAMIC, 4: Dim.DYNAMIC}]
    try:
        # A program starts in the mode that its model had.
        return program.write_program(model.train(), folder, inputs, shapes, ["eval", "train"])
    finally:
        model.eval()


def _check_decode(model: Any, decode: nn.Module, sizes: list[int], prompt: list[int]) -> None:
    """Feeds it the tokens that transformers generates, since a near tie may go either way."""
    ids = torch.tensor([prompt])
    right = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=1,
        min_new_tokens=CHECKED_STEPS,
        max_new_tokens=CHECKED_STEPS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    _, cache = program.run_traced(decode, ids[:, :1], _cache_of(sizes, 1, 0))
    for end, logits in enumerate(right.logits, len(prompt)):
        found, cache = program.run_traced(decode, right.sequences[:, cache.shape[4] : end], cache)
        if not program.is_close(found, logits):
            raise ExportError("With a cache, its logits differ from those of generate().")
