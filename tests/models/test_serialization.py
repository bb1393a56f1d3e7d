import json

import pytest
from safetensors.torch import load_file, save_file

from fieldguide import UserError
from fieldguide.data.images.spec import ImageSpec
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.models.serialization import load_classifier, save_classifier

NETWORK = {"_target_": "fieldguide.models.LayerStack", "layers": [{"conv": 2}, "relu"]}
CARD = ModelCard(classes=("a", "b"), image=ImageSpec(size=8), network=NETWORK)


@pytest.fixture
def model_file(tmp_path):
    save_classifier(Classifier.from_card(CARD), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_truncated_model_file_is_a_user_error(model_file, length):
    model_file.write_bytes(model_file.read_bytes()[:length])
    with pytest.raises(UserError, match="damaged"):
        load_classifier(model_file)


def test_bit_flips_in_the_header_raise_only_user_errors(model_file, tmp_path):
    content, error_count = model_file.read_bytes(), 0
    header_length = 8 + int.from_bytes(content[:8], "little")
    for index in range(header_length):
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            load_classifier(tmp_path / "damaged")
        except UserError:
            error_count += 1
    assert error_count > 0.9 * header_length


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0},
        {"classes": []},
        {"image": {"size": -8}},
        {"image": {"size": 8, "channels": -1}},
        {"network": NETWORK | {"layers": "???"}},
        {"network": NETWORK | {"layers": [{"conv": -2}]}},
        {"network": NETWORK | {"layers": [7]}},
    ],
)
def test_invalid_model_card_is_reported_as_damage(model_file, change, tmp_path):
    metadata = {"fieldguide": json.dumps(CARD.model_dump() | change)}
    save_file(load_file(model_file), tmp_path / "changed", metadata=metadata)
    with pytest.raises(UserError, match="damaged"):
        load_classifier(tmp_path / "changed")
