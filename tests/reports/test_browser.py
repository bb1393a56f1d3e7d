import shutil

import pytest
from playwright.sync_api import sync_playwright

from fieldguide.reports.data_report import inspect_data
from fieldguide.reports.run_report import write_report

CHROMIUM = shutil.which("chromium")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser):
    """Open a file on a phone-sized screen, and check what must hold on every page."""
    page, problems, requests = browser.new_page(viewport={"width": 375, "height": 700}), [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))

    def open_file(path):
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert page.locator("h1").text_content() == "<i>data"
        return page

    yield open_file
    page.close()
    assert problems == []


def get_column(table, number):
    return table.locator(f"tbody td:nth-child({number})").all_text_contents()


@pytest.mark.parametrize("classes", [2, 100])
def test_the_run_report(open_page, make_dataset, make_run, classes):
    dataset = make_dataset(classes)
    run = make_run(dataset)
    page = open_page(write_report(run, run.metrics()))
    names = page.locator(".matrix svg text").all_text_contents()
    assert all(names.count(name) == 2 for name in dataset.classes)

    table = page.locator("#per-class")
    table.get_by_role("button", name="Class").click()
    assert get_column(table, 1) == ["<b>a&b</b>", "$x_1$", *dataset.classes[2:]]
    accuracies = sorted(row.accuracy for row in run.read_per_class() if row.support)
    for expected in accuracies, accuracies[::-1]:
        table.get_by_role("button", name="Accuracy").click()
        unscored = ["unscored"] * (classes - len(accuracies))
        assert get_column(table, 3) == [f"{accuracy:.1%}" for accuracy in expected] + unscored

    error_count = sum(
        prediction.label != prediction.predicted for prediction in run.read_predictions()
    )
    assert page.locator("#errors .card:visible").count() == min(12, error_count)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("#errors .card:visible").count() == error_count


@pytest.mark.parametrize("classes", [2, 100])
def test_the_inspect_page(open_page, make_dataset, tmp_path, classes):
    dataset = make_dataset(classes)
    page = open_page(inspect_data(dataset, [], 0, tmp_path / "inspect.html").page)
    assert page.locator(".sample b").all_text_contents() == list(dataset.classes)
    assert page.locator("#conflicts b").all_text_contents() == ["<b>a&b</b>", dataset.classes[-1]]
    assert page.locator("#duplicates img").count() == 2
    assert get_column(page.locator("#skipped"), 2) == ["it is <u>truncated</u>"]
    table = page.locator("#counts")
    table.get_by_role("button", name="Test").click()
    assert get_column(table, 4)[0] == ("0" if classes > 2 else "4")
