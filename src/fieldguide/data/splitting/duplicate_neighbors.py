"""Approximate nearest neighbors of unit vectors, in a constant time per query."""

import warnings

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2

from fieldguide.data.images.signatures import Indices, split_blocks

Floats = NDArray[np.float32]

VECTORS_PER_CENTROID = 300
CELLS_PER_VECTOR = 3
TRAINING_VECTORS_PER_CENTROID = 40


class NeighborIndex:
    """An inverted file: a query is compared with the vectors in the cell of its nearest centroid.

    Each vector is stored in several cells. Few vectors form one cell, and the search is exact.

    Args:
        vectors: Unit vectors of shape (vector_count, dimension).
    """

    def __init__(self, vectors: Floats) -> None:
        self._centroids, self._cells = _build_cells(vectors)
        self._cell_vectors = [vectors[members].T.copy() for members in self._cells]

    def find_nearest(
        self, queries: Floats, query_set_ids: Indices, set_ids: Indices
    ) -> tuple[Indices, Floats]:
        """Find, for each query, the most similar vector that has another set id.

        Args:
            queries: Unit vectors of shape (query_count, dimension).
            query_set_ids: Of shape (query_count,).
            set_ids: Of shape (vector_count,).

        Returns:
            The index of the vector and its cosine similarity, which is -inf if there is none.
            Both have the shape (query_count,).
        """
        nearest, best = np.zeros(len(queries), np.int64), np.zeros(len(queries), np.float32)
        query_cells = (queries @ self._centroids.T).argmax(axis=1)
        for cell in np.unique(query_cells):
            members = self._cells[cell]
            member_set_ids = set_ids[members]
            for block in split_blocks(np.flatnonzero(query_cells == cell)):
                similarities = queries[block] @ self._cell_vectors[cell]
                positions = similarities.argmax(axis=1)
                # Masking all rows would take longer than the matrix product.
                masked = np.flatnonzero(member_set_ids[positions] == query_set_ids[block])
                is_same_set = query_set_ids[block[masked], None] == member_set_ids
                similarities[masked] = np.where(is_same_set, -np.inf, similarities[masked])
                positions[masked] = similarities[masked].argmax(axis=1)
                nearest[block] = members[positions]
                best[block] = similarities[np.arange(len(block)), positions]
        return nearest, best


def normalize(vectors: Floats) -> Floats:
    """Scale the rows of `vectors` to unit length. Zero rows stay zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return np.ascontiguousarray(vectors / (norms + 1e-6), np.float32)


def _build_cells(vectors: Floats) -> tuple[Floats, list[Indices]]:
    cell_count = len(vectors) // VECTORS_PER_CENTROID
    if cell_count <= CELLS_PER_VECTOR:
        return vectors[:1], [np.arange(len(vectors))]
    sample = vectors[:: VECTORS_PER_CENTROID // TRAINING_VECTORS_PER_CENTROID]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of empty clusters
        centroids = normalize(kmeans2(sample, sample[:cell_count], minit="matrix")[0])
    assignments = np.concatenate(
        [
            np.argpartition(-vectors[block] @ centroids.T, CELLS_PER_VECTOR)[:, :CELLS_PER_VECTOR]
            for block in split_blocks(np.arange(len(vectors)))
        ]
    ).ravel()
    used_cells, sizes = np.unique(assignments, return_counts=True)
    members = np.argsort(assignments, kind="stable") // CELLS_PER_VECTOR
    return centroids[used_cells], np.split(members, np.cumsum(sizes)[:-1])
