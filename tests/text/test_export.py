"""torchrig export, against sentence-transformers and transformers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from adapters import peft
from programs import call, do, run
from serving import Served, body_of, output_in
from text_models import (
    LABELS,
    MAX_LENGTH,
    PROMPTS,
    TEXTS,
    WIDTH,
    byte_level,
    exported,
    save_embedder,
    save_model,
    source,
    transformers,
    wordpiece,
)
from tokenizers import Tokenizer

from torchrig import export_command
from torchrig.text import program

FILES = ["config.json", "model.json", "model.pt2", "tokenizer.json"]
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def export(*args):
    return export_command.run(list(map(str, args)))


def description_in(folder):
    return json.loads((folder / "model.json").read_text())


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def inputs_for(folder, texts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert (tokenizer.truncation, tokenizer.padding) == (None, None)
    tokenizer.enable_truncation(description_in(folder)["max_length"])
    tokenizer.enable_padding(pad_id=description_in(folder).get("pad_id", 0))
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: torch.tensor([getattr(row, field) for row in rows]) for name, field in fields.items()
    }


def outputs_of(folder, *steps):
    """From the C++ side."""
    results = run(folder / "model.pt2", *steps, compiled=True).steps
    assert not [result for result in results if result and "error" in result]
    return [result["output"] for result in results if result]


def answers(folder, texts, inputs=3):
    tensors = list(inputs_for(folder, texts).items())[:inputs]
    return outputs_of(folder, call(**dict(tensors), infer=True))[0]


def assert_close(found, right):
    torch.testing.assert_close(found, torch.as_tensor(right), atol=1e-4, rtol=1e-4)


def embeddings_of(folder, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts)


def test_an_embedder_gives_the_embeddings_of_sentence_transformers():
    folder, texts = exported("embedder"), [*TEXTS, "a " * 100]
    assert sorted(path.name for path in folder.iterdir()) == FILES
    assert description_in(folder) == {
        "version": 1,
        "task": "embed",
        "max_length": MAX_LENGTH,
        "pad_id": 0,
        "normalized": True,
        "prompts": PROMPTS,
    }
    assert_close(answers(folder, texts), embeddings_of(source("embedder"), texts))


def test_every_pooling_mode_a_dense_layer_a_default_prompt_and_lower_case_are_followed(tmp_path):
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 6}
    model = save_embedder(tmp_path / "model", POOLING_MODES, dense=8, **options)
    wordpiece(lowercase=False).save_pretrained(model)
    edit(model / "sentence_bert_config.json", do_lower_case=True, max_seq_length=40)
    edit(model / "config_sentence_transformers.json", truncate_dim=6)
    assert export(model, out := tmp_path / "out") == 0
    expected = {"max_length": 40, "normalized": False, "default_prompt": "query", "pad_id": 0}
    assert description_in(out).items() >= expected.items()
    assert_close(answers(out, [f"query: {text}" for text in TEXTS]), embeddings_of(model, TEXTS))


def test_a_cross_encoder_gives_the_scores_of_sentence_transformers():
    from sentence_transformers import CrossEncoder

    folder, pairs = exported("reranker"), [(TEXTS[1], text) for text in TEXTS]
    expected = {"task": "rerank", "max_length": MAX_LENGTH, "pad_id": 0, "activation": "sigmoid"}
    assert description_in(folder) == {"version": 1} | expected
    right = CrossEncoder(str(source("reranker")), device="cpu").predict(pairs)
    assert_close(answers(folder, pairs).sigmoid()[:, 0], right)


def test_a_classifier_gives_the_scores_of_the_pipeline():
    folder = exported("classifier")
    assert description_in(folder).items() >= {"task": "classify", "activation": "softmax"}.items()
    assert description_in(folder)["labels"] == LABELS
    classify = transformers.pipeline("text-classification", str(source("classifier")), device="cpu")
    scores = [{x["label"]: x["score"] for x in row} for row in classify(TEXTS, top_k=None)]
    assert_close(answers(folder, TEXTS).softmax(1), [[row[x] for x in LABELS] for row in scores])


def test_roberta_has_fewer_tokens_than_positions_and_no_token_types(tmp_path):
    tokenizer = wordpiece()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    options = {"type_vocab_size": 1, "problem_type": "multi_label_classification"}
    model = save_model(tmp_path / "model", "RobertaForSequenceClassification", tokenizer, **options)
    edit(model / "tokenizer_config.json", model_input_names=tokenizer.model_input_names)
    assert export(model, out := tmp_path / "out") == 0
    expected = {"max_length": MAX_LENGTH - 1, "activation": "sigmoid"}
    assert description_in(out).items() >= expected.items()
    assert answers(out, ["a " * 100], inputs=2).shape == (1, 2)


def test_a_model_whose_answers_change_with_padding_gets_no_pad_id(tmp_path, capsys):
    model = save_model(tmp_path / "model", "GPT2ForSequenceClassification", byte_level())
    assert export(model, out := tmp_path / "out") == 0
    assert "pad_id" not in description_in(out)
    assert "note: Padding changes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "auto"),
    [("embedder", "AutoModel"), ("reranker", "AutoModelForSequenceClassification")],
)
def test_an_adapter_from_peft_is_a_variant_with_no_prefix(tmp_path, kind, auto):
    (tmp_path / "base").mkdir()
    shutil.copy(exported(kind) / "model.pt2", tmp_path / "base")
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    model = peft.get_peft_model(getattr(transformers, auto).from_pretrained(source(kind)), config)
    model.eval().save_pretrained(tmp_path / "tuned")
    (tmp_path / "tuned" / "model.json").write_text('{"base": "base"}')
    inputs = inputs_for(exported(kind), TEXTS[1:2])
    with torch.no_grad():
        right = model(**inputs)[0]
    right = torch.nn.functional.normalize(right.mean(1)) if kind == "embedder" else right
    with Served(tmp_path) as server:
        assert_close(output_in(server.ask("/v2/models/tuned/infer", body_of(**inputs))), right)
        one_token = body_of(**{name: x[:, :1] for name, x in inputs.items()})
        assert len(output_in(server.ask("/v2/models/base/infer", one_token))) == 1


@pytest.mark.parametrize(("kind", "heads"), [("gpt2", 4), ("llama", 2)])
def test_greedy_decoding_gives_the_tokens_of_generate(tmp_path, kind, heads):
    folder, sizes = exported(kind), [2, heads, WIDTH // 4]
    expected = {"task": "generate", "max_length": MAX_LENGTH, "stop_ids": [0], "cache": sizes}
    assert description_in(folder) == {"version": 1} | expected
    model = transformers.AutoModelForCausalLM.from_pretrained(source(kind))

    def step(ids, past):
        """The cache is transformers' own, so the steps need not wait for each other."""
        cache = torch.zeros(2, 2, len(ids), heads, 0, sizes[2])
        if past:
            layers = model(ids[:, :past]).past_key_values.layers
            cache = torch.stack([torch.stack([x.keys, x.values]) for x in layers]).detach()
        return call(ids[:, past:].contiguous(), cache, method="decode", infer=True)

    for prompt in (torch.tensor([[40]]), torch.tensor([[40, 41, 42], [50, 60, 70]])):
        start = prompt.shape[1]
        tokens = model.generate(prompt, do_sample=False, max_new_tokens=MAX_LENGTH - start + 1)
        ends = [start, start + 1, start + 2, tokens.shape[1] - 1]
        steps = [step(tokens[:, :end], end - 1 if end > start else 0) for end in ends]
        *decoded, whole = outputs_of(folder, *steps, do("eval"), call(prompt, infer=True))
        for end, (logits, cache) in zip(ends, decoded, strict=True):
            assert torch.equal(logits.argmax(1), tokens[:, end])
            assert_close(cache, step(tokens, end)["args"][1])
        assert_close(whole["logits"], model(prompt).logits.detach())


def test_a_language_model_starts_in_training_mode_with_the_names_of_transformers():
    ids = torch.tensor([[40, 41, 42]])
    path = exported("gpt2") / "model.pt2"
    described, trained = run(path, do("describe"), call(ids)).steps
    model = transformers.AutoModelForCausalLM.from_pretrained(source("gpt2"))
    assert described["state_dict"] == list(model.state_dict())
    assert not torch.allclose(trained["output"]["logits"], model(ids).logits, atol=1e-3)


def test_a_model_with_another_kind_of_cache_has_no_decode(tmp_path, capsys):
    options = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
    model = save_model(tmp_path / "model", "Lfm2ForCausalLM", byte_level(), **options)
    assert export(model, out := tmp_path / "out") == 0
    assert "cache" not in description_in(out)
    assert "note: The program has no decode()" in capsys.readouterr().err


def test_an_existing_folder_keeps_its_other_files_and_a_failed_check_changes_nothing(
    tmp_path, capsys, monkeypatch
):
    (out := tmp_path / "out").mkdir()
    for name in ("model.pt2", "notes.txt"):
        (out / name).write_text("old")
    before, write_program = contents_of(tmp_path), program.write_program

    def write_wrong_program(*args):
        forward = write_program(*args)["forward"]
        assert [path.name for path in out.glob("[!.]*") if path.read_bytes() != b"old"] == []
        return {"forward": lambda *inputs: forward(*inputs) + 0.01}

    with monkeypatch.context() as patch:
        patch.setattr(program, "write_program", write_wrong_program)
        assert export(source("reranker"), out) == 1
    assert "output differs from the original's" in capsys.readouterr().err
    assert contents_of(tmp_path) == before

    assert export(source("reranker"), out, "--task", "classify") == 0
    assert sorted(path.name for path in out.iterdir()) == sorted([*FILES, "notes.txt"])
    assert description_in(out)["labels"] == ["LABEL_0"]


def with_own_module(model):
    (model / "own.py").write_text(f"open({str(model / 'ran')!r}, 'w')")
    modules = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([*modules[:2], modules[2] | {"type": "own.M"}]))


def with_own_architecture(model):
    (model / "own.py").write_text(f"open({str(model / 'ran')!r}, 'w')")
    edit(model / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})


def without(*names):
    return lambda model: [(model / name).unlink() for name in names]


def setting(file, **keys):
    return lambda model: edit(model / file, **keys)


FAULTS = {
    "has no config.json": ("classifier", without("config.json")),
    "has no fast tokenizer": ("classifier", without("tokenizer.json", "tokenizer_config.json")),
    "Cannot load the weights": ("classifier", without("model.safetensors")),
    "Cannot load modules.json": ("embedder", lambda x: (x / "modules.json").write_text("[")),
    "has the module own.M": ("embedder", with_own_module),
    "own code is never run": ("classifier", with_own_architecture),
    "is an adapter": ("gpt2", lambda x: (x / "adapter_config.json").write_text("{}")),
    "include_prompt": ("embedder", setting("1_Pooling/config.json", include_prompt=False)),
    "query_length": ("embedder", setting("sentence_bert_config.json", query_length=8)),
    "is BertForMaskedLM": ("classifier", setting("config.json", architectures=["BertForMaskedLM"])),
    "other ids": ("classifier", setting("tokenizer_config.json", split_special_tokens=True)),
    "has no weights for classifier": ("embedder", without(), "--task", "classify"),
    "cannot rerank": ("classifier", without(), "--task", "rerank"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_model_that_is_not_followed_is_refused_in_one_line(tmp_path, capsys, message):
    kind, damage, *options = FAULTS[message]
    damage(model := shutil.copytree(source(kind), tmp_path / "model"))
    before = contents_of(tmp_path)
    assert export(model, tmp_path / "models" / "out", *options) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("torchrig export: ") and message in error
    assert contents_of(tmp_path) == before


def test_an_out_that_cannot_take_the_files_is_refused(tmp_path, capsys):
    (tmp_path / "link").symlink_to(source("gpt2"))
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "model.pt2").mkdir(parents=True)
    messages = {"link": "model's own folder", "file": "Cannot write in", "taken": "is a folder"}
    for name, message in messages.items():
        assert export(source("gpt2"), tmp_path / name) == 1
        assert message in capsys.readouterr().err


def test_the_command_prints_one_line_for_a_model_that_does_not_exist(tmp_path):
    command = [sys.executable, "-m", "torchrig", "export", tmp_path / "none", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "is no folder, and no model that the hub gives" in line
    assert not list(tmp_path.iterdir())


def test_the_package_does_not_import_transformers():
    code = "import sys, torchrig.export_command; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
