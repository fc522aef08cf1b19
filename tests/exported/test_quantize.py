"""torchrig quantize, against Python models whose weights were rounded by the same formula."""

import copy
import zipfile
from pathlib import Path

import pytest
import torch
from files import call as command
from files import inspect
from programs import assert_like_python, call, do, export, run
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import torchrig

STORED = Path(__file__).parent / "stored"


class Reader(nn.Module):
    """With a tie, a weight that is stored by columns, and one that is also sliced."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, 72)
        self.fc = nn.Linear(72, 40)
        self.by_columns = nn.Parameter(torch.randn(40, 72) / 6)
        self.sliced = nn.Linear(72, 72)
        self.head = nn.Linear(72, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.fc(self.embed(tokens)).tanh() @ self.by_columns
        return self.head(self.sliced(x) + self.sliced.weight[0])


def in_int8(rows):
    blocks = [(block, block.abs().amax(1, keepdim=True) / 127) for block in rows.split(32, 1)]
    return torch.cat([(block / scale).round() * scale for block, scale in blocks], 1)


def rounded(model, function):
    model = copy.deepcopy(model)
    for rows in model.embed.weight.data, model.fc.weight.data, model.by_columns.data.t():
        rows.copy_(function(rows))
    return model


def tokens(count):
    return torch.arange(count * 5).view(count, 5) % 50


def quantize(path, *options, status=0):
    to = path.with_name("small.pt2")
    return to, command("torchrig", "quantize", path, to, *options, status=status)


@pytest.fixture(scope="module")
def model():
    return Reader().eval()


@pytest.fixture
def path(tmp_path, model):
    return export(model, tmp_path / "model.pt2", (tokens(2),), shapes=[{0: Dim("n")}])


def output_of(path, *steps, **options):
    step = run(path, *steps, call(tokens(3), infer=True), **options).steps[-1]
    assert "error" not in step, step["error"]
    return step["output"]


def assert_near(found, expected):
    assert 0 < (found - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize("way", ["plain", "decomposed", "ours"])
def test_int8_weights_are_rounded_in_blocks_and_so_are_the_kernels_inputs(tmp_path, model, way):
    path, shapes = tmp_path / "model.pt2", [{0: Dim("n")}]
    if way == "ours":
        torchrig.export(model, path, (tokens(2),))
    else:
        export(model, path, (tokens(2),), shapes=shapes, decompose=way == "decomposed")
    small, _ = quantize(path)
    listed = inspect(small)
    in_bytes = {t["name"] for t in listed["tensors"] if t["dtype"] == "int8"}
    assert in_bytes == {"embed.weight", "head.weight", "fc.weight", "by_columns"}
    assert listed["methods"][0]["why_rows_may_mix"] == ""
    expected = rounded(model, in_int8)(tokens(3)).detach()
    torch.testing.assert_close(output_of(small), expected)
    assert_near(output_of(small, compiled=True), expected)
    graph = run(small, do("freeze"), do("graph", "forward")).steps[1]
    assert (graph.count("fused_linear"), graph.count("dequantize_blocks")) == (4, 1)


def test_bfloat16_weights_are_computed_with_in_float32(path, model):
    small, said = quantize(path, "--dtype", "bfloat16")
    assert said.out.startswith("3 weights in bfloat16")
    steps = [call(tokens(count), infer=True) for count in (1, 40)]
    assert_like_python(rounded(model, torch.Tensor.bfloat16), small, *steps, tolerance=1e-6)


def test_the_error_on_samples_is_printed(path, model):
    save_file({"tokens": tokens(3)}, samples := path.with_name("samples.safetensors"))
    small, said = quantize(path, "--inputs", samples)
    largest = (output_of(small, compiled=True) - model(tokens(3))).abs().max().item()
    assert float(said.out.split("largest error ")[1].split(",")[0]) == pytest.approx(largest, 0.01)
    save_file({"a": tokens(3), "b": tokens(2)}, samples)
    assert 'no tensor "tokens"' in quantize(path, "--inputs", samples, status=2)[1].err


def test_a_pool_gives_the_same_bits_cold_and_warm(path):
    small, _ = quantize(path)
    step = call(tokens(3))
    steps = run(small, do("pool", 1 << 20), step, step, load_weights=False, compiled=True).steps
    expected = output_of(small, compiled=True)
    assert torch.equal(steps[1]["output"], expected) and torch.equal(steps[2]["output"], expected)


def test_lora_trains_on_int8_and_merges_into_it(path, model):
    small, _ = quantize(path)
    a, b = (torch.randn(*shape).div(4).requires_grad_() for shape in [(2, 72), (40, 2)])
    lora = do("lora", "fc", a=a.detach(), b=b.detach())
    tuned = rounded(model, in_int8)
    weight = tuned.fc.weight.detach() + b @ a
    output = torch.func.functional_call(tuned, {"fc.weight": weight}, tokens(3))
    output.sin().sum().backward()
    found = run(small, lora, call(tokens(3))).steps[1]["gradients"]
    torch.testing.assert_close(
        (found["fc.a"], found["fc.b"]), (a.grad, b.grad), rtol=1e-3, atol=1e-2
    )
    merged = output_of(
        small, lora, do("save_program", saved := path.with_name("tuned.pt2")), do("merge")
    )
    assert_near(merged, output.detach())
    assert torch.equal(output_of(saved), merged)


def test_nothing_takes_int8_values_for_floats_or_the_reverse(path):
    small, _ = quantize(path)
    for program, weights in (path, small), (small, path):
        assert "is quantized either" in run(program, do("load", weights)).steps[0]["error"]
    with pytest.raises(Exception, match=r"version|deserializing"):
        torch.export.load(small)


def test_what_cannot_be_quantized_is_refused_and_nothing_is_written(path, model):
    before = path.read_bytes()
    assert "would be lost" in command("torchrig", "quantize", path, path, status=2).err
    assert path.read_bytes() == before
    again = command("torchrig", "quantize", quantize(path)[0], path, status=2)
    assert "quantized already" in again.err and path.read_bytes() == before
    broken = copy.deepcopy(model)
    broken.fc.weight.data[3, 3] = torch.inf
    path.with_name("small.pt2").unlink()
    small, said = quantize(export(broken, path, (tokens(2),)), status=2)
    assert '"fc.weight" has values that are not finite' in said.err and not small.exists()


def test_version_1_still_runs_and_a_later_one_is_refused(tmp_path):
    expected = torch.load(STORED / "int8-1.outputs.pt")
    torch.testing.assert_close(output_of(STORED / "int8-1.pt2"), expected, rtol=1e-4, atol=1e-4)
    with (
        zipfile.ZipFile(STORED / "int8-1.pt2") as old,
        zipfile.ZipFile(tmp_path / "2.pt2", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"quantized-1", b"quantized-2"))
    assert "Upgrade torchrig" in run(tmp_path / "2.pt2").load_error
