"""Embedders, cross-encoders and classifiers, as the libraries that they were made for run them.

sentence-transformers reads its own files here. Their meaning has changed between its releases,
and only its own answers can show that an export is right.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torchrig.errors import ExportError
from torchrig.text import INSTALL_CURE
from torchrig.text.description import Description
from torchrig.text.source import BY_HAND, Source, max_length_of

# A text, or a query and a document.
Input = str | tuple[str, str]


@dataclass
class Pipeline:
    model: Any
    tokenizer: Any
    description: Description
    # The original's ids and output for an input, with its default prompt and its truncation.
    run: Callable[[Input], tuple[list[int], Tensor]]
    # The program's output, from the model's output and the attention mask.
    head: Callable[[Any, Tensor], Tensor] = lambda output, _: output.logits


def _load_with_sentence_transformers(source: Source, class_name: str) -> Any:
    try:
        package = importlib.import_module("sentence_transformers")
    except ImportError as error:
        raise ExportError(
            f"{source.name} needs the package sentence-transformers. {INSTALL_CURE}"
        ) from error
    with source.loading("the modules"):
        original = getattr(package, class_name)(
            source.name, device="cpu", trust_remote_code=False, model_kwargs=source.model_options()
        ).eval()
    first = original[0]
    source.load_model(type(first.auto_model))
    settings = ("processing_kwargs", "query_length", "document_length", "query_expansion")
    refused = [f"the setting {key}" for key in settings if getattr(first, key, None)]
    refused += ["a chat template"] if "message" in first.modality_config else []
    if refused:
        raise ExportError(f"{source.name} prepares its texts with {refused[0]}. {BY_HAND}")
    # It asks for padding even for one text.
    if original.tokenizer.pad_token is None:
        original.tokenizer.pad_token = original.tokenizer.eos_token
    original.max_seq_length = max_length_of(first.auto_model, original.max_seq_length)
    return original


def _pipeline_of(original: Any, task: str, answer: Callable[[Input], Tensor]) -> Pipeline:
    description = Description(task, original.max_seq_length)
    if any(original.prompts.values()):
        description.prompts = {name: text or "" for name, text in original.prompts.items()}
        description.default_prompt = original.default_prompt_name
    prompt = original.prompts.get(original.default_prompt_name)

    def run(given: Input) -> tuple[list[int], Tensor]:
        return original.preprocess([given], prompt=prompt)["input_ids"][0].tolist(), answer(given)

    return Pipeline(original[0].auto_model, original.tokenizer, description, run)


def load_embedder(source: Source) -> Pipeline:
    original = _load_with_sentence_transformers(source, "SentenceTransformer")
    pipeline = _pipeline_of(
        original, "embed", lambda text: original.encode(text, convert_to_tensor=True)
    )
    layers = nn.Sequential(*list(original)[1:])
    kinds = [type(layer).__name__ for layer in layers]
    if "Pooling" not in kinds or "Transformer" in kinds:
        raise ExportError(f"{source.name} is not one Transformer with a Pooling. {BY_HAND}")
    if pipeline.description.prompts and not layers[kinds.index("Pooling")].include_prompt:
        raise ExportError(
            f"{source.name} has prompts and sets include_prompt to false, but a program cannot "
            f"know where a prompt ends. {BY_HAND}"
        )
    if not source.modules:
        mode = layers[0].pooling_mode
        pipeline.description.notes.append(f"The model has no modules.json, so it pools by {mode}.")
    width = original.truncate_dim

    def head(output: Any, mask: Tensor) -> Tensor:
        features = {"token_embeddings": output.last_hidden_state, "attention_mask": mask}
        embeddings: Tensor = layers(features)["sentence_embedding"]
        return embeddings if width is None else embeddings[:, :width]

    pipeline.model.add_module("sentence_head", layers)
    pipeline.head = head
    pipeline.description.normalized = (
        kinds[-1] == "Normalize"
        and getattr(layers[-1], "module_output_name", "sentence_embedding") == "sentence_embedding"
        and width is None
    )
    return pipeline


def load_cross_encoder(source: Source) -> Pipeline:
    is_classifier = source.architecture.endswith("ForSequenceClassification")
    if not is_classifier or source.config.num_labels != 1 or len(source.modules) > 1:
        raise ExportError(
            f"{source.name} cannot rerank, since it is not a sequence classifier with one label. "
            "Give another --task, or none."
        )
    original = _load_with_sentence_transformers(source, "CrossEncoder")
    activation = type(original.activation_fn).__name__
    if activation not in ("Sigmoid", "Identity"):
        raise ExportError(
            f"{source.name} has the activation_fn {activation}. Save it with Sigmoid or Identity."
        )

    def logits(pair: Input) -> Tensor:
        scores: Tensor = original.predict(
            [pair], activation_fn=nn.Identity(), convert_to_tensor=True
        )
        return scores

    pipeline = _pipeline_of(original, "rerank", logits)
    pipeline.description.activation = "sigmoid" if activation == "Sigmoid" else "none"
    return pipeline


def _activation_of(config: Any) -> str:
    """That of transformers' text-classification pipeline."""
    if config.problem_type == "regression":
        return "none"
    is_exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"
    return "softmax" if is_exclusive else "sigmoid"


def load_classifier(source: Source) -> Pipeline:
    model = source.load_model(transformers.AutoModelForSequenceClassification)
    tokenizer, config = source.tokenizer, model.config
    max_length = max_length_of(model, tokenizer.model_max_length)

    def run(text: Input) -> tuple[list[int], Tensor]:
        inputs = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt")
        with torch.no_grad():
            return inputs["input_ids"][0].tolist(), model(**inputs).logits[0]

    labels = [str(config.id2label[number]) for number in range(config.num_labels)]
    description = Description(
        "classify", max_length, labels=labels, activation=_activation_of(config)
    )
    return Pipeline(model, tokenizer, description, run)
