import io

import numpy as np
import pytest
from PIL import Image

from fieldguide.reports import findings


@pytest.mark.parametrize("channels", [1, 3])
def test_the_images_to_explain_come_first_and_are_lossless(make_dataset, make_run, channels):
    dataset = make_dataset(size=40, channels=channels)
    run = make_run(dataset)
    selected = findings.select_samples_to_explain(
        {"test": run.read_predictions()}, dataset.classes
    )[:2]
    assert [(p.label, p.predicted) for p in selected] == [(name, name) for name in dataset.classes]
    for prediction, (path, image) in zip(selected, run.read_thumbnails().items(), strict=False):
        pixels = np.atleast_3d(Image.open(io.BytesIO(image)))
        assert path == prediction.path
        assert (pixels == dataset.pixels[dataset.paths.index(path)]).all()


def test_large_thumbnails_stop_at_the_byte_limit_and_keep_their_size(make_dataset, make_run):
    run = make_run(make_dataset(test=100, size=224), error_rate=1)
    thumbnails, errors = run.read_thumbnails(), findings.find_errors(run.read_predictions())
    assert sum(map(len, thumbnails.values())) < 5e6
    assert errors[0].path in thumbnails
    assert errors[-2].path not in thumbnails or errors[-3].path not in thumbnails
    assert {Image.open(io.BytesIO(image)).size for image in thumbnails.values()} == {(224, 224)}
