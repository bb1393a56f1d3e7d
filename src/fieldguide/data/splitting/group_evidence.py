"""Whether images that share a candidate group id are more alike than chance.

The statistic is how often an image's nearest neighbor of the same class shares its id.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.images.signatures import Indices

_MAX_QUERIES = 2000
_BLOCK_SIZE = 4096
_DISTANCES_PER_BLOCK = 2**24
_THUMBNAIL_SIZE, _CHROMA_SIZE = 30, 6
_QUANTILES = np.array([0.1, 0.5, 0.9])
_MIN_ADJACENT_RATIO = 0.75

MIN_ODDS_RATIO = 3
MIN_SURPRISAL = math.log(1000)
"""In nats. By Chernoff's bound, chance reaches it less than once in 1,000 times."""


class Evidence(NamedTuple):
    """All fields are 0 if the ids divide no class, or give each image its own."""

    match_rate: float = 0.0
    """The fraction of images whose nearest neighbor shares their id."""
    chance_rate: float = 0.0
    """The same for a random neighbor."""
    surprisal: float = 0.0
    """The negative logarithm of a bound on the p-value."""

    @property
    def is_large(self) -> bool:
        """Whether the odds of a match are at least `MIN_ODDS_RATIO` times those of chance."""
        observed, chance = self.match_rate, self.chance_rate
        return observed * (1 - chance) >= MIN_ODDS_RATIO * chance * (1 - observed)

    @property
    def is_significant(self) -> bool:
        return self.is_large and self.surprisal >= MIN_SURPRISAL


def compute_appearance_features(signatures: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
    """Return two standardized arrays of shape (images, features).

    Color and texture quantiles relate tiles of one slide. The coarse layout relates slices of one
    scan and frames of one video.
    """
    blocks = range(0, len(signatures), _BLOCK_SIZE)
    parts = zip(*(_describe_block(signatures[i : i + _BLOCK_SIZE]) for i in blocks), strict=True)
    features = (np.concatenate(part).astype(np.float32) for part in parts)
    return [(values - values.mean(0)) / (values.std(0) + 1) for values in features]


class NeighborTest:
    """Tests candidate ids against nearest neighbors, which are found once.

    Args:
        features: From `compute_appearance_features`.
        labels: The class index of each image.
        groups: The groups already chosen. Neighbors come from outside an image's group, so a
            candidate has to explain a similarity that those groups do not.
        queries: The indices of the images whose neighbors are counted.
        targets: The indices of the images that may be neighbors.
    """

    def __init__(
        self,
        features: list[NDArray[np.float32]],
        labels: Indices,
        groups: Indices,
        queries: Indices,
        targets: Indices,
    ) -> None:
        self.labels, self.groups, self.targets = labels, groups, targets
        count = min(len(queries), _MAX_QUERIES)
        self.queries = queries[np.linspace(0, len(queries) - 1, count).astype(np.int64)]
        self.neighbors = [self._find_neighbors(values) for values in features]

    def measure_evidence(self, ids: Indices) -> Evidence:
        """Return the evidence for `ids`, an integer for each image, from the better features."""
        chances = compute_match_chances(ids, self.labels, self.groups, self.queries, self.targets)
        is_informative = (chances > 0) & (chances < 1)
        if not is_informative.any():
            return Evidence()
        queries, chance = self.queries[is_informative], float(chances[is_informative].mean())
        rate = max(float(np.mean(ids[n[is_informative]] == ids[queries])) for n in self.neighbors)
        # Two images are often each other's neighbors, and a group's images share theirs.
        trial_count = len(np.unique(self.groups[queries])) / 2
        divergence = sum(
            p * math.log(p / q) for p, q in ((rate, chance), (1 - rate, 1 - chance)) if p > 0
        )
        return Evidence(rate, chance, trial_count * divergence if rate > chance else 0.0)

    def is_continuous(self, ranks: Indices) -> bool:
        """Return whether neighbors have an adjacent rank about as often as an equal one.

        That holds for a measurement, but not for an id: patient 8 does not resemble patient 7.
        """
        distances = abs(ranks[np.stack(self.neighbors)] - ranks[self.queries])
        return bool(np.sum(distances == 1) >= _MIN_ADJACENT_RATIO * np.sum(distances == 0))

    def _find_neighbors(self, features: NDArray[np.float32]) -> Indices:
        neighbors = self.queries.copy()
        query_labels, target_labels = self.labels[self.queries], self.labels[self.targets]
        for label in np.intersect1d(query_labels, target_labels):
            targets = self.targets[target_labels == label]
            target_features = features[targets]
            half_norms = np.square(target_features).sum(1) / 2
            positions = np.flatnonzero(query_labels == label)
            block_count = math.ceil(len(positions) * len(targets) / _DISTANCES_PER_BLOCK)
            for block in np.array_split(positions, block_count):
                queries = self.queries[block]
                distances = half_norms - features[queries] @ target_features.T
                distances[self.groups[queries, None] == self.groups[targets]] = np.inf
                neighbors[block] = targets[distances.argmin(1)]
        return neighbors


def compute_match_chances(
    ids: Indices, labels: Indices, groups: Indices, queries: Indices, targets: Indices
) -> NDArray[np.float64]:
    """Return for each query the fraction of its class's targets, outside its group, with its id."""

    def count_targets(*keys: Indices) -> Indices:
        combined = np.ravel_multi_index(keys, [int(key.max()) + 1 for key in keys])
        known = np.sort(combined[targets])
        return known.searchsorted(combined[queries], "right") - known.searchsorted(
            combined[queries]
        )

    match_counts = count_targets(labels, ids) - count_targets(labels, ids, groups)
    totals = count_targets(labels) - count_targets(labels, groups)
    return np.asarray(match_counts / np.maximum(totals, 1), np.float64)


def is_nested_in_classes(ids: Indices, labels: Indices) -> bool:
    """Return whether most images share their id, and only with their own class, beyond chance."""
    sizes = np.bincount(ids)
    id_of_pair = np.unique(np.stack([ids, labels]), axis=1)[0]
    is_pure = (np.bincount(id_of_pair) == 1) & (sizes > 1)
    pure_count, shared_count = sizes[is_pure].sum(), sizes[sizes > 1].sum()
    same_class_chance = np.square(np.bincount(labels) / len(labels)).sum()
    surprisal = -math.log(same_class_chance) * (sizes[is_pure] - 1).sum()
    is_nested = 2 * shared_count >= len(ids) and pure_count >= 0.98 * shared_count
    # With a rare class, most groups are pure by chance.
    expected_pure = np.power(np.bincount(labels).max() / len(labels), sizes[sizes > 1] - 1).mean()
    return bool(is_nested and expected_pure < 0.9 and surprisal >= MIN_SURPRISAL)


def _describe_block(signatures: NDArray[np.uint8]) -> tuple[NDArray[np.floating], ...]:
    count, gray_bytes = len(signatures), _THUMBNAIL_SIZE**2
    gray = signatures[:, :gray_bytes].reshape(count, _THUMBNAIL_SIZE, -1).astype(np.int16)
    chroma = signatures[:, gray_bytes : gray_bytes + 2 * _CHROMA_SIZE**2].reshape(count, -1, 2)
    gradients = abs(np.diff(gray, axis=1))[:, :, 1:] + abs(np.diff(gray, axis=2))[:, 1:]
    channels = [c.reshape(count, -1) for c in (gray, gradients, chroma[..., 0], chroma[..., 1])]
    quantiles = [np.sort(c)[:, (_QUANTILES * c.shape[1]).astype(int)] for c in channels]
    cell_size = _THUMBNAIL_SIZE // _CHROMA_SIZE
    layout = gray.reshape(count, _CHROMA_SIZE, cell_size, _CHROMA_SIZE, cell_size).mean((2, 4))
    return np.hstack(quantiles).astype(np.float32), layout.reshape(count, -1)
