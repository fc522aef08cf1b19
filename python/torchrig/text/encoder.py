"""Exports a pipeline that gives one row for a text: an embedding, or logits."""

import inspect
from pathlib import Path
from typing import Any

import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor, nn
from torch.export import Dim

from torchrig.text import program
from torchrig.text.description import Description
from torchrig.text.pipelines import Input, Pipeline


def export_encoder(pipeline: Pipeline, folder: Path) -> Description:
    model, description = pipeline.model, pipeline.description
    samples = _samples(pipeline)
    # Before the model's forward() is replaced.
    expected = [pipeline.run(sample) for sample in samples]
    model.config.to_json_file(folder / "config.json")
    tokenizer = program.write_tokenizer(pipeline.tokenizer, folder)
    tokenizer.enable_truncation(
        description.max_length, direction=pipeline.tokenizer.truncation_side
    )
    encodings = [_encode(tokenizer, description, sample) for sample in samples]
    for sample, encoding, (ids, _) in zip(samples, encodings, expected, strict=True):
        program.require_same_ids(encoding.ids, ids, sample)

    pad_ids = [getattr(model.config, "pad_token_id", None), pipeline.tokenizer.pad_token_id, 0]
    pad_id = next(each for each in pad_ids if each is not None and each >= 0)
    count = 3 if _uses_token_types(pipeline) else 2
    _replace_forward(pipeline, count)
    example = tuple(x[:, : min(7, description.max_length)] for x in _batch(encodings[1:4], pad_id))
    shapes = [{0: Dim("batch"), 1: Dim("length", max=description.max_length)}] * count
    [forward] = program.write_program(
        model, folder, {"forward": example[:count]}, {"forward": shapes}, ["eval"]
    ).values()

    def run(rows: list[Encoding]) -> Tensor:
        output: Tensor = program.run_traced(forward, *_batch(rows, pad_id)[:count])
        return output

    for sample, encoding, (_, right) in zip(samples, encodings, expected, strict=True):
        program.require_close(run([encoding])[0], right, sample)
    program.run_traced(forward, *(x[:1, :1] for x in example[:count]))
    if program.is_close(run(encodings), torch.stack([right for _, right in expected])):
        description.pad_id = pad_id
    else:
        description.notes.append(
            "Padding changes this model's answers, so only texts of equal length share a batch."
        )
    if pipeline.tokenizer.truncation_side != "right":
        description.notes.append("The original cuts the start off a long text, torchrig its end.")
    return description


def _samples(pipeline: Pipeline) -> list[Input]:
    words = min(pipeline.description.max_length, program.MAX_CHECKED_LENGTH)
    special = pipeline.tokenizer.sep_token or pipeline.tokenizer.eos_token or ""
    texts = [*program.TEXTS, f"One{special} two", " ".join(["a"] * words)]
    if pipeline.description.task == "rerank":
        return list(zip(texts[1:] + texts[:1], texts, strict=True))
    return list(texts)


def _encode(tokenizer: Tokenizer, description: Description, given: Input) -> Encoding:
    first, *second = [given] if isinstance(given, str) else given
    prompt = (description.prompts or {}).get(description.default_prompt or "", "")
    return tokenizer.encode(prompt + first, *second)


def _batch(rows: list[Encoding], pad_id: int) -> tuple[Tensor, ...]:
    """The ids, the mask and the token types, padded on the right."""
    return tuple(
        nn.utils.rnn.pad_sequence(
            [torch.tensor(getattr(row, field)) for row in rows], True, padding
        )
        for field, padding in [("ids", pad_id), ("attention_mask", 0), ("type_ids", 0)]
    )


def _uses_token_types(pipeline: Pipeline) -> bool:
    return (
        "token_type_ids" in pipeline.tokenizer("a")
        and "token_type_ids" in inspect.signature(pipeline.model.forward).parameters
        and getattr(pipeline.model.config, "type_vocab_size", 1) > 0
    )


def _replace_forward(pipeline: Pipeline, input_count: int) -> None:
    """A wrapper would put a prefix before the names by which peft knows the parameters."""
    model, original = pipeline.model, pipeline.model.forward
    model.config.use_cache = False
    # A decoder's classifier refuses a batch unless it has a padding id. No token has this one.
    if getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = -1

    def run(**inputs: Any) -> Tensor:
        return pipeline.head(original(**inputs, return_dict=True), inputs["attention_mask"])

    def without_types(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return run(input_ids=input_ids, attention_mask=attention_mask)

    def with_types(input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        return run(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )

    model.forward = with_types if input_count == 3 else without_types
