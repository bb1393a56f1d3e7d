import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.proportion import proportion_confint

from fieldguide.formatting import format_sample_size
from fieldguide.metrics.cluster_variance import GroupTotals, estimate_cluster_variance
from fieldguide.metrics.intervals import (
    compute_accuracy_interval,
    compute_paired_p_value,
)

BENCHMARK_PATH = Path(__file__).parents[2] / "experiments/benchmarks/intervals.py"
compute_wilson_interval = partial(proportion_confint, method="wilson")


@pytest.fixture(scope="module")
def benchmark_module():
    return SimpleNamespace(**runpy.run_path(str(BENCHMARK_PATH)))


@pytest.mark.parametrize(
    "scenario",
    [
        (20, "even", 0.6, 0.8),
        (10, "even", 1, 0.99),
        (30, "lognormal", 0.2, 0.9, -0.3),
        (15, "dominant", 1, 0.9),
        (20, "lognormal", 0.6, 0.8, 0, 3),
        (3, "even", 0.6, 0.9),
    ],
)
def test_coverage_and_false_positives_with_groups(benchmark_module, scenario):
    random = np.random.default_rng(0)
    rates = benchmark_module.simulate(benchmark_module.Scenario(*scenario), 400, random)
    assert rates.coverage >= 0.92
    assert rates.rejection_rate <= 0.07


def test_ignoring_groups_fails_the_simulation(benchmark_module):
    random, scenario = np.random.default_rng(0), benchmark_module.Scenario(20, correlation=0.6)
    rates = benchmark_module.simulate(scenario, 200, random, ignore_groups=True)
    assert rates.coverage < 0.8
    assert rates.rejection_rate > 0.15


def test_uncorrelated_groups_cost_little_width_and_power(benchmark_module):
    scenario = benchmark_module.Scenario(40, correlation=0)
    grouped, independent = (
        benchmark_module.simulate(
            scenario, 200, np.random.default_rng(0), scenario._replace(accuracy=0.7), ignore_groups
        )
        for ignore_groups in (False, True)
    )
    assert grouped.width < 1.15 * independent.width
    assert grouped.rejection_rate > 0.9 * independent.rejection_rate


@pytest.mark.parametrize("accuracy", [0, 0.7, 0.99, 1])
def test_a_few_duplicate_pairs_barely_move_the_interval(accuracy):
    correct, groups = np.random.default_rng(0).random(300) < accuracy, np.arange(300)
    expected = compute_wilson_interval(correct.sum(), 300)
    assert compute_accuracy_interval(correct, groups) == pytest.approx(expected, abs=1e-13)
    groups[1:10:2] -= 1
    assert compute_accuracy_interval(correct, groups) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("group_count", range(1, 10))
def test_few_groups_give_a_wide_interval_when_their_variance_is_zero(group_count):
    groups = np.repeat(np.arange(group_count), 100)
    low, high = compute_accuracy_interval(np.ones(len(groups)), groups)
    assert low <= compute_wilson_interval(group_count, group_count)[0] + 1e-12
    assert high == pytest.approx(1)
    low, high = compute_accuracy_interval(np.arange(len(groups)) % 10 > 0, groups)
    assert high - low > 3 * np.ptp(compute_wilson_interval(0.9 * len(groups), len(groups)))


@pytest.mark.parametrize("group_size", [2, 10])
@pytest.mark.parametrize("group_count", [4, 10, 14, 20])
def test_exact_coverage_of_perfectly_correlated_groups(group_count, group_size):
    groups = np.repeat(np.arange(group_count), group_size)
    counts, accuracies = np.arange(group_count + 1)[:, None], np.linspace(0.5, 0.99, 491)
    low, high = np.hsplit(
        np.array([compute_accuracy_interval(groups < k, groups) for k in counts]), 2
    )
    is_covered = (low <= accuracies) & (accuracies <= high)
    assert (stats.binom.pmf(counts, group_count, accuracies) * is_covered).sum(0).min() >= 0.92


def test_groups_never_narrow_the_interval():
    random = np.random.default_rng(0)
    for _ in range(300):
        n = random.integers(1, 60)
        correct, groups = random.random(n) < random.random(), random.integers(0, 1 + n // 2, n)
        low, high = compute_accuracy_interval(correct, groups)
        plain_low, plain_high = compute_wilson_interval(correct.sum(), n)
        assert 0 <= low <= plain_low + 1e-12
        assert plain_high - 1e-12 <= high <= 1


def test_cluster_variance_matches_statsmodels_for_equal_groups():
    values, groups = np.random.default_rng(0).random(60), np.arange(60) // 5
    fitted = OLS(values, np.ones(60)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    variance = estimate_cluster_variance(GroupTotals.from_images(values, groups))
    assert variance == pytest.approx((fitted.bse[0] ** 2, 11))


def test_cluster_variance_matches_the_jackknife_and_the_dense_degrees_of_freedom():
    sizes = np.array([1, 2, 3, 5, 30])
    groups, values = np.repeat(np.arange(5), sizes), np.random.default_rng(0).random(41)
    jackknife = sum((values[groups != group].mean() - values.mean()) ** 2 for group in range(5))
    weights = sizes / 41
    residual_map = (np.eye(5) - weights[:, None]) / (1 - weights[:, None])
    covariance = residual_map @ np.diag(sizes**2) @ residual_map.T
    degrees = covariance.trace() ** 2 / (covariance**2).sum()
    variance = estimate_cluster_variance(GroupTotals.from_images(values, groups), 2, correlation=1)
    assert variance == pytest.approx((jackknife, degrees))


@pytest.mark.parametrize("seed", range(5))
def test_grouped_paired_test_matches_scipy_permutation_test(seed):
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(10), random.integers(5, 30, 10))
    first, second = random.random((2, len(groups))) < random.beta(1, 0.5, (2, 10))[:, groups]
    sums = np.bincount(groups, first.astype(int) - second)
    expected = stats.permutation_test((sums,), np.sum, permutation_type="samples").pvalue
    ungrouped = compute_paired_p_value([first[None]], [second[None]])
    p = compute_paired_p_value([first[None]], [second[None]], groups=groups)
    assert p == pytest.approx(max(expected, ungrouped))


def test_grouped_paired_test_does_not_depend_on_image_order():
    random = np.random.default_rng(0)
    groups, permutation = np.arange(400) // 10, random.permutation(400)
    first, second = random.random((2, 3, 400)) < [[[0.95], [0.8], [0.7]], [[0.5], [0.7], [0.6]]]
    p = compute_paired_p_value([first], [second[:, permutation]], np.argsort(permutation), groups)
    assert p == pytest.approx(compute_paired_p_value([first], [second], groups=groups))


def test_sample_size_names_groups_only_if_some_have_several_images():
    assert format_sample_size(1600, 20) == "1,600 images from 20 groups"
    assert format_sample_size(2, 1) == "2 images from 1 group"
    assert format_sample_size(600, 600) == format_sample_size(600, None) == "600 images"


@pytest.mark.parametrize("seed_count", [1, 3])
def test_a_few_duplicate_pairs_barely_move_the_p_value(seed_count):
    random, groups = np.random.default_rng(0), np.arange(400)
    groups[1:10:2] -= 1
    first, second = (random.random((2, seed_count, 400)) < [[[0.84]], [[0.8]]])[:, :, groups]
    expected = compute_paired_p_value([first], [second])
    assert compute_paired_p_value([first], [second], groups=groups) == pytest.approx(
        expected, rel=0.2
    )
