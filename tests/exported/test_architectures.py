"""Published architectures, exported with dynamic shapes, against the models that they came from."""

import pytest
from architectures import IN_CI, assert_matches, export_architecture


@pytest.mark.parametrize("name", IN_CI)
def test_outputs_gradients_and_buffers_are_pythons(tmp_path, name):
    model, path = export_architecture(IN_CI[name], tmp_path / "model.pt2")
    assert_matches(IN_CI[name], model, path)


@pytest.mark.parametrize("name", ["ResNet", "Llama"])
def test_a_decomposed_program_is_the_same(tmp_path, name):
    model, path = export_architecture(IN_CI[name], tmp_path / "model.pt2", decompose=True)
    assert_matches(IN_CI[name], model, path, tolerance=1e-3)
