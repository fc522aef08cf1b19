"""A variant that cannot be answered rightly is refused by name, until its cause is mended."""

import itertools
import json
import re
import shutil
import time

import pytest
import torch
from adapters import (
    CONFIG,
    REPLACED,
    WEIGHTS,
    WIDTH,
    assert_answers,
    build,
    call,
    describe,
    exported,
    inputs_for,
    load_lora,
    lora,
    publish,
    replaced,
    save_lora,
)
from safetensors.torch import load_file, save
from serving import Served

ADAPTER = lora("bert", ["query"], modules_to_save=["classifier"])
LAYER = "bert.encoder.layer.1"
QUERY = f"{LAYER}.attention.self.query"
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals") / "models"
    for name in "bert", "several/1/model", "several/2/model", "counter", "../outside":
        publish(folder / f"{name}.pt2", exported("bert"))
    publish(folder / "counter.json", {"shared_state": True})
    return folder


@pytest.fixture(scope="module")
def sibling(folder):
    return ADAPTER.put(folder / "sibling")


@pytest.fixture(scope="module")
def server(folder, sibling):
    with Served(folder) as server:
        yield server


@pytest.fixture
def variant(folder):
    """A place for one, whose name has no word that an error is searched for."""
    return folder / f"acme{next(NUMBERS)}"


def assert_refused(server, name, fault):
    """`fault` is a regular expression."""
    status, answer = call(server, name, inputs_for("bert"))
    assert status == 503, answer
    assert name in answer["error"] and re.search(fault, answer["error"]), answer
    [entry] = [each for each in server.index() if each["name"] == name]
    assert entry["state"] == "UNAVAILABLE" and re.search(fault, entry["reason"]), entry
    assert server.ask(f"/v2/models/{name}/ready")[0] == 503


@pytest.fixture
def check(server, sibling, variant):
    """Spoils one file of a good variant, before its first request and again after it."""

    def check(file, spoil, fault, tuning=ADAPTER):
        oracle, path = tuning.put(variant, seed=1), variant / file
        good, bad = path.read_bytes() if path.exists() else None, spoil(path)
        for _ in range(2):
            publish(path, bad)
            assert_refused(server, variant.name, fault)
            assert_answers(server, "sibling", sibling)
            if good:
                publish(path, good)
            else:
                path.unlink()
            assert_answers(server, variant.name, oracle)

    return check


def with_keys(**keys):
    return lambda path: json.loads(path.read_text()) | keys


def with_tensors(shapes, prefix="base_model.model."):
    added = {prefix + name: torch.ones(shape) for name, shape in shapes.items()}
    return lambda path: save(load_file(path) | added)


def with_pair(layer, a=(4, WIDTH), b=(WIDTH, 4)):
    return with_tensors({f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b})


def without(part):
    return lambda path: save({name: x for name, x in load_file(path).items() if part not in name})


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("peft_type", "IA3"),
        ("peft_type", "ADALORA"),
        ("init_lora_weights", "pissa"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("init_lora_weights", "loftq"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", [3, 4]),
        ("target_parameters", ["pooler.dense.weight"]),
        ("alora_invocation_tokens", [3, 4]),
        ("ensure_weight_tying", True),
        ("use_novelty", True),
        ("novelty_config", {"strength": 2}),
    ],
)
def test_an_option_that_is_not_followed_refuses_the_variant(check, option, value):
    check(CONFIG, with_keys(**{option: value}), option)


MISFITS = {
    "no place": (WEIGHTS, with_pair(QUERY.replace("1", "2")), "layer.2.attention.self.query"),
    "no place for a whole tensor": (WEIGHTS, with_tensors({"stray.weight": (3,)}), "stray"),
    "not a target": (WEIGHTS, with_pair(f"{LAYER}.attention.self.key"), "self.key"),
    "excluded": (CONFIG, with_keys(exclude_modules=[QUERY]), QUERY),
    "not a chosen layer": (CONFIG, with_keys(layers_to_transform=[0]), QUERY),
    "no A": (WEIGHTS, without(f"{QUERY}.lora_A"), QUERY),
    "no B": (WEIGHTS, without(f"{QUERY}.lora_B"), QUERY),
    "no magnitude": (CONFIG, with_keys(use_dora=True), "self.query"),
    "another rank": (CONFIG, with_keys(r=8), "self.query"),
    "another rank by pattern": (CONFIG, with_keys(rank_pattern={QUERY: 2}), QUERY),
    "two ranks": (WEIGHTS, with_pair(QUERY, b=(WIDTH, 5)), QUERY),
    "too many inputs": (WEIGHTS, with_pair(QUERY, a=(4, WIDTH + 1)), QUERY),
    "too few outputs": (WEIGHTS, with_pair(QUERY, b=(1, 4)), QUERY),
    "a narrow head": (WEIGHTS, with_tensors({"classifier.weight": (3, 16)}), "classifier"),
    "no saved module": (WEIGHTS, without("classifier"), "classifier"),
    "no tensors": (WEIGHTS, lambda _: save({}), "adapter_model.safetensors|self.query|classifier"),
    "half a file": (WEIGHTS, lambda path: path.read_bytes()[:-100], WEIGHTS),
    "both kinds": (REPLACED, lambda _: save({"classifier.bias": torch.ones(3)}), rf"\b{REPLACED}"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_an_adapter_that_does_not_fit_is_refused(check, case):
    check(*MISFITS[case])


@pytest.mark.parametrize(
    ("shapes", "fault"),
    [
        ({"stray.weight": (3,)}, "stray.weight"),
        ({"classifier.weight": (5, WIDTH)}, "classifier"),
        ({"bert.embeddings.LayerNorm.bias": (1,)}, "embeddings.LayerNorm.bias"),
        ({"bert.pooler.dense.weight": (40, WIDTH), "bert.pooler.dense.bias": (40,)}, "pooler"),
        ({f"{QUERY}.weight": (2 * WIDTH, WIDTH), f"{QUERY}.bias": (2 * WIDTH,)}, QUERY),
    ],
)
def test_a_replaced_tensor_that_does_not_fit_is_refused(check, shapes, fault):
    check(REPLACED, with_tensors(shapes, prefix=""), fault, replaced("bert", "classifier."))


def test_a_file_that_replaces_nothing_is_refused(check):
    check(REPLACED, lambda _: save({}), REPLACED, replaced("bert", "classifier."))


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
def test_a_variant_that_lacks_a_file_never_answers_as_its_base(server, variant, file):
    oracle = ADAPTER.put(variant)
    aside = (variant / file).rename(variant / ".aside")
    assert call(server, variant.name, inputs_for("bert"))[0] in (404, 503)
    aside.rename(variant / file)
    assert_answers(server, variant.name, oracle)


@pytest.mark.parametrize(
    ("description", "fault"),
    [
        ({"base": "absent"}, "absent"),
        ({"base": "sibling"}, "sibling"),
        ({"base": "../outside"}, "outside"),
        ({"base": "several/../../outside"}, "outside"),
        ({"base": "several"}, "base_version"),
        ({"base": "several", "base_version": 3}, "several"),
        ({"base": "counter"}, "counter"),
    ],
)
def test_a_base_that_cannot_be_one_refuses_the_variant(check, description, fault):
    check("model.json", with_keys(**description), fault)


@pytest.mark.parametrize("name", ["outside", "outside.pt2"])
def test_a_base_is_never_an_absolute_path(check, folder, name):
    check("model.json", with_keys(base=str(folder.parent / name)), "outside")


def test_a_variant_cannot_be_its_own_base(check, variant):
    check("model.json", with_keys(base=variant.name), variant.name)


def test_a_loop_of_bases_refuses_each_of_its_variants(server, folder):
    oracle = ADAPTER.put(folder / "ping", base="pong")
    ADAPTER.put(folder / "pong", base="ping")
    assert_refused(server, "ping", "pong")
    assert_refused(server, "pong", "ping")
    describe(folder / "ping", "bert")
    assert_answers(server, "ping", oracle)
    assert_refused(server, "pong", "ping")


def test_a_variant_is_served_while_its_base_is_there(server, folder, variant):
    oracle = ADAPTER.put(variant, base="visitor")
    for _ in range(2):
        assert_refused(server, variant.name, "visitor")
        publish(folder / "visitor.pt2", exported("bert"))
        assert_answers(server, variant.name, oracle)
        (folder / "visitor.pt2").unlink()


def test_a_new_version_of_the_base_is_taken_only_by_those_that_follow_it(server, folder):
    publish(folder / "growing/1/model.pt2", exported("bert"))
    descriptions = {"vague": {}, "exact": {"base_version": 1}, "eager": {"follow_base": True}}
    for name, description in descriptions.items():
        old = ADAPTER.put(folder / name, base="growing", **description)
        assert_answers(server, name, old)
    publish(folder / "growing/2/model.pt2", exported("bert", 1))
    assert_refused(server, "vague", "base_version")
    assert_answers(server, "exact", old)
    assert_answers(server, "eager", load_lora(folder / "eager", build("bert", 1)), unlike=old)


@pytest.mark.parametrize("workers", [1, 0])
def test_other_weights_in_the_base_refuse_a_variant_unless_it_follows(tmp_path, workers):
    folder, new_base = tmp_path / "models", build("bert", 1)
    base = publish(folder / "bert.pt2", exported("bert"))
    # DoRA divides by a norm of the base's weights, which must be taken anew.
    options = {"target_modules": ["query", "value"], "use_dora": True}
    old = save_lora(folder / "strict", build("bert"), **options)
    shutil.copytree(folder / "strict", folder / "following")
    describe(folder / "strict", "bert")
    describe(folder / "following", "bert", follow_base=True)
    new = load_lora(folder / "following", new_base)
    assert exported("bert", rows=3) != exported("bert")
    with Served(folder, "--workers", workers) as server:
        assert_answers(server, "strict", old)
        for content in exported("bert"), exported("bert", rows=3):
            publish(base, content)
            for name in "strict", "following":
                assert_answers(server, name, old)
            publish(base, exported("bert", rows=3))
            assert_answers(server, "strict", old)

            publish(base, exported("bert", 1))
            assert_refused(server, "strict", "follow_base")
            assert_answers(server, "following", new, unlike=old)
            assert_answers(server, "bert", new_base)
            server.ask("/v2/repository/models/strict/unload", "")
            publish(folder / "strict" / WEIGHTS, (folder / "strict" / WEIGHTS).read_bytes())
            assert_refused(server, "strict", "follow_base")

        retrained = save_lora(tmp_path / "retrained", new_base, 1, **options)
        (tmp_path / "retrained" / WEIGHTS).rename(folder / "strict" / WEIGHTS)
        assert_answers(server, "strict", retrained, unlike=new)


def test_a_base_that_was_never_loaded_cannot_be_swapped_unseen(tmp_path):
    for name in "another", "cold":
        publish(tmp_path / f"{name}.pt2", exported("bert"))
    ADAPTER.put(tmp_path / "tuned", base="cold")
    time.sleep(1.1)  # A younger file may be half written.
    with Served(tmp_path) as server:
        publish(tmp_path / "cold.pt2", exported("bert", 1))
        assert_refused(server, "tuned", "follow_base")


def test_a_refused_version_does_not_fall_back_to_its_base(server, folder):
    publish(folder / "both/1/model.pt2", exported("bert"))
    oracle = ADAPTER.put(folder / "both/2", base="both", base_version=1)
    assert_answers(server, "both", oracle)
    publish(folder / "both/2" / CONFIG, {"peft_type": "IA3"})
    assert call(server, "both", inputs_for("bert"))[0] == 503
