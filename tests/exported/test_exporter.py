"""Files from torchrig.export(), against the models that they came from."""

import copy
import json
import random
import zipfile

import pytest
import torch
import torch.nn.functional as F
from programs import Net, assert_like_python, call, case, do, loss_of, rows, run, run_on_ranks
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import torchrig


def exported(model, folder, inputs=None, *shapes, **options):
    torchrig.export(model, folder / "net.pt2", inputs or (rows(3),), *shapes, **options)
    return folder / "net.pt2"


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh())
        self.policy, self.critic = nn.Linear(64, 2), nn.Linear(66, 1)
        self.calls = torch.zeros(())

    def forward(self, obs):
        return self.policy(self.body(obs))

    def act(self, obs):
        self.calls.add_(1)
        return self(obs).tanh() * torch.tensor([2.0, 3.0])

    def value(self, obs, action):
        both = torch.cat([self.body(obs), action * torch.tensor([5.0, 7.0])], 1)
        return self.critic(both) + self.calls


AGENT_INPUTS = {
    "act": (rows(1),),
    "value": (rows(1), rows(1)[:, :2]),
    "policy": (torch.ones(1, 64),),
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return exported(Agent(), tmp_path_factory.mktemp("agent"), AGENT_INPUTS)


def test_methods_share_weights_buffers_and_constants_in_both_modes(agent):
    act, value = call(rows(5), method="act"), call(rows(7), rows(7)[:, :2], method="value")
    steps = [act, do("sgd"), value, do("sgd"), do("eval"), act, value]
    assert_like_python(Agent(), agent, *steps, call(torch.ones(9, 64), method="policy"))


def test_each_weight_is_stored_once_and_python_opens_the_first_method(agent):
    with zipfile.ZipFile(agent) as archive:
        stored = [e.file_size for e in archive.infolist() if "/data/weights/weight_" in e.filename]
    assert sum(stored) == sum(t.nbytes for t in Agent().state_dict().values())
    assert torch.equal(torch.export.load(agent).module()(rows(6)), Agent().act(rows(6)))


def test_a_saved_program_has_the_new_weights_in_all_methods(agent, tmp_path):
    model, saved = Agent(), tmp_path / "trained.pt2"
    run(agent, call(rows(5), method="act"), do("sgd"), do("save_program", saved))
    loss_of(model.act(rows(5))).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert_like_python(model, saved, do("eval"), call(rows(2), rows(2)[:, :2], method="value"))


def test_a_pool_follows_the_order_of_the_graph_and_serves_each_method(agent):
    value = call(rows(2), rows(2)[:, :2], method="value")
    groups, answer = run(agent, do("pool", 1 << 20), value, load_weights=False).steps
    order = [name for group in groups for name in group]
    assert (
        order.index("body.0.weight")
        < order.index("body.1.running_var")
        < order.index("policy.bias")
    )
    assert torch.equal(answer["output"], Agent().eval().value(*value["args"]))


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_a_method_is_synchronised_through_a_wrapper(agent, wrapper):
    steps = ([case(agent, do(wrapper), call(part, method="act"))] for part in rows(6).split(3))
    for [outcome], right in zip(run_on_ranks(*steps), Agent().act(rows(6)).split(3), strict=True):
        torch.testing.assert_close(outcome.steps[1]["output"], right, rtol=1e-4, atol=1e-5)


def test_a_method_that_has_left_its_wrapper_or_is_not_there_is_an_error(agent):
    steps = case(agent, do("ddp"), do("kept_method", "act"), call(method="plan"))
    _, kept, missing = run_on_ranks([steps], [steps])[0][0].steps
    assert "write `model.method(name)`" in kept["error"]
    assert 'no method "plan", but act, value, policy' in missing["error"]


def test_one_method_can_be_loaded_alone(agent):
    assert run(agent, do("describe"), program="value").steps[0]["methods"] == ["value"]


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x * 2


class Attending(nn.Module):
    def forward(self, x):
        rate = 0.5 if self.training else 0.0
        return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], dropout_p=rate)[
            :, 0
        ]


def with_modes():
    def function(net, x):
        x = net.noise(net.spectral(net.drop(net.norm(net.attend(net.fc(x))))))
        return F.dropout(x, 0.5, True)

    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    layers = {"norm": nn.BatchNorm1d(4), "drop": nn.Dropout(), "attend": Attending()}
    return Net(function, **layers, spectral=spectral, noise=Noise())


@pytest.mark.parametrize("training", [False, True])
def test_every_branch_on_the_mode_works_whichever_it_was_exported_in(tmp_path, training):
    net = with_modes().train(training)
    steps = [call(rows(4)), do("eval"), call(rows(1)), do("train"), call(rows(5))]
    steps += [do("eval", "norm"), call(rows(6)), do("eval", "attend"), call(rows(6))]
    assert_like_python(net, exported(net, tmp_path), *steps)


def test_a_mix_of_modes_that_needs_its_own_trace_has_it_or_names_the_cure(tmp_path):
    net = with_modes()
    error = run(exported(net, tmp_path), do("eval", "noise"), call(rows(3))).steps[1]["error"]
    assert '"noise" (Noise) in eval mode' in error and "before torchrig.export()" in error
    net.noise.eval()
    assert_like_python(net, exported(net, tmp_path), call(rows(3)), do("train"), call(rows(3)))


def test_a_layer_that_train_keeps_frozen_stays_so(tmp_path):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    net = Frozen(nn.BatchNorm1d(4), nn.Dropout()).train()
    assert_like_python(net, exported(net, tmp_path), do("eval"), do("train"), call(rows(3)))


class Coding(nn.Module):
    def encode(self, x):
        return F.dropout(x, 0.5, self.training)


def test_a_mode_that_is_read_outside_a_call_of_its_module_is_never_mistaken(tmp_path):
    net = Net(lambda net, x: net.drop(net.coding.encode(x)), coding=Coding(), drop=nn.Dropout())
    steps = run(exported(net, tmp_path), do("eval", "coding"), call(rows(3))).steps
    assert '"coding" (Module) in eval mode' in steps[1]["error"]


class Exploring(nn.Module):
    explores = True

    def train(self, mode=True):
        self.explores = mode
        return super().train(mode)

    def forward(self, x):
        return x + torch.randn_like(x) if self.explores else x


def test_modes_that_the_model_keeps_or_sets_itself_are_followed(tmp_path):
    def function(net, x):
        net.norm.eval()
        return net.norm(net.exploring(x))

    net = Net(function, exploring=Exploring(), norm=nn.BatchNorm1d(4))
    assert_like_python(net, exported(net, tmp_path), call(rows(3)), do("eval"), call(rows(3)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient / gradient.shape[0], None


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(x, threshold):
        with torch.no_grad():
            fired = x > threshold
        return fired.float(), fired.sum(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient, _):
        x, threshold = ctx.saved_tensors
        passed = torch.zeros_like(x)
        passed += gradient / (1 + (x - threshold).abs())
        return passed, -passed.sum(0)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        ctx.save_for_backward(x, y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y * x.cos() * ctx.x


reverse = Reversed.apply


def frozen_branch(net, x):
    with torch.no_grad():
        target = reverse(net.fc(x), 2)
    return net.fc(x) * target


def inferring_branch(net, x):
    with torch.inference_mode():
        target = net.fc(x.cos())
    return net.fc(x) - target


GRADIENTS = {
    "inferring": inferring_branch,
    "reversed": lambda net, x: net.fc(reverse(net.fc(x), 0.5)).relu_(),
    "spike": lambda net, x: Spike.apply(net.fc(x), net.fc.bias),
    "frozen": frozen_branch,
    "reentrant": lambda net, x: checkpoint(net.fc, net.fc(x), use_reentrant=True).sin(),
    "checkpointed": lambda net, x: checkpoint(
        lambda t: F.dropout(Exponential.apply(net.fc(t))), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_are_the_models_own_even_if_exported_under_no_grad(tmp_path, name):
    net = Net(GRADIENTS[name])
    with torch.no_grad():
        path = exported(net, tmp_path)
    assert_like_python(net, path, call(rows(5)), call(rows(1), infer=True), tolerance=1e-6)
    is_checkpointed = name in ("reentrant", "checkpointed")
    assert ("= recompute(" in run(path, do("graph", "forward")).steps[0]) == is_checkpointed
    assert torch.export.load(path).module()(rows(2)) is not None


def test_the_gradient_by_an_input_has_gradients(tmp_path):
    net = Net(lambda net, x: Exponential.apply(net.fc(x)).tanh().sum(1))
    assert_like_python(net, exported(net, tmp_path), call(rows(5), by_input=True), tolerance=1e-6)


def test_a_function_without_a_backward_runs_and_says_so_in_backward(tmp_path):
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())

    net = Net(lambda net, x: Rounded.apply(net.fc(x)))
    path = exported(net, tmp_path)
    assert_like_python(net, path, call(rows(2), infer=True))
    assert "Rounded has no backward()" in run(path, call(rows(2))).steps[0]["error"]


class Pair(nn.Module):
    def forward(self, a, b, scale=None):
        return a - 2 * b if scale is None else (a - b) @ scale


def test_one_row_or_one_tensor_twice_does_no_harm(tmp_path):
    x = rows(1)
    assert_like_python(Pair(), exported(Pair(), tmp_path, (x, x)), call(rows(5), rows(5, 1)))
    free = {"a": {0: Dim.AUTO, 1: Dim("n")}, "b": (Dim.AUTO, Dim.AUTO)}
    path = exported(Pair(), tmp_path, (x[:, :1], x[:, :1]), free)
    assert_like_python(Pair(), path, call(rows(5), rows(5, 1)))


def test_only_the_tensors_that_follow_the_batch_get_it(tmp_path):
    path = exported(Pair(), tmp_path, (rows(4), rows(4)), kwargs={"scale": rows(4)})
    assert_like_python(Pair(), path, call(rows(7), rows(7, 1), scale=rows(4)))


def test_a_model_that_allows_one_size_keeps_that_of_its_example(tmp_path):
    net = Net(lambda net, x: torch.stack([row * i for i, row in enumerate(x)]))
    path = exported(net, tmp_path, (rows(1),))
    assert_like_python(net, path, call(rows(1)))
    assert "exported as float32 [1, 4]" in run(path, call(rows(2))).steps[0]["error"]


def test_the_model_and_the_generator_are_left_as_they_were(tmp_path):
    net = with_modes()
    net.drop.eval()
    before, draws = copy.deepcopy(net), torch.get_rng_state()
    exported(net, tmp_path)
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in net.modules()] == [m.training for m in before.modules()]
    assert vars(net).keys() == vars(before).keys() and torch.equal(draws, torch.get_rng_state())
    assert all(p.grad is None for p in net.parameters())


def test_a_cache_in_the_model_keeps_no_tensor_of_the_trace(tmp_path):
    net = Net(lambda net, x: x + net.cache.setdefault("ramp", torch.arange(4.0)))
    net.cache = {}
    assert_like_python(net, exported(net, tmp_path), call(rows(2)))
    assert not net.cache


def test_a_buffer_that_is_given_a_value_with_a_gradient_is_put_back(tmp_path):
    net = Net(lambda net, x: x + net.total.add_(net.fc(x).sum(0)))
    path = exported(net, tmp_path)
    assert net.total.is_leaf and not net.total.any()
    assert_like_python(net, path, call(rows(2), infer=True), call(rows(3), infer=True))


def hooked(net, x):
    y = net.fc(x)
    y.register_hook(torch.neg)
    return y


def counting(net, x):
    net.steps = getattr(net, "steps", 0) + 1
    return x * net.steps


def assigning(net, x):
    net.total.data = net.total + x.mean(0)
    return x * 2


def freezing(net, x):
    y = net.fc.requires_grad_(False)(x)
    return net.fc.requires_grad_(True)(y)


def reversing_in_a_branch(net, x):
    return torch.cond(x.sum() < 1e9, lambda t: reverse(t, 1.0) * 2, torch.sin, (net.fc(x),))


def with_backward_hook():
    net = Net(lambda net, x: net.fc(x))
    net.fc.register_full_backward_hook(lambda *_: None)
    return net


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Net(hooked), "hook .*neg on an activation"),
        (with_backward_hook, "'fc' has a backward hook"),
        (lambda: Net(lambda net, x: x * 2 if x.sum() > 0 else x), "cannot trace.*Use torch.cond"),
        (lambda: Net(lambda net, x: x * 2 if x.shape[0] == 1 else x), r"shapes \[\[1, 4\]\]"),
        (lambda: Net(counting), "in buffers"),
        (lambda: Net(assigning), "other values in total"),
        (lambda: Net(freezing), "gradient of fc"),
        (lambda: Net(reversing_in_a_branch), "Function or no_grad inside torch.cond"),
        (lambda: Net(lambda net, x: x * random.random()), "torch's generator"),
    ],
)
def test_what_cannot_be_kept_is_named_and_the_old_file_stays(tmp_path, make, cause):
    (tmp_path / "net.pt2").write_text("old")
    with pytest.raises(torchrig.ExportError, match=cause):
        exported(make(), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_model_that_only_evaluates_can_leave_training_out(tmp_path):
    net = Net(lambda net, x: x.numpy() if net.training else net.fc(x))
    with pytest.raises(torchrig.ExportError, match='modes=\\["eval"\\]'):
        exported(net, tmp_path)
    path = exported(net, tmp_path, modes=["eval"])
    assert_like_python(net.eval(), path, call(rows(2)))
    assert "in training mode" in run(path, do("train"), call(rows(2))).steps[1]["error"]


def test_a_later_version_of_our_additions_is_refused(agent, tmp_path):
    with zipfile.ZipFile(agent) as old, zipfile.ZipFile(tmp_path / "later.pt2", "w") as new:
        for name in old.namelist():
            is_ours = name.endswith("manifest.json")
            new.writestr(name, json.dumps({"version": 2}) if is_ours else old.read(name))
    assert "a newer torchrig wrote this program" in run(tmp_path / "later.pt2").load_error
