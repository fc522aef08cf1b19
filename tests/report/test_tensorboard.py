"""Event logs against TensorBoard's reader."""

from pathlib import Path

import numpy
import pytest
from files import scenario
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


def scalars(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """By the class that TensorBoard's server uses."""
    log = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in log.Tensors(tag)]
        for tag in log.Tags()["tensors"]
    }


def losses(steps: range) -> list[tuple[int, float]]:
    return [(step, float(numpy.float32(1 / (step + 1)))) for step in steps]


def test_tensorboard_reads_every_value_and_a_utf8_tag(tmp_path: Path) -> None:
    tag = "précision/損失 " * 12  # Its length takes two bytes.
    scenario("events", dir=tmp_path / "new" / "run", from_=0, to=300, name=tag)
    expected = {"loss": losses(range(300)), tag: [(step, step) for step in range(300)]}
    assert scalars(tmp_path / "new" / "run") == expected


@pytest.mark.parametrize("resumed_at", [20, 12])
@pytest.mark.parametrize("first_names_no_step", [0, 1])
def test_resumed_log_has_each_step_once(
    tmp_path: Path, resumed_at: int, first_names_no_step: int
) -> None:
    scenario("events", dir=tmp_path, from_=0, to=20, append=first_names_no_step)
    scenario("events", dir=tmp_path, from_=resumed_at, to=30)
    assert scalars(tmp_path)["loss"] == losses(range(30))


def test_a_log_without_a_first_step_drops_nothing(tmp_path: Path) -> None:
    scenario("events", dir=tmp_path, from_=0, to=20, append=1)
    scenario("events", dir=tmp_path, from_=20, to=30, append=1)
    scenario("events", dir=tmp_path, from_=30, to=40, append=1)
    assert scalars(tmp_path)["loss"] == losses(range(40))


def test_steps_past_32_bits_are_kept(tmp_path: Path) -> None:
    scenario("events", dir=tmp_path, from_=2**40, to=2**40 + 2)
    assert scalars(tmp_path)["loss"] == losses(range(2**40, 2**40 + 2))
