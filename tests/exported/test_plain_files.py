"""What torch.export loses is an error, wherever the file shows it."""

import pytest
import torch
import torch.nn.functional as F
from architectures import IN_CI, export_architecture
from programs import Net, assert_like_python, call, do, export, rows, run
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint


def exported(net, folder, **options):
    return export(net, folder / "net.pt2", (rows(6),), shapes=({0: Dim.AUTO},), **options)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Unchanged(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient)


class Fired(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()

    backward = staticmethod(lambda ctx, gradient: gradient)


LOST = {
    "function": lambda net, x: net.fc(Squared.apply(net.fc(x + net.scratch))),
    "unchanged": lambda net, x: net.fc(Unchanged.apply(net.fc(x))),
    "reentrant": lambda net, x: net.fc(checkpoint(net.fc, net.fc(x), use_reentrant=True)),
}


@pytest.mark.parametrize(
    ("name", "strict"), [*((name, False) for name in LOST), ("function", True)]
)
def test_a_lost_backward_is_an_error_unless_the_graphs_gradient_is_accepted(tmp_path, name, strict):
    net = Net(LOST[name])
    path = exported(net, tmp_path, strict=strict)
    assert_like_python(net, path, call(rows(3), infer=True))
    error = run(path, call(rows(3))).steps[0]["error"]
    assert "torchrig.export()" in error and "use_graph_gradients" in error
    assert_like_python(net, path, call(rows(3)), tolerance=1e-6, use_graph_gradients=True)


def test_a_lost_backward_is_an_error_where_the_graph_has_no_gradient_at_all(tmp_path):
    path = exported(Net(lambda net, x: net.fc(Fired.apply(net.fc(x)))), tmp_path)
    assert "lost the backward()" in run(path, call(rows(3))).steps[0]["error"]


class Extended(nn.Linear):
    def forward(self, x):
        return nn.Tanh()(super().forward(x))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.fc(x)


class Slicing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Residual(), Residual())

    def forward(self, x):
        return self.blocks[:1](x)


def without_gradient(net, x):
    with torch.no_grad():
        target = Squared.apply(net.fc(x))
    return net.slicing(net.extended(x)) * target * Squared.apply(x)


def test_other_forwards_and_functions_that_no_gradient_passes_are_no_obstacle(tmp_path):
    net = Net(without_gradient, extended=Extended(4, 4), slicing=Slicing())
    assert_like_python(net, exported(net, tmp_path), call(rows(3)))


def codebook(net, x):
    y = net.fc(x)
    if net.training:
        with torch.no_grad():
            net.total.lerp_(y.mean(0), 0.1)
    return y - net.total


def noisy(net, x):
    return net.drop(x + torch.randn_like(x) if net.training else x)


def unexplained_dropout(net, x):
    return F.dropout(x, 0.5, net.training)


class DroppingByDefault(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5)


def with_layer(layer):
    return Net(lambda net, x: net.layer(x), layer=layer)


UNSWITCHABLE = {
    "spectral norm": lambda: with_layer(nn.utils.spectral_norm(nn.Linear(4, 4))),
    "parametrized": lambda: with_layer(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "codebook": lambda: Net(codebook),
    "noise": lambda: Net(noisy, drop=nn.Dropout()),
    "default": lambda: with_layer(nn.Sequential(DroppingByDefault(), nn.Dropout())),
    "no evidence": lambda: Net(unexplained_dropout),
}


@pytest.mark.parametrize("name", UNSWITCHABLE)
def test_what_eval_cannot_stop_is_an_error(tmp_path, name):
    net = UNSWITCHABLE[name]()
    torch.export.save(torch.export.export(net, (rows(3),)), path := tmp_path / "net.pt2")
    trained, _, evaluated = run(path, call(rows(3)), do("eval"), call(rows(3))).steps
    assert "error" not in trained
    assert "torchrig.export()" in evaluated["error"] and "same_in_eval" in evaluated["error"]
    assert "error" not in run(path, do("eval"), call(rows(3)), same_in_eval=True).steps[1]


def test_noise_in_a_program_that_shows_no_mode_is_reported_once(tmp_path):
    path = exported(Net(lambda net, x: x + torch.randn_like(x)), tmp_path)
    [warning] = run(path, do("eval"), call(rows(3)), call(rows(3))).warnings
    assert "aten::randn_like" in warning


def test_instance_norm_follows_the_mode_or_is_an_error(tmp_path):
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    net = Net(lambda net, x: net.norm(net.fc(x).view(-1, 2, 2)), norm=norm)
    steps = [call(rows(5)), do("eval"), call(rows(3))]
    assert_like_python(net, exported(net, tmp_path), *steps)
    assert (
        "own statistics" in run(exported(net, tmp_path, decompose=True), *steps).steps[2]["error"]
    )


def test_decomposed_kinds_of_dropout_are_switched(tmp_path):
    net = with_layer(nn.Sequential(nn.Dropout1d(), nn.AlphaDropout()))
    assert_like_python(net, exported(net, tmp_path, decompose=True), do("eval"), call(rows(3)))


class AlwaysDropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, training=True)


class SometimesDropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, training=self.training)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_that_python_keeps_on_in_eval_mode_stays_on(tmp_path, training):
    net = with_layer(nn.Sequential(AlwaysDropping(), SometimesDropping())).train(training)
    assert_like_python(net, exported(net, tmp_path), do("eval"), call(rows(9)))


def test_what_was_exported_in_eval_mode_stays_as_it_is_in_a_pool(tmp_path):
    net = Net(lambda net, x: F.dropout(net.drop(x)), drop=nn.Dropout()).eval()
    output = run(exported(net, tmp_path), do("pool", 4096), call(rows(9))).steps[1]["output"]
    torch.manual_seed(1)
    assert torch.equal(output, net(rows(9)))


def test_an_input_with_other_strides_is_read_rightly_and_never_written(tmp_path):
    by_column = rows(4).t()
    net = Net(lambda net, x: (x * 2).contiguous().view(-1).relu_())
    assert_like_python(net, exported(net, tmp_path), call(by_column))
    net = Net(lambda net, x: x.contiguous().mul_(2) + x)
    assert_like_python(net, path := exported(net, tmp_path), call(rows(4)))
    assert "the program writes to it" in run(path, call(by_column)).steps[0]["error"]


def test_an_assignment_to_data_that_export_dropped_is_an_error(tmp_path):
    def assigning(net, x):
        net.total.data = net.total + x.mean(0)
        return x * 2

    assert "`.data` of" in run(exported(Net(assigning), tmp_path)).load_error


def test_a_write_to_a_composites_result_is_none_to_its_weights(tmp_path):
    def function(net, x):
        return torch.einsum("oi,bi->bo", net.fc.weight, net.both(x, x).relu_()).relu_()

    path = exported(Net(function, both=nn.Bilinear(4, 4, 4)), tmp_path)
    assert "its own state" not in run(path, do("eval"), do("rows")).steps[1]


class Difference(nn.Module):
    def forward(self, a, b, unused):
        return a - 2 * b


def test_one_tensor_as_two_examples_is_an_error_and_an_unused_input_is_none(tmp_path):
    x, path = rows(2), tmp_path / "net.pt2"
    assert 'both "a" and "b"' in run(export(Difference(), path, (x, x, rows(2)))).load_error
    given = (x, rows(2, 1), rows(2))
    assert_like_python(Difference(), export(Difference(), path, given), call(*given))


def test_the_range_of_a_derived_size_is_checked(tmp_path):
    net = Net(lambda net, x: x * 2)
    shapes = ({0: 4 * Dim("k", min=2, max=4) - 3},)
    path = export(net, tmp_path / "net.pt2", (rows(9),), shapes=shapes)
    *wrong, right = run(path, *(call(rows(n)) for n in (1, 17, 10, 13))).steps
    assert all("- 3 (5 to 13), 4]" in step["error"] for step in wrong)
    assert torch.equal(right["output"], rows(13) * 2)


def test_a_cast_that_the_program_cannot_follow_names_the_cure(tmp_path):
    _, path = export_architecture(IN_CI["Llama"], tmp_path / "llama.pt2")
    error = run(path, do("bfloat16"), call(**IN_CI["Llama"].inputs(0))).steps[1]["error"]
    assert "Export it after model.to(torch.bfloat16)" in error
