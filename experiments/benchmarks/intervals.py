"""Simulate the coverage of the accuracy interval, and the size and power of the paired test.

    python experiments/benchmarks/intervals.py [--seed 1] [--trials 100]

Every scenario of a grid is screened with `--trials` studies. The worst of many noisy estimates
is biased, so the worst scenarios are then measured again on 20 times as many new studies.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

from fieldguide.metrics.cluster_variance import GroupTotals
from fieldguide.metrics.intervals import (
    FoldMetrics,
    compute_paired_p_value,
    compute_pooled_interval,
)

SIZE_DISTRIBUTIONS = ("even", "lognormal", "dominant")
REMEASURED_COUNT = 5
SEED_EFFECT = 0.1
"""The standard deviation of a seed's effect in probits: about 3 points at an accuracy of 80%."""


class Scenario(NamedTuple):
    group_count: int
    sizes: str = "even"
    """`even`, `lognormal` (sigma 1), or `dominant`: one group has half of the images."""
    correlation: float = 0.3
    """Of the latent normal variable that decides whether a prediction is correct."""
    accuracy: float = 0.8
    size_slope: float = 0.0
    """The change of accuracy, in probits, per unit of log group size."""
    seed_count: int = 1
    group_size: int = 10
    """The median."""
    failure_rate: float = 0.0
    """The probability that a model misclassifies a whole group, beyond `correlation`."""


class Rates(NamedTuple):
    coverage: float
    width: float
    rejection_rate: float


@cache
def get_size_population(scenario: Scenario) -> NDArray[np.int64]:
    """Return the sizes of all groups. A lognormal study samples from them; others use them all."""
    if scenario.sizes == "lognormal":
        factors = np.random.default_rng(0).lognormal(size=5000)
        return np.ceil(scenario.group_size * factors).astype(np.int64)
    sizes = np.full(scenario.group_count, scenario.group_size)
    if scenario.sizes == "dominant":
        sizes[0] *= max(1, scenario.group_count - 1)
    return sizes


@cache
def solve_intercept(scenario: Scenario) -> float:
    """Return the probit intercept at which the population's images have `scenario.accuracy`."""
    sizes = get_size_population(scenario)
    offsets = scenario.size_slope * np.log(sizes)
    expected = scenario.accuracy / (1 - scenario.failure_rate)
    return float(brentq(lambda x: np.average(ndtr(x + offsets), weights=sizes) - expected, -9, 9))


def sample_study(
    scenarios: Sequence[Scenario], random: np.random.Generator
) -> tuple[NDArray[np.intp], list[NDArray[np.bool_]]]:
    """Return the group ids (images,) and, for each model, correctness (seeds, images).

    Half of the variance of a group's or an image's difficulty is common to the models, a quarter
    belongs to the model, and a quarter to the seed.
    """
    design = scenarios[0]
    sizes = get_size_population(design)
    if design.sizes == "lognormal":
        sizes = random.choice(sizes, design.group_count)
    groups = np.repeat(np.arange(len(sizes)), sizes)

    def sample_difficulty(count: int) -> NDArray[np.float64]:
        between = random.normal(size=(count, len(sizes)))[:, groups]
        within = random.normal(size=(count, len(groups)))
        return np.asarray(
            design.correlation**0.5 * between + (1 - design.correlation) ** 0.5 * within
        )

    common, models = sample_difficulty(1), []
    seed_effect = SEED_EFFECT if design.seed_count > 1 else 0.0
    for scenario in scenarios:
        own = sample_difficulty(1) + sample_difficulty(design.seed_count)
        latent = 0.5**0.5 * common + 0.5 * own
        latent += random.normal(0, seed_effect, (design.seed_count, 1))
        thresholds = solve_intercept(scenario) + scenario.size_slope * np.log(sizes)
        thresholds[random.random(len(sizes)) < scenario.failure_rate] = -np.inf
        models.append(latent < thresholds[groups] * (1 + seed_effect**2) ** 0.5)
    return groups, models


def simulate(
    scenario: Scenario,
    trial_count: int,
    random: np.random.Generator,
    alternative: Scenario | None = None,
    ignore_groups: bool = False,
) -> Rates:
    """Return the interval's coverage and mean width, and how often p < 0.05 against `alternative`.

    `alternative` defaults to an equal model, so that rejections are false positives.
    """
    outcomes = []
    for _ in range(trial_count):
        groups, (first, second) = sample_study([scenario, alternative or scenario], random)
        ids = None if ignore_groups else groups
        folds = [FoldMetrics(len(groups), first.mean(1).tolist())]
        low, high = compute_pooled_interval(folds, GroupTotals.from_images(first.mean(0), ids))
        p = compute_paired_p_value([first], [second], groups=ids)
        outcomes.append((low <= scenario.accuracy <= high, high - low, p < 0.05))
    return Rates(*np.mean(outcomes, axis=0).tolist())


def build_grid(group_counts: Sequence[int], seed_count: int) -> list[Scenario]:
    """Return the scenarios. Groups have 30 images if there are at most 50, and otherwise 4."""
    return [
        Scenario(count, sizes, correlation, accuracy, slope, seed_count, 30 if count <= 50 else 4)
        for count, sizes, correlation, accuracy, slope in product(
            group_counts, SIZE_DISTRIBUTIONS, (0, 0.2, 0.6, 1), (0.5, 0.9, 0.99), (0, -0.3, 0.3)
        )
        if sizes != "even" or not slope
    ]


def print_worst_cases(grid: Sequence[Scenario], trial_count: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    screened = {scenario: simulate(scenario, trial_count, random) for scenario in grid}
    means = Rates(*np.mean(list(screened.values()), axis=0))
    print(f"  mean of {len(grid)}: {format_rates(means)}")
    criteria: dict[str, Callable[[Rates], float]] = {
        "lowest coverage": lambda rates: rates.coverage,
        "most false positives": lambda rates: -rates.rejection_rate,
    }
    for name, key in criteria.items():
        candidates = sorted(grid, key=lambda scenario: key(screened[scenario]))[:REMEASURED_COUNT]
        measured = {each: simulate(each, 20 * trial_count, random) for each in candidates}
        worst = min(measured, key=lambda scenario: key(measured[scenario]))
        print(f"  {name}: {format_rates(measured[worst])} in {worst}", flush=True)


def print_examples(trial_count: int, seed: int) -> None:
    """Print rates with and without groups, and the power against a model 10 points worse."""
    random = np.random.default_rng(seed)
    for scenario in (
        Scenario(5),
        Scenario(10),
        Scenario(20, correlation=0),
        Scenario(20),
        Scenario(20, correlation=1),
        Scenario(20, seed_count=3),
        Scenario(50),
        Scenario(50, "lognormal"),
        Scenario(50, "dominant"),
        Scenario(200),
        Scenario(50, "lognormal", correlation=0, size_slope=-0.3, group_size=30),
        Scenario(20, correlation=0, accuracy=0.85, group_size=30, failure_rate=0.1),
    ):
        print(scenario)
        alternative = scenario._replace(accuracy=scenario.accuracy - 0.1)
        for name, ignore_groups in ("by group", False), ("by image", True):
            rates = simulate(scenario, trial_count, random, ignore_groups=ignore_groups)
            power = simulate(
                scenario, trial_count, random, alternative, ignore_groups
            ).rejection_rate
            print(f"  {name}: {format_rates(rates)}, power {power:.1%}", flush=True)
    for count in (10, 20, 50):
        scenario = Scenario(count, "lognormal", size_slope=0.3)
        rates = simulate(scenario, trial_count, random, scenario._replace(size_slope=0))
        print(f"Only one model depends on group size, {count} groups: {format_rates(rates)}")


def format_rates(rates: Rates) -> str:
    return "coverage {:.1%}, width {:.1%}, false positives {:.1%}".format(*rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    for group_counts, seed_count in product([(10, 20, 50, 200), (1, 2, 5, 9)], (1, 3)):
        print(f"Groups: {group_counts}; seeds: {seed_count}")
        print_worst_cases(build_grid(group_counts, seed_count), arguments.trials, arguments.seed)
    print_examples(20 * arguments.trials, arguments.seed)


if __name__ == "__main__":
    main()
