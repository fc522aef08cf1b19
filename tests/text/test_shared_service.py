"""What requests for text, and variants, do not take from each other."""

import torch
from adapters import publish
from safetensors.torch import save
from serving import Served, answer_on
from text_models import WIDTH
from text_routes import (
    classify,
    copy_model,
    embeddings_in,
    relevance_in,
    rerank,
    scores_in,
    start_embed,
    text_of,
)


def put_head(folder, logits, **description):
    """A variant that gives these logits for any text."""
    head = {"weight": torch.zeros(len(logits), WIDTH), "bias": logits}
    publish(folder / "model.safetensors", save({f"classifier.{key}": head[key] for key in head}))
    publish(folder / "model.json", description)


def test_a_new_head_does_not_get_the_activation_of_the_old_one(tmp_path):
    copy_model("reranker", tmp_path / "reranker", activation="none")
    copy_model("classifier", tmp_path / "classifier", activation="softmax")
    three, one, labels = torch.tensor([1.0, -2, 0.5]), torch.tensor([0.7]), ["a", "b", "c"]
    put_head(tmp_path / "three", three, base="reranker", task="classify", labels=labels)
    put_head(tmp_path / "one", one, base="classifier", task="rerank")
    put_head(tmp_path / "flat", one, base="classifier", task="rerank", activation="softmax")
    with Served(tmp_path) as server:
        scores = scores_in(classify(server, "three", "cat"), labels)
        torch.testing.assert_close(scores[0], three.softmax(0))
        torch.testing.assert_close(relevance_in(rerank(server, "one", "cat", ["a"])), one.sigmoid())
        status, body = rerank(server, "flat", "cat", ["a"])
        assert (status, "always be 1" in body["error"]["message"]) == (503, True)


def test_a_request_of_many_parts_counts_once_in_the_queue(tmp_path):
    copy_model("embedder", tmp_path / "embedder")
    texts = [text_of(60)] * 200
    with Served(tmp_path, "--max-queue", 4) as server:
        calls = [start_embed(server, "embedder", texts) for _ in range(4)]
        for call in calls:
            assert len(embeddings_in(answer_on(call))) == len(texts)
