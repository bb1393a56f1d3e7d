from collections import Counter

import numpy as np
import pytest

from fieldguide.data.config import DataConfig
from fieldguide.data.sources.manifest import Sample
from fieldguide.data.splitting.groups import index_ids, merge_groups
from fieldguide.data.splitting.splits import check_split_config, split_samples
from fieldguide.errors import UserError


def make_samples(*counts, split=None):
    return [
        Sample(f"{split}/{label}/{split}{n}.jpg", str(label), split)
        for label, count in enumerate(counts)
        for n in range(count)
    ]


def compute_split(samples, duplicates=None, **config):
    labels, indices = np.array([int(sample.label) for sample in samples]), np.arange(len(samples))
    duplicates = indices if duplicates is None else duplicates
    groups = merge_groups(duplicates, index_ids([sample.group for sample in samples], indices))
    actual = split_samples(tuple(samples), labels, groups, indices, DataConfig(**config))
    return {name: members.tolist() for name, members in actual.items()}


def count_classes(samples, indices):
    return Counter(int(samples[index].label) for index in indices)


def get_sizes(indices):
    return [len(members) for members in indices.values()]


def test_counts_are_exact_in_each_class():
    samples = make_samples(*[16] * 100)
    indices = compute_split(samples, val_fraction=0.125, test_fraction=0.125)
    assert [set(count_classes(samples, part).values()) for part in indices.values()] == [
        {12},
        {2},
        {2},
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_class_is_within_one_image_of_its_fraction_and_totals_are_exact(seed):
    counts = np.random.default_rng(seed).integers(10, 60, 7)
    samples = make_samples(*counts)
    indices = compute_split(samples, val_fraction=0.2, test_fraction=0.1, split_seed=seed)
    for name, fraction in (("val", 0.2), ("test", 0.1)):
        assert abs(len(indices[name]) - fraction * len(samples)) <= 0.5 + 1e-9
        actual = count_classes(samples, indices[name])
        assert all(abs(actual[label] - fraction * n) < 1 for label, n in enumerate(counts))


def test_every_image_is_as_likely_to_be_tested():
    samples = make_samples(10, 10)
    tests = (
        compute_split(samples, test_fraction=0.3, split_seed=seed)["test"] for seed in range(300)
    )
    test_counts = np.bincount(np.concatenate(list(tests)), minlength=20)
    assert np.abs(test_counts - 90).max() < 4 * np.sqrt(300 * 0.3 * 0.7)


@pytest.mark.parametrize("config", [{}, {"folds": 4, "fold": 1}])
def test_split_is_independent_of_layout_format_and_class_order(config):
    samples = make_samples(13, 13, 13)
    equivalent = [Sample(f"x/{s.path[:-3]}png", str(2 - int(s.label))) for s in samples]
    assert compute_split(equivalent, **config) == compute_split(samples, **config)
    assert compute_split(samples, split_seed=1, **config) != compute_split(samples, **config)


def test_small_classes_are_in_the_training_split():
    samples = make_samples(40, 1, 2, 3)
    indices = compute_split(samples)
    assert set(count_classes(samples, indices["train"])) == {0, 1, 2, 3}
    assert [count_classes(samples, part)[3] for part in indices.values()] == [1, 1, 1]


def test_fractions_may_be_zero():
    samples = make_samples(20, 20)
    assert get_sizes(compute_split(samples, val_fraction=0)) == [34, 0, 6]
    assert get_sizes(compute_split(samples, test_fraction=0)) == [34, 6, 0]
    assert get_sizes(compute_split(samples, val_fraction=0, test_fraction=0)) == [40, 0, 0]


def test_missing_splits_are_sampled_from_the_given_ones():
    train = make_samples(100, 100, split="train")
    indices = compute_split(train + make_samples(50, 50, split="val"), test_share_of_val=0.2)
    assert (get_sizes(indices), indices["train"]) == ([200, 80, 20], [*range(200)])
    indices = compute_split(train + make_samples(50, 50, split="test"))
    assert (get_sizes(indices), indices["test"]) == ([170, 30, 100], [*range(200, 300)])


def test_group_across_given_splits_keeps_only_its_held_out_samples():
    samples = [s for name in ("train", "val", "test") for s in make_samples(3, 3, split=name)]
    for index, group in {0: "a", 6: "a", 12: "a", 1: "b", 7: "b"}.items():
        samples[index] = samples[index]._replace(group=group)
    assert compute_split(samples) == {
        "train": [2, 3, 4, 5],
        "val": [*range(7, 12)],
        "test": [*range(12, 18)],
    }


def make_random_samples(seed):
    """Classes of any size, with groups across classes and duplicates across groups."""
    random = np.random.default_rng(seed)
    samples = make_samples(30, *random.integers(1, 30, 4))
    groups = random.integers(0, 60, len(samples)).tolist()
    samples = [
        s._replace(group=str(g) if g < 40 else None) for s, g in zip(samples, groups, strict=True)
    ]
    duplicates = np.arange(len(samples))
    duplicates[random.choice(np.arange(10, len(samples)), 8, replace=False)] = random.integers(
        0, 10, 8
    )
    return samples, duplicates


def assert_valid_split(samples, duplicates, indices):
    split_by_index = {index: name for name, members in indices.items() for index in members}
    assert sum(get_sizes(indices)) == len(split_by_index) == len(samples)
    assert all(
        split_by_index[index] == split_by_index[original]
        for index, original in enumerate(duplicates)
    )
    group_splits = {
        (sample.group, split_by_index[index])
        for index, sample in enumerate(samples)
        if sample.group
    }
    assert len(group_splits) == len({group for group, _ in group_splits})
    assert set(count_classes(samples, indices["train"])) == set(range(5))
    assert all(indices.values())


@pytest.mark.parametrize("seed", range(40))
def test_duplicates_and_groups_stay_together_and_every_class_trains(seed):
    samples, duplicates = make_random_samples(seed)
    assert_valid_split(samples, duplicates, compute_split(samples, duplicates))
    folds = [compute_split(samples, duplicates, folds=3, fold=fold) for fold in range(3)]
    for indices in folds:
        assert_valid_split(samples, duplicates, indices)
    assert max(Counter(index for indices in folds for index in indices["test"]).values()) == 1


def test_folds_partition_the_pooled_data_evenly():
    samples = make_samples(21, 13, 9, split="train") + make_samples(7, 5, 5, split="test")
    folds = [compute_split(samples, folds=5, fold=fold, val_fraction=0.2) for fold in range(5)]
    assert sorted(index for indices in folds for index in indices["test"]) == [*range(60)]
    assert [get_sizes(indices) for indices in folds] == [[36, 12, 12]] * 5
    for label in range(3):
        assert np.ptp([count_classes(samples, indices["test"])[label] for indices in folds]) <= 1
    assert compute_split(samples, folds=5, val_fraction=0.2) == folds[0]


def test_as_many_folds_as_groups_leaves_one_group_out():
    samples = [s._replace(group=str(index // 5)) for index, s in enumerate(make_samples(50, 50))]
    tests = sorted(compute_split(samples, folds=20, fold=fold)["test"] for fold in range(20))
    assert tests == [[*range(start, start + 5)] for start in range(0, 100, 5)]


def test_grouped_split_approximates_the_fractions():
    groups = np.sort(np.random.default_rng(0).integers(0, 100, 2000))
    samples = [
        s._replace(group=str(g)) for s, g in zip(make_samples(1500, 500), groups, strict=True)
    ]
    actual = count_classes(samples, compute_split(samples)["test"])
    assert (actual[0], actual[1]) == pytest.approx((225, 75), abs=20)


def test_three_sites_give_three_splits():
    samples = [s._replace(group=str(index % 3)) for index, s in enumerate(make_samples(30, 30))]
    assert get_sizes(compute_split(samples)) == [20, 20, 20]


def test_too_few_groups_are_rejected():
    samples = [sample._replace(group=sample.label) for sample in make_samples(10, 10)]
    with pytest.raises(UserError, match="enough separate images"):
        compute_split(samples)
    with pytest.raises(UserError, match="to fill 2 folds"):
        compute_split(samples, folds=2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"folds": 5, "fold": 5}, "from 0 to 4"),
        ({"fold": 1}, "data.folds"),
        ({"val_fraction": 0.5, "test_fraction": 0.5}, "nothing to train on"),
        ({"val_fraction": 0.5, "folds": 2}, "nothing to train on"),
    ],
)
def test_invalid_split_config_is_rejected(config, message):
    with pytest.raises(UserError, match=message):
        check_split_config(DataConfig(**config))
