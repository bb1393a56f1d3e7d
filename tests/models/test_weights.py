import json
import os
import pickle
import subprocess
import sys
import threading
from argparse import Namespace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fieldguide import UserError
from fieldguide.data.images.spec import ImageSpec
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.models.serialization import load_classifier, save_classifier
from fieldguide.tasks.features import FeatureExtractor

MODEL_ARGS = {"act_layer": "relu", "num_heads": 4, "depth": 2, "global_pool": "avg", "img_size": 32}
COMMIT = "0" * 40


def build_classifier(backbone, weights_file=None, size=32, **options):
    network = {"_target_": "fieldguide.models.Backbone", "backbone": backbone, **options}
    network["weights_file"] = weights_file and str(weights_file)
    return Classifier.from_card(
        ModelCard(classes=("a", "b"), image=ImageSpec(size=size), network=network)
    )


def assert_same_features(classifier, reference):
    images = torch.rand(2, 3, 32, 32)
    expected = reference.eval().forward_features(images)
    actual = classifier.network.encoder.forward_features(images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def write_model_directory(directory, mean=0.3, **model_args):
    model_args = MODEL_ARGS | model_args
    model = timm.create_model("test_vit", **model_args)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"input_size": [3, 32, 32], "fixed_input_size": True, "mean": [mean] * 3}
    document = {"architecture": "test_vit", "model_args": model_args, "pretrained_cfg": config}
    (directory / "config.json").write_text(json.dumps(document))
    return model


def create_hub_snapshot(cache, repository):
    directory = cache / f"models--{repository.replace('/', '--')}"
    (directory / "refs").mkdir(parents=True)
    (directory / "refs" / "main").write_text(COMMIT)
    (directory / "snapshots" / COMMIT).mkdir(parents=True)
    return directory / "snapshots" / COMMIT


@pytest.fixture(params=["local-dir", "hf-hub"])
def external_backbone(request, tmp_path, monkeypatch):
    """The name of a backbone with `model_args`, its directory, and the model saved there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    directory = create_hub_snapshot(tmp_path / "hub", "lab/encoder")
    name = "hf-hub:lab/encoder" if request.param == "hf-hub" else f"local-dir:{directory}"
    return name, directory, write_model_directory(directory)


def get_cache_directory(classifier):
    dataset = SimpleNamespace(spec=classifier.card.image)
    return FeatureExtractor(classifier, dataset, "32-true").store.path


def add_prefix(state_dict, prefix):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


WRITERS = {
    "model.safetensors": save_file,
    "no_suffix": save_file,
    "parallel.safetensors": lambda state, path: save_file(add_prefix(state, "module."), path),
    "pytorch_model.bin": torch.save,
    "legacy.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.pt": lambda state, path: torch.save({"model": state, "epoch": 3}, path),
    "last.pth.tar": lambda state, path: torch.save(
        {"state_dict": add_prefix(state, "module."), "args": Namespace(lr=0.1)}, path
    ),
}


@pytest.mark.parametrize("filename", WRITERS)
def test_common_file_formats_load_completely(filename, tmp_path):
    reference = timm.create_model("test_resnet", num_classes=7)
    WRITERS[filename](reference.state_dict(), tmp_path / filename)
    assert_same_features(build_classifier("test_resnet", tmp_path / filename), reference)


def test_position_embedding_is_resampled_as_timm_does(tmp_path):
    path = tmp_path / "weights.safetensors"
    save_file(timm.create_model("test_vit", img_size=64).state_dict(), path)
    reference = timm.create_model(
        "test_vit", pretrained=True, pretrained_cfg_overlay={"file": str(path)}, img_size=32
    )
    assert_same_features(build_classifier("test_vit", path), reference)


@pytest.mark.parametrize(
    ("create_weights", "message"),
    [
        (lambda: timm.create_model("test_resnet").state_dict(), r"missing \(cls_token"),
        (lambda: timm.create_model("test_vit", depth=5).state_dict(), r"missing \(blocks\.5"),
        (lambda: timm.create_model("test_vit", depth=7).state_dict(), r"unexpected \(blocks\.6"),
        (lambda: timm.create_model("test_vit", embed_dim=32).state_dict(), "size mismatch for"),
        (lambda: add_prefix(timm.create_model("test_vit").state_dict(), "net."), "net.cls_token"),
        (lambda: {"pos_embed": 3}, "does not match test_vit"),
        (dict, "contains no tensors"),
        (lambda: [1, 2], "is damaged"),
    ],
)
def test_mismatched_weights_are_named(create_weights, message, tmp_path):
    torch.save(create_weights(), tmp_path / "weights.pth")
    with pytest.raises(UserError, match=message):
        build_classifier("test_vit", tmp_path / "weights.pth")


@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin", "legacy.pth"])
@pytest.mark.parametrize("length", [0, 20, -100])
def test_truncated_weights_file_is_a_user_error(filename, length, tmp_path):
    path = tmp_path / filename
    WRITERS[filename](timm.create_model("test_resnet").state_dict(), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="is damaged"):
        build_classifier("test_resnet", path)


@pytest.mark.parametrize("filename", ["absent.pth", "."])
def test_missing_weights_file_is_a_user_error(filename, tmp_path):
    with pytest.raises(UserError, match=r"Cannot read model\.weights_file="):
        build_classifier("test_resnet", tmp_path / filename)


def test_pickled_code_is_not_executed(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"state_dict": DirectoryCreator()}, tmp_path / "zip.pth")
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(DirectoryCreator()))
    for filename in ("zip.pth", "plain.pth"):
        with pytest.raises(UserError, match="only tensors"):
            build_classifier("test_resnet", tmp_path / filename)
    assert not (tmp_path / "created").exists()


def test_weights_file_conflicts_with_random_weights(tmp_path):
    with pytest.raises(UserError, match=r"conflicts with model\.pretrained=false"):
        build_classifier("test_resnet", tmp_path / "weights.pth", pretrained=False)


def test_weights_file_replaces_the_weights_of_an_external_backbone(external_backbone, tmp_path):
    reference = write_model_directory(tmp_path / "other")
    classifier = build_classifier(external_backbone[0], tmp_path / "other" / "model.safetensors")
    assert_same_features(classifier, reference)


def test_mismatched_weights_of_an_external_backbone_are_named(external_backbone):
    name, directory, reference = external_backbone
    save_file(add_prefix(reference.state_dict(), "net."), directory / "model.safetensors")
    with pytest.raises(UserError, match=r"missing \(cls_token"):
        build_classifier(name)


@pytest.mark.parametrize("use_weights_file", [True, False])
def test_cache_keys_follow_the_content_of_the_weights(use_weights_file, tmp_path):
    weights_file = tmp_path / "model.safetensors" if use_weights_file else None
    cache_directories = set()
    for _ in range(2):
        reference = write_model_directory(tmp_path)
        os.utime(tmp_path / "model.safetensors", (0, 0))
        classifier = build_classifier(f"local-dir:{tmp_path}", weights_file)
        assert_same_features(classifier, reference)
        cache_directories.add(get_cache_directory(classifier))
    assert len(cache_directories) == 2


def test_cache_keys_follow_the_config_of_an_external_backbone(tmp_path):
    cache_directories = []
    for change in ({}, {}, {"act_layer": "gelu"}, {"mean": 0.6}):
        torch.manual_seed(0)
        write_model_directory(tmp_path, **change)
        cache_directories.append(get_cache_directory(build_classifier(f"local-dir:{tmp_path}")))
    assert cache_directories[0] == cache_directories[1]
    assert len(set(cache_directories)) == 3


@pytest.mark.parametrize("size", [32, 48])
def test_external_backbone_is_saved_with_its_model_args(external_backbone, size, tmp_path):
    name, directory, reference = external_backbone
    assert_same_features(build_classifier(name), reference)
    classifier, path = build_classifier(name, size=size).eval(), tmp_path / "saved"
    images = torch.rand(2, 3, size, size)
    expected = classifier(images)
    (directory / "config.json").unlink()
    for _ in range(2):
        save_classifier(classifier, path)
        classifier = load_classifier(path)
        assert torch.equal(classifier(images), expected)
    assert str(directory).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("section", "change"),
    [
        ("model_args", {"checkpoint_path": "weights.pth"}),
        ("model_args", {"pretrained": True}),
        ("model_args", {"pretrained_cfg_overlay": {"file": "weights.pth"}}),
        ("model_args", {"act_layer": {"_target_": "builtins.float"}}),
        ("pretrained_cfg", {"file": "weights.pth"}),
        ("pretrained_cfg", {"hf_hub_id": "lab/encoder"}),
    ],
)
def test_saved_timm_config_cannot_load_anything(section, change, tmp_path, monkeypatch):
    write_model_directory(tmp_path)
    path = tmp_path / "saved"
    save_classifier(build_classifier(f"local-dir:{tmp_path}"), path)
    with safe_open(path, "pt") as file:
        card = json.loads(file.metadata()["fieldguide"])
    card["network"]["timm_config"][section] |= change
    save_file(load_file(path), tmp_path / "changed", metadata={"fieldguide": json.dumps(card)})
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("timm was called"))
    with pytest.raises(UserError):
        load_classifier(tmp_path / "changed")


@pytest.mark.parametrize("content", [None, "{", "{}", '{"architecture": "no_such_model"}'])
def test_invalid_model_directory_is_a_user_error(content, tmp_path):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(UserError, match=r"Cannot read the config\.json"):
        build_classifier(f"local-dir:{tmp_path}")


BUILD_BACKBONES = """
import sys
from fieldguide import UserError
from fieldguide.models import Backbone

for name in sys.argv[1:]:
    try:
        Backbone(name, 2, 32)
    except UserError:
        print(name)
"""


@pytest.mark.slow
def test_only_uncached_weights_cause_a_request(tmp_path):
    write_model_directory(create_hub_snapshot(tmp_path, "lab/encoder"))
    snapshot = create_hub_snapshot(tmp_path, "timm/test_resnet.r160_in1k")
    save_file(timm.create_model("test_resnet").state_dict(), snapshot / "model.safetensors")
    requested_paths = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    def build_backbones(*names):
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "5",
            "HF_HUB_DOWNLOAD_TIMEOUT": "5",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", BUILD_BACKBONES, *names]
        return subprocess.check_output(command, env=environment, text=True).split()

    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            failed_names = build_backbones("test_resnet", "hf-hub:lab/encoder", "test_vit")
        finally:
            server.shutdown()
    assert failed_names == ["test_vit"]
    repositories = {path.split("/resolve/")[0] for path in requested_paths if "/resolve/" in path}
    assert repositories == {"/timm/test_vit.r160_in1k"}
