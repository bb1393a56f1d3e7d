import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from fieldguide.metrics.intervals import (
    FoldMetrics,
    adjust_holm,
    compute_accuracy_interval,
    compute_paired_p_value,
    compute_pooled_interval,
    compute_pooled_mean,
)

TRIAL_COUNT = 500
# Images, seeds, and the SD of the seed effect in probits: 0.1 is about two points of accuracy.
SCENARIOS = [(20, 1, 0), (200, 1, 0), (200, 2, 0.1), (200, 3, 0), (1000, 3, 0.1), (200, 5, 0.4)]


def compute_wilson_interval(correct_count, n):
    return compute_pooled_interval([FoldMetrics(n, [correct_count / n])])


def sample_correctness(random, image_effects, seeds, seed_effect, model_effect=1.0):
    noise = random.normal(0, seed_effect, (seeds, 1)) + random.normal(
        0, 0.5, (seeds, len(image_effects))
    )
    return image_effects + model_effect + noise > 0


@pytest.mark.parametrize(
    ("correct", "n"), [(0, 1), (1, 1), (0, 19), (13, 19), (200, 200), (7, 999)]
)
def test_wilson_matches_scipy(correct, n):
    expected = stats.binomtest(correct, n).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct, n) == pytest.approx(tuple(expected), abs=1e-12)


def test_interval_is_zero_to_one_for_zero_samples():
    assert compute_accuracy_interval([]) == (0, 1)


def test_identical_seeds_do_not_increase_the_sample_size():
    assert compute_pooled_interval([FoldMetrics(50, [0.8] * 30)]) == pytest.approx(
        compute_wilson_interval(40, 50)
    )


def test_seeds_never_narrow_the_interval():
    random = np.random.default_rng(0)
    for _ in range(200):
        sizes = random.integers(1, 50, random.integers(1, 4)).tolist()
        folds = [FoldMetrics(n, list(random.integers(0, n + 1, 3) / n)) for n in sizes]
        low, high = compute_pooled_interval(folds)
        plain = compute_wilson_interval(compute_pooled_mean(folds) * sum(sizes), sum(sizes))
        assert 0 <= low <= plain[0] <= compute_pooled_mean(folds) <= plain[1] <= high <= 1


def test_interval_converges_to_students_t_over_seeds():
    accuracies = [0.500, 0.503, 0.498, 0.501]
    expected = stats.ttest_1samp(accuracies, 0).confidence_interval()
    assert compute_pooled_interval([FoldMetrics(10**12, accuracies)]) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize(("n", "seeds", "seed_effect"), SCENARIOS)
def test_coverage_and_false_positives(n, seeds, seed_effect):
    random = np.random.default_rng(0)
    true_accuracy = stats.norm.cdf(1 / np.sqrt(1.25 + seed_effect**2))
    covered = false_positives = 0
    for _ in range(TRIAL_COUNT):
        image_effects = random.normal(size=n)
        first, second = (
            sample_correctness(random, image_effects, seeds, seed_effect) for _ in range(2)
        )
        low, high = compute_pooled_interval([FoldMetrics(n, first.mean(1).tolist())])
        covered += low <= true_accuracy <= high
        false_positives += compute_paired_p_value([first], [second]) < 0.05
    assert 0.92 <= covered / TRIAL_COUNT <= 0.995
    assert false_positives / TRIAL_COUNT <= 0.07


def test_paired_test_detects_a_true_difference():
    random = np.random.default_rng(0)
    rejection_count = 0
    for _ in range(100):
        image_effects = random.normal(size=200)
        better, worse = (
            sample_correctness(random, image_effects, 3, 0, model_effect)
            for model_effect in (1.3, 1.0)
        )
        rejection_count += compute_paired_p_value([better], [worse]) < 0.05
    assert rejection_count >= 75


@pytest.mark.parametrize("seed_count", [1, 4])
def test_identical_seeds_give_mcnemars_exact_test(seed_count):
    random = np.random.default_rng(0)
    for n in (1, 2, 5, 20, 100, 500) * 4:
        first, second = random.random((2, n)) < [[0.8], [0.7]]
        counts = np.bincount(2 * first + second, minlength=4).reshape(2, 2)
        p = compute_paired_p_value([np.tile(first, (seed_count, 1))], [second[None]])
        assert p == pytest.approx(mcnemar(counts, exact=True).pvalue)


def test_holm_matches_statsmodels():
    p_values = [0.04, 0.001, 0.9, 0.03, 0.03, 0.5]
    assert adjust_holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])
    assert adjust_holm([]) == []
