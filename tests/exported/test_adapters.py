"""add_lora(), load_lora(), save_lora() and call_mixed() on exported programs, against peft."""

import json

import pytest
import torch
from adapters import (
    TOLERANCE,
    WEIGHTS,
    build,
    exported,
    inputs_for,
    load_lora,
    logits_of,
    peft,
    publish,
    quietly,
    save_lora,
    save_replaced,
)
from files import call
from processes import finish_all, start_ranks
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

SEED, STEPS = 5, 3
CHOICES = {
    "plain": ("bert", {"target_modules": ["query", "value"]}),
    "head": ("bert", {"target_modules": ["key"], "modules_to_save": ["classifier"]}),
    "dora": ("bert", {"target_modules": ["word_embeddings", "dense"], "use_dora": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_rslora": True}),
    "tied": ("gpt2", {"target_modules": ["wte", "c_fc"]}),
    "convolution": ("vit", {"target_modules": ["projection", "classifier"], "use_dora": True}),
}


def command(scenario, folder, kind, program=None, rows=2, **options):
    inputs = folder / "inputs.safetensors"
    save_file(inputs_for(kind, rows), inputs)
    program = program or publish(folder / f"{kind}.pt2", exported(kind))
    options = {"program": program, "inputs": inputs, "out": folder / "out"} | options

    def text(value):
        return (
            ",".join(map(str, value)) if isinstance(value, list) else 1 if value is True else value
        )

    return ["scenario", scenario, *(f"{key}={text(value)}" for key, value in options.items())]


def training(folder, name, **more):
    kind, options = CHOICES[name]
    settings = {"r": 4, "lora_alpha": 6, "seed": SEED, "steps": STEPS} | options | more
    return command("lora", folder, kind, **settings)


def logits_in(folder):
    return load_file(folder / "out" / "logits.safetensors")["logits"]


def trained_by_peft(name):
    kind, options = CHOICES[name]
    model = build(kind)
    torch.manual_seed(SEED)
    with quietly():
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    sgd = torch.optim.SGD([each for each in tuned.parameters() if each.requires_grad], 0.1)
    for _ in range(STEPS):
        sgd.zero_grad()
        tuned(**inputs_for(kind)).logits.sin().mean().backward()
        sgd.step()
    return tuned


def assert_is_as_peft_trains(folder, name):
    kind = CHOICES[name][0]
    tuned, inputs = trained_by_peft(name), inputs_for(kind)
    expected = logits_of(tuned, inputs)
    assert (expected - logits_of(build(kind), inputs)).abs().max() > 10 * TOLERANCE
    theirs = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    assert_close(load_file(folder / "out" / WEIGHTS), theirs, rtol=0, atol=2e-5)
    for logits in logits_in(folder), logits_of(load_lora(folder / "out", build(kind)), inputs):
        assert_close(logits, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", CHOICES)
def test_one_seed_gives_the_adapter_that_peft_trains_and_peft_loads_it(tmp_path, name):
    call(*training(tmp_path, name))
    assert_is_as_peft_trains(tmp_path, name)
    assert json.loads((tmp_path / "out" / "model.json").read_text()) == {"base": CHOICES[name][0]}


def test_recomputation_and_a_pattern_change_nothing(tmp_path):
    patterns = ["*.layer.*.query", "bert.*.value"]
    call(*training(tmp_path, "plain", recompute="bert.encoder.layer", target_modules=patterns))
    assert_is_as_peft_trains(tmp_path, "plain")


def test_a_fully_sharded_model_trains_the_same_adapter(tmp_path):
    with start_ranks(2, training(tmp_path, "dora")) as job:
        finish_all(job)
    assert_is_as_peft_trains(tmp_path, "dora")


def test_the_saved_names_lack_a_wrappers_prefix(tmp_path):
    program = publish(tmp_path / "bert" / "3" / "model.pt2", exported("bert", wrapped=True))
    call(*training(tmp_path, "head", program=program, prefix="net"))
    assert_is_as_peft_trains(tmp_path, "head")
    description = json.loads((tmp_path / "out" / "model.json").read_text())
    assert description == {"base": "bert", "base_version": "3"}


def test_save_program_merges_the_adapter_unless_its_weight_is_tied(tmp_path):
    call(*training(tmp_path, "dora", merged=tmp_path / "merged.pt2"))
    merged = torch.export.load(tmp_path / "merged.pt2").module()
    assert_close(logits_of(merged, inputs_for("bert")), logits_in(tmp_path), rtol=0, atol=TOLERANCE)
    refusal = call(*training(tmp_path, "tied", merged=tmp_path / "tied.pt2"), status=1)
    assert "wte.weight" in refusal.err and "save_lora()" in refusal.err


@pytest.mark.parametrize("freeze", [0, 1])
def test_an_adapter_from_peft_is_loaded_over_another_and_saved_again(tmp_path, freeze):
    options = {"target_modules": "all-linear", "bias": "all", "rank_pattern": {"key": 2}}
    save_lora(tmp_path / "first", build("bert"), seed=1, **options)
    oracle = save_lora(tmp_path / "second", build("bert"), seed=2, **options)
    folders = [tmp_path / "first", tmp_path / "second"]
    call(*command("lora", tmp_path, "bert", load=folders, freeze=freeze))
    again = load_lora(tmp_path / "out", build("bert"))
    for logits in logits_in(tmp_path), logits_of(again, inputs_for("bert")):
        assert_close(logits, logits_of(oracle, inputs_for("bert")), rtol=0, atol=TOLERANCE)


def test_a_table_that_peft_saves_but_does_not_train_stays_frozen(tmp_path):
    save_lora(tmp_path / "first", build("llama"), target_modules=["embed_tokens", "q_proj"])
    call(*command("lora", tmp_path, "llama", load=tmp_path / "first", steps=2))
    before, after = (load_file(tmp_path / name / WEIGHTS) for name in ("first", "out"))
    unchanged = [name for name in before if torch.equal(before[name], after[name])]
    assert unchanged == ["base_model.model.model.embed_tokens.base_layer.weight"]


def test_a_saved_adapter_knows_its_base_also_in_int8(tmp_path):
    call(*training(tmp_path, "head"))
    trained = logits_in(tmp_path)
    saved = (tmp_path / "out").rename(tmp_path / "saved")
    other = publish(tmp_path / "other.pt2", exported("bert", seed=1))
    assert (
        "follow_base" in call(*command("lora", tmp_path, "bert", other, load=saved), status=1).err
    )
    call(*command("lora", tmp_path, "bert", other, load=saved, follow=1))

    for dtype in "int8", "bfloat16":
        small = tmp_path / f"{dtype}.pt2"
        call("torchrig", "quantize", tmp_path / "bert.pt2", small, "--dtype", dtype)
        call(*mixing(tmp_path, [saved, saved], program=small))
        assert_close(logits_in(tmp_path), trained, rtol=0, atol=0.1)
        call("torchrig", "quantize", other, small, "--dtype", dtype)
        assert "follow_base" in call(*mixing(tmp_path, [saved, saved], program=small), status=1).err


def test_an_adapter_trains_on_an_int8_base(tmp_path):
    small = tmp_path / "int8.pt2"
    call("torchrig", "quantize", publish(tmp_path / "gpt2.pt2", exported("gpt2")), small)
    call(*training(tmp_path, "tied", program=small))
    ours = load_file(tmp_path / "out" / WEIGHTS)
    theirs = peft.get_peft_model_state_dict(trained_by_peft("tied"), save_embedding_layers=False)
    for name in theirs:
        assert torch.cosine_similarity(ours[name].flatten(), theirs[name].flatten(), 0) > 0.98


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_modules": ["query", "LayerNorm"]}, "LayerNorm"),
        ({"modules_to_save": ["ifier"]}, "ifier"),
        ({"r": 0}, "LoraOptions::r"),
    ],
)
def test_options_that_fit_nothing_are_refused(tmp_path, options, cause):
    assert cause in call(*training(tmp_path, "plain", **options), status=1).err


def mixing(folder, variants, **options):
    return command("mixed", folder, "bert", rows=len(variants), variants=variants, **options)


@pytest.mark.parametrize("options", [{}, {"freeze": 1}, {"capacity": 40_000}])
def test_each_row_of_a_mixed_call_gets_its_own_variant(tmp_path, options):
    model = build("bert")
    head = {"modules_to_save": ["classifier"]}
    oracles = {
        tmp_path / "a": save_lora(
            tmp_path / "a", model, 1, target_modules=["query"], use_dora=True
        ),
        "base": model,
        tmp_path / "b": save_lora(tmp_path / "b", model, 2, 5, target_modules=["dense"], **head),
        tmp_path / "c": save_replaced(tmp_path / "c", model, ("bert.pooler", "classifier"), 3, 2),
    }
    call(*mixing(tmp_path, [*oracles], **options))
    for row, oracle in enumerate(oracles.values()):
        own = logits_of(oracle, inputs_for("bert", 4))[row]
        expected = torch.cat([own, torch.full([5 - len(own)], -torch.inf)])
        assert_close(logits_in(tmp_path)[row], expected, rtol=0, atol=TOLERANCE)


def test_a_variant_of_what_has_no_rows_is_not_mixed(tmp_path):
    save_lora(tmp_path / "a", build("bert"), target_modules=["position_embeddings"])
    refusal = call(*mixing(tmp_path, [tmp_path / "a", "base"]), status=1)
    assert "position_embeddings" in refusal.err and "alone" in refusal.err
