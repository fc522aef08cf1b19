"""Averages of the weights against Python's AveragedModel, and master weights against a loop."""

import copy

import pytest
import torch
from files import assert_same, load, save, scenario
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

STEPS = 40
COUNTER = "norm.num_batches_tracked"


def make_model():
    layers = {"embed": nn.Embedding(67, 9), "norm": nn.BatchNorm1d(9), "head": nn.Linear(9, 67)}
    layers["head"].weight = layers["embed"].weight
    return nn.ModuleDict(layers)


def training_states(dtype):
    """A model's state dict at the start, and after each step."""
    torch.manual_seed(0)
    net = make_model().to(dtype)
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    states = [copy.deepcopy(net.state_dict())]
    for tokens in torch.randint(67, (STEPS, 16)):
        optimizer.zero_grad()
        functional.cross_entropy(net.head(net.norm(net.embed(tokens))), tokens.flip(0)).backward()
        optimizer.step()
        states.append(copy.deepcopy(net.state_dict()))
    return states


def average_in_python(states, decay):
    net = make_model()
    averaged = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
    for state in states:  # Its first update copies.
        net.load_state_dict(state)
        averaged.update_parameters(net)
    # Python averages integers too.
    return dict(averaged.module.state_dict()) | {COUNTER: states[-1][COUNTER]}


@pytest.mark.parametrize("decay", [0.0, 0.9, 0.999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_an_average_is_pythons_in_float32_and_apply_lends_it(dtype, decay, tmp_path):
    states = training_states(dtype)
    path = save({str(step): state for step, state in enumerate(states)}, tmp_path / "in.pt")
    bf16 = int(dtype == torch.bfloat16)
    scenario("averaged", in_=path, dir=tmp_path, steps=STEPS, decay=decay, bf16=bf16)

    averages = load(tmp_path / "averages.pt")
    torch.testing.assert_close(dict(averages), average_in_python(states, decay), rtol=0, atol=1e-6)
    assert averages["head.weight"].data_ptr() == averages["embed.weight"].data_ptr()
    rounded = {name: averages[name].to(own.dtype) for name, own in states[-1].items()}
    assert_same(load(tmp_path / "applied.pt"), rounded)
    assert_same(load(tmp_path / "after.pt"), states[-1])


class MasterRun:
    """A bfloat16 MLP, whose optimizer steps float32 copies of its parameters."""

    def __init__(self, name, fused):
        torch.manual_seed(0)
        shapes = [(67, 9), (67,), (3, 67), (3,)]
        self.name, self.fused = name, fused
        self.params = [(torch.randn(shape) / 4).bfloat16().requires_grad_() for shape in shapes]
        self.masters = [p.detach().float() for p in self.params]
        self.x = torch.randn(STEPS, 1, 16, 9).bfloat16()
        self.y = self.x[..., :3].sin()
        # Most steps at this rate are too small to change a bfloat16 weight.
        options = {"lr": 1e-4} | ({"momentum": 0.9} if name == "SGD" else {})
        options |= {"fused": True} if fused else {}
        self.optimizer = getattr(torch.optim, name)(self.masters, **options)

    def train(self, steps):
        for x, y in zip(self.x[steps, 0], self.y[steps, 0], strict=True):
            hidden = functional.linear(x, *self.params[:2]).tanh()
            loss = functional.mse_loss(functional.linear(hidden, *self.params[2:]), y)
            for master, gradient in zip(
                self.masters, torch.autograd.grad(loss, self.params), strict=True
            ):
                master.grad = gradient.float()
            self.optimizer.step()
            for parameter, master in zip(self.params, self.masters, strict=True):
                parameter.detach().copy_(master)

    def train_in_cpp(self, steps, folder):
        state = self.optimizer.state_dict()
        if steps.start > 0:
            state["master_weights"] = dict(enumerate(self.masters))
        case = {
            "optimizer": self.name,
            "fused": int(self.fused),
            "master_weights": 1,
            "params": [p.detach() for p in self.params],
            "x": self.x[steps],
            "y": self.y[steps],
            "state": state,
        }
        scenario("optimize", in_=save([case], folder / "in.pt"), out=folder / "out.pt")
        return load(folder / "out.pt")[0]


@pytest.mark.parametrize("first_step", [0, STEPS // 2], ids=["fresh", "from Python's state"])
@pytest.mark.parametrize(
    ("name", "fused"), [("AdamW", True), ("AdamW", False), ("SGD", True), ("RMSprop", False)]
)
def test_master_weights_step_as_float32_copies_do_in_python(name, fused, first_step, tmp_path):
    python = MasterRun(name, fused)
    python.train(slice(0, first_step))
    found = python.train_in_cpp(slice(first_step, STEPS), tmp_path)
    python.train(slice(first_step, STEPS))

    masters = [found["state"]["master_weights"][i] for i in range(len(python.masters))]
    torch.testing.assert_close(masters, python.masters, rtol=0, atol=2e-6)
    rounded = [master.bfloat16() for master in masters]
    torch.testing.assert_close(found["params"], rounded, rtol=0, atol=0)
    expected = python.optimizer.state_dict()["state"]
    for index, state in expected.items():
        for key in state.keys() - {"step"}:
            torch.testing.assert_close(found["state"]["state"][index][key], state[key])
