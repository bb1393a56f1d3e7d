import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from fieldguide import UserError, export, load
from fieldguide.data.images.decode import load_pixels


@pytest.mark.parametrize(
    "kind",
    ["cnn", "mlp", *(pytest.param(k, marks=pytest.mark.slow) for k in ("pretrained", "finetune"))],
)
def test_onnx_runtime_gives_the_runs_probabilities(kind, run_of_kind, new_shapes, tmp_path, capfd):
    run = run_of_kind(kind)
    capfd.readouterr()
    result = export(run, tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [result.path]
    assert str(Path(torch.__file__).parent).encode() not in result.path.read_bytes()

    session, predictor = onnxruntime.InferenceSession(result), load(run)
    predictor.precision = "32-true"
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["disc", "square", "stripe"]
    assert (metadata["resize"], int(metadata["size"])) == (
        predictor.spec.resize,
        predictor.spec.size,
    )
    images = [Image.open(file) for file in sorted(new_shapes.glob("*/*"))]
    batch = np.stack([load_pixels(image, predictor.spec) for image in images])
    batch = batch.transpose(0, 3, 1, 2).astype(np.float32) / 255
    for count in (1, 7):
        (actual,) = session.run(["probabilities"], {"images": batch[:count]})
        np.testing.assert_allclose(actual, predictor.predict(images[:count]).probabilities, 0, 1e-4)


def test_a_model_that_fails_the_check_is_not_written(run_copy, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: [run(*a)[0] + 0.01])
    before = set(run_copy.path.iterdir())
    with pytest.raises(UserError, match=r"differ from torch's by 0\.01"):
        export(run_copy)
    assert set(run_copy.path.iterdir()) == before


def test_out_cannot_replace_the_weights(run_copy):
    with pytest.raises(UserError, match=r"\.onnx file"):
        export(run_copy, run_copy.model_file)


def test_a_missing_extra_is_named(cnn_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r'pip install "\.\[onnx\]"'):
        export(cnn_run)


def lower_size_threshold(monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)


def test_large_export_replaces_and_removes_its_own_weights_file(cnn_run, tmp_path, monkeypatch):
    path, weights_path = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    with monkeypatch.context() as patch:
        lower_size_threshold(patch)
        for _ in range(2):
            result = export(cnn_run, path)
            assert set(tmp_path.iterdir()) == {path, weights_path}
    assert result.weights_path == weights_path
    assert str(weights_path) in result.__rich__()
    images = np.zeros((1, 3, 16, 16), np.float32)
    assert onnxruntime.InferenceSession(path).run(None, {"images": images})[0].shape == (1, 3)
    assert export(cnn_run, path).weights_path is None
    assert list(tmp_path.iterdir()) == [path]


def test_export_preserves_an_unrelated_data_file(cnn_run, tmp_path, monkeypatch):
    path, unrelated_path = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    unrelated_path.write_text("measurements")
    previous_model = export(cnn_run, path).path.read_bytes()
    lower_size_threshold(monkeypatch)
    with pytest.raises(UserError, match=r"model\.onnx\.data, which exists"):
        export(cnn_run, path)
    assert set(tmp_path.iterdir()) == {path, unrelated_path}
    assert (path.read_bytes(), unrelated_path.read_text()) == (previous_model, "measurements")
