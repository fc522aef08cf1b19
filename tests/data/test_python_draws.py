"""Random draws against Python's."""

from pathlib import Path

import pytest
import torch
from files import assert_same, load, scenario


@pytest.mark.parametrize("seed", [0, 42, 2**32 - 1025])
def test_draws_equal_those_after_manual_seed(tmp_path: Path, seed: int) -> None:
    scenario("draws", seed=seed, out=tmp_path / "draws.pt")
    torch.manual_seed(seed)
    expected = {"rand": torch.rand(5), "randn": torch.randn(40), "randperm": torch.randperm(9)}
    assert_same(load(tmp_path / "draws.pt"), expected)


@pytest.mark.parametrize("seed", [-1, 2**32 - 1024])
def test_seed_out_of_range_is_refused(tmp_path: Path, seed: int) -> None:
    assert "seed" in scenario("draws", status=1, seed=seed, out=tmp_path / "draws.pt").err
