"""Published architectures, exported with dynamic shapes, against the models that they came from."""

import pytest
from architectures import (
    IN_CI,
    TEXT,
    assert_matches,
    export_architecture,
    hugging_face,
    masked_text,
)
from programs import assert_like_python, call, do, run


@pytest.mark.parametrize("name", IN_CI)
def test_outputs_gradients_and_buffers_are_pythons(tmp_path, name):
    model, path = export_architecture(IN_CI[name], tmp_path / "model.pt2")
    assert_matches(IN_CI[name], model, path)


@pytest.mark.parametrize("name", ["ResNet", "Llama"])
def test_a_decomposed_program_is_the_same(tmp_path, name):
    model, path = export_architecture(IN_CI[name], tmp_path / "model.pt2", decompose=True)
    assert_matches(IN_CI[name], model, path, tolerance=1e-3)


@pytest.mark.parametrize("name", ["ResNet", "BERT"])
def test_our_exporter_records_both_modes_from_eval_mode(tmp_path, name):
    model, path = export_architecture(
        IN_CI[name], tmp_path / "model.pt2", training=False, ours=True
    )
    frozen = {"ResNet": "layer1", "BERT": "bert.encoder"}[name]
    step = call(**IN_CI[name].inputs(1))
    steps = [step, do("train"), step, do("eval", frozen), step]
    assert_like_python(model, path, *steps, tolerance=1e-5)


def test_a_classifier_whose_inputs_have_symbols_of_their_own_keeps_rows_apart(tmp_path):
    classifier = hugging_face("BertForSequenceClassification", masked_text, **TEXT)
    _, path = export_architecture(classifier, tmp_path / "model.pt2")
    assert run(path, do("eval"), do("rows")).steps[1] == ""
