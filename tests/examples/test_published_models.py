"""The examples on published models, against transformers, timm and Accelerate."""

import json
import re
import shutil

import pytest
import torch
from files import call
from finetuning import export_model, finetune, write_text
from processes import run, torchrig_run
from published import download, import_without_torchvision
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

transformers = import_without_torchvision("transformers")
Gpt2 = transformers.GPT2LMHeadModel
# Python would otherwise give each step's gradients back to the system, and fault them in again.
MALLOC = ["hugetlb=1", "mmap_max=0", f"trim_threshold={2**32}"]
KEEP_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in MALLOC)}


def cpp_logits(name, sample, saved):
    inputs, logits = saved.parent / "input.safetensors", saved.parent / "logits.safetensors"
    save_file({"input": sample}, inputs)
    call("pretrained", name, download(name), "--input", inputs, "--logits", logits, "--save", saved)
    return load_file(logits)["logits"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text"))


def tokenizer_of(model):
    return Tokenizer.from_file(str(download(model) / "tokenizer.json"))


def tokens_in(text, model="distilgpt2"):
    return torch.tensor(tokenizer_of(model).encode(text.read_text()).ids)


def shortened(text, tokens, folder):
    (folder / "text.txt").write_text(
        tokenizer_of("distilgpt2").decode(tokens_in(text)[:tokens].tolist())
    )
    return folder / "text.txt"


@torch.no_grad()
def test_distilgpt2_gives_pythons_logits_and_goes_back(tmp_path, text):
    sample = tokens_in(text)[:48].view(2, 24)
    logits = cpp_logits("distilgpt2", sample, tmp_path / "model.safetensors")
    expected = Gpt2.from_pretrained(download("distilgpt2"))(sample).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    shutil.copyfile(download("distilgpt2") / "config.json", tmp_path / "config.json")
    torch.testing.assert_close(Gpt2.from_pretrained(tmp_path)(sample).logits, expected)


@torch.no_grad()
def test_resnet18_gives_pythons_logits_and_goes_back(tmp_path):
    sample = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    logits = cpp_logits("resnet18", sample, tmp_path / "saved.pth")
    net = import_without_torchvision("timm").create_model("resnet18").eval()
    net.load_state_dict(load_file(download("resnet18") / "model.safetensors"))
    expected = net(sample)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    net.fc.weight.zero_()
    net.load_state_dict(torch.load(tmp_path / "saved.pth", weights_only=True))
    assert torch.equal(net(sample), expected)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    write_text(folder)
    export_model(folder, "smollm2")
    yield folder
    shutil.rmtree(folder)


def test_four_models_are_served_under_a_cap_while_another_trains(smollm2):
    models = map(download, ("resnet18", "resnet50", "distilgpt2"))
    output = call(
        "serve", *models, "--exported", smollm2 / "exported/model.pt2", "--requests", 6
    ).out
    assert len(re.findall(r"(resident|switched) [\d.]+ ms", output)) == 7
    hits, loads, steps = map(
        int, re.search(r"(\d+) hits, (\d+) loads.*; (\d+) tr", output).groups()
    )
    assert (hits + loads, loads > 4, steps > 0) == (7, True, True)


def test_an_exported_model_trains_as_in_accelerate_and_transformers_loads_it(tmp_path, smollm2):
    job = {"text": smollm2 / "text.txt", "steps": 12, "context": 12, "out": tmp_path}
    ours = finetune("exported", **job, model="smollm2")
    theirs = finetune("python", **job, model="smollm2", **KEEP_MEMORY)
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-3)

    sample = tokens_in(job["text"], "smollm2")[:260].view(20, 13)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        before, after = (
            load(folder, dtype=torch.float32)(sample, labels=sample).loss
            for folder in (download("smollm2"), tmp_path)
        )
    assert after < before - 0.5

    tokenizer, prompt = tokenizer_of("smollm2"), "Licensed under the"
    row = torch.tensor([tokenizer.encode(prompt).ids])
    (expected,) = (
        load(tmp_path, dtype=torch.float32)
        .generate(row, max_new_tokens=16, do_sample=False)
        .tolist()
    )
    assert json.loads(call("generate", tmp_path, prompt, "--tokens=16", "--ids").out) == expected
    assert (
        call("generate", tmp_path, prompt, "--tokens=16").out == tokenizer.decode(expected) + "\n"
    )
    assert "The prompt has 0 tokens" in call("generate", tmp_path, "", status=1).err
    shutil.rmtree(tmp_path)


def test_finetuning_follows_accelerate_and_transformers_loads_the_result(tmp_path, text):
    ours = finetune("ours", text, steps=50, context=12, out=tmp_path)
    theirs = finetune("python", text, steps=50, context=12, out=tmp_path, **KEEP_MEMORY)
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-3)

    sample = tokens_in(text)[:260].view(20, 13)
    with torch.no_grad():
        before, after = (
            Gpt2.from_pretrained(folder)(sample, labels=sample).loss
            for folder in (download("distilgpt2"), tmp_path)
        )
    assert after < before - 0.5
    shutil.rmtree(tmp_path)


def test_finetuning_in_bf16_evaluates_as_transformers_does_and_resumes_exactly(tmp_path, text):
    short = shortened(text, 60 * 5, tmp_path)
    out = tmp_path / "out"
    words = ["finetune", download("distilgpt2"), short, out, "--sharded"]
    words += ["--context=4", "--batch-size=1", "--steps=3", "--warmup=1", "--every=2"]
    words += ["--precision=bf16"]
    first = run(torchrig_run(2, words), timeout=900).out
    weights = (out / "model.safetensors").read_bytes()

    held_out = tokens_in(short).view(60, 5)[-3:]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        logits = Gpt2.from_pretrained(out)(held_out[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(
        logits.float().flatten(0, 1), held_out[:, 1:].flatten()
    )
    assert float(re.search(r"step 3 eval/loss (\S+)", first)[1]) == pytest.approx(
        expected.item(), rel=0.02
    )

    shutil.rmtree(max(out.glob("checkpoint-*")))
    (out / "model.safetensors").unlink()
    second = run(torchrig_run(2, words), timeout=900).out
    assert second.splitlines() == ["resumed at step 2 of 3", *first.splitlines()[-2:]]
    is_same = (out / "model.safetensors").read_bytes() == weights
    assert is_same
    shutil.rmtree(tmp_path)


def test_fully_sharded_finetuning_gives_the_losses_and_the_file_of_ddp(tmp_path, text):
    # Three rows are held out, so the ranks evaluate unequal numbers of batches.
    short = shortened(text, 60 * 5, tmp_path)
    words = ["finetune", download("distilgpt2"), short]
    options = ["--context=4", "--batch-size=1", "--steps=3", "--warmup=1", "--precision=fp32"]
    ddp, fully = tmp_path / "ddp", tmp_path / "fully"
    expected, found = (
        re.findall(r"loss (\S+)", run(torchrig_run(2, [*words, *more, *options]), timeout=900).out)
        for more in ([ddp], [fully, "--fully-shard"])
    )
    assert len(found) == 4
    assert list(map(float, found)) == pytest.approx(list(map(float, expected)), abs=1e-3)
    torch.testing.assert_close(
        *(Gpt2.from_pretrained(folder).state_dict() for folder in (fully, ddp)), rtol=0, atol=1e-4
    )
    shutil.rmtree(tmp_path)


def test_finetuning_does_not_overwrite_its_model(tmp_path, text):
    (tmp_path / "config.json").write_text("{}")
    assert "weights would be lost" in call("finetune", tmp_path, text, tmp_path, status=1).err
