"""A variant answers as peft does with its base and its adapter."""

import json
import time

import pytest
import torch
from adapters import (
    ARCHITECTURES,
    CONFIG,
    LABELS,
    Wrapper,
    are_apart,
    assert_answers,
    assert_close,
    build,
    call,
    describe,
    exported,
    inputs_for,
    logits_of,
    lora,
    publish,
    quietly,
    replaced,
    save_lora,
    start_call,
)
from processes import run, wait_until
from serving import Served, answer_on, output_in
from torch import nn

import torchrig

QV = ["query", "value"]
HEAD = {"modules_to_save": ["classifier"]}
TUNINGS = {
    "plain": lora("bert", QV, lora_dropout=0.5),
    "pickled": lora("bert", QV, safe_serialization=False),
    "gaussian": lora("bert", QV, init_lora_weights="gaussian", r=1),
    "rslora": lora("bert", QV, use_rslora=True, r=9, rank_pattern={"value": 2}),
    "patterns": lora(
        "bert",
        [*QV, "dense"],
        rank_pattern={r"layer\.1\..*query": 7, "output.dense": 2},
        # A key matches whole parts of a name, up to its end. So "alue" and "layer.0" match nothing.
        alpha_pattern={"alue": 40, "layer.0": 40, "^bert.pooler.dense": 1.5, r"[01]\..*query": 12},
    ),
    # The first key in the file that matches counts, which is not the first once they are sorted.
    "two-patterns": lora("bert", QV, alpha_pattern={"self.query": 2, "query": 16}),
    "regex": lora("bert", r".*\.1\.attention\.self\.(query|key)"),
    "all-linear": lora("bert", "all-linear"),
    "excluded": lora("bert", ["dense"], exclude_modules=["attention.output.dense"]),
    "excluded-regex": lora("bert", QV, exclude_modules=r".*\.0\..*"),
    "layers": lora("bert", QV, layers_to_transform=[1], layers_pattern="layer"),
    "first-layer": lora("bert", QV, layers_to_transform=0),
    "embeddings": lora("bert", ["word_embeddings", "token_type_embeddings"]),
    "positions": lora("bert", ["position_embeddings"]),
    "all-biases": lora("bert", QV, bias="all"),
    "all-biases-and-head": lora("bert", QV, bias="all", labels=5, **HEAD),
    "own-biases": lora("bert", QV, bias="lora_only"),
    "lora-bias": lora("bert", QV, lora_bias=True),
    "classification": lora("bert", QV, task_type="SEQ_CLS"),
    "five-labels": lora("bert", QV, labels=5, **HEAD),
    "one-label": lora("bert", "all-linear", labels=1, task_type="SEQ_CLS"),
    "norms": lora("bert", QV, modules_to_save=["LayerNorm"]),
    "saved-parent": lora("bert", QV, modules_to_save=["pooler"]),
    "dora": lora("bert", [*QV, "dense"], use_dora=True),
    "dora-biases": lora("bert", QV, use_dora=True, use_rslora=True, bias="lora_only"),
    "dora-embedding": lora("bert", ["word_embeddings"], use_dora=True),
    "replaced-layer": replaced("bert", "bert.encoder.layer.1.", "classifier.bias"),
    "replaced-head": replaced("bert", "classifier.", labels=7),
    # The attention's c_proj is square, so only the answer shows a wrong transposition.
    "conv1d": lora("gpt2", ["c_attn", "c_proj"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
    "conv1d-dora": lora("gpt2", ["c_attn", "c_proj"], fan_in_fan_out=True, use_dora=True),
    # One fan_in_fan_out is saved for both kinds of layer, and peft goes by the kind.
    "conv1d-and-head": lora("gpt2", ["c_proj", "lm_head"], use_dora=True),
    "tied-embedding": lora("gpt2", ["wte"]),
    "tied-head": lora("gpt2", ["lm_head"]),
    "tied-both": lora("gpt2", ["wte", "lm_head"]),
    "tied-head-saved": lora("gpt2", ["c_attn"], modules_to_save=["lm_head"]),
    "tied-embedding-saved": lora("gpt2", ["c_attn"], modules_to_save=["wte"]),
    "llama-all-linear": lora("llama", "all-linear", task_type="CAUSAL_LM"),
    "llama-lora-bias": lora("llama", ["q_proj", "v_proj"], lora_bias=True),
    "llama-vocabulary": lora("llama", ["embed_tokens", "lm_head"]),
    "llama-norms": lora("llama", ["q_proj"], modules_to_save=["input_layernorm"]),
    "vit-head": lora("vit", "all-linear", labels=6, **HEAD),
    "convolution": lora("vit", ["projection"]),
    "convolution-dora": lora("vit", ["projection"], use_dora=True),
    "replaced-token": replaced("vit", "vit.embeddings.cls_token"),
}
# Other files with the same weights, and the tunings that are tried on each.
FORMS = {
    "wrapped": ["plain", "patterns", "regex", "layers", "all-biases-and-head", "replaced-head"],
    "traced": ["plain", "embeddings", "five-labels", "dora", "replaced-head"],
    "int8": ["all-linear", "embeddings", "classification", "dora"],
    "bfloat16": ["all-linear", "embeddings", "classification", "dora"],
}


def on(*forms):
    return [(form, name) for form in forms for name in FORMS[form]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in ARCHITECTURES:
        publish(folder / f"{kind}.pt2", exported(kind))
    publish(folder / "wrapped.pt2", exported("bert", wrapped=True))
    with quietly():
        sample = tuple(inputs_for("bert").values())
        torch.jit.trace(Wrapper(build("bert")).eval(), sample).save(folder / "traced.pt")
    for dtype in "int8", "bfloat16":
        run(
            ["torchrig", "quantize", folder / "bert.pt2", folder / f"{dtype}.pt2", "--dtype", dtype]
        )
    return folder


@pytest.fixture(scope="module")
def oracles(folder):
    made = {name: each.put(folder / name, i) for i, (name, each) in enumerate(TUNINGS.items())}
    for form, name in on(*FORMS):
        made[f"{form}-{name}"] = TUNINGS[name].put(folder / f"{form}-{name}", len(made), form)
    return made


@pytest.fixture(scope="module", params=[1, 0])
def server(request, folder, oracles):
    with Served(folder, "--workers", request.param) as server:
        yield server


@pytest.mark.parametrize("name", TUNINGS)
def test_a_variant_answers_as_peft_and_leaves_its_base_alone(server, oracles, name):
    kind = TUNINGS[name].kind
    bare = build(kind)
    for inputs in inputs_for(kind, 3, 9), inputs_for(kind, 1, 5):
        assert_answers(server, name, oracles[name], inputs, unlike=bare)
        assert_answers(server, kind, bare, inputs)


@pytest.mark.parametrize(("form", "name"), on("wrapped", "traced"))
def test_the_base_may_be_in_a_wrapper_or_in_torchscript(server, oracles, form, name):
    bare, inputs = build("bert"), inputs_for("bert", 3)
    assert_answers(server, f"{form}-{name}", oracles[f"{form}-{name}"], inputs, unlike=bare)
    assert_answers(server, form, bare, inputs)


@pytest.mark.parametrize(("form", "name"), on("int8", "bfloat16"))
def test_the_base_may_be_quantized(server, oracles, form, name):
    inputs = inputs_for("bert", 16)
    found = output_in(call(server, f"{form}-{name}", inputs))
    expected = logits_of(oracles[f"{form}-{name}"], inputs)
    assert found.dist(expected) < 0.15 * expected.norm()
    assert found.dist(expected) < 0.2 * found.dist(logits_of(build("bert"), inputs))


def test_an_unknown_option_that_is_not_set_does_no_harm(server, folder):
    variant = folder / f"newer-{server.pid}"
    oracle = TUNINGS["plain"].put(variant)
    unset = {"use_novelty": False, "novelty_config": None}
    publish(variant / CONFIG, json.loads((variant / CONFIG).read_text()) | unset)
    assert_answers(server, variant.name, oracle, unlike=build("bert"))


def test_the_metadata_is_the_bases_with_the_variants_labels(server):
    base = server.ask("/v2/models/bert")[1]
    for name, labels in {"plain": LABELS, "five-labels": 5, "replaced-head": 7}.items():
        metadata = server.ask(f"/v2/models/{name}")[1]
        assert (metadata["name"], metadata["inputs"]) == (name, base["inputs"])
        assert metadata["outputs"] == [base["outputs"][0] | {"shape": [-1, labels]}]
    assert server.ask("/v2/models/bert")[1] == base
    assert call(server, "plain", inputs_for("vit"))[0] == 400


def test_a_variant_is_counted_loaded_and_unloaded_by_itself(server, folder):
    name = f"counted-{server.pid}"
    oracle = TUNINGS["plain"].put(folder / name, seed=500)

    def counts(model):
        metrics = "requests_total", "loads_total", "evictions_total"
        return [server.metric(metric, model=model) for metric in metrics]

    assert_answers(server, "bert", build("bert"))
    of_base = counts("bert")
    for _ in range(3):
        assert_answers(server, name, oracle)
    assert counts(name) == [3, 1, 0]
    adapter_bytes = sum(x.nbytes for key, x in oracle.named_parameters() if "lora_" in key)
    assert adapter_bytes <= server.metric("resident_bytes", model=name) < 2 * adapter_bytes

    assert server.ask(f"/v2/repository/models/{name}/unload", "")[0] == 200
    assert (server.metric("resident_bytes", model=name), counts(name)[1:]) == (0, [1, 1])
    assert server.ask(f"/v2/repository/models/{name}/load", "")[0] == 200
    assert server.metric("resident_bytes", model=name) > 0
    assert_answers(server, name, oracle)
    assert (counts(name), counts("bert")) == ([4, 2, 1], of_base)


def test_a_variant_has_versions_on_those_of_its_base(server, folder):
    base, name = f"released-{server.pid}", f"acme-{server.pid}"
    for seed in 0, 1:
        publish(folder / base / str(seed + 1) / "model.pt2", exported("bert", seed))
    describe(folder / name, base, base_version=1)
    first = save_lora(folder / name / "1", build("bert"), 1, target_modules=QV)
    assert_answers(server, name, first, unlike=build("bert"))
    second = save_lora(folder / name / "2", build("bert", 1), 2, target_modules=["key"], r=2)
    describe(folder / name / "2", base, base_version="2")
    assert_answers(server, name, second, unlike=build("bert", 1))
    assert call(server, name, inputs_for("bert"))[1]["model_version"] == "2"
    assert_answers(server, f"{name}/versions/1", first)
    assert call(server, f"{name}/versions/3", inputs_for("bert"))[0] == 404


def test_a_variant_may_be_warm_or_pinned(tmp_path):
    publish(tmp_path / "bert.pt2", exported("bert"))
    descriptions = {"warm": {"warm": True}, "pinned": {"pin": True}, "cold": {}}
    oracles = {
        name: TUNINGS["plain"].put(tmp_path / name, seed, **description)
        for seed, (name, description) in enumerate(descriptions.items())
    }
    with Served(tmp_path) as server:

        def resident():
            return {each["name"] for each in server.index() if each.get("resident")} & {*oracles}

        wait_until(lambda: resident() == {"warm", "pinned"}, "the warming")
        for name in oracles:
            server.ask(f"/v2/repository/models/{name}/unload", "")
        assert resident() == {"pinned"}
        for name, oracle in oracles.items():
            assert_answers(server, name, oracle)


class Recurrent(nn.Module):
    """One state is carried by an input and an output, and another is written to a buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head = nn.Linear(12, 8), nn.Linear(8, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, input, hidden):
        hidden = self.cell(torch.cat([input, hidden], 1)).tanh()
        return self.head(hidden), hidden

    def tally(self, input):
        self.total += self.head(input.repeat(1, 2))[0].detach()
        return self.total.clone()


@torch.no_grad()
def test_a_variant_has_its_bases_methods_and_sequences_of_its_own(server, folder):
    base, row = f"recurrent-{server.pid}", torch.ones(1, 4)
    methods = {"forward": (row, torch.ones(1, 8)), "tally": (row,)}
    torchrig.export(Recurrent(), folder / f"{base}.pt2", methods, False)
    publish(folder / f"{base}.json", {"state": [{"input": "hidden", "output": "output.1"}]})
    models = {base: Recurrent()}
    for seed in 1, 2:
        name = f"{base}-{seed}"
        models[name] = save_lora(folder / name, Recurrent(), seed, target_modules=["cell", "head"])
        describe(folder / name, base)
        assert server.ask(f"/v2/models/{name}")[1]["methods"] == ["forward", "tally"]
        assert are_apart(models[name](*methods["forward"])[0], Recurrent()(*methods["forward"])[0])

    hidden = dict.fromkeys(models, torch.zeros(1, 8))
    for step, x in enumerate(torch.randn(3, 1, 4)):
        for name, model in models.items():
            expected, hidden[name] = model(x, hidden[name])
            assert_close(server.step(name, 7, x, start=step == 0), expected)
            assert_close(server.step(f"{name}:tally", 7, x), model.tally(x))
    assert [server.metric("sequences", model=name) for name in models] == [1, 1, 1]


def test_a_head_may_have_more_labels_than_its_bases_description_says(tmp_path):
    publish(tmp_path / "bert/1/model.pt2", exported("bert"))
    ports = [("input", "input_ids", "INT64", -1), ("input", "attention_mask", "INT64", -1)]
    ports.append(("output", "logits", "FP32", 3))
    lines = [
        f'{side} {{name: "{name}" data_type: TYPE_{t} dims: {n}}}' for side, name, t, n in ports
    ]
    publish(tmp_path / "bert/config.pbtxt", "\n".join(["max_batch_size: 8", *lines]).encode())
    oracle = replaced("bert", "classifier.", labels=5).put(tmp_path / "wide")
    with Served(tmp_path) as server:
        assert_answers(server, "wide", oracle)


def test_peft_may_save_into_a_folder_that_is_being_served(tmp_path):
    publish(tmp_path / "bert.pt2", exported("bert"))
    oracle = lora("bert", ["query"]).put(tmp_path / "tuned")
    config = tmp_path / "tuned" / CONFIG
    with Served(tmp_path) as server:
        assert_answers(server, "tuned", oracle)
        text = config.read_text()
        with config.open("w") as file:
            waiting = start_call(server, "tuned", inputs_for("bert"))
            time.sleep(0.02)
            file.write(text)
        assert_close(answer_on(waiting), logits_of(oracle, inputs_for("bert")))
