"""Reads a model from the hub or a folder, and never runs code that comes with it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torchrig.errors import ExportError, summary_of

# Of sentence-transformers, by the names of their classes.
MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Dropout", "Normalize")
# For a model whose files state no limit.
DEFAULT_MAX_LENGTH = 2048
BY_HAND = "Export such a model with torchrig.export."


class Source:
    """A model whose architecture, modules and tokenizer have been found to be supported."""

    def __init__(self, name: str) -> None:
        self.name = name
        modules = self._read_json("modules.json") or []
        with self.loading("modules.json"):
            self.modules = [self._module_name(module["type"]) for module in modules]
            subfolder = modules[0]["path"] if modules else ""
        self._options = {"subfolder": subfolder, "trust_remote_code": False}
        self.config = self._load_config(subfolder)
        self.architecture: str = (self.config.architectures or ["a model of no stated class"])[0]
        self.tokenizer = self._load_tokenizer()

    @contextlib.contextmanager
    def loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"Cannot load {what} of {self.name}: {summary_of(error)} Check that the model's "
                "files are whole, and load without trust_remote_code."
            ) from error

    def _find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except huggingface_hub.errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise self._not_found() from error

    def _not_found(self) -> ExportError:
        return ExportError(
            f"{self.name} is no folder, and no model that the hub gives. Check the name and the "
            "connection, and set HF_TOKEN for a private or gated model."
        )

    def _read_json(self, file: str) -> Any:
        path = self._find(file)
        with self.loading(file):
            return path and json.loads(path.read_bytes())

    def _module_name(self, reference: str) -> str:
        """sentence-transformers would import whatever modules.json names."""
        name = reference.rpartition(".")[2]
        if not reference.startswith("sentence_transformers.") or name not in MODULES:
            raise ExportError(
                f"{self.name} has the module {reference}, which is none of "
                f"sentence-transformers' {', '.join(MODULES)}. {BY_HAND}"
            )
        return name

    def _load_config(self, subfolder: str) -> Any:
        if self._find(Path(subfolder, "adapter_config.json").as_posix()):
            raise ExportError(
                f"{self.name} is an adapter. Export its base, and serve the adapter as a variant."
            )
        stated = self._read_json(Path(subfolder, "config.json").as_posix())
        if stated is None and not Path(self.name).is_dir():
            raise self._not_found()
        if not isinstance(stated, dict):
            raise ExportError(
                f"{self.name} has no config.json of a model. Name a folder from save_pretrained()."
            )
        if (kind := stated.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise ExportError(
                f"{self.name} has the model_type {kind!r}, which transformers "
                f"{transformers.__version__} lacks, and a model's own code is never run. Upgrade "
                "transformers, or export the model with torchrig.export."
            )
        with self.loading("config.json"):
            return transformers.AutoConfig.from_pretrained(self.name, **self._options)

    def _load_tokenizer(self) -> Any:
        refusal = ExportError(
            f"{self.name} has no fast tokenizer that loads without its own code. Save the model "
            "in a folder, with a tokenizer.json beside it."
        )
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
        except Exception as error:
            raise refusal from error
        # Without any files, transformers makes a tokenizer that has little but special tokens.
        fast = getattr(tokenizer, "backend_tokenizer", None)
        if fast is None or len(fast.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
            raise refusal
        return tokenizer

    def detect_task(self) -> str:
        if len(self.modules) > 1:
            return "embed"
        if self.architecture.endswith("ForSequenceClassification"):
            return "rerank" if self.config.num_labels == 1 else "classify"
        if self.architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            return "generate"
        if self.architecture.endswith("Model"):
            return "embed"
        raise ExportError(
            f"{self.name} is {self.architecture}, which is no embedder, sequence classifier or "
            "causal language model. Give --task embed to pool its hidden states, or export it "
            "with torchrig.export."
        )

    def model_options(self) -> dict[str, Any]:
        """The attention is always named, since a config may name a kernel to download."""
        base = transformers.MODEL_MAPPING.get(type(self.config), None)
        has_sdpa = getattr(base, "_supports_sdpa", False)
        is_capped = getattr(self.config, "attn_logit_softcapping", None) is not None
        attention = "sdpa" if has_sdpa and not is_capped else "eager"
        return {"dtype": torch.float32, "attn_implementation": attention}

    def load_model(self, model_class: Any) -> Any:
        """Refuses a model of which transformers would fill a part with random weights."""
        with self.loading("the weights"):
            model, report = model_class.from_pretrained(
                self.name, output_loading_info=True, **self._options, **self.model_options()
            )
        # No embedding comes from a base model's pooler, so checkpoints often leave it out.
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise ExportError(
                f"{self.name} has no weights for {min(missing)} of {type(model).__name__}. Name a "
                "model that was trained for this task, or give another --task."
            )
        return model


def max_length_of(model: Any, *other_limits: int | None) -> int:
    """The fewest tokens that the model's positions, or any other limit, allow."""
    limits = [*other_limits, getattr(model.config, "max_position_embeddings", None)]
    for name, table in model.named_modules():
        # RoBERTa and its kin count positions from after the padding's id.
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limits.append(len(table.weight) - table.padding_idx - 1)
    # transformers writes -1 or 1e30 for no limit.
    return min((int(n) for n in limits if n and 0 < n < 2**31), default=DEFAULT_MAX_LENGTH)
