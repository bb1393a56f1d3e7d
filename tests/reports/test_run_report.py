import html
import io
import re
import subprocess
import sys

import pytest
from PIL import Image
from statsmodels.stats.proportion import proportion_confint

from fieldguide.analysis.run_summary import describe_run
from fieldguide.errors import UserError
from fieldguide.reports.run_report import report, write_report
from fieldguide.terminal import console


def render_page(run):
    return write_report(run, run.metrics()).read_text("utf-8")


def get_section(page, name):
    return re.search(f'<section id="{name}">.*?</section>', page, re.DOTALL)[0]


def find_listed_paths(markup):
    return [html.unescape(path) for path in re.findall('class="path">([^<]+)<', markup)]


def test_result_has_its_interval_the_baseline_and_the_command(make_dataset, make_run):
    run = make_run(make_dataset(test=20))
    correct = sum(p.label == p.predicted for p in run.read_predictions())
    low, high = proportion_confint(correct, 40, method="wilson")
    text = html.unescape(render_page(run))
    assert f"named {correct} of 40 unseen images" in text
    assert f"{low:.1%} to {high:.1%}" in text
    assert "always answer “<b>a&b</b>”</span><b>50.0%" in text
    assert "fieldguide train 'my <data>' seed=1" in text


def test_report_and_summary_use_the_group_as_the_unit(make_dataset, make_run):
    run = make_run(make_dataset(train=10, val=10, test=100, group_size=10), error_rate=0)
    overall, per_class = (proportion_confint(n, n, method="wilson")[0] for n in (20, 10))
    page = render_page(run)
    assert "named 200 of 200 unseen images from 20 groups" in page
    assert f"{overall:.1%} to 100.0%" in page
    assert get_section(page, "classes").count(f'title="{per_class:.1%} to 100.0%"') == 2
    assert f"on 200 images from 20 groups (95% interval {overall:.1%} to" in describe_run(run)


@pytest.mark.parametrize(("error_rate", "warned"), [(0.5, True), (0, False)])
def test_result_near_the_baseline_gets_a_warning(make_dataset, make_run, error_rate, warned):
    page = render_page(make_run(make_dataset(test=20), error_rate=error_rate))
    assert ("do not show that the model is better" in page) == warned


def test_names_stay_text(make_dataset, make_run):
    page = render_page(make_run(make_dataset()))
    assert "&lt;b&gt;a&amp;b&lt;/b&gt;" in page
    assert not re.search("<b>a&|<i>data|<script>bad|<u>|<data>", page)


def test_each_error_is_beside_an_exemplar_of_its_predicted_class(make_dataset, make_run):
    run = make_run(make_dataset(5))
    training = {p.path: p.label for p in run.read_predictions("train")}
    errors = {p.path: p for p in run.read_predictions() if p.label != p.predicted}
    shown = [
        html.unescape(p) for p in re.findall('alt="(.*?)"', get_section(render_page(run), "errors"))
    ]
    assert shown[::2] == sorted(errors, key=lambda path: -errors[path].confidence) != []
    assert [training[p] for p in shown[1::2]] == [errors[p].predicted for p in shown[::2]]


@pytest.mark.slow
def test_page_of_1000_classes_is_bounded_and_lists_every_error(make_dataset, make_run):
    run = make_run(make_dataset(1000, train=1, val=0, test=1, size=8), error_rate=0.7)
    errors = sorted(
        (p for p in run.read_predictions() if p.label != p.predicted), key=lambda p: -p.confidence
    )
    page = render_page(run)
    markup = get_section(page, "errors").partition("List every test image")[0]
    assert find_listed_paths(markup) == [p.path for p in errors]
    assert markup.count("<img") < 2 * len(errors)
    assert "Of the 1,000 classes, these are the 60" in page
    assert get_section(page, "classes").count("unscored") == 1
    assert len(page) < 4e6


def test_suspected_label_errors_come_from_training_and_validation(make_dataset, make_run):
    run = make_run(make_dataset(4))
    seen = run.read_predictions("train") + run.read_predictions("val")
    expected = {p.path for p in seen if p.label != p.predicted and p.confidence >= 0.7}
    conflicts, _, label_errors = get_section(render_page(run), "labels").partition("Likely wrong")
    assert set(find_listed_paths(label_errors)) == expected != set()
    assert find_listed_paths(conflicts) == [file.path for file in run.read_audit().conflicts[0]]


def test_a_run_without_held_out_images_says_so(make_dataset, make_run):
    result = report(make_run(make_dataset(val=0, test=0)))
    assert "Not tested" in result.page.read_text("utf-8")
    assert {figure.stem for figure in result.figures} == {"accuracy", "loss"}


@pytest.mark.slow
def test_report_rebuilds_the_page_and_saves_the_figures(make_dataset, make_run):
    run = make_run(make_dataset(3))
    result = report(str(run.path))
    assert result.page.read_text("utf-8") == render_page(run)
    assert set(result.figures) == set(run.figures_directory.glob("[!.]*"))
    for name in "accuracy", "loss", "per_class", "class_spread", "confusion", "reliability":
        pdf = (run.figures_directory / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF")
        assert b"/Type3" not in pdf
        assert (
            Image.open(io.BytesIO((run.figures_directory / f"{name}.png").read_bytes())).width > 900
        )
    with console.capture() as printed:
        console.print(result)
    assert str(run.report_file) in printed.get()


def test_bad_requests_are_refused(tmp_path):
    with pytest.raises(UserError, match="not a run"):
        report(tmp_path)
    with pytest.raises(UserError, match="at least 0"):
        report(tmp_path, explain=-1)


@pytest.mark.slow
def test_pages_do_not_import_torch(make_dataset, make_run):
    script = """
import sys
from fieldguide.reports import data_report, run_report
from fieldguide.runs.directory import RunDirectory
run = RunDirectory.open(sys.argv[1])
run_report.write_report(run, run.metrics())
assert "torch" not in sys.modules
"""
    run = make_run(make_dataset())
    subprocess.run([sys.executable, "-c", script, run.path], check=True)
    assert run.report_file.is_file()


def test_a_damaged_run_is_named(make_dataset, make_run):
    run = make_run(make_dataset())
    (run.path / "pictures.zip").write_bytes(b"cut short")
    with pytest.raises(UserError, match="is damaged"):
        report(run)
