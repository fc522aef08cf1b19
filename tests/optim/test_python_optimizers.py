"""Trains one small network in C++ and in Python. The C++ cases share one process."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest
import torch
from files import load, save, scenario
from torch.nn import functional

STEPS = 100
AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Case:
    optimizer: str
    options: dict[str, Any] = field(default_factory=dict)
    fused: bool = True
    dtype: torch.dtype = torch.float32
    precision: str = "fp32"
    parts: int = 1
    clip_norm: float = 0.0
    clip_value: float = 0.0
    init_scale: float = 65536.0
    overflows: tuple[int, ...] = ()
    cpp_steps: range = range(STEPS)

    @property
    def is_lbfgs(self) -> bool:
        return self.optimizer.startswith("LBFGS")


class PythonRun:
    def __init__(self, case: Case) -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(case.dtype)

        # Odd sizes above 64 reach both the vector loop of a kernel and its tail.
        shapes = [(67, 9), (67,), (3, 67), (3,)]
        self.case = case
        self.params = [(draw(*shape) / 4).requires_grad_() for shape in shapes]
        self.x = draw(STEPS, case.parts, 16, 9)
        if case.is_lbfgs:  # Its curvature estimate needs one fixed objective.
            self.x = draw(1, 1, 256, 9).repeat(STEPS, 1, 1, 1)
        self.y = (self.x @ draw(9, 3)).sin()
        self.y[list(case.overflows)] *= 1e9
        self.optimizer = self.make_optimizer()
        self.scaler = torch.amp.GradScaler(
            "cpu", case.init_scale, growth_interval=5, enabled=case.precision == "fp16"
        )
        self.scales: list[float] = []
        self.skipped: list[bool] = []

    def make_optimizer(self) -> Any:
        if self.case.is_lbfgs:
            search = "strong_wolfe" if self.case.optimizer.endswith("wolfe") else None
            return torch.optim.LBFGS(self.params, 0.1, 3, history_size=5, line_search_fn=search)
        return getattr(torch.optim, self.case.optimizer)(
            self.params, **{"lr": 0.01, **self.case.options}
        )

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        dtype = AUTOCAST[self.case.precision]
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            hidden = functional.linear(x, *self.params[:2]).tanh()
            return functional.mse_loss(functional.linear(hidden, *self.params[2:]), y)

    def train(self, steps: range) -> "PythonRun":
        for step in steps:

            def closure(step: int = step) -> torch.Tensor:
                self.optimizer.zero_grad()
                for x, y in zip(self.x[step], self.y[step], strict=True):
                    loss = self.loss(x, y)
                    self.scaler.scale(loss).backward()
                return loss.detach()

            if self.case.is_lbfgs:
                self.optimizer.step(closure)
                continue
            closure()
            self.scaler.unscale_(self.optimizer)
            if self.case.clip_norm:
                torch.nn.utils.clip_grad_norm_(self.params, self.case.clip_norm)
            if self.case.clip_value:
                torch.nn.utils.clip_grad_value_(self.params, self.case.clip_value)
            before = self.scaler.get_scale()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scales.append(self.scaler.get_scale())
            self.skipped.append(self.scales[-1] < before)
        return self

    def hand_over(self) -> dict[str, Any]:
        case, steps = self.case, list(self.case.cpp_steps)
        state = copy.deepcopy(self.optimizer.state_dict())
        if self.scaler.is_enabled() and self.scales:
            state["loss_scaler"] = self.scaler.state_dict()
        names = ["optimizer", "precision", "clip_norm", "clip_value", "init_scale"]
        return {name: getattr(case, name) for name in names} | {
            "fused": int(case.fused),
            "growth_interval": 5,
            "params": [p.detach() for p in self.params],
            "x": self.x[steps],
            "y": self.y[steps],
            "state": None if case.is_lbfgs else state,
        }

    def take_over(self, result: dict[str, Any]) -> "PythonRun":
        for own, theirs in zip(self.params, result["params"], strict=True):
            own.detach().copy_(theirs)
        self.optimizer.load_state_dict(copy.deepcopy(result["state"]))
        if self.scaler.is_enabled():
            self.scaler.load_state_dict(result["state"]["loss_scaler"])
        return self


ADAM_OPTIONS = [{}, {"betas": (0.8, 0.9)}, {"eps": 1e-3}, {"weight_decay": 0.1}, {"amsgrad": True}]
OPTIONS: dict[str, list[Any]] = {
    "SGD": [
        {},
        {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.3},
        {"momentum": 0.9, "nesterov": True},
        {"weight_decay": 0.1},
        {"momentum": 0.5, "weight_decay": 0.1},
    ],
    "Adam": ADAM_OPTIONS,
    "AdamW": ADAM_OPTIONS,
    "Adagrad": [
        {},
        {"lr_decay": 0.05},
        {"weight_decay": 0.1},
        {"initial_accumulator_value": 0.5},
        {"eps": 1e-2},
    ],
    "RMSprop": [
        {},
        {"alpha": 0.9},
        {"eps": 1e-2},
        {"weight_decay": 0.1},
        {"lr": 1e-3, "momentum": 0.9},
        {"centered": True},
    ],
}
PLAIN = [
    Case(name, options, fused)
    for name, choices in OPTIONS.items()
    for options in choices
    for fused in (True, False)
]
STATEFUL = [
    replace(case, fused=fused)
    for case in [
        Case("SGD", {"momentum": 0.9, "dampening": 0.1}),
        Case("Adam", {"amsgrad": True, "weight_decay": 0.01}),
        Case("AdamW", {"betas": (0.8, 0.95)}),
        Case("Adagrad", {"lr_decay": 0.01}),
        Case("RMSprop", {"lr": 1e-3, "momentum": 0.5, "centered": True}),
    ]
    for fused in (True, False)
]
DOUBLE = [replace(case, dtype=torch.float64) for case in PLAIN]
LBFGS = [Case(name, dtype=torch.float64) for name in ("LBFGS", "LBFGS-wolfe")]
NARROW = [
    Case(name, options, fused, dtype)
    for name, options in [
        ("SGD", {"lr": 0.05}),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"eps": 1e-3}),
        ("AdamW", {"eps": 1e-3, "amsgrad": True}),
        ("Adagrad", {"lr": 0.05, "eps": 1e-3}),
    ]
    for fused, dtype in [(True, torch.bfloat16), (False, torch.bfloat16), (True, torch.float16)]
]
SGD = Case("SGD", {"momentum": 0.9})
MIXED = [
    replace(case, precision=precision, init_scale=128.0)
    for case in (SGD, Case("AdamW"), Case("AdamW", fused=False))
    for precision in ("bf16", "fp16")
]
OVERFLOWING = [
    replace(case, precision="fp16", init_scale=2.0**20, overflows=(30, 31, 70))
    for case in (
        SGD,
        replace(SGD, fused=False),
        Case("AdamW"),
        replace(SGD, parts=2),
        Case("RMSprop", {"lr": 1e-3}),
    )
]
BOTH_SCALINGS = [SGD, replace(SGD, fused=False), replace(SGD, precision="fp16")]
CLIPPED = [replace(case, clip_norm=0.5) for case in BOTH_SCALINGS] + [
    replace(case, clip_value=0.02) for case in BOTH_SCALINGS
]
ACCUMULATED = [replace(case, parts=3, clip_norm=most) for case in BOTH_SCALINGS for most in (0, 2)]
HANDED_OVER = [*STATEFUL, OVERFLOWING[0]]
CPP_FIRST = [replace(case, cpp_steps=range(STEPS // 2)) for case in HANDED_OVER]
CPP_LAST = [replace(case, cpp_steps=range(STEPS // 2, STEPS)) for case in HANDED_OVER]
CASES = PLAIN + DOUBLE + LBFGS + NARROW + MIXED + CLIPPED + ACCUMULATED
CASES += CPP_FIRST + CPP_LAST


def describe(case: Case) -> str:
    usual = vars(Case(case.optimizer, case.options, cpp_steps=case.cpp_steps))
    unusual = {key: value for key, value in vars(case).items() if value != usual[key]}
    return "-".join([case.optimizer, *(f"{k}={v}" for k, v in (case.options | unusual).items())])


def each(cases: list[Case]) -> Any:
    return pytest.mark.parametrize("case", cases, ids=describe)


def run_cpp(cases: list[Case], folder: Path) -> Any:
    inputs = [PythonRun(case).train(range(case.cpp_steps.start)).hand_over() for case in cases]
    scenario("optimize", in_=save(inputs, folder / "in.pt"), out=folder / "out.pt")
    return load(folder / "out.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory: pytest.TempPathFactory) -> Any:
    return run_cpp(CASES, tmp_path_factory.mktemp("optimize"))


@pytest.fixture
def cpp(case: Case, results: Any) -> Any:
    return results[CASES.index(case)]


def assert_matches_python(case: Case, params: list[torch.Tensor], share: float) -> PythonRun:
    """Each tensor may be off by `share` of the distance that Python's run moved it."""
    python = PythonRun(case).train(range(STEPS))
    for found, end, start in zip(params, python.params, PythonRun(case).params, strict=True):
        assert found.dtype == end.dtype
        error = (found.double() - end.double()).norm() / (end.double() - start.double()).norm()
        assert float(error.detach()) <= share
    return python


def tolerance(case: Case) -> float:
    # Under autocast, a last-bit difference in a weight can flip the rounding of its cast.
    return {"fp32": 2e-4, "fp16": 5e-3, "bf16": 3e-2}[case.precision]


@each(PLAIN)
def test_each_option_steps_as_in_python(case: Case, cpp: Any) -> None:
    assert_matches_python(case, cpp["params"], tolerance(case))


@each(DOUBLE)
def test_float64_parameters_keep_float64_accuracy(case: Case, cpp: Any) -> None:
    assert_matches_python(case, cpp["params"], 1e-10)


@each(LBFGS)
def test_lbfgs_steps_as_in_python(case: Case, cpp: Any) -> None:
    assert_matches_python(case, cpp["params"], 1e-6)


@each(NARROW)
def test_16_bit_parameters_step_as_in_python(case: Case, cpp: Any) -> None:
    # Python's plain step rounds after each operation, and a fused one only at the end.
    assert_matches_python(case, cpp["params"], 0.25)


@each(MIXED)
def test_autocast_trains_as_in_python(case: Case, cpp: Any) -> None:
    assert_matches_python(case, cpp["params"], tolerance(case))
    exact = PythonRun(replace(case, precision="fp32")).train(range(STEPS))
    assert not torch.allclose(cpp["params"][0], exact.params[0], rtol=0, atol=1e-6)


@each(OVERFLOWING)
def test_scales_and_skips_equal_those_of_grad_scaler(case: Case, tmp_path: Path) -> None:
    (cpp,) = run_cpp([case], tmp_path)  # Alone, since an error here would end the shared process.
    python = assert_matches_python(case, cpp["params"], tolerance(case))
    assert all(python.skipped[step] for step in case.overflows)
    assert cpp["scales"] == python.scales
    assert cpp["skipped"] == python.skipped
    assert cpp["state"]["loss_scaler"] == python.scaler.state_dict()


@each(CLIPPED)
def test_clipping_acts_on_unscaled_gradients(case: Case, cpp: Any) -> None:
    assert_matches_python(case, cpp["params"], tolerance(case))
    with pytest.raises(AssertionError):
        assert_matches_python(replace(case, clip_norm=0, clip_value=0), cpp["params"], 0.05)


@each(ACCUMULATED)
def test_accumulated_gradients_add_up(case: Case, cpp: Any) -> None:
    assert_matches_python(case, cpp["params"], tolerance(case))


@each(CPP_FIRST)
def test_python_finishes_a_run_that_cpp_began(case: Case, cpp: Any) -> None:
    second_half = PythonRun(case).take_over(cpp).train(range(STEPS // 2, STEPS))
    unbroken = assert_matches_python(case, second_half.params, tolerance(case))
    assert second_half.scales == unbroken.scales[STEPS // 2 :]


@each(CPP_LAST)
def test_cpp_finishes_a_run_that_python_began(case: Case, cpp: Any) -> None:
    unbroken = assert_matches_python(case, cpp["params"], tolerance(case))
    assert cpp["scales"] == unbroken.scales[STEPS // 2 :]
