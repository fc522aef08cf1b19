"""The manual's walk-throughs, followed as a reader with an installed torchrig would."""

import json
import os
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import processes
import pytest
import torch
from installed import ROOT, skip_under_sanitizers
from published import REPOSITORIES, import_without_torchvision
from torch import nn

import torchrig

pytestmark = skip_under_sanitizers

# A page's background jobs end with the shell, also when a command has failed.
PROLOGUE = "trap 'kill -KILL $(jobs -p) 2>/dev/null || true' EXIT\n"


@dataclass
class Walkthrough:
    folder: Path
    outputs: dict[str, str]

    def output_of(self, words):
        """What the one block of commands that has these words printed."""
        (output,) = [out for block, out in self.outputs.items() if words in block]
        return output

    def python(self, name):
        """The variables of one of the page's scripts, which is kept from exporting again."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torchrig, "export", lambda *_: None)
            return runpy.run_path(str(self.folder / name))


def follow(page, prefix, folder):
    """Saves each listing under the name in its first line, and runs the sh blocks in one shell."""
    text = (ROOT / "docs" / page).read_text().replace("8000", str(processes.free_port()))
    work = folder / "work"
    work.mkdir()
    commands = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M):
        if language == "sh":
            commands.append(block)
        elif language != "text":
            named = re.match(r"(?:#|//) (\w+\.\w+)\n", block)
            assert named, f"{page} has a listing that names no file:\n{block}"
            (work / named[1]).write_text(block)
    script = "".join(f"{{\n{block}}} >>../{i}.out\n" for i, block in enumerate(commands))
    variables = {
        "PATH": f"{prefix / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": prefix / "share" / "torchrig" / "python",
        "CMAKE_GENERATOR": "Ninja",
        "HF_HUB_OFFLINE": 1,
        "no_proxy": "127.0.0.1",
    }
    shell = ["env", "-u", "LD_LIBRARY_PATH", "-u", "TORCHRIG_TOKEN", "bash", "-euxo", "pipefail"]
    with processes.Process([*shell, "-c", PROLOGUE + script], variables, cwd=work) as process:
        try:
            assert process.finish(timeout=300).status == 0, repr(process)
        finally:
            # The compiler's errors are among these, and pytest shows them if the test fails.
            print(*(path.read_text() for path in sorted(folder.glob("*.out"))), sep="\n")
    outputs = {block: (folder / f"{i}.out").read_text() for i, block in enumerate(commands)}
    return Walkthrough(work, outputs)


@pytest.fixture(scope="module")
def training(prefix, tmp_path_factory):
    return follow("train.md", prefix, tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="module")
def trained_in_python(training):
    """The page's loop in PyTorch, from the weights that the page exported."""
    model = training.python("model.py")["make_model"]()
    model.load_state_dict(torch.export.load(training.folder / "model.pt2").state_dict)
    data = torch.load(training.folder / "data.pt")
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        return loss.item()

    batches = list(zip(data["x"].split(64), data["y"].split(64), strict=True))
    threads = torch.get_num_threads()
    # Threads that wait for each other at each small operator are slow on a busy machine.
    torch.set_num_threads(1)
    losses = [sum(step(*batch) for batch in batches) / len(batches) for _ in range(20)]
    torch.set_num_threads(threads)
    return model.eval(), losses


def losses_in(output):
    return [float(loss) for loss in re.findall(r"epoch \d+ loss (\S+)", output)]


@pytest.mark.parametrize("run", ["runs/alone", "runs/two"])
def test_training_gives_pythons_losses_and_weights(training, trained_in_python, run):
    model, losses = trained_in_python
    assert losses_in(training.output_of(f"build/train {run}")) == pytest.approx(losses, rel=1e-4)
    weights = torch.load(training.folder / run / "weights.pt")
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-4, atol=1e-4)


def test_a_killed_run_resumes_and_ends_with_the_same_bits(training):
    output = training.output_of("kill -KILL")
    done = int(re.search(r"resumed after epoch (\d+)", output)[1])
    assert 3 <= done < 20
    assert losses_in(output) == losses_in(training.output_of("build/train runs/alone"))[done:]
    resumed, unbroken = (
        torch.load(training.folder / "runs" / run / "weights.pt") for run in ("killed", "alone")
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_the_trained_weights_go_back_to_python(training, trained_in_python):
    x = torch.randn(1000, 8, generator=torch.Generator().manual_seed(1))
    expected = (trained_in_python[0](x).argmax(1) == x.argmax(1)).float().mean().item()
    accuracy = float(training.output_of("evaluate.py").removeprefix("accuracy"))
    assert accuracy == pytest.approx(expected, abs=0.003)
    assert accuracy > 0.9


@pytest.fixture(scope="module")
def minilm():
    """Loading it fills Hugging Face's cache, so the page's commands need only loopback."""
    import_without_torchvision("transformers")
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(REPOSITORIES["minilm"], device="cpu")


@pytest.fixture(scope="module")
def serving(prefix, tmp_path_factory, minilm):
    return follow("serve.md", prefix, tmp_path_factory.mktemp("serve"))


def test_curl_gets_pythons_scores(serving):
    (output,) = json.loads(serving.output_of("/infer"))["outputs"]
    expected = serving.python("export.py")["model"](torch.tensor([[1.0, 2, 3, 4]]))
    torch.testing.assert_close(torch.tensor(output["data"]).view(output["shape"]), expected)


def cosines_in(output):
    return {text: float(cosine) for cosine, text in re.findall(r"(\S+) (.*)", output)}


@pytest.mark.parametrize(("name", "tolerance"), [("minilm", 2e-4), ("minilm-int8", 0.02)])
def test_openais_client_gets_the_cosines_of_sentence_transformers(serving, minilm, name, tolerance):
    cosines = cosines_in(serving.output_of(f"similar.py {name}\n"))
    question, dough, train = minilm.encode(["How do I bake bread?", *cosines])
    expected = [question @ dough, question @ train]
    assert list(cosines.values()) == pytest.approx(expected, abs=tolerance)
    assert expected[0] > expected[1] + 0.2


def test_the_model_that_is_added_is_quantized(serving):
    whole, small = (serving.folder / "models" / n / "model.pt2" for n in ("minilm", "minilm-int8"))
    assert small.stat().st_size < 0.3 * whole.stat().st_size


@torch.no_grad()
def test_the_calls_that_replace_torchscripts_give_pythons_results(prefix, tmp_path):
    page = follow("torchscript.md", prefix, tmp_path)
    printed = dict(line.split(" ", 1) for line in page.output_of("build/app").splitlines())
    model, x = page.python("export.py")["model"].eval(), torch.ones(1, 4)
    expected = {
        "positive": model.head(model.embed(x)).sigmoid(),
        "negative": model.head(model.embed(-x)).tanh(),
        "embed": model.embed(x),
        "scaled": (2 * model.head(model.embed(x))).sigmoid(),
    }
    for label, values in expected.items():
        numbers = [float(word) for word in printed.pop(label).split()]
        assert numbers == pytest.approx(values.flatten().tolist(), abs=1e-4), label
    assert printed == {name: str(list(p.shape)) for name, p in model.named_parameters()}
