"""The LoRA example on the published distilgpt2, against peft."""

import importlib
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from files import call
from processes import finish_all, start_ranks, wait_until
from published import download, import_without_torchvision
from safetensors.torch import load_file
from serving import Served, body_of, output_in

transformers = import_without_torchvision("transformers")
peft = importlib.import_module("peft")  # It imports transformers, so it comes second.

ROOT = Path(__file__).parents[2]
STEPS, EVERY = 16, 2
OPTIONS = [f"--steps={STEPS}", f"--every={EVERY}", "--max-tokens=40", "--lr=0.02", "--decay=0.5"]
OPTIONS += ["--lora-rank=4"]

# The held-out lines differ in length, so their batches have padding and unequal weights.
WORDS = (ROOT / "LICENSE").read_text().split()[20:]
LINES = [" ".join(WORDS[6 * i : 6 * i + 3 + 5 * i % 9]) + "\n" for i in range(100)]
HELD_OUT = LINES[-5:]


def lora(text, out):
    return ["lora", text.parent / "distilgpt2", text, out, *OPTIONS]


def run_to_end(ranks, command):
    with start_ranks(ranks, command) as job:
        finish_all(job, timeout=600)
    assert [rank.err for rank in job] == [""] * ranks
    return job[0].out


def eval_losses(output):
    """By the number of their checkpoint."""
    found = re.findall(r"step (\d+) eval/loss (\S+)", output)
    return {int(step) // EVERY: float(loss) for step, loss in found}


def checkpoint(out, number):
    return out / f"checkpoint-{number:06}"


def adapter_files(out):
    return {path.name: path.read_bytes() for path in (out / "adapter").iterdir()}


@torch.no_grad()
def held_out_loss(model):
    """The mean over tokens, from one unpadded line at a time."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(download("distilgpt2") / "tokenizer.json")
    )
    rows = [torch.tensor([tokenizer.encode(line)]) for line in HELD_OUT]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text("".join(LINES))
    call(sys.executable, "-m", "torchrig", "export", download("distilgpt2"), folder / "distilgpt2")
    yield folder / "text.txt"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("unbroken")
    output = run_to_end(2, lora(text, out))
    losses = eval_losses(output)
    yield SimpleNamespace(out=out, output=output, losses=losses, best=min(losses, key=losses.get))
    shutil.rmtree(out)


def test_peft_loads_the_best_adapter_which_beats_the_published_model(unbroken):
    model = transformers.GPT2LMHeadModel.from_pretrained(download("distilgpt2"))
    before = held_out_loss(model)
    after = held_out_loss(peft.PeftModel.from_pretrained(model, unbroken.out / "adapter"))
    assert after == pytest.approx(unbroken.losses[unbroken.best], abs=1e-4)
    assert after < before - 0.5
    assert checkpoint(unbroken.out, unbroken.best).name in unbroken.output.splitlines()[-1]


def test_the_server_takes_the_adapter_as_a_variant(tmp_path, text, unbroken):
    (tmp_path / "distilgpt2").symlink_to(text.parent / "distilgpt2")
    shutil.copytree(unbroken.out / "adapter", tmp_path / "tuned")
    model = transformers.GPT2LMHeadModel.from_pretrained(download("distilgpt2"))
    row = torch.tensor([[464, 3788, 318]])
    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(model, tmp_path / "tuned")(row).logits
    with Served(tmp_path) as server:
        logits = output_in(server.ask("/v2/models/tuned/infer", body_of(input_ids=row)))
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-3)


def test_the_best_checkpoint_stays_beside_the_two_newest(unbroken):
    last = STEPS // EVERY
    assert unbroken.best < last - 1, "the run should overfit"
    kept = [checkpoint(unbroken.out, number) for number in (unbroken.best, last - 1, last)]
    assert sorted(unbroken.out.glob("checkpoint-*")) == kept


def test_the_adapter_has_the_averages_and_not_the_weights(unbroken):
    def adapter_in(part):
        files = checkpoint(unbroken.out, unbroken.best).glob(f"{part}.*safetensors")
        saved = (item for path in files for item in load_file(path).items())
        return {f"base_model.model.{name}": tensor for name, tensor in saved if "lora_" in name}

    adapter = load_file(unbroken.out / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(adapter, adapter_in("ema"), rtol=0, atol=0)
    weights = adapter_in("model")
    assert not any(torch.equal(tensor, weights[name]) for name, tensor in adapter.items())


def test_later_checkpoints_add_little_more_than_the_adapters_state(unbroken):
    first, *later = (
        {path.stat().st_ino: path.stat().st_size for path in folder.iterdir()}
        for folder in sorted(unbroken.out.glob("checkpoint-*"))
    )
    adapter = len(adapter_files(unbroken.out)["adapter_model.safetensors"])
    assert sum(first.values()) > 300e6
    added = [sum(size for inode, size in files.items() if inode not in first) for files in later]
    # The weights, their averages and Adam's two moments are each the adapter's size.
    assert 4 * adapter < min(added) <= max(added) < 5 * adapter


def test_a_run_that_is_killed_three_times_ends_with_the_same_adapter(tmp_path, text, unbroken):
    # A step's losses are printed just before its save, so those kills come at about that time.
    moments = [
        lambda job: job[0].wait_for("step 4 eval"),
        lambda job: wait_until(checkpoint(tmp_path, 4).exists, "the fourth checkpoint"),
        lambda job: job[0].wait_for("step 14 eval"),
    ]
    for wait in moments:
        with start_ranks(2, lora(text, tmp_path)) as job:
            wait(job)
        assert job[0].status == -signal.SIGKILL
    assert not (tmp_path / "adapter").exists()
    first, *rest = run_to_end(2, lora(text, tmp_path)).splitlines()
    assert re.fullmatch("resumed at step 1[24] of 16", first)
    assert rest == unbroken.output.splitlines()[-len(rest) :]
    is_same = adapter_files(tmp_path) == adapter_files(unbroken.out)
    assert is_same
    shutil.rmtree(tmp_path)


def test_one_rank_goes_on_from_the_checkpoints_of_two(tmp_path, text, unbroken):
    shutil.copytree(unbroken.out, tmp_path, dirs_exist_ok=True, copy_function=os.link)
    shutil.rmtree(tmp_path / "adapter")
    shutil.rmtree(checkpoint(tmp_path, STEPS // EVERY))
    output = call(*lora(text, tmp_path)).out
    assert output.startswith("resumed at step 14 of 16\nstep 16 eval/loss")
    assert output.splitlines()[-1] == unbroken.output.splitlines()[-1]
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("content", ["", "One line\n"])
def test_too_few_lines_are_refused(tmp_path, text, content):
    (tmp_path / "text.txt").write_text(content)
    refusal = call("lora", text.parent / "distilgpt2", tmp_path / "text.txt", tmp_path, status=1)
    assert "needs two lines or more" in refusal.err
