import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics

from fieldguide.metrics.calibration import compute_calibration_error, fit_temperature
from fieldguide.metrics.classification_report import compute_classification_report


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(8))
def test_metrics_agree_with_scikit_learn(seed):
    generator = torch.Generator().manual_seed(seed)
    count = 3 + seed
    logits = torch.randn(40, count, generator=generator)
    labels = torch.randint(count - 1, (40,), generator=generator)  # the last class has no images
    report = compute_classification_report(logits, labels, tuple(map(str, range(count))))
    predicted, all_labels, present = logits.argmax(1), range(count), labels.unique().tolist()
    probabilities, one_hot = logits.softmax(1)[:, present], np.eye(count)[labels][:, present]
    top5 = (
        metrics.top_k_accuracy_score(labels, logits, k=5, labels=all_labels) if count > 5 else None
    )
    interval = binomtest(int((predicted == labels).sum()), 40).proportion_ci(method="wilson")
    assert report.overall.accuracy_interval == pytest.approx(tuple(interval))
    assert report.overall.model_dump(exclude={"accuracy_interval"}) == pytest.approx(
        {
            "n": 40,
            "accuracy": metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, labels=present, average="macro"),
            "loss": metrics.log_loss(labels, logits.double().softmax(1), labels=all_labels),
            "group_count": 40,
            "auroc": metrics.roc_auc_score(one_hot, probabilities),
            "average_precision": metrics.average_precision_score(one_hot, probabilities),
            "mcc": metrics.matthews_corrcoef(labels, predicted),
            "ece": compute_calibration_error(logits, labels),
            "top5_accuracy": top5,
        }
    )
    assert np.array_equal(
        report.confusion, metrics.confusion_matrix(labels, predicted, labels=all_labels)
    )
    precision, recall, f1, support = metrics.precision_recall_fscore_support(
        labels, predicted, labels=present, zero_division=np.nan
    )
    actual = np.array([report.per_class[index][1:] for index in present], dtype=float)
    np.testing.assert_allclose(actual, np.stack([support, recall, precision, f1], 1), atol=1e-6)
    assert report.per_class[-1][1:] == (0, None, None, None)


def test_binary_ranking_metrics_with_ties_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=200)
    logits = torch.tensor(np.stack([np.zeros(200), random.integers(-2, 3, 200) + labels], 1))
    overall = compute_classification_report(logits, torch.from_numpy(labels), ("a", "b")).overall
    assert overall.auroc == pytest.approx(metrics.roc_auc_score(labels, logits[:, 1]))
    expected = metrics.average_precision_score(np.eye(2)[labels], logits.softmax(1))
    assert overall.average_precision == pytest.approx(expected)


def test_one_class_has_no_ranking_metrics_and_its_interval_uses_groups():
    labels = torch.zeros(600, dtype=torch.long)
    overall = compute_classification_report(
        torch.zeros(600, 8), labels, tuple("abcdefgh"), np.arange(600) // 30
    ).overall
    assert (overall.auroc, overall.average_precision, overall.mcc) == (None, None, 0)
    assert (overall.accuracy, overall.top5_accuracy, overall.group_count) == (1, 1, 20)
    expected = binomtest(20, 20).proportion_ci(method="wilson")
    assert overall.accuracy_interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize("class_count", [2, 8])
def test_nan_logits_have_no_ranking_metrics(class_count):
    logits = torch.full((4, class_count), torch.nan)
    overall = compute_classification_report(
        logits, torch.tensor([0, 1, 0, 1]), tuple("abcdefgh"[:class_count])
    ).overall
    assert overall.auroc is None
    assert not overall.top5_accuracy


def test_the_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    true_logits = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(true_logits.softmax(1), 1)[:, 0]
    temperature = fit_temperature(3 * true_logits, labels)
    assert temperature == pytest.approx(3, rel=0.05)
    assert compute_calibration_error(3 * true_logits / temperature, labels) < 0.02
    assert compute_calibration_error(3 * true_logits, labels) > 0.15


@pytest.mark.parametrize("count", [1, 4, 30])
def test_few_correct_predictions_do_not_give_full_confidence(count):
    logits, labels = (
        torch.tensor([[2.0, 0.0]]).repeat(count, 1),
        torch.zeros(count, dtype=torch.long),
    )
    before = logits[0].softmax(0)[0]
    after = (logits[0] / fit_temperature(logits, labels)).softmax(0)[0]
    assert after <= max(before, (count + 1) / (count + 2))  # Laplace's rule of succession
    assert fit_temperature(logits[:0], labels[:0]) == 1


def test_calibration_error_of_a_known_example():
    # Two predictions at 95%, one of them correct, and two correct ones at 65%: (0.45 + 0.35) / 2.
    probabilities = torch.tensor([[0.95, 0.05]] * 2 + [[0.65, 0.35]] * 2)
    assert compute_calibration_error(
        probabilities.log(), torch.tensor([0, 1, 0, 0])
    ) == pytest.approx(0.4)
