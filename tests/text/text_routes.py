"""Calls the routes for text, and gives what the models' own libraries answer."""

import functools
import json
import random
import shutil

import openai
import torch
from adapters import publish
from published import REPOSITORIES
from serving import put
from text_models import (
    MAX_LENGTH,
    TEXTS,
    exported,
    save_embedder,
    source,
    transformers,
    wordpiece,
)
from torch import nn
from torch.export import Dim
from torchrig.text.command import export_text_model

TOLERANCE = 1e-4
MINILM = REPOSITORIES["minilm"]
# Each is one token, for wordpiece() and for MiniLM.
WORDS = ["cat", "roof", "train", "coast", "river", "town", "old", "warm", "late", "the", "and"]
SPECIAL_TOKENS = 2


def text_of(tokens, seed=0):
    """A text of that many tokens, with the special ones."""
    choose = random.Random(1000 * seed + tokens)
    return " ".join(choose.choices(WORDS, k=tokens - SPECIAL_TOKENS))


def mixed_texts(count, seed=0, longest=MAX_LENGTH):
    choose = random.Random(seed)
    return [text_of(choose.randint(3, longest), 10_000 * seed + i) for i in range(count)]


def copy_model(kind, folder, **description):
    """A key that is None is left out of the copy's description."""
    shutil.copytree(exported(kind), folder)
    redescribe(folder, **description)
    return folder


def redescribe(folder, **changes):
    keys = json.loads((folder / "model.json").read_text()) | changes
    publish(folder / "model.json", {key: keys[key] for key in keys if keys[key] is not None})


def export_embedder(scratch, folder, **options):
    """Returns the folder that sentence-transformers loads."""
    export_text_model(str(save_embedder(scratch, **options)), folder)
    return scratch


class Bag(nn.Module):
    """An embedder that reads no mask, so padding changes its answers."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(len(wordpiece()), 8)

    def forward(self, input_ids):
        return self.table(input_ids).mean(1)

    def put(self, path):
        ids = torch.ones(2, 5, dtype=torch.long)
        return put(self, path, (ids,), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))

    def put_folder(self, folder, lowercase=True):
        publish(folder / "tokenizer.json", tokenizer_file(lowercase))
        publish(folder / "model.json", BAG_DESCRIPTION)
        self.put(folder / "model.pt2")
        return folder

    @torch.no_grad()
    def embeddings(self, texts, lowercase=True):
        rows = wordpiece(lowercase)(texts)["input_ids"]
        return torch.cat([self(torch.tensor([ids])) for ids in rows])


BAG_DESCRIPTION = {"task": "embed", "max_length": MAX_LENGTH}


def tokenizer_file(lowercase=True):
    return wordpiece(lowercase).backend_tokenizer.to_str().encode()


@functools.cache
def sentence_transformer(name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(name), device="cpu")


def expected_embeddings(texts, name=None, **options):
    model = sentence_transformer(name or source("embedder"))
    return model.encode(texts, convert_to_tensor=True, **options)


@functools.cache
def _cross_encoder():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(source("reranker")), device="cpu")


def expected_relevance(query, documents, **options):
    pairs = [(query, document) for document in documents]
    return _cross_encoder().predict(pairs, convert_to_tensor=True, **options)


@functools.cache
def original(kind):
    """transformers' model, which its callers must not change."""
    loaders = {"embedder": "AutoModel", "gpt2": "AutoModelForCausalLM"}
    loader = getattr(transformers, loaders.get(kind, "AutoModelForSequenceClassification"))
    return loader.from_pretrained(source(kind)).eval()


def encode(texts):
    """Takes texts, or pairs of them."""
    texts = [text if isinstance(text, str) else tuple(text) for text in texts]
    options = {"padding": True, "truncation": True, "max_length": MAX_LENGTH}
    return wordpiece()(texts, return_tensors="pt", **options)


def count_tokens(texts):
    return int(encode(texts)["attention_mask"].sum())


@torch.no_grad()
def expected_logits(texts, model=None):
    return (model or original("classifier"))(**encode(texts)).logits


def client_of(server, token="unused"):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.port}/v1",
        api_key=token,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def start_embed(server, model, input, **more):
    return server.start("/v1/embeddings", {"model": model, "input": input} | more)


def embed(server, model, input, **more):
    return server.ask("/v1/embeddings", {"model": model, "input": input} | more)


def rerank(server, model, query, documents, **more):
    return server.ask("/v1/rerank", {"model": model, "query": query, "documents": documents} | more)


def classify(server, model, input, **more):
    return server.ask("/v1/classify", {"model": model, "input": input} | more)


def bytes_input(name, texts, shape=None):
    return {"name": name, "datatype": "BYTES", "shape": shape or [len(texts)], "data": texts}


def infer(server, model, texts=TEXTS, pairs=None, **parameters):
    inputs = [bytes_input("text", texts)] + ([bytes_input("text_pair", pairs)] if pairs else [])
    return server.ask(f"/v2/models/{model}/infer", {"inputs": inputs, "parameters": parameters})


def body_in(answer):
    status, body = answer
    assert status == 200, body
    return body


def _data_in(answer):
    data = body_in(answer)["data"]
    assert [each["index"] for each in data] == list(range(len(data)))
    return data


def embeddings_in(answer):
    return torch.tensor([each["embedding"] for each in _data_in(answer)], dtype=torch.float32)


def relevance_in(answer):
    """In the order of the documents."""
    results = body_in(answer)["results"]
    scores = [each["relevance_score"] for each in results]
    assert scores == sorted(scores, reverse=True)
    by_index = {each["index"]: each["relevance_score"] for each in results}
    return torch.tensor([by_index[index] for index in range(len(results))], dtype=torch.float32)


def scores_in(answer, labels):
    """A row for each text, in the order of `labels`."""
    rows = []
    for each in _data_in(answer):
        scores = {entry["label"]: entry["score"] for entry in each["labels"]}
        assert sorted(entry["label"] for entry in each["labels"]) == sorted(labels)
        assert list(scores.values()) == sorted(scores.values(), reverse=True)
        rows.append([scores[label] for label in labels])
    return torch.tensor(rows, dtype=torch.float32)


def is_close(found, expected):
    return found.shape == expected.shape and (found - expected).abs().max() <= TOLERANCE


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)
