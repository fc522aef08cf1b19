"""The routes for text, with the clients of OpenAI and Triton, against the models' own libraries."""

import base64
import json
import shutil

import numpy as np
import openai
import pytest
import torch
import tritonclient.http as triton
from adapters import publish
from processes import run
from serving import Served, body_of, mlp, output_in, put
from text_models import LABELS, MAX_LENGTH, PROMPTS, TEXTS, WIDTH, byte_level, wordpiece
from text_routes import (
    BAG_DESCRIPTION,
    Bag,
    assert_close,
    body_in,
    bytes_input,
    classify,
    client_of,
    copy_model,
    count_tokens,
    embed,
    embeddings_in,
    encode,
    expected_embeddings,
    expected_logits,
    expected_relevance,
    infer,
    mixed_texts,
    original,
    relevance_in,
    rerank,
    scores_in,
    text_of,
    tokenizer_file,
)
from torch import nn

QUERY = "Where is the cat?"
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in ("embedder", "reranker", "classifier", "gpt2"):
        copy_model(kind, folder / kind)
    copy_model("embedder", folder / "prompted", default_prompt="query")
    copy_model("reranker", folder / "prompted-reranker", prompts=PROMPTS, default_prompt="query")
    copy_model("reranker", folder / "raw-reranker", activation="none")
    copy_model("reranker", folder / "plain-reranker", activation=None)
    for activation in ("sigmoid", "none", None):
        copy_model("classifier", folder / f"activation-{activation}", activation=activation)
    Bag().put_folder(folder / "bag")
    put(mlp(0), folder / "mlp.pt2")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Served(folder) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def vectors_in(response):
    assert [each.index for each in response.data] == list(range(len(response.data)))
    return torch.tensor([each.embedding for each in response.data], dtype=torch.float32)


IDS = wordpiece()(TEXTS)["input_ids"]
INPUTS = {
    "a text": (TEXTS[1], TEXTS[1:2]),
    "a list of one": (TEXTS[:1], TEXTS[:1]),
    "texts": (TEXTS, TEXTS),
    "ids": (IDS[2], TEXTS[2:3]),
    "lists of ids": (IDS, TEXTS),
}


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["default", "float"])
@pytest.mark.parametrize("form", INPUTS)
def test_openais_client_gets_the_embeddings_of_every_form_of_input(client, form, options):
    input, texts = INPUTS[form]
    response = client.embeddings.create(model="embedder", input=input, **options)
    assert_close(vectors_in(response), expected_embeddings(texts))
    assert response.usage.prompt_tokens == response.usage.total_tokens == count_tokens(texts)
    assert response.model == "embedder"


def test_an_answer_has_all_that_openais_schema_requires(server):
    body = body_in(embed(server, "embedder", TEXTS, user="someone", dimensions=None, other=None))
    openai.types.CreateEmbeddingResponse.model_validate(body, strict=True)


@pytest.mark.parametrize("dimensions", [1, 2, 3, WIDTH])
def test_base64_has_the_same_bits_as_the_floats(server, client, dimensions):
    options = {"model": "embedder", "input": TEXTS[1], "dimensions": dimensions}
    (item,) = client.embeddings.create(**options, encoding_format="base64").data
    values = np.frombuffer(base64.b64decode(item.embedding, validate=True), "<f4")
    assert values.tolist() == embeddings_in(embed(server, **options))[0].tolist()


def test_fewer_dimensions_have_length_1_only_if_the_whole_embedding_has(client):
    response = client.embeddings.create(model="embedder", input=TEXTS, dimensions=5)
    assert_close(vectors_in(response), nn.functional.normalize(expected_embeddings(TEXTS)[:, :5]))
    response = client.embeddings.create(model="bag", input=TEXTS, dimensions=5)
    assert_close(vectors_in(response), Bag().embeddings(TEXTS)[:, :5])


def test_unusual_texts_are_embedded_as_they_are(server):
    texts = [" ", "cat\0roof", "[SEP] cat [MASK]", 'a "cat"\\\n\t', "🙂" * 30, "cat" + " " * 5000]
    expected = expected_embeddings(texts)
    assert_close(embeddings_in(embed(server, "embedder", texts)), expected)
    unescaped = json.dumps({"model": "embedder", "input": texts}, ensure_ascii=False).encode()
    assert_close(embeddings_in(server.ask("/v1/embeddings", unescaped)), expected)


def test_the_list_of_models_has_all_and_loads_none(folder):
    with Served(folder) as server, client_of(server) as client:
        models = list(client.models.list())
        assert sorted(each.id for each in models) == sorted(x.stem for x in folder.iterdir())
        assert client.models.retrieve("embedder") in models
        body = body_in(server.ask("/v1/models"))
        assert body["object"] == "list"
        for each in body["data"]:
            openai.types.Model.model_validate(each, strict=True)
        assert server.metric("loads_total") == server.metric("resident_bytes") == 0


@pytest.mark.parametrize(
    ("model", "given", "used"),
    [
        ("embedder", "query", "query"),
        ("embedder", "document", "document"),
        ("prompted", None, "query"),
        ("prompted", "document", "document"),
    ],
)
def test_the_named_or_the_default_prompt_goes_before_each_text(client, model, given, used):
    response = client.embeddings.create(model=model, input=TEXTS, extra_body={"prompt_name": given})
    assert_close(vectors_in(response), expected_embeddings(TEXTS, prompt_name=used))
    assert response.usage.prompt_tokens == count_tokens([PROMPTS[used] + text for text in TEXTS])


def test_ids_get_no_prompt_and_no_special_tokens(server):
    assert_close(embeddings_in(embed(server, "prompted", IDS)), expected_embeddings(TEXTS))
    answer = embed(server, "bag", [7])
    assert_close(embeddings_in(answer), Bag().table.weight[7:8].detach())
    assert answer[1]["usage"]["total_tokens"] == 1


def test_a_rerankers_prompt_goes_before_the_query_alone(server):
    answer = rerank(server, "prompted-reranker", QUERY, TEXTS)
    assert_close(relevance_in(answer), expected_relevance(PROMPTS["query"] + QUERY, TEXTS))


def test_truncation_cuts_the_end_and_keeps_the_special_tokens(server):
    texts = [text_of(tokens) for tokens in (5, MAX_LENGTH, MAX_LENGTH + 1, 5000)]
    answer = embed(server, "embedder", texts, truncate=True, prompt_name="query")
    assert_close(embeddings_in(answer), expected_embeddings(texts, prompt_name="query"))
    assert answer[1]["usage"]["total_tokens"] == 7 + 3 * MAX_LENGTH
    scores = scores_in(classify(server, "classifier", texts, truncate=True), LABELS)
    assert_close(scores, expected_logits(texts).softmax(1))


def test_truncated_ids_lose_their_end(server):
    ids = list(range(5, 105))
    expected = Bag()(torch.tensor([ids[:MAX_LENGTH]])).detach()
    assert_close(embeddings_in(embed(server, "bag", ids, truncate=True)), expected)


@pytest.mark.parametrize("query_tokens", [6, 40, 200])
def test_truncation_cuts_the_longer_text_of_a_pair_first(server, query_tokens):
    query, documents = text_of(query_tokens, 1), [text_of(each) for each in (4, 39, 40, 41, 300)]
    answer = rerank(server, "reranker", query, documents, truncate=True)
    assert_close(relevance_in(answer), expected_relevance(query, documents))


@pytest.mark.parametrize("model", ["reranker", "plain-reranker"])
def test_reranking_gives_the_cross_encoders_scores_best_first(server, model):
    answer = rerank(server, model, QUERY, TEXTS)
    assert_close(relevance_in(answer), expected_relevance(QUERY, TEXTS))
    assert answer[1]["usage"]["total_tokens"] == count_tokens([(QUERY, text) for text in TEXTS])
    assert not any("document" in each for each in answer[1]["results"])


def test_a_reranker_with_no_activation_gives_logits(server):
    expected = expected_relevance(QUERY, TEXTS, activation_fn=nn.Identity())
    assert_close(relevance_in(rerank(server, "raw-reranker", QUERY, TEXTS)), expected)


@pytest.mark.parametrize("top_n", [1, 3, 100])
def test_top_n_keeps_the_best_and_they_may_come_with_their_documents(server, top_n):
    documents = [{"text": text} if i % 2 else text for i, text in enumerate(TEXTS)]
    answer = rerank(server, "reranker", QUERY, documents, top_n=top_n, return_documents=True)
    best = expected_relevance(QUERY, TEXTS).argsort(descending=True)[:top_n].tolist()
    found = [(each["index"], each["document"]) for each in body_in(answer)["results"]]
    assert found == [(index, {"text": TEXTS[index]}) for index in best]


@pytest.mark.parametrize(
    ("input", "texts"),
    [(TEXTS[1], TEXTS[1:2]), (TEXTS[:2], TEXTS[:2]), (PAIRS[:1], PAIRS[:1]), (PAIRS, PAIRS)],
    ids=["a text", "two texts", "a pair", "pairs"],
)
def test_classifying_gives_all_labels_best_first(server, input, texts):
    answer = classify(server, "classifier", input)
    assert_close(scores_in(answer, LABELS), expected_logits(texts).softmax(1))
    assert answer[1]["usage"]["total_tokens"] == count_tokens(texts)


@pytest.mark.parametrize(
    ("activation", "function"),
    [("sigmoid", nn.Sigmoid()), ("none", nn.Identity()), (None, nn.Softmax(1))],
)
def test_a_classifier_has_the_activation_of_its_description(server, activation, function):
    answer = classify(server, f"activation-{activation}", TEXTS)
    assert_close(scores_in(answer, LABELS), function(expected_logits(TEXTS)))


@pytest.mark.parametrize("shape", [[len(TEXTS)], [len(TEXTS), 1]])
def test_version_2_takes_bytes_as_json_and_applies_no_activation(server, shape):
    body = {"inputs": [bytes_input("text", TEXTS, shape)], "id": "mine"}
    answer = server.ask("/v2/models/classifier/infer", body)
    assert_close(output_in(answer), expected_logits(TEXTS))
    assert (answer[1]["model_name"], answer[1]["id"]) == ("classifier", "mine")


def test_version_2_takes_nested_texts_pairs_prompts_and_truncation(server):
    nested = bytes_input("text", [[text] for text in TEXTS], [len(TEXTS), 1])
    answer = server.ask("/v2/models/embedder/versions/1/infer", {"inputs": [nested]})
    assert_close(output_in(answer), expected_embeddings(TEXTS))
    answer = infer(server, "classifier", TEXTS, TEXTS[::-1])
    assert_close(output_in(answer), expected_logits(PAIRS))
    texts = ["", text_of(500)]
    answer = infer(server, "embedder", texts, truncate=True, prompt_name="document")
    assert_close(output_in(answer), expected_embeddings(texts, prompt_name="document"))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_tritons_client_sends_texts(server, binary, shape):
    firsts, seconds = [*TEXTS, *mixed_texts(100, 1, 30)], [*TEXTS, *mixed_texts(100, 2, 30)]
    inputs = []
    for name, texts in {"text": firsts, "text_pair": seconds}.items():
        array = np.array([text.encode() for text in texts], dtype=object).reshape(shape)
        inputs.append(triton.InferInput(name, list(array.shape), "BYTES"))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        logits = client.infer("classifier", inputs).as_numpy("output")
    assert_close(torch.tensor(logits), expected_logits(list(zip(firsts, seconds, strict=True))))


def test_a_text_model_still_takes_its_own_inputs(server):
    answer = server.ask("/v2/models/classifier/infer", body_of(**encode(TEXTS)))
    assert_close(output_in(answer), expected_logits(TEXTS))


def test_a_language_model_takes_texts_of_one_length(server):
    texts = ["xqz", "zxq"]
    with torch.no_grad():
        expected = original("gpt2")(torch.tensor(byte_level()(texts)["input_ids"])).logits
    assert_close(output_in(infer(server, "gpt2", texts)), expected)
    assert infer(server, "gpt2", ["xqz", "x"])[0] == 400


def test_a_tokenizer_is_beside_a_file_or_in_the_folder_of_all_versions(tmp_path):
    publish(tmp_path / "lone.tokenizer.json", tokenizer_file())
    publish(tmp_path / "lone.json", BAG_DESCRIPTION)
    Bag(1).put(tmp_path / "lone.pt2")
    publish(tmp_path / "versions" / "tokenizer.json", tokenizer_file())
    publish(tmp_path / "versions" / "model.json", BAG_DESCRIPTION)
    Bag(2).put(tmp_path / "versions" / "1" / "model.pt2")
    Bag(3).put(tmp_path / "versions" / "2" / "model.pt2")
    publish(tmp_path / "versions" / "2" / "tokenizer.json", tokenizer_file(lowercase=False))
    with Served(tmp_path) as server:
        assert_close(embeddings_in(embed(server, "lone", TEXTS)), Bag(1).embeddings(TEXTS))
        assert_close(output_in(infer(server, "versions/versions/1")), Bag(2).embeddings(TEXTS))
        newest = Bag(3).embeddings(TEXTS, lowercase=False)
        assert_close(embeddings_in(embed(server, "versions", TEXTS)), newest)
        assert {each["name"] for each in server.index()} == {"lone", "versions"}


def test_a_request_is_counted_once_however_many_parts_it_has(server, folder):
    copy_model("embedder", folder / "counted")
    body_in(embed(server, "counted", mixed_texts(500)))
    statistics = server.statistics("counted")
    assert statistics["execution_count"] > 1
    assert (statistics["inference_stats"]["success"]["count"], statistics["inference_count"]) == (
        1,
        500,
    )
    assert embed(server, "counted", [*mixed_texts(500), text_of(MAX_LENGTH + 1)])[0] == 400
    assert server.metric("requests_total", model="counted", code="200") == 1
    assert server.metric("requests_total", model="counted", code="400") == 1
    assert server.metric("requests_total", model="counted") == 2


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    ("kind", "key"),
    [("embedder", "embedding"), ("reranker", "relevance_score"), ("classifier", "label")],
)
def test_the_curl_line_that_the_server_prints_sends_text(tmp_path, kind, key):
    copy_model(kind, tmp_path / kind)
    with Served(tmp_path) as server:
        (command,) = server.wait_for("(?m)^curl .*/v1/.*")
        assert f'"{key}":' in run(["sh", "-c", command], {"no_proxy": "*"}).out
