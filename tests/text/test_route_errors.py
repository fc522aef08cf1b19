"""What the routes for text refuse, and how they say so."""

import json
import re
import struct

import openai
import pytest
from adapters import publish
from serving import Served, answer_on, mlp, output_in, put, put_faulty, sleeping
from text_models import MAX_LENGTH, TEXTS, WIDTH, wordpiece
from text_routes import (
    BAG_DESCRIPTION,
    Bag,
    assert_close,
    body_in,
    bytes_input,
    classify,
    client_of,
    copy_model,
    embed,
    embeddings_in,
    expected_embeddings,
    infer,
    mixed_texts,
    rerank,
    start_embed,
    text_of,
    tokenizer_file,
)

MIB = 1 << 20
GOOD = {
    "embeddings": {"model": "embedder", "input": "cat"},
    "rerank": {"model": "reranker", "query": "cat", "documents": ["roof"]},
    "classify": {"model": "classifier", "input": "cat"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in ("embedder", "reranker", "classifier"):
        copy_model(kind, folder / kind)
    put(mlp(0), folder / "mlp.pt2")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Served(folder) as server:
        yield server
        assert_close(embeddings_in(embed(server, "embedder", TEXTS)), expected_embeddings(TEXTS))
        assert server.metric("worker_restarts_total") == 0


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def error_in(answer, status=400):
    """It must have OpenAI's form."""
    assert answer[0] == status, str(answer[1])[:500]
    error = answer[1]["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    openai.types.ErrorObject.model_validate(error, strict=True)
    return error


def numbers_in(message):
    return {int(each.replace(",", "")) for each in re.findall(r"\d+(?:,\d{3})*", message)}


def test_an_unknown_model_is_not_found(client, server):
    with pytest.raises(openai.NotFoundError, match="nobody") as raised:
        client.embeddings.create(model="nobody", input="cat")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError) as raised:
        client.models.retrieve("nobody")
    assert raised.value.code == "model_not_found"
    for name in ("..", "embedder/../embedder", "embedder\0"):
        assert error_in(embed(server, name, "cat"), 404)["code"] == "model_not_found"


def test_an_unknown_route_or_method_gets_an_error_in_openais_form(server):
    assert error_in(server.ask("/v1/chat/completions", {}), 404)["code"] != "model_not_found"
    error_in(server.ask("/v1/embeddings"), 405)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"input": ""}, "input"),
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"input": 5}, "input"),
        ({"input": {"text": "cat"}}, "input"),
        ({"input": ["cat", 5]}, "input"),
        ({"input": [5, "cat"]}, "input"),
        ({"input": ["cat", None]}, "input"),
        ({"input": [["cat", "roof"]]}, "input"),
        ({"input": [[[5]]]}, "input"),
        ({"input": [1.5]}, "input"),
        ({"input": [-1]}, "input"),
        ({"input": [2**63]}, "input"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": -1}, "dimensions"),
        ({"dimensions": WIDTH + 1}, "dimensions"),
        ({"dimensions": "4"}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"extra_body": {"truncate": "yes"}}, "truncate"),
        ({"extra_body": {"prompt_name": "summary"}}, "prompt_name"),
        ({"extra_body": {"normalize": False}}, "normalize"),
        ({"extra_body": {"top_n": 1}}, "top_n"),
    ],
    ids=str,
)
def test_a_bad_value_is_a_bad_request_that_names_its_key(client, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        client.embeddings.create(**GOOD["embeddings"] | options)
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("route", "key", "value"),
    [
        ("embeddings", "model", 5),
        ("rerank", "query", ["cat"]),
        ("rerank", "documents", []),
        ("rerank", "documents", "roof"),
        ("rerank", "documents", [5]),
        ("rerank", "documents", [{"title": "roof"}]),
        ("rerank", "top_n", 0),
        ("rerank", "top_n", 1.5),
        ("rerank", "return_documents", "yes"),
        ("rerank", "prompt_name", "query"),
        ("rerank", "dimensions", 1),
        ("classify", "input", []),
        ("classify", "input", [5, 6]),
        ("classify", "input", [["a", "b", "c"]]),
        ("classify", "encoding_format", "float"),
    ],
    ids=str,
)
def test_each_route_names_the_key_that_is_wrong(server, route, key, value):
    assert error_in(server.ask(f"/v1/{route}", GOOD[route] | {key: value}))["param"] == key


@pytest.mark.parametrize("route", GOOD)
def test_each_route_names_the_key_that_is_missing(server, route):
    body_in(server.ask(f"/v1/{route}", GOOD[route]))
    for key in GOOD[route]:
        rest = {name: value for name, value in GOOD[route].items() if name != key}
        assert error_in(server.ask(f"/v1/{route}", rest))["param"] == key


@pytest.mark.parametrize("route", GOOD)
def test_a_model_for_another_task_is_refused(server, route):
    for model in {"embedder", "reranker", "classifier", "mlp"} - {GOOD[route]["model"]}:
        error = error_in(server.ask(f"/v1/{route}", GOOD[route] | {"model": model}))
        assert error["param"] == "model"
        assert model in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'"cat"', b'{"model": "embedder", "input": "cat"', b"[" * 100_000], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    error_in(server.ask("/v1/embeddings", body))


def test_an_id_outside_the_vocabulary_is_a_bad_request(server):
    rows = [*wordpiece()(mixed_texts(200))["input_ids"], [len(wordpiece())]]
    error_in(embed(server, "embedder", rows))


def test_a_text_that_is_too_long_is_refused_with_both_lengths(client):
    client.embeddings.create(model="embedder", input=text_of(MAX_LENGTH))
    cases = {
        MAX_LENGTH + 1: {"input": text_of(MAX_LENGTH + 1)},
        777: {"input": [*mixed_texts(300), text_of(777)], "extra_body": {"truncate": False}},
        99: {"input": [5] * 99},
        MAX_LENGTH + 2: {"input": text_of(MAX_LENGTH), "extra_body": {"prompt_name": "query"}},
    }
    for tokens, options in cases.items():
        with pytest.raises(openai.BadRequestError) as raised:
            client.embeddings.create(model="embedder", **options)
        assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
        assert {tokens, MAX_LENGTH} <= numbers_in(raised.value.body["message"])


def test_a_pair_is_too_long_by_its_two_texts_together(server):
    text = text_of(40)
    for answer in (
        rerank(server, "reranker", text, ["cat", text]),
        classify(server, "classifier", [[text, text]]),
    ):
        assert error_in(answer)["code"] == "context_length_exceeded"
        assert {79, MAX_LENGTH} <= numbers_in(error_in(answer)["message"])
    status, body = infer(server, "classifier", [text], [text])
    assert status == 400
    assert {79, MAX_LENGTH} <= numbers_in(body["error"])


def assert_over_limit(answer, *numbers):
    """The message states the limit, as one of the numbers."""
    assert answer[0] in (400, 413), str(answer[1])[:500]
    error = answer[1]["error"]
    assert {*numbers} & numbers_in(error if isinstance(error, str) else error["message"]), error


def test_a_request_has_at_most_2048_texts(server):
    assert len(embeddings_in(embed(server, "embedder", ["cat"] * 2048, dimensions=1))) == 2048
    texts = ["cat"] * 2049
    assert_over_limit(embed(server, "embedder", texts), 2048)
    assert_over_limit(embed(server, "embedder", [[5]] * 2049), 2048)
    assert_over_limit(rerank(server, "reranker", "cat", texts), 2048)
    assert_over_limit(classify(server, "classifier", texts), 2048)
    assert_over_limit(infer(server, "embedder", texts), 2048)


def test_a_text_has_at_most_a_mebibyte(server):
    text, expected = "cat".ljust(MIB), expected_embeddings(["cat"])
    assert_close(embeddings_in(embed(server, "embedder", text)), expected)
    assert_close(output_in(infer(server, "embedder", [text])), expected)
    # As many characters, but one byte more.
    text = text.replace("a", "é")
    assert_over_limit(embed(server, "embedder", text, truncate=True), MIB, 1)
    assert_over_limit(rerank(server, "reranker", text, ["cat"], truncate=True), MIB, 1)
    assert_over_limit(infer(server, "classifier", ["cat"], [text], truncate=True), MIB, 1)


def test_all_texts_have_at_most_16_mebibytes_with_a_query_for_each_document(server):
    text = "cat".ljust(MIB)
    body_in(embed(server, "embedder", [text] * 16))
    assert_over_limit(embed(server, "embedder", [text] * 16 + ["a"]), 16 * MIB, 16)
    assert_over_limit(rerank(server, "reranker", text, ["a"] * 16), 16 * MIB, 16)
    assert_over_limit(infer(server, "embedder", [text] * 16 + ["a"]), 16 * MIB, 16)


def test_a_body_has_a_limited_number_of_values(server):
    body_in(embed(server, "embedder", [5] * 1_099_000, truncate=True))
    assert_over_limit(embed(server, "embedder", [5] * 1_100_001, truncate=True), 1_100_000)


NOT_UTF8 = {
    "a stray byte": b"\xff",
    "a cut character": b"\xe4\xbd",
    "an overlong form": b"\xc0\xaf",
    "an encoded surrogate": b"\xed\xa0\x80",
    "past the last character": b"\xf4\x90\x80\x80",
}
LONE_SURROGATES = {"high": rb"\ud83d", "low": rb"\ude42", "swapped": rb"\ude42\ud83d"}


@pytest.mark.parametrize("case", NOT_UTF8 | LONE_SURROGATES)
def test_json_with_text_that_is_not_unicode_is_refused(server, case):
    def spoiled(body):
        return json.dumps(body).encode().replace(b"@", (NOT_UTF8 | LONE_SURROGATES)[case])

    for route, changes in [
        ("embeddings", {"input": ["cat", "a @ b"]}),
        ("embeddings", {"prompt_name": "@"}),
        ("embeddings", {"@": 1}),
        ("rerank", {"query": "@"}),
        ("rerank", {"documents": [{"text": "@"}], "return_documents": True}),
        ("classify", {"input": [["cat", "@"]]}),
    ]:
        error_in(server.ask(f"/v1/{route}", spoiled(GOOD[route] | changes)))
    body = spoiled({"inputs": [bytes_input("text", ["a @ b"])]})
    assert server.ask("/v2/models/embedder/infer", body)[0] == 400


def infer_binary(server, data, count=1):
    input = {"name": "text", "datatype": "BYTES", "shape": [count]}
    head = json.dumps({"inputs": [input | {"parameters": {"binary_data_size": len(data)}}]})
    headers = {"Inference-Header-Content-Length": len(head)}
    return server.ask("/v2/models/embedder/infer", head.encode() + data, headers)


def with_length(text):
    return struct.pack("<I", len(text)) + text


@pytest.mark.parametrize("case", NOT_UTF8)
def test_binary_text_that_is_not_utf8_is_refused(server, case):
    status, body = infer_binary(server, with_length(b"cat " + NOT_UTF8[case]))
    assert status == 400
    assert "UTF-8" in body["error"]


def test_binary_texts_must_fill_their_bytes_and_their_shape(server):
    cat = with_length(b"cat")
    assert_close(output_in(infer_binary(server, cat)), expected_embeddings(["cat"]))
    for data, count in [(cat[:-1], 1), (cat[:2], 1), (cat + b"s", 1), (cat, 2), (cat * 2, 1)]:
        assert infer_binary(server, data, count)[0] == 400, (data, count)
    assert infer_binary(server, b"\xff\xff\xff\xffcat")[0] == 400


CAT = bytes_input("text", ["cat"])
BAD_INPUTS = {
    "another name": [bytes_input("words", ["cat"])],
    "no texts": [bytes_input("text", [])],
    "fewer than the shape": [bytes_input("text", ["cat"], [2])],
    "two columns": [bytes_input("text", ["cat", "roof"], [1, 2])],
    "a number": [bytes_input("text", [5])],
    "twice": [CAT, CAT],
    "only second texts": [bytes_input("text_pair", ["cat"])],
    "more second texts": [CAT, bytes_input("text_pair", ["cat", "roof"])],
    "ids too": [CAT, {"name": "input_ids", "datatype": "INT64", "shape": [1, 1], "data": [5]}],
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_version_2_refuses_texts_that_do_not_fit_in_its_own_form(server, case):
    status, body = server.ask("/v2/models/embedder/infer", {"inputs": BAD_INPUTS[case]})
    assert (status, type(body["error"])) == (400, str)


def test_a_model_with_no_tokenizer_takes_no_bytes(server):
    status, body = infer(server, "mlp")
    assert status == 400
    assert "takes no text" in body["error"]


def test_the_token_is_the_api_key(folder):
    with Served(folder, env={"TORCHRIG_TOKEN": "open-sesame"}) as server:
        with client_of(server, "open-sesame") as client:
            assert client.embeddings.create(**GOOD["embeddings"]).data
            assert client.models.list().data
        with client_of(server, "open-barley") as client:
            for call in client.models.list, lambda: client.embeddings.create(**GOOD["embeddings"]):
                with pytest.raises(openai.AuthenticationError) as raised:
                    call()
                assert raised.value.code == "invalid_api_key"
        for route, body in GOOD.items():
            assert error_in(server.ask(f"/v1/{route}", body), 401)["code"] == "invalid_api_key"


def test_the_servers_own_limits_apply_with_errors_in_openais_form(tmp_path):
    copy_model("embedder", tmp_path / "embedder")
    options = "--max-queue", 2, "--max-body", "64KiB"
    with Served(tmp_path, *put_faulty(tmp_path), *options) as server:
        error_in(embed(server, "embedder", " " * 70_000), 413)
        # Its parts are more than the queue holds.
        texts = mixed_texts(200)
        assert_close(embeddings_in(embed(server, "embedder", texts)), expected_embeddings(texts))
        assert server.infer("faulty", sleeping(20))[0] == 200
        slow = server.start_infer("faulty", sleeping(500))
        waiting = [start_embed(server, "embedder", "cat") for _ in range(20)]
        refused = [answer for answer in map(answer_on, waiting) if answer[0] != 200]
        assert {error_in(answer, 429)["code"] for answer in refused} == {"rate_limit_exceeded"}
        assert answer_on(slow)[0] == 200


def test_a_request_for_text_has_a_deadline(tmp_path):
    copy_model("embedder", tmp_path / "embedder")
    with Served(tmp_path, *put_faulty(tmp_path)) as server:
        body_in(embed(server, "embedder", "cat"))
        assert server.infer("faulty", sleeping(20))[0] == 200
        slow = server.start_infer("faulty", sleeping(500))
        assert infer(server, "embedder", mixed_texts(200), timeout=1000)[0] == 503
        assert answer_on(slow)[0] == 200
        assert server.metric("requests_total", model="embedder", code="503") == 1
        assert server.metric("queued_requests") == 0


# Each has the model, the change to its description, and what the error must name.
BROKEN_DESCRIPTIONS = {
    "task": ("embedder", {"task": "translate"}, "task"),
    "max-length-0": ("embedder", {"max_length": 0}, "max_length"),
    "max-length-text": ("embedder", {"max_length": "64"}, "max_length"),
    "pad-id": ("embedder", {"pad_id": -1}, "pad_id"),
    "normalized": ("embedder", {"normalized": "yes"}, "normalized"),
    "prompts": ("embedder", {"prompts": ["query: "]}, "prompts"),
    "default-prompt": ("embedder", {"default_prompt": "summary"}, "default_prompt"),
    "activation": ("classifier", {"activation": "relu"}, "activation"),
    "labels-text": ("classifier", {"labels": "good"}, "labels"),
    "too-few-labels": ("classifier", {"labels": ["bad", "good"]}, "labels"),
}


@pytest.mark.parametrize("case", BROKEN_DESCRIPTIONS)
def test_a_broken_description_is_a_503_that_names_the_key(server, folder, case):
    kind, changes, key = BROKEN_DESCRIPTIONS[case]
    # The error has the model's name, so that must not hold the key.
    name = f"broken{list(BROKEN_DESCRIPTIONS).index(case)}"
    copy_model(kind, folder / name, **changes)
    call = embed if kind == "embedder" else classify
    assert key in error_in(call(server, name, "cat"), 503)["message"]


def test_a_missing_or_broken_tokenizer_is_a_503_until_it_is_mended(server, client, folder):
    file = Bag().put_folder(folder / "unread") / "tokenizer.json"
    file.unlink()
    with pytest.raises(openai.InternalServerError, match=r"tokenizer\.json") as raised:
        client.embeddings.create(model="unread", input="cat")
    assert raised.value.status_code == 503
    publish(file, tokenizer_file()[:500])
    assert "tokenizer.json" in error_in(embed(server, "unread", "cat"), 503)["message"]
    publish(file, json.loads(tokenizer_file()) | {"normalizer": {"type": "Rot13"}})
    assert "Rot13" in error_in(embed(server, "unread", "cat"), 503)["message"]
    publish(file, tokenizer_file())
    assert_close(embeddings_in(embed(server, "unread", TEXTS)), Bag().embeddings(TEXTS))


def test_a_task_for_a_model_that_takes_no_ids_is_a_503(server, folder):
    publish(folder / "numbers" / "model.json", BAG_DESCRIPTION)
    publish(folder / "numbers" / "tokenizer.json", tokenizer_file())
    put(mlp(0), folder / "numbers" / "model.pt2")
    assert "input_ids" in error_in(embed(server, "numbers", "cat"), 503)["message"]
