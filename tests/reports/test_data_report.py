import base64
import html
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fieldguide.data.audit import Audit
from fieldguide.data.findings import Finding, FindingCode
from fieldguide.reports.data_report import inspect_data
from fieldguide.terminal import console


@pytest.fixture
def page(tmp_path):
    return tmp_path / "out" / "inspect.html"


def read_previews(page):
    """The pixels and caption of the unchanged image and of each augmented one."""
    block = re.search('<section id="input">.*?</section>', page.read_text("utf-8"), re.DOTALL)[0]
    return [
        (np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))), html.unescape(caption))
        for data, caption in re.findall('base64,(.*?)".*?<figcaption>(.*?)</figcaption>', block)
    ]


def test_the_summary_counts_and_names_what_was_found(make_dataset, page):
    dataset = make_dataset(3, train=5, val=2, test=3)
    inspection = inspect_data(dataset, [], 0, page)
    assert inspection.counts["$x_1$"] == {"train": 5, "val": 2, "test": 3}
    assert inspection.counts["class 2"] == {"train": 5, "val": 0, "test": 0}
    assert (inspection.sizes.total(), inspection.baseline.accuracy) == (25, 0.5)
    with console.capture() as printed:
        console.print(inspection)
    for text in (
        "25 images in 3 classes",
        "from 10 × 20 to 34 × 20 pixels, with a median of 22 × 20",
        f"{dataset.paths[0]} (<b>a&b</b>) = {dataset.paths[-1]} (class 2)",
        "<script>bad.jpg: it is <u>truncated</u>",
        str(page),
    ):
        assert text in printed.get()


def test_conflict_finding_is_omitted_by_its_code(make_dataset, page):
    findings = [Finding(FindingCode.CONFLICTING_LABELS, "A"), Finding(FindingCode.LAYOUT, "B")]
    dataset = replace(make_dataset(), audit=Audit(findings=findings))
    assert inspect_data(dataset, [], 0, page).messages == ["B"]


def test_samples_are_training_images_of_their_own_class(make_dataset, page):
    dataset = make_dataset(3, train=10)
    inspect_data(dataset, [], 0, page)
    strips = re.findall('<div class="strip">(.*)', page.read_text("utf-8"))
    assert len(strips) == 3
    for label, strip in enumerate(strips):
        rows = {dataset.paths.index(html.unescape(p)) for p in re.findall('alt="(.*?)"', strip)}
        assert len(rows) == 8
        assert rows <= set(dataset.split_indices["train"]) & set(
            np.flatnonzero(dataset.labels == label)
        )


def test_without_steps_it_shows_the_input_and_how_to_preview(make_dataset, page):
    dataset = make_dataset(val=0, test=0)
    inspect_data(dataset, [], 0, page)
    ((pixels, _),) = read_previews(page)
    assert any((pixels == image).all() for image in dataset.pixels)
    assert "augment=standard" in page.read_text("utf-8")


def test_preview_is_one_image_under_reproducible_augmentation(make_dataset, page):
    dataset = make_dataset(channels=1)
    inspect_data(dataset, [{"flip": "horizontal"}], 0, page)
    first = page.read_bytes()
    original, *previews = (pixels for pixels, _ in read_previews(page))
    assert {preview.tobytes() for preview in previews} == {
        original.tobytes(),
        original[:, ::-1].tobytes(),
    }
    inspect_data(dataset, [{"flip": "horizontal"}], 0, page)
    assert page.read_bytes() == first


def test_mixup_caption_matches_the_pixels(make_dataset, page):
    dataset = make_dataset()
    black_or_white = np.zeros_like(dataset.pixels) + 255 * dataset.labels[:, None, None, None]
    inspect_data(replace(dataset, pixels=black_or_white.astype(np.uint8)), [{"mixup": 4}], 0, page)
    previews = read_previews(page)[1:]
    for pixels, caption in previews:
        white = re.search(r"(\d+)% \$x_1\$", caption)
        assert (int(white[1]) if white else 0) == pytest.approx(pixels.mean() / 2.55, abs=1)
    assert any("," in caption for _, caption in previews)
