import csv
import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from tiny import replace_classifier

from fieldguide import UserError, load, predict
from fieldguide.inference.prediction import stream_predictions
from fieldguide.inference.predictor import Predictor
from fieldguide.models.classifier import Classifier
from fieldguide.models.serialization import load_classifier
from fieldguide.terminal import console


def change_card(run, **changes):
    classifier = load_classifier(run.model_file)
    classifier.card = classifier.card.model_copy(update=changes)
    replace_classifier(run, classifier)


@pytest.mark.parametrize("kind", ["cnn", "mlp", "pretrained", "finetune"])
def test_predict_matches_the_stored_predictions(kind, run_of_kind, shapes):
    run = run_of_kind(kind)
    records = run.read_predictions()
    predictions = predict(run, [shapes / record.path for record in records])
    tolerance = 1e-4 if load(run).precision == "32-true" else 2e-2
    np.testing.assert_allclose(predictions.probabilities, run.read_probabilities(), atol=tolerance)
    assert [a.predicted for a in predictions] == [v.predicted for v in records]


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("kind", ["cnn", "finetune"])
def test_concurrent_batches_match_single_images(kind, run_of_kind, shapes):
    files = sorted(shapes.glob("*/*.png"))[::2]
    files.insert(20, shapes / "missing.png")
    predictor = load(run_of_kind(kind))
    predictor.batch_size = 3
    predictions = predictor.predict(files, flip=True)
    assert [prediction.path for prediction in predictions] == list(map(str, files))
    unbatched = np.concatenate([predictor.predict(file, flip=True).probabilities for file in files])
    tolerance = 1e-5 if predictor.precision == "32-true" else 2e-2
    np.testing.assert_allclose(predictions.probabilities, unbatched, atol=tolerance)
    assert predictions.failed == 1


def test_every_form_of_an_image_gets_the_same_prediction(cnn_run, new_shapes, tmp_path):
    files = sorted((new_shapes / "disc").iterdir())
    archive = shutil.make_archive(tmp_path / "discs", "zip", new_shapes / "disc")
    arrays = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    predictor = load(cnn_run)
    expected = predictor.predict(files).probabilities
    for form in (new_shapes / "disc", archive, arrays, list(arrays), map(Image.open, files)):
        np.testing.assert_array_equal(predictor.predict(form).probabilities, expected)
    for one in (str(files[0]), arrays[0], Image.open(files[0])):
        np.testing.assert_allclose(predictor.predict(one).probabilities, expected[:1], atol=1e-2)
    assert predictor.predict([]).probabilities.shape == (0, 3)
    with pytest.raises(UserError, match="not Tensor"):
        predictor.predict(torch.zeros(3, 8, 8))


def test_a_refilled_array_is_read_before_it_changes(cnn_run):
    frames = np.random.default_rng(0).integers(0, 256, (30, 1, 1, 3), np.uint8)

    def generate_frames():
        buffer = np.empty((20, 20, 3), np.uint8)
        for frame in frames:
            buffer[:] = frame
            yield buffer

    predictor = load(cnn_run)
    assert predictor.predict(generate_frames()) == predictor.predict(frames)


def test_an_endless_stream_has_bounded_prefetch(cnn_run, new_shapes):
    predictor, counter = load(cnn_run), itertools.count()
    next(predictor.stream(new_shapes / "disc" / "0.png" for _ in counter))
    assert next(counter) <= 4 * predictor.batch_size


def test_unreadable_files_get_an_error_row_and_do_not_stop_the_rest(cnn_run, new_shapes, tmp_path):
    good = new_shapes / "disc" / "0.png"
    (tmp_path / "cut.png").write_bytes(good.read_bytes()[:200])
    (tmp_path / "broken.zip").write_bytes(b"PK")
    (tmp_path / "empty").mkdir()
    bad = [tmp_path / name for name in ("cut.png", "missing.png", "broken.zip", "empty")]
    summary = stream_predictions(cnn_run, *bad, good, out=tmp_path / "out.csv")
    assert (summary.classified, summary.failed) == (1, 4)
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert ",".join(header) == "path,predicted,confidence,p_disc,p_square,p_stripe,error"
    assert [row[0] for row in rows] == [str(path) for path in (*bad, good)]
    assert all(row[-1] and not any(row[1:-1]) for row in rows[:4])
    assert sum(map(float, rows[4][3:6])) == pytest.approx(1, abs=1e-5)
    assert predict(cnn_run, *bad, good).to_frame()["error"].notna().sum() == 4


def test_names_are_escaped_in_markup_and_csv(run_copy, new_shapes, tmp_path, monkeypatch):
    change_card(run_copy, classes=("[red]", "=1+1", ":smile:"))
    monkeypatch.chdir(tmp_path)
    shutil.copy(new_shapes / "disc" / "0.png", "=cmd.png")
    with console.capture() as printed:
        stream_predictions(run_copy, "=cmd.png")
        console.print(predict(run_copy, "=cmd.png", out="out.csv"))
    assert all(printed.get().count(name) == 2 for name in ("[red]", "=1+1", ":smile:"))
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("'=cmd.png,")


def test_out_never_replaces_a_runs_file_or_an_image(run_copy, new_shapes):
    before = run_copy.read_predictions()
    with pytest.raises(UserError, match="run's own files"):
        predict(run_copy, new_shapes, out=run_copy.path / "predictions.csv")
    with pytest.raises(UserError, match=r"\.csv file"):
        predict(run_copy, new_shapes, out=new_shapes / "disc" / "0.png")
    for _ in range(2):
        predict(run_copy, new_shapes, out=run_copy.path / "new.csv")
    assert run_copy.read_predictions() == before


def test_flip_averages_the_logits_of_an_image_and_its_mirror(run_copy, new_shapes):
    change_card(run_copy, precision="32-true")
    predictor = load(run_copy)
    image = Image.open(new_shapes / "stripe" / "1.png").resize((16, 16))
    both = predictor.predict([image, ImageOps.mirror(image)]).probabilities
    expected = np.sqrt(both.prod(0))
    averaged = predictor.predict(image, flip=True).probabilities[0]
    np.testing.assert_allclose(averaged, expected / expected.sum(), rtol=1e-4)
    assert not np.allclose(both[0], both[1], rtol=1e-3, atol=0)


@pytest.mark.parametrize(("native", "used"), [(True, "bf16-mixed"), (False, "32-true")])
def test_reduced_precision_only_where_it_is_native(native, used, cnn_run, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    card = load_classifier(cnn_run.model_file).card.model_copy(update={"precision": "bf16-mixed"})
    assert Predictor(Classifier.from_card(card), torch.device("cpu")).precision == used


def test_foreign_code_runs_only_with_trust(run_copy, new_shapes, tmp_path, monkeypatch):
    (tmp_path / "their_model.py").write_text("from fieldguide.models import LayerStack as Net")
    monkeypatch.syspath_prepend(tmp_path)
    expected = predict(run_copy, new_shapes)
    network = load_classifier(run_copy.model_file).card.network
    change_card(run_copy, network={**network, "_target_": "their_model.Net"})
    with pytest.raises(UserError, match="--trust"):
        predict(run_copy, new_shapes)
    assert "their_model" not in sys.modules
    assert predict(run_copy, new_shapes, trust=True) == expected
    del sys.modules["their_model"]


ISOLATED_SCRIPT = """
import json, sys

def reject_access(event, arguments):
    assert not event.startswith(("socket.connect", "socket.getaddrinfo", "pickle.")), event
    assert event != "open" or not str(arguments[0]).startswith(sys.argv[1]), arguments

sys.addaudithook(reject_access)
import fieldguide

print(json.dumps(fieldguide.predict("~/run", "~/leaf.png").probabilities.tolist()))
assert not {"lightning", "torchmetrics", "matplotlib"} & set(sys.modules)
"""


@pytest.mark.slow
def test_a_copied_run_predicts_without_data_cache_or_network(run_of_kind, shapes, tmp_path):
    run = shutil.copytree(run_of_kind("pretrained"), tmp_path / "run")
    image = shutil.copy(shapes / "disc" / "0.png", tmp_path / "leaf.png")
    process = subprocess.run(
        [sys.executable, "-c", ISOLATED_SCRIPT, str(shapes)],
        env={"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    np.testing.assert_allclose(
        json.loads(process.stdout), predict(run, image).probabilities, 0, 1e-2
    )
