"""Compare rows with a baseline on the same test images."""

from collections.abc import Mapping, Sequence

import numpy as np

from fieldguide.analysis.groups import RunGroup
from fieldguide.analysis.labels import Label, format_label
from fieldguide.errors import UserError
from fieldguide.metrics.intervals import adjust_holm, compute_paired_p_value


def compare_with_baselines(
    labels: Mapping[RunGroup, Label], baselines: Sequence[RunGroup]
) -> dict[RunGroup, dict[str, float | None]]:
    """Test each row of `labels` against the one of `baselines` that has the same test images.

    Returns:
        Each row's `difference` in accuracy, `p` and `p_holm`. They are None without a baseline.
    """
    by_images: dict[object, RunGroup] = {}
    for group in (group for group in baselines if group.test_images):
        if (other := by_images.setdefault(tuple(sorted(group.test_images)), group)) is not group:
            raise UserError(
                f"The baseline matches both '{format_label(labels[other])}' and "
                f"'{format_label(labels[group])}'. Give one of them in full."
            )
    if not by_images:
        name = format_label(labels[baselines[0]])
        raise UserError(f"The baseline '{name}' has no finished run with test images.")
    results = {group: dict.fromkeys(("difference", "p", "p_holm")) for group in labels}
    p_values = {}
    for group in labels:
        if (baseline := by_images.get(tuple(sorted(group.test_images)), group)) is not group:
            order = np.array(_argsort_images(baseline))[np.argsort(_argsort_images(group))]
            ids = group.find_sample_groups(baseline.finished)
            p = compute_paired_p_value(group.correctness, baseline.correctness, order, ids)
            difference = float(group.image_accuracies.mean() - baseline.image_accuracies.mean())
            results[group] |= {"difference": difference, "p": p}
            p_values[group] = p
    for group, p_holm in zip(p_values, adjust_holm([*p_values.values()]), strict=True):
        results[group]["p_holm"] = p_holm
    return results


def _argsort_images(group: RunGroup) -> list[int]:
    return sorted(range(len(group.test_images)), key=group.test_images.__getitem__)
