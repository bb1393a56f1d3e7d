import csv
import io
import itertools
import shutil

import numpy as np
import pytest
import torch
from lime.lime_image import LimeImageExplainer
from PIL import ExifTags, Image
from sklearn.linear_model import Ridge
from sklearn.metrics import pairwise_distances
from tiny import replace_classifier
from torch import nn

import fieldguide
from fieldguide import UserError, explain
from fieldguide.data.images.decode import Box, load_pixels
from fieldguide.data.images.spec import ImageSpec
from fieldguide.explanations.drawing import project_onto_image
from fieldguide.explanations.gradcam import compute_grad_cam
from fieldguide.explanations.lime import LimeConfig, _fit_ridge, fit_lime
from fieldguide.inference.predictor import Predictor
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.models.serialization import load_classifier
from fieldguide.runs.directory import RunDirectory
from fieldguide.terminal import console

IMAGE_SIZE, PATCH_SIZE = 32, 9
CORNERS = [(3, 3), (20, 4), (5, 19), (19, 20)]
BACKBONE = ("model.pretrained=false", "model=finetune", "model.lr_scale=1", "model.frozen_epochs=0")
MODELS = {
    "cnn": ("model=cnn", "model.layers=[{conv:8},relu,max_pool,{conv:8},relu,global_pool]"),
    "dense_cnn": ("model=cnn", "model.layers=[{conv:8},relu,max_pool,{dense:16},relu]"),
    "vit": (*BACKBONE, "model.backbone=test_vit", "data.size=64", "optimizer.lr=0.001"),
    "frozen": ("model.pretrained=false", "model.backbone=test_resnet", "data.size=128"),
}


def create_image(rng, corner=None):
    """Return smooth gray noise, with a uniform red patch at `corner`."""
    noise = Image.fromarray(rng.integers(40, 200, (6, 6), np.uint8)).resize(
        (IMAGE_SIZE, IMAGE_SIZE)
    )
    image = noise.convert("RGB")
    if corner is not None:
        image.paste((230, 30, 30), (*corner, corner[0] + PATCH_SIZE, corner[1] + PATCH_SIZE))
    return image


@pytest.fixture(scope="module")
def patch_run(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("patches"), np.random.default_rng(0)
    for name, number in itertools.product(("patch", "plain"), range(40)):
        corner = rng.integers(0, IMAGE_SIZE - PATCH_SIZE, 2).tolist() if name == "patch" else None
        (root / "data" / name).mkdir(parents=True, exist_ok=True)
        create_image(rng, corner).save(root / "data" / name / f"{number}.png")
    common = (f"data.size={IMAGE_SIZE}", "data.batch_size=8", "augment=none", "optimizer.lr=0.01")

    def get_run(model):
        if not (root / model).exists():
            epochs = f"trainer.max_epochs={1 if model == 'frozen' else 8}"
            fieldguide.train(root / "data", *common, epochs, *MODELS[model], out=root / model)
        return root / model

    return get_run


def locate_peak(explanation):
    """Return the centroid of the heat map's maximum, as fractions of the image's size."""
    size = explanation.image.size
    heatmap = project_onto_image(explanation.evidence[0].heatmap, explanation.box, size, 0)
    return np.argwhere(heatmap == heatmap.max()).mean(0)[::-1] / size


@pytest.mark.parametrize("method", ["lime", "gradcam"])
@pytest.mark.parametrize(
    "model", ["cnn", "dense_cnn", "frozen", pytest.param("vit", marks=pytest.mark.slow)]
)
def test_the_heatmap_peaks_at_the_discriminative_patch(model, method, patch_run):
    rng = np.random.default_rng(1)
    images = [create_image(rng, corner) for corner in CORNERS]
    options = {"method": method, "samples": 60, "superpixels": 16}
    for result, corner in zip(explain(patch_run(model), images, **options), CORNERS, strict=True):
        assert result.evidence[0].label == "patch"
        # Grad-CAM is no finer than its feature map, which in a ResNet has a cell for 32 pixels.
        cell = (
            {"vit": 16 / 64, "frozen": 32 / 128}.get(model, 0) * IMAGE_SIZE * (method == "gradcam")
        )
        distance = abs(locate_peak(result) * IMAGE_SIZE - np.add(corner, PATCH_SIZE / 2)).max()
        assert distance <= PATCH_SIZE / 2 + cell / 4


@pytest.mark.parametrize("method", ["lime", "gradcam"])
@pytest.mark.parametrize("resize", ["squash", "pad", "crop"])
def test_the_heatmap_aligns_with_the_upright_original(resize, method, patch_run, tmp_path):
    run = RunDirectory(shutil.copytree(patch_run("cnn"), tmp_path / "run"))
    classifier = load_classifier(run.model_file)
    spec = classifier.card.image.model_copy(update={"resize": resize})
    classifier.card = classifier.card.model_copy(update={"image": spec})
    replace_classifier(run, classifier)
    upright = create_image(np.random.default_rng(2)).resize((160, 100))
    upright.paste((230, 30, 30), (90, 10, 120, 40))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=exif)
    (result,) = explain(run, tmp_path / "rotated.jpg", method=method, label="PATCH", samples=200)
    assert result.image.size == (480, 300)
    np.testing.assert_allclose(locate_peak(result) * (160, 100), (105, 25), atol=15)


@pytest.mark.parametrize(("hide", "color"), [("grey", 128), ("mean", None)])
def test_lime_matches_the_package_within_its_seed_variance(hide, color, cnn_run, new_shapes):
    predictor, image = fieldguide.load(cnn_run), Image.open(new_shapes / "square" / "0.png")
    image = image.resize((16, 16))
    options = {"hide": hide, "superpixels": 16, "samples": 500}
    actual = [explain(cnn_run, image, seed=seed, **options)[0].evidence[0] for seed in range(5)]
    label = predictor.classes.index(actual[0].label)

    def compute_reference_weights(seed):
        result = LimeImageExplainer(random_state=seed).explain_instance(
            load_pixels(image, predictor.spec),
            predictor.compute_probabilities,
            top_labels=1,
            hide_color=color,
            num_samples=500,
            batch_size=100,
            segmentation_fn=lambda _: actual[0].fit.segments,
        )
        return np.array([weight for _, weight in sorted(result.local_exp[label])])

    expected = [compute_reference_weights(seed) for seed in range(5)]
    between = np.mean([np.linalg.norm(a.fit.weights - b) for a in actual for b in expected])
    within = np.mean([np.linalg.norm(a - b) for a, b in itertools.combinations(expected, 2)])
    assert between < 1.25 * within < 0.5 * np.linalg.norm(expected[0])


def test_the_ridge_fit_matches_scikit_learn():
    rng = np.random.default_rng(0)
    masks, target = rng.random((200, 4)) < 0.5, rng.random(200)
    distances = pairwise_distances(masks * 1.0, np.ones((1, 4)), metric="cosine").ravel()
    sample_weights = np.sqrt(np.exp(-(distances**2) / 0.25**2))
    ridge = Ridge(alpha=1).fit(masks, target, sample_weights)
    expected = (*ridge.coef_, ridge.intercept_, ridge.score(masks, target, sample_weights))
    assert np.hstack(_fit_ridge(masks, target)) == pytest.approx(expected)
    assert _fit_ridge(masks, np.ones(200))[2] == 0


def test_lime_is_deterministic_by_seed_and_writes_nothing_without_out(
    run_copy, new_shapes, monkeypatch
):
    monkeypatch.chdir(run_copy)
    before, image = set(run_copy.path.rglob("*")), new_shapes / "disc" / "0.png"
    first, repeated, other = (
        explain(run_copy, image, seed=seed, samples=50)[0].evidence[0].fit.weights
        for seed in (3, 3, 4)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert set(run_copy.path.rglob("*")) == before


def test_images_with_equal_names_get_distinct_files(run_copy, new_shapes, tmp_path):
    classifier = load_classifier(run_copy.model_file)
    classifier.card = classifier.card.model_copy(update={"classes": (r"$\x$", "=b", "葉")})
    replace_classifier(run_copy, classifier)
    images = [new_shapes / name / "0.png" for name in ("disc", "square")]
    result = explain(run_copy, images, out=tmp_path / "out", top=5, features=3, samples=50)
    assert len(list((tmp_path / "out").iterdir())) == 4
    figure, weights = result[1].files
    assert Image.open(io.BytesIO(figure.read_bytes())).format == "PNG"
    rows = list(csv.DictReader(weights.read_text("utf-8").splitlines()))
    saved = {int(r["superpixel"]): float(r["weight"]) for r in rows if r["label"] == "'=b"}
    (evidence,) = (e for e in result[1].evidence if e.label == "=b")
    assert saved == dict(enumerate(evidence.fit.weights))
    assert sum(row["drawn"] == "1" for row in rows) == 3 * 3
    with console.capture() as printed:
        console.print(result)
    assert str(figure) in printed.get()


def test_an_mlp_has_lime_but_no_grad_cam(run_of_kind, new_shapes):
    image = new_shapes / "disc" / "0.png"
    assert explain(run_of_kind("mlp"), image, samples=50)[0].evidence[0].heatmap.any()
    with pytest.raises(UserError, match=r"MLP.*--method lime"):
        explain(run_of_kind("mlp"), image, method="gradcam")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "shap"}, "lime or gradcam"),
        ({"samples": 1}, "samples"),
        ({"top": 0}, "top"),
        ({"label": "disk"}, "Did you mean 'disc'"),
    ],
)
def test_invalid_options_are_named_in_the_error(options, message, cnn_run, new_shapes):
    with pytest.raises(UserError, match=message):
        explain(cnn_run, new_shapes, **options)


def test_nothing_is_written_for_a_bad_file_or_into_the_data(cnn_run, shapes, tmp_path):
    with pytest.raises(UserError, match=r"missing\.png"):
        explain(cnn_run, shapes / "disc" / "0.png", "missing.png", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="data directory"):
        explain(cnn_run, shapes / "disc" / "0.png", out=shapes / "disc")


class TupleNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, images):
        maps = self.conv(images)
        return maps.mean((2, 3)), maps


def test_a_network_that_also_returns_embeddings_is_explained():
    classifier = Classifier(TupleNetwork())
    classifier.card = ModelCard(classes=("a", "b"), image=ImageSpec(size=IMAGE_SIZE), network={})
    predictor = Predictor(classifier, torch.device("cpu"))
    pixels = np.array(create_image(np.random.default_rng(0), CORNERS[0]))
    box, config = Box(0, 0, IMAGE_SIZE, IMAGE_SIZE), LimeConfig(samples=50, superpixels=9)
    assert fit_lime(predictor, pixels, box, [0], config)[0].weights.any()
    assert np.max(compute_grad_cam(predictor, pixels, [0, 1])) == 1
