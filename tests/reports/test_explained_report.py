import html
import io
import re

import pytest
from PIL import Image
from tiny import TINY_CNN, write_shapes

import fieldguide


@pytest.mark.slow
def test_report_explains_predictions_without_the_data(tmp_path):
    data = write_shapes(tmp_path / "shapes")
    overrides = (*TINY_CNN, "data.size=40", "trainer.max_epochs=1")
    run = fieldguide.train(data, *overrides, out=tmp_path / "run")
    assert '<section id="explanations">' not in run.report_file.read_text("utf-8")
    data.rename(tmp_path / "gone")

    result = fieldguide.report(run, explain=3, method="gradcam")
    shown = re.findall('alt="Explanation of (.*?)"', html.unescape(result.page.read_text("utf-8")))
    recorded = {prediction.path: prediction for prediction in run.read_predictions()}
    assert tuple(shown) == result.explained
    assert {recorded[path].label for path in shown} == {"disc", "square", "stripe"}
    images = [Image.open(io.BytesIO(run.read_thumbnails()[path])) for path in shown]
    explanations = fieldguide.explain(run, *images, method="gradcam")
    assert [each.evidence[0].probability for each in explanations] == pytest.approx(
        [recorded[path].confidence for path in shown], abs=0.01
    )
