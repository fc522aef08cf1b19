"""Tiny text models with random weights, and their exported folders. They need no network.

source() and exported() build a folder once in a process, so copy it before you change it.
"""

import atexit
import functools
import re
import shutil
import string
import tempfile
from pathlib import Path

import torch
from published import import_without_torchvision
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

transformers = import_without_torchvision("transformers")

MAX_LENGTH = 64
WIDTH = 32
LABELS = ["negative", "neutral", "positive"]
PROMPTS = {"query": "query: ", "document": "passage: "}
TEXTS = [
    "Hello",
    "A cat sleeps on the warm roof.",
    "The train to the coast leaves at 7, and it is never late!",
    "  Où est le café? 你好 🙂 ",
    "Which river runs through the old town, and how many bridges cross it?",
]
SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_LENGTH,
    # With the default, all texts get nearly the same answer.
    "initializer_range": 0.2,
}


def wordpiece(lowercase=True):
    """BERT's tokenizer, with ASCII's characters and the words of TEXTS."""
    letters = [*string.ascii_letters, *string.digits]
    words = sorted(set(re.findall("[a-z]{2,}", " ".join([*TEXTS, *PROMPTS.values()]).lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    tokens += [*(f"##{letter}" for letter in letters), *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lowercase)


def byte_level():
    """A tokenizer of GPT-2's kind, trained on TEXTS. Its end of text has the id 0."""
    tokenizer, end = Tokenizer(models.BPE()), "<|endoftext|>"
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=[end],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end)


def save_model(folder, architecture, tokenizer=None, seed=0, **config):
    """Any class of transformers, by its name. The default tokenizer is wordpiece()."""
    tokenizer = tokenizer or wordpiece()
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos")}
    defaults = {"vocab_size": len(tokenizer), "intermediate_size": 48, "bos_token_id": None}
    model_class = getattr(transformers, architecture)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = model_class(model_class.config_class(**SIZES | defaults | ids | config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def save_embedder(
    folder, pooling="mean", dense=None, normalize=True, include_prompt=True, seed=0, **options
):
    """A BERT in sentence-transformers' files. `dense` is the width of a layer after the pooling,
    and `options` are those of SentenceTransformer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    with tempfile.TemporaryDirectory() as plain, torch.random.fork_rng():
        torch.manual_seed(seed)
        parts = [modules.Transformer(str(save_model(plain, "BertModel", seed=seed)))]
        parts.append(modules.Pooling(WIDTH, pooling, include_prompt))
        parts += [modules.Dense(parts[1].get_embedding_dimension(), dense)] if dense else []
        parts += [modules.Normalize()] if normalize else []
        model = SentenceTransformer(modules=parts, device="cpu", **options)
        model.save(str(folder), create_model_card=False)
    return Path(folder)


_BUILDERS = {
    "embedder": functools.partial(save_embedder, prompts=PROMPTS),
    "reranker": lambda to: save_model(to, "BertForSequenceClassification", num_labels=1),
    "classifier": lambda to: save_model(
        to, "BertForSequenceClassification", id2label=dict(enumerate(LABELS))
    ),
    "gpt2": lambda to: save_model(to, "GPT2LMHeadModel", byte_level()),
    "llama": lambda to: save_model(to, "LlamaForCausalLM", byte_level(), num_key_value_heads=2),
}
KINDS = list(_BUILDERS)


@functools.cache
def _root():
    root = Path(tempfile.mkdtemp(prefix="text_models"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@functools.cache
def source(kind):
    """The folder that transformers or sentence-transformers loads."""
    return _BUILDERS[kind](_root() / "source" / kind)


@functools.cache
def exported(kind):
    """The folder that `python -m torchrig export` makes of source(kind)."""
    from torchrig.text.command import export_text_model

    export_text_model(str(source(kind)), out := _root() / "exported" / kind)
    return out
