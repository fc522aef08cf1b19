"""An exported program as a module: its tree, its file, and the rest of torchrig on it."""

import copy

import pytest
import torch
from files import assert_same, convert, inspect, load
from files import call as command
from programs import (
    assert_like_python,
    assert_steps,
    call,
    case,
    do,
    export,
    in_python,
    loss_of,
    rewritten,
    run,
    run_cases,
    run_on_ranks,
)
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrize


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.drop = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.drop(self.norm(self.fc(x)).relu())


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(10, 6)
        self.unused = nn.Linear(2, 2)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(6, 10)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(6, 6).t())
        self.register_buffer("offsets", torch.arange(6.0).expand(1, 6), persistent=False)
        self.constant = torch.full((6,), 0.5 + seed)

    def forward(self, tokens):
        x = self.embed(tokens) @ self.gain + self.offsets * self.constant
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def tokens(count):
    return torch.randint(0, 10, (count,), generator=torch.Generator().manual_seed(count))


def exported(net, path, **options):
    return export(net, path, (tokens(5),), shapes=({0: Dim.AUTO},), **options)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return exported(Net(), tmp_path_factory.mktemp("net") / "net.pt2")


def test_the_tree_is_pythons(path):
    net = Net()
    found = run(path, do("describe")).steps[0]
    assert list(found["modules"]) == [name for name, _ in net.named_modules()]
    assert found["modules"]["blocks.1.norm"] == ("BatchNorm1d", True)
    parameters = net.named_parameters(remove_duplicate=False)
    assert list(found["parameters"].items()) == [(name, p.requires_grad) for name, p in parameters]
    assert found["state_dict"] == list(net.state_dict())
    assert found["ties"] == [["embed.weight", "head.weight"]]


@pytest.mark.parametrize("name", ["blocks", "blocks.*.norm", "blocks.0", ""])
def test_recomputing_changes_no_bit(path, name):
    assert_like_python(
        Net(), path, do("recompute", name), call(tokens(8)), do("sgd"), call(tokens(4))
    )


def test_a_name_that_the_program_lacks_is_an_error(path):
    lora = do("lora", "blocks", a=torch.ones(1), b=torch.ones(1))
    steps = run(
        path, do("recompute", "block"), do("recompute", "unused"), do("eval", "tail"), lora
    ).steps
    for step, name in zip(steps, ["block", "unused", "tail", "blocks.weight"], strict=True):
        assert f'"{name}"' in step["error"]


def test_trained_weights_go_back_as_a_state_dict_and_as_a_program(path, tmp_path):
    net = Net()
    steps = [
        call(tokens(8)),
        do("sgd"),
        do("save", tmp_path / "net.pt"),
        do("save_program", tmp_path / "net.pt2"),
    ]
    assert_steps(run(path, *steps).steps, [in_python(net, step) for step in steps])
    assert_same(load(tmp_path / "net.pt"), net.state_dict())
    program = torch.export.load(tmp_path / "net.pt2")
    assert_same(program.state_dict, net.state_dict())
    assert torch.equal(
        *(
            torch.manual_seed(0) and each(tokens(7))
            for each in (program.module(), copy.deepcopy(net))
        )
    )
    assert_like_python(net, tmp_path / "net.pt2", call(tokens(7)))


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.rand(2, 6)), nn.Parameter(torch.rand(6, 2))

    def forward(self, weight):
        return weight + self.b @ self.a


def test_a_function_of_a_weight_trains_and_is_merged_when_saved(path, tmp_path):
    net, update = Net(), LowRank()
    parametrize.register_parametrization(net.blocks[0].fc, "weight", update)
    lora = do("lora", "blocks.0.fc", a=update.a.data, b=update.b.data)
    steps = run(
        path,
        lora,
        do("recompute", "blocks"),
        call(tokens(8)),
        do("save_program", tmp_path / "merged.pt2"),
    ).steps
    assert torch.equal(steps[2]["output"], in_python(net, call(tokens(8)))["output"])
    assert torch.equal(steps[2]["gradients"]["blocks.0.fc.a"], update.a.grad)
    merged = torch.export.load(tmp_path / "merged.pt2").state_dict["blocks.0.fc.weight"]
    assert torch.equal(merged, net.blocks[0].fc.weight)


def test_merging_leaves_the_state_dict_of_a_plain_model_with_the_tuned_weight(path, tmp_path):
    net, update = Net().eval(), LowRank()
    lora = do("lora", "blocks.0.fc", a=update.a.data, b=update.b.data)
    steps = [lora, do("merge"), do("save", tmp_path / "net.pt"), do("eval"), call(tokens(8))]
    output = run(path, *steps).steps[-1]["output"]
    net.blocks[0].fc.weight.data = update(net.blocks[0].fc.weight)
    assert_same(load(tmp_path / "net.pt"), net.state_dict())
    assert torch.equal(output, net(tokens(8)))


def test_inspect_shows_the_methods_and_on_request_the_graph(path):
    text = command("torchrig", "inspect", path).out
    assert "method forward\ninput  tokens: int64 [s" in text and "rows stay apart" in text
    assert "aten::" not in text
    graph = command("torchrig", "inspect", path, "--graph").out
    assert '= aten::embedding(%p_head_weight, %tokens) in "embed"' in graph


def test_a_program_without_weights_says_so_and_takes_them_from_a_file_or_a_pool(path):
    steps = [do("eval"), call(tokens(3), infer=True)]
    loaded, pooled = run_cases(
        case(path, call(tokens(3)), do("load", path), *steps, load_weights=False),
        case(path, do("pool", 2100), call(tokens(3)), call(tokens(3)), load_weights=False),
    )
    assert "has no values yet" in loaded.steps[0]["error"]
    expected = Net().eval()(tokens(3))
    for step in (loaded.steps[3], *pooled.steps[1:]):
        assert torch.equal(step["output"], expected)


def test_a_program_from_the_meta_device_takes_its_weights_from_another_file(tmp_path):
    net = nn.Sequential(nn.Embedding(10, 6), Block(), Block(), nn.Linear(6, 10))
    blank = copy.deepcopy(net).to("meta")
    for each in net, blank:
        each[3].weight = each[0].weight
    torch.save(net.state_dict(), tmp_path / "weights.pt")
    path = export(blank, tmp_path / "net.pt2", (tokens(5).to("meta"),))
    assert "load_weights off" in run(path).load_error
    steps = [do("load", tmp_path / "weights.pt"), call(tokens(5)), do("sgd"), call(tokens(5))]
    *found, saving = run(
        path, *steps, do("save_program", tmp_path / "new.pt2"), load_weights=False
    ).steps
    assert_steps(found, [in_python(net, step) for step in steps])
    assert "no room for weights" in saving["error"]


@pytest.mark.parametrize("decompose", [False, True])
def test_batch_norm_is_synchronised_on_two_ranks_even_with_one_row(tmp_path, decompose):
    net = Net()
    for block in net.blocks:
        block.drop.p = 0.0
    path = exported(net, tmp_path / "net.pt2", decompose=decompose)
    batch = tokens(7)
    ranks = run_on_ranks(
        *(
            [case(path, do("ddp"), do("recompute", "blocks.1"), call(part))]
            for part in batch.split(6)
        )
    )
    (loss_of(output := net(batch)) / 2).backward()
    for [outcome], rows in zip(ranks, output.split(6), strict=True):
        step = outcome.steps[2]
        torch.testing.assert_close(step["output"], rows, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(step["gradients"]["gain"], net.gain.grad, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(step["buffers"], dict(net.named_buffers()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transport", ["auto", "gloo"])
@pytest.mark.parametrize("has_weights", [True, False])
def test_it_trains_fully_sharded_and_saves_a_program(tmp_path, monkeypatch, transport, has_weights):
    monkeypatch.setenv("TORCHRIG_TRANSPORT", transport)
    net = Net()
    for block in net.blocks:
        block.drop.p = 0.0
    path, saved = exported(net, tmp_path / "net.pt2"), tmp_path / "trained.pt2"
    batch = tokens(8)
    start = [do("fully_shard"), do("recompute", "blocks.1"), do("load", path)][: 3 - has_weights]
    end = [do("wrapped_sgd"), do("save_program", saved)]
    ranks = run_on_ranks(
        *(
            [case(path, *start, call(part), *end, load_weights=has_weights)]
            for part in batch.split(4)
        )
    )
    (loss_of(output := net(batch)) / 2).backward()
    torch.optim.SGD(net.parameters(), 0.01).step()
    for [outcome], rows in zip(ranks, output.split(4), strict=True):
        assert outcome.steps[-2:] == [None, None]
        torch.testing.assert_close(outcome.steps[-3]["output"], rows, rtol=1e-4, atol=1e-4)
    trained = torch.export.load(saved).state_dict
    torch.testing.assert_close(dict(trained), dict(net.state_dict()), rtol=1e-4, atol=1e-4)


def test_the_file_commands_read_its_state_dict(path, tmp_path):
    assert inspect(path)["format"] == "torch.export"
    assert_same(convert(path), Net().state_dict())
    assert_same(
        convert(path, "--key", "CONSTANTS"), {"offsets": Net().offsets, "constant": Net().constant}
    )
    command("torchrig", "pack", path, tmp_path / "net.pack")
    command("torchrig", "diff", path, tmp_path / "net.pack")
    other = Net()
    other.constant += 1
    differences = command(
        "torchrig", "diff", path, exported(other, tmp_path / "other.pt2"), status=1
    ).out
    assert differences.startswith("CONSTANTS.constant: values differ")


def test_weights_that_share_memory_still_do(tmp_path):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("half_of_it", self.whole[2:])

        def forward(self, x):
            self.whole.add_(x)
            return self.half_of_it * 2

    path = export(Halves(), tmp_path / "net.pt2", (torch.zeros(4),))
    assert run(path, call(torch.arange(4.0))).steps[0]["output"].tolist() == [4, 6]


def test_other_files_and_a_later_schema_are_refused_by_name(path, tmp_path):
    torch.save(Net().state_dict(), tmp_path / "weights.pt")
    later = rewritten(
        path, tmp_path / "later.pt2", lambda program: program["schema_version"].update(major=9)
    )
    cut = rewritten(
        path, tmp_path / "cut.pt2", lambda program: program["graph_module"]["graph"]["nodes"].pop(2)
    )
    errors = [
        outcome.load_error
        for outcome in run_cases(*map(case, [tmp_path / "weights.pt", later, cut]))
    ]
    assert "not a file from torch.export.save" in errors[0]
    assert "has schema 9, but this torchrig reads schema 8" in errors[1]
    assert "damaged" in errors[2]


def test_one_row_needs_a_synchronised_batch_norm_under_fully_shard(tmp_path):
    path = tmp_path / "norm.pt2"
    free = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(nn.BatchNorm1d(4), (torch.rand(5, 4),), dynamic_shapes=free)
    torch.export.save(program, path)
    batch = torch.rand(2, 4)
    ranks = run_on_ranks(
        *(
            [case(path, do("fully_shard", way), call(row)) for way in ("local", "together")]
            for row in batch.split(1)
        )
    )
    for (local, together), expected in zip(ranks, nn.BatchNorm1d(4)(batch).split(1), strict=True):
        assert "needs more than one value" in local.steps[1]["error"]
        torch.testing.assert_close(together.steps[1]["output"], expected, rtol=1e-4, atol=1e-4)
