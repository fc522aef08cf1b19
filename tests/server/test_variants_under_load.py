"""Variants that share a batch, and variants among evictions, new files and killed workers."""

import itertools
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from adapters import (
    ARCHITECTURES,
    REPLACED,
    TOLERANCE,
    WEIGHTS,
    are_apart,
    assert_close,
    build,
    call,
    describe,
    exported,
    inputs_for,
    load_lora,
    logits_of,
    lora,
    publish,
    replaced,
    start_call,
)
from processes import is_alive, wait_until
from serving import Served, answer_on, output_in, put_faulty, sleeping

QV = ["query", "value"]
HEAD = {"modules_to_save": ["classifier"]}
TOGETHER = {
    "plain": lora("bert", QV),
    "twin": lora("bert", QV),
    "wider": lora("bert", ["value", "dense"], r=7, lora_bias=True),
    "dora": lora("bert", [*QV, "word_embeddings"], use_dora=True),
    "five-labels": lora("bert", QV, labels=5, **HEAD),
    "biases": lora("bert", QV, bias="all", modules_to_save=["LayerNorm"]),
    "one-label": replaced("bert", "classifier.", labels=1),
    # Conv1D folds the rows and the length into one dimension.
    "conv1d": lora("gpt2", ["c_attn", "c_proj"]),
    "conv1d-dora": lora("gpt2", ["c_proj", "c_fc"], r=2, use_dora=True),
    "tied-both": lora("gpt2", ["wte", "lm_head"]),
    "tied-head-saved": lora("gpt2", ["c_attn"], modules_to_save=["lm_head"]),
    "llama-attention": lora("llama", ["q_proj", "v_proj"]),
    "llama-all-linear": lora("llama", "all-linear", r=2),
    "vit-attention": lora("vit", "all-linear", r=2),
    "vit-head": lora("vit", "all-linear", labels=6, **HEAD),
}
# Each changes something that has no rows.
ALONE = {
    "positions": lora("bert", ["position_embeddings", "query"]),
    "gpt2-positions": lora("gpt2", ["wpe"]),
    "rms-norm": lora("llama", ["q_proj"], modules_to_save=["input_layernorm"]),
    "convolution": lora("vit", ["projection"]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def oracles(folder):
    tunings = (TOGETHER | ALONE).items()
    return {name: each.put(folder / name, seed) for seed, (name, each) in enumerate(tunings)}


@pytest.fixture(scope="module")
def server(folder, oracles):
    for kind in ARCHITECTURES:
        publish(folder / f"{kind}.pt2", exported(kind))
    # The time that a batch may take follows this.
    with Served(folder, *put_faulty(folder), "--call-timeout", 10_000) as server:
        yield server


def assert_right_after_waiting(server, kind, models, seed):
    """Sends each model two requests, in a seeded order, while the worker is busy."""
    names = random.Random(seed).sample([*models] * 2, 2 * len(models))
    inputs = [inputs_for(kind, 1 + i % 3, seed=100 * seed + i) for i in range(len(names))]
    slow = server.start_infer("faulty", sleeping(200))
    waiting = [start_call(server, name, x) for name, x in zip(names, inputs, strict=True)]
    assert answer_on(slow)[0] == 200
    answers = [answer_on(each) for each in waiting]
    for name, x, answer in zip(names, inputs, answers, strict=True):
        assert_close(answer, logits_of(models[name], x))
        assert answer[1]["model_name"] == name


def mixed(server, name):
    return server.metric("mixed_requests_total", model=name)


def mix(server, kind, models, mixing):
    """A batch is sized by the time of the last one, so one round may leave a model out."""
    for seed in range(20):
        assert_right_after_waiting(server, kind, models, seed)
        if seed >= 2 and all(mixed(server, name) for name in mixing):
            return
    pytest.fail(f"{[name for name in mixing if not mixed(server, name)]} always ran alone")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_variants_and_their_base_run_in_one_batch_if_their_changes_have_rows(server, oracles, kind):
    together = {name: oracles[name] for name in TOGETHER if TOGETHER[name].kind == kind}
    together[kind] = build(kind)
    alone = {name: oracles[name] for name in ALONE if ALONE[name].kind == kind}
    logits = [logits_of(model, inputs_for(kind)) for model in (together | alone).values()]
    assert all(are_apart(*pair) for pair in itertools.combinations(logits, 2))
    mix(server, kind, together | alone, together)
    for name in together:
        assert mixed(server, name) <= server.metric("requests_total", model=name)
    assert not any(mixed(server, name) for name in alone)


def test_a_variant_may_decline_batches(server, folder):
    limits = {"declining": {"max_batch": 1}, "willing": {}, "willing-too": {}}
    models = {
        name: TOGETHER["plain"].put(folder / name, 100 + i, **limits[name])
        for i, name in enumerate(limits)
    }
    mix(server, "bert", models, ["willing", "willing-too"])
    assert mixed(server, "declining") == 0


def test_a_batch_of_one_variant_does_not_count_as_mixed(server, folder):
    oracle = TOGETHER["plain"].put(folder / "single", 200)
    for seed in range(2):
        assert_right_after_waiting(server, "bert", {"single": oracle}, seed)
    assert mixed(server, "single") == 0


def test_one_bad_request_fails_no_other_variants(server, folder):
    models = {name: TOGETHER["plain"].put(folder / name, 300 + i) for i, name in enumerate("abc")}
    mix(server, "bert", models, models)
    good = inputs_for("bert")
    bad = good | {"input_ids": good["input_ids"] + 1000}
    slow = server.start_infer("faulty", sleeping(200))
    waiting = {name: start_call(server, name, bad if name == "b" else good) for name in models}
    assert (answer_on(slow)[0], answer_on(waiting.pop("b"))[0]) == (200, 400)
    for name, connection in waiting.items():
        assert_close(answer_on(connection), logits_of(models[name], good))


CASES = [inputs_for("bert", 1 + i % 3, 5 + i % 2, seed=i) for i in range(4)]
# DoRA's norms come from the base's weights, so those of one base on the other would show.
DORA = lora("bert", QV, use_dora=True)
# The base "steady" stays, and "moving" is replaced.
CROWD = {
    "plain": (lora("bert", QV), {"base": "steady"}),
    "five-labels": (lora("bert", ["value"], r=2, labels=5, **HEAD), {"base": "steady"}),
    "head": (replaced("bert", "classifier."), {"base": "steady"}),
    "positions": (lora("bert", ["position_embeddings"]), {"base": "steady"}),
    "following": (DORA, {"base": "moving", "follow_base": True}),
    "strict": (DORA, {"base": "moving"}),
}
BASE_SEEDS = {"steady": [0], "moving": [1, 2]}
# A base has 78 KiB.
ONE_BASE, STREAMING = "100KiB", "48KiB"


@pytest.fixture(scope="module")
def editions(tmp_path_factory):
    """Each model's files, and its answers by the editions of its base's file and of its own."""
    files, answers = {}, {}
    for base, seeds in BASE_SEEDS.items():
        files[base] = [{f"{base}.pt2": exported("bert", seed)} for seed in seeds]
        for i, seed in enumerate(seeds):
            answers[base, i, i] = [logits_of(build("bert", seed), x) for x in CASES]
    seeds = itertools.count()
    for name, (tuning, description) in CROWD.items():
        first, *later = (build("bert", seed) for seed in BASE_SEEDS[description["base"]])
        files[name] = []
        for edition in range(1 if name == "strict" else 3):
            folder = tmp_path_factory.mktemp(name)
            oracles = [tuning.saver(folder, first, seed=next(seeds), **tuning.options)]
            oracles += [load_lora(folder, model) for model in later if name != "strict"]
            describe(folder, **description)
            files[name].append({f"{name}/{x.name}": x.read_bytes() for x in folder.iterdir()})
            for i, oracle in enumerate(oracles):
                answers[name, i, edition] = [logits_of(oracle, x) for x in CASES]
    assert all(are_apart(a[0], b[0]) for a, b in itertools.combinations(answers.values(), 2))
    return files, answers


class Crowd:
    """Calls the models at random. After N replacements a file is its edition N, in a cycle."""

    def __init__(self, folder, files, answers):
        self.folder, self.files, self.answers = folder, files, answers
        for name in files:
            for path, content in files[name][0].items():
                publish(folder / path, content)
        self.begun, self.done = Counter(), Counter()
        self.right, self.errors = [], []
        self.stop = threading.Event()

    def replace(self, name):
        self.begun[name] += 1
        for path, content in self.files[name][self.begun[name] % len(self.files[name])].items():
            if path.endswith((".pt2", WEIGHTS, REPLACED)):
                publish(self.folder / path, content)
        self.done[name] += 1

    def check(self, server, name, case):
        base = CROWD[name][1]["base"] if name in CROWD else name
        oldest = self.done.copy()
        answer = call(server, name, CASES[case])
        of_base, of_own = (
            {i % len(self.files[each]) for i in range(oldest[each], self.begun[each] + 1)}
            for each in (base, name)
        )
        if answer[0] == 200:
            found = output_in(answer)
            keys = self.answers.keys() & itertools.product([name], of_base, of_own)
            gaps = [(found - self.answers[key][case]).abs().max() for key in keys]
            assert any(gap < TOLERANCE for gap in gaps), f"{name} is wrong or stale"
            self.right.append(name)
        elif not (name == "strict" and 1 in of_base and "follow_base" in answer[1]["error"]):
            self.errors.append(answer[1]["error"])

    def keep_calling(self, server, seed):
        choose = random.Random(seed)
        while not self.stop.is_set():
            self.check(server, choose.choice([*self.files]), choose.randrange(len(CASES)))

    def wait_for_answers(self, count):
        goal = len(self.right) + count
        wait_until(lambda: len(self.right) >= goal or self.stop.is_set(), "more answers")


@pytest.mark.parametrize("capacity", [ONE_BASE, STREAMING])
@pytest.mark.parametrize(("workers", "kills"), [(1, 0), (0, 0), (2, 2)])
def test_no_answer_is_wrong_among_evictions_new_files_and_killed_workers(
    tmp_path, editions, capacity, workers, kills
):
    crowd = Crowd(tmp_path, *editions)
    changing = [name for name in crowd.files if len(crowd.files[name]) > 1]
    with (
        Served(tmp_path, "--capacity", capacity, "--workers", workers) as server,
        ThreadPoolExecutor(6) as threads,
    ):
        for name in crowd.files:
            crowd.check(server, name, 0)
        clients = [threads.submit(crowd.keep_calling, server, seed) for seed in range(6)]
        try:
            for client in clients:
                client.add_done_callback(lambda _: crowd.stop.set())
            for turn in range(4):
                for name in changing:
                    crowd.replace(name)
                    crowd.wait_for_answers(10)
                if turn < kills:
                    os.kill(worker := server.workers()[0], signal.SIGKILL)
                    wait_until(lambda worker=worker: not is_alive(worker), "the worker's end")
        finally:
            crowd.stop.set()
        for client in clients:
            client.result()
        for name in crowd.files:
            crowd.check(server, name, 0)
        # A killed worker may fail the one request that it ran alone.
        assert [error for error in crowd.errors if "was killed" not in error] == []
        assert len(crowd.errors) <= kills
        assert server.metric("resident_bytes") <= int(capacity.removesuffix("KiB")) << 10
        evicted = {name for name in crowd.files if server.metric("evictions_total", model=name)}
        assert evicted & {*BASE_SEEDS}
        assert evicted & {*CROWD} or capacity == STREAMING
