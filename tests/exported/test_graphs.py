"""What a graph can hold, before and after run_decompositions(), against eager Python."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from programs import Net, assert_like_python, call, do, export, rewritten, rows, run
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.utils import _pytree

BATCH = {0: Dim.DYNAMIC}
Pair = namedtuple("Pair", "first second")
_pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


# The same operators as in tests/scenario/exported.cpp, and two that it lacks.
@torch.library.custom_op("own::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: float = 2.0) -> torch.Tensor:
    return x * by


@torch.library.custom_op("own::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@torch.library.custom_op("other::one", mutates_args=())
def other_one(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("other::two", mutates_args=())
def other_two(x: torch.Tensor) -> torch.Tensor:
    return x + 2


for operator in (scaled, other_one, other_two):
    operator.register_fake(lambda x, by=2.0: torch.empty_like(x))


def sizes(net, x):
    n = x.shape[0]
    y = net.fc(x).reshape(2 * n, 2)[: n // 2 + 1] * n**-0.5 + torch.sym_max(n, 4) % 3
    return y, F.pad(x, (0, 0, 0, (-n) % 4)), torch.arange(n) / n, n - 9, n / 4


def data_dependent(net, x):
    y = net.fc(x)
    count = (y > 0).sum().item()
    torch._check(count >= 0)
    return y[y > 0], torch.ones(count), y.nonzero(), y * y.detach().max().item()


def mutations(net, x):
    net.total.add_(x.sum(0))
    net.scratch[1:].mul_(2)
    x[0].zero_()
    fresh = torch.zeros(4)
    fresh[:2] += x[1, :2]
    return net.fc(x + net.total) + net.scratch + fresh


def constants(net, x):
    table = (torch.arange(4) * net.constant).cos() + torch.tensor([1.0, float("-inf"), 2, 3]).exp()
    return net.fc(x).masked_fill(x > 1, float("inf")).clamp(max=9) * table, table + 1


def branches(net, x):
    return torch.cond(x.sum() > 0, lambda t: net.fc(t).sin(), lambda t: t.cos() * net.fc.bias, (x,))


def branch_on_size(net, x):
    return torch.cond(
        x.shape[0] > 4, lambda t: (t + 1, t * 3), lambda t: (t - 1, t * 2), (net.fc(x),)
    )


def loop(net, x):
    return torch.while_loop(
        lambda i, t: t.abs().sum() < 100,
        lambda i, t: (i + 1, t * 2 + net.scratch),
        (torch.tensor(0), x),
    )


def regions(net, x):
    y = net.fc(x)
    with torch.no_grad():
        frozen = net.fc(y)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = net.fc(y)
        with torch.autocast("cpu", enabled=False):
            exact = net.fc(y)
    return y * frozen, low, exact


def structures(net, x):
    y = net.fc(x)
    return {"pair": Pair(y, [y[0], None, 3]), "pieces": y.split(3, 1), 7: tuple(y.max(1))}


def indexing(net, x):
    y = net.fc(x).clone()
    y[:, torch.tensor([0, 2])] = 5
    return y[:, [1, 3]], torch.einsum("bi,bj->ij", y, x), torch.where(x > 0, y, 0), (y * 2j).abs()


def straight_through(net, x):
    y = net.fc(x)
    return y + (y.round() - y).detach()


def shifting_buffers(net, x):
    net.scratch.copy_(net.total)
    net.total.copy_(x[0])
    return net.fc(x)


def own_operators(net, x):
    y = x.clone()
    accumulate(net.total, x[0])
    accumulate(y[:2], x[:2])
    accumulate(y[:, 1], x[:, 0])
    return net.fc(scaled(x) + scaled(y, 3) + net.total)


def scanned(net, x):
    return scan(lambda total, row: (total + net.fc(row), total * row), torch.zeros(4), x)


def mapped(net, x):
    return map_rows(lambda row, bias: (row * bias).sin(), x, net.fc.bias)


def vectorised(net, x):
    return torch.vmap(lambda row: torch.vmap(torch.sin)(net.fc(row)))(x)


def inverted(net, x):
    square = net.fc(x).t() @ x + 9 * torch.eye(4)
    return torch.linalg.inv(square), torch.linalg.cholesky(square @ square.t())


FUNCTIONS = [
    scanned,
    mapped,
    vectorised,
    inverted,
    sizes,
    data_dependent,
    mutations,
    constants,
    branches,
    branch_on_size,
    loop,
    regions,
    structures,
    indexing,
    straight_through,
    shifting_buffers,
    own_operators,
]


def exported(net, folder, **options):
    return export(net, folder / "net.pt2", (rows(6),), shapes=(BATCH,), **options)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_graph_gives_pythons_results(tmp_path, function, decompose):
    net = Net(function)
    path = exported(net, tmp_path, decompose=decompose)
    # Decomposing removes a region of no_grad, in Python too.
    infer = decompose and function is regions
    steps = [
        call(rows(3, 1), infer=True),
        call(rows(9, -1), infer=infer),
        call(rows(3, 1), infer=infer),
    ]
    assert_like_python(
        net, path, *steps, tolerance=1e-5 if decompose or function in (scanned, mapped) else 0
    )


def test_forward_derivatives_are_taken_in_inference_mode_too(tmp_path):
    net = Net(lambda net, x: torch.func.jvp(lambda t: net.fc(t).tanh(), (x,), (x.cos(),)))
    path = export(net, tmp_path / "net.pt2", (rows(3),))
    assert_like_python(net, path, call(rows(3)), call(rows(3), infer=True), tolerance=1e-6)


def test_an_error_inside_vmap_leaves_it(tmp_path):
    net = Net(lambda net, x: torch.vmap(net.embed)(x.long()), embed=nn.Embedding(5, 2))
    path = export(net, tmp_path / "net.pt2", (torch.ones(2, 4),))
    failed, after = run(path, call(torch.full((2, 4), 9.0)), call(torch.ones(2, 4))).steps
    assert "out of range" in failed["error"]
    assert torch.equal(after["output"], net(torch.ones(2, 4)))


def test_a_decomposed_inverse_still_refuses_a_singular_matrix(tmp_path):
    net = Net(lambda net, x: torch.linalg.inv(x))
    path = export(net, tmp_path / "net.pt2", (torch.eye(2),), decompose=True)
    assert "singular" in run(path, call(torch.zeros(2, 2))).steps[0]["error"]


def test_strict_export_is_the_same(tmp_path):
    net = Net(lambda net, x: sizes(net, x + net.scratch))
    assert_like_python(net, exported(net, tmp_path, strict=True), call(rows(5)))


def test_autocast_and_a_cast_module_take_other_dtypes(tmp_path):
    net = Net(lambda net, x: net.fc(x).to(x.device) @ (torch.eye(4) @ torch.ones(4, 4)).to(x.dtype))
    assert_like_python(
        net, exported(net, tmp_path), call(rows(3), precision="bf16"), call(rows(3)), tolerance=1e-2
    )
    net = Net(lambda net, x: net.fc(x) + net.total)
    assert_like_python(net, exported(net, tmp_path), do("double"), call(rows(3).double()))


def test_input_with_other_strides_is_taken(tmp_path):
    net = Net(lambda net, x: x.contiguous().view(-1) * 2)
    assert_like_python(net, exported(net, tmp_path, decompose=True), call(rows(4).t()))


def with_modes():
    layers = {
        "norm": nn.BatchNorm1d(4),
        "drop": nn.Dropout(0.3),
        "alpha": nn.AlphaDropout(0.2),
        "plain": nn.BatchNorm1d(4, track_running_stats=False),
    }
    return Net(lambda net, x: net.plain(net.drop(net.norm(net.fc(x)))), **layers)


@pytest.mark.parametrize("decompose", [False, True])
def test_eval_and_train_switch_dropout_and_batch_norm_by_submodule(tmp_path, decompose):
    net = with_modes()
    steps = [call(rows(8)), do("eval"), call(rows(7)), do("train", "drop"), call(rows(5))]
    steps += [do("train"), do("eval", "drop"), call(rows(9))]
    assert_like_python(
        net,
        exported(net, tmp_path, decompose=decompose),
        *steps,
        tolerance=1e-5 if decompose else 0,
    )


def test_batch_norm_refuses_to_train_on_one_row(tmp_path):
    error = run(exported(with_modes(), tmp_path), call(rows(1))).steps[0]["error"]
    assert '"norm" (BatchNorm1d) needs more than one value' in error


def test_a_batch_norm_that_runs_twice_or_without_gradients_stops_counting_in_eval(tmp_path):
    def twice(net, x):
        with torch.no_grad():
            frozen = net.norm(x)
        return net.norm(net.norm(net.fc(x))) + frozen

    net = Net(twice, norm=nn.BatchNorm1d(4))
    assert_like_python(net, exported(net, tmp_path), call(rows(4)), do("eval"), call(rows(4)))


def test_a_frozen_copy_that_shares_memory_gets_no_gradient(tmp_path):
    net = Net(lambda net, x: net.fc(x) * net.frozen(x), frozen=nn.Linear(4, 4))
    net.frozen.weight = nn.Parameter(net.fc.weight.detach(), requires_grad=False)
    torch.export.save(torch.export.export(net, (rows(3),)), tmp_path / "net.pt2")
    assert_like_python(net, tmp_path / "net.pt2", call(rows(3)))


def test_a_frozen_batch_norm_stays_so_and_train_says_once_that_it_must(tmp_path):
    net = with_modes()
    net.norm.eval()
    path = exported(net, tmp_path)
    assert_like_python(net, path, call(rows(8)))
    outcome = run(path, call(rows(8)), do("train"), call(rows(8)), call(rows(8)))
    [warning] = outcome.warnings
    assert '"norm" (BatchNorm1d) was in eval mode' in warning and "after model.train()" in warning
    assert torch.equal(outcome.steps[0]["output"], outcome.steps[3]["output"])


def test_a_program_from_eval_mode_starts_in_it(tmp_path):
    net = with_modes().eval()
    path = exported(net, tmp_path)
    assert_like_python(net, path, call(rows(8)))
    assert not any(
        training for _, training in run(path, do("describe")).steps[0]["modules"].values()
    )


def test_missing_operators_are_all_named_at_load(tmp_path):
    path = exported(Net(lambda net, x: other_two(other_one(x))), tmp_path)
    assert "lacks: other::one, other::two. Link" in run(path).load_error


def test_an_operator_that_reads_a_file_is_refused(tmp_path):
    def read_a_file(program):
        program["graph_module"]["graph"]["nodes"][-1]["target"] = "torch.ops.aten.from_file.default"

    path = rewritten(exported(Net(constants), tmp_path), tmp_path / "reads.pt2", read_a_file)
    assert '"aten::from_file", which does input or output' in run(path).load_error


def test_an_unknown_higher_order_operator_is_named(tmp_path):
    def rename(program):
        for node in program["graph_module"]["graph"]["nodes"]:
            node["target"] = node["target"].replace("higher_order.cond", "higher_order.switch")

    path = rewritten(exported(Net(branches), tmp_path), tmp_path / "other.pt2", rename)
    assert 'higher-order operator "switch"' in run(path).load_error


PASSES = ["remove_identities", "relax_views", "eliminate_dead_code", "fold_constants"]


def test_each_pass_changes_the_graph_and_not_the_results(tmp_path):
    def function(net, x):
        net.fc(x).cos()
        return F.dropout(net.fc(x), 0.0).view(-1, 2, 2) * net.constant.cos()[:2]

    path = exported(net := Net(function), tmp_path)
    graphs = set()
    for kept in [None, *PASSES]:
        others = [name for name in PASSES if name != kept]
        assert_like_python(net, path, call(rows(3)), disabled_passes=others)
        graphs.add(run(path, do("graph", "forward"), disabled_passes=others).steps[0])
    assert len(graphs) == 1 + len(PASSES)


def test_an_operators_error_names_its_layer(tmp_path):
    net = Net(lambda net, x: net.embed(x.long()), embed=nn.Embedding(5, 2))
    path = export(net, tmp_path / "net.pt2", (torch.ones(2, 4),))
    error = run(path, call(torch.full((2, 4), 9.0))).steps[0]["error"]
    assert "index out of range" in error and '"embed" (Embedding)' in error


def test_joined_layers_stream_one_by_one_through_a_pool_that_is_too_small_for_all(tmp_path):
    layers = {name: nn.Linear(4, 4096, bias=False) for name in "qkv"}
    model = Net(lambda net, x: net.q(x) * net.k(x) * net.v(x), **layers)
    path = export(model, tmp_path / "model.pt2", (rows(3),))
    resident, streamed = (
        run(path, do("pool", size), call(rows(3)), load_weights=False, compiled=True).steps[1]
        for size in (1 << 20, 100_000)
    )
    assert torch.equal(streamed["output"], resident["output"])
    assert "joined_linear" in run(path, do("freeze"), do("graph", "forward")).steps[1]
