"""Texts of different lengths share calls, and that changes no answer."""

import contextlib
import itertools
import select
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest
import torch
from adapters import describe, publish, save_lora
from processes import wait_until
from serving import Served, answer_on, output_in, put_faulty, sleeping
from text_models import LABELS, MAX_LENGTH, TEXTS
from text_routes import (
    MINILM,
    Bag,
    assert_close,
    copy_model,
    embed,
    embeddings_in,
    encode,
    expected_embeddings,
    expected_logits,
    expected_relevance,
    export_embedder,
    infer,
    is_close,
    mixed_texts,
    original,
    relevance_in,
    scores_in,
    start_embed,
    text_of,
    tokenizer_file,
)
from torch import nn
from torchrig.text.command import export_text_model

QUERY = "old cat"
# With the query, a document of this length still fits.
LONGEST = MAX_LENGTH - 3
QV = ["query", "value"]
STARS = ["one", "two", "three", "four", "five"]


class Embedding:
    """How to ask a model of one task, how to read its answer, and what that must be."""

    def __init__(self, expected):
        self.expected = expected

    def start(self, server, name, texts):
        return start_embed(server, name, texts)

    def read(self, answer):
        return embeddings_in(answer)


class Reranking(Embedding):
    def start(self, server, name, texts):
        return server.start("/v1/rerank", {"model": name, "query": QUERY, "documents": texts})

    def read(self, answer):
        return relevance_in(answer)


class Classifying(Embedding):
    def __init__(self, model, labels, activation=lambda logits: logits.softmax(1)):
        super().__init__(lambda texts: activation(expected_logits(texts, model)))
        self.labels = labels

    def start(self, server, name, texts):
        return server.start("/v1/classify", {"model": name, "input": texts})

    def read(self, answer):
        return scores_in(answer, self.labels)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


PADDED = ["embedder", "max", "cls", "reranker", "classifier"]
UNPADDED = ["bag", "no-pad-id"]


@pytest.fixture(scope="module")
def models(folder, tmp_path_factory):
    for kind in ("embedder", "reranker", "classifier"):
        copy_model(kind, folder / kind)
    copy_model("embedder", folder / "no-pad-id", pad_id=None)
    Bag().put_folder(folder / "bag")

    def pooled(mode, **options):
        source = export_embedder(
            tmp_path_factory.mktemp(mode), folder / mode, pooling=mode, **options
        )
        return Embedding(lambda texts: expected_embeddings(texts, source))

    return {
        "embedder": Embedding(expected_embeddings),
        "max": pooled("max", normalize=False),
        "cls": pooled("cls", dense=12),
        "reranker": Reranking(lambda texts: expected_relevance(QUERY, texts)),
        "classifier": Classifying(original("classifier"), LABELS),
        "no-pad-id": Embedding(expected_embeddings),
        "bag": Embedding(Bag().embeddings),
    }


@pytest.fixture(scope="module")
def variants(folder, models):
    """By their bases, which are among them."""
    seeds = itertools.count()

    def tuned(name, base, description=None, **options):
        model = save_lora(folder / name, original(base), next(seeds), **options)
        describe(folder / name, base, **description or {})
        return model

    def embedder(name, **options):
        model = tuned(name, "embedder", **options)

        @torch.no_grad()
        def expected(texts):
            inputs = encode(texts)
            tokens = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
            return nn.functional.normalize(tokens.sum(1))

        return Embedding(expected)

    def with_head(name, width, **description):
        options = {"target_modules": QV, "modules_to_save": ["classifier"], "labels": width}
        return tuned(name, "classifier", description, **options)

    ranker = with_head("ranker", 1, task="rerank", activation="sigmoid")
    return {
        "embedder": {
            "embedder": models["embedder"],
            "attention": embedder("attention", target_modules=QV),
            "dense": embedder("dense", target_modules=["dense", "key"], r=7),
            "dora": embedder("dora", target_modules=[*QV, "word_embeddings"], use_dora=True),
        },
        "classifier": {
            "classifier": models["classifier"],
            "same-labels": Classifying(
                tuned("same-labels", "classifier", target_modules=QV), LABELS
            ),
            "stars": Classifying(with_head("stars", 5, labels=STARS), STARS),
            "tags": Classifying(
                with_head("tags", 2, labels=["spam", "urgent"], activation="sigmoid"),
                ["spam", "urgent"],
                torch.sigmoid,
            ),
            "ranker": Reranking(
                lambda texts: expected_logits([(QUERY, x) for x in texts], ranker)[:, 0].sigmoid()
            ),
        },
    }


@pytest.fixture(scope="module")
def minilm(folder):
    export_text_model(MINILM, folder / "minilm")
    return folder / "minilm"


@pytest.fixture(scope="module")
def faulty(folder):
    return put_faulty(folder)


@pytest.fixture(scope="module", params=[1, 0], ids=["a worker", "no worker"])
def server(request, folder, models, faulty):
    # The time that a batch may take follows --call-timeout.
    with Served(folder, *faulty, "--workers", request.param, "--call-timeout", 10_000) as server:
        assert server.infer("faulty", sleeping(20))[0] == 200
        yield server


def calls_of(server, name):
    return server.statistics(name)["execution_count"]


def assert_right(server, name, model, texts):
    assert_close(model.read(answer_on(model.start(server, name, texts))), model.expected(texts))


def assert_right_after_waiting(server, models, requests):
    """Each request is a model's name and a text. They are sent while the worker is busy."""
    slow = server.start_infer("faulty", sleeping(150))
    waiting = [models[name].start(server, name, [text]) for name, text in requests]
    assert answer_on(slow)[0] == 200
    answers = [answer_on(each) for each in waiting]
    for (name, text), answer in zip(requests, answers, strict=True):
        assert_close(models[name].read(answer), models[name].expected([text]))


@pytest.mark.parametrize("name", PADDED + UNPADDED)
def test_a_text_gets_the_same_answer_alone_and_in_a_long_list(server, models, name):
    for text in [*TEXTS, text_of(3), text_of(LONGEST)]:
        assert_right(server, name, models[name], [text])
    texts, before = mixed_texts(400, longest=LONGEST), calls_of(server, name)
    assert_right(server, name, models[name], texts)
    assert 1 < calls_of(server, name) - before < len(texts) / 3


@pytest.mark.parametrize("name", PADDED + UNPADDED)
def test_requests_of_different_lengths_share_calls_only_with_a_pad_id(server, models, name):
    assert_right(server, name, models[name], TEXTS)
    lengths, before = range(4, LONGEST, 3), calls_of(server, name)
    assert_right_after_waiting(server, models, [(name, text_of(each)) for each in lengths])
    calls = calls_of(server, name) - before
    assert calls < len(lengths) if name in PADDED else calls == len(lengths)


def test_many_clients_at_once_each_get_their_own_answers(server, models):
    names = list(models) * 20
    lists = [mixed_texts((1, 1, 2, 7, 40)[i % 5], i, LONGEST) for i in range(len(names))]
    with ThreadPoolExecutor(32) as threads:
        answers = list(
            threads.map(
                lambda name, x: answer_on(models[name].start(server, name, x)), names, lists
            )
        )
    for name, texts, answer in zip(names, lists, answers, strict=True):
        assert_close(models[name].read(answer), models[name].expected(texts))


def test_one_bad_id_fails_no_other_request_of_its_batch(server, models):
    texts = mixed_texts(8)
    slow = server.start_infer("faulty", sleeping(150))
    inputs = [*texts[:4], [5] * 20 + [100_000], *texts[4:]]
    answers = [answer_on(each) for each in [start_embed(server, "embedder", x) for x in inputs]]
    assert (answer_on(slow)[0], answers.pop(4)[0]) == (200, 400)
    assert_close(torch.cat([*map(embeddings_in, answers)]), expected_embeddings(texts))


@pytest.mark.parametrize("base", ["embedder", "classifier"])
def test_variants_share_batches_of_different_lengths_and_answer_as_peft(server, variants, base):
    family = variants[base]
    answers = [model.expected(TEXTS) for model in family.values()]
    assert not any(is_close(*pair) for pair in itertools.combinations(answers, 2))
    for name, model in family.items():
        assert_right(server, name, model, mixed_texts(60, longest=LONGEST))
    # A batch is sized by the time of the last one, so one round may leave a model out.
    for seed in range(20):
        names = [*family] * 4
        texts = [text_of(8 + 7 * i % 50, seed) for i in range(len(names))]
        assert_right_after_waiting(server, family, list(zip(names, texts, strict=True)))
        if all(server.metric("mixed_requests_total", model=name) for name in family):
            return
    pytest.fail("a variant always ran alone")


def test_a_variant_takes_bytes_and_gives_its_own_heads_logits(server, variants):
    logits = output_in(infer(server, "stars"))
    assert_close(logits.softmax(1), variants["classifier"]["stars"].expected(TEXTS))


def test_minilm_answers_as_sentence_transformers_alone_in_a_list_and_among_clients(server, minilm):
    sentences = " ".join(topics["execmodel"].split()).split(". ")[:40]
    texts = [*TEXTS, "Привет, мир! مرحبا", text_of(256), *(x[:400] for x in sentences)]
    expected = expected_embeddings(texts, MINILM)
    assert_close(embeddings_in(embed(server, "minilm", texts[1])), expected[1:2])
    assert_close(embeddings_in(embed(server, "minilm", texts)), expected)
    before = calls_of(server, "minilm")
    answers = [answer_on(each) for each in [start_embed(server, "minilm", x) for x in texts]]
    assert_close(torch.cat([*map(embeddings_in, answers)]), expected)
    assert calls_of(server, "minilm") - before < len(texts) / 2


def test_a_short_request_overtakes_a_very_long_one_whose_client_may_then_leave(folder, minilm):
    with Served(folder) as server:
        expected = embeddings_in(embed(server, "minilm", "Hello"))
        with contextlib.closing(start_embed(server, "minilm", [text_of(250)] * 2048)) as long:
            wait_until(lambda: calls_of(server, "minilm") > 1, "the long request's first call")
            assert_close(embeddings_in(embed(server, "minilm", "Hello")), expected)
            assert not select.select([long.sock], [], [], 0)[0]
        wait_until(lambda: not server.metric("queued_requests"), "an empty queue")
        assert_close(embeddings_in(embed(server, "minilm", "Hello")), expected)
        assert sum(
            batch["batch_size"] * batch["compute_infer"]["count"]
            for batch in server.statistics("minilm")["batch_stats"]
        ) in range(4, 2048)


CAPITALS = [f"Cat {text}" for text in mixed_texts(150, longest=50)]


def assert_whole_and_fresh_under_load(server, editions, replacements):
    """After N of the replacements, the model "bag" must answer CAPITALS as edition N does."""
    begun = done = 0
    answered, stop = [], threading.Event()

    def keep_calling():
        while not stop.is_set():
            oldest = done
            found = embeddings_in(embed(server, "bag", CAPITALS))
            assert any(is_close(found, each) for each in editions[oldest : begun + 1])
            answered.append(oldest)

    def wait_for_answers():
        wait_until(lambda: answered.count(done) >= 8 or stop.is_set(), "more answers")

    assert not any(is_close(*pair) for pair in itertools.pairwise(editions))
    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_calling) for _ in range(4)]
        try:
            for client in clients:
                client.add_done_callback(lambda _: stop.set())
            wait_for_answers()
            for replace in replacements:
                begun += 1
                replace()
                done += 1
                wait_for_answers()
        finally:
            stop.set()
        for client in clients:
            client.result()


@pytest.mark.parametrize("workers", [1, 0])
def test_no_answer_mixes_two_models_or_tokenizers_that_are_replaced_in_place(tmp_path, workers):
    programs = [Bag(seed).put(tmp_path / f"{seed}.pt2").read_bytes() for seed in range(2)]
    folder = Bag(0).put_folder(tmp_path / "models" / "bag")
    # Each differs from the one before it in one file.
    states = [(0, True), (0, False), (1, False), (1, True)] * 3
    files = [
        ("tokenizer.json", tokenizer_file(lowercase)) if i % 2 else ("model.pt2", programs[seed])
        for i, (seed, lowercase) in enumerate(states)
    ]
    editions = [Bag(seed).embeddings(CAPITALS, lowercase) for seed, lowercase in states]
    replacements = [lambda x=x: publish(folder / x[0], x[1]) for x in files[1:]]
    with Served(folder.parent, "--workers", workers) as server:
        assert_whole_and_fresh_under_load(server, editions, replacements)


def test_a_new_version_brings_its_model_and_its_tokenizer_at_once(tmp_path):
    states = [(0, True), (1, False)]
    for seed, lowercase in states:
        Bag(seed).put_folder(tmp_path / str(seed), lowercase)
    editions = [Bag(seed).embeddings(CAPITALS, lowercase) for seed, lowercase in states] * 3
    folder = tmp_path / "models" / "bag"

    def add(edition):
        shutil.copytree(tmp_path / str(edition % 2), folder / ".new")
        (folder / ".new").rename(folder / str(edition + 1))

    add(0)
    with Served(folder.parent) as server:
        replacements = [lambda each=each: add(each) for each in range(1, len(editions))]
        assert_whole_and_fresh_under_load(server, editions, replacements)
